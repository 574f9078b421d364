"""Big models: mirrors, reuse of what has not changed, and downloads that are paced or spread."""

import json
import shutil
import signal
import time

import numpy as np
import pytest

from modeldrop import Rejected
from rigs import models
from rigs.link import PoorLink
from rigs.nginx import Nginx
from rigs.operating import retained
from rigs.waiting import until

SIZE = 3_000_000


@pytest.fixture
def nginx(tmp_path):
    server = Nginx(tmp_path / "nginx")
    yield server
    server.stop()


@pytest.fixture
def pi(fleet, nginx):
    return fleet.daemon("pi", f'mirror_ca_file = "{nginx.ca_file}"')


@pytest.fixture
def mirrored(nginx):
    return {"mirror": nginx.url, "mirror_dir": nginx.root}


def network(path, seed, classes=10):
    """Two layers, of which only the last depends on `seed`."""
    model = models.Model()
    graph = model.graph()
    x, y = graph.input("x", [1, 2048]), graph.output("y", [1, classes])
    body = np.random.default_rng(0).normal(size=(1024, 2048))
    head = np.random.default_rng(seed).normal(size=(classes, 1024))
    for weights, out in ((body, graph.tensor([1, 1024])), (head, y)):
        operands = [x, graph.constant(weights), graph.constant(np.zeros(len(weights)))]
        x = graph.op("FULLY_CONNECTED", operands, [out], "FullyConnectedOptions")
    return model.save(path)


def fetched(pi):
    """How much of a download is on the device's disk."""
    return max(
        path.stat().st_size for path in [pi.config_file, *pi.state_dir.rglob("*")] if path.exists()
    )


def test_device_waits_for_the_upload_and_the_broker_carries_no_blob(
    fleet, nginx, pi, affine, tmp_path
):
    nginx.start()
    folder, model = tmp_path / "to upload", affine(2, padding_bytes=SIZE)
    options = ["--mirror", f"{nginx.url}/m/", "--mirror-dir", folder, "--version", "v1"]
    told = fleet.cli("push", model, "--all", "--name", "m", *options, "--no-wait").stderr
    assert f"once the files in {folder} are at {nginx.url}/m/" in told
    pi.until(lambda: "404" in (pi.update("m").get("detail") or ""))
    shutil.copytree(folder, nginx.root / "arriving").rename(nginx.root / "m")
    pi.until(lambda: pi.serving("m") == "v1")
    assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
    assert not retained(fleet, "blobs/#") and fleet.client.prune() == []


def test_download_resumes_with_a_range_after_the_server_dies(fleet, nginx, pi, affine, mirrored):
    nginx.start("limit_rate_after 1500k; limit_rate 1k;")
    fleet.push(affine(2, padding_bytes=SIZE), version="v1", wait=None, **mirrored)
    pi.until(lambda: fetched(pi) > 1_200_000)
    nginx.stop()
    pi.until(lambda: pi.update("m").get("code") == "blob_missing")
    before = len(nginx.requests())
    nginx.start()
    pi.until(lambda: pi.serving("m") == "v1")
    rest = max(nginx.requests()[before:], key=lambda request: request.sent_bytes)
    assert rest.status == 206 and not rest.range.startswith("bytes=0-")
    assert rest.sent_bytes < SIZE - 1_100_000


def test_stalled_mirror_holds_up_neither_jobs_nor_the_next_push(fleet, nginx, pi, affine, mirrored):
    nginx.start("limit_rate_after 500k; limit_rate 1k;")
    fleet.push(affine(2), version="v1")
    fleet.push(affine(3, padding_bytes=SIZE), version="v2", wait=None, **mirrored)
    pi.until(lambda: fetched(pi) > 400_000)
    nginx.process.send_signal(signal.SIGSTOP)
    assert pi.ask("m")["model_version"] == "v1"
    # A daemon that waited for the read to give up would take 30 s.
    fleet.push(affine(4), version="v3", timeout=25)


def test_damaged_file_or_strange_certificate_serves_nothing(fleet, nginx, pi, affine, mirrored):
    stranger = fleet.daemon("stranger")
    fleet.push(affine(2, padding_bytes=200_000), version="v1", wait=None, **mirrored)
    file = max(nginx.root.iterdir(), key=lambda path: path.stat().st_size)
    good = file.read_bytes()
    file.write_bytes(good[:100_000] + bytes(8) + good[100_008:])
    nginx.start()
    pi.until(lambda: pi.update("m").get("code") == "blob_corrupt")
    stranger.until(
        lambda: "certificate verify failed" in (stranger.update("m").get("detail") or "")
    )
    assert not pi.serving("m")
    file.write_bytes(good)
    pi.until(lambda: pi.serving("m") == "v1")
    assert not stranger.serving("m")


@pytest.mark.parametrize("ranges", [True, False])
def test_mirror_sends_only_a_new_last_layer(fleet, nginx, pi, mirrored, tmp_path, ranges):
    nginx.start("" if ranges else "max_ranges 0;")
    fleet.push(network(tmp_path / "1.tflite", 1), **mirrored)
    before = len(nginx.requests())
    fleet.push(network(tmp_path / "2.tflite", 2), **mirrored)
    later = nginx.requests()[before:]
    assert any(request.status == 206 for request in later) == ranges
    assert not ranges or sum(request.sent_bytes for request in later) < 300_000


@pytest.mark.parametrize("classes", [10, 12])
def test_new_last_layer_moves_little_more_than_itself(fleet, tmp_path, tally, classes):
    with PoorLink(fleet.broker.port) as uplink:
        fleet.daemon("pi", f'update_broker = "{uplink.url}"')
        fleet.push(network(tmp_path / "1.tflite", 1))
        before, notices = uplink.down_bytes, []
        newer = network(tmp_path / "2.tflite", 2, classes)
        fleet.push(newer, on_progress=notices.append, allow_interface_change=True)
        down = uplink.down_bytes - before
    up, layer = max(n.total for n in notices if n.kind == "upload"), classes * 1024 * 4
    tally(model=newer.stat().st_size, layer=layer, uploaded=up, downloaded=down)
    # Beside the layer: a piece at each of its ends, the file's header, and the list of pieces.
    assert layer < up < layer + 250_000 and layer < down < layer + 250_000


def test_download_keeps_to_its_rate(fleet, simulate, affine):
    simulate("a", limits={"download_bytes_per_s": 500_000})
    fleet.push(affine(2, padding_bytes=1_500_000))
    events = (json.loads(message.payload) for message in fleet.wire.on("+/devices/a/events"))
    at = {event["phase"]: event["time"] for event in events}
    # It may save up one second's worth. A slow machine only makes this truer.
    assert at["testing"] - at["fetching"] > 1.9


def test_downloads_are_spread_over_the_time_given(fleet, simulate, affine):
    simulate(*(f"d{n}" for n in range(16)))
    fleet.push(affine(2), spread=3, wait=None)
    published = time.time()

    def fetched_at():
        events = (json.loads(message.payload) for message in fleet.wire.on("+/devices/+/events"))
        return [event["time"] for event in events if event["phase"] == "testing"]

    until(lambda: len(fetched_at()) == 16)
    assert max(fetched_at()) - max(published, min(fetched_at())) > 0.8


@pytest.mark.parametrize(
    "url",
    ["http://m.test", "https://u:p@m.test", "https://m.test/?t=1", "https://[", "https://m.test/é"],
)
def test_bad_mirror_is_refused_before_anything_is_written(fleet, affine, tmp_path, url):
    with pytest.raises(Rejected, match="a mirror is an https:// folder"):
        fleet.push(affine(2), mirror=url, mirror_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()
