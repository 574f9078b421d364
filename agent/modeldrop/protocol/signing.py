"""DSSE envelopes signed with Ed25519. The bytes are verified first, and parsed after."""

import base64
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import BeforeValidator, Field, PlainSerializer

from modeldrop.protocol.deployment import Claim, Deployment, Lease, address_of
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import Schema, digest_of
from modeldrop.protocol.signed import D, Document, Signed

MAX_ENVELOPE_BYTES = 60 * 1024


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


def sign(document: Document, key: Ed25519PrivateKey) -> bytes:
    kind, payload = document.payload_type, document.encode()
    signature = Signature(
        keyid=key_id(key.public_key()), sig=base64.b64encode(key.sign(_signed_bytes(kind, payload)))
    )
    envelope = Envelope(
        payloadType=kind, payload=base64.b64encode(payload), signatures=(signature,)
    ).encode()
    _check_size(envelope, type(document).__name__.lower())
    return envelope


def verify_document(
    kind: type[D],
    envelope: bytes,
    *,
    address: str,
    keys: TrustedKeys,
    permits: Callable[[TrustedKey], bool] = lambda key: True,
) -> Signed[D]:
    """Check a document that came on the topic of `address`."""
    opened = _open(envelope, kind.payload_type)
    signers = _signers(opened, keys)
    signer = next((name for name in signers if permits(keys[name])), None)
    if signer is None:
        raise Rejected(Code.NOT_PERMITTED, f"key {signers[0]} may not sign for {address} here")
    document = kind.decode(opened.payload)
    if document.address() != address:
        raise Rejected(
            Code.WRONG_ADDRESS, f"it was signed for {document.address()}, not for {address}"
        )
    signatures = tuple(signature.model_dump() for signature in opened.signatures)
    return Signed(document, signer, digest_of(opened.payload), opened.payload, signatures)


def verify(envelope: bytes, *, target: str, model: str, keys: TrustedKeys) -> Claim:
    """Check a deployment that came on the `desired` topic of `target` and `model`."""
    signed = verify_document(
        Deployment,
        envelope,
        address=address_of(target, model),
        keys=keys,
        permits=lambda key: key.may_deploy(model),
    )
    return Claim(**vars(signed))


def envelope_of(signed: Signed[D]) -> bytes:
    """An envelope with the same payload and signatures as the one that `signed` came in."""
    return Envelope(
        payloadType=signed.document.payload_type,
        payload=base64.b64encode(signed.payload),
        signatures=tuple(map(Signature.model_validate, signed.signatures)),
    ).encode()


def peek(envelope: bytes) -> Deployment:
    """Read a deployment that may be forged: to show it or to spare its blobs, never to obey it."""
    return Deployment.decode(_open(envelope, Deployment.payload_type).payload)


def peek_lease(envelope: bytes) -> Lease:
    return Lease.decode(_open(envelope, Lease.payload_type).payload)


def _signed_bytes(kind: str, payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind.encode(), len(payload), payload)


def _check_size(envelope: bytes, what: str) -> None:
    if len(envelope) > MAX_ENVELOPE_BYTES:
        raise Rejected(
            Code.TOO_LARGE,
            f"the {what} has {len(envelope)} bytes, and the limit is {MAX_ENVELOPE_BYTES}",
        )


def _open(envelope: bytes, kind: str) -> Envelope:
    _check_size(envelope, "envelope")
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
