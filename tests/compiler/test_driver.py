import importlib.metadata
import os
import platform
import signal
import sys
import time
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np
import pytest

from modeldrop.compiler import agreement
from modeldrop.compiler.driver import compile_model, optimize
from modeldrop.compiler.inspection import inspect
from modeldrop.compiler.isolation import isolated
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.release import Platform
from modeldrop.runtimes.base import Source, load_on_other_kernels
from rigs import layers, models, variants


def refusal(model, to="mnn"):
    """Also holds that the folder, with an earlier output in it, is as it was."""
    out = model.with_name("earlier")
    out.write_text("earlier")
    before = set(model.parent.iterdir())
    with pytest.raises((Rejected, Unavailable)) as caught:
        compile_model(model, to, out)
    assert (set(model.parent.iterdir()), out.read_text()) == (before, "earlier")
    return caught.value


def one_operator(path, name, options=None, **fields):
    model = models.Model()
    graph = model.graph()
    graph.op(name, [graph.input("x", [1, 4])], [graph.output("y", [1, 4])], options, **fields)
    return model.save(path)


def test_a_variant_is_checked_and_is_the_only_file_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = models.affine(tmp_path / "-a model.tflite", 2, 1).relative_to(tmp_path)
    compiled = compile_model(model, "mnn", model.with_suffix(".mnn"))
    assert (compiled.inputs_checked, compiled.unchecked) == (12, None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["-a model.mnn", "-a model.tflite"]


def test_an_operator_that_the_converter_lacks_is_named(tmp_path):
    error = refusal(one_operator(tmp_path / "m", "L2_NORMALIZATION", "L2NormOptions"))
    assert error.code == "compile_failed"
    assert "operator L2_NORMALIZATION" in error.message


def test_wrong_numbers_leave_no_file(tmp_path):
    # MNN adds quantised INT16 values as they are, whatever their scales.
    model = models.Model()
    graph = model.graph()
    a, b = (graph.input(name, [1, 8], "int16", (0.01, 0)) for name in "ab")
    graph.op("ADD", [a, b], [graph.output("y", [1, 8], "int16", (0.03, 0))], "AddOptions")
    assert "output y differs from the source's" in refusal(model.save(tmp_path / "m")).message


@pytest.mark.parametrize(("depth", "groups"), [(128, None), (8, 1)])
def test_a_dynamic_range_layer_may_be_computed_in_float_but_not_wrongly(tmp_path, depth, groups):
    net = layers.Layers("float32", narrow=True)
    y = net.conv(net.input("x", [1, 8, 8, depth]), depth, (3, 3), groups=groups)
    source = net.save(tmp_path / "m", y)
    (layer,) = net.graph.raw.operators
    stored = net.graph.raw.tensors[layer.inputs[1]]
    steps = np.asarray(models.read(source).buffers[stored.buffer].data).view(np.int8)
    scales = np.reshape(stored.quantization.scale, (-1, 1, 1, 1) if groups else -1)

    def compare(factor):
        layer.inputs[1] = net.graph.constant(steps.reshape(stored.shape) * scales * factor)
        variant = Source("litert", {"model": str(net.save(tmp_path / "float", y))})
        return agreement.compare(source, inspect(source), variant)

    assert compare(1) == 12
    with pytest.raises(Rejected, match="differs from the source's"):
        compare(1.05)


def test_a_converter_that_crashes_leaves_no_file(corpus, tmp_path):
    model = tmp_path / "m"
    model.write_bytes((corpus / "models" / "kws_hybrid_f32io.tflite").read_bytes())
    message = refusal(model).message
    assert "MNN's converter crashed (Segmentation fault)" in message
    assert "CONV_2D has dynamic-range quantisation" in message


@pytest.mark.parametrize("to", ["tvm", "mnn"])
def test_a_model_with_state_is_not_compiled(tmp_path, to):
    assert "keeps state" in refusal(models.accumulator(tmp_path / "m"), to).message


def test_a_missing_compiler_is_named_with_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "MNN", None)
    error = refusal(models.affine(tmp_path / "m", 2, 1))
    assert error.code == "runtime_missing"
    assert "pip install MNN" in error.message


@pytest.mark.parametrize(("to", "compiler"), [("tvm", "tvm"), ("mnn", "_tools")])
def test_a_runtime_without_its_compiler_is_told_apart(tmp_path, monkeypatch, to, compiler):
    emptied = ModuleType(compiler)
    emptied.__spec__ = ModuleSpec(compiler, None, is_package=True)
    monkeypatch.setitem(sys.modules, compiler, emptied if to == "tvm" else None)
    with pytest.raises(Unavailable, match=r"only the runtime .* compile on a workstation"):
        compile_model(models.affine(tmp_path / "m", 1, 0), to, tmp_path / "out")


def test_the_source_is_never_overwritten(tmp_path):
    model = models.affine(tmp_path / "m", 2, 1)
    (tmp_path / "link").symlink_to(model)
    with pytest.raises(Rejected, match="is the source model"):
        compile_model(tmp_path / "link", "mnn", model)


def test_an_output_folder_that_is_missing_is_named(tmp_path):
    with pytest.raises(Unavailable, match=r"cannot write .*absent/out: No such file"):
        compile_model(models.affine(tmp_path / "m", 2, 1), "mnn", tmp_path / "absent" / "out")


@pytest.mark.parametrize(
    ("call", "timeout_s", "message"),
    [
        (partial(signal.raise_signal, signal.SIGILL), 60, r"it crashed \(Illegal instruction\)"),
        (partial(os._exit, 0), 60, "it failed"),
        (partial(int, "x"), 60, "it failed: ValueError: invalid literal"),
        (partial(time.sleep, 600), 0.2, "it did not finish in 0.2 s"),
    ],
)
def test_a_child_that_gives_no_answer_is_explained(call, timeout_s, message):
    with pytest.raises(Rejected, match=message):
        isolated("it", Code.COMPILE_FAILED, timeout_s, call)


def compare(source, variant, runtime="litert"):
    return agreement.compare(source, inspect(source), Source(runtime, {"model": str(variant)}))


@pytest.mark.parametrize(("scale", "offset"), [(2.02, 1), (2, 1.01), (np.nan, 1)])
def test_an_error_of_one_percent_is_noticed(tmp_path, scale, offset):
    source = models.affine(tmp_path / "source", 2, 1)
    assert compare(source, models.affine(tmp_path / "close", 2.00001, 1)) == 12
    with pytest.raises(Rejected, match="output y differs"):
        compare(source, models.affine(tmp_path / "wrong", scale, offset))


@pytest.mark.parametrize("size", [10, 100_000])
def test_one_wrong_element_is_noticed_in_an_output_of_any_size(tmp_path, size):
    def scaled(name, factors):
        nodes, ports = [("Mul", ["x", "w"], ["y"])], ({"x": [1, size]}, {"y": [1, size]})
        return variants.onnx_model(tmp_path / name, nodes, *ports, {"w": factors})

    factors = np.ones(size, np.float32)
    source = scaled("source", factors)
    assert compare(source, scaled("close", factors * np.float32(1.00001)), "onnx") == 12
    factors[7] = 1.02
    with pytest.raises(Rejected, match="output y differs"):
        compare(source, scaled("wrong", factors), "onnx")


def test_only_a_quantised_onnx_model_has_other_kernels_and_damage_still_shows(tmp_path):
    def rounding(name, factor):
        nodes = [
            ("QuantizeLinear", ["x", "scale"], ["steps"]),
            ("DequantizeLinear", ["steps", "scale"], ["rounded"]),
            ("Mul", ["rounded", "factor"], ["y"]),
        ]
        weights = {"scale": np.float32(0.01), "factor": np.float32(factor)}
        return variants.onnx_model(tmp_path / name, nodes, {"x": [1, 99]}, {"y": [1, 99]}, weights)

    source, plain = rounding("source", 2), variants.onnx_affine(tmp_path / "plain", 2, 1)
    others = [load_on_other_kernels(Source("onnx", {"model": str(p)})) for p in (source, plain)]
    assert [model is not None for model in others] == [True, False]
    with pytest.raises(Rejected, match="output y differs"):
        compare(source, rounding("wrong", 2.2), "onnx")


def test_another_interface_is_noticed(tmp_path):
    source = models.identity(tmp_path / "source", [1, 4], "int8", (0.5, 0))
    with pytest.raises(Rejected, match=r"its inputs are x INT8 \(scale 0.25"):
        compare(source, models.identity(tmp_path / "wrong", [1, 4], "int8", (0.25, 0)))


def test_an_answer_that_is_right_for_a_batch_of_one_only_is_noticed(tmp_path):
    ports = {"x": ["n", 4]}, {"y": ["n", 4]}
    source = variants.onnx_model(tmp_path / "source", [("Identity", ["x"], ["y"])], *ports)
    nodes = [("CumSum", ["x", "axis"], ["y"])]
    wrong = variants.onnx_model(tmp_path / "wrong", nodes, *ports, {"axis": np.int64(0)})
    with pytest.raises(Rejected, match=r"for x \[2, 4\]"):
        compare(source, wrong, "onnx")


@pytest.mark.parametrize("name", ["kws_int8", "vww_int8", "resnet8_int8"])
def test_rounding_does_not_excuse_damaged_int8_weights(corpus, tmp_path, name):
    source = corpus / "models" / f"{name}.tflite"
    raw = models.read(source)
    largest = max(raw.buffers, key=lambda buffer: 0 if buffer.data is None else len(buffer.data))
    largest.data = largest.data[::-1].copy()
    assert compare(source, source) == 12
    with pytest.raises(Rejected, match="differs from the source's"):
        compare(source, models.save(raw, tmp_path / "damaged"))


def device(arch=None, **runtimes):
    return Platform(arch=arch or platform.machine(), runtimes={"litert": "2.4.1", **runtimes})


def test_optimize_builds_each_distinct_variant_once_and_says_what_it_leaves_out(tmp_path):
    tvm, notes = importlib.metadata.version("apache-tvm"), []
    platforms = [
        device("aarch64", tvm=tvm, mnn="3.6.1"),
        device("aarch64", tvm=tvm),
        device("x86_64", tvm="0.19.0", mnn="3.6.1"),
        device("armv7l", tvm=tvm),
    ]
    built = optimize(models.affine(tmp_path / "m", 2, 1), platforms, tmp_path, notes.append)
    reports = list(map(inspect, built))
    assert [(r.runtime, r.needs.arch) for r in reports] == [("tvm", "aarch64"), ("mnn", None)]
    said = "\n".join(notes)
    assert "a device has TVM 0.19.0" in said
    assert "not on armv7l" in said
    assert ("cannot run aarch64 code" in said) == (platform.machine() != "aarch64")


def test_optimize_goes_on_without_a_variant_that_fails(tmp_path):
    model, notes = one_operator(tmp_path / "m", "L2_NORMALIZATION", "L2NormOptions"), []
    assert optimize(model, [device(mnn="3.6.1")], tmp_path, notes.append) == []
    assert notes[0] == "going on without TVM: no device has it (pip install apache-tvm)"
    assert notes[1].startswith("going on without MNN: ")
    assert "L2_NORMALIZATION" in notes[1]
    assert list(tmp_path.iterdir()) == [model]
