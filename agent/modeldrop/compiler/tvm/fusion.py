"""Join each window to the elementwise operators after it, and replace them all with kernels."""

from typing import Any

from tvm import relax

from modeldrop.compiler.tvm import elementwise, moves, resizing, rows, tables, window
from modeldrop.compiler.tvm.graph import DYNAMIC_RANGE, Node, readers, rewrite, shape_of, tidy
from modeldrop.compiler.tvm.layers import Layers
from modeldrop.compiler.tvm.pieces import splits_as_slices
from modeldrop.compiler.tvm.quantised import keep_in_bytes
from modeldrop.compiler.tvm.targets import Target
from modeldrop.compiler.tvm.weights import Weights


def fuse_windows(
    module: Any, target: Target, weights: Weights
) -> tuple[Any, dict[str, tuple[str, ...]]]:
    """The new module, and the operators in each kernel that it gained. Adds to `weights`."""
    layers = Layers(target, weights, is_dynamic=DYNAMIC_RANGE in (module.attrs or ()))

    def fuse(nodes: list[Node]) -> list[Node]:
        read_by, makers = readers(nodes), {node.var: node for node in nodes}
        claimed: set[Node] = set()
        calls: dict[Node, list[Node]] = {}
        for position, node in enumerate(nodes):
            if (found := window.match(node)) or rows.matches(node) or resizing.matches(node):
                chain = _chain(node, nodes[position + 1 :], read_by, claimed)
                claimed.update(chain)
                # The kernels stand where the chain ended, so all that they read exists by then.
                calls[chain[-1]] = layers.write(found, chain, makers)
            elif tables.is_lookup(node) and node not in claimed:
                calls[node] = layers.write_lookup(node)
        return [new for node in nodes for new in calls.get(node, [] if node in claimed else [node])]

    def join_moves(nodes: list[Node]) -> list[Node]:
        ends, inner = moves.ends_of_chains(nodes, readers(nodes))
        for node in ends:
            if found := moves.plan(node, inner):
                node.value = layers.write_move(node, *found)
        return nodes

    module = keep_in_bytes(tidy(rewrite(module, splits_as_slices)), target)
    for step in (fuse, join_moves):
        module = rewrite(module, step)
        module.update(layers.builder.get())
        module = tidy(module)
    return module, layers.operators


def _chain(
    head: Node, later: list[Node], read_by: dict[Any, set[Node]], claimed: set[Node]
) -> list[Node]:
    """The longest chain from `head` of which only the last value is needed elsewhere.

    It may branch and join again, as x * sigmoid(x) does. It never ends in `dequantize`, since the
    readers do that themselves, from a quarter of the memory.
    """
    chain, reached = [head], set(read_by[head.var])
    for node in later:
        if node in reached and node not in claimed and _continues(head, node, chain):
            chain.append(node)
            reached |= read_by[node.var]
    while chain[-1].op == "dequantize" or not all(
        isinstance(node.var, relax.DataflowVar) and read_by[node.var] <= set(chain)
        for node in chain[:-1]
    ):
        chain.pop()
    return chain


def _continues(head: Node, node: Node, chain: list[Node]) -> bool:
    """Whether each of the node's values follows from one of the head's, and lies where it does."""
    shape, first = shape_of(node.var), shape_of(head.var) or ()
    if node.op == "reshape":
        return shape is not None and shape[-1:] == first[-1:]
    inner = {each.var for each in chain}
    if tables.is_lookup(node):
        return node.args[0] not in inner
    return elementwise.is_fusable(node) and all(
        shape_of(arg) == shape for arg in elementwise.operands(node) if arg in inner
    )
