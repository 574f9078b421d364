import contextlib
import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics

from modeldrop.fleet.local.datasets import Truth, read_dataset
from modeldrop.protocol.errors import Rejected
from rigs import models, variants
from rigs.local import results, run

NAMES = ["red fox", "owl", "hare"]


@pytest.fixture
def scored(tmp_path):
    """Folders of jobs that hold their own scores, and the options for a model that echoes them."""
    random = np.random.default_rng(0)
    truth = random.integers(0, 3, 60)
    scores = random.dirichlet([1] * 3, 60) * 0.8 + np.eye(3)[truth] * 0.2
    for number, index in enumerate(truth):
        folder = tmp_path / "data" / ["Red_Fox", "owl", "2"][index]
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", scores[number])
    (tmp_path / "data/owl/._0.npy").write_text("macOS leaves these")
    (tmp_path / "r.toml").write_text(f'labels = {NAMES}\nactivation = "none"')
    return truth, scores, models.identity(tmp_path / "m", [1, 3]), "--recipe", tmp_path / "r.toml"


def test_accuracy_confusions_and_differences_agree_with_scikit_learn(scored, tmp_path):
    truth, scores, model, *options = scored
    other = models.dense(tmp_path / "other", np.diag([1, 1, 0.5]))
    (report,) = results("eval", model, tmp_path / "data", "--against", other, *options)
    answers, others = scores.argmax(1), (scores * [1, 1, 0.5]).argmax(1)
    assert 0.4 < report["accuracy"] == pytest.approx(metrics.accuracy_score(truth, answers))
    assert report["against"]["accuracy"] == pytest.approx(metrics.accuracy_score(truth, others))
    order = ["Red_Fox", "owl", "2"]
    classes = sorted(report["classes"], key=lambda each: order.index(each["label"]))
    ours = [[each[key] for each in classes] for key in ("precision", "recall", "f1", "files")]
    np.testing.assert_allclose(ours, metrics.precision_recall_fscore_support(truth, answers))
    matrix = metrics.confusion_matrix(truth, answers)
    confusions = {
        (order.index(c["truth"]), order.index(c["answer"])): c["files"]
        for c in report["confusions"]
    }
    assert confusions == {at: n for at, n in np.ndenumerate(matrix) if n and at[0] != at[1]}
    differing = {int(each["file"].rpartition("/")[2][:-4]) for each in report["differences"]}
    assert differing == set(np.flatnonzero(answers != others)) != set()


def test_failed_file_counts_as_wrong_and_unknown_folder_is_refused(scored, tmp_path):
    truth, scores, model, *options = scored
    (tmp_path / "data/owl/broken.npy").write_text("?")
    done = run("eval", model, tmp_path / "data", *options, expect=1)
    assert f"61 files, accuracy {(scores.argmax(1) == truth).sum() / 61:.4f}" in done.stdout
    assert "1 of owl taken for nothing" in done.stdout and "broken.npy" in done.stderr
    (tmp_path / "data/owl").rename(tmp_path / "data/owls")
    with pytest.raises(Rejected, match="no class owls: its classes are red fox, owl, hare"):
        run("eval", model, tmp_path / "data", *options)


def lookup_detector(path, table):
    """Answers a picture of grey level N with the rows table[N]: corners, score and class."""
    nodes = [
        ("Cast", ["x"], ["levels"], {"to": 6}),
        ("ReduceMax", ["levels"], ["level"], {"axes": [1, 2, 3], "keepdims": 0}),
        ("Gather", ["table", "level"], ["y"]),
    ]
    ports = {"x": ([1, 8, 8, 3], "uint8")}, {"y": [1, *table.shape[1:]]}
    return variants.onnx_model(path, nodes, *ports, {"table": np.float32(table)})


@pytest.mark.parametrize("form", ["coco", "yolo"])
def test_map_agrees_with_pycocotools(tmp_path, form):
    random, table = np.random.default_rng(1), np.zeros((256, 12, 6))
    ids, images, annotations, found = [7, 3, 5], [], [], []
    for folder in ("images/val", "labels/val"):
        (tmp_path / folder).mkdir(parents=True)
    for number in range(1, 31):
        size, lines = random.integers(20, 60, 2), []
        images.append(dict(zip(("width", "height"), size.tolist(), strict=True)))
        images[-1] |= {"id": number, "file_name": f"{number:02}.png"}
        Image.new("L", tuple(size), number).save(tmp_path / f"images/val/{number:02}.png")
        starts, classes = random.uniform(0.1, 0.5, (4, 2)), random.integers(0, 3, 4)
        boxes = np.hstack([starts, starts + random.uniform(0.2, 0.4, (4, 2))])
        for box, index in list(zip(boxes, classes, strict=True))[: number % 5]:
            bbox = (np.r_[box[:2], box[2:] - box[:2]] * np.tile(size, 2)).tolist()
            crowd = int(form == "coco" and random.random() < 0.2)
            annotations.append({"id": len(annotations) + 1, "image_id": number, "bbox": bbox})
            annotations[-1] |= {"category_id": ids[index], "iscrowd": crowd, "area": 1}
            # The data numbers its classes in the opposite order to the model.
            lines.append(
                " ".join(map(str, [2 - index, *(box[:2] + box[2:]) / 2, *box[2:] - box[:2]]))
            )
        (tmp_path / f"labels/val/{number:02}.txt").write_text("\n".join(lines))
        guesses = (boxes.repeat(3, 0) + random.normal(0, 0.02, (12, 4))).clip(0, 1).round(4)
        scores = random.integers(1, 100, 12) / 100
        guessed = np.where(random.random(12) < 0.8, classes.repeat(3), 0)
        table[number] = np.c_[guesses, scores, guessed]
        for box, score, index in zip(guesses, scores, guessed, strict=True):
            bbox = (np.r_[box[:2], box[2:] - box[:2]] * np.tile(size, 2)).tolist()
            found.append(
                {"image_id": number, "category_id": ids[index], "bbox": bbox, "score": score}
            )
    categories = [{"id": i, "name": name} for i, name in zip(ids, NAMES, strict=True)]
    coco = tmp_path / "annotations/instances_val.json"
    coco.parent.mkdir()
    coco.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    (tmp_path / "data.yaml").write_text(f"val: images/val\nnames: {NAMES[::-1]}")
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(coco)
        reference = COCOeval(truth, truth.loadRes(found), "bbox")
        reference.evaluate(), reference.accumulate(), reference.summarize()

    recipe = tmp_path / "r.toml"
    head = 'detection = {head = "end2end", box_units = "fractions"}'
    recipe.write_text(f'labels = {NAMES}\n{head}\npicture.resize = "stretch"')
    model, data = lookup_detector(tmp_path / "m", table), coco if form == "coco" else tmp_path
    (report,) = results("eval", model, data, "--recipe", recipe)
    assert 0.1 < report["map"] < report["map50"] < 0.9
    ours = [report[key] for key in ("map", "map50", "map75")]
    assert ours == pytest.approx(reference.stats[:3], abs=1e-9)
    by_class = reference.eval["precision"][:, :, :, 0, 2].mean(axis=(0, 1))
    expected = {NAMES[ids.index(i)]: ap for i, ap in zip(sorted(ids), by_class, strict=True)}
    assert {each["label"]: each["ap"] for each in report["classes"]} == pytest.approx(expected)


@pytest.mark.parametrize("name", [None, "", " ", ["dog"], True])
def test_coco_category_without_a_name_is_refused(tmp_path, name):
    categories = [{"id": 1, "name": "cat"}, {"id": 7, "name": name}]
    coco = tmp_path / "a.json"
    coco.write_text(json.dumps({"images": [], "annotations": [], "categories": categories}))
    with pytest.raises(Rejected, match="category 7 has no name"):
        read_dataset(coco)


def annotated(folder, text):
    Image.new("L", (4, 4)).save(folder / "a.JPG", "JPEG")
    (folder / "a.txt").write_bytes(text.encode())
    (folder / "classes.txt").write_text("cat\ndog\n")
    return read_dataset(folder).files[folder / "a.JPG"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0.5 0.5 0.5 0.25\r\n\r\n",
        "1.0\t.5\t5e-1  0.5 0.25 ",
        "1 0.25 0.375 0.75 0.5 0.5 0.625",
        "1 0.5 0.5 0.5 0.25 0.3 0.4 2",
    ],
    ids=["Windows", "spacing", "outline", "keypoint"],
)
def test_yolo_line_gives_its_box_in_any_form(tmp_path, text):
    assert annotated(tmp_path, text) == [Truth("dog", (0.25, 0.375, 0.75, 0.625))]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 320 240 50 50", "not pixels"),
        ("1 0,5 0,5 0,5 0,5", "not numbers"),
        ("1 0.5 0.5 0.5 0.5 0.9", "x, y, width and height"),
        ("2 0.5 0.5 0.5 0.5", "names no such class"),
    ],
)
def test_bad_yolo_line_is_named(tmp_path, text, words):
    with pytest.raises(Rejected, match=f"line 2 of .*a.txt.*{words}"):
        annotated(tmp_path, f"0 0.5 0.5 1 1\n{text}")
