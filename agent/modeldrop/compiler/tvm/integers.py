"""Run a quantised layer on 8-bit weights: which layers can, and how their sums become results."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from modeldrop.compiler.tvm.arithmetic import Arithmetic
from modeldrop.compiler.tvm.graph import Node, constant_of, dtype_of, emit, shape_of
from modeldrop.compiler.tvm.pieces import Piece, quantisation
from modeldrop.compiler.tvm.window import Window
from modeldrop.runtimes.base import Array

# A whole number up to 255, times a scale, is this close to it again after float32's rounding.
_ROUNDING = 2e-4


class Steps(NamedTuple):
    """Weights as whole numbers, times a scale for each output channel."""

    whole: Array
    scales: Array

    @property
    def offset(self) -> int:
        """What to take off each so that it fits a signed byte. Old uint8 models need one."""
        return max(int(self.whole.max()) - 127, 0) + min(int(self.whole.min()) + 128, 0)


def steps_of(weights: Array) -> Steps | None:
    """The 8-bit weights that these floats were made from, if there are any.

    Found from the values, they survive whatever folding and rearranging came before.
    """
    flat = weights.reshape(-1, weights.shape[-1]).T
    if not np.isfinite(flat).all():
        return None
    sizes = np.sort(np.abs(flat))
    largest = np.where(sizes[:, -1] > 0, sizes[:, -1], 1).astype(np.float64)
    gaps = np.diff(sizes, prepend=np.float32(0)) / largest[:, None]
    least = np.where(gaps > 1e-5, gaps, 1).min(axis=1)
    # The smallest gap between two weights of a channel is some whole number of its steps.
    counts, pending = np.ones(len(flat)), np.arange(len(flat))
    for multiple in range(1, 257):
        counts[pending] = np.rint(multiple / least[pending])
        if counts.max() > 255:
            return None
        scaled = sizes[pending] * (counts / largest)[pending, None]
        pending = pending[np.abs(scaled - np.rint(scaled)).max(axis=1) > _ROUNDING]
        if not pending.size:
            break
    scales = largest / counts
    whole = np.rint(weights / scales).astype(np.int16)
    fits = max(whole.max(), 0) - min(whole.min(), 0) <= 255
    return Steps(whole, scales) if fits and 255 * 255 * flat.shape[1] < 2**31 else None


def reads_in_place(window: Window, pieces: list[Piece], arithmetic: Arithmetic) -> bool:
    """Whether tiles can take the input as it is stored. If not, it is staged for them."""
    is_plain = window.columns.taps == 1 or (len(pieces) == 1 and pieces[0].is_whole)
    return (
        is_plain
        and not (window.rows.padded or window.columns.padded)
        and all(dtype_of(piece.tensor) == arithmetic.inputs for piece in pieces)
        and all(piece.size % min(arithmetic.possible_reads) == 0 for piece in pieces)
    )


def as_dot_products(
    window: Window, pieces: list[Piece], steps: Steps, arithmetic: Arithmetic
) -> tuple[Window, list[Piece], Arithmetic]:
    """The convolution, which must have no padding, as tiles of dot products see it.

    The taps of a row lie side by side in memory, so they become one longer tap. Its last load may
    reach into the next pixel, and those channels get weights of zero.
    """
    weights, columns, least = steps.whole, window.columns, min(arithmetic.possible_reads)
    sizes = [piece.size // window.groups for piece in pieces]
    if window.groups == 1 and len(pieces) == 1:
        if columns.dilation == 1:
            weights = weights.reshape(weights.shape[0], 1, -1, window.channels)
            columns = replace(columns, taps=1)
        weights = np.pad(weights, [(0, 0), (0, 0), (0, -weights.shape[2] % least), (0, 0)])
        sizes = [weights.shape[2]]
        pieces = [replace(pieces[0], size=sizes[0])]
    reads = next(n for n in arithmetic.possible_reads if all(size % n == 0 for size in sizes))
    depth, stored = sum(sizes) * window.groups, weights - steps.offset
    return (
        replace(window, columns=columns, depth=depth, weights=stored.astype(np.int8)),
        pieces,
        replace(arithmetic, reads=reads, offset=steps.offset),
    )


def rescaled(chain: list[Node], scale: Any, shift: Any) -> list[Node]:
    """The chain for sums that stand for `sums * scale + shift` of its head.

    The bias and the output's quantisation are folded into those two, so that requantising is one
    multiply-add, and layers that differ only in their scales share a kernel.
    """
    shape = shape_of(chain[0].var) or ()
    scale, shift = (np.broadcast_to(np.float64(each), shape[-1:]) for each in (scale, shift))
    bounds, taken = np.array([-np.inf, np.inf]), 1

    def follows(nth: int, *ops: str) -> bool:
        if nth >= len(chain) or chain[nth].op not in ops or shape_of(chain[nth].var) != shape:
            return False
        reading = [node for node in chain[1:] if any(map(chain[nth - 1].var.same_as, node.args))]
        return reading == [chain[nth]] and chain[nth - 1].var.same_as(chain[nth].args[0])

    while follows(taken, "add", "multiply"):
        constant = constant_of(chain[taken].args[1])
        if constant is None or constant.size not in (*constant.shape[-1:], 1):
            break
        if chain[taken].op == "add":
            shift = shift + constant.ravel()
        else:
            scale, shift = scale * constant.ravel(), shift * constant.ravel()
        taken += 1
    is_clipped = follows(taken, "nn.relu", "clip")
    found = follows(taken + is_clipped, "quantize") and quantisation(chain[taken + is_clipped])
    if found:
        if is_clipped:
            bounds = np.array([float(b.value) for b in chain[taken].args[1:]] or [0, np.inf])
        scale, shift = scale / found[0], shift / found[0] + found[1]
        bounds = bounds / found[0] + found[1]
        taken += is_clipped + 1

    nodes = [Node(relax.DataflowVar("sums", chain[0].var.ty), chain[0].value)]
    value = emit(nodes, relax.op.multiply(nodes[0].var, relax.const(scale.astype(np.float32))))
    value = emit(nodes, relax.op.add(value, relax.const(shift.astype(np.float32))))
    if found:
        dtype = dtype_of(chain[taken - 1].var)
        limits = np.iinfo(dtype)
        unit = relax.const(1, "float32"), relax.const(0, "int32")
        value = emit(nodes, relax.op.quantize(value, *unit, -1, dtype))
        low, high = np.clip(np.rint(bounds), limits.min, limits.max).tolist()
        if (low, high) != (limits.min, limits.max):
            emit(nodes, relax.op.clip(value, low, high))
    nodes[-1].var = chain[taken - 1].var
    return [*nodes, *chain[taken:]]
