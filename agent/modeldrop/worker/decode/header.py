"""The JSON of an Open Inference Protocol request, without its id and its values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import DTYPES, Array, Signature, TensorSpec, UnrankedSpec
from modeldrop.worker import tensors
from modeldrop.worker.decode.parameters import Options, parameters_of
from modeldrop.worker.tensors import Shape, bad_input, described, shown


class Input(NamedTuple):
    spec: TensorSpec
    datatype: str
    shape: Shape | None
    binary_bytes: int | None


@dataclass(slots=True)
class Header:
    """What most jobs share with the one before, and so need not have checked again.

    For a binary request it also keeps the last one's bytes up to the tensors. A job that repeats
    those is not parsed at all.
    """

    document: dict[str, Any]
    parameters: Mapping[str, str] | None
    """The user properties, apart from the length of the JSON."""
    options: Options
    inputs: list[Input]
    binary_bytes: int
    text: bytes = b"{}"
    id: str | None = None
    properties: Mapping[str, str] | None = None
    job_bytes: int = -1
    """-1 unless the last job's tensors could be used where they lay."""
    places: list[tuple[str, Shape, np.dtype[Any], int]] = field(default_factory=list)

    def remember_places(self, payload: bytes, inputs: Mapping[str, Array]) -> None:
        """`inputs` are in the order of their bytes."""
        self.places, at = [], len(self.text)
        for name, array in inputs.items():
            if id(array.base) != id(payload):
                return
            self.places.append((name, array.shape, array.dtype, at))
            at += array.nbytes
        self.job_bytes = len(payload)


def read_inputs(
    entries: list[dict[str, Any]], signature: Signature | None, limit_bytes: int
) -> list[Input]:
    """With no `signature`, the tensors are for the user's code, and any will do."""
    names = [entry.get("name") for entry in entries]
    if signature is None:
        specs = [as_sent(entry.get("name"), entry.get("datatype")) for entry in entries]
    else:
        takes = signature.inputs
        # A file in a string is not the model's tensor, so it may go by any name.
        if len(entries) == len(takes) == 1 and entries[0].get("datatype") == "BYTES":
            names = names if takes[0].datatype == "BYTES" else [None]
        specs = specs_for(signature, names)
    inputs = list(map(_read_input, entries, specs))
    tensors.check_size(
        sum(math.prod(i.shape or ()) * DTYPES[i.spec.datatype].itemsize for i in inputs),
        limit_bytes,
    )
    return inputs


def as_sent(name: Any, datatype: Any) -> TensorSpec:
    known = isinstance(datatype, str) and datatype in DTYPES
    return UnrankedSpec(
        name if isinstance(name, str) else "input", datatype if known else "FP64", ()
    )


def specs_for(signature: Signature, names: Sequence[Any]) -> list[TensorSpec]:
    """The inputs in the job's order. A single one needs no name; `arr_0` is numpy's lack of one."""
    specs = {spec.name: spec for spec in signature.inputs}
    if len(names) == len(specs) == 1 and names[0] in (None, "arr_0"):
        return list(signature.inputs)
    takes = ", ".join(map(described, signature.inputs))
    for position, name in enumerate(names):
        if not isinstance(name, str) or name not in specs:
            raise bad_input(f"the model has no input {shown(name)}: it takes {takes}")
        if name in names[:position]:
            raise bad_input(f"input {name} is given twice")
    if missing := [name for name in specs if name not in names]:
        raise bad_input(f"input {missing[0]} is missing: the model takes {takes}")
    return [specs[name] for name in names]


def _read_input(entry: dict[str, Any], spec: TensorSpec) -> Input:
    name, shape = spec.name, entry.get("shape")
    datatype = entry.get("datatype", None if spec.scale else spec.datatype)
    if datatype is None:
        raise bad_input(
            f"input {name} is quantised, so the job must give its datatype: "
            f"{spec.datatype} for the stored numbers, or FP32 for real ones"
        )
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise bad_input(f"input {described(spec)} has the unknown datatype {shown(datatype)}")
    if shape is not None:
        listed = type(shape) is list and len(shape) <= tensors.MAX_RANK
        if not listed or not all(
            type(size) in (int, float) and size % 1 == 0 <= size for size in shape
        ):
            raise bad_input(
                f"the shape of input {described(spec)} must be a list of up to "
                f"{tensors.MAX_RANK} whole numbers above 0, or 0 for an empty tensor"
            )
        shape = tuple(map(int, shape))
        if max(shape, default=0) >= 2**31 or math.prod(filter(None, shape)) >= 2**56:
            raise Rejected(
                Code.TOO_LARGE,
                f"input {described(spec)} has a size of 2**31 or more, or too many values",
            )
    size = parameters_of(entry.get("parameters"), f"input {name}").get("binary_data_size")
    if size is not None:
        if shape is None or type(size) is not int or size < 0:
            raise bad_input(f"input {name} needs a shape and a whole number as binary_data_size")
        needed = math.prod(shape) * DTYPES[datatype].itemsize
        if datatype != "BYTES" and size != needed:
            raise bad_input(
                f"input {name} has a binary_data_size of {size}, and {datatype} {list(shape)} "
                f"needs {needed}"
            )
    return Input(spec, datatype, shape, size)
