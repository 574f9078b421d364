"""One device, as its reports and the broker's deployments describe it."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

from modeldrop.protocol.status import Health, ModelStatus, Status
from modeldrop.protocol.topics import targets_of

_MISSED_HEALTH_MESSAGES = 3


@dataclass(frozen=True)
class Wanted:
    """What the deployments on the broker ask of a device. A removal has no version."""

    version: str | None
    release: str | None
    target: str
    sequence: int
    pin: bool


@dataclass
class Device:
    """What one device last said about itself."""

    name: str
    status: Status | None = None
    health: Health | None = None
    models: dict[str, ModelStatus] = field(default_factory=dict)
    last_seen: float | None = None
    """The Unix time of its last health message, where that can be told."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """What is wrong with each of its messages that could not be read, by topic."""
    wanted: dict[str, Wanted] = field(default_factory=dict)

    @property
    def state(self) -> str:
        """`online`, `stopped`, `offline`, `unknown`, or `silent`: online with no fresh health."""
        if self.status is None:
            return "unknown"
        if self.status.state != "online":
            return self.status.state if self.status.state in ("stopped", "offline") else "unknown"
        age_s = time.time() - self.last_seen if self.last_seen else 0
        fresh = self.health and age_s <= _MISSED_HEALTH_MESSAGES * self.health.interval_s + 5
        return "online" if fresh else "silent"

    @property
    def targets(self) -> tuple[str, ...]:
        return targets_of(self.name, self.status.groups if self.status else ())

    @property
    def drift(self) -> list[str]:
        """The models of which it does not serve what is wanted."""
        served = {name: m.serving.release for name, m in self.models.items() if m.serving}
        return [
            name for name, desired in self.wanted.items() if served.get(name) != desired.release
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.name,
            "state": self.state,
            "last_seen": self.last_seen,
            "status": self.status.model_dump(mode="json") if self.status else None,
            "health": self.health.model_dump(mode="json") if self.health else None,
            "models": {name: m.model_dump(mode="json") for name, m in sorted(self.models.items())},
            "wanted": {name: asdict(desired) for name, desired in self.wanted.items()},
            "drift": self.drift,
            "unreadable": self.unreadable,
        }
