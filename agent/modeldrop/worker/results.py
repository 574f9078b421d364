"""Writes a result, ready to publish."""

from collections.abc import Mapping
from typing import Any

import orjson

from modeldrop.protocol.clock import wall_time
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import Array
from modeldrop.worker import tensors
from modeldrop.worker.decode.request import DecodedRequest
from modeldrop.worker.ipc import Load

_LARGE_BYTES = 256 * 1024
_BYTES_PER_VALUE = 48


class Encoder:
    def __init__(self, load: Load) -> None:
        self._name, self._version = load["model_name"], load["model_version"]
        self._origin = {
            "device": load["device"],
            "release": load["release"],
            "runtime": load["runtime"],
        }
        self._limit_bytes = load["limits"]["max_result_bytes"]

    def encode(
        self,
        job: DecodedRequest,
        job_id: str,
        outputs: Mapping[str, Array],
        answer: Mapping[str, Any] | None,
        parameters: dict[str, Any],
    ) -> tuple[bytes, int]:
        """The payload, and the length of its JSON if bytes follow that."""
        entries: list[dict[str, Any]] = []
        binary: list[Any] = []
        options, least_bytes = job.options, 0
        if answer is None or not job.from_file or options.outputs_named:
            for spec, as_bytes in options.outputs:
                array = outputs[spec.name]
                entry: dict[str, Any] = {
                    "name": spec.name,
                    "datatype": spec.datatype,
                    "shape": array.shape,
                }
                extras: dict[str, Any] = {}
                if spec.scale and options.dequantize:
                    array, entry["datatype"] = tensors.dequantize(array, spec), "FP32"
                elif spec.scale:
                    extras = {"scale": spec.scale, "zero_point": spec.zero_point}
                least_bytes += array.nbytes if as_bytes else 2 * array.size
                if least_bytes > self._limit_bytes and spec.datatype != "BYTES":
                    raise self._too_large(least_bytes)
                if as_bytes:
                    data = tensors.to_bytes(array) if array.dtype.hasobject else array.tobytes()
                    extras["binary_data_size"] = len(data)
                    binary.append(data)
                if extras:
                    entry["parameters"] = extras
                if not as_bytes:
                    entry["data"] = _values(array, spec.name)
                entries.append(entry)
        parameters["time"] = wall_time()
        result: dict[str, Any] = {
            "id": job_id,
            "model_name": self._name,
            "model_version": self._version,
        }
        if answer:
            result |= answer
        result["outputs"], result["parameters"] = entries, self._origin | parameters
        if least_bytes > _LARGE_BYTES:
            # orjson crashes if memory runs out, and reserves room for each number at its longest.
            values = sum(len(entry.get("data", ())) for entry in entries)
            tensors.require_memory(_BYTES_PER_VALUE * values)
        # orjson writes NaN and the infinities as null, so any parser can read the result.
        header = orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)
        payload = b"".join([header, *binary]) if binary else header
        if len(payload) > self._limit_bytes:
            raise self._too_large(len(payload))
        return payload, len(header) if binary else 0

    def _too_large(self, size_bytes: int) -> Rejected:
        return Rejected(
            Code.RESULT_TOO_LARGE,
            f"the result takes at least {size_bytes} bytes and the limit is {self._limit_bytes}: "
            "ask for fewer outputs, or set binary_data_output",
        )


def _values(array: Array, name: str) -> Any:
    if not array.dtype.hasobject:
        return array.ravel() if array.size else []
    try:
        return [item.decode() for item in array.ravel().tolist()]
    except UnicodeDecodeError:
        raise tensors.bad_input(
            f"output {name} is not UTF-8 text, so JSON cannot carry it: set binary_data_output"
        ) from None
