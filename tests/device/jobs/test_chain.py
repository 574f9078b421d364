"""A detector's boxes, answered by a second model, and what is captured and counted of them."""

import base64
import io
import json
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image

from modeldrop import Rejected
from modeldrop.fleet.local.datasets import read_dataset
from modeldrop.protocol.chains import refuse_cycle
from modeldrop.protocol.jobs import Result
from rigs import models, released
from rigs.fleet import COMMAND
from rigs.pictures import saved
from rigs.waiting import until

CAPTURE = "capture = {min_score = 0.5, max_score = 0.75, bytes_per_day = 999_999, empty_share = 1}"


def halves(kind):
    """Red on the left and blue on the right."""
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:, :32, 0] = pixels[:, 32:, 2] = 255
    image = Image.fromarray(pixels)
    return as_frame(image) if kind == "Y4M" else saved(image, kind)


def as_frame(image):
    """As a camera's frame reaches a worker."""
    planes = b"".join(plane.tobytes() for plane in image.convert("YCbCr").split())
    return b"YUV4MPEG2 W%d H%d C444 XCOLORRANGE=FULL\nFRAME\n" % image.size + planes


def detector(tmp_path, name, then):
    boxes = [[[0, 0, 1, 0.5], [0, 0.5, 1, 1], [0.25, 0.25, 0.5, 0.5]]]
    outputs = {"a": boxes, "b": [[0.0, 0.0, 1.0]], "c": [[0.875, 0.75, 0.625]], "d": [3.0]}
    recipe = tmp_path / f"{name}.toml"
    table = f"[then]\n{then}" if then else ""
    recipe.write_text(
        'task = "detection"\nlabels = ["thing", "speck"]\n[detection]\nhead = "ssd"\n'
        f'classes_output = "b"\nscores_output = "c"\n{table}'
    )
    return models.fixed(tmp_path / f"{name}.tflite", [1, 8, 8, 3], outputs), recipe


def push_detector(fleet, tmp_path, name, then, **options):
    model, recipe = detector(tmp_path, name, then)
    return fleet.push(model, name=name, recipe=recipe, **options)


def push_colours(fleet, tmp_path, **options):
    model = models.Model()
    graph = model.graph()
    x = graph.input("x", [1, 1, 1, 3], "float32")
    graph.op("RESHAPE", [x, graph.constant([1, 3], "int32")], [graph.output("y", [1, 3])])
    (tmp_path / "colours.txt").write_text("red\ngreen\nblue\n")
    path = model.save(tmp_path / "colours.tflite")
    labels = tmp_path / "colours.txt"
    return fleet.push(path, name="colours", labels=labels, mean=[0], std=[255], **options)


def seconds(result):
    thens = [each.get("then") for each in result["predictions"]]
    return [t and (t.get("code") or t["predictions"][0]["label"]) for t in thens]


def test_each_box_is_answered_by_the_second_model_or_comes_with_its_error(fleet, tmp_path):
    config = 'health_interval_s = 0.3\nstreams = ["cam=m"]\n[model.colours]\njob_timeout_s = 2'
    pi = fleet.daemon("pi", config)
    push_detector(fleet, tmp_path, "m", 'model = "colours"\nlabels = ["Thing"]', version="d1")
    assert seconds(pi.ask("m", halves("PNG"))) == ["unknown_model", "unknown_model", None]

    before = set(pi.workers())
    push_colours(fleet, tmp_path, version="c1")
    wrapped = json.dumps({"image": base64.b64encode(halves("PNG")).decode()})
    for job in (halves("JPEG"), halves("Y4M"), wrapped):
        result = pi.ask("m", job)
        assert seconds(result) == ["red", "blue", None]
    first = Result.model_validate(result).predictions[0]
    assert (result["model_version"], first.then.model_version) == ("d1", "c1")
    binary = fleet.client.infer("m", {"x": np.zeros((1, 8, 8, 3), np.uint8)}, device="pi").response
    assert seconds(binary) == ["bad_input", "bad_input", None]
    fleet.wire.subscribe("modeldrop/devices/pi/results/m")
    fleet.wire.publish("cam", halves("JPEG"))
    frame = json.loads(fleet.wire.first("modeldrop/devices/pi/results/m").payload)
    assert seconds(frame) == ["red", "blue", None]

    def recent(model):
        return pi.health()["models"].get(model, {}).get("histogram") or {}

    pi.until(lambda: recent("colours").get("classes") == {"red": 4, "blue": 4})
    assert recent("m")["classes"] == {"thing": 12, "speck": 6}
    assert recent("m")["scores"] == [0, 0, 0, 0, 0, 0, 6, 6, 6, 0]

    (tmp_path / "in.png").write_bytes(halves("PNG"))
    shown = fleet.cli(
        "infer", "m", tmp_path / "in.png", "--device", "pi", "--draw", tmp_path / "o.png"
    )
    assert "> colours c1:" in shown.stdout and (tmp_path / "o.png").exists()

    for worker in set(pi.workers()) - before:
        worker.send_signal(signal.SIGSTOP)
    assert seconds(pi.ask("m", halves("PNG"))) == ["timeout", "timeout", None]
    pi.until(lambda: pi.health()["models"]["colours"]["faults"] == 1)
    assert pi.health()["models"]["m"]["errors"] == 0


def test_crops_are_bounded_and_a_cycle_is_refused(fleet, tmp_path, monkeypatch):
    pi = fleet.daemon()
    push_detector(fleet, tmp_path, "a", 'model = "b"\nmax_crops = 2')
    with pytest.raises(Rejected, match="c -> c"):
        push_detector(fleet, tmp_path, "c", 'model = "c"')
    with pytest.raises(Rejected, match="on pi: b -> a -> b"):
        push_detector(fleet, tmp_path, "b", 'model = "a"')
    with pytest.raises(Rejected, match="not among the labels"):
        push_detector(fleet, tmp_path, "b", 'model = "c"\nlabels = ["thnig"]')
    monkeypatch.setattr("modeldrop.fleet.deploy.preflight.check_chain", lambda *_: None)
    push_detector(fleet, tmp_path, "b", 'model = "a"', wait=None)
    pi.until(lambda: pi.update("b").get("phase") == "rejected")
    assert "b -> a -> b" in pi.update("b")["detail"]

    push_detector(fleet, tmp_path, "b", 'model = "colours"')
    result = pi.ask("a", halves("PNG"))
    assert seconds(result) == ["thing", "thing", "too_large"]
    inner = result["predictions"][1]["then"]["predictions"][0]
    assert inner["box"] == {"xmin": 0.5, "ymin": 0, "xmax": 0.75, "ymax": 1}
    assert inner["then"]["code"] == "unknown_model"


def test_release_0_1_0_refuses_a_release_with_then_and_keeps_its_model(fleet, tmp_path):
    old = released.daemon(fleet)
    push_detector(fleet, tmp_path, "m", None, version="plain")
    push_detector(fleet, tmp_path, "m", 'model = "colours"', wait=None)
    old.until(lambda: old.update("m").get("code") == "unsupported")
    assert "then" in old.update("m")["detail"]
    assert old.ask("m", halves("PNG"))["model_version"] == "plain"


def test_predict_gives_the_boxes_and_says_that_the_second_model_is_not_run(tmp_path):
    model, recipe = detector(tmp_path, "m", 'model = "colours"')
    job = tmp_path / "job.json"
    job.write_text(json.dumps({"image": base64.b64encode(halves("PNG")).decode()}))
    command = [*COMMAND, "predict", model, job, "--recipe", recipe, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert seconds(json.loads(done.stdout)) == [None] * 3
    assert "no box is given to colours" in done.stderr


def test_cycle_among_other_models_does_not_hang_the_check():
    assert refuse_cycle("a", "b", {"b": "c", "c": "b"}.get) is None


def test_captures_take_any_doubtful_box_and_become_a_data_set(fleet, tmp_path):
    pi = fleet.daemon("pi", f"[model.m]\n{CAPTURE}")
    push_detector(fleet, tmp_path, "m", 'model = "absent"', version="d1")
    kept, out = tmp_path / "kept", tmp_path / "out"
    command = [*COMMAND, "captures", "m", kept, "--count", "2", "--export", out]
    with subprocess.Popen(
        [*command, "--broker", fleet.broker.url], stderr=subprocess.PIPE, text=True
    ) as saving:
        try:
            assert "listening" in saving.stderr.readline()
            pi.ask("m", halves("Y4M"))
            until((kept / "index.jsonl").exists)
            fleet.client.infer("m", halves("PNG"), device="pi", parameters={"threshold": 0.99})
            assert saving.wait(60) == 0
        finally:
            saving.kill()
    frame, empty = map(json.loads, (kept / "index.jsonl").read_text().splitlines())
    assert (frame["model_version"], frame["score"], len(frame["boxes"])) == ("d1", 0.75, 3)
    assert (empty["boxes"], empty["score"]) == ([], None)
    picture = Image.open(io.BytesIO((kept / frame["file"]).read_bytes()))
    assert (picture.format, picture.size) == ("JPEG", (64, 48))
    assert picture.getpixel((8, 8))[0] > 240
    truths = read_dataset(out).files
    assert [(t.name, t.box) for t in truths[out / "images" / frame["file"]]][1:] == [
        ("thing", (0.5, 0, 1, 1)),
        ("speck", (0.25, 0.25, 0.5, 0.5)),
    ]
    assert truths[out / "images" / empty["file"]] == []
    assert "model-labelled" in (out / "annotations/instances_default.json").read_text()


def test_parrot_that_the_detector_finds_is_a_macaw(fleet, corpus, tmp_path):
    pi, recipe = fleet.daemon(), tmp_path / "birds.toml"
    recipe.write_text('[then]\nmodel = "species"\nlabels = ["bird"]')
    fleet.push(
        next(corpus.glob("models/**/mobilenet_v2_1.0_224_quant.tflite")),
        name="species",
        labels=corpus / "labels/imagenet_labels.txt",
    )
    fleet.push(
        next(corpus.glob("models/**/ssd_mobilenet_v1_coco_uint8.tflite")),
        labels=corpus / "labels/ssdlite_labelmap.txt",
        label_offset=-1,
        recipe=recipe,
    )
    parrot = corpus / "inputs/parrot.jpg"
    for job in (parrot.read_bytes(), as_frame(Image.open(parrot))):
        best = pi.ask("m", job)["predictions"][0]
        assert (best["label"], best["then"]["predictions"][0]["label"]) == ("bird", "macaw")
