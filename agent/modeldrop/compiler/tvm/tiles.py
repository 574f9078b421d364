"""Write the TIR function for a tiled window and its tail."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from tvm import s_tir, tirx

from modeldrop.compiler.tvm.graph import dtype_of, shape_of
from modeldrop.compiler.tvm.loops import (
    bind,
    index,
    load,
    local,
    loop,
    resize,
    sequence,
    spread,
    store,
)
from modeldrop.compiler.tvm.tail import Tail
from modeldrop.compiler.tvm.tiling import Run, Tiling
from modeldrop.compiler.tvm.weights import declare
from modeldrop.compiler.tvm.window import Window

_OPAQUE = 8  # TVM's mark for a function that its own fusion must leave alone.
_ENOUGH_TASKS = 16
_MAX_UNROLLED_TAPS = 7

# A run of tiles, and the first position of one of them.
Place = tuple[Run, Any]


@dataclass(frozen=True)
class _Kernel:
    window: Window
    tiling: Tiling
    tail: Tail
    source: Any
    operands: list[Any]
    weights: Any
    out: Any


def generate(window: Window, tiling: Tiling, tail: Tail, tensors: list[Any]) -> Any:
    """`tensors` are the input, the tail's operands, any weights or their offset, and the output."""
    second = "weights" if window.weights is None else "offset"
    names = ["input", *["operand"] * len(tail.operands), second][: len(tensors) - 1]
    params, flat, statements = [], [], []
    for name, tensor in zip([*names, "output"], tensors, strict=True):
        shape, dtype = shape_of(tensor) or (), dtype_of(tensor)
        sizes = [tirx.const(size, "int64") for size in shape]
        params.append(tirx.decl_buffer(sizes, dtype, f"{name}_tensor", layout=None))
        flat.append(tirx.decl_buffer((math.prod(shape),), dtype, name, layout=None))
        statements.append(tirx.DeclBuffer(flat[-1], data=params[-1].data))
    operands = flat[1 : 1 + len(tail.operands)]
    weights = flat[-2]
    if window.weights is not None:
        padded = sum(run.count * tiling.padded(run.size) for run in tiling.channels)
        weights = declare(
            statements, load(weights, 0), padded * math.prod(window.weights.shape[:3])
        )
    kernel = _Kernel(window, tiling, tail, flat[0], operands, weights, flat[-1])
    axes = {
        "row": (Run(0, 1, window.batch * window.rows.out),),
        "column": tiling.columns,
        "channel": tiling.channels,
    }
    order = ["channel", "row", "column"] if tiling.channels_first else list(axes)
    body = _nest(
        [(name, axes[name]) for name in order],
        lambda places: _Tile(kernel, **places).write(),
        tiling.parallel,
    )
    root = s_tir.SBlock([], [], [], "root", sequence([*statements, body]))
    function = tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root))
    return function.with_attr({"tirx.noalias": True, "op_pattern": _OPAQUE, "s_tir": True})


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
        self._sums = [
            local(self._statements, "sums", self._run.size, lanes) for _, _, lanes in self._vectors
        ]

    def write(self) -> Any:
        window, rows, statements = self._window, self._window.rows, self._statements
        empty = tirx.const(-math.inf if window.kind == "max" else 0, "float32")
        for sums, (_, _, lanes) in zip(self._sums, self._vectors, strict=True):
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
        pixel = (top + row_tap * window.rows.dilation) * columns.size
        tap_size = window.steps * self._step_size
        statements: list[Any] = []
        source = (pixel + columns.source(self._column, 0)) * window.depth
        if window.groups > 1:
            source += self._channel // (window.channels // window.groups) * window.steps
        source = bind(statements, "at", source)
        weights = self._block_weights() + row_tap * columns.taps * tap_size
        weights = bind(statements, "weights_at", weights)

        def add(taps: list[int], shift: Any) -> Any:
            at = source + shift * columns.dilation * window.depth
            step = self._mix if window.kind == "conv" else self._combine
            return loop("depth", window.steps, partial(step, taps, at, weights + shift * tap_size))

        # Neighbouring taps read mostly the same inputs, so take them together if registers allow.
        held = (self._run.size + columns.taps) * len(self._vectors) + 2
        if columns.taps <= _MAX_UNROLLED_TAPS and (
            window.kind != "conv" or held <= self._kernel.tiling.registers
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
        offset, used, lanes = self._vectors[vector]
        stored = used if self._window.weights is None else lanes
        starts = {tap: at + (tap * self._window.steps * self._step_size + offset) for tap in taps}
        return {
            tap: bind(
                statements, "w", resize(load(self._kernel.weights, start, stored), stored, lanes)
            )
            for tap, start in starts.items()
        }

    def _mix(self, taps: list[int], source: Any, weights_at: Any, depth: Any) -> Any:
        """Accumulate one input channel into every output channel."""
        statements: list[Any] = []
        weights_at += depth * self._step_size
        weights = [self._weights(statements, taps, weights_at, v) for v in range(len(self._sums))]
        for column, pairs in self._uses(taps):
            at = source + depth + column * self._window.depth
            value = bind(statements, "x", load(self._kernel.source, at))
            for sums, weight, (_, _, lanes) in zip(self._sums, weights, self._vectors, strict=True):
                wide = spread(value, lanes)
                statements += [
                    store(sums, x, wide * weight[tap] + load(sums, x)) for x, tap in pairs
                ]
        return sequence(statements)

    def _combine(self, taps: list[int], source: Any, weights_at: Any, _: Any) -> Any:
        """Accumulate each channel into the same output channel, as depthwise and pooling do."""
        statements: list[Any] = []
        kind, depth = self._window.kind, self._window.depth
        copies = self._window.channels // depth
        for vector, (offset, used, lanes) in enumerate(self._vectors):
            sums = self._sums[vector]
            if kind == "depthwise":
                weight = self._weights(statements, taps, weights_at, vector)
            for column, pairs in self._uses(taps):
                at = source + self._channel // copies + (column * depth + offset // copies)
                inputs = load(self._kernel.source, at, used // copies)
                value = bind(statements, "x", resize(inputs, used // copies, lanes, copies))
                for x, tap in pairs:
                    term = value * weight[tap] if kind == "depthwise" else value
                    join = tirx.Max if kind == "max" else tirx.Add
                    statements.append(store(sums, x, join(term, load(sums, x))))
        return sequence(statements)

    def _finish(self, row_taps: Any) -> Any:
        kernel, columns = self._kernel, self._window.columns
        statements: list[Any] = []
        pixel = bind(statements, "pixel", self._row * columns.out + self._column)

        def total(vector: int, x: int) -> Any:
            value = load(self._sums[vector], x)
            if self._window.kind != "mean":
                return value
            taps = sum(columns.inside(self._run.start + x, tap) for tap in range(columns.taps))
            return value / spread(
                index(row_taps * taps).astype("float32"), self._vectors[vector][2]
            )

        def put(vector: int, x: Any, value: Any) -> Any:
            offset, used, lanes = self._vectors[vector]
            channel = self._channel + offset
            narrow = resize(value, lanes, used)
            return kernel.tail.finish(narrow, used, pixel + x, channel, kernel.operands, kernel.out)

        def put_staged(vector: int, staged: Any, x: Any) -> Any:
            return put(vector, x, load(staged, x))

        width = self._run.size
        for vector, (_, _, lanes) in enumerate(self._vectors):
            if kernel.tail.is_short:
                statements += [put(vector, x, total(vector, x)) for x in range(width)]
            else:
                # A loop cannot index registers, so the sums pass through the stack.
                staged = local(statements, "staged", width, lanes)
                statements += [store(staged, x, total(vector, x)) for x in range(width)]
                statements.append(loop("x", width, partial(put_staged, vector, staged)))
        return sequence(statements)
