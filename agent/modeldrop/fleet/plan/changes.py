"""What a plan consists of, and how it reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import tomlkit

from modeldrop.protocol.text import some_names

LOST = "the broker has lost what devices hold, so it is published again"
_MAX_NAMED = 40


class Action(StrEnum):
    """The values are public."""

    ADD = "add"
    CHANGE = "change"
    RESTORE = "restore"
    """Devices hold it, and the broker has lost it or some of its blobs."""
    REORDER = "reorder"
    """It is signed again as it is, so that it outranks another."""
    RESUME = "resume"
    HALT = "halt"
    REMOVE = "remove"
    WITHDRAW = "withdraw"


_MARKS = {Action.ADD: "+", Action.REMOVE: "-", Action.WITHDRAW: "-"}


@dataclass(frozen=True)
class Change:
    target: str
    model: str | None
    action: Action
    summary: str
    values: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    """What differs, before and after. None stands for a key that is not set."""
    remarks: Sequence[str] = ()
    devices: Sequence[str] = ()
    """Those that it reaches."""
    passed_over: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The target's other devices, by the reason."""
    kind: str = "model"
    """Or `settings` or `keys`, which have no `model`."""

    def lines(self) -> Iterator[str]:
        subject = f"{self.target}: {self.model or self.kind}"
        yield f"{_MARKS.get(self.action, '~')} {subject} {self.summary}".rstrip()
        for key, (before, after) in self.values.items():
            if before is not None:
                yield f"    - {key} = {toml_value(before)}"
            if after is not None:
                yield f"    + {key} = {toml_value(after)}"
        yield from (f"    {remark}" for remark in self.remarks)
        yield f"    reaches {counted(self.devices) if self.devices else 'no known device'}"
        for reason, names in self.passed_over.items():
            yield f"    not {named(names)}: {reason}"

    def to_json(self) -> dict[str, Any]:
        values = {key: {"before": old, "after": new} for key, (old, new) in self.values.items()}
        return vars(self) | {"values": values}


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """A table is compared key by key."""
    found: dict[str, tuple[Any, Any]] = {}
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if (old or new) and all(isinstance(side, dict | None) for side in (old, new)):
            inner = differences(old or {}, new or {})
            found |= {f"{key}.{name}": pair for name, pair in inner.items()}
        elif old != new:
            found[key] = old, new
    return found


def named(names: Sequence[str]) -> str:
    return some_names(names, _MAX_NAMED)


def counted(names: Sequence[str]) -> str:
    return f"{len(names):,} device{'s' * (len(names) != 1)}: {named(names)}"


def toml_value(value: Any) -> str:
    array = tomlkit.array()  # in which a table is written on one line
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    array.append(int(value) if is_whole else value)
    return array.as_string()[1:-1]
