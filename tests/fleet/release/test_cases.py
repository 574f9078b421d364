"""Small inputs from public reports, and real exports with their own tools' answers."""

import json

import numpy as np
import pytest

from modeldrop.protocol.errors import Rejected
from modeldrop.worker.tasks.heads.base import overlap
from rigs.exports import Release, summary

SCALING = {"mean": [0], "std": [255]}


@pytest.fixture
def case(corpus):
    def case(name, recipe="r.toml", labels="l.txt"):
        folder = corpus.parent / "cases" / name
        files = [folder / file if (folder / file).is_file() else None for file in (recipe, labels)]
        return Release(folder / "m.onnx", *files, **{} if files[0] else SCALING), folder

    return case


@pytest.mark.parametrize(
    ("name", "recipe", "right"),
    [
        (
            "end-to-end-head",
            "r.toml",
            [("fox", 0.9, 0.125, 0.25, 0.625, 0.75), ("cat", 0.8, 0.625, 0.062, 0.938, 0.469)],
        ),
        ("yolox-head", "r.toml", [("dog", 0.855, 0.312, 0.312, 0.812, 0.562)]),
        ("pose-head", "r.toml", [("person", 0.9, 0.375, 0.25, 0.625, 0.75)]),
        ("three-output-detector", "r.toml", [("dog", 0.9, 0.1, 0.2, 0.6, 0.7)]),
        ("three-output-detector", "r2.toml", [("dog", 0.9, 0.1, 0.2, 0.6, 0.7)]),
        ("fomo-grid", "r.toml", [("dog", 0.9, 0.625, 0.25, 0.75, 0.375)]),
    ],
)
def test_head_that_was_misread_gives_the_right_boxes(case, name, recipe, right):
    release, folder = case(name, recipe)
    found = release.predictions(folder / "p.png")
    assert summary(found) == right
    if name == "pose-head":
        assert found[0]["keypoints"] == [{"x": 0.46875, "y": 0.625, "score": 0.8}] * 17
    if name == "fomo-grid":
        assert found[0]["point"] == {"x": 0.6875, "y": 0.3125}


@pytest.mark.parametrize(
    "labels",
    ["", "data.yaml", "list.yaml", "names.yaml", "dict.txt", "map.pbtxt", "signature.json"],
)
def test_each_exporters_labels_name_the_dog(case, labels):
    release, folder = case("exporters-labels", labels=labels)
    assert summary(release.predictions(folder / "p.png"))[0][:2] == ("dog", 0.9)
    assert (labels or "Ultralytics") in release.said.partition("labels: ")[2]


def test_title_above_the_header_is_no_label(case):
    release, folder = case("title-above-labels", labels="labels.csv")
    assert summary(release.predictions(folder / "p.png"))[0] == ("dog", 0.7)


def test_bad_exif_does_not_spoil_the_picture(case):
    release, folder = case("bad-exif")
    assert summary(release.predictions(folder / "exif.png"))[0] == ("dog", 0.7)


def test_independent_logits_get_a_sigmoid_and_push_says_so(case):
    release, folder = case("independent-logits")
    best = release.predictions(folder / "s.wav")[0]
    assert (best["label"], best["score"]) == ("owl", pytest.approx(0.00012, abs=1e-5))
    assert "activation: sigmoid (from the logits" in release.said


def test_spare_last_label_of_a_numbered_file_shifts_nothing(corpus):
    ssd = corpus / "models/ssd_mobilenet_v1_coco_uint8.tflite"
    release = Release(ssd, labels=corpus.parent / "cases/spare-last-label/l.txt")
    best = release.predictions(corpus / "inputs/grace_hopper.bmp")[0]
    assert (best["label"], best["score"]) == ("person", pytest.approx(0.711, abs=0.05))


def expected(corpus, name):
    index = json.loads((corpus.parent / "exports/index.json").read_text())
    answers = next(entry["expected"] for entry in index if entry["name"] == name)
    for picture, right in answers.items():
        if picture != "by":
            beside = corpus.parent / "exports" / picture
            yield beside if beside.exists() else corpus / "inputs" / picture, right


def assert_finds(found, right):
    boxes = np.array([list(each["box"].values()) for each in found])
    overlaps = overlap(np.array(right["box"]), boxes)
    nearest = found[overlaps.argmax()]
    assert overlaps.max() > 0.85
    assert nearest["label"] == right.get("label")
    assert nearest["score"] == pytest.approx(right["score"], abs=0.1)
    return nearest


@pytest.mark.parametrize("name", ["yolov8n_int8", "yolov8n_full_integer_quant", "yolo26n_int8"])
def test_yolo_with_metadata_needs_no_option(corpus, name):
    release = Release(corpus.parent / f"exports/{name}.tflite")
    for picture, rights in expected(corpus, f"{name}.tflite"):
        found = release.predictions(picture)
        for right in rights:
            assert_finds(found, right)
        assert sum(each["score"] > 0.5 for each in found) == len(rights)
    # Only the end-to-end head is new, so devices of 0.1.0 serve the others.
    assert release.recipe.get("requires") == (["detection.head=end2end"] if "26" in name else None)


def test_pose_model_without_metadata_needs_one_line(corpus):
    name = "yolov8n-pose_int8.tflite"
    release = Release(corpus.parent / "exports" / name, 'task = "detection"')
    ((picture, right),) = expected(corpus, name)
    nose = assert_finds(release.predictions(picture), right)["keypoints"][0]
    assert [nose["x"], nose["y"]] == pytest.approx(right["nose"], abs=0.01)
    with pytest.raises(Rejected, match="scores are from 0 to 1"):
        Release(corpus.parent / "exports" / name, '[detection]\nhead = "yolov8"')


def test_yolox_needs_only_its_labels(corpus):
    labels = ["dog" if index == 16 else f"class {index}" for index in range(80)]
    release = Release(corpus.parent / "exports/yolox_nano.onnx", labels=labels)
    ((picture, rights),) = expected(corpus, "yolox_nano.onnx")
    for right in rights:
        assert_finds(release.predictions(picture), right)
