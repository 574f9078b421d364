"""The wall clock, which a board without a network may never have set. Standard library only."""

import time

_SET_AFTER = 1_735_689_600  # 2025: no modeldrop ran before, so an earlier clock is unset


def wall_time() -> float | None:
    """Unix time, or None while the clock is unset."""
    now = time.time()
    return now if now > _SET_AFTER else None
