"""Against release 0.1.0 itself."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image

from rigs import released
from rigs.exports import Release, answering, summary
from rigs.pictures import saved

PICTURE = saved(Image.new("RGB", (128, 64)), "PNG")


def found(device, model):
    return summary(device.fleet.client.infer(model, PICTURE, device=device.name).predictions)


def test_stored_release_keeps_its_meaning_and_an_old_device_refuses_a_new_one(fleet, tmp_path):
    old = released.daemon(fleet, "old")
    # One class of YOLOv5 has the shape of an end-to-end head, and here its whole numbers too.
    rows = np.zeros((1, 252, 6))
    rows[0, 0] = [16, 16, 24, 24, 0.9, 1]
    v5 = answering(tmp_path / "v5.onnx", {"y": rows})
    (tmp_path / "l.txt").write_text("cat")
    options = ["--all", "--name", "m", "--labels", tmp_path / "l.txt", "--probation", 0]
    options += ["--mean", 0, "--std", 255, "--allow-interface-change"]
    released.cli(fleet, "push", v5, "--version", 1, *options)
    before = [("cat", 0.9, 0.062, 0.062, 0.438, 0.438)]
    assert found(old, "m") == before

    # The same command still makes the same version, which 0.1.0 still reads.
    again = fleet.cli("push", v5, "--version", 1, *options)
    assert "head: yolov5" in again.stderr
    assert "will refuse" not in again.stderr

    rows = np.zeros((1, 300, 6))
    rows[0, 0] = [16, 24, 48, 40, 0.8, 0]
    end_to_end = answering(tmp_path / "e2e.onnx", {"y": rows})
    refused = fleet.cli("push", end_to_end, "--version", 2, *options, expect=1)
    assert "old will refuse this release as unsupported" in refused.stderr
    assert (old.update("m")["code"], old.serving("m")) == ("unsupported", "1")

    sound = answering(tmp_path / "sound.onnx", {"y": [[0.9]]}, (1, 800))
    (tmp_path / "r.toml").write_text("sound.rate = 8000")
    pushed = fleet.cli(
        "push", sound, "--all", "--name", "s", "--recipe", tmp_path / "r.toml", "--probation", 0
    )
    assert "old will read only WAV files, and only the first window" in pushed.stderr

    fleet.cli("rollback", "m", "--all", "--to", 1)
    released.upgrade(old)
    assert found(old, "m") == before
    assert "will refuse" not in fleet.cli("push", end_to_end, "--version", 2, *options).stderr
    assert found(old, "m") == [("cat", 0.8, 0.25, 0.25, 0.75, 0.75)]


SOUND = "sound.rate = 8000"
NCHW = 'picture = {layout = "nchw", mean = 0, std = 255}'


@pytest.mark.parametrize(
    ("inputs", "frames", "recipe", "feature"),
    [
        ({"x": [1, "channels", 8, 8]}, 1, NCHW, "picture.open_channels"),
        ({"x": [1, 800], "sr": ([], "int64")}, 1, SOUND, "sound.rate_input"),
        ({"x": [1, 800]}, 3, SOUND, "sound.frames"),
        ({"x": [1, 3, 8, 8]}, 1, NCHW, None),
        ({"x": [1, 800]}, 1, SOUND, None),
    ],
)
def test_model_that_0_1_0_cannot_fit_to_its_own_keys_is_unsupported_there(
    tmp_path, inputs, frames, recipe, feature
):
    model = answering(tmp_path / "m.onnx", {"y": [[0.2, 0.8]] * frames}, inputs=inputs)
    document = Release(model, recipe, ["cat", "dog"]).recipe
    assert document.get("requires") == (feature and [feature])
    source = (
        "import json, sys; from modeldrop.protocol.recipe import read_recipe\n"
        "try: read_recipe(json.load(sys.stdin))\n"
        "except Exception as error: print(error.code)"
    )
    command = [released.python(), "-I", "-c", source]
    refusal = subprocess.check_output(command, input=json.dumps(document), text=True)
    assert refusal.strip() == ("unsupported" if feature else "")
