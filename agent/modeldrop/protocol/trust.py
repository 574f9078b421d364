"""The fleet's keys as a chain of signed versions, under the rules of TUF's root metadata.

Version N is signed by the threshold of the admins of version N-1, and by that of its own. No
version expires, since a board may have no clock.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import Schema
from modeldrop.protocol.signed import D, Document, Signed
from modeldrop.protocol.signing import (
    MAX_SIGNATURES,
    PublicKey,
    TrustedKey,
    TrustedKeys,
    decode_public_key,
    envelope_of,
    key_id,
    peek_document,
    verify_document,
)

MAX_VERSIONS = 1000


def _is_a_key(text: str) -> str:
    decode_public_key(text)
    return text


EncodedKey = Annotated[str, AfterValidator(_is_a_key)]


@dataclass(frozen=True)
class Admins:
    """The keys that manage a device, and how many of them must sign."""

    keys: Mapping[str, PublicKey]
    threshold: int
    since: int = 1
    """Of a config's admins: no version of the fleet's keys before this one counts."""

    @classmethod
    def of(cls, keys: Sequence[PublicKey], threshold: int, since: int = 1) -> Self:
        return cls({key_id(key): key for key in keys}, threshold, since)

    def verify(self, kind: type[D], envelope: bytes, address: str) -> Signed[D]:
        signed = self.verify_signatures(kind, envelope, address)
        signed.document.check_supported()
        return signed

    def verify_signatures(self, kind: type[D], envelope: bytes, address: str) -> Signed[D]:
        """It passes a document that only a later modeldrop can obey."""
        keys = {name: TrustedKey(key, signatures=self.threshold) for name, key in self.keys.items()}
        try:
            return verify_document(kind, envelope, address=address, keys=keys)
        except Rejected as error:
            if error.code == Code.UNTRUSTED_KEY:
                raise Rejected(error.code, f"{error} as an admin") from None
            raise


class ReleaseKey(Schema):
    """As an entry of a config's `trust`."""

    key: EncodedKey
    models: tuple[str, ...] = ("*",)
    native_code: bool = True
    signatures: Annotated[int, Field(ge=1, le=MAX_SIGNATURES)] = 1

    def trusted(self) -> TrustedKey:
        public = decode_public_key(self.key)
        return TrustedKey(public, self.models, self.native_code, self.signatures)


class FleetKeys(Document):
    """On `trust/N`. A key is the base64 of its DER form, which is the body of its PEM file."""

    payload_type = "application/vnd.modeldrop.trust+json"

    version: Annotated[int, Field(ge=1, le=MAX_VERSIONS)]
    issued_at: str = ""
    admins: tuple[EncodedKey, ...]
    threshold: Annotated[int, Field(ge=1, le=MAX_SIGNATURES)]
    keys: tuple[ReleaseKey, ...] = ()
    """Trusted beside the keys of a board's own config."""
    revoked: tuple[str, ...] = ()
    """Ids of keys that may sign no release again, even if a board's own config names them."""

    @model_validator(mode="after")
    def _can_be_followed(self) -> Self:
        if (count := len(self.admin_keys().keys)) < self.threshold:
            raise ValueError(f"a threshold of {self.threshold} needs more than {count} admin(s)")
        return self

    def address(self) -> str:
        return address_of(self.version)

    def position(self) -> int:
        return self.version

    def admin_keys(self) -> Admins:
        return Admins.of([decode_public_key(key) for key in self.admins], self.threshold)

    def release_keys(self, own: TrustedKeys, revoked: Collection[str]) -> dict[str, TrustedKey]:
        """A board's `own` entry for a key outranks the fleet's, unless the key is revoked."""
        added = (entry.trusted() for entry in self.keys)
        keys = {key_id(key.public): key for key in added} | dict(own)
        return {name: key for name, key in keys.items() if name not in revoked}


def address_of(version: int) -> str:
    return f"version {version} of the fleet's keys"


@dataclass(frozen=True)
class Chain:
    """The versions that have been verified, starting from the admins in a config."""

    anchor: Admins
    versions: tuple[Signed[FleetKeys], ...] = ()
    passed: int = 0
    """How many of the first versions are from before the time of the anchor's admins."""

    @property
    def latest(self) -> FleetKeys | None:
        return self.versions[-1].document if self.versions else None

    @property
    def version(self) -> int:
        return self.latest.version if self.latest else 0

    @property
    def next_version(self) -> int:
        return max((self.version or self.passed) + 1, self.anchor.since)

    @property
    def admins(self) -> Admins:
        return self.latest.admin_keys() if self.latest else self.anchor

    @property
    def revoked(self) -> frozenset[str]:
        return frozenset(name for signed in self.versions for name in signed.document.revoked)

    def with_version(self, version: int, envelope: bytes) -> Self:
        """Raises unless it is the next one."""
        if not max(self.version + 1, self.anchor.since) <= version <= self.next_version:
            raise Rejected(
                Code.STALE if version < self.next_version else Code.VERSION_SKIPPED,
                f"version {version} of the fleet's keys came where {self.next_version} is due",
            )
        signed = self.admins.verify(FleetKeys, envelope, address_of(version))
        signed.document.admin_keys().verify(FleetKeys, envelope, address_of(version))
        return replace(self, versions=(*self.versions, signed))

    def passing_over(self, version: int, envelope: bytes) -> Self:
        """For a version that `with_version` refused.

        A board may be set up after the first admins have been replaced. Its chain then starts at
        the first version that its own admins signed.
        """
        if not self.versions and version == self.next_version:
            with contextlib.suppress(Rejected):
                admins = peek_document(FleetKeys, envelope).admin_keys()
                admins.verify(FleetKeys, envelope, address_of(version))
                return replace(self, passed=version)
        return self

    def walk(self, envelopes: Iterable[tuple[int, bytes]]) -> Self:
        """As far as `envelopes` lead. Each comes with its version, which may be there twice."""
        for version, envelope in sorted(envelopes, key=lambda pair: pair[0]):
            try:
                self = self.with_version(version, envelope)
            except Rejected:
                self = self.passing_over(version, envelope)
        return self

    def envelopes(self) -> dict[int, bytes]:
        return {signed.document.version: envelope_of(signed) for signed in self.versions}

    def release_keys(self, own: TrustedKeys) -> dict[str, TrustedKey]:
        return self.latest.release_keys(own, self.revoked) if self.latest else dict(own)
