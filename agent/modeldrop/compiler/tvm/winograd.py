"""Winograd's form of a 3x3 convolution, as Lavin and Gray give it: F(2x2, 3x3) and F(4x4, 3x3).

One kernel transforms patches of the input, tiles multiply each point of a patch by a matrix of its
own, and a third kernel transforms the products into squares of output and applies the tail.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tvm import relax, tirx

from modeldrop.compiler.tvm.loops import (
    bind,
    function,
    index,
    like,
    load,
    local,
    loop,
    sequence,
    span,
    store,
)
from modeldrop.compiler.tvm.pieces import Piece
from modeldrop.compiler.tvm.tail import Tail
from modeldrop.compiler.tvm.window import Axis, Window

# The rule counts in vector multiply-adds. One vector of a patch costs this many to transform,
_TRANSFORM_COST = 6
# and memory delivers this many bytes of weights in the time of one, while tiles compute.
_BYTES_PER_STEP = 4
_WORTH_IT = 0.85

_WEIGHT_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


def _spread_out(d: list[Any]) -> list[Any]:
    """One line of a patch of input, transformed."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd = _plus(d[4], -4, d[2]), _plus(d[3], -4, d[1])
    return [
        _plus(_plus(d[4], -5, d[2]), 4, d[0]),
        even + odd,
        even - odd,
        _plus(d[4] - d[2], 2, d[3] - d[1]),
        _plus(d[4] - d[2], -2, d[3] - d[1]),
        _plus(_plus(d[5], -5, d[3]), 4, d[1]),
    ]


def _gathered(m: list[Any]) -> list[Any]:
    """One line of products, transformed into outputs."""
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]
    return [
        m[0] + (m[1] + m[2]) + (m[3] + m[4]),
        _plus(m[1] - m[2], 2, m[3] - m[4]),
        _plus(m[1] + m[2], 4, m[3] + m[4]),
        _plus(m[1] - m[2], 8, m[3] - m[4]) + m[5],
    ]


def _plus(a: Any, factor: float, b: Any) -> Any:
    return b * like(b, factor) + a


@dataclass(frozen=True)
class Winograd:
    window: Window
    side: int
    """Of the square of outputs that one patch gives."""
    lanes: int

    @property
    def _points(self) -> int:
        return (self.side + 2) ** 2

    @property
    def _grid(self) -> tuple[int, int, int]:
        rows, columns = (-(-a.out // self.side) for a in (self.window.rows, self.window.columns))
        return self.window.batch, rows, columns

    @property
    def cost(self) -> float:
        window, points = self.window, math.prod(self._grid) * self._points
        inputs, outputs = (-(-n // self.lanes) for n in (window.depth, window.channels))
        products = _time(
            points * window.depth * outputs, self._points * window.depth * window.channels
        )
        return products + points * _TRANSFORM_COST * (inputs + outputs)

    def patches_type(self, channels: int) -> Any:
        return relax.TensorType((math.prod(self._grid), self._points * channels), "float32")

    def products(self) -> Window:
        """Each point of a patch is one group of a 1x1 convolution."""
        window, matrix = self.window, _WEIGHT_TRANSFORMS[self.side].astype(np.float32)
        assert window.weights is not None
        both = np.kron(matrix, matrix) @ window.weights.reshape(9, -1)
        weights = both.reshape(-1, window.depth, window.channels).transpose(1, 0, 2)
        patches, points = math.prod(self._grid), self._points
        return Window(
            *("conv", 1, Axis(1, 1), Axis(patches, patches)),
            *(points * window.depth, points * window.channels),
            weights.reshape(1, 1, window.depth, -1),
            groups=points,
        )

    def input_kernel(self, piece: Piece, out: Any) -> Any:
        rows, columns, depth = self.window.rows, self.window.columns, self.window.depth

        def transform(source: Any, patches: Any, patch: Any, channel: Any, lanes: int) -> Any:
            item, top, left = self._place(patch)

            def read(y: Any, x: Any) -> Any:
                y, x = index(top + y - rows.pad), index(left + x - columns.pad)
                row, column = _within(y, rows.size), _within(x, columns.size)
                pixel = (item * rows.size + row) * columns.size + column
                value = load(source, pixel * piece.depth + piece.first + channel, lanes)
                return tirx.Select(tirx.all(row == y, column == x), value, like(value, 0))

            def write(y: Any, x: Any, value: Any) -> Any:
                point = patch * self._points + y * (self.side + 2) + x
                return store(patches, point * depth + channel, value, lanes)

            return self._both_ways(_spread_out, self.side + 2, lanes, read, write)

        return function(
            [piece.tensor, out], lambda *buffers: self._each(depth, partial(transform, *buffers))
        )

    def output_kernel(self, products: Any, tail: Tail, out: Any) -> Any:
        window, side = self.window, self.side
        height, width = window.rows.out, window.columns.out

        def transform(buffers: tuple[Any, ...], patch: Any, channel: Any, lanes: int) -> Any:
            source, *operands, result = buffers
            item, top, left = self._place(patch)
            statements: list[Any] = []
            square = local(statements, "square", side * side, lanes)

            def read(y: Any, x: Any) -> Any:
                point = patch * self._points + y * (side + 2) + x
                return load(source, point * window.channels + channel, lanes)

            def write(y: Any, x: Any, value: Any) -> Any:
                return store(square, y * side + x, value)

            def finish(y: Any, x: Any) -> Any:
                pixel = (item * height + top + y) * width + left + x
                return tail.finish(
                    load(square, y * side + x), lanes, pixel, channel, operands, result
                )

            down = tirx.min(side, index(height - top)) if height % side else side
            across = tirx.min(side, index(width - left)) if width % side else side
            statements.append(self._both_ways(_gathered, side, lanes, read, write))
            statements.append(loop("y", down, lambda y: loop("x", across, partial(finish, y))))
            return sequence(statements)

        return function(
            [products, *tail.operands, out],
            lambda *buffers: self._each(window.channels, partial(transform, buffers)),
        )

    def _place(self, patch: Any) -> tuple[Any, Any, Any]:
        """Its item of the batch, and its first output row and column."""
        _, rows, columns = self._grid
        top, left = patch // columns % rows * self.side, patch % columns * self.side
        return patch // (rows * columns), top, left

    def _each(self, channels: int, body: Callable[[Any, Any, int], Any]) -> Any:
        def vectors(patch: Any) -> Any:
            return span(channels, self.lanes, partial(body, patch))

        return loop("patch", math.prod(self._grid), vectors, parallel=True)

    def _both_ways(
        self,
        transform: Callable[[list[Any]], list[Any]],
        results: int,
        lanes: int,
        read: Callable[[Any, Any], Any],
        write: Callable[[Any, Any, Any], Any],
    ) -> Any:
        """Transform the columns of a patch, and then the rows of that."""
        size = self.side + 2
        statements: list[Any] = []
        half = local(statements, "half", results * size, lanes)

        def line(get: Callable[[int], Any], put: Callable[[int, Any], Any]) -> Any:
            named: list[Any] = []
            values = transform([bind(named, "point", get(nth)) for nth in range(size)])
            return sequence([*named, *(put(nth, value) for nth, value in enumerate(values))])

        def column(x: Any) -> Any:
            return line(lambda y: read(y, x), lambda y, value: store(half, y * size + x, value))

        def row(y: Any) -> Any:
            return line(lambda x: load(half, y * size + x), partial(write, y))

        return sequence([*statements, loop("column", size, column), loop("row", results, row)])


def _time(multiply_adds: int, weights: int) -> float:
    """The two overlap, but not wholly."""
    fetching = 4 * weights / _BYTES_PER_STEP
    return max(multiply_adds, fetching) + fetching / 8


def _within(position: Any, size: int) -> Any:
    return tirx.min(tirx.max(position, 0), size - 1)


def choose(window: Window, lanes: int) -> Winograd | None:
    """The cheaper form, if the convolution has one and it clearly beats the direct sum."""
    axes = (window.rows, window.columns)
    if window.weights is None or window.groups > 1:
        return None
    if any((axis.taps, axis.stride, axis.dilation) != (3, 1, 1) for axis in axes):
        return None
    taps = math.prod(
        sum(a.inside(at, tap) for at in range(a.out) for tap in range(3)) for a in axes
    )
    direct = window.batch * taps * window.depth * -(-window.channels // lanes)
    best = min((Winograd(window, side, lanes) for side in (2, 4)), key=lambda form: form.cost)
    return best if best.cost < _WORTH_IT * _time(direct, window.weights.size) else None
