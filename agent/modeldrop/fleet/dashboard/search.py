"""The page's filter: whole words, `field:value`, wildcards, `a,b` for either and `-` for not."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.rollout.overview import Rollout
from modeldrop.protocol.condition import Assessment
from modeldrop.protocol.errors import Code, Rejected

_MAX_CHARS = 300


class Candidate(NamedTuple):
    device: Device
    assessment: Assessment
    rollouts: tuple[Rollout, ...]

    def served(self) -> dict[str, str]:
        return {name: m.serving.version for name, m in self.device.models.items() if m.serving}

    def codes(self) -> list[str]:
        loads = filter(None, map(self.device.load, self.device.models))
        errors = [load.last_error.code for load in loads if load.last_error]
        return [*(finding.code for finding in self.assessment.findings), *errors]

    def reports(self) -> list[tuple[str, str]]:
        """The phase and the runtime of each model."""
        reports = filter(None, map(self.device.models.get, self.device.present_models))
        return [
            (r.update.phase if r.update else "", r.serving.runtime if r.serving else "")
            for r in reports
        ]


_Field = Callable[[Candidate], Iterable[str]]
_NAMES: dict[str, _Field] = {
    "device": lambda c: [c.device.name],
    "group": lambda c: c.device.status.groups if c.device.status else (),
    "model": lambda c: c.device.present_models,
}
"""A bare word also matches a part of these, as `dock` does in `dock-1`."""
_WORDS: dict[str, _Field] = {
    "state": lambda c: [c.device.state],
    "condition": lambda c: [c.assessment.condition],
    "version": lambda c: c.served().values(),
    "phase": lambda c: [phase for phase, _ in c.reports()],
    "runtime": lambda c: [runtime for _, runtime in c.reports()],
    "code": Candidate.codes,
    "is": lambda c: [
        *(["drift"] if c.device.drift else []),
        *("pinned" for wanted in c.device.wanted.values() if wanted.pin),
    ],
}
_FIELDS: dict[str, _Field] = {
    **_NAMES,
    **_WORDS,
    "agent": lambda c: [c.device.status.agent] if c.device.status else (),
    "key": lambda c: c.device.status.keys if c.device.status else (),
    "wanted": lambda c: [wanted.version or "removal" for wanted in c.device.wanted.values()],
    "serves": lambda c: [f"{m}@{c.served().get(m, '')}" for m in c.device.present_models],
    "rollout": lambda c: [
        f"{r.model}@{r.target}={r.members[c.device.name]}"
        for r in c.rollouts
        if c.device.name in r.members
    ],
}


def parse(search: str) -> Callable[[Candidate], bool]:
    """Every term must hold."""
    if len(search) > _MAX_CHARS:
        raise Rejected(Code.TOO_LARGE, f"A filter has {_MAX_CHARS} characters at most.")
    terms = [_term(text) for text in search.casefold().split()]
    return lambda candidate: all(term(candidate) for term in terms)


def _term(text: str) -> Callable[[Candidate], bool]:
    negated, text = text.startswith("-"), text.removeprefix("-")
    name, colon, value = text.partition(":")
    if colon and name not in _FIELDS:
        raise Rejected(Code.BAD_INPUT, f"There is no field {name}. Use {', '.join(_FIELDS)}.")
    values, patterns = (_FIELDS[name], value) if colon else (_any_word, text)
    either = [pattern for pattern in patterns.split(",") if pattern]
    if not either:
        return lambda candidate: True  # it is still being typed

    def holds(candidate: Candidate) -> bool:
        found = (fnmatchcase(one.casefold(), p) for one in values(candidate) for p in either)
        return any(found) != negated

    return holds


def _any_word(candidate: Candidate) -> Iterable[str]:
    for field in _NAMES.values():
        for name in field(candidate):
            yield from (name, *re.split("[-_.]", name))
    for field in _WORDS.values():
        yield from field(candidate)
