"""Describes an ONNX file from its protobuf."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modeldrop.compiler.importers import compile_obstacles
from modeldrop.compiler.report import Report
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.runtimes.base import Description, Signature, TensorSpec, datatype_of

# A protobuf has no mark. Writers put the IR version first, and then one of the model's fields.
MARK = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")
_STANDARD = ("", "ai.onnx")
_DOMAINS = (*_STANDARD, "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
_ADDED_BY_ONNX_RUNTIME = ("SimplifiedLayerNormalization", "Affine", "Crop", "ImageScaler")


def read(path: Path) -> Report:
    try:
        import onnx
    except ImportError:
        raise Unavailable(
            Code.RUNTIME_MISSING, f"{path} is an ONNX model, and reading it takes: pip install onnx"
        ) from None
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    damaged = Rejected(Code.BAD_MODEL, f"{path} is an ONNX model that is cut short or damaged")
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise damaged from None
    if not (model.graph.output and model.opset_import):
        raise damaged

    graphs = list(_graphs(model.graph))
    nodes = [node for body in (*graphs, *model.functions) for node in body.node]
    functions = {(function.domain, function.name) for function in model.functions}
    nodes = [node for node in nodes if (node.domain, node.op_type) not in functions]
    operators = Counter(map(_operator_name, nodes))
    weights = [tensor for graph in graphs for tensor in graph.initializer]
    weights += [a.t for node in nodes for a in node.attribute if a.HasField("t")]

    own = [
        f"operator {name} is a custom one, which ONNX Runtime lacks"
        for name in sorted({_operator_name(node) for node in nodes if _is_custom(onnx, node)})
    ]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in weights):
        own.append("its weights are in another file (export it with external_data=False)")

    # Old exporters list the weights among the inputs.
    constant = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constant]
    uncarried = [value.name for value in (*inputs, *model.graph.output) if not _spec(onnx, value)]
    own += [f"{name} is not a tensor of a type that a job can carry" for name in uncarried]
    ports = (
        tuple(spec for value in values if (spec := _spec(onnx, value)))
        for values in (inputs, model.graph.output)
    )
    description = Description((Signature("", *ports),))
    compiled = compile_obstacles("onnx", operators, description)
    opsets = (entry.version for entry in model.opset_import if entry.domain in _STANDARD)
    return Report(
        path,
        "onnx",
        description,
        {"onnx": tuple(own)} | {to: tuple(own) or causes for to, causes in compiled.items()},
        operators=dict(operators.most_common()),
        weight_bytes=sum(len(tensor.raw_data) or tensor.ByteSize() for tensor in weights),
        details={
            "ir_version": model.ir_version,
            "opset": max(opsets, default=0),
            "subgraphs": len(graphs),
        },
    )


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _operator_name(node: Any) -> str:
    return str(node.op_type) if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _is_custom(onnx: Any, node: Any) -> bool:
    if node.domain in _STANDARD:
        return not onnx.defs.has(str(node.op_type)) and node.op_type not in _ADDED_BY_ONNX_RUNTIME
    return node.domain not in _DOMAINS


def _spec(onnx: Any, value: Any) -> TensorSpec | None:
    tensor = value.type.tensor_type
    try:
        datatype = datatype_of(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    except KeyError:
        return None
    shape = tuple(
        max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim
    )
    return TensorSpec(str(value.name), datatype, shape) if datatype else None
