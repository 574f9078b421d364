"""What exporters and quantisers write into ONNX files, against ONNX Runtime."""

import numpy as np
import pytest

from modeldrop.compiler.tvm import targets
from modeldrop.protocol.errors import Rejected


def operators(built):
    return [name for kernel in built.kernels for name in kernel.operators]


def test_attention_with_layer_norm_and_shape_arithmetic(compiled, net):
    x = net.input("x", ["batch", 5, 8])
    normal = net.op("LayerNormalization", x, net.weights(8), net.weights(8))
    split = net.op("Concat", net.op("Shape", x, end=2), net.constant([2, 4], "int64"), axis=0)
    q, k, v = (
        net.op("Reshape", net.op("MatMul", normal, net.weights(8, 8)), split) for _ in range(3)
    )
    shares = net.op("Softmax", net.op("Einsum", q, k, equation="bihd,bjhd->bhij"), axis=-1)
    mixed = net.op("Einsum", shares, v, equation="bhij,bjhd->bihd")
    built = compiled(net.save(net.op("Reshape", mixed, net.op("Shape", x))))
    built.assert_agrees(built.noise(batch=2))
    assert "einsum" not in operators(built)


def test_a_product_whose_operands_broadcast_gets_tiles(compiled, net):
    a, b = net.input("a", [1, 2, 5, 4]), net.input("b", [3, 2, 4, 1])
    built = compiled(net.save(net.op("MatMul", a, b), net.op("MatMul", net.weights(3, 4), b)))
    built.assert_agrees()
    assert [k.name[:5] for k in built.kernels if "matmul" in k.operators] == ["tiled"] * 2


def test_operators_that_the_standard_defines_by_simpler_ones(compiled, net):
    q, k = (net.input(name, [1, 2, 5, 4]) for name in "qk")
    attended = net.op("Attention", q, k, net.weights(1, 2, 5, 4), is_causal=1)
    compiled(net.save(net.op("Swish", attended), opset=24)).assert_agrees()


def test_normalisations_and_their_optional_results(compiled, net):
    x = net.input("x", [1, 4, 3])
    layer = net.op("LayerNormalization", x, net.weights(4, 3), axis=1)
    net.nodes[-1].output.extend(["mean", "inverse"])
    groups = net.op("GroupNormalization", x, net.weights(4), net.weights(4), num_groups=2)
    units = [net.op("LpNormalization", net.op("Relu", x), p=p) for p in (1, 2)]
    total = net.op("Sum", layer, "mean", "inverse", groups, *units)
    compiled(net.save(total, opset=21)).assert_agrees()


def test_padding_joins_the_convolution_and_other_modes_still_compile(compiled, net):
    x, widths = net.input("x", [1, 2, 5, 5]), net.constant([0, 0, 1, 0, 0, 0, 2, 1], "int64")
    joined = net.conv(net.op("Pad", x, widths), 2, 4, (3, 3))
    built = compiled(net.save(joined, net.op("Pad", x, widths, mode="reflect")))
    built.assert_agrees()
    assert "pad" not in operators(built)


def test_the_largest_values_and_their_places(compiled, net):
    x, results = net.input("x", [2, 9, 3]), []
    for largest in (0, 1):
        k = net.constant([4], "int64")
        results.append(net.op("TopK", x, k, axis=1, largest=largest))
        net.nodes[-1].output.append(f"places{largest}")
        results.append(net.op("Cast", f"places{largest}", to=1))
    job = {"x": np.random.default_rng(0).integers(0, 5, (2, 9, 3)).astype(np.float32)}
    compiled(net.save(*results)).assert_agrees(job)


def rounded(net, x, scale, zero_point=0, dtype="int8", **axis):
    settings = net.constant(scale), net.constant(zero_point, dtype)
    steps = net.op("QuantizeLinear", x, *settings, **axis)
    return net.op("DequantizeLinear", steps, *settings, **axis)


def quantised_conv(net, x, depth, channels, input_scale):
    scales = net.random.uniform(0.001, 0.002, channels)

    def stored(shape, dtype, scales):
        steps = net.constant(net.random.integers(-60, 60, shape), dtype)
        zeros = net.constant(np.zeros(channels), dtype)
        return net.op("DequantizeLinear", steps, net.constant(scales), zeros, axis=0)

    weights = stored((channels, depth, 3, 3), "int8", scales)
    return net.op("Conv", x, weights, stored(channels, "int32", scales * input_scale), pads=[1] * 4)


def test_a_qdq_model_stays_channels_last_between_its_layers(compiled, net):
    x = rounded(net, net.input("x", [1, 4, 6, 6]), 0.01)
    first = rounded(net, quantised_conv(net, x, 4, 8, 0.01), 0.01, 100, "uint8")
    pooled = net.op("MaxPool", first, kernel_shape=[3, 3], pads=[1] * 4)
    both = net.op("Concat", first, rounded(net, pooled, 0.01, 100, "uint8"), axis=1)
    last = quantised_conv(net, rounded(net, both, 0.01, 100, "uint8"), 16, 4, 0.01)
    built = compiled(net.save(rounded(net, last, 0.02)))
    built.assert_agrees(atol=0.021)
    assert operators(built).count("transpose") == 2
    assert sum(kernel.name.startswith("integer_") for kernel in built.kernels) == 2


def test_scales_by_channel_follow_the_files_layout(compiled, net):
    x = net.conv(net.input("x", [1, 4, 4, 4]), 4, 4, (1, 1))
    y = rounded(net, x, [0.001, 0.01, 0.1, 1], [0, 1, 2, 3], axis=1)
    compiled(net.save(y)).assert_agrees()


def test_dynamic_quantisation_and_half_precision_weights(compiled, net):
    x = net.input("x", [1, 4, 5, 5])
    steps = net.op("DynamicQuantizeLinear", x)
    net.nodes[-1].output.extend(["scale", "zero"])
    results = []
    for kind, shape in (("ConvInteger", (3, 4, 3, 3)), ("MatMulInteger", (5, 6))):
        weights = net.constant(net.random.integers(0, 100, shape), "uint8")
        sums = net.op(kind, steps, weights, "zero", net.constant(50, "uint8"))
        results.append(net.op("Mul", net.op("Cast", sums, to=1), "scale"))
    half = net.op("Cast", net.constant(net.random.normal(size=(5, 3)), "float16"), to=1)
    compiled(net.save(*results, net.op("MatMul", x, half))).assert_agrees()


@pytest.mark.parametrize("operator", ["NonZero", "Slice", "Tile"])
def test_a_size_that_depends_on_the_data_is_refused_by_name(build, net, tmp_path, operator):
    x, count = net.input("x", [6]), net.op("Cast", net.input("count", [1]), to=7)
    operands = {"NonZero": [], "Slice": [net.constant([0], "int64"), count], "Tile": [count]}
    model = net.save(net.op("Cast", net.op(operator, x, *operands[operator]), to=1))
    with pytest.raises(Rejected, match=f"the operator {operator}: "):
        build(model, targets.resolve("native"), tmp_path / "out")


def test_an_attribute_that_tvm_would_overlook_is_refused(build, net, tmp_path):
    x = net.input("x", [1, 1, 4, 4])
    smooth = net.op("Resize", x, "", net.constant([1, 1, 0.5, 0.5]), mode="linear", antialias=1)
    with pytest.raises(Rejected, match=r"the operator Resize: .*antialias"):
        build(net.save(smooth, opset=18), targets.resolve("native"), tmp_path / "out")
    del net.nodes[:]
    wider = net.op("ConvTranspose", x, net.weights(1, 1, 3, 3), strides=[2, 2], output_shape=[8, 8])
    with pytest.raises(Rejected, match=r"the operator ConvTranspose: .*output_shape"):
        build(net.save(wider), targets.resolve("native"), tmp_path / "out")
