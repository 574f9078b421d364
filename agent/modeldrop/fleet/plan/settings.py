"""Comparing the file's settings with the fleet's, and signing those that differ."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from modeldrop.config.overlay import locked_in
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import View
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.manage.authority import Authority
from modeldrop.fleet.manage.settings import changes, new_settings, settings_entries
from modeldrop.fleet.plan.changes import LOST, Action, Change, counted, named
from modeldrop.fleet.plan.file import at, table_name
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.management import NOT_MANAGED, Settings
from modeldrop.protocol.signing import SigningKey
from modeldrop.protocol.topics import ALL


class FleetSettings:
    """The newest settings of each target, on the broker or handed back by devices."""

    def __init__(self, view: View, keys: Sequence[SigningKey]) -> None:
        self.view, self.authority = view, Authority.read(view, keys)
        admins = {name for report in self.authority.reports.values() for name in report.admins}
        # With only a release key at hand, nothing would verify, and all would seem to be missing.
        self.is_verified = self.authority.is_configured or bool(admins & self.authority.ids)
        self.documents: dict[str, Settings] = {}
        self.entries: dict[str, Entry] = {}
        for entry in settings_entries(view):
            is_believed = not self.is_verified or self.authority.verifies(entry)
            if is_believed and isinstance(document := entry.document, Settings):
                self.documents[document.target], self.entries[document.target] = document, entry

    def is_on_broker(self, target: str) -> bool:
        with contextlib.suppress(Rejected):
            shown = Entry.read(self.view.settings.get(target, b""))
            return shown.digest == self.entries[target].digest
        return False


class SettingsPlan:
    def __init__(
        self, now: FleetSettings, wanted: Mapping[str, dict[str, Any]], prune: bool
    ) -> None:
        self.now = now
        before = {target: document.values for target, document in now.documents.items()}
        self._unlisted = sorted(t for t in before.keys() - wanted.keys() if before[t])
        self._wanted = {target: dict[str, Any]() for target in self._unlisted if prune}
        self._wanted.update(wanted)
        self._after = before | self._wanted
        found = (self._change(target, before.get(target, {})) for target in sorted(self._wanted))
        self.changes = [change for change in found if change]
        chain = now.authority.chain.envelopes() if now.is_verified else {}
        self.lost_keys = {n: envelope for n, envelope in chain.items() if n not in now.view.trust}
        """The versions of the fleet's keys that only devices have. New boards need them."""
        if self.lost_keys:
            summary = f"version {named(list(map(str, self.lost_keys)))}"
            managed = sorted(now.authority.reports)
            lost = Change(ALL, None, Action.RESTORE, summary, {}, [LOST], managed, kind="keys")
            self.changes.append(lost)
        self.notes = list(self._notes(prune))

    def signed(self, check: bool, ahead: bool = True) -> list[Entry]:
        """What is to be published. With `check`, it raises unless the keys are enough admins."""
        now, entries = self.now, []
        for change in (each for each in self.changes if each.kind == "settings"):
            target, old = change.target, now.documents.get(change.target)
            if change.action == Action.RESTORE and now.is_verified and not self._ahead(target):
                entries.append(now.entries[target])  # Devices have it, and need not apply it again.
                continue
            with at(table_name(target, "settings")):
                if check:
                    now.authority.check_enough(now.view.addressed(target), ahead, "--no-wait")
                values = self._wanted[target]
                entries.append(new_settings(now.view, now.authority, target, values, old))
        return entries

    def _change(self, target: str, before: Mapping[str, Any]) -> Change | None:
        values = {path: (old, new) for path, old, new in changes(before, self._wanted[target])}
        is_lost = target in self.now.documents and not self.now.is_on_broker(target)
        if not (values or is_lost or self._ahead(target)):
            return None
        if not values:
            action = Action.RESTORE
        elif not before:
            action = Action.ADD
        else:
            action = Action.CHANGE if self._wanted[target] else Action.REMOVE
        remarks = [LOST] * is_lost
        if values.keys() & {"groups", "update_groups"}:
            remarks.append("its devices then follow the models and settings of their new groups")
        by_reason: dict[str, list[str]] = {}
        for device in self.now.view.addressed(target):
            by_reason.setdefault(self._obstacle(device, target, values), []).append(device.name)
        reached = by_reason.pop("", [])
        return Change(target, None, action, "", values, remarks, reached, by_reason, "settings")

    def _ahead(self, target: str) -> bool:
        """Whether devices say that they follow newer ones than can be seen."""
        old = self.now.documents.get(target)
        sequences = (
            report.settings.get(target, -1) for report in self.now.authority.reports.values()
        )
        return max(sequences, default=-1) > (old.sequence if old else -1)

    def _obstacle(self, device: Device, target: str, changed: Mapping[str, Any]) -> str:
        """Why the change does not reach the device, or "" if it does."""
        if (report := self.now.authority.reports.get(device.name)) is None:
            return NOT_MANAGED
        if locked := locked_in(self._wanted[target], report.locked):
            return f"its own config locks {named(locked)}, so it will refuse them"
        for narrower in device.targets[device.targets.index(target) + 1 :]:
            own = {path for path, _, _ in changes({}, self._after.get(narrower, {}))}
            if changed and changed.keys() <= own:
                return f"{narrower} sets the same keys"
        return ""

    def _notes(self, prune: bool) -> Iterator[str]:
        if self._unlisted and not prune:
            yield f"{named(self._unlisted)}: settings are not in the file, and stay without --prune"
        refused: dict[str, list[str]] = {}
        for name, report in self.now.authority.reports.items():
            if report.settings_problem and self._wanted:
                refused.setdefault(report.settings_problem.code, []).append(name)
        for code, names in refused.items():
            yield f"settings are not in effect ({code}) on {counted(names)}"
