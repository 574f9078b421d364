"""TVM's TFLite front end, corrected where it would fail or give other numbers than LiteRT."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import tflite
from flatbuffers import flexbuffers
from tvm import relax
from tvm.relax.frontend.tflite.tflite_frontend import OperatorConverter

from modeldrop.compiler.tvm import routines
from modeldrop.compiler.tvm.graph import require_sizes
from modeldrop.compiler.tvm.recast import leaky
from modeldrop.compiler.tvm.refusal import refusing

# These only move or rank values, so they serve for quantised tensors as they are.
_BLIND_TO_SCALE = {
    *(
        "ARG_MAX",
        "ARG_MIN",
        "DEPTH_TO_SPACE",
        "EXPAND_DIMS",
        "GATHER",
        "GATHER_ND",
        "MIRROR_PAD",
        "PACK",
        "PAD",
        "PADV2",
    ),
    *("RESIZE_NEAREST_NEIGHBOR", "SLICE", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUEEZE"),
    *("STRIDED_SLICE", "TILE", "TOPK_V2", "TRANSPOSE", "UNPACK"),
}


def _options(op: Any, kind: Any) -> Any:
    table, options = op.BuiltinOptions(), kind()
    if table is None:
        return None
    options.Init(table.Bytes, table.Pos)
    return options


class Converter(OperatorConverter):  # type: ignore[misc]
    """Names the operator that fails, and corrects those that the front end reads differently."""

    _SUPPORTED_QUANTIZED_OPS = OperatorConverter._SUPPORTED_QUANTIZED_OPS | {
        "BATCH_MATMUL",
        *_BLIND_TO_SCALE,
    }
    convert_map: dict[str, Callable[..., Any]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        mended: dict[str, Callable[..., Any]] = self.convert_map | {
            "ARG_MAX": partial(self._with_stated_type, self.convert_map["ARG_MAX"]),
            "ARG_MIN": partial(self._with_stated_type, self.convert_map["ARG_MIN"]),
            "AVERAGE_POOL_2D": self._average_pool,
            "BATCH_MATMUL": self._batch_matmul,
            "BATCH_TO_SPACE_ND": self._batch_to_space,
            "DETECTION_POSTPROCESS": self._detect,
            "EXPAND_DIMS": self._expand_dims,
            "FULLY_CONNECTED": self._fully_connected,
            "GATHER": self._gather,
            "GATHER_ND": self._gather_nd,
            "GELU": self._gelu,
            "PRELU": self._prelu,
            "RESIZE_NEAREST_NEIGHBOR": self._resize_nearest,
            "SOFTMAX": self._softmax,
            "SPACE_TO_BATCH_ND": self._space_to_batch,
            "SQUEEZE": self._squeeze,
            "TOPK_V2": self._top_k,
            "TRANSPOSE_CONV": self._transpose_conv,
        }
        self.convert_map = {name: partial(self._convert, name, how) for name, how in mended.items()}

    def get_expr(self, index: int) -> Any:
        """The front end takes many an operand to be computed, where a file may store it."""
        if self.has_expr(index):
            return super().get_expr(index)
        return self.get_tensor_expr(self.get_tensors([index])[0])

    def _convert(self, name: str, convert: Callable[..., Any], op: Any) -> Any:
        with refusing(f"the operator {name}"):
            result = convert(op=op)
            return None if result is None else require_sizes(self.bb.normalize(result))

    def _real(self, tensor: Any) -> Any:
        value = self.get_tensor_expr(tensor)
        return self.dequantize(value, tensor) if tensor.qnn_params else value

    def _detect(self, op: Any) -> Any:
        inputs = [self._real(tensor) for tensor in self.get_input_tensors(op)]
        options = flexbuffers.Loads(op.CustomOptionsAsNumpy().tobytes())
        return relax.Tuple(routines.detect(self.bb, inputs, options))

    def _top_k(self, op: Any) -> Any:
        (source, k), (_, result) = self.get_input_tensors(op), self.get_output_tensors(op)
        if self.has_expr(k.tensor_idx) and not k.buffer.DataLength():
            raise ValueError("the size of its result depends on the data")
        value, count = self.get_tensor_expr(source), self.get_tensor_value(k).item()
        values, places = routines.top_k(self.bb, value, count, -1, largest=True)
        dtype = self.get_tensor_type_str(result.tensor.Type())
        return relax.Tuple([values, relax.op.astype(places, dtype)])

    def _gather(self, op: Any) -> Any:
        """The front end overlooks `batch_dims`, and visits each value of the result in Python."""
        source, indexes = self.get_input_tensors(op)
        options = _options(op, tflite.GatherOptions)
        shape, places = ([*map(int, self.get_tensor_shape(each))] for each in (source, indexes))
        axis, shared = (options.Axis() % len(shape), options.BatchDims()) if options else (0, 0)
        if indexes.buffer.DataLength():
            stated = self.get_tensor_value(indexes)
            if stated.min() < 0 or stated.max() >= shape[axis]:
                raise ValueError("an index lies beyond its tensor")
        if math.prod(places[:shared]) > 1:
            raise ValueError("each item of a batch has indexes of its own")
        chosen = relax.op.reshape(self.get_tensor_expr(indexes), places[shared:])
        chosen = chosen if shared else self.get_tensor_expr(indexes)
        return relax.op.take(self.get_tensor_expr(source), chosen, axis)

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

    def _with_stated_type(self, convert: Callable[..., Any], op: Any) -> Any:
        """The front end gives every index as int64."""
        (result,) = self.get_output_tensors(op)
        return relax.op.astype(convert(op=op), self.get_tensor_type_str(result.tensor.Type()))

    def _batch_matmul(self, op: Any) -> Any:
        """The front end fails on operands that broadcast."""
        options = _options(op, tflite.BatchMatMulOptions)
        turned = (options.AdjX(), options.AdjY()) if options else (False, False)
        operands = []
        for tensor, is_turned in zip(self.get_input_tensors(op), turned, strict=True):
            *outer, rows, columns = range(len(self.get_tensor_shape(tensor)))
            value = self._real(tensor)
            operands.append(
                relax.op.permute_dims(value, [*outer, columns, rows]) if is_turned else value
            )
        product, (result,) = relax.op.matmul(*operands), self.get_output_tensors(op)
        return self.quantize(product, result) if result.qnn_params else product

    def _expand_dims(self, op: Any) -> Any:
        """Keras puts one before each Conv1D, and the front end fails on all of them."""
        source, axis = self.get_input_tensors(op)
        return relax.op.expand_dims(
            self.get_tensor_expr(source), self.get_tensor_value(axis).item()
        )

    def _squeeze(self, op: Any) -> Any:
        """The front end fails unless the axes are listed."""
        (source,), options = self.get_input_tensors(op), _options(op, tflite.SqueezeOptions)
        listed = options and options.SqueezeDimsLength()
        axes = options.SqueezeDimsAsNumpy().tolist() if listed else None
        return relax.op.squeeze(self.get_tensor_expr(source), axes)

    def _gather_nd(self, op: Any) -> Any:
        """The front end transposes the indexes, which Relax then does again."""
        source, indexes = map(self.get_tensor_expr, self.get_input_tensors(op))
        return relax.op.gather_nd(source, relax.op.astype(indexes, "int64"))

    def _softmax(self, op: Any) -> Any:
        """The front end leaves out the temperature."""
        (source,), (result,) = self.get_input_tensors(op), self.get_output_tensors(op)
        value, beta = self.get_tensor_expr(source), _options(op, tflite.SoftmaxOptions).Beta()
        if source.qnn_params:
            value = self.dequantize(value, source)
        if beta != 1:
            value = relax.op.multiply(value, relax.const(beta, "float32"))
        value = relax.op.nn.softmax(value)
        return self.quantize(value, result) if result.qnn_params else value

    def _resize_nearest(self, op: Any) -> Any:
        """With aligned corners the front end rounds a half to even, and TFLite rounds it up."""
        options = _options(op, tflite.ResizeNearestNeighborOptions)
        if not options.AlignCorners():
            return self.convert_resize_nearest_neighbor(op)
        source, size = self.get_input_tensors(op)
        return relax.op.image.resize2d(
            self.get_tensor_expr(source),
            self.get_tensor_value(size).tolist(),
            layout="NHWC",
            method="nearest_neighbor",
            coordinate_transformation_mode="align_corners",
            rounding_method="round_prefer_ceil",
        )

    def _blocked(self, op: Any) -> tuple[Any, list[int], list[int], list[list[int]]]:
        """The value, its shape, the block's, and the margins at both ends of each blocked axis."""
        source, *settings = self.get_input_tensors(op)
        block, margins = (self.get_tensor_value(each).tolist() for each in settings)
        return (
            self.get_tensor_expr(source),
            [*map(int, self.get_tensor_shape(source))],
            block,
            margins,
        )

    def _space_to_batch(self, op: Any) -> Any:
        """Half of TensorFlow's dilated convolution. The front end's library would not run."""
        value, (batch, *sizes, depth), block, margins = self._blocked(op)
        value = relax.op.nn.pad(value, [0, 0, *chain(*margins), 0, 0])
        outer = [(n + sum(ends)) // b for n, ends, b in zip(sizes, margins, block, strict=True)]
        value = relax.op.reshape(value, (batch, *chain(*zip(outer, block, strict=True)), depth))
        last = 2 * len(block) + 1
        value = relax.op.permute_dims(value, [*range(2, last, 2), 0, *range(1, last, 2), last])
        return relax.op.reshape(value, (batch * math.prod(block), *outer, depth))

    def _batch_to_space(self, op: Any) -> Any:
        """The second half of TensorFlow's dilated convolution."""
        value, (items, *sizes, depth), block, margins = self._blocked(op)
        count, batch = len(block), items // math.prod(block)
        value = relax.op.reshape(value, (*block, batch, *sizes, depth))
        pairs = ((count + 1 + axis, axis) for axis in range(count))
        value = relax.op.permute_dims(value, [count, *chain(*pairs), 2 * count + 1])
        whole = [n * b for n, b in zip(sizes, block, strict=True)]
        return relax.op.strided_slice(
            relax.op.reshape(value, (batch, *whole, depth)),
            list(range(1, count + 1)),
            [before for before, _ in margins],
            [n - after for n, (_, after) in zip(whole, margins, strict=True)],
        )
