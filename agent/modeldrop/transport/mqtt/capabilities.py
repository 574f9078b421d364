"""What a broker announces that it can do, and the errors for what it lacks."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.transport.mqtt.codec import MAX_PACKET_BYTES


class Capabilities(NamedTuple):
    """The defaults are MQTT's. A broker on 3.1.1 announces nothing, so they prove nothing there."""

    retain: bool = True
    max_qos: int = 2
    shared_subscriptions: bool = True
    wildcard_subscriptions: bool = True
    max_packet_bytes: int = MAX_PACKET_BYTES

    @classmethod
    def announced(cls, connack: Any) -> Self:
        """Read paho's properties of a CONNACK."""
        return cls(
            bool(getattr(connack, "RetainAvailable", True)),
            getattr(connack, "MaximumQoS", 2),
            bool(getattr(connack, "SharedSubscriptionAvailable", True)),
            bool(getattr(connack, "WildcardSubscriptionAvailable", True)),
            getattr(connack, "MaximumPacketSize", MAX_PACKET_BYTES),
        )

    def lacking(
        self,
        *,
        retain: bool = False,
        qos: int = 0,
        filters: Collection[str] = (),
        packet_bytes: int = 0,
    ) -> list[Rejected]:
        """An error, with its remedy, for each of these needs that the broker does not meet."""
        reasons = []
        if retain and not self.retain:
            reasons.append(
                "the broker keeps no retained messages, which carry deployments, models and "
                "status: turn them on (Mosquitto: retain_available true), or name another "
                "broker for them in update_broker"
            )
        if qos > self.max_qos:
            reasons.append(
                f"the broker's maximum QoS is {self.max_qos}, so it confirms no message and keeps "
                f"no job for an absent device: allow QoS {qos} (Mosquitto: max_qos {qos})"
            )
        if not self.shared_subscriptions and any(f.startswith("$share/") for f in filters):
            reasons.append(
                "the broker has no shared subscriptions, so jobs sent to a group reach no device: "
                "turn them on, or send each job to one device"
            )
        if not self.wildcard_subscriptions and any("+" in f or "#" in f for f in filters):
            reasons.append(
                "the broker has no wildcard subscriptions, which jobs, results and listings need: "
                "turn them on, or use another broker"
            )
        errors = [Rejected(Code.BROKER_REFUSED, reason) for reason in reasons]
        if packet_bytes > self.max_packet_bytes:
            errors.append(
                Rejected(
                    Code.TOO_LARGE,
                    f"a message has {packet_bytes} bytes and the broker takes "
                    f"{self.max_packet_bytes}: raise its limit (Mosquitto: max_packet_size), and "
                    "max_packet_bytes if the config sets it",
                )
            )
        return errors
