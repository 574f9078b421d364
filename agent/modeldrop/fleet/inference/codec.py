"""Jobs as a client writes them, and results as it reads them."""

import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected, error_for
from modeldrop.runtimes.base import DTYPES, Array, datatype_of
from modeldrop.worker import tensors
from modeldrop.worker.ipc import HEADER_LENGTH

Input = Array | Mapping[str, Any] | bytes | str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """A device's answer to one job."""

    id: str
    model_name: str
    model_version: str
    outputs: dict[str, Array]
    """By name. Empty for a picture or a sound that has predictions."""
    predictions: list[dict[str, Any]]
    """Best first. Empty unless the release's recipe names a task. A box may have `then`."""
    parameters: dict[str, Any]
    """`device`, `release`, `runtime`, `time`, `queue_ms` and `infer_ms`."""
    response: dict[str, Any]
    """The JSON as it came."""


def encode(job: Input, parameters: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    """The payload, and the user properties for parameters that it has no room for."""
    parameters = {k: v.item() if isinstance(v, np.generic) else v for k, v in parameters.items()}
    if isinstance(job, Mapping):
        return _named(job, parameters), {}
    if isinstance(job, np.ndarray):
        if job.dtype.kind == "O":
            raise Rejected(Code.BAD_INPUT, "send an array of objects by name: {'input': array}")
        buffer = io.BytesIO()
        np.save(buffer, job, allow_pickle=False)
        payload = buffer.getvalue()
    elif isinstance(job, bytes | bytearray | memoryview):
        payload = bytes(job)
    elif isinstance(job, str | os.PathLike):
        try:
            payload = Path(job).read_bytes()
        except OSError as error:
            raise Rejected(Code.BAD_INPUT, f"cannot read {job}: {error.strerror}") from None
    else:
        raise TypeError(f"a job is an array, arrays by name, bytes or a path, not {type(job)}")
    return payload, {k: v if isinstance(v, str) else json.dumps(v) for k, v in parameters.items()}


def _named(arrays: Mapping[str, Any], parameters: Mapping[str, Any]) -> bytes:
    inputs, bodies = [], []
    for name, value in arrays.items():
        array = np.asarray(value)
        datatype = datatype_of(array.dtype)
        if datatype is None:
            raise Rejected(Code.BAD_INPUT, f"input {name} is {array.dtype}, which no model takes")
        body = tensors.to_bytes(array)
        bodies.append(body)
        size = {"binary_data_size": len(body)}
        inputs.append(
            {"name": name, "shape": array.shape, "datatype": datatype, "parameters": size}
        )
    header = {"parameters": {"binary_data_output": True, **parameters}, "inputs": inputs}
    return b"".join([json.dumps(header).encode(), *bodies])


def decode(payload: bytes, user: Mapping[str, str]) -> Result:
    """Raises the device's error, if that is what it sent."""
    try:
        # Latin-1 keeps one character to a byte, so the object's end is a place in the payload.
        length = int(user.get(HEADER_LENGTH, 0))
        length = length or json.JSONDecoder().raw_decode(payload.decode("latin-1"))[1]
        response, body = json.loads(payload[:length]), io.BytesIO(payload[length:])
        if "error" in response:
            raise error_for(str(response["code"]), str(response["error"]))
        return Result(
            response["id"],
            response["model_name"],
            response["model_version"],
            {output["name"]: _tensor(output, body) for output in response["outputs"]},
            list(response.get("predictions", [])),
            dict(response.get("parameters", {})),
            response,
        )
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise Rejected(Code.MALFORMED, f"the answer is not a result: {error!r:.200}") from None


def _tensor(output: Mapping[str, Any], body: io.BytesIO) -> Array:
    dtype, size = DTYPES[output["datatype"]], output.get("parameters", {}).get("binary_data_size")
    if size is None:
        data = output["data"]
        if dtype.kind == "O":
            data = [item.encode(errors="surrogateescape") for item in data]
        return np.array(data, dtype).reshape(output["shape"])
    raw, shape = bytearray(body.read(size)), tuple(output["shape"])
    try:
        return tensors.from_bytes(raw, output["datatype"], shape, output["name"])
    except Rejected:
        raise ValueError(f"the strings of output {output['name']} are damaged") from None
