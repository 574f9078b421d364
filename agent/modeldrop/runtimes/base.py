"""What every runtime offers to a worker: load, describe, infer, reset.

A runtime is the module of its name in this package, with an entry in `protocol.runtimes`. The
module has `load(source, threads)`, and may have `load_on_other_kernels(source)` and `preload()`.
"""

import contextlib
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.runtimes import RUNTIMES

Array = NDArray[Any]
Tensors = Mapping[str, Array]

# Open Inference Protocol names. BYTES is an object array whose elements are `bytes`.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


def datatype_of(dtype: np.dtype[Any]) -> str | None:
    """The protocol's name for a numpy type, or None where it has none."""
    return "BYTES" if dtype.kind in "SU" else _DATATYPES.get(dtype.newbyteorder("="))


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    shape: tuple[int, ...]
    """-1 marks a dimension that each job chooses."""
    scale: float | None = None
    """None unless the tensor is quantised."""
    zero_point: int = 0
    any_rank: ClassVar[bool] = False


class UnrankedSpec(TensorSpec):
    """A tensor whose file declares no shape, so that it takes any. Its `shape` is empty."""

    any_rank = True


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Description:
    signatures: tuple[Signature, ...]
    """The default one first. A model that declares none has one, named ""."""
    stateful: bool = False


@dataclass(frozen=True)
class Source:
    """What to load. Stored files are named by digest, so a path has no suffix to go by."""

    runtime: str
    files: Mapping[str, str]
    """Paths by role: `model`, and `params` where there is one."""
    declared: Mapping[str, Any] = field(default_factory=dict)
    """The recipe's `inputs` and `outputs` lists, for a file that does not describe itself."""


class Model(Protocol):
    def describe(self) -> Description: ...

    def infer(self, inputs: Mapping[str, Array], signature: str) -> Mapping[str, Array]:
        """Run once, on inputs that fit the description and may be read-only or unaligned.

        The outputs are valid until the next call. Raises Rejected(INFERENCE_FAILED).
        """

    def reset(self) -> None:
        """Forget all state, as if the model had just been loaded."""


def load(source: Source, threads: int) -> Model:
    """Raises Rejected(LOAD_FAILED) with the cause, or Unavailable(RUNTIME_MISSING)."""
    runtime = RUNTIMES.get(source.runtime)
    if runtime is None:
        raise Rejected(Code.UNSUPPORTED, f"there is no runtime named {source.runtime}")
    try:
        model: Model = importlib.import_module(f"modeldrop.runtimes.{source.runtime}").load(
            source, threads
        )
    except ImportError as error:
        raise Unavailable(
            Code.RUNTIME_MISSING, f"{runtime.title} cannot be imported ({error}): {runtime.install}"
        ) from error
    return model


def preload(runtime: str) -> None:
    """Import what the runtime can share with forked workers. It must start no thread."""
    with contextlib.suppress(ImportError):  # the worker reports that
        module = importlib.import_module(f"modeldrop.runtimes.{runtime}")
        getattr(module, "preload", lambda: None)()


def load_on_other_kernels(source: Source) -> Model | None:
    """A quantised model on a second set of kernels, which shows how another CPU may round.

    None for a float model, and where the runtime has no other kernels that can run it.
    """
    module = importlib.import_module(f"modeldrop.runtimes.{source.runtime}")
    try:
        model: Model | None = getattr(module, "load_on_other_kernels", lambda _: None)(source)
    except Rejected:
        return None
    return model
