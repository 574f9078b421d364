"""TFLite models of awkward layers, side by side, for each kind of TVM kernel."""

import numpy as np

from rigs import models

SAME, VALID = 0, 1
RELU6 = 3


class Layers:
    """Builds one graph, of `dtype` tensors. Weights have 8 bits if those have, or if `narrow`."""

    def __init__(self, dtype, narrow=False):
        self.model, self.dtype, self.narrow = models.Model(), dtype, narrow
        self.graph, self.random = self.model.graph(), np.random.default_rng(0)

    def quantisation(self, scale, zero_point):
        """`zero_point` is as for int8."""
        shift = {"int8": 0, "uint8": 128}.get(self.dtype)
        return None if shift is None else (scale, zero_point + shift)

    def input(self, name, shape, zero_point=-7):
        return self.graph.input(name, shape, self.dtype, self.quantisation(1 / 128, zero_point))

    def shape(self, x):
        return list(self.graph.raw.tensors[x].shape)

    def op(self, name, inputs, shape, quantisation=None, options=None, **fields):
        """The result is quantised like the first input, unless told."""
        first = self.graph.raw.tensors[inputs[0]].quantization
        same = first and (first.scale[0], first.zeroPoint[0])
        chosen = self.quantisation(*quantisation) if quantisation else same
        result = self.graph.tensor(shape, self.dtype, quantization=chosen)
        return self.graph.op(name, inputs, [result], options, **fields)

    def weighted(self, x, shape, axis):
        """The operands of a layer: int8 weights have a scale for each channel, uint8 ones one."""
        graph, channels = self.graph, shape[axis]
        spread, bias = (channels / np.prod(shape)) ** 0.5, self.random.uniform(-0.3, 0.3, channels)
        if self.dtype == "float32" and not self.narrow:
            return [x, graph.constant(self.random.normal(0, spread, shape)), graph.constant(bias)]
        if self.dtype == "uint8":
            scales, zero_point = np.array([spread / 80]), int(self.random.integers(100, 156))
            weights = graph.constant(self.random.integers(0, 256, shape), "uint8")
        else:
            scales, zero_point = self.random.uniform(0.5, 1, channels) * spread / 60, 0
            weights = graph.constant(self.random.integers(-127, 128, shape), "int8")
        self._quantise(weights, scales, zero_point, axis * (len(scales) > 1))
        if self.dtype == "float32":
            return [x, weights, graph.constant(bias)]
        scales = scales * graph.raw.tensors[x].quantization.scale[0]
        bias = graph.constant(bias / scales, "int32")
        self._quantise(bias, scales, 0, 0)
        return [x, weights, bias]

    def _quantise(self, tensor, scales, zero_point, axis):
        stated = self.graph.raw.tensors[tensor].quantization = (
            models.schema.QuantizationParametersT()
        )
        stated.scale, stated.zeroPoint = scales.tolist(), [zero_point] * len(scales)
        stated.quantizedDimension = axis

    def conv(self, x, channels, taps, padding=SAME, stride=1, dilation=1, groups=1, activation=0):
        """With `groups=None` it is depthwise."""
        batch, *sizes, depth = self.shape(x)
        reach = [(n - 1) * dilation * (padding == VALID) for n in taps]
        sizes = [-(-(size - lost) // stride) for size, lost in zip(sizes, reach, strict=True)]
        fields = {"padding": padding, "fusedActivationFunction": activation}
        fields |= {"strideH": stride, "strideW": stride}
        fields |= {"dilationHFactor": dilation, "dilationWFactor": dilation}
        result = [batch, *sizes, channels], (1 / 64, 5)
        if groups:
            operands = self.weighted(x, [channels, *taps, depth // groups], 0)
            return self.op("CONV_2D", operands, *result, "Conv2DOptions", **fields)
        operands = self.weighted(x, [1, *taps, channels], 3)
        fields["depthMultiplier"] = channels // depth
        return self.op("DEPTHWISE_CONV_2D", operands, *result, "DepthwiseConv2DOptions", **fields)

    def dense(self, x, channels):
        rows, depth = self.shape(x)
        operands, shape = self.weighted(x, [channels, depth], 0), [rows, channels]
        return self.op("FULLY_CONNECTED", operands, shape, (1 / 64, -3), "FullyConnectedOptions")

    def channels(self, x, first, size):
        *outer, _ = self.shape(x)
        bounds = [self.graph.constant(n, "int32") for n in ([0, 0, 0, first], [*outer, size])]
        return self.op("SLICE", [x, *bounds], [*outer, size])

    def concat(self, *parts):
        shape = [*self.shape(parts[0])[:-1], sum(self.shape(part)[-1] for part in parts)]
        return self.op("CONCATENATION", list(parts), shape, None, "ConcatenationOptions", axis=3)

    def pad(self, x, top, left):
        batch, height, width, depth = self.shape(x)
        widths = self.graph.constant([[0, 0], [top, 1], [left, 0], [0, 0]], "int32")
        return self.op("PAD", [x, widths], [batch, height + top + 1, width + left, depth])

    def silu(self, x):
        gate = self.op("LOGISTIC", [x], self.shape(x), (1 / 256, -128))
        return self.op("MUL", [x, gate], self.shape(x), (1 / 64, -90), "MulOptions")

    def add(self, x, y):
        return self.op("ADD", [x, y], self.shape(x), (1 / 40, 11), "AddOptions")

    def transpose(self, x, *axes):
        shape = [self.shape(x)[axis] for axis in axes]
        return self.op("TRANSPOSE", [x, self.graph.constant(axes, "int32")], shape)

    def softmax(self, x):
        return self.op("SOFTMAX", [x], self.shape(x), (1 / 256, -128), "SoftmaxOptions", beta=1)

    def resize(self, x, height, width, **fields):
        batch, _, _, depth = self.shape(x)
        operands, shape = (
            [x, self.graph.constant([height, width], "int32")],
            [batch, height, width, depth],
        )
        return self.op("RESIZE_BILINEAR", operands, shape, None, "ResizeBilinearOptions", **fields)

    def save(self, path, *outputs):
        self.graph.raw.outputs = list(outputs)
        return self.model.save(path)


def quantised(path, dtype):
    """Each output is one layer from an input, so rounding can move it by one step only."""
    net = Layers(dtype)
    picture, x = net.input("picture", [2, 7, 9, 3]), net.input("x", [1, 5, 7, 48])
    joined = net.concat(net.channels(x, 32, 16), x)
    return net.save(
        path,
        net.conv(net.pad(picture, 2, 1), 21, (3, 3), VALID, stride=2, activation=RELU6),
        net.conv(picture, 5, (2, 3), dilation=2),
        net.conv(joined, 70, (1, 1)),
        net.conv(net.concat(net.channels(x, 5, 6), x), 9, (3, 2)),
        net.conv(x, 48, (3, 3), groups=None),
        net.conv(net.channels(x, 1, 11), 22, (3, 2), stride=2, groups=None),
        net.add(net.silu(net.conv(x, 20, (1, 1))), net.channels(x, 8, 20)),
        net.silu(picture),
        net.resize(picture, 11, 20, alignCorners=True),
        net.transpose(net.input("plane", [1, 5, 43, 21]), 0, 3, 1, 2),
        net.softmax(net.channels(x, 3, 7)),
        net.dense(net.input("rows", [3, 37]), 3),
        *([net.conv(x, 12, (1, 2), groups=2)] if dtype == "int8" else []),
    )


def dynamic_range(path):
    net = Layers("float32", narrow=True)
    x = net.input("x", [2, 5, 7, 22])
    return net.save(
        path,
        net.conv(net.concat(net.channels(x, 3, 5), x), 21, (3, 3)),
        net.conv(net.concat(x, net.channels(x, 0, 1)), 50, (1, 1)),
        net.dense(net.input("rows", [3, 131]), 9),
    )


def floats(path):
    """Two layers for Winograd's two forms, and others that read or rearrange parts of tensors."""
    net = Layers("float32")
    x, small = net.input("x", [2, 15, 14, 53]), net.input("small", [4, 6, 6, 48])
    joined = net.concat(net.channels(x, 40, 9), x)
    return net.save(
        path,
        net.add(net.silu(net.conv(net.channels(x, 2, 51), 45, (3, 3))), net.channels(x, 8, 45)),
        net.conv(small, 48, (3, 3)),
        net.conv(joined, 6, (1, 2)),
        net.transpose(net.concat(net.channels(x, 1, 3), net.channels(x, 30, 21)), 0, 3, 1, 2),
        net.softmax(net.channels(x, 3, 37)),
        net.resize(net.channels(x, 3, 21), 33, 9, alignCorners=True),
        net.resize(net.channels(x, 0, 1), 7, 31, halfPixelCenters=True),
        net.resize(small, 13, 4),
    )


def job(signature):
    """Noise over the whole range of each quantised input."""
    random = np.random.default_rng(1)
    return {
        spec.name: random.integers(0, 256, spec.shape, np.uint8).view(spec.datatype.lower())
        if spec.scale
        else random.uniform(-1, 1, spec.shape).astype(np.float32)
        for spec in signature.inputs
    }


def assert_close(actual, expected, tolerance=2e-5):
    """Quantised outputs may be a step off, where a sum lies halfway between two."""
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
        assert len(np.unique(array)) > array.size**0.5 / 2, f"{name} is saturated"
        difference = np.abs(actual[name].astype(np.float64) - array)
        if array.dtype.kind == "f":
            assert difference.max() <= tolerance * np.abs(array).max(), name
        else:
            assert difference.max() <= 1, name
            assert difference.mean() < 0.03, name
