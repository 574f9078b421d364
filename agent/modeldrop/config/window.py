"""A time of day, from one minute to another."""

import re
from typing import NamedTuple, Self


class DailyWindow(NamedTuple):
    """In minutes after midnight. It may span midnight."""

    start: int
    end: int

    @classmethod
    def parse(cls, text: str) -> Self:
        time = r"\s*([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])\s*"
        if found := re.fullmatch(f"{time}-{time}", text):
            start, end = (60 * int(found[n]) + int(found[n + 1]) for n in (1, 3))
            if start % 1440 != end % 1440:
                return cls(start, end)
        raise ValueError("expected two different times of the day, such as 02:00-05:00")

    def contains(self, minute: int) -> bool:
        return (minute - self.start) % 1440 < (self.end - self.start) % 1440
