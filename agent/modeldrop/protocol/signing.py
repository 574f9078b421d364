"""DSSE envelopes signed with Ed25519 or ECDSA P-256. Bytes are verified before they are parsed."""

import base64
import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Protocol, TypeGuard

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_der_public_key
from pydantic import BeforeValidator, Field, PlainSerializer

from modeldrop.protocol.deployment import Claim, Deployment, Lease, address_of
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import Schema, digest_of
from modeldrop.protocol.signed import D, Document, Signed

MAX_ENVELOPE_BYTES = 60 * 1024
MAX_SIGNATURES = 8

PublicKey = Ed25519PublicKey | ec.EllipticCurvePublicKey


class SigningKey(Protocol):
    """A private key, in a file or in a token. ECDSA signs the SHA-256 of the data, in DER."""

    def public_key(self) -> PublicKey: ...
    def sign(self, data: bytes, /) -> bytes: ...


@dataclass(frozen=True)
class TrustedKey:
    public: PublicKey
    models: tuple[str, ...] = ("*",)
    native_code: bool = True
    signatures: int = 1
    """How many trusted keys, this one included, must sign before its signature counts."""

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
    signatures: Annotated[tuple[Signature, ...], Field(max_length=MAX_SIGNATURES)] = ()


def key_id(public: PublicKey) -> str:
    if isinstance(public, Ed25519PublicKey):
        return digest_of(public.public_bytes(Encoding.Raw, PublicFormat.Raw))[:16]
    return digest_of(public.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint))[:16]


def is_public_key(key: object) -> TypeGuard[PublicKey]:
    is_p256 = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)
    return is_p256 or isinstance(key, Ed25519PublicKey)


def encode_public_key(public: PublicKey) -> str:
    der = public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return base64.b64encode(der).decode()


def decode_public_key(text: str) -> PublicKey:
    """Raises ValueError."""
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        if is_public_key(key := load_der_public_key(_from_base64(text))):
            return key
    raise ValueError("expected an Ed25519 or ECDSA P-256 public key")


def sign(document: Document, *keys: SigningKey) -> bytes:
    """With no key, the envelope is one for `add_signatures` to finish."""
    unsigned = Envelope(
        payloadType=document.payload_type, payload=base64.b64encode(document.encode())
    )
    return _with_signatures(unsigned, keys, type(document).__name__.lower())


def add_signatures(envelope: bytes, *keys: SigningKey) -> bytes:
    """The same payload, signed by `keys` too. The caller must know what the payload says."""
    return _with_signatures(_decode(envelope), keys, "envelope")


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
    permitted = sorted((n for n in signers if permits(keys[n])), key=lambda n: keys[n].signatures)
    if not permitted:
        raise Rejected(Code.NOT_PERMITTED, f"key {signers[0]} may not sign for {address} here")
    signer, *cosigners = permitted
    if len(permitted) < keys[signer].signatures:
        raise Rejected(
            Code.TOO_FEW_SIGNATURES,
            f"{address} needs the signatures of {keys[signer].signatures} trusted keys, and has "
            f"{len(permitted)} ({', '.join(permitted)})",
        )
    document = kind.decode(opened.payload)
    if document.address() != address:
        raise Rejected(
            Code.WRONG_ADDRESS, f"it was signed for {document.address()}, not for {address}"
        )
    signatures = tuple(signature.model_dump() for signature in opened.signatures)
    digest = digest_of(opened.payload)
    return Signed(document, signer, digest, opened.payload, signatures, tuple(sorted(cosigners)))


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


def peek_document(kind: type[D], envelope: bytes) -> D:
    """Read a document that may be forged: to show it or to copy it, never to obey it."""
    return kind.decode(_open(envelope, kind.payload_type).payload)


def peek(envelope: bytes) -> Deployment:
    """Read a deployment that may be forged: to show it or to spare its blobs, never to obey it."""
    return peek_document(Deployment, envelope)


def peek_lease(envelope: bytes) -> Lease:
    return peek_document(Lease, envelope)


def _with_signatures(opened: Envelope, keys: Iterable[SigningKey], what: str) -> bytes:
    by_id = {key_id(key.public_key()): key for key in keys}
    kept = [signature for signature in opened.signatures if signature.keyid not in by_id]
    if len(kept) + len(by_id) > MAX_SIGNATURES:
        raise Rejected(Code.TOO_LARGE, f"a document has {MAX_SIGNATURES} signatures at most")
    message = _signed_bytes(opened.payload_type, opened.payload)
    added = (
        Signature(keyid=n, sig=base64.b64encode(key.sign(message))) for n, key in by_id.items()
    )
    envelope = opened.model_copy(update={"signatures": (*kept, *added)}).encode()
    _check_size(envelope, what)
    return envelope


def _signed_bytes(kind: str, payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind.encode(), len(payload), payload)


def _check_size(envelope: bytes, what: str) -> None:
    if len(envelope) > MAX_ENVELOPE_BYTES:
        raise Rejected(
            Code.TOO_LARGE,
            f"the {what} has {len(envelope)} bytes, and the limit is {MAX_ENVELOPE_BYTES}",
        )


def _decode(envelope: bytes) -> Envelope:
    _check_size(envelope, "envelope")
    try:
        return Envelope.decode(envelope)
    except Rejected as error:
        raise Rejected(Code.UNSIGNED, f"it is not a signed DSSE envelope ({error})") from None


def _open(envelope: bytes, kind: str) -> Envelope:
    opened = _decode(envelope)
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
                if isinstance(public := keys[name].public, Ed25519PublicKey):
                    public.verify(signature.sig, message)
                else:
                    public.verify(signature.sig, message, ec.ECDSA(SHA256()))
                signers.append(name)
    if signers:
        return list(dict.fromkeys(signers))  # a key that signs twice counts once
    if named := next((s.keyid for s in envelope.signatures if s.keyid in keys), None):
        raise Rejected(Code.BAD_SIGNATURE, f"the signature is not that of key {named}")
    raise Rejected(
        Code.UNTRUSTED_KEY,
        f"it is signed by key {envelope.signatures[0].keyid[:16]!r}, which is not trusted here",
    )
