"""MNN models, on one session whose buffers last from job to job."""

import importlib
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.runtimes.base import DTYPES, Array, Description, Signature, Source, TensorSpec
from modeldrop.runtimes.mnn_net import Net

Shapes = Mapping[str, tuple[int, ...]]

_RESIZE_STATUS = 3
# An open batch and any other open size, at two values each: what differs in an output is open too.
_TRIAL_SIZES = ((1, 64), (2, 128))
_ERRORS = {1: "out of memory", 2: "not supported", 3: "its shapes do not fit", 10: "bad input data"}


class _Buffer(NamedTuple):
    """A numpy view of a session's tensor, or of a plain copy where MNN packs the channels."""

    view: Array
    tensor: Any
    copy: Any | None


def load(source: Source, threads: int) -> "MNNModel":
    return MNNModel(source.files["model"], threads)


class MNNModel:
    def __init__(self, path: str, threads: int) -> None:
        # Never MNN.tools: importing that runs pip and contacts a log server.
        self._api = api = importlib.import_module("MNN")
        self._datatypes = {
            api.Halide_Type_Float: "FP32",
            api.Halide_Type_Int: "INT32",
            api.Halide_Type_Uint8: "UINT8",
        }
        self._net = net = _read(path)
        self._path, self._threads = path, threads
        self._open()
        if net.interface:
            self._signature = net.interface.signature
            self._try_sizes(self._signature.inputs, *_TRIAL_SIZES[0])
        else:
            self._signature = self._discover()

    def describe(self) -> Description:
        return Description((self._signature,))

    def infer(self, inputs: Mapping[str, Array], signature: str) -> Mapping[str, Array]:
        shapes = {name: array.shape for name, array in inputs.items()}
        if shapes != self._shapes and not self._resize(shapes):
            # MNN gives no cause, and a session that ran out of memory crashes on its next job.
            self._open()
            raise Rejected(
                Code.BAD_INPUT,
                f"the model cannot take the shapes {_listed(shapes)}, "
                "or the device lacks the memory for them",
            )
        for name, (view, tensor, copy) in self._inputs.items():
            array = inputs[name]
            view[...] = array
            if array.dtype != view.dtype and array.dtype.kind in "iu" and (view != array).any():
                raise Rejected(Code.BAD_INPUT, f"input {name} must fit 32 bits to run on MNN")
            if copy is not None:
                tensor.copyFrom(copy)
        # A failed run raises nothing, and leaves zeros or the last job's outputs.
        if status := self._interpreter.runSession(self._session):
            cause = _ERRORS.get(status, f"error {status}")
            raise Rejected(Code.INFERENCE_FAILED, f"the model failed in MNN: {cause}")
        outputs = {}
        for spec in self._signature.outputs:
            view, tensor, copy = self._outputs[spec.name]
            if copy is not None:
                tensor.copyToHostTensor(copy)
            if not spec.shape and view.size == 1:
                view = view.reshape(())
            outputs[spec.name] = view.astype(DTYPES[spec.datatype], copy=False)
        return outputs

    def reset(self) -> None:
        """A session keeps nothing between runs."""

    def _open(self) -> None:
        self._shapes: Shapes = {}
        self._inputs: dict[str, _Buffer] = {}
        self._outputs: dict[str, _Buffer] = {}
        try:
            self._interpreter = self._api.Interpreter(self._path)
            self._session = self._interpreter.createSession({"numThread": self._threads})
        except Exception:  # The binding raises nothing narrower, and gives no cause.
            raise Rejected(Code.LOAD_FAILED, "MNN cannot load the model: it is damaged") from None
        inputs = self._interpreter.getSessionInputAll(self._session)
        outputs = self._interpreter.getSessionOutputAll(self._session)
        if interface := self._net.interface:
            inputs = _renamed(inputs, interface.inputs)
            outputs = _renamed(outputs, interface.outputs)
        self._input_tensors: dict[str, Any] = inputs
        self._output_tensors: dict[str, Any] = outputs

    def _discover(self) -> Signature:
        """For a file that MNN's own tools converted."""
        inputs = tuple(
            TensorSpec(
                name,
                self._datatype(name, self._input_tensors[name]),
                tuple(size if size > 0 else -1 for size in shape),
            )
            for name, shape in self._net.input_shapes.items()
            if name in self._input_tensors
        )
        trials = [self._try_sizes(inputs, *sizes) for sizes in reversed(_TRIAL_SIZES)]
        outputs = tuple(
            TensorSpec(
                name,
                self._datatype(name, tensor),
                tuple(
                    a if a == b else -1 for a, b in zip(*(t[name] for t in trials), strict=False)
                ),
            )
            for name, tensor in self._output_tensors.items()
        )
        return Signature("", inputs, outputs)

    def _try_sizes(self, inputs: tuple[TensorSpec, ...], batch: int, other: int) -> Shapes:
        """The outputs' shapes, given these values for the inputs' open sizes."""
        shapes = {
            spec.name: tuple(
                size if size != -1 else other if axis else batch
                for axis, size in enumerate(spec.shape)
            )
            for spec in inputs
        }
        if self._resize(shapes):
            return {name: buffer.view.shape for name, buffer in self._outputs.items()}
        # A guess may not suit a healthy model, and one that describes itself needs none.
        if self._net.interface and any(-1 in spec.shape for spec in inputs):
            return {}
        raise Rejected(
            Code.LOAD_FAILED,
            f"MNN cannot prepare the model for {_listed(shapes)}: it lacks one of the operators "
            f"({', '.join(dict.fromkeys(self._net.operators))}), or their shapes do not fit",
        )

    def _resize(self, shapes: Shapes) -> bool:
        self._shapes = {}
        for name, tensor in self._input_tensors.items():
            self._interpreter.resizeTensor(tensor, shapes[name])
        self._interpreter.resizeSession(self._session)
        if self._interpreter.getSessionInfo(self._session, _RESIZE_STATUS):
            return False
        self._inputs = {name: self._buffer(name, t) for name, t in self._input_tensors.items()}
        self._outputs = {name: self._buffer(name, t) for name, t in self._output_tensors.items()}
        self._shapes = shapes
        return True

    def _buffer(self, name: str, tensor: Any) -> _Buffer:
        shape, layout = tensor.getShape(), tensor.getDimensionType()
        dtype = DTYPES[self._datatype(name, tensor)]
        if 0 in shape:
            return _Buffer(np.empty(shape, dtype), tensor, None)
        # The binding reports NCHW and packed channels alike, so only NHWC is known to be plain.
        if layout == self._api.Tensor_DimensionType_Tensorflow and not self._net.quantised:
            return _Buffer(tensor.getNumpyData(), tensor, None)
        copy = self._api.Tensor(shape, tensor.getDataType(), layout)
        return _Buffer(copy.getNumpyData(), tensor, copy)

    def _datatype(self, name: str, tensor: Any) -> str:
        datatype = self._datatypes.get(tensor.getDataType())
        if datatype is None:
            raise Rejected(
                Code.LOAD_FAILED,
                f"tensor {name} is not FP32, INT32 or UINT8, the types that MNN takes and gives",
            )
        return datatype


def _read(path: str) -> Net:
    """MNN only prints what is wrong with a file, and crashes on some."""
    try:
        net = Net(Path(path).read_bytes())
    except OSError as error:
        raise Rejected(Code.LOAD_FAILED, f"the model cannot be read: {error.strerror}") from None
    except (struct.error, IndexError):
        raise Rejected(Code.LOAD_FAILED, "the file is not an MNN model, or is cut short") from None
    if net.obstacles:
        raise Rejected(Code.LOAD_FAILED, f"MNN cannot run the model: {'; '.join(net.obstacles)}")
    return net


def _renamed(tensors: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    if lost := [name for name, own in names.items() if own not in tensors]:
        raise Rejected(Code.LOAD_FAILED, f"the MNN graph lacks the tensor {', '.join(lost)}")
    return {name: tensors[own] for name, own in names.items()}


def _listed(shapes: Shapes) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
