"""Bilinear resizing of NHWC, on vectors of channels. TVM's own works out each element's place."""

from functools import partial
from typing import Any

from tvm import tirx

from modeldrop.compiler.tvm.graph import Node, dtype_of, shape_of
from modeldrop.compiler.tvm.loops import bind, function, index, load, loop, sequence, spread
from modeldrop.compiler.tvm.pieces import Piece
from modeldrop.compiler.tvm.tail import Tail, real

_MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_PARALLEL_ELEMENTS = 32 * 1024


def matches(node: Node) -> bool:
    if node.op != "image.resize2d" or (node.attrs.layout, node.attrs.method) != ("NHWC", "linear"):
        return False
    tensors = (node.args[0], node.var)
    return node.attrs.coordinate_transformation_mode in _MODES and all(
        dtype_of(each) == "float32" and 0 not in (shape_of(each) or (0,)) for each in tensors
    )


def _between(statements: list[Any], mode: str, size: int, out: int, at: Any) -> tuple[Any, ...]:
    """The two input positions around an output position, and the second one's share."""
    step, start = size / out, 0.0
    if mode == "align_corners":
        step = (size - 1) / max(out - 1, 1)
    elif mode == "half_pixel" or (mode == "pytorch_half_pixel" and out > 1):
        start = step / 2 - 0.5
    exact = index(at).astype("float32") * step + start
    exact = bind(statements, "exact", tirx.min(tirx.max(exact, 0.0), size - 1.0))
    first = bind(statements, "first", exact.astype("int32"))
    share = bind(statements, "share", exact - first.astype("float32"))
    return first, tirx.min(first + 1, size - 1), share


def generate(node: Node, piece: Piece, tail: Tail, tensors: list[Any], lanes: int) -> Any:
    """`tensors` are the piece's, the tail's operands and the output."""
    _, height, width, channels = shape_of(node.args[0]) or ()
    batch, rows, columns, _ = shape_of(node.var) or ()
    mode = str(node.attrs.coordinate_transformation_mode)
    lanes = min(lanes, 1 << channels.bit_length() - 1)

    def write_row(buffers: tuple[Any, ...], row: Any) -> Any:
        source, *operands, out = buffers
        statements: list[Any] = []
        *lines, down = _between(statements, mode, height, rows, row % rows)

        def write_pixel(column: Any) -> Any:
            named: list[Any] = []
            *sides, across = _between(named, mode, width, columns, column)

            def write_vector(nth: Any) -> Any:
                steps: list[Any] = []
                # The last vector overlaps the one before it.
                channel = tirx.min(index(nth * lanes), channels - lanes)

                def read(y: Any, x: Any) -> Any:
                    at = ((row // rows * height + y) * width + x) * piece.depth + piece.first
                    return real(piece, load(source, at + channel, lanes))

                def mix(share: Any, first: Any, second: Any) -> Any:
                    mixed = first * spread(1 - share, lanes) + second * spread(share, lanes)
                    return bind(steps, "mixed", mixed)

                value = mix(down, *(mix(across, *(read(y, x) for x in sides)) for y in lines))
                pixel = row * columns + column
                return sequence([*steps, tail.finish(value, lanes, pixel, channel, operands, out)])

            return sequence([*named, loop("vector", -(-channels // lanes), write_vector)])

        return sequence([*statements, loop("column", columns, write_pixel)])

    parallel = batch * rows * columns * channels >= _PARALLEL_ELEMENTS
    return function(
        tensors,
        lambda *buffers: loop("row", batch * rows, partial(write_row, buffers), parallel=parallel),
    )
