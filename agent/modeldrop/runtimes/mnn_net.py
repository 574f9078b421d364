"""What an MNN file says about itself, read without MNN. Bare numbers are fields of its schema."""

import json
import struct
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

from modeldrop.runtimes.base import DTYPES, Description, Signature, TensorSpec
from modeldrop.runtimes.flatbuffer import Bytes, Table

_FIRST_OPERATORS = """
    AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll Cast Concat
    Const Convolution ConvolutionDepthwise Crop CropAndResize ImageProcess Deconvolution
    DeconvolutionDepthwise Dequantize DetectionOutput Dropout Eltwise ELU Unique Exp ExpandDims
    Fill Flatten Im2Col Gather GatherV2 Im2Seq InnerProduct Input Interp Log LRN LSTM MatMul MoE
    NonMaxSuppression NonMaxSuppressionV2 Normalize Pack Padding Permute Pooling Power PReLU
    PriorBox Proposal QuantizedAvgPool QuantizedBiasAdd QuantizedConcat QuantizedDepthwiseConv2D
    QuantizedLogistic RasterAndInterpolate QuantizedMaxPool Texture RasterDiff QuantizedReshape
    QuantizedSoftmax QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin Reduction ReLU ReLU6
    RequantizationRange Requantize Reshape Resize RNN ROIPooling Scale Selu Seq2Out Shape Sigmoid
    Size Slice SliceTf Softmax SpaceToBatchND SpatialProduct Col2Im Segment Squeeze StridedSlice
    CastLike StringSplit StringToNumber TanH TfQuantizedConv2D Threshold Tile TopKV2 Transpose
    UnaryOp Unpack Where Moments RNNSequenceGRU BatchMatMul Unsqueeze CosineSimilarity DepthToSpace
    SpaceToDepth ReverseSequence Pooling3D Convolution3D MatrixBandPart GatherND
    DetectionPostProcess UnravelIndex ScatterNd OneHot BroadcastTo Dilation2D
"""
_RUNS = {
    0: _FIRST_OPERATORS,
    128: "Raster ConvertTensor ArgMin LinSpace RandomUniform",
    256: "Plugin Select ZerosLike",
    512: "Extra ConvInt8 Int8ToFloat DepthwiseConvInt8",
    517: "FloatToInt8 EltwiseInt8",
    600: "While If",
    603: "LayerNorm GridSample",
}
_OPERATORS = {
    number: name for first, run in _RUNS.items() for number, name in enumerate(run.split(), first)
}
_SIZED_BY_DATA = "sizes its result by the data, which an MNN session cannot do"
_UNRUNNABLE = {
    "EltwiseInt8": "is gone from MNN 3 (quantise the model again)",
    "Where": _SIZED_BY_DATA,
    "Unique": _SIZED_BY_DATA,
    "NonMaxSuppressionV2": _SIZED_BY_DATA,
}
_BLOB, _CONVOLUTION = 7, 9
_BLOB_ITEM_BYTES = {3: 1, 4: 1, 5: 4, 6: 8, 7: 4}
_MARK = "modeldrop:"


class Interface(NamedTuple):
    """How the source model looked to clients. `compile` keeps it in the file's `bizCode`."""

    signature: Signature
    inputs: dict[str, str]
    """MNN's name for each of the signature's inputs."""
    outputs: dict[str, str]

    @property
    def description(self) -> Description:
        return Description((self.signature,))

    def encode(self) -> str:
        fields = self._asdict() | {"format": 1, "signature": asdict(self.signature)}
        return _MARK + json.dumps(fields, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> Self:
        """Raises ValueError, KeyError or TypeError."""
        fields = json.loads(text.removeprefix(_MARK))
        if fields["format"] != 1:
            raise ValueError(f"format {fields['format']}")
        signature = fields["signature"]
        inputs, outputs = (tuple(map(_spec, signature[role])) for role in ("inputs", "outputs"))
        return cls(
            Signature(signature["name"], inputs, outputs),
            {spec.name: fields["inputs"][spec.name] for spec in inputs},
            {spec.name: fields["outputs"][spec.name] for spec in outputs},
        )


def _spec(fields: dict[str, Any]) -> TensorSpec:
    if fields["datatype"] not in DTYPES:
        raise ValueError(f"type {fields['datatype']}")
    return replace(TensorSpec(**fields), shape=tuple(map(int, fields["shape"])))


class Net:
    """Raises struct.error or IndexError unless `data` is a whole MNN model."""

    def __init__(self, data: Bytes) -> None:
        net = Table.root(data)
        self.operators: list[str] = []
        self.input_shapes: dict[str, tuple[int, ...]] = {}
        self.weight_bytes = 0
        self.subgraphs = len(net.tables(10))
        self.quantised = any(tensor.table(4) for tensor in net.tables(1))
        self.obstacles: list[str] = []
        self.interface: Interface | None = None

        names = net.texts(7)
        weightless = []
        for operator in net.tables(3):
            number = operator.number(5, "i")
            kind = _OPERATORS.get(number, f"OpType_{number}")
            parameters = operator.table(2)
            if kind == "Input" and parameters:
                self.input_shapes[names[operator.numbers(4, "I")[0]]] = parameters.numbers(0, "i")
                continue
            self.operators.append(kind)
            if parameters and operator.number(1, "B") == _BLOB:
                sizes = _BLOB_ITEM_BYTES.items()
                self.weight_bytes += sum(len(parameters.blob(f)) * size for f, size in sizes)
            elif parameters and operator.number(1, "B") == _CONVOLUTION:
                size = _convolution_bytes(parameters)
                self.weight_bytes += size
                # A second input would bring the weights.
                if not size and len(operator.numbers(0, "i")) == 1:
                    weightless.append(f"{kind} {operator.text(3)}")
        if not (self.input_shapes and self.operators):
            raise struct.error("there are no inputs or no operators")

        if weightless:
            self.obstacles.append(
                f"operator {weightless[0]} has no weights "
                "(the file was saved for benchmarks, or with external data)"
            )
        self.obstacles += [
            f"operator {kind} {why}" for kind, why in _UNRUNNABLE.items() if kind in self.operators
        ]
        if self.subgraphs:
            flow = " and ".join(kind for kind in ("While", "If") if kind in self.operators)
            self.obstacles.append(f"operator {flow} has subgraphs, which an MNN session cannot run")
        if (code := net.text(0)).startswith(_MARK):
            try:
                self.interface = Interface.decode(code)
            except (ValueError, KeyError, TypeError):
                self.obstacles.append("it is damaged, or a newer modeldrop compiled it")


def _convolution_bytes(parameters: Table) -> int:
    quantised = (parameters.table(field) for field in (3, 4))
    return 4 * len(parameters.blob(1)) + sum(len(table.blob(0)) for table in quantised if table)
