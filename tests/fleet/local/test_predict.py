import json
import subprocess
import sys

import pytest
from PIL import Image

from rigs import models
from rigs.local import results, run


@pytest.fixture
def pictures(tmp_path):
    for name in ("in/b.png", "in/deep/b.JPG", "in/.thumbnails/c.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 64)).save(tmp_path / name)
    (tmp_path / "in/deep/back").symlink_to(tmp_path / "in")
    (tmp_path / "in/notes.txt").write_text("not a job")
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    return tmp_path / "in"


@pytest.fixture
def model(tmp_path):
    return models.fixed(tmp_path / "pets.tflite", [1, 4, 4, 3], {"y": [[0.25, 0.75]]})


def test_predict_needs_no_broker_and_goes_on_after_a_bad_file(model, pictures, tmp_path):
    (pictures / "a.png").write_bytes(b"\x89PNG")
    options = ["--labels", "labels.txt", "--draw", "out", "--parameter", "top_k=1"]
    command = [sys.executable, "-m", "modeldrop", "predict", model, "in", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("0.750  dog"), "cat" in done.stdout) == (1, 2, False)
    assert "a.png: error (bad_input)" in done.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["b-3.png", "b.png"]


def test_drawing_never_overwrites_a_picture(model, pictures):
    assert "would overwrite" in run("predict", model, pictures, "--draw", pictures, expect=2).output


def test_device_answers_a_folder_as_predict_does(fleet, model, pictures, tmp_path):
    fleet.daemon()
    fleet.push(model, labels=tmp_path / "labels.txt")
    lines = fleet.cli("infer", "m", pictures, "--device", "pi", "--json").stdout.splitlines()
    here = results("predict", model, pictures, "--labels", tmp_path / "labels.txt")
    there = [json.loads(line) for line in lines]
    assert len(here) == 2
    for key in ("file", "model_version", "predictions"):
        assert [each[key] for each in there] == [each[key] for each in here]
