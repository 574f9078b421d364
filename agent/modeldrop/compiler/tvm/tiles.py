"""Write the TIR function for a tiled window and its tail."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from tvm import tirx

from modeldrop.compiler.tvm.loops import (
    bind,
    cast,
    function,
    index,
    load,
    local,
    loop,
    pick,
    prefetch,
    resize,
    sequence,
    span,
    spread,
    store,
)
from modeldrop.compiler.tvm.pieces import Piece
from modeldrop.compiler.tvm.tail import Tail
from modeldrop.compiler.tvm.tiling import Run, Tiling
from modeldrop.compiler.tvm.weights import declare
from modeldrop.compiler.tvm.window import Window

_ENOUGH_TASKS = 16
_MAX_UNROLLED_TAPS = 7
_LINE_BYTES = 64

# A run of tiles, and the first position of one of them.
Place = tuple[Run, Any]


@dataclass(frozen=True)
class _Kernel:
    window: Window
    tiling: Tiling
    tail: Tail
    sources: list[tuple[Piece, Any]]
    operands: list[Any]
    weights: Any
    out: Any


def generate(
    window: Window, tiling: Tiling, pieces: list[Piece], tail: Tail, tensors: list[Any]
) -> Any:
    """`tensors` are the pieces', the tail's, any weights or their offset, and the output."""
    axes = {
        "row": (Run(0, 1, window.batch * window.rows.out),),
        "column": tiling.columns,
        "channel": tiling.channels,
    }
    order = ["channel", "row", "column"] if tiling.channels_first else list(axes)

    def body(*buffers: Any) -> Any:
        statements: list[Any] = []
        weights = buffers[-2]
        if window.weights is not None:
            padded = sum(run.count * tiling.padded(run.size) for run in tiling.channels)
            size = padded * math.prod(window.weights.shape[:3])
            weights = declare(statements, load(weights, 0), size, window.weights.dtype.name)
        sources = list(zip(pieces, buffers, strict=False))
        operands = list(buffers[len(pieces) :][: len(tail.operands)])
        kernel = _Kernel(window, tiling, tail, sources, operands, weights, buffers[-1])
        nest = _nest(
            [(name, axes[name]) for name in order],
            lambda places: _Tile(kernel, **places).write(),
            tiling.parallel,
        )
        return sequence([*statements, nest])

    return function(tensors, body)


def _nest(
    axes: list[tuple[str, tuple[Run, ...]]], tile: Callable[[dict[str, Place]], Any], parallel: bool
) -> Any:
    """Visit every tile. The outer axes merge into one loop, long enough to share among threads."""
    counts = [sum(run.count for run in runs) for _, runs in axes]
    shared = 0
    while parallel and shared < len(axes) and math.prod(counts[:shared]) < _ENOUGH_TASKS:
        shared += 1

    def visit(places: dict[str, Place], task: Any) -> Any:
        depth = len(places)
        if depth == len(axes):
            return tile(places)
        name, runs = axes[depth]

        def enter(run: Run, nth: Any) -> Any:
            start = run.start if run.count == 1 else run.start + nth * run.size
            return visit({**places, name: (run, start)}, task)

        if depth >= shared:
            return sequence(loop(name, run.count, partial(enter, run)) for run in runs)
        nth = task // math.prod(counts[depth + 1 : shared]) % counts[depth]
        first = counts[depth] - runs[-1].count
        choice = enter(runs[-1], nth - first)
        for run in reversed(runs[:-1]):
            choice = tirx.IfThenElse(nth < first, enter(run, nth - (first - run.count)), choice)
            first -= run.count
        return choice

    return loop("task", math.prod(counts[:shared]), partial(visit, {}), parallel=True)


class _Tile:
    """Some columns of one output row, by some vectors of channels, summed in registers."""

    def __init__(self, kernel: _Kernel, row: Place, column: Place, channel: Place) -> None:
        self._kernel, self._window = kernel, kernel.window
        self._arithmetic = kernel.tiling.arithmetic
        self._statements: list[Any] = []
        self._run, self._block = column[0], channel[0]
        self._row = bind(self._statements, "out_row", row[1])
        self._column = bind(self._statements, "out_column", column[1])
        self._channel = bind(self._statements, "out_channel", channel[1])
        self._vectors = kernel.tiling.vectors(self._block.size)
        self._step_size = self._window.channels
        """From one input channel's weights to the next one's."""
        if self._window.weights is not None:
            self._step_size = kernel.tiling.padded(self._block.size)
        self._lanes = [lanes for _, _, lanes in self._vectors]
        """Of each vector of sums. One more than the channels need is for the weights' offset."""
        self._lanes += self._lanes[:1] * self._arithmetic.sums_inputs
        self._sums = [
            local(self._statements, "sums", self._run.size, lanes, self._arithmetic.sums)
            for lanes in self._lanes
        ]

    def write(self) -> Any:
        window, rows, statements = self._window, self._window.rows, self._statements
        empty = tirx.const(-math.inf if window.kind == "max" else 0, self._arithmetic.sums)
        for sums, lanes in zip(self._sums, self._lanes, strict=True):
            statements += [store(sums, x, spread(empty, lanes)) for x in range(self._run.size)]
        top = index(rows.source(self._row % rows.out, 0))
        first, count = 0, rows.taps
        if rows.padded:
            first = bind(statements, "first_tap", tirx.max(0, tirx.ceildiv(0 - top, rows.dilation)))
            end = tirx.min(rows.taps, tirx.ceildiv(rows.size - top, rows.dilation))
            count = bind(statements, "row_taps", end - first)
        top += self._row // rows.out * rows.size
        statements.append(loop("row_tap", count, lambda nth: self._add_row(top, first + nth)))
        return sequence([*statements, self._finish(count)])

    def _block_weights(self) -> Any:
        """Where the weights of this tile's channels begin."""
        window, block = self._window, self._block
        if window.weights is None:
            return self._row * (window.depth * window.channels) + self._channel
        before = block.start + (self._channel - block.start) // block.size * self._step_size
        return before * (window.rows.taps * window.columns.taps * window.steps)

    def _reached(self, tap: int) -> list[int]:
        """The tile's columns for which `tap` is not in the padding."""
        inside = self._window.columns.inside
        return [x for x in range(self._run.size) if inside(self._run.start + x, tap)]

    def _add_row(self, top: Any, row_tap: Any) -> Any:
        window, columns = self._window, self._window.columns
        statements: list[Any] = []
        pixel = (top + row_tap * window.rows.dilation) * columns.size
        pixel = bind(statements, "at", pixel + columns.source(self._column, 0))
        tap_size = window.steps * self._step_size
        weights = self._block_weights() + row_tap * columns.taps * tap_size
        weights = bind(statements, "weights_at", weights)
        group = 0
        if window.groups > 1:
            group = self._channel // (window.channels // window.groups) * window.steps

        def add(taps: list[int], shift: Any) -> Any:
            loops, weights_at = [], weights + shift * tap_size
            for piece, source in self._kernel.sources:
                at = (pixel + shift * columns.dilation) * piece.depth + piece.first + group
                if window.kind != "conv":
                    return self._combine(taps, piece, source, at, weights_at)
                step = partial(self._mix, taps, piece, source, at, weights_at)
                steps = piece.size // window.groups
                loops.append(loop("depth", steps // self._arithmetic.reads, step))
                weights_at += steps * self._step_size
            return sequence(loops)

        # Neighbouring taps read mostly the same inputs, so take them together if registers allow.
        held = (self._run.size + columns.taps) * len(self._vectors) + 2
        if columns.taps <= _MAX_UNROLLED_TAPS and (
            window.kind != "conv"
            or (held <= self._arithmetic.registers and self._arithmetic.reads == 1)
        ):
            return sequence([*statements, add(list(range(columns.taps)), 0)])
        for reached, alike in groupby(range(columns.taps), self._reached):
            taps = list(alike)
            if reached:
                statements.append(loop("column_tap", len(taps), partial(add, taps[:1])))
        return sequence(statements)

    def _uses(self, taps: list[int]) -> list[tuple[int, list[tuple[int, int]]]]:
        """Each input column that `taps` read, with the (output column, tap) pairs that it feeds."""
        columns = self._window.columns
        uses: dict[int, list[tuple[int, int]]] = {}
        for tap in taps:
            for x in self._reached(tap):
                uses.setdefault(x * columns.stride + tap * columns.dilation, []).append((x, tap))
        return sorted(uses.items())

    def _weights(self, statements: list[Any], taps: list[int], at: Any, vector: int) -> Any:
        group = self._arithmetic.group
        if vector == len(self._vectors):
            offset = tirx.const(-self._arithmetic.offset, "int8")
            return dict.fromkeys(taps, spread(offset, self._lanes[vector] * group))
        first, used, lanes = self._vectors[vector]
        stored = used if self._window.weights is None else lanes

        def fetch(tap: int) -> Any:
            start = at + (tap * self._window.steps * self._step_size + first * group)
            value = resize(load(self._kernel.weights, start, stored * group), stored, lanes)
            return bind(statements, "w", self._arithmetic.weight(value))

        return {tap: fetch(tap) for tap in taps}

    def _mix(
        self, taps: list[int], piece: Piece, source: Any, at: Any, weights_at: Any, step: Any
    ) -> Any:
        """Accumulate the input channels of one load into every output channel."""
        statements: list[Any] = []
        how, depth = self._arithmetic, step * self._arithmetic.reads
        loaded: dict[int, Any] = {}
        if self._kernel.tiling.prefetches:
            statements += self._prefetches(weights_at, step, len(taps))
        for nth in range(how.reads // how.group):
            start = weights_at + (depth + nth * how.group) * self._step_size
            weights = [self._weights(statements, taps, start, v) for v in range(len(self._sums))]
            for column, pairs in self._uses(taps):
                if not nth:
                    inputs = load(source, at + depth + column * piece.depth, how.reads)
                    loaded[column] = bind(statements, "x", inputs)
                for sums, weight, lanes in zip(self._sums, weights, self._lanes, strict=True):
                    wide = how.broadcast(loaded[column], nth, lanes)
                    statements += [
                        store(sums, x, how.multiply_add(load(sums, x), wide, weight[tap]))
                        for x, tap in pairs
                    ]
        return sequence(statements)

    def _prefetches(self, weights_at: Any, step: Any, taps: int) -> list[Any]:
        """Otherwise a block's first tile would wait for memory, and the others leave it idle."""
        window, how, block = self._window, self._arithmetic, self._block_weights()
        pixels, width = window.batch * window.rows.out * window.columns.out, self._run.size
        size = window.rows.taps * window.columns.taps * window.steps * self._step_size
        share = (self._row * window.columns.out + self._column) * (size // pixels)
        start = block + size + share + (weights_at - block) // pixels * width
        stride = -(-taps * how.reads * self._step_size * width // pixels)
        line = _LINE_BYTES // np.dtype(how.weights).itemsize
        starts = (start + step * stride + at for at in range(0, stride, line))
        return [prefetch(self._kernel.weights, at) for at in starts]

    def _combine(self, taps: list[int], piece: Piece, source: Any, at: Any, weights_at: Any) -> Any:
        """Accumulate each channel into the same output channel, as depthwise and pooling do."""
        statements: list[Any] = []
        how, kind = self._arithmetic, self._window.kind
        copies = self._window.channels // self._window.depth
        for vector, (offset, used, lanes) in enumerate(self._vectors):
            sums = self._sums[vector]
            if kind == "depthwise":
                weight = self._weights(statements, taps, weights_at, vector)
            for column, pairs in self._uses(taps):
                start = at + self._channel // copies + (column * piece.depth + offset // copies)
                inputs = resize(load(source, start, used // copies), used // copies, lanes, copies)
                value = bind(statements, "x", how.widen(inputs, piece.zero_point))
                for x, tap in pairs:
                    if kind == "depthwise":
                        total = how.multiply_add(load(sums, x), value, weight[tap])
                    else:
                        total = (tirx.Max if kind == "max" else tirx.Add)(value, load(sums, x))
                    statements.append(store(sums, x, total))
        return sequence(statements)

    def _total(self, vector: int, x: int, row_taps: Any) -> Any:
        value, columns, lanes = load(self._sums[vector], x), self._window.columns, self._lanes
        if self._arithmetic.sums_inputs:
            excess = load(self._sums[-1], x)
            value -= excess if lanes[vector] == lanes[-1] else pick(excess, range(lanes[vector]))
        if self._window.kind != "mean":
            return cast(value, "float32")
        taps = sum(columns.inside(self._run.start + x, tap) for tap in range(columns.taps))
        return value / spread(index(row_taps * taps).astype("float32"), lanes[vector])

    def _finish(self, row_taps: Any) -> Any:
        kernel, width = self._kernel, self._run.size
        statements: list[Any] = []
        pixel = bind(statements, "pixel", self._row * self._window.columns.out + self._column)

        def put(x: Any, offset: Any, lanes: int, value: Any) -> Any:
            channel = self._channel + offset
            return kernel.tail.finish(value, lanes, pixel + x, channel, kernel.operands, kernel.out)

        if kernel.tail.is_short:
            for vector, (offset, used, lanes) in enumerate(self._vectors):
                totals = (
                    resize(self._total(vector, x, row_taps), lanes, used) for x in range(width)
                )
                statements += [put(x, offset, used, total) for x, total in enumerate(totals)]
            return sequence(statements)

        # A loop cannot index registers, so the sums pass through the stack.
        padded = kernel.tiling.padded(self._block.size)
        staged = local(statements, "staged", width * padded, 1)
        statements += [
            store(staged, x * padded + offset, self._total(vector, x, row_taps), lanes)
            for vector, (offset, _, lanes) in enumerate(self._vectors)
            for x in range(width)
        ]

        def put_staged(x: Any, offset: Any, lanes: int) -> Any:
            return put(x, offset, lanes, load(staged, x * padded + offset, lanes))

        def put_column(x: Any) -> Any:
            return span(self._block.size, kernel.tail.widest, partial(put_staged, x))

        return sequence([*statements, loop("x", width, put_column)])
