"""Choose the form in which each layer is computed, and write the calls to its kernels."""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax

from modeldrop.compiler.tvm import arithmetic, integers, staging, tables, tiles, tiling
from modeldrop.compiler.tvm.arithmetic import Arithmetic
from modeldrop.compiler.tvm.graph import Node, dtype_of, emit
from modeldrop.compiler.tvm.pieces import Makers, Piece, single, trace, whole
from modeldrop.compiler.tvm.tail import Tail
from modeldrop.compiler.tvm.targets import Target
from modeldrop.compiler.tvm.weights import Weights
from modeldrop.compiler.tvm.window import Window

# Each piece of an input has a loop of its own in every tile.
_MAX_PIECES = 6


class Layers:
    """Holds the kernels written so far, and the operators in each."""

    def __init__(self, target: Target, weights: Weights) -> None:
        self.builder = relax.BlockBuilder()
        self.operators: dict[str, tuple[str, ...]] = {}
        self._target, self._weights = target, weights
        self._calls: list[Node] = []
        self._makers: Makers = {}
        self._names: tuple[str, ...] = ()

    def write(self, window: Window, chain: list[Node], makers: Makers) -> list[Node]:
        """The calls that take the place of `chain`, whose head computes `window`."""
        self._calls, self._makers = [], makers
        names = [_name(node) for node in chain if node.op != "reshape"]
        self._names = ("depthwise_conv2d" if window.kind == "depthwise" else names[0], *names[1:])
        if window.kind != "conv":
            self._by_channel(window, chain)
        elif not self._in_integers(window, chain):
            self._in_float(window, chain)
        self._calls[-1].var = chain[-1].var
        return self._calls

    def write_lookup(self, node: Node) -> list[Node]:
        self._calls = []
        self._call("lookup", ("lookup",), tables.generate(node, self._target), node.args, node.var)
        return [Node(node.var, self._calls[0].value)]

    def _by_channel(self, window: Window, chain: list[Node]) -> None:
        piece = single(chain[0].args[0], self._makers)
        how = arithmetic.in_float(self._target)
        if piece.scale is not None:
            scale: Any = piece.scale
            steps = None if window.weights is None else integers.steps_of(window.weights)
            if steps:
                how, scale = arithmetic.for_depthwise(self._target), scale * steps.scales
                kind = np.float32 if how.sums == "float32" else np.int16
                window = replace(window, weights=steps.whole.astype(kind))
            chain = integers.rescaled(chain, scale, 0)
        self._tiles(window, [piece], how, chain)

    def _in_float(self, window: Window, chain: list[Node]) -> None:
        pieces = self._pieces(window, chain[0].args[0], quantised=False)
        self._tiles(window, pieces, arithmetic.in_float(self._target), chain)

    def _in_integers(self, window: Window, chain: list[Node]) -> bool:
        """False, with nothing written, unless both the input and the weights have 8 bits."""
        how = arithmetic.for_convolutions(self._target)
        pieces = self._pieces(window, chain[0].args[0], quantised=True)
        scale, zero_point = pieces[0].scale, pieces[0].zero_point
        if window.weights is None or scale is None:
            return False
        steps = integers.steps_of(window.weights)
        if not steps or (window.groups > 1 and window.steps % min(how.possible_reads)):
            return False
        if not integers.reads_in_place(window, pieces, how):
            zero_point = staging.staged_zero_point(pieces[0], how.inputs)
            out = relax.Var("staged", staging.staged_type(window, how.inputs))
            function = staging.generate(window, pieces, out, self._target)
            out = self._call("stage", ("stage",), function, [p.tensor for p in pieces], out)
            window = staging.staged_window(window)
            pieces = [Piece(out, 0, window.depth, window.depth)]
        scales = scale * steps.scales
        chain = integers.rescaled(chain, scales, -zero_point * steps.whole.sum((0, 1, 2)) * scales)
        self._tiles(*integers.as_dot_products(window, pieces, steps, how), chain)
        return True

    def _pieces(self, window: Window, source: Any, *, quantised: bool) -> list[Piece]:
        pieces = trace(source, self._makers, quantised=quantised)
        kinds = {(piece.scale, piece.zero_point, dtype_of(piece.tensor)) for piece in pieces}
        if len(kinds) == 1 and len(pieces) <= (_MAX_PIECES if window.groups == 1 else 1):
            return pieces
        return [single(source, self._makers) if quantised else whole(source)]

    def _tiles(
        self, window: Window, pieces: list[Piece], how: Arithmetic, chain: list[Node]
    ) -> Any:
        tail, plan = Tail(chain, self._makers, self._target), tiling.plan(window, how)
        arguments = [*(piece.tensor for piece in pieces), *tail.operands]
        if window.weights is not None:
            arguments.append(self._weights.add(tiling.pack(window.weights, plan)))
        elif window.kind == "conv":
            arguments.append(chain[0].args[1])
        function = tiles.generate(window, plan, pieces, tail, [*arguments, chain[-1].var])
        prefix = "tiled" if how.sums == "float32" else "integer"
        name = "_".join((prefix, *self._names[:4]))
        return self._call(name, self._names, function, arguments, chain[-1].var)

    def _call(
        self, name: str, operators: tuple[str, ...], function: Any, arguments: list[Any], out: Any
    ) -> Any:
        """A function equal to an earlier one is that one's kernel."""
        kernel = self.builder.add_func(function, name)
        self.operators[kernel.name_hint] = operators
        return emit(self._calls, relax.call_tir(kernel, arguments, out.ty))


def _name(node: Node) -> str:
    return "lookup" if tables.is_lookup(node) else node.op.removeprefix("nn.")
