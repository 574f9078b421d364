"""Compiled TVM libraries, on the Relax virtual machine.

`import tvm` would load the compiler, at four times the memory. Only its runtime library is loaded.
"""

import ctypes
import functools
import importlib.metadata
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import (
    DTYPES,
    Array,
    Description,
    Signature,
    Source,
    TensorSpec,
    datatype_of,
)
from modeldrop.runtimes.tvm_library import Header, read_header, tensor_spec, this_cpu

_CPU, _POOLED_ALLOCATOR, _BIG_CORES_FIRST = 1, 2, 1
_ALIGNMENT_BYTES = 64
# tvm_ffi raises whichever built-in exception the C++ side names.
_TVM_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, MemoryError)


def load(source: Source, threads: int) -> "TVMModel":
    return TVMModel(source, threads)


class TVMModel:
    _threads_in_force = 0

    def __init__(self, source: Source, threads: int) -> None:
        self._ffi, version = _import_runtime()
        self._threads = threads
        self._set_threads()
        path = Path(source.files["model"]).absolute()
        header = read_header(path, Code.LOAD_FAILED)
        _check_needs(header, version)
        try:
            self._vm = self._start(path)
            self._main = self._vm["main"]
            count = self._vm["get_function_arity"]("main")
            names = [str(self._vm["get_function_param_name"]("main", i)) for i in range(count)]
        except _TVM_ERRORS as error:
            raise Rejected(
                Code.LOAD_FAILED, f"TVM cannot load the library: {_tidy(error)}"
            ) from None
        params = self._read_params(source.files.get("params"), names)
        self._arguments = [params.get(name) for name in names]
        free = {name: i for i, name in enumerate(names) if name not in params}
        self._buffers: dict[str, Array] = {}
        self._batched: list[str] = []
        if header.description:
            self._description = header.description
            inputs = self._description.signatures[0].inputs
            self._slots = dict(zip((spec.name for spec in inputs), free.values(), strict=True))
            self._batched = [spec.name for spec in inputs if spec.shape[:1] == (-1,)]
        else:
            inputs = _declared_inputs(source.declared, list(free))
            by_name = {spec.name for spec in inputs} == set(free)
            given = (spec.name for spec in inputs)
            self._slots = free if by_name else dict(zip(given, free.values(), strict=True))
            outputs = self._discover_outputs(inputs, source.declared.get("outputs") or ())
            self._description = Description((Signature("", inputs, outputs),))
        self._output_names = [spec.name for spec in self._description.signatures[0].outputs]

    def describe(self) -> Description:
        return self._description

    def infer(self, inputs: Mapping[str, Array], signature: str) -> Mapping[str, Array]:
        try:
            sizes = {len(inputs[name]) for name in self._batched}
            outputs = self._run(inputs) if sizes <= {1} else self._run_each(inputs, sizes)
            return dict(zip(self._output_names, outputs, strict=True))
        except _TVM_ERRORS as error:
            raise Rejected(Code.INFERENCE_FAILED, f"the model failed: {_tidy(error)}") from None

    def reset(self) -> None:
        """A Relax function keeps nothing between calls."""

    def watch(self, observer: Callable[..., None]) -> None:
        """Have `observer(function, name, before, result, *arguments)` called around each step."""
        self._vm["set_instrument"](observer)

    def _start(self, path: Path) -> Any:
        # Asking for the loader by name spares the file a suffix.
        library = self._ffi.get_global_func("ffi.Module.load_from_file.so")(str(path), "so")
        vm = library["vm_load_executable"]()
        vm["vm_initialization"](_CPU, 0, _POOLED_ALLOCATOR)
        return vm

    def _read_params(self, path: str | None, names: list[str]) -> dict[str, Any]:
        if path is None:
            return {}
        try:
            stored = self._ffi.get_global_func("runtime.LoadParamsFromFile")(path)
        except _TVM_ERRORS as error:
            raise Rejected(
                Code.LOAD_FAILED,
                f"the parameter file is not one that TVM's save_param_dict wrote: {_tidy(error)}",
            ) from None
        params = {str(name): tensor for name, tensor in stored.items()}
        if params.keys().isdisjoint(names):
            raise Rejected(
                Code.LOAD_FAILED,
                f"the parameter file holds {_some(list(params))}, "
                f"and the library takes none of them: it takes {_some(names)}",
            )
        return params

    def _run(self, inputs: Mapping[str, Array]) -> list[Array]:
        if TVMModel._threads_in_force != self._threads:
            self._set_threads()
        for name, slot in self._slots.items():
            array, buffer = inputs[name], self._buffers.get(name)
            if buffer is None or buffer.shape != array.shape:
                buffer = self._buffers[name] = _aligned(array.shape, array.dtype.newbyteorder("="))
                self._arguments[slot] = self._ffi.from_dlpack(buffer)
            buffer[...] = array
        # The outputs are views of the machine's pool, which takes them back when they are dropped.
        return [np.from_dlpack(tensor) for tensor in self._tensors(self._main(*self._arguments))]

    def _run_each(self, inputs: Mapping[str, Array], sizes: set[int]) -> list[Array]:
        """modeldrop compiles for one item, and leaves the batch open if items are independent."""
        if len(sizes) > 1 or 0 in sizes:
            raise Rejected(
                Code.BAD_INPUT,
                f"{_some(self._batched)} must have one batch size above 0, not {sorted(sizes)}",
            )
        answers = []
        for item in range(*sizes):
            one = {name: inputs[name][item : item + 1] for name in self._batched}
            answers.append([output.copy() for output in self._run({**inputs, **one})])
        return [np.concatenate(parts) for parts in zip(*answers, strict=True)]

    def _tensors(self, result: Any) -> Iterator[Any]:
        if isinstance(result, self._ffi.Tensor):
            yield result
        else:
            for item in result:
                yield from self._tensors(item)

    def _set_threads(self) -> None:
        """The setting is the process's. The pool cannot grow past the first count above one."""
        os.environ["TVM_NUM_THREADS"] = str(self._threads)
        if self._threads > 1:
            self._ffi.get_global_func("runtime.config_threadpool")(_BIG_CORES_FIRST, self._threads)
        TVMModel._threads_in_force = self._threads

    def _discover_outputs(
        self, inputs: tuple[TensorSpec, ...], declared: Any
    ) -> tuple[TensorSpec, ...]:
        """A plain library tells its outputs only by running. Open sizes are tried at two values."""
        sizes = (1, 2) if any(-1 in spec.shape for spec in inputs) else (1,)
        try:
            runs = [self._run({spec.name: _zeros(spec, n) for spec in inputs}) for n in sizes]
        except _TVM_ERRORS as error:
            raise Rejected(
                Code.LOAD_FAILED,
                f"the library does not take the declared inputs and parameters: {_tidy(error)}",
            ) from None
        if declared and len(declared) != len(runs[0]):
            raise Rejected(
                Code.LOAD_FAILED,
                f"the recipe declares {len(declared)} outputs, and the library has {len(runs[0])}",
            )
        specs = []
        for index, (first, last) in enumerate(zip(runs[0], runs[-1], strict=True)):
            found = {
                "datatype": datatype_of(first.dtype),
                "shape": [
                    a if a == b else -1 for a, b in zip(first.shape, last.shape, strict=True)
                ],
            }
            stated = declared[index] if declared else {}
            specs.append(_declared_spec({"name": f"output_{index}", **stated, **found}))
        return tuple(specs)


@functools.cache
def _import_runtime() -> tuple[Any, str]:
    # Unless told, every process pins its threads to the same cores, and spins long after a job.
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "3000")
    distribution = importlib.metadata.distribution("apache-tvm")
    ffi = _import_without_torch("tvm_ffi")
    try:
        ctypes.CDLL(str(distribution.locate_file("tvm/lib/libtvm_runtime.so")), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise ImportError(str(error)) from error
    return ffi, distribution.version


def _import_without_torch(name: str) -> Any:
    """tvm_ffi loads PyTorch wherever that is installed, and may compile an extension for it."""
    modules: dict[str, Any] = sys.modules
    if "torch" in modules:
        return importlib.import_module(name)
    modules["torch"] = None
    try:
        return importlib.import_module(name)
    finally:
        del modules["torch"]


def _check_needs(header: Header, version: str) -> None:
    """Said here, the cause is plain. Left to the library, it would be a crash."""
    arch, features = this_cpu()
    if header.arch != arch:
        problem = f"is built for {header.arch} and this is {arch}"
    elif missing := sorted(set(header.cpu_features) - features):
        problem = f"needs {', '.join(missing)}, which this CPU lacks"
    elif header.tvm_version and not f"{version}.".startswith(f"{header.tvm_version}."):
        problem = f"is built for TVM {header.tvm_version} and this is {version}"
    else:
        return
    raise Rejected(Code.LOAD_FAILED, f"the library {problem}: recompile it for this device")


def _declared_inputs(declared: Mapping[str, Any], names: list[str]) -> tuple[TensorSpec, ...]:
    inputs = tuple(_declared_spec(fields) for fields in declared.get("inputs") or ())
    if len({spec.name for spec in inputs}) != len(inputs) or len(inputs) != len(names):
        raise Rejected(
            Code.LOAD_FAILED,
            f"the library takes {_some(names)}, and the recipe's `inputs` declare "
            f"{_some([spec.name for spec in inputs])}: give each input a name, datatype and shape "
            "there, and push separate weights with --params",
        )
    return inputs


def _declared_spec(fields: Any) -> TensorSpec:
    try:
        return tensor_spec(fields)
    except (KeyError, TypeError, ValueError):
        raise Rejected(
            Code.LOAD_FAILED,
            f"a declared tensor needs a name, a numeric datatype (FP32...) and a shape: {fields}",
        ) from None


def _zeros(spec: TensorSpec, open_size: int) -> Array:
    return np.zeros([open_size if n == -1 else n for n in spec.shape], DTYPES[spec.datatype])


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return ", ".join(names[:6]) + more or "nothing"


def _tidy(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
