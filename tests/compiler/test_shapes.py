"""Models with open sizes, from `--shape` and the recipe to devices of both releases."""

import numpy as np
import pytest

from modeldrop.compiler.inspection import inspect
from modeldrop.compiler.shapes import fix, inputs_of
from modeldrop.protocol.errors import Rejected
from modeldrop.runtimes import base
from rigs import models, released, variants

RECIPE = "[picture]\nwidth = 6\nheight = 4\nmean = 0\nstd = 1\n"
ON_TVM = '[model.m]\nruntime = "tvm"'


@pytest.fixture
def source(tmp_path):
    """As a YOLO's head does, it reads its input's size: [n, 3, h, w] -> [n, 3, h * w] + 1."""
    nodes = [
        ("Shape", ["x"], ["outer"], {"end": 2}),
        ("Concat", ["outer", "rest"], ["shape"], {"axis": 0}),
        ("Reshape", ["x", "shape"], ["flat"]),
        ("Add", ["flat", "one"], ["y"]),
    ]
    ports = {"x": ["n", 3, "h", "w"]}, {"y": ["n", 3, "places"]}
    weights = {"rest": np.int64([-1]), "one": np.float32(1)}
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return variants.onnx_model(tmp_path / "m.onnx", nodes, *ports, weights)


def assert_answers(fleet, device, *shape):
    job = np.random.default_rng(0).random(shape, np.float32)
    result = fleet.client.infer("m", job, device=device.name)
    np.testing.assert_array_equal(result.outputs["y"], job.reshape(shape[0], 3, -1) + 1)
    return result.parameters["runtime"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": (1, 3, 4, 6)}, "must name an input of m.onnx: x"),
        ({"x": (1, 3, 0, 6)}, "whole numbers above 0"),
        ({"x": (1, 4, 4, 6)}, r"does not fit x, which is \[-1, 3, -1, -1\]"),
        ({"": (3, 4, 6)}, "does not fit x"),
        ({"x": (1, 3, 1 << 20, 1 << 20)}, "has more than"),
    ],
)
def test_a_shape_that_does_not_fit_is_explained(source, tmp_path, shapes, message):
    with pytest.raises(Rejected, match=message):
        fix(inspect(source), shapes, tmp_path)


def test_a_tflite_model_is_fixed_and_keeps_what_follows_it(tmp_path, scale):
    model = models.Model()
    graph = model.graph()
    graph.op("ABS", [graph.input("x", [-1, -1, 2])], [graph.output("y", [-1, -1, 2])])
    path = model.save(tmp_path / "m.tflite")
    path.write_bytes(path.read_bytes() + b"an archive of labels")
    fixed = fix(inspect(path), {"": (1, 5, 2)}, tmp_path)
    assert inputs_of(fixed)[0].shape == (1, 5, 2)
    assert fixed.path.read_bytes().endswith(b"an archive of labels")
    job = np.linspace(-1, 1, 10, dtype=np.float32).reshape(1, 5, 2)
    for runtime in scale(["litert"], ["litert", "tvm"]):
        file = variants.compiled(fixed.path, "tvm") if runtime == "tvm" else fixed.path
        answer = base.load(base.Source(runtime, {"model": str(file)}), 1).infer({"x": job}, "")
        np.testing.assert_array_equal(answer["y"], np.abs(job))


def test_a_library_races_only_where_no_job_has_another_size(fleet, source, tmp_path, scale):
    if scale(True, False):
        pytest.skip("only with --full")
    library, recipe = tmp_path / "m.tvm", tmp_path / "recipe.toml"
    fleet.cli("compile", source, "--to", "tvm", "--recipe", recipe, "-o", library)
    devices = [fleet.daemon("new", ON_TVM), released.daemon(fleet, "old", ON_TVM)]
    fleet.push(source, library, shapes={"x": (1, 3, 4, 6)}, min_devices=2)
    for device in devices:
        assert assert_answers(fleet, device, 2, 3, 4, 6) == "tvm"
        with pytest.raises(Rejected, match=r"\[1, 3, 4, 6\]"):
            assert_answers(fleet, device, 1, 3, 6, 4)


def test_the_recipe_fixes_the_size_unless_clients_may_be_sending_others(fleet, source, tmp_path):
    library, recipe, notices = tmp_path / "m.tvm", tmp_path / "recipe.toml", []
    fleet.cli("compile", source, "--to", "tvm", "--shape", "x=1,3,4,6", "-o", library)
    pi = fleet.daemon()
    fleet.push(source, library, on_progress=notices.append)
    assert any("races only with --shape" in notice.text for notice in notices)
    assert "[1, 3, 4, 6]" in pi.model("m")["serving"]["tuning"]["dropped"]["tvm"]

    fleet.push(source, recipe=recipe, optimize=True, on_progress=notices.append)
    assert any("they stay open" in notice.text for notice in notices)
    assert_answers(fleet, pi, 1, 3, 6, 4)

    options = {"allow_interface_change": True, "on_progress": notices.append}
    fleet.push(source, recipe=recipe, optimize=True, **options)
    assert any(notice.text.startswith("took TVM for") for notice in notices)
    assert not pi.model("m")["serving"]["tuning"]["dropped"]
    assert_answers(fleet, pi, 2, 3, 4, 6)
    with pytest.raises(Rejected, match=r"\[1, 3, 4, 6\]"):
        assert_answers(fleet, pi, 1, 3, 6, 4)
