"""Import a TFLite model with TVM's front end, once its shapes have been made static."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import tflite
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tvm.relax.frontend.tflite.tflite_frontend import from_tflite

from modeldrop.compiler.importers import ADDED_TO_TVM, NOT_IN_TVMS_RUNTIME, SIZED_BY_DATA
from modeldrop.compiler.tvm.graph import DYNAMIC_RANGE, Shape
from modeldrop.compiler.tvm.refusal import refuse, refusing
from modeldrop.compiler.tvm.tflite_operators import Converter
from modeldrop.runtimes.base import Array, Signature

_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_WEIGHTED = {
    *("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED"),
    "TRANSPOSE_CONV",
}
_NARROW = (schema.TensorType.INT8, schema.TensorType.UINT8, schema.TensorType.INT4)
_NOT_CONSTANT = {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", "WHILE", "HASHTABLE"}


def read(path: Path, shapes: Mapping[str, Shape], signature: Signature) -> Any:
    """The Relax module. Its parameters and results are in the order of `signature`."""
    with refusing("the TFLite model"):
        model = schema.ModelT.InitFromPackedBuf(bytearray(path.read_bytes()), 0)
        _check_operators(model)
        _order_tensors(model, signature, shapes)
        # The front end keys on tensor names, which a file may repeat or leave empty.
        for graph in model.subgraphs:
            for index, tensor in enumerate(graph.tensors):
                tensor.name = f"t{index}"
        _fold_shapes(model)
        _state_multipliers(model)
        is_dynamic = bool(_dynamic_range(model))
        _dequantize_weights(model)
        module = from_tflite(tflite.Model.GetRootAsModel(_pack(model), 0), op_converter=Converter)
    return module.with_attr(DYNAMIC_RANGE, True) if is_dynamic else module


def _name(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return str(_OPERATORS.get(number, f"number {number}"))


def _check_operators(model: Any) -> None:
    """Refuse what the front end would not name, or would import with another meaning."""
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            name = _name(model, operator)
            if name == "CUSTOM":
                custom = model.operatorCodes[operator.opcodeIndex].customCode.decode(
                    errors="replace"
                )
                if custom not in ADDED_TO_TVM["litert"]:
                    refuse(f"the custom operator {custom}")
            if name == "VAR_HANDLE" or any(graph.tensors[i].isVariable for i in _reads(operator)):
                refuse(f"the operator {name}", "it keeps state between jobs")
            if name in SIZED_BY_DATA:
                refuse(f"the operator {name}", "the size of its result depends on the data")


def _reads(operator: Any) -> list[int]:
    return [] if operator.inputs is None else [int(i) for i in operator.inputs if i >= 0]


def _order_tensors(model: Any, signature: Signature, shapes: Mapping[str, Shape]) -> None:
    """Put the graph's inputs and outputs in the order in which LiteRT describes them."""
    graph = model.subgraphs[0]
    for declared in model.signatureDefs or ():
        if declared.subgraphIndex:
            refuse("a model whose signature is not its first subgraph")
        inputs = {entry.name.decode(): entry.tensorIndex for entry in declared.inputs}
        outputs = {entry.name.decode(): entry.tensorIndex for entry in declared.outputs}
        graph.inputs = [inputs[spec.name] for spec in signature.inputs]
        graph.outputs = [outputs[spec.name] for spec in signature.outputs]
    for spec, index in zip(signature.inputs, graph.inputs, strict=True):
        graph.tensors[index].shape = list(shapes[spec.name])


def _fold_shapes(model: Any) -> None:
    """Turn whatever follows from shapes and constants alone into constants, by running it once.

    That covers SHAPE, STRIDED_SLICE, PACK chains, and weights stored as float16 or sparse.
    """
    graph = model.subgraphs[0]
    stored = [model.buffers[tensor.buffer].data for tensor in graph.tensors]
    known = {index for index, data in enumerate(stored) if data is not None and len(data)}
    kept: list[Any] = []
    folded: list[int] = []
    for operator in graph.operators or ():
        name = _name(model, operator)
        is_constant = name not in _NOT_CONSTANT and known.issuperset(_reads(operator))
        if name == "SHAPE" or (is_constant and not _widens_weights(model, operator)):
            known.update(map(int, operator.outputs))
            folded.extend(map(int, operator.outputs))
        elif name in NOT_IN_TVMS_RUNTIME:
            refuse(f"the operator {name}", "TVM's runtime has no kernel for it")
        else:
            kept.append(operator)
    interpreter = Interpreter(
        model_content=_pack(model),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    if folded:
        for details in interpreter.get_input_details():
            interpreter.set_tensor(details["index"], np.ones(details["shape"], details["dtype"]))
        interpreter.invoke()
    for details in interpreter.get_tensor_details():
        if details["index"] < len(graph.tensors):
            graph.tensors[details["index"]].shape = details["shape"]
    for index in folded:
        _store(model, graph.tensors[index], interpreter.get_tensor(index))
    graph.operators = kept


def _widens_weights(model: Any, operator: Any) -> bool:
    """Whether it is the DEQUANTIZE of a layer's 8-bit weights, which a kernel may keep narrow."""
    graph = model.subgraphs[0]
    if _name(model, operator) != "DEQUANTIZE":
        return False
    readers = (each for each in graph.operators if operator.outputs[0] in _reads(each))
    return graph.tensors[operator.inputs[0]].type in _NARROW[:2] and all(
        _name(model, each) in _WEIGHTED and each.inputs[1] == operator.outputs[0]
        for each in readers
    )


def _state_multipliers(model: Any) -> None:
    """LiteRT goes by the shapes, so a file may hold 0 where the front end wants the number."""
    graph = model.subgraphs[0]
    for operator in graph.operators:
        if _name(model, operator) == "DEPTHWISE_CONV_2D":
            depth, channels = (int(graph.tensors[i].shape[-1]) for i in operator.inputs[:2])
            operator.builtinOptions.depthMultiplier = channels // depth


def _dynamic_range(model: Any) -> list[Any]:
    """The operators that take floats and give floats, and store their weights in 8 or 4 bits."""
    graph = model.subgraphs[0]
    return [
        operator
        for operator in graph.operators
        if _name(model, operator) in _WEIGHTED
        and graph.tensors[operator.outputs[0]].type == schema.TensorType.FLOAT32
        and graph.tensors[operator.inputs[1]].type in _NARROW
        and model.buffers[graph.tensors[operator.inputs[1]].buffer].data is not None
    ]


def _dequantize_weights(model: Any) -> None:
    """Put a DEQUANTIZE before each dynamic-range operator, which the front end refuses as it is."""
    graph = model.subgraphs[0]
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    for operator in _dynamic_range(model):
        stored = graph.tensors[operator.inputs[1]]
        narrow, wide = copy.deepcopy(stored), schema.TensorT()
        # These weights are symmetric, and signed even where an old file calls them UINT8.
        steps = np.asarray(model.buffers[stored.buffer].data, np.uint8).view(np.int8)
        if stored.type == schema.TensorType.INT4:
            steps = np.stack([steps << 4 >> 4, steps >> 4], 1).ravel()[: math.prod(stored.shape)]
        _store(model, narrow, steps)
        narrow.type, wide.shape = schema.TensorType.INT8, stored.shape
        narrow.quantization.zeroPoint = [0] * len(stored.quantization.scale)
        at, step = len(graph.tensors), schema.OperatorT()
        narrow.name, wide.name = f"t{at}", f"t{at + 1}"
        graph.tensors += [narrow, wide]
        step.opcodeIndex, step.inputs, step.outputs = len(model.operatorCodes), [at], [at + 1]
        graph.operators.insert(0, step)
        operator.inputs = [operator.inputs[0], at + 1, *operator.inputs[2:]]
    model.operatorCodes.append(code)


def _store(model: Any, tensor: Any, value: Array) -> None:
    buffer = schema.BufferT()
    buffer.data = np.frombuffer(value.tobytes(), np.uint8)
    tensor.buffer = len(model.buffers)
    model.buffers.append(buffer)


def _pack(model: Any) -> bytes:
    builder = flatbuffers.Builder(1 << 20)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
