"""Camera topics, plain labels, captures and sequences."""

import json
import signal
import subprocess

import numpy as np
import pytest

from modeldrop import Rejected
from rigs import models
from rigs.fleet import COMMAND
from rigs.pictures import quadrants, saved
from rigs.waiting import until

RESULTS = "modeldrop/devices/pi/results/m"


@pytest.fixture
def pets(tmp_path):
    (tmp_path / "labels.txt").write_text("cat\n犬\n")
    return models.dense(tmp_path / "pets", np.eye(2), softmax=True), tmp_path / "labels.txt"


def test_newest_frame_of_each_camera_wins_and_the_rest_are_counted(fleet, affine):
    pi = fleet.daemon("pi", "health_interval_s = 0.2", "--stream", "cameras/+/snapshot=m")
    fleet.push(affine(2))
    fleet.wire.subscribe(f"{RESULTS}/#")
    (worker,) = pi.workers()
    worker.send_signal(signal.SIGSTOP)
    for number in range(10):
        for camera in ("door", "yard"):
            fleet.wire.publish(f"cameras/{camera}/snapshot", json.dumps([number] * 4))
    pi.until(lambda: pi.health()["models"].get("m", {}).get("skipped") == 17)
    worker.send_signal(signal.SIGCONT)
    until(lambda: len(fleet.wire.on(f"{RESULTS}/#")) == 3)
    answers = [(m.topic, json.loads(m.payload)) for m in fleet.wire.on(f"{RESULTS}/#")]
    assert sorted(
        (t, r["parameters"]["source"], r["outputs"][0]["data"][0]) for t, r in answers
    ) == [
        (f"{RESULTS}/door", "cameras/door/snapshot", 0),
        (f"{RESULTS}/door", "cameras/door/snapshot", 18),
        (f"{RESULTS}/yard", "cameras/yard/snapshot", 18),
    ]


def test_stream_that_would_feed_on_results_is_refused(fleet):
    pi = fleet.daemon("pi", start=False)
    options = ["--config", pi.config_file, "--state-dir", pi.state_dir]
    assert "feed on results" in fleet.cli("run", *options, "--stream", "#=m", expect=1).stderr


def test_labels_and_captures_are_off_until_asked_for_and_captures_keep_their_budget(fleet, pets):
    capture = "capture = {min_score = 0.5, max_score = 0.8, bytes_per_day = 15}"
    plain, pi = (
        fleet.daemon("plain"),
        fleet.daemon("pi", f"[model.m]\npublish_labels = true\n{capture}"),
    )
    fleet.push(pets[0], labels=pets[1])
    for kind in ("labels", "captures"):
        fleet.wire.subscribe(f"modeldrop/devices/+/{kind}/#")
    for device in (plain, pi):
        for job in (b"[9, 0]", b"[0, 1]", b"[1, 0]", b"[2, 1]", b"[0, 9]"):
            device.ask("m", job)
    until(lambda: len(fleet.wire.on("+/+/+/labels/#")) >= 5)
    labels = [m.payload.decode() for m in fleet.wire.on("+/+/+/labels/#")]
    assert labels == ["cat", "犬", "cat", "cat", "犬"]
    captures = fleet.wire.on("+/+/+/captures/#")
    assert [m.payload for m in captures] == [b"[0, 1]", b"[1, 0]"]
    assert all(m.topic.startswith("modeldrop/devices/pi/captures/m/") for m in captures)


def test_captures_command_saves_inputs_as_files_inside_its_folder(fleet, tmp_path):
    fleet.daemon("pi", "[model.m]\ncapture = {max_score = 1, bytes_per_day = 100_000}")
    (tmp_path / "labels.txt").write_text("cat\n../犬\n")
    model = models.fixed(tmp_path / "m", [1, 8, 8, 3], {"y": [[0.25, 0.75]]})
    fleet.push(model, labels=tmp_path / "labels.txt")
    folder, picture = tmp_path / "kept", saved(quadrants(), "JPEG")
    command = [*COMMAND, "captures", "m", folder, "--count", "2", "--broker", fleet.broker.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as saving:
        try:
            assert "listening" in saving.stderr.readline()
            fleet.wire.publish("modeldrop/devices/../captures/m/..", b"misaddressed")
            fleet.wire.publish("modeldrop/devices/pi/captures/m/a/../../b", b"misaddressed")
            for _ in range(2):
                fleet.client.infer("m", picture, device="pi")
            assert saving.wait(60) == 0
        finally:
            saving.kill()
    rows = [json.loads(line) for line in (folder / "index.jsonl").read_text().splitlines()]
    assert [(row["device"], row["label"], row["score"]) for row in rows] == [
        ("pi", "../犬", 0.75)
    ] * 2
    assert all(row["file"].endswith(".jpg") for row in rows)
    assert [(folder / row["file"]).read_bytes() for row in rows] == [picture] * 2
    assert len(list(folder.iterdir())) == 3


def test_sequence_is_told_when_a_crash_or_a_swap_lost_its_state(fleet, tmp_path):
    pi, model = fleet.daemon(), models.accumulator(tmp_path / "sum")
    fleet.push(model, version="1")

    def step(**more):
        job, parameters = {"x": np.float32([[1]])}, {"sequence_id": "s", **more}
        return fleet.client.infer("m", job, device="pi", parameters=parameters).outputs["y"].item()

    for fault in (lambda: pi.workers()[0].kill(), lambda: fleet.push(model, version="2")):
        assert [step(sequence_start=True), step(), step()] == [1, 2, 3]
        fault()
        with pytest.raises(Rejected) as raised:
            step()
        assert raised.value.code == "sequence_lost"
