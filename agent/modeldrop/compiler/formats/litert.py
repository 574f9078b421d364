"""Describes a TFLite file from its flatbuffer. Bare numbers are fields of TFLite's schema."""

import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tflite.TensorType import TensorType
from tflite.utils import BUILTIN_OPCODE2NAME

from modeldrop.compiler.importers import compile_obstacles
from modeldrop.compiler.probe import loads_here
from modeldrop.compiler.report import Report
from modeldrop.runtimes.base import DTYPES, Description, Signature, TensorSpec
from modeldrop.runtimes.flatbuffer import Bytes, Table

_SCHEMA_VERSION = 3
_CUSTOM = 32
_TYPE_NAMES = {
    number: name.replace("STRING", "BYTES").replace("FLOAT", "FP").replace("BFP", "BF")
    for name, number in vars(TensorType).items()
    if name.isupper()
}
_CUSTOM_IN_LITERT = ("TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc", "NumericVerify")
_ACCELERATORS = {"edgetpu-custom-op": "a Coral Edge TPU", "ethos-u": "an Arm Ethos-U"}
_QUANTISED = (TensorType.INT8, TensorType.UINT8, TensorType.INT4)
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def read(path: Path, data: Bytes) -> Report:
    """Raises struct.error or IndexError where the file is cut short or damaged."""
    model = Table.root(data)
    names = [_operator_name(code) for code in model.tables(1)]
    custom = {code.text(1) for code in model.tables(1) if _builtin(code) == _CUSTOM}
    sizes = [_buffer_bytes(buffer, len(data)) for buffer in model.tables(4)]
    graphs = model.tables(2)

    operators: Counter[str] = Counter()
    weights: set[int] = set()
    faults: list[str] = []
    hybrid: set[str] = set()
    stateful, tables_left = False, len(data) // 8
    for graph in graphs:
        tensors, nodes = graph.tables(0), graph.tables(3)
        # Subgraphs that share their tables would make a small file take hours.
        tables_left -= len(tensors) + len(nodes)
        if tables_left < 0:
            raise struct.error("it lists more tables than it has room for")
        for tensor in tensors:
            stateful |= tensor.number(5, "?")
            weights.add(tensor.number(2, "I"))
            faults += _quantisation_faults(tensor)
        for node in nodes:
            name = names[node.number(0, "I")]
            operators[name] += 1
            types = [tensors[index].number(1, "b") for index in node.numbers(1, "i") if index >= 0]
            if name in _WEIGHTED and types[0] == TensorType.FLOAT32 and types[1] in _QUANTISED:
                hybrid.add(name)

    description = Description(_signatures(model, graphs), stateful or "VAR_HANDLE" in operators)
    version = model.number(0, "I")
    own = [_explain(name) for name in operators if name in custom.difference(_CUSTOM_IN_LITERT)]
    # XNNPACK runs some custom operators, such as MediaPipe's Convolution2DTransposeBias.
    if own and not any(name.startswith("Flex") for name in custom) and loads_here("litert", path):
        own = []
    if version != _SCHEMA_VERSION:
        own.append(f"it has schema version {version}, not {_SCHEMA_VERSION}")
    own += faults[:1]
    own += [
        f"tensor {tensor.name} has the type {tensor.datatype}, which no job can carry"
        for signature in description.signatures
        for tensor in signature.inputs + signature.outputs
        if tensor.datatype not in DTYPES
    ]
    dynamic_range = [f"operator {name} has dynamic-range quantisation" for name in sorted(hybrid)]
    compiled = compile_obstacles("litert", operators, description)
    compiled["mnn"] += tuple(dynamic_range)
    return Report(
        path,
        "litert",
        description,
        {"litert": tuple(own)} | {to: tuple(own) or causes for to, causes in compiled.items()},
        operators=dict(operators.most_common()),
        weight_bytes=sum(sizes[index] for index in weights if index),
        details={"schema_version": version, "subgraphs": len(graphs)},
        has_dynamic_range=bool(hybrid),
    )


def tensor_names(data: Bytes) -> tuple[dict[str, str], dict[str, str]]:
    """The graph's own name for each input and each output that clients see."""
    model = Table.root(data)
    _, inputs, outputs = next(_ports(model, model.tables(2)))
    return (
        {name: tensor.text(3) for name, tensor in inputs.items()},
        {name: tensor.text(3) for name, tensor in outputs.items()},
    )


def write_with_shapes(path: Path, shapes: Mapping[str, Sequence[int]], out: Path) -> None:
    """The sizes are changed in place, which keeps any archive of labels behind the model."""
    data = path.read_bytes()
    model, changed = Table.root(data), bytearray(data)
    _, inputs, _ = next(_ports(model, model.tables(2)))
    for name, shape in shapes.items():
        for field in (0, 7):
            at, count = inputs[name].vector(field, 4)
            if count == len(shape):
                struct.pack_into(f"<{count}i", changed, at, *shape)
    out.write_bytes(changed)


def _builtin(code: Table) -> int:
    # Old files have only the first field, which ran out at 127.
    return int(max(code.number(0, "b"), code.number(3, "i")))


def _operator_name(code: Table) -> str:
    number = _builtin(code)
    if number == _CUSTOM:
        return code.text(1)
    return str(BUILTIN_OPCODE2NAME.get(number, f"BUILTIN_{number}"))


def _explain(operator: str) -> str:
    if operator in _ACCELERATORS:
        return (
            f"operator {operator} needs {_ACCELERATORS[operator]} "
            "(use the file that this one was compiled from)"
        )
    if operator.startswith("Flex"):
        return f"operator {operator} needs TensorFlow itself (convert with built-in operators only)"
    return f"operator {operator} is a custom one, which LiteRT lacks"


def _buffer_bytes(buffer: Table, file_bytes: int) -> int:
    # Large models keep their weights behind the flatbuffer.
    offset, size = buffer.number(1, "Q"), buffer.number(2, "Q")
    if offset <= 1:
        return buffer.vector(0, 1)[1]
    if offset + size > file_bytes:
        raise struct.error("weights lie past the end of the file")
    return int(size)


def _quantisation_faults(tensor: Table) -> list[str]:
    name, shape, quantisation = tensor.text(3), tensor.numbers(0, "i"), tensor.table(4)
    if not (quantisation and quantisation.numbers(2, "f") and shape):
        return []
    axis = quantisation.number(6, "i")
    if 0 <= axis < len(shape):
        return []
    return [f"tensor {name} of shape {list(shape)} has the quantized_dimension {axis}"]


def _ports(
    model: Table, graphs: list[Table]
) -> Iterator[tuple[str, dict[str, Table], dict[str, Table]]]:
    """Each signature's tensors, named and ordered as the LiteRT runtime has them."""
    declared = sorted(model.tables(7), key=lambda entry: entry.text(2) != "serving_default")
    for entry in declared:
        tensors = graphs[entry.number(4, "I")].tables(0)
        inputs, outputs = (
            {
                port.text(0): tensors[port.number(1, "I")]
                for port in sorted(entry.tables(field), key=lambda port: port.blob(0))
            }
            for field in (0, 1)
        )
        yield entry.text(2), inputs, outputs
    if not declared:
        yield "", _by_name(graphs[0], 1, "input"), _by_name(graphs[0], 2, "output")


def _by_name(graph: Table, field: int, role: str) -> dict[str, Table]:
    tensors = graph.tables(0)
    named: dict[str, Table] = {}
    for position, index in enumerate(graph.numbers(field, "I")):
        name = tensors[index].text(3)
        named[name if name and name not in named else f"{role}_{position}"] = tensors[index]
    return named


def _signatures(model: Table, graphs: list[Table]) -> tuple[Signature, ...]:
    return tuple(
        Signature(name, _specs(inputs), _specs(outputs))
        for name, inputs, outputs in _ports(model, graphs)
    )


def _specs(tensors: dict[str, Table]) -> tuple[TensorSpec, ...]:
    return tuple(_spec(name, tensor) for name, tensor in tensors.items())


def _spec(name: str, tensor: Table) -> TensorSpec:
    number = tensor.number(1, "b")
    datatype = _TYPE_NAMES.get(number, f"TYPE_{number}")
    shape = tensor.numbers(7, "i") or tensor.numbers(0, "i")
    quantisation = tensor.table(4)
    if quantisation and "INT" in datatype:
        scales, zero_points = quantisation.numbers(2, "f"), quantisation.numbers(3, "q")
        if len(scales) == len(zero_points) == 1 and scales[0]:
            return TensorSpec(name, datatype, shape, scales[0], zero_points[0])
    return TensorSpec(name, datatype, shape)
