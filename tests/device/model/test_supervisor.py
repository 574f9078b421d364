"""Workers that do not start."""

from modeldrop.fleet.release.chunking import ChunkSet
from modeldrop.protocol.release import Release, Variant
from rigs.hooks import in_workers
from rigs.releases import publish_release


def test_variants_that_do_not_load_are_retried_with_pauses(fleet, affine, tmp_path):
    wrapper, flag = in_workers(
        tmp_path, "os.write(os.open(FLAG, os.O_WRONLY | os.O_APPEND), b'x'); os._exit(3)"
    )
    pi, chunks = fleet.daemon("pi", "health_interval_s = 0.5", wrapper=wrapper), ChunkSet()
    fleet.push(affine(2))
    files = {"model": chunks.add_file(affine(3))}
    variants = tuple(Variant(name=name, runtime="litert", files=files) for name in "ab")
    publish_release(fleet, chunks, Release(version="v2", variants=variants))
    pi.until(lambda: pi.serving("m") == "v2" and len(pi.workers()) == 1)
    flag.touch()
    pi.workers()[0].kill()
    since = pi.until(lambda: pi.health()["problems"] and pi.health()["uptime_s"])
    until = pi.until(lambda: pi.health()["uptime_s"] > since + 2 and pi.health()["uptime_s"])
    # Each round starts both variants, and no pause is under half a second.
    assert len(flag.read_text()) <= 2 * (2 + (until - since) / 0.5)
    assert pi.ask("m")["code"] == "model_unavailable"
    flag.unlink()
    pi.until(lambda: pi.ask("m").get("model_version") == "v2")
