"""Import a TFLite model with TVM's front end, once its shapes have been made static."""

from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import tflite
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tvm.relax.frontend.tflite.tflite_frontend import from_tflite

from modeldrop.compiler.importers import NOT_IN_TVMS_RUNTIME
from modeldrop.compiler.tvm.batches import static_shape
from modeldrop.compiler.tvm.refusal import refuse, refusing
from modeldrop.compiler.tvm.tflite_operators import Converter
from modeldrop.runtimes import base
from modeldrop.runtimes.base import Signature, Source

_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_SHAPED_BY_DATA = {"WHERE", "UNIQUE", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"}
_NOT_CONSTANT = {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", "WHILE", "HASHTABLE"}


def read(path: Path) -> tuple[Any, Signature]:
    """The Relax module, and the source's names for its parameters and results, in their order."""
    with refusing("the TFLite model"):
        model = schema.ModelT.InitFromPackedBuf(bytearray(path.read_bytes()), 0)
        _check_operators(model)
        signature = _order_tensors(path, model)
        # The front end keys on tensor names, which a file may repeat or leave empty.
        for graph in model.subgraphs:
            for index, tensor in enumerate(graph.tensors):
                tensor.name = f"t{index}"
        _fold_shapes(model)
        _state_multipliers(model)
        module = from_tflite(tflite.Model.GetRootAsModel(_pack(model), 0), op_converter=Converter)
    return module, signature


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
                custom = model.operatorCodes[operator.opcodeIndex].customCode
                refuse(f"the custom operator {custom.decode(errors='replace')}")
            if name == "VAR_HANDLE" or any(graph.tensors[i].isVariable for i in _reads(operator)):
                refuse(f"the operator {name}", "it keeps state between jobs")
            if name in _SHAPED_BY_DATA:
                refuse(f"the operator {name}", "the size of its result depends on the data")


def _reads(operator: Any) -> list[int]:
    return [] if operator.inputs is None else [int(i) for i in operator.inputs if i >= 0]


def _order_tensors(path: Path, model: Any) -> Signature:
    """Put the graph's inputs and outputs in the order in which LiteRT describes them."""
    signatures = base.load(Source("litert", {"model": str(path)}), 1).describe().signatures
    graph, signature = model.subgraphs[0], signatures[0]
    if len(signatures) > 1:
        refuse("a model with several signatures", ", ".join(each.name for each in signatures))
    for declared in model.signatureDefs or ():
        if declared.subgraphIndex:
            refuse("a model whose signature is not its first subgraph")
        inputs = {entry.name.decode(): entry.tensorIndex for entry in declared.inputs}
        outputs = {entry.name.decode(): entry.tensorIndex for entry in declared.outputs}
        graph.inputs = [inputs[spec.name] for spec in signature.inputs]
        graph.outputs = [outputs[spec.name] for spec in signature.outputs]
    for spec, index in zip(signature.inputs, graph.inputs, strict=True):
        graph.tensors[index].shape = static_shape(spec)
    return signature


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
        if name == "SHAPE" or (name not in _NOT_CONSTANT and known.issuperset(_reads(operator))):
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
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(interpreter.get_tensor(index).tobytes(), np.uint8)
        graph.tensors[index].buffer = len(model.buffers)
        model.buffers.append(buffer)
    graph.operators = kept


def _state_multipliers(model: Any) -> None:
    """LiteRT goes by the shapes, so a file may hold 0 where the front end wants the number."""
    graph = model.subgraphs[0]
    for operator in graph.operators:
        if _name(model, operator) == "DEPTHWISE_CONV_2D":
            depth, channels = (int(graph.tensors[i].shape[-1]) for i in operator.inputs[:2])
            operator.builtinOptions.depthMultiplier = channels // depth


def _pack(model: Any) -> bytes:
    builder = flatbuffers.Builder(1 << 20)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
