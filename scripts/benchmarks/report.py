"""Printing figures, each with its spread and against its goals."""

import operator
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_RELATIONS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge}


class Goal(NamedTuple):
    relation: str
    bound: float


def ratios(over: Sequence[float], under: Sequence[float]) -> list[float]:
    """Round by round."""
    return [a / b for a, b in zip(over, under, strict=True)]


class Report:
    def __init__(self) -> None:
        self.met = 0
        self.missed: list[str] = []
        self._heading = ""

    def heading(self, text: str) -> None:
        self._heading = text
        print(f"\n{text}", flush=True)

    def note(self, text: str) -> None:
        print(f"  {text}", flush=True)

    def side_by_side(self, samples: Mapping[str, Sequence[float]], unit: str) -> None:
        for name, values in samples.items():
            self.figure(name, values, unit)

    def figure(
        self,
        name: str,
        samples: Sequence[float],
        unit: str,
        *goals: Goal,
        value: float | None = None,
    ) -> None:
        """The median of the samples, unless `value` is given, and their range."""
        value = statistics.median(samples) if value is None else value
        spread = f"({_short(min(samples))} to {_short(max(samples))})" if samples[1:] else ""
        verdicts = []
        for relation, bound in goals:
            met = _RELATIONS[relation](value, bound)
            verdicts.append(f"{relation} {bound:g}: {'met' if met else 'MISSED'}")
            self.met += met
            if not met:
                self.missed.append(f"{self._heading}: {name} is not {relation} {bound:g}")
        line = f"{name:<52}{_short(value):>8} {unit:<7}{spread:<22}{', '.join(verdicts)}"
        self.note(line.rstrip())


def _short(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:#.3g}".rstrip(".")
