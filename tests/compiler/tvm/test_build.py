import json
import platform
import shutil

import numpy as np
import pytest
from PIL import Image

from modeldrop.compiler.formats import tvm as library
from modeldrop.compiler.tvm import targets
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes import base
from rigs import models


@pytest.mark.parametrize("name", ["resnet8_f32", "ultraface_slim_320"])
def test_float_models_keep_their_interface_and_answers(compiled, corpus, name):
    built = compiled(corpus / "models" / f"{name}.tflite")
    assert built.model.describe() == built.source.describe()
    assert library.read(built.path).description == built.source.describe()
    built.assert_agrees(atol=1e-4)
    built.assert_agrees(built.noise(batch=3), atol=1e-4)


def test_an_int8_classifier_gives_litert_s_labels(compiled, corpus):
    built = compiled(corpus / "models" / "vww_int8.tflite")
    assert built.model.describe() == built.source.describe()
    (spec,), labels = built.signature.inputs, set()
    for path in (corpus / "inputs" / name for name in ("grace_hopper.bmp", "parrot.jpg")):
        pixels = np.asarray(Image.open(path).convert("RGB").resize((96, 96)), np.int16)
        inputs = {spec.name: (pixels - 128).astype(np.int8)[None]}
        (expected,) = built.source.infer(inputs, built.signature.name).values()
        (actual,) = built.model.infer(inputs, built.signature.name).values()
        np.testing.assert_allclose(actual.astype(int), expected.astype(int), atol=8)
        labels.add(int(actual.argmax()))
    assert labels == {0, 1}


def test_a_quantised_average_rounds_to_the_nearest(compiled, tmp_path):
    model = models.Model()
    graph = model.graph()
    x = graph.input("x", [1, 3, 3, 1], "int8", (0.5, 3))
    y = graph.output("y", [1, 1, 1, 1], "int8", (0.5, 3))
    sizes = {"strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
    graph.op("AVERAGE_POOL_2D", [x], [y], "Pool2DOptions", padding=1, **sizes)
    built = compiled(model.save(tmp_path / "model.tflite"))
    eight_ones = np.int8([0] + [1] * 8).reshape(1, 3, 3, 1)
    assert built.model.infer({"x": eight_ones}, "")["y"].item() == 1


def test_a_batch_stays_open_only_if_its_items_are_independent(compiled, net):
    x = net.input("x", ["batch", 4])
    apart = compiled(net.save(net.op("Softmax", x, axis=1)))
    assert apart.signature.inputs[0].shape == (-1, 4)
    apart.assert_agrees(apart.noise(batch=5))
    with pytest.raises(Rejected, match="batch size"):
        apart.model.infer(apart.noise(batch=0), "")
    mixed = compiled(net.save(net.op("Softmax", x, axis=0)))
    assert mixed.signature.inputs[0].shape == (1, 4)


def refusal(build, model, tmp_path):
    with pytest.raises(Rejected) as caught:
        build(model, targets.resolve("native"), tmp_path / "out")
    assert caught.value.code == Code.COMPILE_FAILED
    assert not (tmp_path / "out").exists()
    return caught.value.message


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("mnist_lstm_f32", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
        ("okay_nabu", "VAR_HANDLE"),
        ("dynamic_shapes", "STRIDED_SLICE"),
        ("multi_signatures", "several signatures"),
    ],
)
def test_a_tflite_refusal_names_the_operator(build, corpus, tmp_path, name, named):
    assert named in refusal(build, corpus / "models" / f"{name}.tflite", tmp_path)


def test_an_onnx_refusal_names_the_operator(build, net, tmp_path):
    assert "Det" in refusal(build, net.save(net.op("Det", net.input("x", [3, 3]))), tmp_path)


def test_an_open_picture_size_is_refused(build, net, tmp_path):
    model = net.save(net.op("Relu", net.input("picture", [1, 3, "height", "width"])))
    assert "input picture" in refusal(build, model, tmp_path)


@pytest.mark.parametrize("data", [b"", json.dumps([1]).encode(), b"\x1c\0\0\0TFL3" + b"\xff" * 9])
def test_a_file_that_is_no_model_is_refused(build, tmp_path, data):
    (tmp_path / "model").write_bytes(data)
    assert "cannot compile" in refusal(build, tmp_path / "model", tmp_path)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("aarch64-linux-gnu-gcc"),
    reason="needs the aarch64 cross linker",
)
def test_a_library_for_a_board_states_its_needs_and_is_not_loaded_here(build, tmp_path):
    out = tmp_path / "out"
    build(models.dense(tmp_path / "model.tflite", np.eye(5)), targets.resolve("rpi5"), out)
    needs = library.read(out).needs
    assert (needs.arch, needs.runtime_version) == ("aarch64", "0.27")
    assert {"asimd", "asimddp"} <= set(needs.cpu_features)
    with pytest.raises(Rejected, match="built for aarch64 and this is x86_64"):
        base.load(base.Source("tvm", {"model": str(out)}), 1)


@pytest.mark.usefixtures("build")
def test_a_failure_in_one_of_tvms_passes_names_the_operator():
    from tvm import relax

    from modeldrop.compiler.tvm.blame import blaming

    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([1, 1, 2, 2], "float32"))
    with builder.function("main", [x]):
        both = builder.emit(relax.op.concat([x, x]))
        builder.emit_func_output(relax.op.image.resize2d(both, (4, 4), method="unknown"))
    module = builder.get()
    with pytest.raises(Rejected, match=r"the operator image\.resize2d: "), blaming(module):
        relax.transform.LegalizeOps()(module)
