"""Small ONNX models, and variants compiled once for a whole test run."""

import atexit
import fcntl
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modeldrop.compiler.driver import compile_model


def onnx_model(path, nodes, inputs, outputs, weights=None, dtype="float32"):
    """Nodes are (operator, inputs, outputs[, attributes]); tensors are {name: shape}.

    A shape may be (shape, dtype), and a size a name, which leaves it open.
    """

    def value(name, shape):
        shape, kind = shape if isinstance(shape, tuple) else (shape, dtype)
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape
        )

    graph = helper.make_graph(
        [helper.make_node(*node[:3], **(node[3] if len(node) > 3 else {})) for node in nodes],
        "test",
        [value(*item) for item in inputs.items()],
        [value(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (weights or {}).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save_model(model, path, format="protobuf")
    return Path(path)


def onnx_affine(path, scale, offset, size=4, batch=1):
    """FP32 x [batch, size] -> y = x * scale + offset."""
    nodes = [("Mul", ["x", "scale"], ["scaled"]), ("Add", ["scaled", "offset"], ["y"])]
    weights = {"scale": np.float32([scale]), "offset": np.float32([offset])}
    return onnx_model(path, nodes, {"x": [batch, size]}, {"y": [batch, size]}, weights)


def onnx_classifier(path, batch=1, seed=0):
    """As PyTorch exports one: FP32 image [batch, 3, 12, 10] -> scores [batch, 5], features."""
    random = np.random.default_rng(seed)
    shapes = {"kernel": (6, 3, 3, 3), "bias": (6,), "dense": (5, 6), "shift": (5,)}
    return onnx_model(
        path,
        [
            ("Conv", ["image", "kernel", "bias"], ["convolved"], {"pads": [1, 1, 1, 1]}),
            ("Relu", ["convolved"], ["features"]),
            ("GlobalAveragePool", ["features"], ["pooled"]),
            ("Flatten", ["pooled"], ["flat"]),
            ("Gemm", ["flat", "dense", "shift"], ["logits"], {"transB": 1}),
            ("Softmax", ["logits"], ["scores"]),
        ],
        {"image": [batch, 3, 12, 10]},
        {"scores": [batch, 5], "features": [batch, 6, 12, 10]},
        {name: random.normal(0, 0.4, shape).astype("float32") for name, shape in shapes.items()},
    )


def onnx_weights(path):
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


def plain_library(folder):
    """x @ w and relu(x), built as TVM's manual shows, as the file `model`. x is FP32 [n, 3]."""
    import tvm
    from tvm import relax

    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType([tvm.tirx.Var("n", "int64"), 3], "float32"))
    w = relax.Var("w", relax.TensorType([3, 2], "float32"))
    with builder.function("main", [x, w]):
        builder.emit_func_output([relax.op.matmul(x, w), relax.op.nn.relu(x)])
    tvm.compile(builder.get(), "llvm").export_library(str(folder / "model.so"))
    return (folder / "model.so").rename(folder / "model")


def parameter_file(path, **weights):
    import tvm

    tensors = {name: tvm.runtime.tensor(np.float32(value)) for name, value in weights.items()}
    path.write_bytes(tvm.runtime.save_param_dict(tensors))
    return path


def compiled(model, to, target="native"):
    """The path of `model` compiled for `to`. Tests share the file, so leave it unchanged."""
    digest = hashlib.sha256(Path(model).read_bytes()).hexdigest()[:16]
    out = _cache() / f"{digest}-{target}.{to}"
    with out.with_name(f"{out.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not out.exists():
            compile_model(Path(model), to, out, target=target)
    return out


_held = []


def _cache():
    """One folder for all of a run's xdist workers. The last of them to leave removes it."""
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID", os.getpid())
    folder = Path(tempfile.gettempdir(), f"modeldrop-variants-{run}")
    while not _held:
        folder.mkdir(exist_ok=True)
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except FileNotFoundError:
            continue
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.fstat(descriptor).st_nlink:
            _held.append(descriptor)
            atexit.register(_leave, descriptor, folder)
    return folder


def _leave(descriptor, folder):
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    shutil.rmtree(folder)
