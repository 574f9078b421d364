"""Bundles made by hand, and `export`, `import` and `sign` run in this process."""

import json

import typer
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from typer.testing import CliRunner

from modeldrop.cli import bundles
from modeldrop.config.keys import generate_key, load_private_key
from modeldrop.fleet.bundle.file import save_bundle
from modeldrop.fleet.release.chunking import ChunkSet
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.release import Release, Variant
from modeldrop.protocol.signing import encode_public_key, key_id, sign
from modeldrop.protocol.trust import FleetKeys, ReleaseKey


def run(*arguments, expect=0, answer=None):
    """An error that `main` would print is raised."""
    app = typer.Typer()
    for command in (bundles.export, bundles.import_, bundles.sign):
        app.command(command.__name__.rstrip("_"))(command)
    done = CliRunner().invoke(app, list(map(str, arguments)), answer, catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done


def imported(url, path, *options, expect=0):
    return json.loads(
        run("import", path, "--broker", url, "--json", *options, expect=expect).stdout
    )


def actions(result):
    return {document["address"]: document["action"] for document in result["documents"]}


class Key:
    """With a `path`, it is in files too."""

    def __init__(self, path=None):
        self.path, self.pub = path, f"{path}.pub"
        if path and not path.exists():
            generate_key(path)
        private = load_private_key(path, lambda: None) if path else Ed25519PrivateKey.generate()
        self.public_key, self.sign = private.public_key, private.sign
        self.id, self.encoded = key_id(self.public_key()), encode_public_key(self.public_key())


def fleet_keys(version, *admins, keys=(), threshold=1, **fields):
    return FleetKeys(
        version=version,
        admins=[admin.encoded for admin in admins],
        threshold=threshold,
        keys=[ReleaseKey(key=key.encoded) for key in keys],
        **fields,
    )


def deployment(sequence=1, target="all", release="0" * 64, **fields):
    defaults = {"model": "m", "version": f"v{sequence}"}
    return Deployment(target=target, sequence=sequence, release=release, **defaults | fields)


def release_of(content, runtime="litert", **fields):
    """Its digest, and its blobs by digest. Bytes among `fields` become files."""
    chunks = ChunkSet()
    variant = Variant(name=runtime, runtime=runtime, files={"model": chunks.add_file(content)})
    fields = {n: chunks.add_file(v) if isinstance(v, bytes) else v for n, v in fields.items()}
    digest = chunks.add_blob(Release(version="v1", variants=[variant], **fields).encode())
    return digest, {name: chunks.read(name) for name in chunks.blobs}


def save_release(path, content, *keys, **fields):
    """A bundle of one deployment. Returns its envelope and the blobs."""
    digest, blobs = release_of(content)
    envelope = sign(deployment(release=digest, **fields), *keys)
    save_bundle(path, [envelope], blobs.values())
    return envelope, blobs
