"""What a worker may expect of every runtime."""

import subprocess
import sys

import numpy as np
import pytest

from modeldrop.compiler.inspection import inspect
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.runtimes import base
from modeldrop.runtimes.base import Source, TensorSpec
from rigs import models, variants

INPUTS = (TensorSpec("second", "FP32", (2, 3)), TensorSpec("first:0", "FP32", (2, 3)))
OUTPUTS = (TensorSpec("product", "FP32", (2, 3)), TensorSpec("a/difference", "FP32", (2, 3)))


def write_tflite(path):
    model = models.Model()
    graph = model.graph()
    second, first = (graph.input(spec.name, spec.shape) for spec in INPUTS)
    product, difference = (graph.output(spec.name, spec.shape) for spec in OUTPUTS)
    graph.op("SUB", [first, second], [difference], "SubOptions")
    graph.op("MUL", [first, second], [product], "MulOptions")
    return model.save(path)


def write_onnx(path):
    operands = ["first:0", "second"]
    nodes = [("Sub", operands, ["a/difference"]), ("Mul", operands, ["product"])]
    ports = ({spec.name: list(spec.shape) for spec in specs} for specs in (INPUTS, OUTPUTS))
    return variants.onnx_model(path, nodes, *ports)


@pytest.fixture(params=RUNTIMES)
def runtime(request):
    return request.param


@pytest.fixture
def stored(runtime, tmp_path):
    """As on a device, the file has no suffix."""
    path = tmp_path / "0a1b2c"
    (write_onnx if runtime == "onnx" else write_tflite)(path)
    if runtime in ("tvm", "mnn"):
        path.write_bytes(variants.compiled(path, runtime).read_bytes())
    return path


def load(runtime, path, threads=1):
    return base.load(Source(runtime, {"model": str(path)}), threads)


def job(seed):
    random = np.random.default_rng(seed)
    return {spec.name: random.normal(size=spec.shape).astype("float32") for spec in INPUTS}


def assert_answers(outputs, inputs):
    first, second = inputs["first:0"], inputs["second"]
    assert list(outputs) == [spec.name for spec in OUTPUTS]
    np.testing.assert_allclose(outputs["product"], first * second, rtol=1e-6, strict=True)
    np.testing.assert_allclose(outputs["a/difference"], first - second, rtol=1e-6, strict=True)


def test_names_types_and_shapes_are_the_sources_in_its_order(runtime, stored):
    description = load(runtime, stored).describe()
    assert description == base.Description((base.Signature("", INPUTS, OUTPUTS),))


def test_inspect_tells_the_runtime_and_description_from_the_content(runtime, stored):
    report = inspect(stored)
    report.check()
    assert (report.runtime, report.description) == (runtime, load(runtime, stored).describe())


@pytest.mark.parametrize("threads", [1, 2])
def test_each_job_gets_its_own_answer(runtime, stored, threads):
    model = load(runtime, stored, threads)
    for seed in range(3):
        assert_answers(model.infer(job(seed), ""), job(seed))
        if seed:
            model.reset()


def test_inputs_may_be_read_only_unaligned_and_in_any_order(runtime, stored):
    inputs = {
        name: np.frombuffer(b"\0" + array.tobytes(), "float32", offset=1).reshape(array.shape)
        for name, array in reversed(job(0).items())
    }
    assert_answers(load(runtime, stored).infer(inputs, ""), job(0))


def test_inputs_are_left_as_they_were(runtime, stored):
    inputs = job(0)
    load(runtime, stored).infer(inputs, "")
    np.testing.assert_equal(inputs, job(0))


def test_two_copies_share_no_buffers(runtime, stored):
    one, other = load(runtime, stored), load(runtime, stored)
    earlier = one.infer(job(0), "")
    assert_answers(other.infer(job(1), ""), job(1))
    assert_answers(earlier, job(0))


@pytest.mark.parametrize("damage", ["cut short", "empty", "text", "missing"])
def test_a_damaged_file_fails_to_load_without_a_crash(runtime, stored, damage):
    whole = stored.read_bytes()
    stored.unlink()
    if damage != "missing":
        kept = {"cut short": whole[: len(whole) // 2], "empty": b"", "text": b"not a model\n" * 9}
        stored.write_bytes(kept[damage])
    with pytest.raises(Rejected) as caught:
        load(runtime, stored)
    assert caught.value.code == "load_failed"


def in_new_process(runtime, path, before="", after=""):
    script = (
        f"import os, sys\n{before}\nfrom modeldrop.runtimes import base\n"
        f"base.load(base.Source(sys.argv[1], dict(model=sys.argv[2])), 1)\n{after}"
    )
    return subprocess.run(
        [sys.executable, "-c", script, runtime, path], capture_output=True, text=True, check=False
    )


def test_a_missing_runtime_is_named_with_its_install_command(runtime, stored):
    hide = "sys.modules.update(dict.fromkeys(['ai_edge_litert', 'tvm_ffi', 'MNN', 'onnxruntime']))"
    last_line = in_new_process(runtime, stored, before=hide).stderr.splitlines()[-1]
    assert "Unavailable" in last_line
    assert last_line.endswith(RUNTIMES[runtime].install)


def test_loading_brings_in_no_compiler_and_no_other_runtime(runtime, stored):
    loaded = set(in_new_process(runtime, stored, after="print(*sys.modules)").stdout.split())
    own = {"litert": "ai_edge_litert", "tvm": "tvm_ffi", "mnn": "MNN", "onnx": "onnxruntime"}
    unwanted = {"tvm", "onnx", "MNN.tools", "_tools", "pydantic"}
    assert loaded & {*own.values(), *unwanted} == {own[runtime]}


@pytest.mark.parametrize("runtime", ["onnx", "tvm", "mnn"])
def test_an_onnx_classifier_gives_what_numpy_computes(runtime, tmp_path):
    path = variants.onnx_classifier(tmp_path / "classifier.onnx")
    weights = variants.onnx_weights(path)
    image = np.random.default_rng(1).normal(size=(1, 3, 12, 10)).astype("float32")
    padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    convolved = np.einsum("nchwij,ocij->nohw", windows, weights["kernel"])
    features = np.maximum(convolved + weights["bias"][:, None, None], 0)
    odds = np.exp(features.mean((2, 3)) @ weights["dense"].T + weights["shift"])

    model = load(runtime, path if runtime == "onnx" else variants.compiled(path, runtime))
    outputs = model.infer({"image": image}, "")

    np.testing.assert_allclose(outputs["features"], features, atol=1e-4, strict=True)
    np.testing.assert_allclose(outputs["scores"], odds / odds.sum(), atol=1e-4, strict=True)
