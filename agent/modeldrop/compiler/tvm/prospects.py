"""Tells, before any code is generated, that a library would lose the race on every device."""

import math
from collections import Counter
from typing import Any

from modeldrop.compiler.tvm.graph import Node, shape_of
from modeldrop.compiler.tvm.refusal import refuse

# Without tiles a product runs several times as long as in the source's runtime.
_MOST_WITHOUT_TILES = 0.5


def multiply_adds(module: Any) -> Counter[str]:
    """Of the convolutions that are still operators, and not yet kernels."""
    work: Counter[str] = Counter()
    for block in module["main"].body.blocks:
        for node in (Node(binding.var, binding.value) for binding in block.bindings):
            if node.op.startswith("nn.conv") and (weights := shape_of(node.args[1])):
                channels = weights[str(node.attrs.kernel_layout).index("O")]
                outputs = math.prod(shape_of(node.var) or ())
                work[node.op.removeprefix("nn.")] += outputs * math.prod(weights) // channels
    return work


def require_tiles(whole: Counter[str], left: Counter[str]) -> None:
    if left.total() > _MOST_WITHOUT_TILES * whole.total():
        refuse(
            "a library that could win",
            f"{left.total() / whole.total():.0%} of the convolutions' work is in "
            f"{', '.join(left)} of a kind that has no fast kernel",
        )
