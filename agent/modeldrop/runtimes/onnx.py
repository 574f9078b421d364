"""ONNX models on ONNX Runtime's CPU provider."""

import importlib
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import DTYPES, Array, Description, Signature, Source, TensorSpec

_DATATYPES = {f"tensor({name.lower()})": name for name in DTYPES} | {
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(string)": "BYTES",
}
_FATAL_ONLY = 4


def load(source: Source, threads: int) -> "ONNXModel":
    return ONNXModel(source.files["model"], threads)


class ONNXModel:
    """ONNX Runtime's errors share no base class but Exception."""

    def __init__(self, path: str, threads: int) -> None:
        api = _import_runtime()
        options = api.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        # Threads may spin between operators, but not between jobs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = api.InferenceSession(
                path, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            cause = _tidy(error).replace(path, "the file")
            raise Rejected(
                Code.LOAD_FAILED, f"ONNX Runtime cannot load the model: {cause}"
            ) from None
        self._signature = Signature(
            "",
            tuple(map(_spec, self._session.get_inputs())),
            tuple(map(_spec, self._session.get_outputs())),
        )
        self._output_names = [spec.name for spec in self._signature.outputs]

    def describe(self) -> Description:
        return Description((self._signature,))

    def infer(self, inputs: Mapping[str, Array], signature: str) -> Mapping[str, Array]:
        feed = {name: _to_runtime(name, array) for name, array in inputs.items()}
        try:
            outputs = self._session.run(self._output_names, feed)
        except Exception as error:
            raise Rejected(Code.INFERENCE_FAILED, f"the model failed: {_tidy(error)}") from None
        return dict(zip(self._output_names, map(_from_runtime, outputs), strict=True))

    def reset(self) -> None:
        """An ONNX graph keeps nothing between runs."""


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


def _to_runtime(name: str, array: Array) -> Array:
    if not array.dtype.hasobject:
        return array if array.flags.aligned else array.copy()
    try:
        return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError:
        raise Rejected(Code.BAD_INPUT, f"input {name} must hold UTF-8 text") from None


def _from_runtime(array: Array) -> Array:
    if not array.dtype.hasobject:
        return array
    return np.array([item.encode() for item in array.flat], object).reshape(array.shape)


def _tidy(error: Exception) -> str:
    """Without the status prefix, and without the C++ file and function that raised it."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(cc|h):\d+ (.*?\)( const)? |\w+ )", "", text)[:400]
