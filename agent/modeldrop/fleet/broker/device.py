"""One device, as its reports and the broker's deployments describe it."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

from modeldrop.protocol.condition import (
    Assessment,
    Evidence,
    OnBroker,
    Wanted,
    assess,
    serving_health,
)
from modeldrop.protocol.status import Health, ModelHealth, ModelStatus, Status
from modeldrop.protocol.topics import targets_of

_MISSED_HEALTH_MESSAGES = 3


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
    on_broker: OnBroker | None = field(default=None, repr=False)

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

    @property
    def present_models(self) -> list[str]:
        """The models that it has or should have, which leaves out those that were removed."""
        kept = (name for name, report in self.models.items() if not report.is_removed())
        return sorted({*kept, *self.drift})

    @property
    def fresh_health(self) -> Health | None:
        return self.health if self.state == "online" else None

    def load(self, model: str) -> ModelHealth | None:
        """How the release that serves is doing at present, if the device has said so."""
        return serving_health(self.fresh_health, model, self.models.get(model) or ModelStatus())

    def assess(self) -> Assessment:
        """Its `condition`, the `reason` for that, and all `findings`."""
        reports = (self.status, self.health, self.models, self.last_seen, self.unreadable)
        return assess(Evidence(self.state, *reports, self.wanted, self.on_broker))

    def to_json(self) -> dict[str, Any]:
        assessment = self.assess()
        return {
            "device": self.name,
            "state": self.state,
            "condition": assessment.condition,
            "reason": asdict(assessment.reason) if assessment.reason else None,
            "findings": [asdict(finding) for finding in assessment.findings],
            "last_seen": self.last_seen,
            "status": self.status.model_dump(mode="json") if self.status else None,
            "health": self.health.model_dump(mode="json") if self.health else None,
            "models": {name: m.model_dump(mode="json") for name, m in sorted(self.models.items())},
            "wanted": {name: asdict(desired) for name, desired in self.wanted.items()},
            "drift": self.drift,
            "unreadable": self.unreadable,
        }
