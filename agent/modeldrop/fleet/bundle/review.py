"""What a signer is shown: every field of the signed bytes, and of the release that they name."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from modeldrop.fleet.bundle.documents import Entry
from modeldrop.protocol.deployment import REMOVE, SERVE, Deployment
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.management import Settings
from modeldrop.protocol.release import File, Release
from modeldrop.protocol.signing import decode_public_key, key_id
from modeldrop.protocol.trust import FleetKeys

Line = tuple[str, str]
"""A label and a value. Both are printable ASCII: other people's text is quoted as in JSON."""


def check_fully_read(data: bytes, parsed: BaseModel) -> None:
    """Refuse bytes that another reader could take to mean more, or something else."""

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise Rejected(Code.MALFORMED, "it gives a field twice, so its meaning is not certain")
        return found

    raw = json.loads(data, object_pairs_hook=distinct)
    if (unknown := next(_unknown_fields(raw, parsed), None)) is not None:
        raise Rejected(
            Code.UNSUPPORTED,
            f"it has the field {_quoted(unknown)}, which this modeldrop cannot show: upgrade it",
        )


def _unknown_fields(raw: Any, parsed: Any) -> Iterator[str]:
    if isinstance(parsed, BaseModel):
        parsed = vars(parsed)
    if isinstance(raw, dict) and isinstance(parsed, dict):
        for name, value in raw.items():
            if name not in parsed:
                yield name
            else:
                yield from (f"{name}.{inner}" for inner in _unknown_fields(value, parsed[name]))
    elif isinstance(raw, list) and isinstance(parsed, tuple):
        for value, item in zip(raw, parsed, strict=True):
            yield from _unknown_fields(value, item)


def describe(entry: Entry, release: Release | None) -> list[Line]:
    """`release` is the one that a deployment serves, if the bundle has it."""
    if isinstance(entry.document, FleetKeys):
        return list(_keys(entry.document))
    if isinstance(entry.document, Settings):
        return list(_settings(entry.document))
    return list(_deployment(entry.document, release))


def _deployment(deployment: Deployment, release: Release | None) -> Iterator[Line]:
    shown = {"model", "target", "action", "pin"}
    yield "model", deployment.model
    yield "target", deployment.target
    meaning = {SERVE: "", REMOVE: " (devices delete the model)"}
    yield "action", deployment.action + meaning.get(deployment.action, " (the target's claim ends)")
    yield "pin", "yes: it outranks later deployments" if deployment.pin else "no"
    if deployment.action == SERVE:
        shown |= {"version", "release", "gates", "history"}
        yield "version", str(deployment.version)
        yield from _flat("gates", deployment.gates.model_dump(mode="json", exclude_none=True))
        yield "release", str(deployment.release)
        if release:
            if release.version != deployment.version:
                yield "release's own version", release.version
            yield from _release(release)
        else:
            yield "files", "NOT IN THIS BUNDLE: they may hold anything, native code included"
        for past in deployment.history:
            mirror = f", from {_quoted(past.mirror)}" if past.mirror else ""
            when = f"sequence {past.sequence}, issued {_quoted(past.issued_at)}"
            yield "earlier", f"{past.version}, release {past.release}, {when}{mirror}"
    yield from _others(deployment, shown)


def _release(release: Release) -> Iterator[Line]:
    native = [f"variant {variant.name}" for variant in release.variants if variant.is_native_code]
    native += ["Python code"] if release.runs_code else []
    yield "native code", f"YES, which runs on the devices: {', '.join(native)}" if native else "no"
    if release.encryption:
        yield "encrypted", f"with model key {release.encryption.key_id}; digests are of ciphertext"
    for variant in release.variants:
        yield f"variant {variant.name}", f"runtime {variant.runtime}"
        yield from ((f"  {role}", _file(file)) for role, file in variant.files.items())
        yield from _others(variant, {"name", "runtime", "files"}, "  ")
    for name, file in (("labels", release.labels), ("code", release.code)):
        if file:
            yield name, _file(file)
    yield from _flat("recipe", release.recipe)
    for sample in release.samples:
        rest = sample.model_dump(
            mode="json", exclude={"name", "job", "reference"}, exclude_defaults=True
        )
        yield "sample", f"{_quoted(sample.name)} {_quoted(rest)}"
        yield "  job", _file(sample.job)
        if sample.reference:
            yield "  reference", _file(sample.reference)
    shown = {"version", "variants", "labels", "code", "recipe", "samples", "encryption"}
    yield from _others(release, shown, "release.")


def _keys(keys: FleetKeys) -> Iterator[Line]:
    """A version replaces the one before it, so what it does not list is dropped."""
    yield "version", str(keys.version)
    yield "admins", ", ".join(keys.admin_keys().keys)
    yield "threshold", f"{keys.threshold} of them must sign"
    for entry in keys.keys:
        yield "release key", key_id(decode_public_key(entry.key))
        yield from ((f"  {name}", _quoted(value)) for name, value in entry if name != "key")
    if not keys.keys:
        yield "release key", "none but those of each board's own config"
    yield "revoked", _quoted(keys.revoked) if keys.revoked else "none"
    yield from _others(keys, {"version", "admins", "threshold", "keys", "revoked"})


def _settings(settings: Settings) -> Iterator[Line]:
    yield "target", settings.target
    yield from _flat("set", settings.values)
    yield "unset", "all that earlier settings of this target set besides"
    yield from _others(settings, {"target", "values"})


def _others(model: BaseModel, shown: set[str], prefix: str = "") -> Iterator[Line]:
    """So that a field which is added later is never signed unseen."""
    for name, value in model.model_dump(mode="json", exclude=shown, exclude_defaults=True).items():
        yield from (
            _flat(prefix + name, value)
            if isinstance(value, dict)
            else [(prefix + name, _quoted(value))]
        )


def _flat(label: str, table: Mapping[str, Any]) -> Iterator[Line]:
    for name, value in table.items():
        plain = name.isascii() and name.replace("-", "_").isidentifier()
        key = f"{label}.{name if plain else _quoted(name)}"
        if isinstance(value, dict) and value:
            yield from _flat(key, value)
        else:
            yield key, _quoted(value)


def _file(file: File) -> str:
    return f"{file.size:,} bytes, sha256 {file.sha256}"


def _quoted(value: Any) -> str:
    return json.dumps(value).replace("\x7f", "\\u007f")
