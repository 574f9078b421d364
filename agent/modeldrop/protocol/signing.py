"""DSSE envelopes signed with Ed25519. The bytes are verified first, and parsed after."""

import base64
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import BeforeValidator, Field, PlainSerializer

from modeldrop.protocol.deployment import Claim, Deployment, Lease
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import Schema, digest_of

MAX_ENVELOPE_BYTES = 60 * 1024
_DEPLOYMENT = "application/vnd.modeldrop.deployment+json"
_LEASE = "application/vnd.modeldrop.lease+json"


@dataclass(frozen=True)
class TrustedKey:
    public: Ed25519PublicKey
    models: tuple[str, ...] = ("*",)
    native_code: bool = True

    def may_deploy(self, model: str) -> bool:
        return any(fnmatchcase(model, pattern) for pattern in self.models)


TrustedKeys = Mapping[str, TrustedKey]
"""By key id."""


def _from_base64(text: Any) -> bytes:
    """DSSE allows either alphabet."""
    if not isinstance(text, str | bytes):
        raise ValueError("expected base64")
    return base64.b64decode(text, b"-_", validate=True)


_Base64 = Annotated[
    bytes,
    BeforeValidator(_from_base64),
    PlainSerializer(lambda data: base64.b64encode(data).decode(), return_type=str),
]


class Signature(Schema):
    keyid: str = ""
    """Only a hint, which other DSSE signers make in their own ways or leave out."""
    sig: _Base64


class Envelope(Schema):
    payload_type: str = Field(alias="payloadType")
    payload: _Base64
    signatures: Annotated[tuple[Signature, ...], Field(max_length=8)] = ()


def key_id(public: Ed25519PublicKey) -> str:
    return digest_of(public.public_bytes(Encoding.Raw, PublicFormat.Raw))[:16]


def sign(document: Deployment | Lease, key: Ed25519PrivateKey) -> bytes:
    kind, payload = _LEASE if isinstance(document, Lease) else _DEPLOYMENT, document.encode()
    signature = Signature(
        keyid=key_id(key.public_key()), sig=base64.b64encode(key.sign(_signed_bytes(kind, payload)))
    )
    envelope = Envelope(
        payloadType=kind, payload=base64.b64encode(payload), signatures=(signature,)
    ).encode()
    _check_size(envelope)
    return envelope


def verify(envelope: bytes, *, target: str, model: str, keys: TrustedKeys) -> Claim:
    """Check a deployment that came on the `desired` topic of `target` and `model`."""
    opened = _open(envelope, _DEPLOYMENT)
    signers = _signers(opened, keys)
    signer = next((s for s in signers if keys[s].may_deploy(model)), None)
    if signer is None:
        raise Rejected(Code.NOT_PERMITTED, f"key {signers[0]} may not deploy {model} here")
    deployment = Deployment.decode(opened.payload)
    if (deployment.target, deployment.model) != (target, model):
        raise Rejected(
            Code.WRONG_ADDRESS,
            f"it was signed for {deployment.model} on {deployment.target}, "
            f"not for {model} on {target}",
        )
    return Claim(deployment, signer, digest_of(opened.payload), opened.payload)


def peek(envelope: bytes) -> Deployment:
    """Read a deployment that may be forged: to show it or to spare its blobs, never to obey it."""
    return Deployment.decode(_open(envelope, _DEPLOYMENT).payload)


def peek_lease(envelope: bytes) -> Lease:
    return Lease.decode(_open(envelope, _LEASE).payload)


def _signed_bytes(kind: str, payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind.encode(), len(payload), payload)


def _check_size(envelope: bytes) -> None:
    if len(envelope) > MAX_ENVELOPE_BYTES:
        raise Rejected(
            Code.TOO_LARGE,
            f"the deployment has {len(envelope)} bytes, and the limit is {MAX_ENVELOPE_BYTES}",
        )


def _open(envelope: bytes, kind: str) -> Envelope:
    _check_size(envelope)
    try:
        opened = Envelope.decode(envelope)
    except Rejected as error:
        raise Rejected(Code.UNSIGNED, f"it is not a signed DSSE envelope ({error})") from None
    if opened.payload_type != kind:
        raise Rejected(Code.MALFORMED, f"the envelope's payloadType is not {kind}")
    return opened


def _signers(envelope: Envelope, keys: TrustedKeys) -> list[str]:
    if not envelope.signatures:
        raise Rejected(Code.UNSIGNED, "the envelope has no signature")
    signers, message = [], _signed_bytes(envelope.payload_type, envelope.payload)
    for signature in envelope.signatures:
        for name in [signature.keyid] if signature.keyid in keys else keys:
            with contextlib.suppress(InvalidSignature):
                keys[name].public.verify(signature.sig, message)
                signers.append(name)
    if signers:
        return signers
    if named := next((s.keyid for s in envelope.signatures if s.keyid in keys), None):
        raise Rejected(Code.BAD_SIGNATURE, f"the signature is not that of key {named}")
    raise Rejected(
        Code.UNTRUSTED_KEY,
        f"it is signed by key {envelope.signatures[0].keyid[:16]!r}, which is not trusted here",
    )
