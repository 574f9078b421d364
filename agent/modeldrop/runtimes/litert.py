"""TFLite models on LiteRT, or on tflite-runtime where that is what is installed."""

import importlib
import importlib.util
import mmap
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import (
    Array,
    Description,
    Signature,
    Source,
    TensorSpec,
    UnrankedSpec,
    datatype_of,
)
from modeldrop.runtimes.flatbuffer import Table

_MAX_COMPLAINTS = 64 * 1024
_VAR_HANDLE = 142
_NARROW_TYPES = (3, 7, 9, 17)  # UINT8, INT16, INT8, INT4
_ACCELERATORS = {"edgetpu-custom-op": "a Coral Edge TPU", "ethos-u": "an Arm Ethos-U"}


class _Traits(NamedTuple):
    variables: bool
    resources: bool
    quantized: bool
    custom_operators: list[str]
    unranked: set[tuple[int, int]]
    """The subgraph and index of each input that declares no shape."""


class _Graph(NamedTuple):
    """One signature's subgraph, with its tensor indexes by name."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    shapes: dict[str, tuple[int, ...]]
    """What the inputs are allocated for at present."""


def load(source: Source, threads: int) -> "LiteRTModel":
    return LiteRTModel(source.files["model"], threads, "AUTO")


def load_on_other_kernels(source: Source) -> "LiteRTModel | None":
    """A quantised model without XNNPACK, which shows how another CPU may round. Else None."""
    path = source.files["model"]
    if not _read_traits(path).quantized:
        return None
    return LiteRTModel(path, 1, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")


class LiteRTModel:
    def __init__(self, path: str, threads: int, kernels: str) -> None:
        self._api = _import_interpreter()
        self._path, self._threads, self._kernels = path, threads, kernels
        self._traits = _read_traits(path)
        self._complaints = ""
        try:
            self._open()
            signatures = tuple(
                Signature(name, self._specs(graph, graph.inputs), self._specs(graph, graph.outputs))
                for name, graph in self._graphs.items()
            )
        except (ValueError, RuntimeError) as error:
            raise Rejected(Code.LOAD_FAILED, _explain(error)) from None
        self._description = Description(
            signatures, stateful=self._traits.variables or self._traits.resources
        )

    def describe(self) -> Description:
        return self._description

    def infer(self, inputs: Mapping[str, Array], signature: str) -> Mapping[str, Array]:
        subgraph, input_indexes, output_indexes, shapes = self._graphs[signature]
        for name, shape in shapes.items():
            if inputs[name].shape != shape:
                self._resize(signature, inputs)
                break
        # The public SignatureRunner would resize and allocate on every call.
        native = self._native
        try:
            for name, index in input_indexes.items():
                if (array := inputs[name]).dtype.char == "H":
                    # tflite-runtime 2.14 runs UINT16, but its SetTensor does not know the type.
                    native.tensor(native, index, subgraph)[...] = array
                else:
                    native.SetTensor(index, array, subgraph)
            native.Invoke(subgraph)
            return {name: native.GetTensor(i, subgraph) for name, i in output_indexes.items()}
        except (ValueError, RuntimeError) as error:
            # LiteRT keeps every complaint, and repeats them all before each new one.
            cause = str(error).removeprefix(self._complaints) or str(error)
            self._complaints = str(error)
            if len(self._complaints) > _MAX_COMPLAINTS:
                self._open()
            raise Rejected(Code.INFERENCE_FAILED, f"the model failed: {_tidy(cause)}") from None

    def reset(self) -> None:
        # reset_all_variables() reaches neither resource variables nor other subgraphs.
        if self._traits.resources or (self._traits.variables and len(self._graphs) > 1):
            self._open()
        elif self._traits.variables:
            self._interpreter.reset_all_variables()

    def _open(self) -> None:
        # The old interpreter goes first, so that two never share the memory.
        self._interpreter: Any = None
        self._native: Any = None
        self._complaints, self._is_resized = "", False
        self._interpreter = self._api.Interpreter(
            model_path=self._path,
            num_threads=self._threads,
            experimental_op_resolver_type=self._api.OpResolverType[self._kernels],
        )
        # tflite-runtime brings in XNNPACK only here, and not when one subgraph is allocated.
        self._interpreter.allocate_tensors()
        # The call above refuses to run while anything else holds the native interpreter.
        native = self._native = self._interpreter._interpreter
        self._graphs: dict[str, _Graph] = {}
        declared = native.GetSignatureDefs()
        for name in sorted(declared, key=lambda name: name != "serving_default"):
            index = native.GetSubgraphIndexFromSignature(name)
            self._graphs[name] = _Graph(
                index, declared[name]["inputs"], declared[name]["outputs"], {}
            )
        if not declared:
            inputs = self._name(native.InputIndices(), "input")
            self._graphs[""] = _Graph(0, inputs, self._name(native.OutputIndices(), "output"), {})
        for graph in self._graphs.values():
            native.AllocateTensors(graph.subgraph)
            for name, index in graph.inputs.items():
                graph.shapes[name] = tuple(native.TensorSize(index, graph.subgraph).tolist())

    def _name(self, indexes: Array, role: str) -> dict[str, int]:
        named: dict[str, int] = {}
        for position, index in enumerate(indexes.tolist()):
            name = self._native.TensorName(index, 0)
            named[name if name and name not in named else f"{role}_{position}"] = index
        return named

    def _specs(self, graph: _Graph, indexes: dict[str, int]) -> tuple[TensorSpec, ...]:
        specs = []
        for name, index in indexes.items():
            details = self._interpreter._get_tensor_details(index, graph.subgraph)
            dtype = np.dtype(details["dtype"])
            datatype = datatype_of(dtype)
            if datatype is None:
                raise ValueError(f"tensor {name} has the type {dtype}, which no job can carry")
            scale, zero_point = details["quantization"]
            shape = tuple(details["shape_signature"].tolist())
            if scale and dtype.kind in "iu":
                specs.append(TensorSpec(name, datatype, shape, float(scale), int(zero_point)))
            elif (graph.subgraph, index) in self._traits.unranked:
                specs.append(UnrankedSpec(name, datatype, shape))
            else:
                specs.append(TensorSpec(name, datatype, shape))
        return tuple(specs)

    def _resize(self, signature: str, inputs: Mapping[str, Array]) -> None:
        graph, was_resized, self._is_resized = self._graphs[signature], self._is_resized, True
        try:
            for name, index in graph.inputs.items():
                shape = graph.shapes[name] = inputs[name].shape
                self._native.ResizeInputTensor(
                    index, np.array(shape, np.int32), False, graph.subgraph
                )
            self._native.AllocateTensors(graph.subgraph)
        except (ValueError, RuntimeError) as error:
            # A delegate that failed to prepare stays broken.
            self._open()
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
            if "XNNPack" in str(error):
                # It gives no cause, and allocates before it frees what earlier shapes needed.
                if was_resized and not self._description.stateful:
                    return self._resize(signature, inputs)
                shapes += ", or the device lacks the memory for them"
            raise Rejected(
                Code.BAD_INPUT, f"the model cannot take the shapes {shapes}: {_tidy(error)}"
            ) from None
        return None


def preload() -> None:
    _import_interpreter()


def _import_interpreter() -> Any:
    if importlib.util.find_spec("ai_edge_litert") or not importlib.util.find_spec("tflite_runtime"):
        return importlib.import_module("ai_edge_litert.interpreter")
    if not np.__version__.startswith("1."):
        raise ImportError(f"tflite-runtime needs numpy 1, and this is numpy {np.__version__}")
    return importlib.import_module("tflite_runtime.interpreter")


def _read_traits(path: str) -> _Traits:
    """What the interpreter does not tell. The numbers are fields of TFLite's schema."""
    try:
        with Path(path).open("rb") as file:
            if file.read(8)[4:] != b"TFL3":
                raise Rejected(Code.LOAD_FAILED, "the file is not a TFLite model (no TFL3 mark)")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                model = Table.root(data)
                codes = model.tables(1)
                tensors = [tensor for graph in model.tables(2) for tensor in graph.tables(0)]
                traits = _Traits(
                    any(tensor.number(5, "?") for tensor in tensors),
                    any(code.number(3, "i") == _VAR_HANDLE for code in codes),
                    any(tensor.number(1, "b") in _NARROW_TYPES for tensor in tensors),
                    [name for code in codes if (name := code.text(1))],
                    # Older converters never set has_rank, and their empty shapes are scalars.
                    _unranked(model) if any(t.number(8, "?") for t in tensors) else set(),
                )
    except OSError as error:
        raise Rejected(Code.LOAD_FAILED, f"the model cannot be read: {error.strerror}") from None
    except struct.error:
        raise Rejected(Code.LOAD_FAILED, "the TFLite file is cut short or damaged") from None
    # Some builds meet a Flex operator only when a job reaches it.
    if flex := [name for name in traits.custom_operators if name.startswith("Flex")]:
        raise Rejected(
            Code.LOAD_FAILED,
            f"the model needs TensorFlow itself for {', '.join(flex)}: "
            "convert it with built-in operators only",
        )
    return traits


def _unranked(model: Table) -> set[tuple[int, int]]:
    found = set()
    for subgraph, graph in enumerate(model.tables(2)):
        inputs = graph.numbers(1, "i")
        for index, tensor in enumerate(graph.tables(0)):
            if index in inputs and not (tensor.numbers(0, "i") or tensor.number(8, "?")):
                found.add((subgraph, index))
    return found


def _explain(error: Exception) -> str:
    if found := re.search(r"unresolved custom op: (\S+?)\.?(\s|$)", str(error)):
        operator = found[1]
        if operator in _ACCELERATORS:
            return (
                f"the model is compiled for {_ACCELERATORS[operator]} (operator {operator}): "
                "use the file that it was compiled from"
            )
        return f"the model needs the custom operator {operator}, which LiteRT lacks"
    return f"LiteRT cannot load the model: {_tidy(error)}"


def _tidy(error: Exception | str) -> str:
    """The runtime joins all its complaints into one string. The first few name the cause."""
    text = re.sub(r"\S+\.(cc|h):\d+ ", "", str(error))
    sentences = [
        " ".join(s.split()) for s in re.split(r"(?<=\.)\s*(?=[A-Z])|\n|(?=Node number)", text)
    ]
    return " ".join(list(dict.fromkeys(filter(None, sentences)))[:3])[:300].rstrip(".")
