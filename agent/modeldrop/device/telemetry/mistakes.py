"""Mistakes that would otherwise show only as something that never happens."""

import logging
from collections.abc import Collection

from modeldrop.config.settings import Config
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.status import Problem, Refusal

log = logging.getLogger(__name__)

_MAX_REFUSALS = 16
_MAX_DETAIL_CHARS = 300
_NOT_MEANT_FOR_US = frozenset(
    {Code.STALE, Code.UNSIGNED, Code.MALFORMED, Code.TOO_LARGE, Code.WRONG_ADDRESS}
)
"""Junk and replays are events. They keep no operator's deployment from the device."""


class Refusals:
    """The deployments that are on the broker now, and that the device has refused."""

    def __init__(self) -> None:
        self._refused: dict[tuple[str, str], Refusal] = {}

    def note(self, model: str, target: str, envelope: bytes, error: Rejected | None) -> bool:
        """Call it for each message on a `desired` topic. Returns whether anything changed."""
        before = self._refused.pop((model, target), None)
        if error and error.code not in _NOT_MEANT_FOR_US and len(self._refused) < _MAX_REFUSALS:
            self._refused[model, target] = Refusal(
                model=model,
                target=target,
                envelope=digest_of(envelope),
                code=error.code,
                detail=error.message[:_MAX_DETAIL_CHARS],
            )
        return self._refused.get((model, target)) != before

    def clear(self) -> None:
        """For a new connection, on which the broker sends again what it still has."""
        self._refused.clear()

    def of(self, targets: Collection[str]) -> tuple[Refusal, ...]:
        return tuple(each for each in self._refused.values() if each.target in targets)


class UnusedSections:
    """The config's `[model.NAME]` and `[[streams]]` that match no model. Each is logged once."""

    def __init__(self) -> None:
        self._logged: tuple[Problem, ...] = ()

    def warnings(self, config: Config, models: Collection[str]) -> tuple[Problem, ...]:
        # It is no error, since a board may be set up before its model is pushed.
        has = ", ".join(sorted(models)) or "none yet"
        sections = {f"[model.{name}]": name for name in config.model}
        sections |= {f"[[streams]] for {each.model}": each.model for each in config.streams}
        found = tuple(
            Problem(
                code="unused_section",
                detail=f"{section} in the config matches no model; the device has {has}",
            )
            for section, name in sections.items()
            if name not in models
        )
        for warning in found:
            if warning not in self._logged:
                log.warning("%s", warning.detail, extra={"code": warning.code})
        self._logged = found
        return found
