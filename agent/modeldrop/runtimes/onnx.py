"""ONNX models on ONNX Runtime's CPU provider."""

import importlib
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modeldrop import system
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import (
    DTYPES,
    Array,
    Description,
    Signature,
    Source,
    TensorSpec,
    UnrankedSpec,
)

_DATATYPES = {f"tensor({name.lower()})": name for name in DTYPES} | {
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(string)": "BYTES",
}
# What ZipMap makes of a classifier's probabilities: for each item, a map from class to probability.
_CLASS_MAPS = ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")
_QUANTISERS = (b"QuantizeLinear", b"DynamicQuantizeLinear")
_FATAL_ONLY = 4
_LARGE_BYTES, _ENCODING_BYTES = 256 << 10, 64 << 20
_NO_MEMORY = re.compile("Failed to allocate memory|bad_alloc|bad allocation")


def load(source: Source, threads: int) -> "ONNXModel":
    return ONNXModel(source.files["model"], threads)


def load_on_other_kernels(source: Source) -> "ONNXModel | None":
    """A quantised model with no operators fused, which shows how far rounding moves it. Else None.

    The numbers are fields of ONNX's schema: graph, node and operator.
    """
    path = source.files["model"]
    with (
        Path(path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        try:
            used = {data[name] for name in _fields(data, slice(0, len(data)), 7, 1, 4)}
        except IndexError:  # ONNX Runtime's own format
            return None
    return None if used.isdisjoint(_QUANTISERS) else ONNXModel(path, 1, fused=False)


class ONNXModel:
    """ONNX Runtime's errors share no base class but Exception."""

    def __init__(self, path: str, threads: int, *, fused: bool = True) -> None:
        self._api, self._path = _import_runtime(), path
        options = self._options = self._api.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        if not fused:
            options.graph_optimization_level = self._api.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Threads may spin between operators, but not between jobs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session: Any = self._open()
        except Exception as error:
            cause = _tidy(error).replace(path, "the file")
            raise Rejected(
                Code.LOAD_FAILED, f"ONNX Runtime cannot load the model: {cause}"
            ) from None
        inputs = tuple(map(_spec, self._session.get_inputs()))
        if not all(spec.shape for spec in inputs):
            unranked = _unranked_inputs(path)
            inputs = tuple(
                UnrankedSpec(spec.name, spec.datatype, ()) if spec.name in unranked else spec
                for spec in inputs
            )
        outputs = tuple(
            TensorSpec(value.name, "FP32", (-1, -1)) if value.type in _CLASS_MAPS else _spec(value)
            for value in self._session.get_outputs()
        )
        self._signature = Signature("", inputs, outputs)
        self._output_names = [spec.name for spec in self._signature.outputs]

    def describe(self) -> Description:
        return Description((self._signature,))

    def infer(self, inputs: Mapping[str, Array], signature: str) -> Mapping[str, Array]:
        feed = {name: _to_runtime(name, array) for name, array in inputs.items()}
        outputs = self._run(feed)
        if outputs is None and self._options.enable_cpu_mem_arena:
            # The arena is faster, but grows by doubling and keeps what earlier shapes needed.
            self._options.enable_cpu_mem_arena = self._options.enable_mem_pattern = False
            system.unmap_freed_blocks()
            self._session = None
            outputs = self._run(feed)
        if outputs is None:
            raise MemoryError
        return dict(zip(self._output_names, outputs, strict=True))

    def reset(self) -> None:
        """An ONNX graph keeps nothing between runs."""

    def _open(self) -> Any:
        return self._api.InferenceSession(
            self._path, self._options, providers=["CPUExecutionProvider"], enable_fallback=False
        )

    def _run(self, feed: dict[str, Array]) -> list[Array] | None:
        """The outputs, or None for want of memory."""
        try:
            if self._session is None:
                self._session = self._open()
            outputs = list(map(_from_runtime, self._session.run(self._output_names, feed)))
            size_bytes = sum(output.nbytes for output in outputs)
            if size_bytes > _LARGE_BYTES and self._options.enable_cpu_mem_arena:
                # The arena may have taken the room that writing these as JSON needs.
                np.empty(min(16 * size_bytes, _ENCODING_BYTES), np.uint8)
            return outputs
        except Exception as error:
            if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
                return None
            raise Rejected(Code.INFERENCE_FAILED, f"the model failed: {_tidy(error)}") from None


def _import_runtime() -> Any:
    # Official builds report to Microsoft and store a device id. Only this variable stops that
    # before the first event; disable_telemetry_events() comes too late.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def _spec(value: Any) -> TensorSpec:
    if value.type not in _DATATYPES:
        raise Rejected(
            Code.LOAD_FAILED, f"{value.name} has the type {value.type}, which no job can carry"
        )
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
    return TensorSpec(value.name, _DATATYPES[value.type], shape)


def _unranked_inputs(path: str) -> set[str]:
    """ONNX Runtime reports them as scalars, and a device has no `onnx` package to ask.

    The numbers are fields of ONNX's schema: graph, input, name, type, tensor type and shape.
    """
    with (
        Path(path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        try:
            return {
                data[name].decode(errors="replace")
                for value in _fields(data, slice(0, len(data)), 7, 11)
                for name in _fields(data, value, 1)
                if not any(_fields(data, value, 2, 1, 2))
            }
        except IndexError:  # ONNX Runtime also loads a format of its own, which is no protobuf.
            return set()


def _fields(data: mmap.mmap, message: slice, number: int, *inner: int) -> Iterator[slice]:
    """Where the values of a protobuf field lie, or those of the fields `inner` within them."""
    at = message.start

    def varint() -> int:
        nonlocal at
        value = shift = 0
        while True:
            byte, at = int(data[at]), at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return int(value)

    while at < message.stop:
        field, wire_type = divmod(varint(), 8)
        size = {1: 8, 5: 4}.get(wire_type) or varint() * (wire_type == 2)
        value, at = slice(at, at + size), at + size
        if field == number:
            yield from _fields(data, value, *inner) if inner else [value]


def _to_runtime(name: str, array: Array) -> Array:
    if not array.dtype.hasobject:
        return array if array.flags.aligned else array.copy()
    try:
        return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError:
        raise Rejected(Code.BAD_INPUT, f"input {name} must hold UTF-8 text") from None


def _from_runtime(array: Array | list[dict[Any, float]]) -> Array:
    if isinstance(array, list):
        rows = [[item[key] for key in sorted(item)] for item in array]
        return np.array(rows, np.float32).reshape(len(rows), -1 if rows else 0)
    if not array.dtype.hasobject:
        return array
    return np.array([item.encode() for item in array.flat], object).reshape(array.shape)


def _tidy(error: Exception) -> str:
    """Without the status prefix, and without the C++ file and function that raised it."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(cc|h):\d+ (.*?\)( const)? |\w+ )", "", text)[:400]
