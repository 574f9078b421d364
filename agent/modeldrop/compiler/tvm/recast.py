"""Rewrite operators that have no tiled kernel in terms of those that have one."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from tvm import relax

from modeldrop.compiler.tvm.graph import Node, constant_of, dtype_of, emit, ints, shape_of
from modeldrop.runtimes.base import Array


def recast(nodes: list[Node]) -> list[Node]:
    result: list[Node] = []
    for node in nodes:
        rule = _RULES.get(node.op)
        if rule and shape_of(node.var) and dtype_of(node.var) == "float32":
            value = rule(node, lambda call: emit(result, call))
            node.value = node.value if value is None else value
        result.append(node)
    return result


Emit = Callable[[Any], Any]


def _moved(put: Emit, value: Any, layout: str, wanted: str) -> Any:
    axes = [layout.index(axis) for axis in wanted]
    return value if layout == wanted else put(relax.op.permute_dims(value, axes))


def _on_one_row(node: Node, put: Emit, layout: str, operator: Callable[[Any], Any]) -> Any:
    """Run a 1-D operator as a 2-D one on an image of height 1."""
    signal = _moved(put, node.args[0], layout, "NWC")
    picture = put(operator(put(relax.op.expand_dims(signal, 1))))
    return _moved(put, put(relax.op.squeeze(picture, 1)), "NWC", str(node.attrs.out_layout))


def _one_row_window(attrs: Any) -> dict[str, Any]:
    before, after = ints(attrs.padding)
    return {
        "strides": (1, *ints(attrs.strides)),
        "dilation": (1, *ints(attrs.dilation)),
        "padding": (0, before, 0, after),
    }


def _conv1d(node: Node, put: Emit) -> Any:
    attrs, weights = node.attrs, constant_of(node.args[1])
    if weights is None:
        return None
    kernel = weights.transpose([str(attrs.kernel_layout).index(axis) for axis in "WIO"])[None]
    options = {"groups": attrs.groups, "data_layout": "NHWC", "kernel_layout": "HWIO"}
    return _on_one_row(
        node,
        put,
        str(attrs.data_layout),
        lambda x: relax.op.nn.conv2d(x, relax.const(kernel), **_one_row_window(attrs), **options),
    )


def _pool1d(node: Node, put: Emit) -> Any:
    attrs, pool = node.attrs, getattr(relax.op.nn, node.op[3:].replace("1d", "2d"))
    options = {"ceil_mode": attrs.ceil_mode, "count_include_pad": attrs.count_include_pad}
    size = (1, *ints(attrs.pool_size))
    return _on_one_row(
        node,
        put,
        str(attrs.layout),
        lambda x: pool(x, size, layout="NHWC", **_one_row_window(attrs), **options),
    )


def _conv_transpose(node: Node, put: Emit) -> Any:
    """Each place within a stride has a small convolution of its own. Compute them all as the
    channels of one, then rearrange those channels into pixels.
    """
    attrs, weights = node.attrs, constant_of(node.args[1])
    if weights is None:
        return None
    weights = weights.transpose([str(attrs.kernel_layout).index(axis) for axis in "HWIO"])
    weights = _dilated(weights, *ints(attrs.dilation))
    source = _moved(put, node.args[0], str(attrs.data_layout), "NHWC")
    batch, height, width, depth = shape_of(source) or ()
    sizes = dict(zip(str(attrs.out_layout), shape_of(node.var) or (), strict=True))
    (down, across), (top, left), groups = ints(attrs.strides), ints(attrs.padding)[:2], attrs.groups
    bottom, right = top + sizes["H"], left + sizes["W"]

    rows, columns = -(-weights.shape[0] // down), -(-weights.shape[1] // across)
    spare = [(0, -weights.shape[0] % down), (0, -weights.shape[1] % across), (0, 0), (0, 0)]
    split = np.pad(weights, spare).reshape(rows, down, columns, across, groups, depth // groups, -1)
    kernel = split[::-1, :, ::-1].transpose(0, 2, 5, 4, 1, 3, 6)
    below, beyond = max(0, -(-bottom // down) - height), max(0, -(-right // across) - width)
    places = put(
        relax.op.nn.conv2d(
            source,
            relax.const(kernel.reshape(rows, columns, depth // groups, -1).copy()),
            padding=(rows - 1, columns - 1, below, beyond),
            groups=groups,
            data_layout="NHWC",
            kernel_layout="HWIO",
        )
    )
    height, width = height + below, width + beyond
    places = put(relax.op.reshape(places, (batch, height, width, groups, down, across, -1)))
    places = put(relax.op.permute_dims(places, (0, 1, 4, 2, 5, 3, 6)))
    whole = put(relax.op.reshape(places, (batch, height * down, width * across, -1)))
    cropped = put(relax.op.strided_slice(whole, (1, 2), (top, left), (bottom, right)))
    return _moved(put, cropped, "NHWC", str(attrs.out_layout))


def _dilated(weights: Array, down: int, across: int) -> Array:
    rows, columns, *rest = weights.shape
    spaced = np.zeros(((rows - 1) * down + 1, (columns - 1) * across + 1, *rest), weights.dtype)
    spaced[::down, ::across] = weights
    return spaced


def _prelu(node: Node, put: Emit) -> Any:
    x, slopes = node.args
    rank = len(shape_of(x) or ())
    shape = [-1 if axis == node.attrs.axis % rank else 1 for axis in range(rank)]
    return put(leaky(x, put(relax.op.reshape(slopes, shape)), put))


def _power(node: Node, put: Emit) -> Any:
    """Normalisations and GELU are exported with these, and libm would take them lane by lane."""
    x, exponent = node.args[0], constant_of(node.args[1])
    if exponent is None or exponent.size != 1 or shape_of(x) != shape_of(node.var):
        return None
    if exponent.item() not in (2, 3):
        return None
    square = put(relax.op.multiply(x, x))
    return square if exponent.item() == 2 else put(relax.op.multiply(square, x))


def _broadcast_product(node: Node, put: Emit) -> Any:
    """Where only one operand has a batch axis, that axis joins its rows or its columns."""
    (a, b), rank = node.args, len(shape_of(node.var) or ())
    shapes = [shape_of(each) or () for each in (a, b)]
    is_dense = constant_of(b) is not None and math.prod(shapes[1][:-2]) == 1
    if min(map(len, shapes)) < 2 or shapes[0][:-2] == shapes[1][:-2] or is_dense:
        return None
    whole, operands = shape_of(node.var) or (), []
    for value, shape, last in zip((a, b), shapes, (("m", "k"), ("k", "n")), strict=True):
        padded = (1,) * (rank - len(shape)) + shape
        kept = [axis for axis in range(rank - 2) if padded[axis] == whole[axis]]
        sizes = [*(whole[axis] for axis in kept), *shape[-2:]]
        operands += [put(relax.op.reshape(value, sizes)), [*map(str, kept), *last]]
    a, left, b, right = operands
    return contracted(a, left, b, right, [*map(str, range(rank - 2)), "m", "n"], put)


def contracted(
    a: Any, left: Sequence[str], b: Any, right: Sequence[str], out: Sequence[str], put: Emit
) -> Any:
    """An Einstein sum as one matrix product. The axes missing from `out` are in both operands."""
    sizes = dict(zip([*left, *right], [*(shape_of(a) or ()), *(shape_of(b) or ())], strict=True))
    batch = [axis for axis in left if axis in right and axis in out]
    summed = [axis for axis in left if axis not in out]
    rows = [axis for axis in left if axis not in right]
    columns = [axis for axis in right if axis not in left]

    def matrices(value: Any, term: Sequence[str], *groups: list[str]) -> Any:
        moved = put(relax.op.permute_dims(value, [term.index(axis) for axis in chain(*groups)]))
        return put(relax.op.reshape(moved, [math.prod(map(sizes.__getitem__, g)) for g in groups]))

    first, second = (
        matrices(a, left, batch, rows, summed),
        matrices(b, right, batch, summed, columns),
    )
    order = [*batch, *rows, *columns]
    whole = put(relax.op.reshape(put(relax.op.matmul(first, second)), [sizes[x] for x in order]))
    return put(relax.op.permute_dims(whole, [order.index(axis) for axis in out])) if out else whole


def leaky(x: Any, slopes: Any, put: Emit) -> Any:
    negative = put(relax.op.minimum(x, relax.const(0, "float32")))
    return relax.op.add(put(relax.op.multiply(negative, slopes)), put(relax.op.nn.relu(x)))


_RULES: dict[str, Callable[[Node, Emit], Any]] = {
    "matmul": _broadcast_product,
    "nn.conv1d": _conv1d,
    "nn.max_pool1d": _pool1d,
    "nn.avg_pool1d": _pool1d,
    "nn.conv2d_transpose": _conv_transpose,
    "nn.prelu": _prelu,
    "power": _power,
}
