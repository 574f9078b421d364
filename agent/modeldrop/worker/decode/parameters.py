"""What a job asks for besides inference: its request parameters and its choice of outputs."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import orjson

from modeldrop.runtimes.base import Signature, TensorSpec
from modeldrop.worker.tensors import bad_input, shown

_MAX_SEQUENCE_ID = 256
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_SELECTING = ("threshold", "top_k", "labels")
_KNOWN = {
    *("binary_data_output", "dequantize", "signature", "timeout"),
    *("sequence_id", "sequence_start", "sequence_end", *_SELECTING),
}
_MAX_IGNORED = 16


class Selection(NamedTuple):
    """Which predictions a job wants. None leaves the recipe's choice."""

    threshold: float | None
    top_k: int | None
    labels: str | list[str | int] | None
    """Text is one label, or several with commas between them."""

    def given(self) -> tuple[str, ...]:
        return tuple(name for name, value in self._asdict().items() if value is not None)


class Options(NamedTuple):
    signature: Signature
    outputs: tuple[tuple[TensorSpec, bool], ...]
    """Each output to send, and whether as bytes."""
    outputs_named: bool = False
    dequantize: bool = False
    timeout_s: float | None = None
    sequence_id: str | None = None
    sequence_start: bool = False
    sequence_end: bool = False
    selection: Selection | None = None
    ignored: tuple[str, ...] = ()
    """The names of the parameters that have no effect."""
    given: Mapping[str, Any] = {}


def read_options(
    signatures: Mapping[str, Signature],
    properties: Mapping[str, str] | None = None,
    parameters: Any = None,
    outputs: Any = None,
    misplaced: Iterable[str] = (),
) -> Options:
    """The first signature is the default. `parameters` in the JSON outrank user properties.

    `misplaced` are the JSON's top keys, among which senders put parameters by mistake.
    """
    given = {**(properties or {}), **parameters_of(parameters, "the job")}
    name = given.get("signature", next(iter(signatures)))
    if not isinstance(name, str) or name not in signatures:
        known = ", ".join(signatures) or "none"
        raise bad_input(f"the model has no signature {shown(name)}: it has {known}")
    signature, binary = signatures[name], _flag(given, "binary_data_output")
    selection = Selection(
        _threshold(given.get("threshold")), _top_k(given.get("top_k")), _labels(given.get("labels"))
    )
    ignored = [name for name in given if name not in _KNOWN]
    ignored += [name for name in misplaced if name in _KNOWN and name not in given]
    options = Options(
        signature,
        _outputs(outputs, signature, binary),
        bool(outputs),
        _flag(given, "dequantize"),
        _timeout_s(given.get("timeout")),
        _sequence_id(given.get("sequence_id")),
        _flag(given, "sequence_start"),
        _flag(given, "sequence_end"),
        selection if selection.given() else None,
        tuple(name[:64] for name in ignored[:_MAX_IGNORED]),
        given,
    )
    if options.sequence_id is None and (options.sequence_start or options.sequence_end):
        raise bad_input("sequence_start and sequence_end need a sequence_id other than 0")
    return options


def parameters_of(parameters: Any, owner: str) -> dict[str, Any]:
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise bad_input(f"the parameters of {owner} must be an object, not {shown(parameters)}")
    return parameters


def _flag(given: Mapping[str, Any], name: str, default: bool = False) -> bool:
    value = given.get(name)
    if value is None:
        return default
    flag = _FLAGS.get(str(value).lower()) if isinstance(value, str | int) else None
    if flag is None:
        raise bad_input(f"parameter {name} must be true or false, not {shown(value)}")
    return flag


def _timeout_s(value: Any) -> float | None:
    """As in Triton, 0 is no timeout."""
    if value is None:
        return None
    try:
        if float(value) >= 0:
            return float(value) / 1e6 or None
    except (TypeError, ValueError):
        pass
    raise bad_input(f"parameter timeout must be a number of microseconds, not {shown(value)}")


def _parsed(value: Any) -> Any:
    """A user property is text, which may spell a number or a list."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return orjson.loads(value) if value.lstrip().startswith("[") else float(value)
    return value


def _threshold(value: Any) -> float | None:
    if value is None:
        return None
    if type(number := _parsed(value)) not in (int, float) or not math.isfinite(number):
        raise bad_input(f"parameter threshold must be a number, not {shown(value)}")
    return float(number)


def _top_k(value: Any) -> int | None:
    if value is None:
        return None
    if type(number := _parsed(value)) not in (int, float) or number < 1 or number % 1:
        raise bad_input(f"parameter top_k must be a whole number above 0, not {shown(value)}")
    return int(min(number, 2**31 - 1))


def _labels(value: Any) -> str | list[str | int] | None:
    labels = _parsed(value) if isinstance(value, str) and "[" in value else value
    if labels is None or (isinstance(labels, str) and labels.strip()):
        return labels
    labels = [labels] if type(labels) is int else labels
    if type(labels) is not list or not labels or set(map(type, labels)) - {str, int}:
        raise bad_input(f"parameter labels must list names or indexes, and is {shown(value)}")
    return labels


def _sequence_id(value: Any) -> str | None:
    if value in (None, 0, "", "0"):
        return None
    if type(value) not in (int, str) or len(str(value)) > _MAX_SEQUENCE_ID:
        raise bad_input(
            f"parameter sequence_id must be a whole number or up to {_MAX_SEQUENCE_ID} "
            f"characters, not {shown(value)}"
        )
    return str(value)


def _outputs(
    outputs: Any, signature: Signature, binary: bool
) -> tuple[tuple[TensorSpec, bool], ...]:
    if outputs in (None, []):
        return tuple((spec, binary) for spec in signature.outputs)
    if not isinstance(outputs, list) or not all(isinstance(entry, dict) for entry in outputs):
        raise bad_input('outputs must be a list of objects such as {"name": ...}')
    specs, chosen = {spec.name: spec for spec in signature.outputs}, {}
    for entry in outputs:
        name = entry.get("name")
        if not isinstance(name, str) or name not in specs:
            raise bad_input(f"the model has no output {shown(name)}: it has {', '.join(specs)}")
        parameters = parameters_of(entry.get("parameters"), f"output {name}")
        for extension in ("classification", "shared_memory_region"):
            if parameters.get(extension):
                raise bad_input(f"output {name} asks for {extension}, which is Triton's alone")
        chosen[name] = (specs[name], _flag(parameters, "binary_data", binary))
    return tuple(chosen.values())
