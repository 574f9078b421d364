"""The one MQTT client of the load generator, the echo and the scripts."""

import socket
from collections.abc import Callable
from typing import Any, cast

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

HOST = "127.0.0.1"
QOS = 1
_KEEPALIVE_S = 3600


class QuickClient(paho.Client):
    """paho's defaults, less the 40 ms stall in which Nagle's algorithm meets delayed ACKs."""

    def __init__(self, port: int) -> None:
        super().__init__(CallbackAPIVersion.VERSION2)
        self.connect(HOST, port, _KEEPALIVE_S)
        self._stream = cast(socket.socket, self.socket())
        self._stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def loop_read(self, max_packets: int = 1) -> MQTTErrorCode:
        status = super().loop_read(max_packets)
        if status == MQTTErrorCode.MQTT_ERR_SUCCESS:
            self._stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return status


def serve(port: int, device: str, answer: Callable[[bytes], bytes]) -> None:
    """Answer jobs on the topics that a device of that name would use."""
    client = QuickClient(port)

    def on_message(_client: Any, _data: Any, job: paho.MQTTMessage) -> None:
        client.publish(
            job.topic.replace("/infer/", "/results/", 1), answer(bytes(job.payload)), QOS
        )

    client.on_message = on_message
    client.on_subscribe = lambda *_: print("ready", flush=True)
    client.subscribe(f"modeldrop/devices/{device}/infer/#", QOS)
    client.loop_forever()
