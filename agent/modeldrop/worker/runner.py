"""Runs a job's inputs: once, or item by item for a batch, on fresh state or on a sequence's."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.runtimes.base import Array, Description, Model, Signature, Tensors
from modeldrop.worker.decode.parameters import Options
from modeldrop.worker.decode.windows import Slider
from modeldrop.worker.ipc import Limits
from modeldrop.worker.tensors import MAX_BATCH, bad_input, shown


@dataclass
class Sequence:
    """What consecutive steps share."""

    model: Model
    ends_with_job: bool = True
    slider: Slider | None = None
    """The place in a sound that comes in several jobs."""
    last_used: float = 0.0


class Runner:
    """Owns the model, and the state of each open sequence."""

    def __init__(self, load_model: Callable[[], Model], limits: Limits) -> None:
        self._load_model, self._limits = load_model, limits
        self._model = load_model()
        self.description = self._model.describe()
        self._stateful, self._used = self.description.stateful, False
        # No runtime can save and restore state, so each sequence has a model of its own.
        self._sequences: dict[str, Sequence] = {}

    def use(self, model: Model) -> Model:
        """Run on another copy of a stateless model from now on, and return the one before."""
        before, self._model = self._model, model
        return before

    def run(self, inputs: Mapping[str, Array], options: Options) -> Mapping[str, Array]:
        """The outputs are valid until the next call."""
        signature, infer = options.signature, self._infer_afresh
        items = _items(inputs, signature)
        if not self._stateful:
            infer = self._model.infer
        elif options.sequence_id is not None:
            with self.steps(options) as sequence:
                return self.step(sequence, inputs, signature)
        elif self._sequences:
            self._forget_idle()
        if items == 1:
            return infer(inputs, signature.name)
        return self._each(infer, inputs, signature, items)

    def changing(self, change: Callable[[Tensors], Tensors]) -> "Runner":
        """A runner of the same model, which changes the inputs of each run."""
        self._used = True
        other = copy.copy(self)
        other._model, other._sequences = _Changing(self._model, change), {}
        other._load_model = lambda: _Changing(self._load_model(), change)
        return other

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
                parts[name].append(array.copy())
                size_bytes += array.nbytes
            if size_bytes > self._limits["max_tensor_bytes"]:
                raise Rejected(
                    Code.RESULT_TOO_LARGE,
                    f"the outputs of {item + 1} items already take {size_bytes} bytes: "
                    "send a smaller batch",
                )
        return {name: join(name, arrays) for name, arrays in parts.items()}

    @contextlib.contextmanager
    def steps(self, options: Options) -> Iterator[Sequence]:
        """The state for a job's steps: that of its sequence, or else a fresh one."""
        self._forget_idle()
        name = options.sequence_id
        if name is None or not self._stateful:
            if self._stateful and self._used:
                self._model.reset()
            self._used = True
            yield Sequence(self._model)
            return
        # Taken out while it runs: after a failure its state cannot be trusted.
        sequence = self._sequences.pop(name, None)
        if options.sequence_start:
            if len(self._sequences) >= self._limits["max_sequences"] and not options.sequence_end:
                raise Unavailable(
                    Code.OVERLOADED,
                    f"{len(self._sequences)} sequences are open, which is the limit: "
                    "end one with sequence_end",
                )
            sequence = Sequence(self._load_model())
        elif sequence is None:
            raise Rejected(
                Code.SEQUENCE_LOST,
                f"sequence {shown(name)} has no state here: it never started, has ended, was "
                f"idle for {self._limits['sequence_idle_s']:g} s, or its model failed or was "
                "replaced. Begin again with sequence_start",
            )
        sequence.ends_with_job = options.sequence_end
        yield sequence
        if not options.sequence_end:
            sequence.last_used = time.monotonic()
            self._sequences[name] = sequence

    def step(
        self, sequence: Sequence, inputs: Mapping[str, Array], signature: Signature
    ) -> Mapping[str, Array]:
        """The items of a batch are consecutive steps."""
        if (items := _items(inputs, signature)) != 1:
            return self._each(sequence.model.infer, inputs, signature, items)
        outputs = sequence.model.infer(inputs, signature.name)
        # They may lie in the memory of a model that is about to be freed.
        return {name: array.copy() for name, array in outputs.items()}

    def _forget_idle(self) -> None:
        oldest = time.monotonic() - self._limits["sequence_idle_s"]
        self._sequences = {name: s for name, s in self._sequences.items() if s.last_used > oldest}


class _Changing:
    """A model whose inputs pass through a function first."""

    def __init__(self, model: Model, change: Callable[[Tensors], Tensors]) -> None:
        self._model, self._change = model, change

    def describe(self) -> Description:
        return self._model.describe()

    def infer(self, inputs: Tensors, signature: str) -> Tensors:
        return self._model.infer(self._change(inputs), signature)

    def reset(self) -> None:
        self._model.reset()


def join(name: str, arrays: list[Array]) -> Array:
    """One output of several runs, along a first dimension that is added unless it is 1."""
    if len({array.shape for array in arrays}) > 1:
        raise bad_input(f"output {name} differs in shape between items: send them singly")
    return np.concatenate(arrays) if arrays[0].shape[:1] == (1,) else np.stack(arrays)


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
