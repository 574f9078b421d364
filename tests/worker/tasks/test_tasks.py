"""The models here are synthetic: each answers any picture with outputs that the test chose."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from modeldrop.fleet.inference.drawing import draw
from modeldrop.protocol.errors import Rejected
from rigs import models
from rigs.pictures import saved

INPUT = [1, 32, 32, 3]
WIDE = saved(Image.new("RGB", (200, 100)), "PNG")
LETTERBOX = {"picture": {"resize": "letterbox"}}
PETS = ["cat", "dog", None]


def ranking(result):
    return [
        (each["label"], pytest.approx(each["score"], abs=1e-4)) for each in result["predictions"]
    ]


def boxes(result):
    return [pytest.approx(list(each["box"].values()), abs=1e-4) for each in result["predictions"]]


@pytest.mark.parametrize("softmax", [False, True])
def test_softmax_is_applied_once_whether_or_not_the_model_has_one(start, tmp_path, softmax):
    model = models.dense(tmp_path / "m", np.eye(3) * 10, softmax)
    worker = start(model, {"threshold": 0.15}, PETS)
    logits = np.log([[0.2, 0.7, 0.1], [0.1, 0.1, 0.8]]) / 10
    meta, _ = worker.send(logits[0])
    assert (meta.label, meta.score) == ("dog", pytest.approx(0.7))
    result = worker.result(logits)
    assert ranking(result) == [("dog", 0.7), ("cat", 0.2), (None, 0.8)]
    assert [(each["item"], each["index"]) for each in result["predictions"]] == [
        (0, 1),
        (0, 0),
        (1, 2),
    ]
    assert result["outputs"][0]["shape"] == [2, 3]


def test_one_score_with_two_labels_is_the_chance_of_the_second(start, tmp_path):
    worker = start(models.fixed(tmp_path / "m", INPUT, {"y": [[0.3]]}), {}, ["no", "yes"])
    result = worker.result(WIDE)
    assert (ranking(result), result["outputs"]) == ([("no", 0.7), ("yes", 0.3)], [])


@pytest.mark.parametrize("order", ["bcsn", "sbnc", "nscb", "bscn"])
def test_ssd_outputs_are_read_in_any_order(start, tmp_path, order):
    parts = {
        "b": [[[0.25, 0.1, 0.5, 0.4], [0.5, 0.5, 0.9, 1.1], [0.3, 0, 0.6, 1], [0, 0, 1, 1]]],
        "c": [[1.0, 0.0, 0.0, 0.0]],
        "s": [[0.9, 0.6, 0.2, 0.99]],
        "n": [3.0],
    }
    model = models.fixed(tmp_path / "m", INPUT, {name: parts[name] for name in order})
    result = start(model, LETTERBOX, PETS).result(WIDE)
    assert ranking(result) == [("dog", 0.9), ("cat", 0.6)]
    assert boxes(result) == [[0.1, 0, 0.4, 0.5], [0.5, 0.5, 1, 1]]


@pytest.mark.parametrize(("head", "unit"), [("yolov5", 1), ("yolov8", 1), ("yolov8", 32)])
def test_yolo_boxes_are_suppressed_by_class_and_mapped_back(start, tmp_path, head, unit):
    rows = np.zeros((40, 7))
    rows[:4] = [
        [0.5, 0.5, 0.2, 0.2, 0.8, 0, 0],
        [0.51, 0.5, 0.2, 0.2, 0.7, 0, 0],
        [0.51, 0.5, 0.2, 0.2, 0, 0.6, 0],
        [0.1, 0.3, 0.2, 0.1, 0.5, 0, 0],
    ]
    rows[:, :4] *= unit
    if head == "yolov5":
        rows = np.hstack([rows[:, :4], np.full((40, 1), 0.8), rows[:, 4:] / 0.8])
    model = models.fixed(tmp_path / "m", INPUT, {"y": [rows if head == "yolov5" else rows.T]})
    result = start(model, LETTERBOX, PETS).result(WIDE)
    assert ranking(result) == [("cat", 0.8), ("dog", 0.6), ("cat", 0.5)]
    assert boxes(result) == [[0.4, 0.3, 0.6, 0.7], [0.41, 0.3, 0.61, 0.7], [0, 0, 0.2, 0.2]]


@pytest.mark.parametrize(
    ("resize", "top_row", "shares"),
    [
        ("letterbox", [0, 0, 0, 0, 0, 0, 1, 1], [("cat", 0.75), ("dog", 0.25)]),
        (
            "crop",
            [255, 255, 2, 2, 2, 2, 255, 255],
            [("cat", 9 / 32), (None, 0.125), ("dog", 3 / 32)],
        ),
    ],
)
def test_mask_covers_the_picture_that_was_sent(start, tmp_path, resize, top_row, shares):
    classes = np.zeros((8, 8), int)
    classes[:, 6:], classes[:2] = 1, 2
    model = models.fixed(tmp_path / "m", INPUT, {"y": np.eye(3)[classes][None]})
    result = start(model, {"task": "segmentation", "picture": {"resize": resize}}, PETS).result(
        WIDE
    )
    mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(result["mask"]))))
    assert (mask[0].tolist(), ranking(result)) == (top_row, shares)


def test_heat_maps_become_points(start, tmp_path):
    maps = np.zeros((1, 4, 4, 2))
    maps[0, 1, 3, 0], maps[0, 2, 0, 1] = 0.5, 0.9
    model = models.fixed(tmp_path / "m", INPUT, {"y": maps})
    result = start(model, {"task": "keypoints"} | LETTERBOX, ["nose", "tail"]).result(WIDE)
    assert [(each["label"], each["point"]) for each in result["predictions"]] == [
        ("tail", {"x": 0.125, "y": 0.75}),
        ("nose", {"x": 0.875, "y": 0.25}),
    ]


def test_embedding_has_unit_length(start, tmp_path):
    worker = start(models.affine(tmp_path / "m", 1, 0, size=2), {"task": "embedding"})
    assert worker.result([3, 4])["embedding"] == [0.6, 0.8]
    assert worker.result([[3, 4], [0, 0]])["embeddings"] == [[0.6, 0.8], [0, 0]]


def test_reconstruction_error_above_the_threshold_is_an_anomaly(start, tmp_path):
    worker = start(
        models.affine(tmp_path / "m", 0.5, 0), {"task": "reconstruction", "threshold": 2}
    )
    assert ranking(worker.result([[2] * 4, [4] * 4])) == [("normal", 1), ("anomaly", 4)]


def test_drawing_marks_the_box_and_the_mask_and_nothing_else(tmp_path):
    (tmp_path / "in.png").write_bytes(WIDE)
    mask = base64.b64encode(saved(Image.fromarray(np.array([[0, 0, 0, 1]], np.uint8)), "PNG"))
    box = {"xmin": 0.1, "ymin": 0.2, "xmax": 0.5, "ymax": 0.9}
    result = {
        "predictions": [{"label": "猫\n", "index": 1, "score": 0.5, "box": box}],
        "mask": mask,
    }
    draw(tmp_path / "in.png", result, tmp_path / "out.png")
    marked = np.asarray(Image.open(tmp_path / "out.png")).any(axis=2)
    assert marked[60].nonzero()[0].tolist() == [20, 100, *range(150, 200)]
    with pytest.raises(Rejected, match="no predictions"):
        draw(tmp_path / "in.png", {"outputs": []}, tmp_path / "out.png")
