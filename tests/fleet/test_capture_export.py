"""Saved captures as a data set that `eval` reads."""

import json

import pytest
from PIL import Image

from modeldrop import Rejected
from modeldrop.fleet.inference.capture_export import export
from modeldrop.fleet.local.datasets import read_dataset

RIGHT_HALF = {"label": "jay", "score": 0.5, "box": {"xmin": 0.5, "ymin": 0, "xmax": 1, "ymax": 1}}


def saved(folder, *rows):
    """Each row gets a picture of 40 x 20 pixels, stored on its side as a phone stores it."""
    folder.mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    with (folder / "index.jsonl").open("w") as index:
        for number, row in enumerate(rows):
            Image.new("RGB", (20, 40)).save(folder / f"{number}.jpg", exif=exif)
            print(json.dumps({"file": f"{number}.jpg", "model": "m"} | row), file=index)
    return folder


def test_classifiers_captures_and_crops_go_into_a_folder_for_each_class(tmp_path):
    rows = [{"label": "../cat"}, {"label": "jay", "crops": True, "boxes": [RIGHT_HALF]}]
    rows += [{"label": None}, {"label": "dog", "model": "other"}]
    out = tmp_path / "out"
    assert export(saved(tmp_path / "in", *rows), "m", out) == (2, 1)
    files = read_dataset(out).files
    assert {str(path.relative_to(out)): t[0].name for path, t in files.items()} == {
        "_cat/0.jpg": "_cat",
        "jay/1-1.png": "jay",
    }
    assert Image.open(out / "jay/1-1.png").size == (20, 20)
    with pytest.raises(Rejected, match="not an empty folder"):
        export(tmp_path / "in", "m", out)


def test_picture_whose_boxes_are_unknown_is_not_exported_as_empty(tmp_path):
    rows = [{"boxes": [RIGHT_HALF]}, {"label": "jay", "boxes": None}, {"label": "jay"}]
    out = tmp_path / "out"
    assert export(saved(tmp_path / "in", *rows), "m", out) == (1, 2)
    document = json.loads((out / "annotations/instances_default.json").read_text())
    assert [each["bbox"] for each in document["annotations"]] == [[20, 0, 20, 20]]
    assert list(read_dataset(out).files) == [out / "images/0.jpg"]


def test_set_that_comes_back_from_cvat_is_read_and_one_of_several_splits_must_be_named(tmp_path):
    export(saved(tmp_path / "in", {"boxes": [RIGHT_HALF]}), "m", out := tmp_path / "out")
    (out / "images/default").mkdir()
    picture = (out / "images/0.jpg").rename(out / "images/default/0.jpg")
    assert [truth.box for truth in read_dataset(out).files[picture]] == [(0.5, 0, 1, 1)]
    (out / "annotations/instances_val.json").touch()
    with pytest.raises(Rejected, match="name one"):
        read_dataset(out)


def test_line_cut_short_is_named(tmp_path):
    folder = saved(tmp_path / "in", {"label": "cat"})
    with (folder / "index.jsonl").open("a") as index:
        index.write('{"file": "1.j')
    with pytest.raises(Rejected, match=r"line 2 of .*index\.jsonl"):
        export(folder, "m", tmp_path / "out")
