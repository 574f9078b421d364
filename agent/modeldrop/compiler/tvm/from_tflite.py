"""Import a TFLite model with TVM's front end, once its shapes have been made static."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import tflite
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tvm import relax
from tvm.relax.frontend.tflite.tflite_frontend import OperatorConverter, from_tflite

from modeldrop.compiler.tvm.batches import static_shape
from modeldrop.compiler.tvm.recast import leaky
from modeldrop.compiler.tvm.refusal import refuse, refusing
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
        module = from_tflite(tflite.Model.GetRootAsModel(_pack(model), 0), op_converter=_Converter)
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


def _pack(model: Any) -> bytes:
    builder = flatbuffers.Builder(1 << 20)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _options(op: Any, kind: Any) -> Any:
    table, options = op.BuiltinOptions(), kind()
    if table is None:
        return None
    options.Init(table.Bytes, table.Pos)
    return options


class _Converter(OperatorConverter):  # type: ignore[misc]
    """Names the operator that fails, and mends those that the front end reads differently."""

    convert_map: dict[str, Callable[..., Any]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.convert_map["AVERAGE_POOL_2D"] = self._average_pool
        self.convert_map["FULLY_CONNECTED"] = self._fully_connected
        self.convert_map["GELU"] = self._gelu
        self.convert_map["PRELU"] = self._prelu
        self.convert_map["TRANSPOSE_CONV"] = self._transpose_conv
        self.convert_map = {
            name: partial(self._convert, name, convert)
            for name, convert in self.convert_map.items()
        }

    def _convert(self, name: str, convert: Callable[..., Any], op: Any) -> Any:
        with refusing(f"the operator {name}"):
            result = convert(op=op)
            return None if result is None else self.bb.normalize(result)

    def _average_pool(self, op: Any) -> Any:
        """The front end's integer division rounds down, where TFLite rounds to the nearest."""
        (source,), (result,) = self.get_input_tensors(op), self.get_output_tensors(op)
        if not source.qnn_params:
            return self.convert_pool2d(op, "average")
        options = _options(op, tflite.Pool2DOptions)
        window = (options.FilterHeight(), options.FilterWidth())
        strides = (options.StrideH(), options.StrideW())
        sizes, outs = self.get_tensor_shape(source)[1:3], self.get_tensor_shape(result)[1:3]
        pads = [
            max(0, int((out - 1) * stride + taps - size))
            for out, stride, taps, size in zip(outs, strides, window, sizes, strict=True)
        ]
        mean = relax.op.nn.avg_pool2d(
            self.dequantize(self.get_tensor_expr(source), source),
            window,
            strides,
            [*(pad // 2 for pad in pads), *(pad - pad // 2 for pad in pads)],
            layout="NHWC",
        )
        mean = self.convert_fused_activation_function(mean, options.FusedActivationFunction())
        return self.quantize(mean, result)

    def _gelu(self, op: Any) -> Any:
        """The front end overlooks the choice of formula."""
        (source,), options = self.get_input_tensors(op), _options(op, tflite.GeluOptions)
        if source.qnn_params:
            return self.convert_gelu(op)
        gelu = relax.op.nn.gelu_tanh if options and options.Approximate() else relax.op.nn.gelu
        return gelu(self.get_tensor_expr(source))

    def _prelu(self, op: Any) -> Any:
        """The front end would store a slope for every pixel."""
        source, slopes = self.get_input_tensors(op)
        if source.qnn_params:
            return self.convert_prelu(op)
        return leaky(self.get_tensor_expr(source), self.get_tensor_expr(slopes), self.bb.normalize)

    def _transpose_conv(self, op: Any) -> Any:
        """The front end leaves out the activation."""
        activation = _options(op, tflite.TransposeConvOptions).FusedActivationFunction()
        result, (output,) = self.convert_transpose_conv(op), self.get_output_tensors(op)
        if not activation:
            return result
        if not output.qnn_params:
            return self.convert_fused_activation_function(result, activation)
        result = self.convert_fused_activation_function(self.dequantize(result, output), activation)
        return self.quantize(result, output)

    def _fully_connected(self, op: Any) -> Any:
        """TFLite first flattens the input into rows, and the front end does not."""
        source, weights, *_ = self.get_input_tensors(op)
        name, value = source.tensor.Name().decode(), self.get_tensor_expr(source)
        depth = int(self.get_tensor_shape(weights)[1])
        options = _options(op, tflite.FullyConnectedOptions)
        if not (options and options.KeepNumDims()):
            rows = self.bb.normalize(relax.op.reshape(value, (-1, depth)))
            self.exp_tab.set_expr(name, rows, force_override=True)
        result = self.convert_fully_connected(op)
        self.exp_tab.set_expr(name, value, force_override=True)
        return result
