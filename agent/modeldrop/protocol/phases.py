"""The phases of an update, and which phase follows which."""

from enum import StrEnum


class Phase(StrEnum):
    FETCHING = "fetching"
    TESTING = "testing"
    TUNING = "tuning"
    SHADOWING = "shadowing"
    PROBATION = "probation"
    ACTIVE = "active"
    REJECTED = "rejected"
    ROLLED_BACK = "rolled_back"
    REMOVED = "removed"


class Trigger(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    """A permanent error."""
    STALLED = "stalled"
    """A transient error."""
    RESTARTED = "restarted"
    DAMAGED = "damaged"
    """A stored file no longer matches its digest."""


_P = Phase
# fmt: off
_COLUMNS =        Trigger.PASSED, Trigger.FAILED, Trigger.STALLED, Trigger.RESTARTED, Trigger.DAMAGED  # noqa: E501
_ROWS = {
    _P.FETCHING:  (_P.TESTING,    _P.REJECTED,    _P.FETCHING,     _P.FETCHING,       _P.FETCHING),
    _P.TESTING:   (_P.TUNING,     _P.REJECTED,    _P.TESTING,      _P.FETCHING,       _P.FETCHING),
    _P.TUNING:    (_P.SHADOWING,  _P.REJECTED,    _P.TUNING,       _P.FETCHING,       _P.FETCHING),
    _P.SHADOWING: (_P.PROBATION,  _P.REJECTED,    _P.SHADOWING,    _P.FETCHING,       _P.FETCHING),
    _P.PROBATION: (_P.ACTIVE,     _P.ROLLED_BACK, _P.PROBATION,    _P.PROBATION,      _P.FETCHING),
    _P.ACTIVE:    (_P.ACTIVE,     _P.ACTIVE,      _P.ACTIVE,       _P.ACTIVE,         _P.FETCHING),
}
# fmt: on
TRANSITIONS = {
    (phase, trigger): after
    for phase, row in _ROWS.items()
    for trigger, after in zip(_COLUMNS, row, strict=True)
}

SERVING = frozenset({Phase.PROBATION, Phase.ACTIVE})
REFUSED = frozenset({Phase.REJECTED, Phase.ROLLED_BACK})


def advance(phase: Phase, trigger: Trigger) -> Phase:
    """Only a new deployment leaves `rejected` or `rolled_back`."""
    return phase if phase in REFUSED else TRANSITIONS[phase, trigger]
