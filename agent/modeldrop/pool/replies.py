"""Checking a worker's replies. It runs code that we did not write, so it may send anything."""

import functools
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import TypeAdapter, create_model

from modeldrop.worker import ipc
from modeldrop.worker.ipc import Kind

_META_BYTES = 1 << 20
_TIMINGS_BYTES = 32 << 20
_TYPES: dict[int, Any] = {
    Kind.LOAD: ipc.Loaded,
    Kind.JOB: ipc.ResultInfo,
    Kind.TIME: ipc.Timed,
    Kind.CHECK: None,
    Kind.COMPARE: bool,
    Kind.RECORD: ipc.Recorded,
    Kind.JPEG: None,
    Kind.FAILED: ipc.Failure,
}


def max_bytes(request: Kind, limits: ipc.Limits) -> int:
    """The longest frame that can be an honest reply to a request of this kind."""
    if request in (Kind.JOB, Kind.JPEG):
        return _META_BYTES + limits["max_result_bytes"]
    if request == Kind.RECORD:
        return _META_BYTES + limits["max_tensor_bytes"]
    return _TIMINGS_BYTES if request == Kind.TIME else _META_BYTES


@functools.cache
def reader(request: int) -> Callable[[bytes], Any]:
    """Parses the meta value of a reply, and raises ValueError unless it has the agreed type."""
    kind = _TYPES[request]
    if not (isinstance(kind, type) and issubclass(kind, dict)):
        return TypeAdapter(kind).validator.validate_json
    # Before Python 3.12, pydantic does not take the standard library's TypedDict.
    fields: dict[str, Any] = {name: (hint, ...) for name, hint in get_type_hints(kind).items()}
    model = create_model(kind.__name__, **fields)
    return lambda packed: dict(model.model_validate_json(packed))
