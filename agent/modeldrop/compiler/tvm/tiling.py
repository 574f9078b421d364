"""The scheduling rule: how a window's outputs are cut into tiles that live in vector registers.

It follows from the layer's sizes and the target's registers. Nothing is run or measured.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from modeldrop.compiler.tvm.arithmetic import Arithmetic
from modeldrop.compiler.tvm.window import Axis, Window
from modeldrop.runtimes.base import Array

# Two multiply-add pipes, four cycles deep, stay full only with this many independent sums.
_SUMS_IN_FLIGHT = 8
# Each column of a tile has an address of its own.
_MAX_COLUMNS = 12
_L1_BYTES = 24 * 1024
_L2_BYTES = 256 * 1024
# Below this many vector operations, waking a second thread costs more than it saves.
_PARALLEL_WORK = 4000


@dataclass(frozen=True)
class Run:
    """Neighbouring tiles along one axis that share their code."""

    start: int
    size: int
    count: int


@dataclass(frozen=True)
class Tiling:
    columns: tuple[Run, ...]
    channels: tuple[Run, ...]
    arithmetic: Arithmetic
    channels_first: bool
    """Whether to finish a block of channels before the next, so that its weights stay in cache."""
    prefetches: bool
    """Whether the tiles of one block fetch the next block's weights, a share each."""
    parallel: bool

    def vectors(self, channels: int) -> list[tuple[int, int, int]]:
        """A block's vectors, each as (first channel, channels, lanes)."""
        most = self.arithmetic.lanes
        used = [(at, min(most, channels - at)) for at in range(0, channels, most)]
        return [(at, count, max(4, 1 << (count - 1).bit_length())) for at, count in used]

    def padded(self, channels: int) -> int:
        return sum(lanes for _, _, lanes in self.vectors(channels))


def plan(window: Window, arithmetic: Arithmetic) -> Tiling:
    shapes = [
        (width, block)
        for block in _block_sizes(window, arithmetic.lanes)
        for height in [-(-block // arithmetic.lanes)]
        for width in range(1, min(window.columns.out, _MAX_COLUMNS) + 1)
        if _needed_registers(window, arithmetic, width, height) <= arithmetic.registers
    ]
    width, block = min(shapes, key=lambda shape: _cycles(window, arithmetic, *shape))
    weight_bytes = 0 if window.weights is None else window.weights.nbytes
    inputs = window.batch * window.rows.size * window.columns.size * window.depth
    input_bytes = inputs * np.dtype(arithmetic.inputs).itemsize
    return Tiling(
        _column_runs(window.columns, width),
        _runs(window.channels, block),
        arithmetic,
        channels_first=weight_bytes > min(max(input_bytes, _L1_BYTES), _L2_BYTES),
        prefetches=weight_bytes > _L2_BYTES
        and window.batch * window.rows.out * window.columns.out > width,
        parallel=window.work >= _PARALLEL_WORK * arithmetic.lanes * arithmetic.group,
    )


def pack(weights: Array, tiling: Tiling) -> Array:
    """Lay the weights out in the order in which tiles read them, padded to whole vectors."""
    blocks = []
    grouped = weights.reshape(-1, tiling.arithmetic.group, weights.shape[-1]).transpose(0, 2, 1)
    for run in tiling.channels:
        padding = [(0, 0), (0, tiling.padded(run.size) - run.size), (0, 0)]
        for start in range(run.start, run.start + run.size * run.count, run.size):
            blocks.append(np.pad(grouped[:, start : start + run.size], padding).ravel())
    return np.concatenate(blocks)


def _block_sizes(window: Window, lanes: int) -> list[int]:
    """How many channels a tile may have. All of them must read the same group of inputs."""
    most = _SUMS_IN_FLIGHT * lanes
    if window.groups == 1:
        return list(range(lanes, min(window.channels + lanes - 1, most) + 1, lanes))
    group = window.channels // window.groups
    return [size for size in range(1, min(group, most) + 1) if group % size == 0]


def _needed_registers(window: Window, arithmetic: Arithmetic, width: int, height: int) -> int:
    if window.kind == "conv":
        return arithmetic.needed_registers(width, height)
    # LLVM begins on the next vector of channels before it is done with one.
    return width * height + (min(window.columns.taps, 7) + 1) * height


def _cycles(window: Window, arithmetic: Arithmetic, width: int, channels: int) -> float:
    """For one row of outputs, on a core that does two loads and two multiply-adds a cycle."""
    taps = window.columns.taps
    steps = window.rows.taps * taps * window.steps // arithmetic.group
    vector_bytes = arithmetic.lanes * arithmetic.group * np.dtype(arithmetic.weights).itemsize
    total = 0.0
    for block in _runs(window.channels, channels):
        height = -(-block.size // arithmetic.lanes)
        in_l1 = steps * height * vector_bytes <= _L1_BYTES
        for tile in _runs(window.columns.out, width):
            sums = tile.size * (height + arithmetic.sums_inputs)
            if window.kind == "conv":
                loads = tile.size * arithmetic.group / arithmetic.reads
                loads += height * (1.0 if in_l1 else 4.0)
            else:
                loads = height * (1 + (tile.size * window.columns.stride + taps - 1) / taps)
            # Loads also take issue slots from the arithmetic, and each tile has a fixed cost.
            step = max(sums, loads, _SUMS_IN_FLIGHT) / 2 + (loads + 2) / 8
            total += block.count * tile.count * (steps * step + 10)
    return total


def _runs(total: int, size: int) -> tuple[Run, ...]:
    count, rest = divmod(total, size)
    return tuple(
        run
        for run in (Run(0, size, count), Run(total - rest, rest, 1))
        if all((run.size, run.count))
    )


def _column_runs(axis: Axis, width: int) -> tuple[Run, ...]:
    """Tiles that touch the padding get code of their own, which leaves those taps out."""
    if not axis.padded:
        return _runs(axis.out, width)

    def pattern(start: int) -> list[list[bool]]:
        columns = range(start, min(start + width, axis.out))
        return [[axis.inside(column, tap) for tap in range(axis.taps)] for column in columns]

    alike = [list(starts) for _, starts in groupby(range(0, axis.out, width), pattern)]
    return tuple(Run(run[0], min(width, axis.out - run[0]), len(run)) for run in alike)
