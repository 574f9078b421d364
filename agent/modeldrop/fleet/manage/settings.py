"""A target's settings: what they are now, and the signed document that changes them."""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from modeldrop.config.overlay import check_values, leaves, locked_in
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.bundle.holdings import Holdings
from modeldrop.fleet.deploy.draft import issued_now
from modeldrop.fleet.manage.authority import Authority, managed
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import Settings


def settings_entries(view: View) -> list[Entry]:
    """The broker's, and those that devices hand back, the oldest first. None is verified.

    Make the view with `settings=True`.
    """
    holdings = Holdings.read(view)
    entries = (*holdings.handed_back(), *holdings.broker.values())
    return sorted(
        (e for e in entries if isinstance(e.document, Settings)), key=lambda e: e.order_key
    )


def current_settings(view: View, authority: Authority | None) -> dict[str, Settings]:
    """The newest of each target that the admins signed. With no `authority`, only to be shown."""
    genuine = (e for e in settings_entries(view) if authority is None or authority.verifies(e))
    return {s.target: s for entry in genuine if isinstance(s := entry.document, Settings)}


def new_settings(
    view: View, authority: Authority, target: str, values: Mapping[str, Any], old: Settings | None
) -> Entry:
    """Checked, and signed by those of the authority's keys that are admins."""
    check_values(values, target)
    reports = managed(view.addressed(target)).values()
    locked = [locked_in(values, report.locked) for report in reports]
    if locked and all(locked):
        raise Rejected(
            Code.SETTING_LOCKED,
            f"nothing was published: each device of {target} locks {', '.join(locked[0])} in its "
            "own config",
        )
    sequence = max(time.time_ns() // 1_000_000, old.sequence + 1 if old else 0)
    document = Settings(
        target=target, sequence=sequence, issued_at=issued_now(), values=dict(values)
    )
    entry = Entry.read(authority.sign(document))
    if entry.document != document:
        raise Rejected(Code.BAD_CONFIG, "a setting is a date, a time or an infinite number")
    return entry


def without(values: Mapping[str, Any], path: Sequence[str]) -> dict[str, Any]:
    """Raises KeyError if `path` is not set. A table that is left empty goes too."""
    left, (first, *rest) = copy.deepcopy(dict(values)), path
    inner = left.pop(first)
    if rest and not isinstance(inner, dict):
        raise KeyError(first)
    if rest and (remaining := without(inner, rest)):
        left[first] = remaining
    return left


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key that differs, with both values. None stands for a key that is not set."""
    before, after = (dict(leaves(dict(values), into_lists=False)) for values in (old, new))
    for path in sorted(before.keys() | after.keys()):
        if before.get(path) != after.get(path):
            yield path, before.get(path), after.get(path)
