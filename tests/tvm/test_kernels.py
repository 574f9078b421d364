"""Generated kernels against ONNX Runtime and LiteRT, on layers chosen to be awkward."""

import numpy as np
import pytest

from modeldrop.compiler.tvm import targets
from modeldrop.runtimes.tvm_library import this_cpu
from rigs import models


def operators(library):
    return [kernel.operators for kernel in library.kernels]


@pytest.mark.parametrize("target", ["native", "x86-64-v3", "x86-64"])
def test_windows_are_right_at_every_vector_width(compiled, net, target):
    arch, features = this_cpu()
    if target != "native" and (
        arch != "x86_64" or not features.issuperset(targets.resolve(target).features)
    ):
        pytest.skip(f"this CPU cannot run {target}")
    x = net.input("x", [2, 5, 9, 29])
    wide = net.conv(x, 5, 37, (1, 1))
    library = compiled(
        net.save(
            net.conv(x, 5, 1, (3, 3), pads=[1, 1, 1, 1]),
            net.conv(x, 5, 19, (2, 9), pads=[3, 4, 0, 2], strides=[2, 3]),
            net.conv(x, 5, 6, (3, 3), pads=[5, 14, 5, 14], dilations=[5, 14]),
            net.conv(wide, 37, 70, (3, 1), strides=[3, 5]),
            net.conv(wide, 37, 37, (3, 5), group=37, pads=[0, 2, 1, 1], strides=[1, 2]),
            net.op("MaxPool", wide, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1),
            net.op("AveragePool", wide, kernel_shape=[3, 3], strides=[2, 4], pads=[1, 1, 1, 1]),
            net.op("GlobalAveragePool", wide),
        ),
        target,
    )  # fmt: skip
    library.assert_agrees()
    assert sum(kernel.name.startswith("tiled_") for kernel in library.kernels) == 9


def test_five_elementwise_operators_become_one_kernel(compiled, net):
    x = net.op("Mul", net.input("x", [3, 40]), net.constant(1.5))
    x = net.op("Sub", net.op("Relu", net.op("Add", x, net.weights(40))), net.constant(0.25))
    library = compiled(net.save(net.op("Tanh", x)))
    assert operators(library) == [("multiply", "add", "relu", "subtract", "tanh")]
    library.assert_agrees()


def test_a_branching_chain_joins_the_convolution_before_it(compiled, net):
    x = net.conv(net.input("x", [1, 3, 6, 7]), 3, 10, (3, 3))
    variance = net.constant(np.linspace(0.5, 2, 10))
    x = net.op("BatchNormalization", x, *(net.weights(10) for _ in range(3)), variance)
    x = net.op("Mul", x, net.op("Sigmoid", x))
    x = net.op("Add", x, net.constant(np.arange(4).reshape(4, 1)))
    library = compiled(net.save(net.op("LeakyRelu", x, alpha=0.2)))
    (fused,) = (names for names in operators(library) if names != ("transpose",))
    assert fused[0] == "conv2d"
    assert fused[-4:] == ("sigmoid", "multiply", "add", "leakyrelu")
    library.assert_agrees()


def test_a_value_that_is_needed_elsewhere_ends_the_chain(compiled, net):
    x = net.op("MatMul", net.input("x", [2, 3, 7]), net.weights(7, 21))
    shifted = net.op("Add", x, net.weights(21))
    library = compiled(net.save(shifted, net.op("Add", net.op("Softmax", shifted), x)))
    assert ("matmul",) in operators(library)
    library.assert_agrees()


def test_the_fused_sigmoid_holds_over_the_whole_range(compiled, net):
    x = net.op("MatMul", net.input("x", [4001, 1]), net.constant([[1, -1]]))
    library = compiled(net.save(net.op("Sigmoid", x)))
    values = np.linspace(-200, 200, 4001, dtype=np.float32)[:, None]
    (actual,) = library.model.infer({"x": values}, "").values()
    exact = 1 / (1 + np.exp(-values.astype(np.float64) * [1, -1]))
    assert operators(library) == [("matmul", "sigmoid")]
    np.testing.assert_allclose(actual, exact, rtol=1e-6, atol=1e-37)


def test_layers_with_no_rule_of_their_own_are_still_right(compiled, net):
    x = net.input("x", [1, 8, 12, 16])
    rows = net.op("Reshape", x, net.constant([8, 12, 16], "int64"))
    scores = net.op("Softmax", net.op("MatMul", rows, net.op("Transpose", rows, perm=[0, 2, 1])))
    library = compiled(
        net.save(
            net.conv(x, 8, 12, (3, 3), group=2, pads=[1, 1, 1, 1]),
            net.conv(x, 8, 16, (3, 3), group=8),
            net.conv(rows, 12, 5, (3,), pads=[2, 0], strides=[2]),
            net.op("ConvTranspose", x, net.weights(8, 4, 2, 2), strides=[2, 2]),
            net.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
            net.op("Resize", x, "", net.constant([1, 1, 2, 2]), mode="nearest"),
            net.op("Concat", net.op("MatMul", scores, rows), rows, axis=1),
        )
    )
    library.assert_agrees()


def test_tflite_padding_costs_no_kernel_and_dense_flattens_its_input(compiled, tmp_path):
    random, model = np.random.default_rng(0), models.Model()
    graph = model.graph()
    x = graph.input("x", [1, 5, 6, 3])
    widths = graph.constant([[0, 0], [2, 0], [1, 3], [0, 0]], "int32")
    x = graph.op("PAD", [x, widths], [graph.tensor([1, 7, 10, 3], name="same")])
    operands = [x, graph.constant(random.normal(size=(4, 3, 3, 3))), graph.constant(np.ones(4))]
    result = graph.tensor([1, 5, 8, 4], name="same")
    x = graph.op("CONV_2D", operands, [result], "Conv2DOptions", padding=1, strideH=1, strideW=1)
    operands = [x, graph.constant(random.normal(size=(3, 160)) / 10), graph.constant(np.ones(3))]
    graph.op("FULLY_CONNECTED", operands, [graph.output("y", [1, 3])], "FullyConnectedOptions")
    library = compiled(model.save(tmp_path / "model.tflite"))
    assert operators(library) == [("conv2d", "add"), ("matmul", "add")]
    library.assert_agrees()
