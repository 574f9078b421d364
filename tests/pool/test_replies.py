"""A worker that runs hostile or broken code costs that worker, and never its parent."""

import asyncio
import marshal
import sys

import pytest

from modeldrop import Unavailable
from modeldrop.pool.process import Worker
from modeldrop.worker.ipc import HEADER, JobInfo, Kind
from rigs.worker import load_of

LOADED = b'{"inputs": [], "outputs": [], "signatures": {}, "stateful": false, "window": null}'


def frame(meta, body_bytes=0, kind=Kind.DONE):
    return HEADER.pack(kind, len(meta), body_bytes) + meta


def talk_to(tmp_path, model, *replies):
    """Load, and send a job to, a process that answers with these bytes."""
    program = tmp_path / "python"
    program.write_text(
        f"#!{sys.executable}\nimport os, sys, time\n"
        f"for reply in {replies!r}:\n"
        "    os.read(int(sys.argv[-1]), 1 << 16)\n    os.write(int(sys.argv[-1]), reply)\n"
        "time.sleep(60)"
    )
    program.chmod(0o755)

    async def talk():
        worker = await Worker.start(load_of(model), python=str(program))
        try:
            return await worker.call(Kind.JOB, JobInfo("a", 0.0), timeout_s=30)
        finally:
            await worker.stop()

    return asyncio.run(talk())


def test_reply_of_the_agreed_type_is_taken(tmp_path, affine):
    reply = talk_to(tmp_path, affine(2), frame(LOADED), frame(b'[0, "cat", 0.5]', 2) + b"{}")
    assert (reply.meta[:3], reply.body) == ((0, "cat", 0.5), b"{}")


@pytest.mark.parametrize(
    ("replies", "why"),
    [
        ([frame(LOADED), frame(b"[0]", body_bytes=2**32 - 1)], "more than"),
        ([frame(LOADED), frame(marshal.dumps((0, None, None)))], "malformed"),
        ([frame(LOADED), frame(b'["long", {}, "high"]')], "malformed"),
        ([frame(LOADED), frame(b"[" * 100_000)], "malformed"),
        ([frame(LOADED), frame(b"[7]", kind=Kind.FAILED)], "malformed"),
        ([frame(b'{"inputs": 3}')], "malformed"),
        ([frame(LOADED) * 2], "ended|more than"),
    ],
    ids=["4 GiB", "marshal", "wrong types", "deep", "bad failure", "bad interface", "unasked"],
)
def test_any_other_reply_ends_the_worker(tmp_path, affine, replies, why):
    with pytest.raises(Unavailable, match=why) as raised:
        talk_to(tmp_path, affine(2), *replies)
    assert raised.value.code == "worker_crashed"
