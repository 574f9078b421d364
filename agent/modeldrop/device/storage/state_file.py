"""One model's state on disk."""

import contextlib
import dataclasses
import logging

from modeldrop.config.copies import read_copies
from modeldrop.device.model.state import ModelState, StoredClaim
from modeldrop.device.storage.durable import on_disk, write_copies
from modeldrop.device.storage.store import Store
from modeldrop.protocol.errors import Rejected, Unavailable
from modeldrop.protocol.signing import TrustedKeys, envelope_of, verify

log = logging.getLogger(__name__)


def with_new_signers(state: ModelState, keys: TrustedKeys) -> ModelState:
    """A stored claim may carry the signature of a key that was not trusted when it came."""
    for claim in state.verified_claims():
        if len(claim.signatures) > len(claim.signers):
            address = {"target": claim.deployment.target, "model": claim.deployment.model}
            with contextlib.suppress(Rejected):
                state = state.with_claim(verify(envelope_of(claim), **address, keys=keys))
    return state


class StateFile:
    """Knows what the disk holds, so that a state which changes nothing there costs no write."""

    def __init__(self, store: Store) -> None:
        self._store, self._path = store, store.folder / "state.json"
        self._saved: bytes | None = ModelState().encode()
        self.unsaved: Unavailable | None = None
        """Why the disk is behind the state in memory."""

    def load(self, keys: TrustedKeys) -> tuple[ModelState, str | None]:
        """Blocks. Gives the state, and a description of any damage that was found."""
        copies = read_copies(self._path, ModelState)
        if (state := copies.document) is None:
            if not (copies.damaged or any(self._store.folder.glob("files/*"))):
                return ModelState(), None
            return ModelState(), (
                f"{self._path} and its copy are damaged or missing. The model's files are kept, "
                "and it waits for a deployment, which may be an old one: push again"
            )
        self._saved = state.encode() if copies.in_step else None
        if not copies.sealed:
            state = self._from_layout_1(state)
        genuine = tuple(claim for claim in state.claims if self._is_genuine(claim, keys))
        if genuine != state.claims:
            why = f"a deployment in {self._path} is damaged, and was dropped: push again"
            return state.replace(claims=genuine), why
        why = f"{copies.damaged[0]} was damaged or missing" if copies.damaged else ""
        state = with_new_signers(state, keys)
        return state, f"{why}, and its other copy took its place" if why else None

    async def save(self, state: ModelState) -> None:
        if (encoded := state.encode()) != self._saved:
            await on_disk(lambda: write_copies(self._path, state))
            self._saved = encoded
        self.unsaved = None

    async def save_best_effort(self, state: ModelState) -> None:
        try:
            await self.save(state)
        except Unavailable as error:
            if not self.unsaved:
                model = self._store.model
                log.error("%s: %s", model, error, extra={"model": model, "code": error.code})
            self.unsaved = error

    def _is_genuine(self, stored: StoredClaim, keys: TrustedKeys) -> bool:
        """A claim under a key that is not trusted cannot be checked, and is not obeyed either."""
        try:
            claim, key = stored.claim, keys.get(stored.key_id)
            if key and key.may_deploy(self._store.model) and claim.signatures:
                address = {"target": claim.deployment.target, "model": self._store.model}
                alone = {stored.key_id: dataclasses.replace(key, signatures=1)}
                verify(envelope_of(claim), **address, keys=alone)
        except (Rejected, ValueError):
            return False
        return True

    def _from_layout_1(self, state: ModelState) -> ModelState:
        for old in state.installed:
            if release := self._store.release(old.release):
                native_code = release.needs_native_code(old.variants)
                state = state.with_changed(old.release, native_code=native_code)
        return state
