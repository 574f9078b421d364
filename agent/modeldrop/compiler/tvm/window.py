"""Convolution, depthwise, dense and pooling, all seen as a window that slides over NHWC."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from modeldrop.compiler.tvm.graph import Node, Shape, constant_of, dtype_of, ints, shape_of
from modeldrop.runtimes.base import Array

Kind = Literal["conv", "depthwise", "max", "mean"]


@dataclass(frozen=True)
class Axis:
    size: int
    out: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    def source(self, position: Any, tap: Any) -> Any:
        """Where an output position reads. Outside 0..size is padding, which is never read."""
        return position * self.stride + tap * self.dilation - self.pad

    def inside(self, position: int, tap: int) -> bool:
        return bool(0 <= self.source(position, tap) < self.size)

    @property
    def is_plain(self) -> bool:
        """Whether each output reads the input at its own position, and no other."""
        return self == Axis(self.size, self.size)

    @property
    def padded(self) -> bool:
        return not (self.inside(0, 0) and self.inside(self.out - 1, self.taps - 1))


@dataclass(frozen=True, eq=False)
class Window:
    kind: Kind
    batch: int
    rows: Axis
    columns: Axis
    depth: int
    """The input's channels."""
    channels: int
    weights: Array | None = None
    """Row taps, column taps, `steps`, channels. None for a product of two computed matrices."""
    groups: int = 1

    @property
    def steps(self) -> int:
        """How many input channels feed one output channel."""
        return self.depth // self.groups if self.kind == "conv" else 1

    @property
    def work(self) -> int:
        outputs = self.batch * self.rows.out * self.columns.out * self.channels
        return outputs * self.rows.taps * self.columns.taps * self.steps


def match(node: Node) -> Window | None:
    """The window that `node` computes, if it is one, in float32."""
    matcher = _MATCHERS.get(node.op)
    if matcher is None:
        return None
    source, result = shape_of(node.args[0]), shape_of(node.var)
    if not source or not result or 0 in (*source, *result):
        return None
    if {dtype_of(node.args[0]), dtype_of(node.var)} != {"float32"}:
        return None
    return matcher(node, source, result)


def _axes(attrs: Any, taps: Shape, source: Shape, result: Shape) -> tuple[Axis, Axis]:
    strides, dilation, padding = ints(attrs.strides), ints(attrs.dilation), ints(attrs.padding)
    rows, columns = (
        Axis(source[i + 1], result[i + 1], taps[i], strides[i], dilation[i], padding[i])
        for i in (0, 1)
    )
    return rows, columns


def _conv(node: Node, source: Shape, result: Shape) -> Window | None:
    attrs, weights = node.attrs, constant_of(node.args[1])
    if weights is None or (attrs.data_layout, attrs.out_layout) != ("NHWC", "NHWC"):
        return None
    weights = weights.transpose([str(attrs.kernel_layout).index(axis) for axis in "HWIO"])
    rows, columns = _axes(attrs, weights.shape, source, result)
    window = Window("conv", source[0], rows, columns, source[3], result[3], weights)
    if attrs.groups != 1:
        # With 1, 2 or 4 outputs for each input channel, no vector begins in the middle of them.
        if attrs.groups == source[3] and result[3] // source[3] in (1, 2, 4):
            return replace(window, kind="depthwise")
        return replace(window, groups=int(attrs.groups))
    if rows.is_plain and columns.is_plain:
        return _dense(math.prod(source[:3]), weights[0, 0])
    return window


def _matmul(node: Node, source: Shape, _: Shape) -> Window | None:
    weights = constant_of(node.args[1])
    if weights is not None and weights.ndim >= 2 and math.prod(weights.shape[:-2]) == 1:
        return _dense(math.prod(source[:-1]), weights.reshape(weights.shape[-2:]))
    other = shape_of(node.args[1]) or ()
    if len(other) != len(source) or len(other) < 2 or other[:-2] != source[:-2]:
        return None
    rows = Axis(source[-2], source[-2])
    return Window("conv", math.prod(source[:-2]), Axis(1, 1), rows, other[-2], other[-1])


def _dense(pixels: int, weights: Array) -> Window:
    """With a single tap, all pixels form one long row, and tiles need not stop at the edges."""
    depth, channels = weights.shape
    return Window("conv", 1, Axis(1, 1), Axis(pixels, pixels), depth, channels, weights[None, None])


def _pool(node: Node, source: Shape, result: Shape) -> Window | None:
    attrs = node.attrs
    if (attrs.layout, attrs.out_layout) != ("NHWC", "NHWC"):
        return None
    rows, columns = _axes(attrs, ints(attrs.pool_size), source, result)
    kind: Kind = "max" if node.op == "nn.max_pool2d" else "mean"
    if kind == "mean" and attrs.count_include_pad and (rows.padded or columns.padded):
        return None
    return Window(kind, source[0], rows, columns, source[3], source[3])


def _mean(node: Node, source: Shape, _: Shape) -> Window | None:
    if len(source) != 4 or {axis % 4 for axis in ints(node.attrs.axis or ())} != {1, 2}:
        return None
    batch, height, width, depth = source
    return Window("mean", batch, Axis(height, 1, height), Axis(width, 1, width), depth, depth)


_MATCHERS = {
    "nn.conv2d": _conv,
    "matmul": _matmul,
    "nn.max_pool2d": _pool,
    "nn.avg_pool2d": _pool,
    "mean": _mean,
}
