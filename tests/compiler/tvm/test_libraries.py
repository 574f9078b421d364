"""Reading and running libraries, whoever built them."""

import platform
import subprocess
import sys

import numpy as np
import pytest

from modeldrop.compiler.formats import tvm as library
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes import base
from modeldrop.runtimes.base import Source, TensorSpec
from rigs import models, variants

INPUTS = [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]


@pytest.fixture(scope="module")
def plain(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    variants.plain_library(folder)
    variants.parameter_file(folder / "ones", w=np.ones((3, 2)))
    variants.parameter_file(folder / "twos", w=np.full((3, 2), 2))
    variants.parameter_file(folder / "misnamed", v=np.ones((3, 2)))
    variants.parameter_file(folder / "misshapen", w=np.ones((2, 2)))
    return folder


@pytest.fixture(scope="module")
def ours(compiled, tmp_path_factory):
    return compiled(models.affine(tmp_path_factory.mktemp("ours") / "model.tflite", 2, 1))


def load(plain, params, **declared):
    files = {"model": str(plain / "model")} | ({"params": str(plain / params)} if params else {})
    return base.load(Source("tvm", files, declared), 1)


def test_a_plain_library_serves_two_parameter_files(plain):
    ones, twos = load(plain, "ones", inputs=INPUTS), load(plain, "twos", inputs=INPUTS)
    x = np.float32([[1, 2, 3], [0, 0, -1]])
    assert ones.infer({"x": x}, "")["output_0"].tolist() == [[6, 6], [-1, -1]]
    assert twos.infer({"x": x}, "")["output_0"].tolist() == [[12, 12], [-2, -2]]
    assert twos.infer({"x": x[1:]}, "")["output_1"].tolist() == [[0, 0, 0]]


def test_a_plain_library_s_outputs_are_found_and_may_be_named(plain):
    model = load(plain, "ones", inputs=INPUTS, outputs=[{"name": "sum"}, {"name": "kept"}])
    assert model.describe().signatures[0].outputs == (
        TensorSpec("sum", "FP32", (-1, 2)),
        TensorSpec("kept", "FP32", (-1, 3)),
    )


def test_a_plain_library_is_recognised_without_a_description(plain):
    found = library.read(plain / "model")
    assert (found.needs.arch, found.description) == (platform.machine(), None)


@pytest.mark.parametrize(
    ("params", "inputs", "cause"),
    [
        ("ones", [], "takes x, and the recipe's `inputs` declare nothing"),
        (None, INPUTS, "takes x, w.*--params"),
        ("misnamed", INPUTS, "holds v"),
        ("misshapen", INPUTS, "does not take the declared inputs and parameters"),
        ("model", INPUTS, "parameter file is not one"),
        ("ones", [{**INPUTS[0], "shape": [1, 4]}], "does not take the declared inputs"),
        ("ones", [{"name": "x"}], "needs a name"),
    ],
)
def test_a_plain_library_says_what_it_lacks(plain, params, inputs, cause):
    with pytest.raises(Rejected, match=cause) as caught:
        load(plain, params, inputs=inputs)
    assert caught.value.code == Code.LOAD_FAILED


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ('const char __tvm_dev_mblob[] = "GraphExecutorFactory";', "old TVM.*recompile"),
        ("void *__tvm_module_ctx; int tvmgen_default_fused_add;", "old TVM.*recompile"),
        ("int __tvm_ffi_main;", "holds no model"),
        ("int other;", "not one that TVM built"),
    ],
)
def test_other_shared_objects_are_refused_without_being_run(build, tmp_path, code, cause):
    code += "__attribute__((constructor)) static void run(void) { __builtin_trap(); }"
    path = tmp_path / "library"
    subprocess.run(["gcc", "-shared", "-xc", "-o", path, "-"], input=code.encode(), check=True)
    with pytest.raises(Rejected, match=cause):
        library.read(path)
    with pytest.raises(Rejected, match=cause):
        base.load(Source("tvm", {"model": str(path)}), 1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"format": 1', b'"format": 2', "newer modeldrop"),
        (b'"tvm_version": "0.27"', b'"tvm_version": "0.2" ', "built for TVM 0.2 and"),
        (b'"cpu_features": ["', b'"cpu_features":["x', "which this CPU lacks"),
        (b'"signatures"', b'"signatures ', "damaged"),
    ],
)
def test_a_library_that_does_not_fit_is_refused_with_the_cause(ours, tmp_path, old, new, cause):
    (tmp_path / "library").write_bytes(ours.path.read_bytes().replace(old, new))
    with pytest.raises(Rejected, match=cause):
        base.load(Source("tvm", {"model": str(tmp_path / "library")}), 1)


def test_a_library_cut_anywhere_is_refused(ours, tmp_path):
    data = ours.path.read_bytes()
    for length in [0, 3, 5, 40, *range(64, len(data) - 64, 997)]:
        (tmp_path / "library").write_bytes(data[:length])
        with pytest.raises(Rejected, match=r"cut short|not a TVM library"):
            library.read(tmp_path / "library")


def test_unaligned_read_only_inputs_are_taken(ours):
    x = np.frombuffer(b"\0" + np.float32([1, 2, 3, 4]).tobytes(), np.float32, offset=1)
    assert ours.model.infer({"x": x.reshape(1, 4)}, "")["y"].tolist() == [[3, 5, 7, 9]]


def run_alone(script, path):
    command = [sys.executable, "-c", script, str(path)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_a_worker_gets_its_threads_and_never_the_compiler(ours):
    script = """
import os, sys, numpy
from modeldrop.runtimes import base
before = len(os.listdir("/proc/self/task"))
model = base.load(base.Source("tvm", {"model": sys.argv[1]}), 3)
model.infer({"x": numpy.zeros((1, 4), "float32")}, "")
print(len(os.listdir("/proc/self/task")) - before + 1)
print("tvm" in sys.modules, "libtvm_compiler" in open("/proc/self/maps").read())
"""
    assert run_alone(script, ours.path) == ["3", "False", "False"]


def test_a_worker_leaves_an_installed_pytorch_alone(ours, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("print('imported'); raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "imported" in run_alone("import tvm_ffi", ours.path)
    script = """
import sys
from modeldrop.runtimes import base
base.load(base.Source("tvm", {"model": sys.argv[1]}), 1)
print("torch" in sys.modules)
"""
    assert run_alone(script, ours.path) == ["False"]


def test_reading_a_library_needs_no_tvm(ours):
    script = """
import sys
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
from modeldrop.compiler.formats import tvm as library
from modeldrop.compiler.tvm import targets
print(library.read(sys.argv[1]).needs.cpu_features == targets.resolve("native").features)
"""
    assert run_alone(script, ours.path) == ["True"]
