"""Join each window to the elementwise operators after it, and replace them all with one kernel."""

from typing import Any

from tvm import relax

from modeldrop.compiler.tvm import elementwise, tiling, window
from modeldrop.compiler.tvm.graph import Node, readers, rewrite, shape_of
from modeldrop.compiler.tvm.tail import Tail
from modeldrop.compiler.tvm.targets import Target
from modeldrop.compiler.tvm.tiles import generate
from modeldrop.compiler.tvm.weights import Weights


def fuse_windows(
    module: Any, target: Target, weights: Weights
) -> tuple[Any, dict[str, tuple[str, ...]]]:
    """The new module, and the operators in each kernel that it gained. Adds to `weights`."""
    builder = relax.BlockBuilder()
    operators: dict[str, tuple[str, ...]] = {}

    def fuse(nodes: list[Node]) -> list[Node]:
        read_by = readers(nodes)
        claimed: set[Node] = set()
        calls: dict[Node, Any] = {}
        for position, node in enumerate(nodes):
            found = window.match(node)
            if found is None:
                continue
            chain = _chain(node, nodes[position + 1 :], read_by, claimed)
            claimed.update(chain)
            tail, plan = Tail(chain), tiling.plan(found, target)
            arguments = [node.args[0], *tail.operands]
            if found.weights is not None:
                arguments.append(weights.add(tiling.pack(found.weights, plan)))
            elif found.kind == "conv":
                arguments.append(node.args[1])
            names = tuple(each.op.removeprefix("nn.") for each in chain if each.op != "reshape")
            if found.kind == "depthwise":
                names = ("depthwise_conv2d", *names[1:])
            function = generate(found, plan, tail, [*arguments, chain[-1].var])
            kernel = builder.add_func(function, "_".join(("tiled", *names[:4])))
            operators[kernel.name_hint] = names
            # The kernel stands where the chain ended, so all that it reads exists by then.
            calls[chain[-1]] = builder.normalize(
                relax.call_tir(kernel, arguments, chain[-1].var.ty)
            )
        kept = (node for node in nodes if node in calls or node not in claimed)
        return [Node(node.var, calls.get(node, node.value)) for node in kept]

    module = rewrite(module, fuse)
    module.update(builder.get())
    return module, operators


def _chain(
    head: Node, later: list[Node], read_by: dict[Any, set[Node]], claimed: set[Node]
) -> list[Node]:
    """The longest chain from `head` of which only the last value is needed elsewhere.

    It may branch and join again, as x * sigmoid(x) does.
    """
    chain, reached = [head], set(read_by[head.var])
    for node in later:
        if node in reached and node not in claimed and _continues(head, node, chain):
            chain.append(node)
            reached |= read_by[node.var]
    while not all(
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
    return elementwise.is_fusable(node) and all(
        shape_of(arg) == shape for arg in elementwise.operands(node) if arg in inner
    )
