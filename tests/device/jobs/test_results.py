"""What becomes of a stream's results: the spool, and publishing only changes."""

import json
import sqlite3

import numpy as np
import pytest
from PIL import Image

from modeldrop.device.jobs.changes import ChangeFilter, state_of
from modeldrop.device.jobs.spool import Spool
from rigs import models
from rigs.outage import RESULTS, STREAM, Camera, Uplink
from rigs.pictures import saved


def test_spool_is_written_only_in_an_outage_and_drops_and_counts_the_oldest(fleet, tmp_path):
    with Uplink(fleet.broker.port) as uplink:
        config = f"spool_bytes = 65536\nhealth_interval_s = 0.2\n{STREAM}"
        pi = fleet.daemon("pi", config, broker=uplink.url)
        fleet.push(models.affine(tmp_path / "wide.tflite", np.ones((200, 1)), 0))
        camera = Camera(fleet, pi)
        camera.send(15, per_s=10)
        pi.until(lambda: len(camera.results()) == 15)
        assert not (pi.state_dir / "spool").exists()

        uplink.go_down()
        camera.send(40)
        pi.stop()
        pi.start()
        spool = pi.until(lambda: (spool := pi.health()["spool"])["waiting"] and spool)
        assert spool["dropped"] > 0 and spool["dropped"] + spool["waiting"] == 40
        uplink.down = False
        pi.until(lambda: 54 in camera.results() and not pi.health()["spool"]["waiting"])
    assert list(camera.results()) == [*range(15), *range(15 + spool["dropped"], 55)]


def test_stream_publishes_a_label_once_it_has_held(fleet, tmp_path):
    pi = fleet.daemon("pi", f'{STREAM}publish = "changes"\nhold_frames = 2\nqos = 1')
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    model = models.dense(tmp_path / "pets", np.eye(2), softmax=True)
    fleet.push(model, labels=tmp_path / "labels.txt")
    fleet.wire.subscribe(RESULTS)
    for number, pet in enumerate("ccdccdddcc"):
        data = [int(pet == "c"), int(pet == "d")]
        tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": data}
        job = {"id": str(number), "inputs": [tensor]}
        fleet.wire.publish("cameras/door", json.dumps(job))
        for _ in range(2):
            pi.ask("m", b"[0, 1]")
    pi.until(lambda: len(fleet.wire.on(RESULTS)) >= 3)
    results = [(m.qos, json.loads(m.payload)) for m in fleet.wire.on(RESULTS)]
    assert [(qos, r["id"], r["predictions"][0]["label"]) for qos, r in results] == [
        (1, "0", "cat"),
        (1, "6", "dog"),
        (1, "9", "cat"),
    ]


@pytest.mark.parametrize(
    ("states", "published"),
    [
        ("aaaaaaaaaaaaaaaaaaaaaa", [0, 10, 20]),
        ("aaaaaaaaaabaaa", [0, 11]),
        ("abcbcbcbcbcbcbcbcb", [0, 15]),
    ],
)
def test_heartbeat_comes_in_a_still_a_flickering_and_a_restless_scene(states, published):
    changes = ChangeFilter(hold_frames=3, heartbeat_s=10)
    assert [now for now, state in enumerate(states) if changes.passes(state, now)] == published


def test_change_is_in_the_labels_and_their_counts_and_in_a_second_models_answer():
    def state(*boxes):
        predictions = [{"label": "bird", "index": 1, "box": {}} | each for each in boxes]
        result = {"id": "", "predictions": predictions}
        return state_of(json.dumps(result, separators=(",", ":")).encode(), 0)

    def species(label):
        return {"then": {"predictions": [{"label": label, "index": 1}]}}

    cat = {"label": "cat"}
    assert state({"score": 0.9}, cat) == state(cat, {"score": 0.6, "box": {"xmin": 0.5}})
    others = [(), ({},), ({}, {}), (cat,), (species("macaw"),), (species("jay"),)]
    assert len({state(*boxes) for boxes in others} - {None}) == len(others)


def test_any_class_in_a_mask_is_a_change_and_so_is_every_embedding():
    def state(*labels, **rest):
        result = {"id": "", "predictions": [{"label": label} for label in labels]} | rest
        return state_of(json.dumps(result, separators=(",", ":")).encode(), 0)

    assert state("floor", mask="") != state("floor", "cat", mask="")
    assert state("floor", "cat", mask="") == state("cat", "floor", mask="")
    assert state("floor", outputs=[]) == state("floor", "cat", outputs=[])
    assert state(embedding=[0.5]) is None and state(outputs=[]) is not None


def test_captures_that_cannot_be_sent_leave_the_day_s_budget_alone(fleet, scale, tmp_path):
    if scale(True, False):
        pytest.skip("only with --full")
    picture = saved(Image.new("RGB", (600, 600)), "BMP")
    rule = f"{{max_score = 1, bytes_per_day = {6 * len(picture)}}}"
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    model = models.fixed(tmp_path / "m", [1, 8, 8, 3], {"y": [[0.25, 0.75]]})
    with Uplink(fleet.broker.port) as uplink:
        config = f"health_interval_s = 0.2\n{STREAM}qos = 1\n[model.m]\ncapture = {rule}"
        pi = fleet.daemon("pi", config, broker=uplink.url)
        fleet.push(model, labels=tmp_path / "labels.txt")
        fleet.wire.subscribe(RESULTS)
        fleet.wire.subscribe(captures := "modeldrop/devices/pi/captures/#")
        uplink.go_down()
        for count in range(1, 8):
            fleet.wire.publish(f"cameras/{'door' if count == 7 else count}", picture)
        pi.until(lambda: pi.health()["spool"]["waiting"] == 7)
        uplink.down = False
        pi.until(lambda: fleet.wire.on(RESULTS))
        assert len(fleet.wire.on(captures)) == 4, "those that fit in 4 MiB of memory"
        fleet.wire.publish("cameras/door", picture)
        pi.until(lambda: len(fleet.wire.on(captures)) == 5, timeout=20)


def filled(folder):
    rows = [(n, "topic", 0, b"%04d" % n * 100) for n in range(1, 501)]
    spool = Spool(folder, 1 << 20, 0)
    spool.open(0)
    spool.write(rows, 0, 0)
    spool.close()
    return rows, folder / "format-1.sqlite"


@pytest.mark.parametrize("damage", ["page", "cut", "byte"])
def test_damaged_spool_gives_the_results_that_are_whole_and_no_others(tmp_path, damage):
    rows, path = filled(tmp_path)
    data = bytearray(path.read_bytes())
    if damage == "page":
        data[20 * 4096 : 21 * 4096] = b"\xff" * 4096
    elif damage == "cut":
        del data[-4096:]
    else:
        data[data.index(b"0250" * 100)] ^= 1
    path.write_bytes(data)
    spool = Spool(tmp_path, 1 << 20, 0)
    spool.open(0)
    read = [row for _, row in spool.read(0, 1000, 1 << 20) if row]
    spool.close()
    assert 480 < len(read) < 500 and read == [row for row in rows if row in read]
    assert [problem.code for problem in spool.problems] == ["disk_error"] * (damage != "byte")


def test_spool_of_a_later_format_is_kept_and_named(tmp_path):
    db = sqlite3.connect(filled(tmp_path)[1])
    db.execute("PRAGMA user_version = 2")
    db.close()
    spool = Spool(tmp_path, 1 << 20, 0)
    assert spool.open(0) == (0, 0, 0)
    (kept,) = tmp_path.glob("format-2-*.sqlite")
    assert b"0250" * 100 in kept.read_bytes()
    assert [(p.code, kept.name in p.message) for p in spool.problems] == [("unsupported", True)]
