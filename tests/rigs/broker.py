"""A Mosquitto of the test's own, and a plain paho client to talk to it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
import uuid
from pathlib import Path

import paho.mqtt.client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from rigs.waiting import looking_again, until

_SHIPPED = (Path(__file__).parents[2] / "configs/mosquitto/broker.conf").read_text()
SHIPPED_QUEUE = re.search(r"^max_queued_messages .*", _SHIPPED, re.MULTILINE)[0]
STOCK_QUEUE = ""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Mosquitto:
    """Stock settings, apart from the listener and whatever `extra` lines say."""

    def __init__(self, folder, extra="", anonymous=True):
        self.folder, self.extra, self.anonymous = folder, extra, anonymous
        folder.mkdir(parents=True, exist_ok=True)
        self.process = None
        # Another test may take the port between our probe and Mosquitto's bind.
        for _ in range(5):
            self.port = free_port()
            if self.start(must=False):
                return
        raise AssertionError(self.log())

    @property
    def url(self):
        return f"mqtt://127.0.0.1:{self.port}"

    def start(self, must=True):
        config = self.folder / "mosquitto.conf"
        config.write_text(
            ("user root\n" if os.geteuid() == 0 else "")
            + f"listener {self.port} 127.0.0.1\nallow_anonymous {str(self.anonymous).lower()}\n"
            + f"{self.extra}\n"
        )
        program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "Mosquitto is not installed: run scripts/test"
        self.started_at = time.monotonic()
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen([program, "-c", config], stdout=log, stderr=log)
        until(lambda: self.process.poll() is not None or self._is_up(), what=self.log)
        assert self.process.poll() is None or not must, self.log()
        return self.process.poll() is None

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(how)
        self.process.wait()

    def reload(self):
        self.process.send_signal(signal.SIGHUP)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _is_up(self):
        return " running" in self.log() and listens(self.port)


class Wire:
    """Any MQTT client: it shares no code with modeldrop."""

    def __init__(self, port, v5=True, login=None, persistent=False):
        self.messages = []
        self._acked, self._round_trips, self._unsubscribed = set(), set(), threading.Condition()
        self.client = paho.Client(
            paho.CallbackAPIVersion.VERSION2,
            uuid.uuid4().hex,
            protocol=paho.MQTTv5 if v5 else paho.MQTTv311,
        )
        self.client.max_inflight_messages = 20
        if login:
            self.client.username_pw_set(*login)
        connected = threading.Event()
        self.client.on_connect = lambda *_: connected.set()
        self.client.on_message = lambda _c, _u, message: self.messages.append(message)
        self.client.on_subscribe = lambda _c, _u, mid, *_: self._acked.add(mid)
        self.client.on_unsubscribe = lambda _c, _u, mid, *_: self._end_round_trips(mid)
        self.client.on_disconnect = lambda *_: self._end_round_trips()
        wishes = Properties(PacketTypes.CONNECT)
        wishes.ReceiveMaximum = 65535
        if persistent:
            wishes.SessionExpiryInterval = 3600
        self.client.reconnect_delay_set(0.1, 0.5)
        self.client.on_socket_open = lambda _c, _u, opened: opened.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )
        # Mosquitto 2.0.11 saves no session that began with a clean start.
        session = {"properties": wishes, "clean_start": not persistent} if v5 else {}
        self.client.connect("127.0.0.1", port, **session)
        self.client.loop_start()
        assert connected.wait(30)

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()

    def subscribe(self, topic, qos=1):
        mid = self.client.subscribe(topic, qos)[1]
        until(lambda: mid in self._acked)

    def catch_up(self):
        """Take in what the broker has sent so far. A broker that is away is not waited for."""
        with self._unsubscribed:
            if self.client.is_connected() and not looking_again.get():
                mid = self.client.unsubscribe("nothing")[1]
                self._round_trips.add(mid)
                self._unsubscribed.wait_for(lambda: mid not in self._round_trips, 10)

    def _end_round_trips(self, mid=None):
        """The one that was answered, or all of them."""
        with self._unsubscribed:
            self._round_trips -= {mid} if mid else self._round_trips
            self._unsubscribed.notify_all()

    def publish(self, topic, payload, qos=1, retain=False, wait=True, **properties):
        """`properties` are paho's: CorrelationData, UserProperty and so on."""
        packed = Properties(PacketTypes.PUBLISH) if properties else None
        for name, value in properties.items():
            setattr(packed, name, value)
        data = json.dumps(payload) if isinstance(payload, dict) else payload
        sent = self.client.publish(topic, data, qos, retain, packed)
        if wait:
            sent.wait_for_publish(30)

    def on(self, topic):
        """All that the broker has sent on it so far, even what another client heard first."""
        self.catch_up()
        return self._heard(topic)

    def first(self, topic):
        return until(lambda: self._heard(topic), what=f"a message on {topic}")[0]

    def _heard(self, topic):
        return [m for m in list(self.messages) if paho.topic_matches_sub(topic, m.topic)]

    def retained(self, topic):
        self.messages[:] = [m for m in self.messages if m.topic != topic]
        self.subscribe(topic)
        payload = self.first(topic).payload
        self.client.unsubscribe(topic)
        return payload

    def ask(self, device, model, payload, **options):
        """Send a job, and return its answer's JSON."""
        tail = uuid.uuid4().hex
        results = f"modeldrop/devices/{device}/results/{model}/{tail}"
        self.subscribe(results)
        self.publish(f"modeldrop/devices/{device}/infer/{model}/{tail}", payload, **options)
        answer = self.first(results)
        self.client.unsubscribe(results)
        return json.loads(answer.payload)
