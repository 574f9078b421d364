"""TVM's kernels do not check bounds, and a job may supply indexes. Wrap each into range."""

import numpy as np
from tvm import relax

from modeldrop.compiler.tvm.graph import Node, constant_of, emit, shape_of

_ALONG_AN_AXIS = ("take", "gather_elements", "scatter_elements")
_BY_COORDINATES = ("gather_nd", "scatter_nd")


def bound_indexes(nodes: list[Node]) -> list[Node]:
    result: list[Node] = []
    for node in nodes:
        if sizes := _sizes(node):
            tensor, indexes, *rest = node.args
            wide = emit(result, relax.op.astype(indexes, "int64"))
            limits = relax.const(np.array(sizes, np.int64).squeeze(), "int64")
            wrapped = emit(result, relax.op.floor_mod(wide, limits))
            call = relax.Call(node.value.op, [tensor, wrapped, *rest], node.attrs)
            node.value = relax.BlockBuilder().normalize(call)
        result.append(node)
    return result


def _sizes(node: Node) -> tuple[int, ...]:
    """Of the axes that `node` indexes with computed values, if it does."""
    if node.op not in (*_ALONG_AN_AXIS, *_BY_COORDINATES):
        return ()
    tensor, indexes = node.args[:2]
    shape, places = shape_of(tensor), shape_of(indexes)
    if not shape or places is None or constant_of(indexes) is not None:
        return ()
    if node.op in _ALONG_AN_AXIS:
        return (shape[int(node.attrs.axis or 0)],)
    first = int(node.attrs.batch_dims) if node.op == "gather_nd" else 0
    return shape[first : first + places[-1]]
