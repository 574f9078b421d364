"""How `push` reads outputs that nothing describes. The outputs are given here, so no model runs."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modeldrop.compiler.report import Report
from modeldrop.fleet.inference.drawing import draw
from modeldrop.fleet.release.draft import RECIPE, Draft
from modeldrop.fleet.release.evidence import settle
from modeldrop.fleet.release.trial import Trial
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.recipe import read_recipe
from modeldrop.runtimes.base import Signature, TensorSpec, datatype_of
from modeldrop.worker import tasks
from modeldrop.worker.decode.image import Geometry, Placement
from rigs.exports import summary

PETS = ["cat", "dog", "fox"]
DETECTION = {"task": "detection"}
# An input of 64 x 64 has this many cells. The picture is twice as wide as high, and letterboxed.
CELLS = 84
WIDE = Placement(0, 0.25, 1, 0.5)
DOG = [("dog", 0.9, 0.25, 0.25, 0.75, 0.75)]
CENTRED, CORNERS = [32, 32, 32, 16], [16, 24, 48, 40]


class Settled:
    def __init__(
        self, outputs, recipe=DETECTION, labels=PETS, numbered=False, inputs=None, origin=RECIPE
    ):
        arrays = {name: np.asarray(value) for name, value in outputs.items()}
        self.outputs = {n: np.float32(a) if a.dtype.kind == "f" else a for n, a in arrays.items()}
        specs = [TensorSpec(n, datatype_of(a.dtype), a.shape) for n, a in self.outputs.items()]
        takes = inputs or (TensorSpec("x", "FP32", (1, 3, 64, 64)),)
        geometry = None if inputs else Geometry(64, 64, 3, True)
        trial = Trial(Signature("", takes, tuple(specs)), geometry, [self.outputs])
        self.draft = Draft(labels=labels, origins={"labels": "l"}, labels_numbered=numbered)
        self.draft.offer(recipe, origin)
        settle(self.draft, Report(Path(), "onnx", None, {}), None, lambda: trial)
        self.said = "\n".join([*self.draft.choices(), *self.draft.notes])
        self._fit = read_recipe(self.draft.recipe), self.draft.labels, *trial[:2], self.outputs

    def read(self, inputs=None, **outputs):
        return tasks.make_task(*self._fit).read(inputs or {}, self.outputs | outputs, WIDE)


def rows(*filled, count=CELLS):
    table = np.zeros((1, count, len(filled[0])), np.float32)
    table[0, : len(filled)] = filled
    return table


def columns(*filled):
    return rows(*filled).transpose(0, 2, 1)


def fractions(box):
    return [side / 64 for side in box]


def queries(first, rest):
    logits = np.tile(np.float32(rest), (1, 100, 1))
    logits[0, 0] = first
    return {"logits": logits, "pred_boxes": rows(fractions(CENTRED), count=100)}


def lists(names, box):
    return dict(zip(names, ([[box]], [[1]], [[0.9]]), strict=True))


HEADS = [
    ("yolov8", {"y": columns([*CENTRED, 0, 0.9, 0])}),
    ("yolov8-rows", {"y": rows([*CENTRED, 0, 0.9, 0])}),
    ("yolov5", {"y": rows([*CENTRED, 1, 0, 0.9, 0], count=3 * CELLS)}),
    ("yolox", {"y": np.roll(rows([1, 1, np.log(4), np.log(2), 1, 0, 0.9, 0]), 3 * 8 + 3, 1)}),
    ("end2end", {"y": rows([*CORNERS, 0.9, 1], count=300)}),
    ("end2end", {"y": rows([*fractions(CORNERS), 0.9, 1], count=300)}),
    ("yolo-pose", {"y": columns([*CENTRED, 0, 0.9, 0, *[30, 28, 0.5] * 5])}),
    ("yolo-pose", {"y": columns([*fractions(CENTRED), 0, 0.9, 0, *[0.5, 0.4, 0.5] * 5])}),
    ("yolo-pose", {"y": rows([*CORNERS, 0.9, 1, *[30, 28, 0.5] * 5], count=300)}),
    ("yolo-obb", {"y": columns([32, 32, 16, 32, 0, 0.9, 0, np.pi / 2])}),
    ("yolo-obb", {"y": rows([32, 32, 16, 32, 0.9, 1, np.pi / 2], count=300)}),
    ("yolo-seg", {"y": columns([*CENTRED, 0, 0.9, 0, 1, -2]), "p": np.ones((1, 2, 16, 16))}),
    ("detr", queries(np.log([0.02, 0.9, 0.03, 0.05]), [-4, -4, -4, 5])),
    ("rtdetr", queries([-5, np.log(9), -5], [-4, -4, -4])),
    ("rtdetr", {"y": rows([*fractions(CENTRED), 0, 0.9, 0], count=300)}),
    ("rtdetr", {"y": rows([*fractions(CENTRED), 0.9, 1], count=300)}),
    ("boxes", lists(["boxes", "labels", "scores"], np.float32(CORNERS))),
]


@pytest.mark.parametrize(("head", "outputs"), HEADS, ids=[head for head, _ in HEADS])
def test_each_head_is_told_from_the_others_and_finds_the_same_dog(head, outputs):
    settled = Settled(outputs)
    assert f"head: {head} (from the outputs' shapes and values)" in settled.said
    assert summary(settled.read()["predictions"]) == DOG


@pytest.mark.parametrize("outputs", [HEADS[0][1], HEADS[2][1]])
def test_head_that_a_device_finds_by_itself_stays_out_of_the_recipe(outputs):
    assert Settled(outputs, {}).draft.recipe == {}
    assert Settled(outputs, labels=None).draft.recipe == DETECTION


@pytest.mark.parametrize(
    "outputs",
    [
        rows([0, 0, 9, 9, 0.95, 0], [*CORNERS, 0.9, 1], count=300),
        columns([5, 5, 9, 9, 0.95, 0, 0], [*CENTRED, 0, 0.9, 0]),
    ],
)
def test_box_in_the_letterboxs_border_takes_no_place_in_top_k(outputs):
    assert summary(Settled({"y": outputs}, DETECTION | {"top_k": 1}).read()["predictions"]) == DOG


def test_two_readings_are_listed_with_the_key_that_settles_it():
    outputs = {"y": rows([*CENTRED, 0.9, 0, 1, 0])}
    with pytest.raises(Rejected, match=r"as yolov5 or as yolov8-rows: set detection\.head"):
        Settled(outputs, labels=None)
    named = Settled(outputs, {"detection": {"head": "yolov5"}})
    assert summary(named.read()["predictions"]) == DOG


def test_outputs_that_no_head_gives_are_refused():
    with pytest.raises(Rejected, match=r"no detector head fits.*set detection\.head"):
        Settled({"y": columns([*CENTRED, -7, 3, -9])})


def test_order_of_a_boxs_numbers_is_not_guessed():
    outputs = lists(["a", "b", "c"], [0.375, 0.25, 0.625, 0.75])
    with pytest.raises(Rejected, match=r"detection\.box_order"):
        Settled(outputs)
    named = Settled(outputs, {"detection": {"box_order": "yxyx"}})
    assert summary(named.read()["predictions"]) == DOG


@pytest.mark.parametrize(
    ("row", "words"), [([*CORNERS, 15, 1], "the score 15"), ([*CORNERS, 0.9, 3], "gave class 3")]
)
def test_impossible_score_or_class_is_an_error_at_push_and_on_a_device(row, words):
    recipe, good, bad = {"detection": {"head": "end2end"}}, HEADS[4][1], rows(row, count=300)
    with pytest.raises(Rejected, match=words) as at_push:
        Settled({"y": bad}, recipe)
    with pytest.raises(Rejected, match=words) as on_device:
        Settled(good, recipe).read(y=bad)
    assert (at_push.value.code, on_device.value.code) == ("bad_recipe", "inference_failed")


@pytest.mark.parametrize("at_push", [[2, 5, -1], [0.2, 0.7, 0.1]])
def test_recipe_may_ask_for_a_classifiers_own_values_as_in_0_1_0(at_push):
    settled = Settled({"y": np.float32([at_push])}, {"activation": "none"})
    assert ("gives 5, which is no probability" in settled.said) == (5 in at_push)
    found = settled.read(y=np.float32([[2, 5, -1]]))["predictions"]
    assert summary(found) == [("dog", 5), ("cat", 2), ("fox", -1)]


def test_export_that_promises_probabilities_and_gives_logits_is_refused():
    with pytest.raises(Rejected, match=r'gives 5.*"softmax" or "sigmoid"'):
        Settled({"y": np.float32([[2, 5, -1]])}, {"activation": "none"}, origin="the export")


@pytest.mark.parametrize(
    ("values", "recipe", "activation"),
    [
        ([0.2, 0.7, 0.1], {}, "none"),
        ([2, 5, -1], {}, "softmax"),
        ([-15, -14, -9], {}, "softmax"),
        ([-15, -14, -9], {"sound": {"rate": 8000}}, "sigmoid"),
        (np.log([1e-4, 1e-4, 0.9998]), {"sound": {"rate": 8000}}, "softmax"),
        ([2, 5, -1], {"activation": "sigmoid"}, "sigmoid"),
    ],
)
def test_activation_is_chosen_and_named(values, recipe, activation):
    assert f"activation: {activation} (from" in Settled({"y": np.float32([values])}, recipe).said


@pytest.mark.parametrize(
    "labels", [[None, *PETS], ["background", *PETS], PETS[:2], [*PETS, *"abcdefg"]]
)
def test_numbered_labels_that_do_not_fit_are_never_told_to_shift(labels):
    with pytest.raises(Rejected, match="are numbered") as raised:
        Settled({"y": [[0.2, 0.7, 0.1]]}, {}, labels, numbered=True)
    assert "offset" not in raised.value.message


def test_turned_boxes_that_cross_are_two_objects():
    bar = [32, 32, 30, 4, 0, 0.9, 0]
    outputs = columns([*bar, np.pi / 4], [*bar, 3 * np.pi / 4], [*bar, np.pi / 4 + 0.02])
    first, second = Settled({"y": outputs}).read()["predictions"]
    assert first["box"] == pytest.approx(second["box"], abs=1e-4)
    far, near = 17 / 2**0.5, 13 / 2**0.5
    pixels = [(-near, -far), (far, near), (near, far), (-far, -near)]
    corners = [[point["x"], point["y"]] for point in first["corners"]]
    assert corners == pytest.approx(0.5 + np.array(pixels) / (64, 32), abs=1e-4)


def test_objects_mask_covers_the_picture_and_stays_in_its_box(tmp_path):
    prototypes = np.ones((1, 2, 16, 16))
    prototypes[0, 1, :, 8:] = -1
    result = Settled({"y": columns([*CENTRED, 0, 0.9, 0, 0, 1]), "p": prototypes}).read()
    mask = Image.open(io.BytesIO(base64.b64decode(result["predictions"][0]["mask"])))
    assert (mask.size, mask.getbbox(), np.sum(mask)) == ((64, 32), (16, 8, 32, 24), 16 * 16)
    marked = drawn(tmp_path, result)
    assert (marked[130, 150], marked[130, 250], marked[130, 50]) == (True, False, False)


def drawn(folder, result):
    Image.new("RGB", (400, 200)).save(folder / "in.png")
    draw(folder / "in.png", result, folder / "out.png")
    return np.asarray(Image.open(folder / "out.png")).any(axis=2)


def test_keypoints_and_turned_boxes_are_drawn(tmp_path):
    pose = {"y": columns([*CENTRED, 0, 0.9, 0, 32, 36, 0.9, 40, 36, 0.01])}
    marked = drawn(tmp_path, Settled(pose).read())
    assert (marked[125, 200], marked[125, 250]) == (True, False)
    diamond = {"y": columns([32, 32, 8 * 2**0.5, 8 * 2**0.5, 0, 0.9, 0, np.pi / 4])}
    marked = drawn(tmp_path, Settled(diamond).read())
    assert (marked[123:128, 223:228].any(), marked[145:155, 245:255].any()) == (True, False)


@pytest.mark.parametrize("labels", [["background", *PETS[:2]], PETS[:2]])
def test_fomo_joins_cells_that_touch(labels):
    cells = np.zeros((1, 3, 8, 8))
    cells[0, 2, 3, 2], cells[0, 2, 4, 3], cells[0, 2, 3, 7] = 0.9, 0.6, 0.7
    cells[0, 0] = 1 - cells[0, 2]
    assert summary(Settled({"y": cells}, labels=labels).read()["predictions"]) == [
        ("dog", 0.9, 0.25, 0.25, 0.5, 0.75),
        ("dog", 0.7, 0.875, 0.25, 1, 0.5),
    ]


@pytest.mark.parametrize(
    ("pooling", "vector"),
    [
        (None, [2, 3]),
        ("cls", [1, 4]),
        ("max", [3, 4]),
        ("last", [3, 2]),
        ("none", [1, 4, 3, 2, 9, 9]),
    ],
)
def test_tokens_are_pooled_without_their_padding(pooling, vector):
    recipe = {"task": "embedding", "normalize": False} | ({"pooling": pooling} if pooling else {})
    takes = (TensorSpec("attention_mask", "INT64", (-1, -1)),)
    settled = Settled({"y": [[[1.0, 4], [3, 2], [9, 9]]]}, recipe, None, inputs=takes)
    assert settled.read({"attention_mask": np.array([[1, 1, 0]])})["embedding"].tolist() == vector


@pytest.mark.parametrize(
    ("head", "picture", "advice"),
    [
        (0, {"mean": 0, "std": 255}, 'set picture.resize to "letterbox"'),
        (2, {"mean": 0, "std": 255}, 'set picture.resize to "letterbox"'),
        (0, {"mean": 0, "std": 1, "resize": "letterbox"}, "--mean 0 --std 255"),
        (3, {"mean": 0, "std": 255}, "differs from the custom of yolox models: mean 0, std 1"),
        (0, {"scale": 1 / 255, "resize": "stretch"}, None),
        (3, {"mean": [0, 0, 0], "std": 1}, None),
    ],
)
def test_pictures_that_are_not_prepared_as_the_head_expects_get_advice(head, picture, advice):
    notes = Settled(HEADS[head][1], DETECTION | {"picture": picture}).draft.notes
    assert [advice in note for note in notes] == ([True] if advice else [])
