"""Releases and deployments that `push` would never publish."""

import asyncio
import base64
import json
import time

from modeldrop.config.keys import load_private_key
from modeldrop.fleet.release.chunking import ChunkSet
from modeldrop.fleet.release.samples import make_samples
from modeldrop.protocol.deployment import Deployment, Gates
from modeldrop.protocol.release import Release, Sample, Variant
from modeldrop.protocol.signing import peek, sign
from rigs.worker import load_of

DESIRED = "modeldrop/all/desired/m"


def signed(key, deployment):
    return sign(deployment, load_private_key(key, lambda: None))


def with_payload(envelope, **changes):
    """The envelope with other words under its signature."""
    opened = json.loads(envelope)
    payload = json.dumps(json.loads(base64.b64decode(opened["payload"])) | changes)
    return json.dumps(opened | {"payload": base64.b64encode(payload.encode()).decode()}).encode()


def publish_altered(fleet, honest, content, runtime="litert"):
    """Follow m's deployment with one whose samples are `honest`'s and whose model is `content`."""
    chunks = ChunkSet()
    samples = [
        Sample(
            name=sample.name,
            job=chunks.add_file(sample.job),
            reference=chunks.add_file(sample.reference),
            tolerance=sample.tolerance,
        )
        for sample in asyncio.run(make_samples(load_of(honest), [])).samples
    ]
    variant = Variant(name=runtime, runtime=runtime, files={"model": chunks.add_file(content)})
    publish_release(fleet, chunks, Release(version="altered", variants=[variant], samples=samples))


def publish_release(fleet, chunks, release):
    """Follow m's deployment with one of this release, whose files are in `chunks`."""
    digest = chunks.add_blob(release.encode())
    for name in chunks.blobs:
        fleet.wire.publish(f"modeldrop/blobs/m/{name}", bytes(chunks.read(name)), retain=True)
    before = peek(fleet.wire.retained(DESIRED))
    deployment = Deployment(
        target="all",
        model="m",
        sequence=max(before.sequence + 1, int(time.time() * 1000)),
        release=digest,
        version=release.version,
        history=before.releases(),
        gates=Gates(probation_s=0),
    )
    fleet.wire.publish(DESIRED, signed(fleet.key, deployment), retain=True)
