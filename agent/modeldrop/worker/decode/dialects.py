"""Rewrites other kinds of JSON as the `inputs` of an Open Inference Protocol request."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import Signature, TensorSpec
from modeldrop.worker import tensors
from modeldrop.worker.tensors import bad_input, described, shown

Entries = list[dict[str, Any]]


def from_instances(instances: Any, signature: Signature) -> Entries:
    """TF Serving's rows: each is the only input's value, or an object of values by input name."""
    if type(instances) is not list or not instances:
        raise bad_input("instances must be a list with one entry for each item")
    first = instances[0]
    # The model's own strings are never decoded, so for those, b64 stays an error.
    files = all(spec.datatype != "BYTES" for spec in signature.inputs)
    if type(first) is not dict or first.keys() == {"b64"}:
        return [_column(instances, files)]
    if any(type(row) is not dict or row.keys() != first.keys() for row in instances):
        raise bad_input("each of the instances must name the same inputs as the first")
    return [{"name": name} | _column([row[name] for row in instances], files) for name in first]


def _column(values: list[Any], files: bool) -> dict[str, Any]:
    if not files or not all(type(value) is dict and value.keys() == {"b64"} for value in values):
        return {"data": values}
    if len(values) > 1:
        raise bad_input("a job holds one file: send each of the instances as a job of its own")
    return {"datatype": "BYTES", "data": [values[0]["b64"]]}


class Fields:
    """The recipe's [fields]: the keys of a sensor's JSON that fill each input, in order."""

    def __init__(self, keys: Mapping[str, Sequence[str]], signature: Signature) -> None:
        takes = ", ".join(map(described, signature.inputs))
        if keys.keys() != {spec.name for spec in signature.inputs}:
            raise Rejected(
                Code.BAD_RECIPE, f"[fields] must list the keys for each input of the model: {takes}"
            )
        self._inputs = [(spec, keys[spec.name]) for spec in signature.inputs]
        for spec, names in self._inputs:
            # One key may hold a whole list.
            if len(names) != 1 and not tensors.can_take(spec, (len(names),)):
                raise Rejected(
                    Code.BAD_RECIPE,
                    f"[fields] lists {len(names)} keys for input {described(spec)}",
                )

    def entries(self, readings: Any) -> Entries:
        """Of one reading, or of a list of them: a batch, or the steps of a time series."""
        entries = []
        for spec, keys in self._inputs:
            if type(readings) is list:
                data = [_row(reading, keys, spec) for reading in readings]
            else:
                data = _row(readings, keys, spec)
            # A sensor's numbers are real values, not the stored numbers of a quantised input.
            datatype = "FP32" if spec.scale else spec.datatype
            entries.append({"name": spec.name, "datatype": datatype, "data": data})
        return entries


def _row(reading: Any, keys: Sequence[str], spec: TensorSpec) -> Any:
    values = [_value(reading, key, spec) for key in keys]
    return values[0] if len(values) == 1 and type(values[0]) is list else values


def _value(reading: Any, key: str, spec: TensorSpec) -> Any:
    """A key with dots also reaches into objects, as `ENERGY.Power` does in Tasmota's JSON."""
    value = reading
    for step in [key] if type(reading) is dict and key in reading else key.split("."):
        if type(value) is not dict or step not in value:
            raise bad_input(f"the job lacks the field {shown(key)}, which input {spec.name} needs")
        value = value[step]
    if spec.datatype == "BYTES":
        return value
    number = value
    if type(value) is str:
        with contextlib.suppress(ValueError):
            number = orjson.loads(value)
    if not isinstance(number, int | float | list):
        raise bad_input(f"field {shown(key)} is {shown(value)}, not a number")
    return number
