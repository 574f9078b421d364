"""Choose the form in which each layer is computed, and write the calls to its kernels."""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax

from modeldrop.compiler.tvm import (
    arithmetic,
    dynamic,
    integers,
    moves,
    resizing,
    rows,
    staging,
    tables,
    tiles,
    tiling,
    winograd,
)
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

    def __init__(self, target: Target, weights: Weights, *, is_dynamic: bool) -> None:
        self.builder = relax.BlockBuilder()
        self.operators: dict[str, tuple[str, ...]] = {}
        self._target, self._weights, self._is_dynamic = target, weights, is_dynamic
        self._calls: list[Node] = []
        self._makers: Makers = {}
        self._names: tuple[str, ...] = ()

    def write(self, window: Window | None, chain: list[Node], makers: Makers) -> list[Node]:
        """The calls that replace `chain`. `window` is None if its head is no window."""
        self._calls, self._makers = [], makers
        self._names = tuple(_name(node) for node in chain if node.op != "reshape")
        if resizing.matches(chain[0]):
            self._resize(chain)
        elif window is None:
            self._by_row(chain)
        elif window.kind != "conv":
            self._by_channel(window, chain)
        elif not (self._in_integers(window, chain) or self._by_winograd(window, chain)):
            self._in_float(window, chain)
        self._calls[-1].var = chain[-1].var
        return self._calls

    def write_lookup(self, node: Node) -> list[Node]:
        self._calls = []
        self._call("lookup", ("lookup",), tables.generate(node, self._target), node.args, node.var)
        return [Node(node.var, self._calls[0].value)]

    def write_move(self, node: Node, copies: list[moves.Copy], operators: list[str]) -> Any:
        """The call that takes the place of the node's value."""
        function = moves.generate(copies, node.var, self._target.lanes)
        self._call("move", tuple(operators), function, [each.source for each in copies], node.var)
        return self._calls.pop().value

    def _resize(self, chain: list[Node]) -> None:
        head, out = chain[0], chain[-1].var
        piece, tail = single(head.args[0], self._makers), Tail(chain, self._makers, self._target)
        arguments = [piece.tensor, *tail.operands]
        function = resizing.generate(head, piece, tail, [*arguments, out], self._target.lanes)
        self._call("_".join(("bilinear", *self._names[1:4])), self._names, function, arguments, out)

    def _by_row(self, chain: list[Node]) -> None:
        head, out = chain[0], chain[-1].var
        piece, tail = single(head.args[0], self._makers), Tail(chain, self._makers, self._target)
        arguments = [piece.tensor, *head.args[1:], *tail.operands]
        function = rows.generate(head, piece, tail, [*arguments, out], self._target.lanes)
        self._call("_".join(("rows", *self._names[:4])), self._names, function, arguments, out)

    def _by_channel(self, window: Window, chain: list[Node]) -> None:
        if window.kind == "depthwise":
            self._names = ("depthwise_conv2d", *self._names[1:])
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
        how = arithmetic.in_float(self._target, *(piece.size // window.groups for piece in pieces))
        self._tiles(window, pieces, how, chain)

    def _by_winograd(self, window: Window, chain: list[Node]) -> bool:
        """False, with nothing written, unless that form is the faster."""
        form, source = winograd.choose(window, self._target.lanes), chain[0].args[0]
        if not form:
            return False
        pieces = trace(source, self._makers)
        piece = pieces[0] if len(pieces) == 1 else whole(source)
        patches = relax.Var("patches", form.patches_type(window.depth))
        function = form.input_kernel(piece, patches)
        patches = self._call("winograd_input", ("winograd",), function, [piece.tensor], patches)
        names, self._names = self._names, ("winograd",)
        products = Node(relax.Var("products", form.patches_type(window.channels)), None)
        how = arithmetic.in_float(self._target, window.depth)
        sums = self._tiles(form.products(), [whole(patches)], how, [products])
        tail, out = Tail(chain, self._makers, self._target), chain[-1].var
        function = form.output_kernel(sums, tail, out)
        self._call("_".join(("winograd", *names[:4])), names, function, [sums, *tail.operands], out)
        return True

    def _in_integers(self, window: Window, chain: list[Node]) -> bool:
        """False, with nothing written, unless the source too multiplies bytes by bytes."""
        how = arithmetic.for_convolutions(self._target)
        pieces = self._pieces(window, chain[0].args[0], quantised=True)
        scale, zero_point = pieces[0].scale, pieces[0].zero_point
        if window.weights is None or (window.groups > 1 and window.steps % min(how.possible_reads)):
            return False
        is_dynamic = self._is_dynamic and window.weights.size >= dynamic.LEAST_WEIGHTS
        steps = integers.steps_of(window.weights) if scale or is_dynamic else None
        if not steps:
            return False
        if scale is None:
            ranges = relax.Var("ranges", dynamic.ranges_type(window, chain[0]))
            function = dynamic.range_kernel(pieces, ranges, how.inputs, 4 * self._target.lanes)
            ranges = self._call("range", ("range",), function, [p.tensor for p in pieces], ranges)
            window, pieces = self._stage(window, pieces, ranges, how.inputs)
            chain = dynamic.rescaled_by_range(chain, steps, ranges, self._makers)
        else:
            if not integers.reads_in_place(window, pieces, how):
                zero_point = staging.staged_zero_point(pieces[0], how.inputs)
                window, pieces = self._stage(window, pieces, None, how.inputs)
            scales, totals = scale * steps.scales, steps.whole.sum((0, 1, 2))
            chain = integers.rescaled(chain, scales, -zero_point * totals * scales)
        self._tiles(*integers.as_dot_products(window, pieces, steps, how), chain)
        return True

    def _stage(
        self, window: Window, pieces: list[Piece], ranges: Any, dtype: str
    ) -> tuple[Window, list[Piece]]:
        out = relax.Var("staged", staging.staged_type(window, dtype))
        function = staging.generate(window, pieces, ranges, out, self._target)
        arguments = [*(piece.tensor for piece in pieces), *([] if ranges is None else [ranges])]
        out = self._call("stage", ("stage",), function, arguments, out)
        return staging.staged_window(window), [Piece(out, 0, window.depth, window.depth)]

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
