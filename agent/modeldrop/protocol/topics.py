"""Every topic is built and parsed here."""

import re
from typing import NamedTuple

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import NAME_PATTERN

ALL = "all"
MAX_TAIL_LEVELS = 3
PROBE = "_probe"
"""Stands where a model's name would, and is not a valid one."""
MODEL_LIST = "_models"
"""Also not a valid name, so a reader of deployments that does not know it passes it over."""
PROBE_PAYLOAD = b'{"probe": "modeldrop doctor"}'
"""What `doctor` sends to learn whether it may write a topic. Readers of that topic ignore it."""

_NAME = re.compile(NAME_PATTERN)
# Wildcards, and the characters for which a broker may close the connection.
_UNPUBLISHABLE = re.compile(
    "[#+\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef"
    + "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
    + "]"
)


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def check_name(text: str, what: str) -> str:
    if not is_name(text):
        raise Rejected(
            Code.BAD_INPUT,
            f"{text!r} is not a valid {what} name: use up to 64 letters, digits, '.', '_' "
            "and '-', starting with a letter or digit",
        )
    return text


def check_target(target: str) -> str:
    kind, _, name = target.partition("/")
    if target != ALL and kind not in ("groups", "devices"):
        raise Rejected(Code.BAD_INPUT, f"{target!r} is not a target: all, groups/G or devices/D")
    if target != ALL:
        check_name(name, kind.removesuffix("s"))
    return target


def is_publishable(topic: str) -> bool:
    return bool(topic) and not _UNPUBLISHABLE.search(topic) and len(topic.encode()) <= 0xFFFF


def is_filter(text: str) -> bool:
    levels = text.split("/")
    if levels[-1] == "#":
        levels[-1] = "+"
    return is_publishable("/".join("x" if level == "+" else level for level in levels))


def wildcard_levels(topic_filter: str, topic: str) -> list[str] | None:
    """The levels of `topic` that the filter's wildcards stand for, or None if it does not match."""
    wanted, levels, matched = topic_filter.split("/"), topic.split("/"), list[str]()
    for position, level in enumerate(wanted):
        if level == "#":
            return matched + levels[position:]
        if position >= len(levels) or level not in ("+", levels[position]):
            return None
        if level == "+":
            matched.append(levels[position])
    return matched if len(levels) == len(wanted) else None


def device_target(device: str) -> str:
    return f"devices/{device}"


def group_target(group: str) -> str:
    return f"groups/{group}"


def targets_of(device: str, groups: tuple[str, ...]) -> tuple[str, ...]:
    """The targets that address a device."""
    return (ALL, *map(group_target, groups), device_target(device))


def narrowness(target: str) -> int:
    return 0 if target == ALL else 1 if target.startswith("groups/") else 2


class Address(NamedTuple):
    """A parsed topic. Its parts are as they came, and may not be valid names."""

    target: str
    """Empty for `blobs`, `pending` and `trust`."""
    kind: str
    model: str
    tail: str | None

    @property
    def device(self) -> str:
        return self.target.removeprefix("devices/")


class Topics:
    """Pass "+" for a name to get a filter."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self._root = f"{prefix}/"

    def parse(self, topic: str) -> Address | None:
        if not topic.startswith(self._root):
            return None
        first, _, rest = topic[len(self._root) :].partition("/")
        if first in ("devices", "groups"):
            name, _, rest = rest.partition("/")
            target = f"{first}/{name}"
        elif first == ALL:
            target = ALL
        elif first in ("blobs", "pending", "trust"):
            target, rest = "", f"{first}/{rest}"
        else:
            return None
        parts = rest.split("/", 2)
        model = parts[1] if len(parts) > 1 else ""
        return Address(target, parts[0], model, parts[2] if len(parts) > 2 else None)

    def build(self, target: str, kind: str, model: str, tail: str | None = None) -> str:
        topic = f"{self._root}{target}/{kind}/{model}"
        return topic if tail is None else f"{topic}/{tail}"

    def desired(self, target: str, model: str) -> str:
        return self.build(target, "desired", model)

    def model_list(self) -> str:
        """Beside the deployments, where every ACL lets operators write and devices read."""
        return self.desired(ALL, MODEL_LIST)

    def blob(self, model: str, sha256: str) -> str:
        return f"{self._root}blobs/{model}/{sha256}"

    def pending(self, model: str, release: str) -> str:
        return f"{self._root}pending/{model}/{release}"

    def trust(self, version: int | str) -> str:
        return f"{self._root}trust/{version}"

    def settings(self, target: str) -> str:
        return f"{self._root}{target}/settings"

    def request(self, device: str, request_id: str) -> str:
        return self.build(device_target(device), "requests", request_id)

    def response(self, device: str, request_id: str) -> str:
        return self.build(device_target(device), "responses", request_id)

    def infer(self, target: str, model: str, tail: str | None = None) -> str:
        return self.build(target, "infer", model, tail)

    def results(self, target: str, model: str, tail: str | None = None) -> str:
        return self.build(target, "results", model, tail)

    def shared_jobs(self, group: str, model: str) -> str:
        return f"$share/{group}/{self.infer(group_target(group), model, '#')}"

    def probe(self, device: str) -> str:
        return self.infer(device_target(device), PROBE)

    def labels(self, device: str, model: str, tail: str | None = None) -> str:
        return self.build(device_target(device), "labels", model, tail)

    def captures(self, device: str, model: str, capture_id: str) -> str:
        return self.build(device_target(device), "captures", model, capture_id)

    def model(self, device: str, model: str) -> str:
        return self.build(device_target(device), "models", model)

    def status(self, device: str) -> str:
        return f"{self._root}devices/{device}/status"

    def health(self, device: str) -> str:
        return f"{self._root}devices/{device}/health"

    def events(self, device: str) -> str:
        return f"{self._root}devices/{device}/events"
