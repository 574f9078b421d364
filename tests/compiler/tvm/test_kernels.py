"""Generated kernels against ONNX Runtime and LiteRT, on layers chosen to be awkward."""

import math
import re

import numpy as np
import pytest

from modeldrop.compiler.tvm import targets
from modeldrop.runtimes.tvm_library import this_cpu
from rigs import layers, models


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
    rounded_up = {"strides": [2, 2], "ceil_mode": 1}
    library = compiled(
        net.save(
            net.conv(x, 5, 1, (3, 3), pads=[1, 1, 1, 1]),
            net.conv(x, 5, 19, (2, 9), pads=[3, 4, 0, 2], strides=[2, 3]),
            net.conv(x, 5, 6, (3, 3), pads=[5, 14, 5, 14], dilations=[5, 14]),
            net.conv(wide, 37, 70, (3, 1), strides=[3, 5]),
            net.conv(wide, 37, 37, (3, 5), group=37, pads=[0, 2, 1, 1], strides=[1, 2]),
            net.op("MaxPool", wide, kernel_shape=[3, 2], pads=[1, 0, 1, 0], **rounded_up),
            net.op("AveragePool", wide, kernel_shape=[3, 3], strides=[2, 4], pads=[1, 1, 1, 1]),
            net.op("GlobalAveragePool", wide),
        ),
        target,
    )
    library.assert_agrees()
    assert sum(kernel.name.startswith("tiled_") for kernel in library.kernels) == 9


def test_winograd_s_forms_and_parts_of_tensors_need_no_copies(compiled, tmp_path):
    library = compiled(layers.floats(tmp_path / "model.tflite"))
    job = layers.job(library.signature)
    layers.assert_close(library.model.infer(job, ""), library.source.infer(job, ""))
    kinds = sorted(re.split(r"[_\d]", kernel.name)[0] for kernel in library.kernels)
    assert kinds == [*["bilinear"] * 3, "move", "rows", *["tiled"] * 3, *["winograd"] * 4]


def test_a_chain_of_moves_is_one_kernel_unless_no_loops_fit_it(compiled, net):
    x = net.input("x", [1, 3, 38, 46])
    blocks = net.op("Reshape", x, net.constant([3, 19, 2, 23, 2], "int64"))
    blocks = net.op("Transpose", blocks, perm=[1, 3, 4, 2, 0])
    bounds = (net.constant([n], "int64") for n in (1, 99, 3, 2))
    odd = net.op("Transpose", net.op("Slice", x, *bounds), perm=[0, 1, 3, 2])
    library = compiled(
        net.save(
            net.op("Gather", blocks, net.constant([2, 1, 0], "int64"), axis=4),
            net.op("Concat", odd, net.input("y", [1, 3, 23, 33]), odd, axis=3),
            net.op("Gather", x, net.constant([2, 0, 0, 1, 2], "int64"), axis=1),
        )
    )
    library.assert_agrees(atol=0)
    assert sorted(kernel.name[:4] for kernel in library.kernels) == ["move", "move", "take"]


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


def test_layers_of_one_shape_share_a_kernel_but_not_their_weights(compiled, net):
    x, tied = net.input("x", [3, 5]), net.weights(5, 5)
    for weights in (tied, net.weights(5, 5), tied):
        x = net.op("MatMul", x, weights)
    library = compiled(net.save(x))
    assert operators(library) == [("matmul",)]
    library.assert_agrees()


def test_a_job_s_indexes_never_reach_outside_their_tensor(compiled, net):
    table, pairs = net.input("table", [5, 3]), net.op("Cast", net.input("at", [2, 2]), to=7)
    library = compiled(
        net.save(
            net.op("Gather", table, pairs),
            net.op("GatherND", table, pairs),
            net.op("GatherElements", table, pairs, axis=1),
            net.op("ScatterND", table, pairs, net.weights(2)),
            net.op("ScatterElements", table, pairs, net.weights(2, 2)),
        )
    )
    inside = library.noise() | {"at": np.float32([[1, -1], [0, 2]])}
    library.assert_agrees(inside)

    def answers(index):
        job = inside | {"at": np.full((2, 2), index, np.float32)}
        return [array.tolist() for array in library.model.infer(job, "").values()]

    assert answers(15 * 2**25) == answers(-15 * 2**25) == answers(0)


def test_sums_and_extremes_of_several_tensors_join_the_chain(compiled, net):
    x = net.input("x", [3, 8])
    total = net.op("Sum", net.op("MatMul", x, net.weights(8, 8)), x, net.weights(8))
    library = compiled(net.save(net.op("Min", net.op("Max", total, net.constant(0)), x)))
    assert operators(library) == [("matmul", "add", "add", "maximum", "minimum")]
    library.assert_agrees()


def test_convolutions_get_tiles_where_tvm_cannot_convert_the_layout(compiled, net):
    x = net.op("Dropout", net.conv(net.input("x", [1, 3, 6, 7]), 3, 8, (3, 3), strides=[2, 1]))
    y = net.conv(x, 8, 8, (3, 3), group=2, pads=[1, 0, 1, 2])
    library = compiled(net.save(net.op("Mean", x, y)))
    assert sum(kernel.name.startswith("tiled_") for kernel in library.kernels) == 2
    library.assert_agrees()


def test_squares_and_cubes_are_multiplied_out(compiled, net):
    x = net.input("x", [3, 40])
    library = compiled(net.save(net.op("Pow", net.op("Pow", x, net.constant(2)), net.constant(3))))
    assert operators(library) == [("multiply",) * 3]
    library.assert_agrees()


def test_a_value_that_is_needed_elsewhere_ends_the_chain(compiled, net):
    x = net.op("MatMul", net.input("x", [2, 3, 7]), net.weights(7, 21))
    shifted = net.op("Add", x, net.weights(21))
    library = compiled(net.save(shifted, net.op("Add", net.op("Softmax", shifted), x)))
    assert ("matmul",) in operators(library)
    library.assert_agrees()


@pytest.mark.parametrize("fused", [True, False])
def test_exp_and_its_kin_hold_over_the_whole_range(compiled, net, fused):
    sizes = np.geomspace(1e-6, 200, 2000)
    values = np.float32([*-sizes, *sizes, 0, np.inf, -np.inf, np.nan])[:, None]
    exact = {
        "Exp": np.exp,
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "Tanh": np.tanh,
        "Erf": np.vectorize(math.erf),
    }
    x, outputs = net.input("x", [4004, 1]), []
    for index, name in enumerate(exact):
        # Each has weights of its own, or the products would be one that no chain could take.
        wide = net.op("MatMul", x, net.constant(np.ones((1, index + 1)))) if fused else x
        outputs.append(net.op(name, wide))
    library = compiled(net.save(*outputs))
    assert [len(names) for names in operators(library)] == [1 + fused] * 4
    assert not re.search(rb"\0(exp|tanh|erf)f\0", library.path.read_bytes())
    answers = library.model.infer({"x": values}, "").values()
    for (name, function), actual in zip(exact.items(), answers, strict=True):
        with np.errstate(over="ignore"):
            expected = np.float32(function(values.astype(np.float64)))
        np.testing.assert_allclose(actual[:, :1], expected, rtol=2e-6, atol=1e-37, err_msg=name)


def test_groups_signals_and_products_of_two_inputs_get_tiles(compiled, net):
    x, signal = net.input("x", [2, 6, 5, 7]), net.input("signal", [2, 6, 23])
    library = compiled(
        net.save(
            net.conv(x, 6, 15, (3, 3), group=3, pads=[1, 1, 1, 1]),
            net.conv(x, 6, 80, (1, 1), group=2),
            *(net.conv(x, 6, 6 * copies, (3, 2), group=6) for copies in (2, 3, 4)),
            net.conv(signal, 6, 5, (3,), pads=[2, 0], strides=[2]),
            net.op("MaxPool", signal, kernel_shape=[3], strides=[2], pads=[1, 0]),
            net.op("AveragePool", signal, kernel_shape=[4], strides=[3], pads=[1, 2]),
            net.op("MatMul", x, net.input("other", [2, 6, 7, 19])),
        )
    )
    library.assert_agrees()
    assert sum(kernel.name.startswith("tiled_") for kernel in library.kernels) == 9


def test_transposed_convolutions_get_tiles(compiled, net):
    x = net.conv(net.input("x", [2, 3, 5, 4]), 3, 6, (1, 1))
    library = compiled(
        net.save(
            net.op("ConvTranspose", x, net.weights(6, 4, 2, 2), strides=[2, 2]),
            net.op("ConvTranspose", x, net.weights(6, 2, 2, 2), dilations=[2, 3]),
            net.op("ConvTranspose", x, net.weights(6, 5, 3, 4), strides=[2, 3], pads=[1, 2, 0, 1]),
            net.op("ConvTranspose", x, net.weights(6, 2, 4, 1), strides=[2, 2], group=3),
            net.op(
                "ConvTranspose", x, net.weights(6, 3, 2, 3), strides=[2, 3], output_padding=[1, 2]
            ),
        )
    )
    library.assert_agrees()
    assert sum(kernel.name.startswith("tiled_") for kernel in library.kernels) == 6


def test_activations_from_pytorch_need_no_transposes_between_layers(compiled, net):
    x = net.conv(net.input("x", [1, 3, 6, 7]), 3, 8, (1, 1))
    x = net.conv(net.op("Clip", x, net.constant(-0.2), net.constant(0.3)), 8, 8, (1, 1))
    x = net.conv(net.op("HardSwish", x), 8, 8, (1, 1))
    x = net.conv(net.op("PRelu", x, net.weights(8, 1, 1)), 8, 8, (1, 1))
    library = compiled(net.save(net.op("Clip", x, "", net.constant(0.1))))
    assert [names[0] for names in operators(library)] == ["transpose", *["conv2d"] * 4, "transpose"]
    library.assert_agrees()


def test_a_chain_goes_on_through_a_reshape_that_keeps_the_channels(compiled, net):
    x = net.op(
        "Add", net.op("MatMul", net.input("x", [6, 5]), net.weights(5, 9)), net.weights(6, 1)
    )
    x = net.op("Reshape", x, net.constant([2, 3, 9], "int64"))
    library = compiled(net.save(net.op("Mul", x, net.weights(3, 1))))
    assert operators(library) == [("matmul", "add", "multiply")]
    library.assert_agrees()


def test_layers_with_no_rule_of_their_own_are_still_right(compiled, net):
    x = net.conv(net.input("x", [1, 3, 4, 64]), 3, 8, (1, 1))
    library = compiled(
        net.save(
            net.op("Softmax", x),
            net.op("LayerNormalization", x, net.weights(64), net.weights(64)),
            net.op("ReduceMax", x, axes=[2, 3]),
            net.op("ReduceMean", x, keepdims=0),
            net.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
            net.op("Resize", x, "", net.constant([1, 1, 2, 2]), mode="nearest"),
            net.op("Concat", net.op("Exp", x), x, axis=1),
        )
    )
    library.assert_agrees()


def test_tflite_options_that_the_front_end_overlooks_are_kept(compiled, tmp_path):
    random, model = np.random.default_rng(0), models.Model()
    graph, size = model.graph(), [1, 6, 8, 2]
    x = graph.input("x", [1, 3, 4, 5])
    operands = [graph.constant(size, "int32"), graph.constant(random.normal(size=(2, 3, 3, 5))), x]
    options = {"strideH": 2, "strideW": 2, "fusedActivationFunction": 1}
    graph.op(
        "TRANSPOSE_CONV", operands, [graph.output("up", size)], "TransposeConvOptions", **options
    )
    graph.op("GELU", [x], [graph.output("gelu", [1, 3, 4, 5])], "GeluOptions", approximate=True)
    slopes = graph.constant(random.normal(size=(1, 1, 5)))
    graph.op("PRELU", [x, slopes], [graph.output("prelu", [1, 3, 4, 5])])
    compiled(model.save(tmp_path / "model.tflite")).assert_agrees()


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
