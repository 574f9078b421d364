"""Operators that TVM's TFLite front end fails on or misreads, against LiteRT."""

import numpy as np
import pytest

from modeldrop.compiler.inspection import inspect
from modeldrop.compiler.tvm import targets
from modeldrop.protocol.errors import Rejected
from rigs import models

SHAPE = [1, 4, 6, 4]
WEIGHTS = np.random.default_rng(0).normal(size=(1, 3, 3, 8))
SLIDING = {"strideH": 1, "strideW": 1}
ANY_TYPE = {
    "squeeze": ("SQUEEZE", [], [4, 6, 4], "SqueezeOptions", {}),
    "expand": ("EXPAND_DIMS", [-3], [1, 4, 1, 6, 4], None, {}),
    "gather": ("GATHER_ND", [[[0, 1], [0, 3]]], [2, 6, 4], None, {}),
    "pad": ("PAD", [[[0, 0], [1, 2], [3, 0], [0, 1]]], [1, 7, 9, 5], None, {}),
    "transpose": ("TRANSPOSE", [[0, 3, 1, 2]], [1, 4, 4, 6], None, {}),
    "slice": ("SLICE", [[0, 1, 2, 1], [1, -1, 3, 2]], [1, 3, 3, 2], None, {}),
    "nearest": (
        *("RESIZE_NEAREST_NEIGHBOR", [[7, 11]], [1, 7, 11, 4]),
        *("ResizeNearestNeighborOptions", {"alignCorners": True}),
    ),
}
FLOAT = {
    "softmax": ("SOFTMAX", [], SHAPE, "SoftmaxOptions", {"beta": 2.5}),
    "product": (
        *("BATCH_MATMUL", [WEIGHTS.reshape(1, 18, 4)], [1, 4, 6, 18]),
        *("BatchMatMulOptions", {"adjY": True}),
    ),
    "depthwise": (
        *("DEPTHWISE_CONV_2D", [WEIGHTS, np.ones(8)], [1, 4, 6, 8]),
        *("DepthwiseConv2DOptions", SLIDING | {"depthMultiplier": 0}),
    ),
    "running sum": ("CUMSUM", [2], SHAPE, "CumsumOptions", {}),
}


def constant(graph, value):
    return graph.constant(value, "int32" if np.asarray(value).dtype.kind == "i" else "float32")


@pytest.mark.parametrize(
    ("dtype", "quantization", "cases"),
    [("float32", None, ANY_TYPE | FLOAT), ("int8", (0.05, 3), ANY_TYPE)],
    ids=["float", "int8"],
)
def test_each_gives_litert_s_numbers(compiled, tmp_path, dtype, quantization, cases):
    model = models.Model()
    graph = model.graph()
    x = graph.input("x", SHAPE, dtype, quantization)
    for name, (operator, operands, shape, options, fields) in cases.items():
        inputs = [x, *(constant(graph, each) for each in operands)]
        graph.op(
            operator, inputs, [graph.output(name, shape, dtype, quantization)], options, **fields
        )
    best = graph.output("best", SHAPE[:3], "int32")
    graph.op("ARG_MAX", [x, constant(graph, 3)], [best], "ArgMaxOptions", outputType=2)
    values = np.random.default_rng(0).permutation(96).reshape(SHAPE) - 48
    job = {"x": (values if quantization else values / 48).astype(dtype)}
    compiled(model.save(tmp_path / "model.tflite")).assert_agrees(job)


def test_a_dilated_convolution_as_tensorflow_writes_it(compiled, tmp_path):
    model = models.Model()
    graph = model.graph()
    x, block = graph.input("x", [2, 5, 7, 8]), constant(graph, [2, 3])
    operands = [x, block, constant(graph, [[2, 3], [3, 5]])]
    x = graph.op("SPACE_TO_BATCH_ND", operands, [graph.tensor([12, 5, 5, 8])])
    operands = [x, graph.constant(WEIGHTS), graph.constant([1])]
    result = graph.tensor([12, 3, 3, 1])
    x = graph.op("CONV_2D", operands, [result], "Conv2DOptions", padding=1, **SLIDING)
    operands = [x, block, constant(graph, [[0, 1], [0, 2]])]
    graph.op("BATCH_TO_SPACE_ND", operands, [graph.output("y", [2, 5, 7, 1])])
    compiled(model.save(tmp_path / "model.tflite")).assert_agrees()


def one_operator(path, name, shape):
    model = models.Model()
    graph = model.graph()
    graph.op(name, [graph.input("x", [3])], [graph.output("y", shape)])
    return model.save(path)


def test_a_model_that_needs_no_kernel_still_links(compiled, tmp_path):
    library = compiled(one_operator(tmp_path / "model.tflite", "ZEROS_LIKE", [3]))
    assert not library.kernels
    library.assert_agrees()


def test_an_operator_that_would_fail_only_on_the_device_is_refused(build, tmp_path):
    source = one_operator(tmp_path / "model.tflite", "MATRIX_DIAG", [3, 3])
    assert "MATRIX_DIAG" in inspect(source).obstacles["tvm"][0]
    with pytest.raises(Rejected, match="operator MATRIX_DIAG"):
        build(source, targets.resolve("native"), tmp_path / "out")
