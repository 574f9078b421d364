"""Describes an ONNX file from its protobuf."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from modeldrop.compiler.formats.onnx_outline import outline
from modeldrop.compiler.importers import compile_obstacles
from modeldrop.compiler.probe import loads_here
from modeldrop.compiler.report import Report
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.text import printable
from modeldrop.runtimes.base import Description, Signature, TensorSpec, datatype_of

# A protobuf has no mark. Writers put the IR version first, and then one of the model's fields.
MARK = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")
_STANDARD = ("", "ai.onnx")
_DOMAINS = (*_STANDARD, "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
_ADDED_BY_ONNX_RUNTIME = ("SimplifiedLayerNormalization", "Affine", "Crop", "ImageScaler")
_RESHAPING = (
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Cast",
    "QuantizeLinear",
    "DequantizeLinear",
)
_KINDS = {
    **dict.fromkeys(("Softmax", "Sigmoid"), "probabilities"),
    **dict.fromkeys(("Gemm", "Conv", "LogSoftmax"), "logits"),
}
# A protobuf message cannot be larger.
_MAX_BYTES = (1 << 31) - 1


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
        encoded, left_out_bytes = outline(path)
        model = onnx.load_model_from_string(encoded)
    except (DecodeError, ValueError):
        raise damaged from None
    if not (model.graph.output and model.opset_import):
        raise damaged

    graphs = list(_graphs(model.graph))
    nodes = [node for body in (*graphs, *model.functions) for node in body.node]
    functions = {(function.domain, function.name) for function in model.functions}
    nodes = [node for node in nodes if (node.domain, node.op_type) not in functions]
    operators = Counter(map(_operator_name, nodes))
    weights = _weights(model)
    external = [tensor for tensor in weights if tensor.data_location == onnx.TensorProto.EXTERNAL]

    custom = sorted({_operator_name(node) for node in nodes if _is_custom(onnx, node)})
    lacking = custom if custom and not loads_here("onnx", path) else []
    own = [f"operator {name} is a custom one, which ONNX Runtime lacks" for name in lacking]
    spans = []
    try:
        spans = [_external_span(path, tensor) for tensor in external]
    except ValueError as error:
        own.append(printable(str(error)))
    external_bytes = sum(length for _, _, length in spans)
    if external_bytes + path.stat().st_size > _MAX_BYTES:
        own.append("with its weights it is over 2 GiB, which one ONNX file cannot hold")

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
        weight_bytes=sum(len(tensor.raw_data) or tensor.ByteSize() for tensor in weights)
        + left_out_bytes
        + external_bytes,
        details={
            "ir_version": model.ir_version,
            "opset": max(opsets, default=0),
            "subgraphs": len(graphs),
        },
        metadata={entry.key: entry.value for entry in model.metadata_props},
        output_kinds=_output_kinds(model.graph),
        external_files=tuple(sorted({_entries(tensor).get("location", "") for tensor in external})),
    )


def join_weights(path: Path, joined: Path) -> None:
    """Writes the model with its external data inside. onnx's own loader refuses symbolic links,
    which is how the Hugging Face cache keeps every file."""
    import onnx

    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    try:
        for tensor in _weights(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                source, offset, length = _external_span(path, tensor)
                with source.open("rb") as file:
                    file.seek(offset)
                    tensor.raw_data = file.read(length)
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
        joined.write_bytes(model.SerializeToString(deterministic=True))
    except (OSError, ValueError) as error:
        raise Rejected(Code.BAD_MODEL, f"cannot join {path} and its weights: {error}") from None


def write_with_shapes(path: Path, shapes: Mapping[str, Sequence[int]], out: Path) -> None:
    import onnx

    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    set_input_shapes(model, shapes)
    out.write_bytes(model.SerializeToString(deterministic=True))


def set_input_shapes(model: Any, shapes: Mapping[str, Sequence[int]]) -> None:
    for value in model.graph.input:
        if value.name in shapes:
            for dim, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
                dim.dim_value = size


def _weights(model: Any) -> list[Any]:
    graphs = list(_graphs(model.graph))
    nodes = (node for body in (*graphs, *model.functions) for node in body.node)
    constants = [a.t for node in nodes for a in node.attribute if a.HasField("t")]
    return [tensor for graph in graphs for tensor in graph.initializer] + constants


def _entries(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _external_span(path: Path, tensor: Any) -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's bytes. Raises ValueError."""
    entries = _entries(tensor)
    location = entries.get("location", "")
    source = path.parent / location
    # A downloaded model must not get a file from elsewhere on this machine into a release.
    homes = {path.parent.resolve(), path.resolve().parent}
    leaves = ".." in PurePosixPath(location).parts or location.startswith("/")
    if leaves or not homes.intersection(source.resolve().parents):
        raise ValueError(f"its weights are in {location:.100}, which is outside its folder")
    if not source.is_file():
        raise ValueError(f"its weights are in {location:.100}, which is not beside it")
    offset, size = int(entries.get("offset", 0)), source.stat().st_size
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"{location:.100}, which holds its weights, is cut short")
    return source, offset, length


def _output_kinds(graph: Any) -> dict[str, str]:
    kinds, sources = {}, {value.name: value.name for value in graph.output}
    for node in reversed(graph.node):
        for name, source in list(sources.items()):
            if source in node.output:
                del sources[name]
                if node.op_type in _RESHAPING and node.input:
                    sources[name] = node.input[0]
                elif node.op_type in _KINDS:
                    kinds[name] = _KINDS[node.op_type]
    return kinds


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
    tensor, item = value.type.tensor_type, value.type.sequence_type.elem_type
    if item.map_type.value_type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
        # ZipMap's output, which the runtime's module turns into a row for each item.
        return TensorSpec(str(value.name), "FP32", (-1, -1))
    try:
        datatype = datatype_of(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    except KeyError:
        return None
    shape = tuple(
        max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim
    )
    return TensorSpec(str(value.name), datatype, shape) if datatype else None
