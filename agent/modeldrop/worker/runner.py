"""Runs a job's inputs: once, or item by item for a batch, on fresh state or on a sequence's."""

import time
from collections.abc import Callable, Mapping

import numpy as np

from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.runtimes.base import Array, Model, Signature
from modeldrop.worker.decode.parameters import Options
from modeldrop.worker.ipc import Limits
from modeldrop.worker.tensors import MAX_BATCH, bad_input, shown


class Runner:
    def __init__(self, load_model: Callable[[], Model], limits: Limits) -> None:
        self._load_model, self._limits = load_model, limits
        self._model = load_model()
        self.description = self._model.describe()
        self._stateful, self._used = self.description.stateful, False
        # No runtime can save and restore state, so each sequence has a model of its own.
        self._sequences: dict[str, tuple[Model, float]] = {}

    def run(self, inputs: Mapping[str, Array], options: Options) -> Mapping[str, Array]:
        """The outputs are valid until the next call."""
        signature, infer = options.signature, self._infer_afresh
        items = _items(inputs, signature)
        if not self._stateful:
            infer = self._model.infer
        elif options.sequence_id is not None:
            return self._continue(options.sequence_id, inputs, options, items)
        elif self._sequences:
            self._forget_idle()
        if items == 1:
            return infer(inputs, signature.name)
        return self._each(infer, inputs, signature, items)

    def _infer_afresh(self, inputs: Mapping[str, Array], signature: str) -> Mapping[str, Array]:
        if self._used:
            self._model.reset()
        self._used = True
        return self._model.infer(inputs, signature)

    def _each(
        self,
        infer: Callable[[Mapping[str, Array], str], Mapping[str, Array]],
        inputs: Mapping[str, Array],
        signature: Signature,
        items: int,
    ) -> dict[str, Array]:
        batched = {spec.name for spec in signature.inputs if spec.shape[:1] == (1,)}
        parts: dict[str, list[Array]] = {spec.name: [] for spec in signature.outputs}
        size_bytes = 0
        for item in range(items):
            one = {
                name: array[item : item + 1] if name in batched and len(array) > 1 else array
                for name, array in inputs.items()
            }
            for name, array in infer(one, signature.name).items():
                parts[name].append(array.copy() if array.shape[:1] == (1,) else array[None].copy())
                size_bytes += array.nbytes
            if size_bytes > self._limits["max_tensor_bytes"]:
                raise Rejected(
                    Code.RESULT_TOO_LARGE,
                    f"the outputs of {item + 1} items already take {size_bytes} bytes: "
                    "send a smaller batch",
                )
        for name, arrays in parts.items():
            if len({array.shape for array in arrays}) > 1:
                raise bad_input(f"output {name} differs in shape between items: send them singly")
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}

    def _continue(
        self, sequence: str, inputs: Mapping[str, Array], options: Options, items: int
    ) -> Mapping[str, Array]:
        self._forget_idle()
        # Taken out while it runs: after a failure its state cannot be trusted.
        model, _ = self._sequences.pop(sequence, (None, 0.0))
        if options.sequence_start:
            if len(self._sequences) >= self._limits["max_sequences"] and not options.sequence_end:
                raise Unavailable(
                    Code.OVERLOADED,
                    f"{len(self._sequences)} sequences are open, which is the limit: "
                    "end one with sequence_end",
                )
            model = self._load_model()
        elif model is None:
            raise Rejected(
                Code.SEQUENCE_LOST,
                f"sequence {shown(sequence)} has no state here: it never started, has ended, was "
                f"idle for {self._limits['sequence_idle_s']:g} s, or its model failed or was "
                "replaced. Begin again with sequence_start",
            )
        if items == 1:
            outputs = model.infer(inputs, options.signature.name)
        else:
            outputs = self._each(model.infer, inputs, options.signature, items)
        if options.sequence_end:
            return {name: array.copy() for name, array in outputs.items()}
        self._sequences[sequence] = (model, time.monotonic())
        return outputs

    def _forget_idle(self) -> None:
        oldest = time.monotonic() - self._limits["sequence_idle_s"]
        self._sequences = {key: held for key, held in self._sequences.items() if held[1] > oldest}


def _items(inputs: Mapping[str, Array], signature: Signature) -> int:
    """How many runs a job needs. An input with one item goes with each item of the others."""
    items = 1
    for spec in signature.inputs:
        if spec.shape and spec.shape[0] == 1 and (count := len(inputs[spec.name])) != 1:
            if items not in (1, count):
                raise bad_input(f"input {spec.name} has {count} items, and another has {items}")
            items = count
    if items > MAX_BATCH:
        raise Rejected(Code.TOO_LARGE, f"the batch has {items} items, and the limit is {MAX_BATCH}")
    return items
