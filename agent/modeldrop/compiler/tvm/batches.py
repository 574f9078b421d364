"""Kernels are compiled for one item. Decide whether a batch may be served an item at a time."""

import numpy as np

from modeldrop.compiler.tvm.refusal import refuse
from modeldrop.protocol.errors import ModeldropError
from modeldrop.runtimes.base import DTYPES, Array, Model, Signature, TensorSpec


def static_shape(spec: TensorSpec) -> tuple[int, ...]:
    if -1 in spec.shape[1:]:
        refuse(f"the input {spec.name}", f"it is {list(spec.shape)}: fix its size with --shape")
    return tuple(abs(size) for size in spec.shape)


def items_are_independent(model: Model, signature: Signature) -> bool:
    """Whether the source answers a batch of two as it answers each of them alone."""
    batched = [spec.name for spec in signature.inputs if spec.shape[:1] == (-1,)]
    random = np.random.default_rng(0)

    def noise(spec: TensorSpec) -> Array:
        shape = [2 if size == -1 else size for size in spec.shape]
        # Unquantised integers may be indexes, so they stay small.
        top = 100 if spec.scale else 1 if spec.datatype.startswith("FP") else 2
        return np.asarray(random.random(shape) * top).astype(DTYPES[spec.datatype])

    inputs = {spec.name: noise(spec) for spec in signature.inputs}

    def answer(items: slice) -> list[Array]:
        chosen = {name: x[items] if name in batched else x for name, x in inputs.items()}
        return [y.astype(np.float64) for y in model.infer(chosen, signature.name).values()]

    try:
        answers = [answer(slice(0, 2)), answer(slice(0, 1)), answer(slice(1, 2))]
    except ModeldropError:
        return False
    for both, first, second in zip(*answers, strict=True):
        if not first.ndim or both.shape != (2 * len(first), *first.shape[1:]):
            return False
        slack = 1e-4 * np.abs(both).max(initial=0)
        if not np.allclose(both, np.concatenate([first, second]), atol=slack, equal_nan=True):
            return False
    return True
