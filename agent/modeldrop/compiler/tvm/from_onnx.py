"""Import an ONNX model with TVM's front end."""

import contextlib
import io
import math
import warnings
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from modeldrop.compiler.tvm.batches import static_shape
from modeldrop.compiler.tvm.graph import constant_of, dtype_of
from modeldrop.compiler.tvm.refusal import refuse, refusing
from modeldrop.runtimes.base import Signature, TensorSpec, datatype_of

_PAIRWISE = {"Sum": relax.op.add, "Max": relax.op.maximum, "Min": relax.op.minimum}


def read(path: Path) -> tuple[Any, Signature]:
    """The Relax module, and the source's names for its parameters and results, in their order."""
    with refusing("a file that is neither TFLite nor sound ONNX"):
        model = onnx.load_model_from_string(path.read_bytes())
        opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            refuse("a model whose weights are in other files", "save it as one file")
    weights = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_spec(value) for value in graph.input if value.name not in weights)
    shapes = {spec.name: static_shape(spec) for spec in inputs}
    # The front end prints whole tensors when it fails, and warns of each name that it tidies.
    with (
        refusing("the ONNX model"),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        module = _Importer(shapes, "float32").from_onnx(graph, opset)
    return module, Signature("", inputs, tuple(map(_spec, graph.output)))


def _spec(value: Any) -> TensorSpec:
    tensor = value.type.tensor_type
    dtype = tensor.elem_type and onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    datatype = datatype_of(dtype) if tensor.elem_type else None
    if datatype is None or datatype == "BYTES":
        refuse(value.name, "it is not a tensor of numbers")
    sizes = (size.dim_value if size.dim_value > 0 else -1 for size in tensor.shape.dim)
    return TensorSpec(value.name, datatype, tuple(sizes))


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        with refusing(f"the operator {op_name}"):
            if op_name == "Clip" and (bounds := _known_bounds(inputs, attrs)):
                # The front end writes kernels of its own, which nothing could then fuse.
                return self.bb.normalize(relax.op.clip(inputs[0], *bounds))
            if op_name in _PAIRWISE and all(map(_is_float_tensor, inputs)):
                # The front end would stack the operands, and reduce the stack.
                return self.bb.normalize(reduce(_PAIRWISE[op_name], inputs))
            return super()._convert_operator(op_name, inputs, attrs, opset)


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value.ty, relax.TensorType) and dtype_of(value) == "float32"


def _known_bounds(inputs: Any, attrs: Any) -> list[float] | None:
    bounds = []
    for index, name, unbounded in ((1, "min", -math.inf), (2, "max", math.inf)):
        given = attrs.get(name, unbounded) if inputs[index] is None else constant_of(inputs[index])
        if given is None:
            return None
        bounds.append(float(np.ravel(given)[0]))
    return bounds if dtype_of(inputs[0]) == "float32" and bounds[0] <= bounds[1] else None
