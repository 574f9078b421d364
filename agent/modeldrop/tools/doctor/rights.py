"""Whether the broker lets this login read and write each topic that the daemon uses.

Mosquitto grants a subscription that its ACL denies, so only a message that arrives proves the
right to read. Where the device may not send one itself and none is retained, that takes a second
login.
"""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from modeldrop.config.keys import load_trusted_keys
from modeldrop.config.settings import Config
from modeldrop.protocol.errors import ModeldropError
from modeldrop.protocol.signing import verify
from modeldrop.protocol.topics import (
    PROBE,
    PROBE_PAYLOAD,
    Topics,
    device_target,
    group_target,
    targets_of,
    wildcard_levels,
)
from modeldrop.tools.doctor.findings import Finding, failed, ok, unproved, warning
from modeldrop.transport.prober import Prober


@dataclass
class Right:
    verb: str
    rule: str
    """The filter that an ACL has to allow."""
    probe: str | None
    """A topic under the rule on which a message does no harm."""
    subscription: str | None = None
    """Where the rule itself would bring too much, or take a running daemon's jobs."""
    optional: bool = False
    alternative: str = ""
    """What to do in place of granting it."""
    refused: bool = False
    expected: str | None = None
    """Why we know that a message should have come."""


def job_rights(config: Config, device: str) -> Iterator[Right]:
    topics, own, tail = Topics(config.prefix), device_target(device), secrets.token_hex(4)
    yield Right("read", topics.infer(own, "#"), topics.probe(device))
    yield Right("write", topics.probe(device), topics.probe(device))
    yield Right("write", topics.results(own, "#"), topics.results(own, PROBE))
    for group in config.groups:
        target = group_target(group)
        shared = topics.shared_jobs(group, PROBE).removesuffix("#") + tail
        jobs, results = topics.infer(target, "#"), topics.results(target, "#")
        other = f"for its updates without its jobs, use --update-group {group} (update_groups)"
        yield Right("read", jobs, topics.infer(target, PROBE, tail), shared, alternative=other)
        yield Right("write", results, topics.results(target, PROBE), alternative=other)
    for topic, _ in config.topic_streams():
        yield Right("read", topic, None)
    if any(settings.publish_labels for settings in config.model.values()):
        yield Right("write", topics.labels(device, "#"), topics.labels(device, PROBE))
    if any(settings.capture for settings in config.model.values()):
        yield Right(
            "write", topics.build(own, "captures", "#"), topics.captures(device, PROBE, tail)
        )
    replies = f"{config.prefix}/{config.replies}/{device}"
    yield Right("write", f"{replies}/#", f"{replies}/{PROBE}", optional=True)


def update_rights(config: Config, device: str) -> Iterator[Right]:
    topics = Topics(config.prefix)
    targets = targets_of(device, config.all_groups())
    for target in targets:
        for model in config.models or ("+",):
            probe = None if config.models else topics.desired(target, PROBE)
            yield Right("read", topics.desired(target, model), probe)
    blob = topics.blob(PROBE, secrets.token_hex(4))
    yield Right("read", topics.blob("+", "+"), blob, blob)
    yield Right("write", topics.model(device, "+"), topics.model(device, PROBE))
    yield Right("write", topics.health(device), topics.health(device))
    yield Right("write", topics.events(device), topics.events(device))
    yield Right("read", topics.status(device), topics.status(device))
    yield Right("write", topics.status(device), topics.status(device))
    if config.admin:
        yield Right("read", topics.trust("+"), topics.trust(PROBE))
        for target in targets:
            yield Right("read", topics.settings(target), topics.settings(target))
        yield Right("read", topics.request(device, "+"), topics.request(device, PROBE))
        yield Right("write", topics.response(device, "+"), topics.response(device, PROBE))


class RightsCheck:
    def __init__(self, config: Config, device: str, ours: Prober, operator: Prober | None) -> None:
        self._config, self._device, self._ours, self._operator = config, device, ours, operator

    async def run(self, rights: list[Right]) -> list[Finding]:
        ours, observer = self._ours, self._operator or self._ours
        reads = [right for right in rights if right.verb == "read"]
        writes = {right.probe: right for right in rights if right.verb == "write" and right.probe}
        for right in reads:
            right.refused = not await ours.subscribe(right.subscription or right.rule)
        for topic, right in writes.items():
            if not ours.link.v5 and await observer.subscribe(topic) and self._operator:
                right.expected = "the operator's login did not receive it"
            # Whoever watches the status sees no change.
            kept = ours.received.get((topic, True)) if topic.endswith("/status") else None
            right.refused = not await ours.publish(topic, kept.payload if kept else PROBE_PAYLOAD)
        for right in reads:
            if right.probe in writes:
                if not writes[right.probe].refused:
                    right.expected = "what we sent there did not come back"
            elif right.probe and not (right.refused or self._arrived(right)):
                taken = await observer.publish(right.probe, PROBE_PAYLOAD)
                if taken and (observer.link.v5 or self._operator):
                    right.expected = "a message that the broker took there did not arrive"
        await self._try_a_real_blob(reads)
        await ours.until(
            lambda: all(right.refused or self._arrived(right) for right in rights), ours.timeout_s
        )
        return [self._finding(right) for right in rights]

    async def _try_a_real_blob(self, reads: list[Right]) -> None:
        topics = Topics(self._config.prefix)
        right = next((right for right in reads if right.rule == topics.blob("+", "+")), None)
        if right is None or self._arrived(right):
            return
        for message in list(self._ours.received.values()):
            address = topics.parse(message.topic)
            if not address or address.kind != "desired":
                continue
            with contextlib.suppress(ModeldropError):
                keys = load_trusted_keys(self._config.trust)
                claim = verify(
                    message.payload, target=address.target, model=address.model, keys=keys
                )
                if (release := claim.deployment.release) and not claim.deployment.mirror:
                    blob = topics.blob(address.model, release)
                    right.refused = not await self._ours.subscribe(blob)
                    right.expected = right.expected or (
                        f"the release of {address.model} did not arrive (if the broker has lost "
                        "it, push it again)"
                    )
                    return

    def _arrived(self, right: Right) -> bool:
        if right.verb == "read":
            received = self._ours.received
            return any(wildcard_levels(right.rule, topic) is not None for topic, _ in received)
        observer = self._operator or self._ours
        return self._ours.link.v5 or (right.probe, False) in observer.received

    def _finding(self, right: Right) -> Finding:
        what, user = f"{right.verb} {right.rule}", self._config.username
        if not right.refused and self._arrived(right):
            return ok("permission", what)
        if right.refused or right.expected:
            why = "the broker refused it" if right.refused else right.expected
            remedy = f"allow it in the broker's ACL; for Mosquitto: `topic {what}`"
            if user:
                remedy += f" under `user {user}`"
                if user != self._device and self._device in right.rule.split("/"):
                    remedy += f". If the ACL goes by user name, name this device {user} (--device)"
            if right.alternative:
                remedy += f". Or, {right.alternative}"
            if right.optional:
                return warning("permission", f"{what}: {why}; Response Topics need it", remedy)
            return failed("permission", f"{what}: {why}", remedy)
        why = (
            "MQTT 3.1.1 hides a refusal" if right.verb == "write" else "no message came to prove it"
        )
        remedy = "give a login that may test it: --operator FILE"
        return unproved(
            "permission", f"{what}: {why}", remedy if right.probe else "try when there is one"
        )
