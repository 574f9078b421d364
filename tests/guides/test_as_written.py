"""The README and the guides are followed as they are written."""

from contextlib import closing

import pytest
from PIL import Image, ImageChops

from rigs import models
from rigs.cameras import RtspServer, clip
from rigs.corpus import ROOT
from rigs.manual import Reader, blocks, matches


@pytest.fixture
def reader(tmp_path, scale):
    # Timing a model on each runtime would cost more than all the rest.
    tuning = scale({"MODELDROP_TUNING_S": "0"}, {})
    with closing(Reader(tmp_path / "reader", **tuning)) as made:
        yield made


@pytest.fixture
def yolo(corpus):
    exports = corpus.parent / "exports"
    return {"yolo26n.tflite": exports / "yolo26n_int8.tflite", "pets.jpg": exports / "pets.jpg"}


@pytest.fixture
def classifier(tmp_path):
    """Three versions of a model that takes floats, with its labels and a picture."""
    files = {"pets.txt": tmp_path / "pets.txt", "dog.jpg": tmp_path / "dog.jpg"}
    files["pets.txt"].write_text("cat\ndog\n")
    Image.new("RGB", (64, 48), "brown").save(files["dog.jpg"])
    for version in (1, 2, 3):
        name, scores = f"pets-{version}.tflite", {"scores": [[version / 8, 1 - version / 8]]}
        files[name] = models.fixed(tmp_path / name, [1, 8, 8, 3], scores, "float32")
    return files


def test_readme_goes_from_an_export_to_boxes_and_to_a_device(reader, yolo):
    reader.follow("README.md", yolo)
    with Image.open(reader.folder / "boxes.png") as drawn, Image.open(yolo["pets.jpg"]) as plain:
        changed = ImageChops.difference(drawn.convert("RGB"), plain).getbbox()
        assert changed and changed[2] / plain.width == pytest.approx(0.968, abs=0.02)


def test_camera_on_one_board(reader, yolo, tmp_path, request):
    with Image.open(yolo["pets.jpg"]) as pets:
        camera = RtspServer(door=clip(tmp_path / "door.mp4", [pets.resize((480, 320))], 120))
    request.addfinalizer(camera.kill)
    address = {"rtsp://viewer:secret@192.168.1.20/stream": camera.url("door")}
    reader.follow("docs/guides/camera.md", yolo, address)


def test_fleet_with_gated_rollouts(reader, classifier):
    reader.follow("docs/guides/rollouts.md", classifier)


def test_leaked_key(reader, classifier):
    reader.follow("docs/guides/leaked-key.md", classifier)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda page: page.name)
def test_no_guide_or_block_is_left_out(page):
    assert page.stem in {"camera", "rollouts", "leaked-key"}
    assert {language for language, _ in blocks(page)} <= {"console", "toml"}


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("a  0.9 dog, 12.5 ms", "a 0.9 dog, 7 ms\n2 waiting", True),
        ("a 0.937 dog", "a 0.921 dog", True),
        ("a 0.937 dog", "a 0.837 dog", False),
        ("version 0.2", "version 0.21", False),
        ("a", "a\nnote: more", False),
        ("a\nb", "a", False),
        ("a ... c\n...\nz", "a b c\nx\ny\nz", True),
        ("key aaaaaaaa", "key 11111111", True),
        ("key aaaaaaaa", "key 22222222", False),
        ("bbbbbbbb bbbbbbbb", "33333333 44444444", False),
    ],
)
def test_output_may_differ_only_where_it_is_unstable(shown, printed, expected):
    assert matches(shown, printed, {"aaaaaaaa": "11111111"}) is expected
