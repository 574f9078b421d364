"""Fills the inputs that no job sends: those in the recipe's [constants] and [state]."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.recipe import Recipe
from modeldrop.runtimes.base import DTYPES, Array, Description, Model, Tensors, TensorSpec
from modeldrop.worker import tensors
from modeldrop.worker.tensors import described, shown

_SAMPLE_RATE = re.compile(r"(audio_?)?(sr|(sampl(e|ing)_?)?rate)(:0)?", re.IGNORECASE)


def bound(load_model: Callable[[], Model], recipe: Recipe) -> Callable[[], Model]:
    """A loader of models that show only the inputs and outputs that are left to a job."""
    if not (recipe.state or recipe.constants or recipe.sound):
        return load_model
    shared: Model | None = None

    def load() -> Model:
        nonlocal shared
        model = shared or load_model()
        # The state of each sequence is outside such a model, so one copy serves them all.
        shared = None if model.describe().stateful else model
        return _BoundModel(model, recipe)

    return load


class _BoundModel:
    """Owns the values of the state inputs, between one run and the next."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self._model, inner = model, model.describe()
        default = next((s for s in inner.signatures if s.name == recipe.signature), None)
        signature = default or inner.signatures[0]
        self._signature, self._sources = signature.name, recipe.state or {}
        self._inputs = {spec.name: spec for spec in signature.inputs}
        self._outputs = {spec.name: spec for spec in signature.outputs}
        constants = dict(recipe.constants or {})
        for spec in signature.inputs if recipe.sound and len(signature.inputs) > 1 else ():
            is_one_number = math.prod(spec.shape) == 1 and spec.name not in self._sources
            if recipe.sound and is_one_number and _SAMPLE_RATE.fullmatch(spec.name):
                constants.setdefault(spec.name, recipe.sound.rate)
        self._start = {name: self._zeros(name, source) for name, source in self._sources.items()}
        self._start |= {name: self._constant(name, value) for name, value in constants.items()}
        self._fixed = dict(self._start)

        inputs = [spec for spec in signature.inputs if spec.name not in self._start]
        outputs = [spec for spec in signature.outputs if spec.name not in self._sources.values()]
        if self._sources:
            # The state is that of one item, so the items of a batch are consecutive steps.
            inputs = [
                replace(spec, shape=(1, *spec.shape[1:]))
                if len(spec.shape) > 1 and spec.shape[0] == -1
                else spec
                for spec in inputs
            ]
        # A model whose only output is its state still answers with it.
        left = replace(signature, inputs=tuple(inputs), outputs=tuple(outputs or signature.outputs))
        self._shown = [spec.name for spec in left.outputs]
        self._description = Description(
            tuple(left if each is signature else each for each in inner.signatures),
            inner.stateful or bool(self._sources),
        )

    def describe(self) -> Description:
        return self._description

    def infer(self, inputs: Tensors, signature: str) -> Tensors:
        if signature != self._signature:
            return self._model.infer(inputs, signature)
        outputs = self._model.infer({**inputs, **self._fixed}, signature)
        for name, source in self._sources.items():
            spec, given, value = self._inputs[name], self._outputs[source], outputs[source]
            if (spec.scale, spec.zero_point) != (given.scale, given.zero_point):
                value = tensors.dequantize(value, given)
            try:
                self._fixed[name] = tensors.fit(value.copy(), spec)
            except Rejected as error:
                message = f"output {source} cannot be fed back: {error}"
                raise Rejected(Code.INFERENCE_FAILED, message) from None
        return {name: outputs[name] for name in self._shown}

    def reset(self) -> None:
        self._model.reset()
        self._fixed = dict(self._start)

    def _zeros(self, name: str, source: str) -> Array:
        spec = _named(self._inputs, name, "state", "input")
        given = _named(self._outputs, source, "state", "output")
        shape = tensors.smallest(spec.shape)
        known = given.shape and -1 not in given.shape + spec.shape
        if spec.datatype != given.datatype or (
            known and math.prod(given.shape) != math.prod(shape)
        ):
            raise Rejected(
                Code.BAD_RECIPE,
                f"in [state], output {described(given)} does not fit input {described(spec)}",
            )
        return np.full(shape, spec.zero_point, DTYPES[spec.datatype])

    def _constant(self, name: str, value: Any) -> Array:
        spec = _named(self._inputs, name, "constants", "input")
        try:
            array = tensors.from_json(value, "FP32" if spec.scale else spec.datatype, None, name)
            if not array.ndim:
                array = np.full(tensors.smallest(spec.shape), array, array.dtype)
            return tensors.fit(array, spec)
        except Rejected as error:
            raise Rejected(Code.BAD_RECIPE, f"in [constants], {error}") from None


def _named(specs: dict[str, TensorSpec], name: str, table: str, role: str) -> TensorSpec:
    if name not in specs:
        raise Rejected(
            Code.BAD_RECIPE,
            f"[{table}] names the {role} {shown(name)}, and the model has "
            f"{', '.join(map(described, specs.values()))}",
        )
    return specs[name]
