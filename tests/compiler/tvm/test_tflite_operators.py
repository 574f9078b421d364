"""Operators that TVM's TFLite front end fails on or misreads, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from modeldrop.compiler.inspection import inspect
from modeldrop.compiler.tvm import targets
from modeldrop.protocol.errors import Rejected
from modeldrop.runtimes import base
from rigs import models

SHAPE = [1, 4, 6, 4]
WEIGHTS = np.random.default_rng(0).normal(size=(1, 3, 3, 8))
SLIDING = {"strideH": 1, "strideW": 1}
ANY_TYPE = {
    "squeeze": ("SQUEEZE", [], [4, 6, 4], "SqueezeOptions", {}),
    "expand": ("EXPAND_DIMS", [-3], [1, 4, 1, 6, 4], None, {}),
    "gather": ("GATHER_ND", [[[0, 1], [0, 3]]], [2, 6, 4], None, {}),
    "pad": ("PAD", [[[0, 0], [1, 2], [3, 0], [0, 1]]], [1, 7, 9, 5], None, {}),
    "transpose": ("TRANSPOSE", [[0, 3, 1, 2]], [1, 4, 4, 6], None, {}),
    "slice": ("SLICE", [[0, 1, 2, 1], [1, -1, 3, 2]], [1, 3, 3, 2], None, {}),
    "nearest": (
        *("RESIZE_NEAREST_NEIGHBOR", [[7, 11]], [1, 7, 11, 4]),
        *("ResizeNearestNeighborOptions", {"alignCorners": True}),
    ),
}
FLOAT = {
    "softmax": ("SOFTMAX", [], SHAPE, "SoftmaxOptions", {"beta": 2.5}),
    "product": (
        *("BATCH_MATMUL", [WEIGHTS.reshape(1, 18, 4)], [1, 4, 6, 18]),
        *("BatchMatMulOptions", {"adjY": True}),
    ),
    "depthwise": (
        *("DEPTHWISE_CONV_2D", [WEIGHTS, np.ones(8)], [1, 4, 6, 8]),
        *("DepthwiseConv2DOptions", SLIDING | {"depthMultiplier": 0}),
    ),
    "running sum": ("CUMSUM", [2], SHAPE, "CumsumOptions", {}),
}


def constant(graph, value):
    return graph.constant(value, "int32" if np.asarray(value).dtype.kind == "i" else "float32")


@pytest.mark.parametrize(
    ("dtype", "quantization", "cases"),
    [("float32", None, ANY_TYPE | FLOAT), ("int8", (0.05, 3), ANY_TYPE)],
    ids=["float", "int8"],
)
def test_each_gives_litert_s_numbers(compiled, tmp_path, dtype, quantization, cases):
    model = models.Model()
    graph = model.graph()
    x = graph.input("x", SHAPE, dtype, quantization)
    for name, (operator, operands, shape, options, fields) in cases.items():
        inputs = [x, *(constant(graph, each) for each in operands)]
        graph.op(
            operator, inputs, [graph.output(name, shape, dtype, quantization)], options, **fields
        )
    best = graph.output("best", SHAPE[:3], "int32")
    graph.op("ARG_MAX", [x, constant(graph, 3)], [best], "ArgMaxOptions", outputType=2)
    values = np.random.default_rng(0).permutation(96).reshape(SHAPE) - 48
    job = {"x": (values if quantization else values / 48).astype(dtype)}
    compiled(model.save(tmp_path / "model.tflite")).assert_agrees(job)


def test_a_dilated_convolution_as_tensorflow_writes_it(compiled, tmp_path):
    model = models.Model()
    graph = model.graph()
    x, block = graph.input("x", [2, 5, 7, 8]), constant(graph, [2, 3])
    operands = [x, block, constant(graph, [[2, 3], [3, 5]])]
    x = graph.op("SPACE_TO_BATCH_ND", operands, [graph.tensor([12, 5, 5, 8])])
    operands = [x, graph.constant(WEIGHTS), graph.constant([1])]
    result = graph.tensor([12, 3, 3, 1])
    x = graph.op("CONV_2D", operands, [result], "Conv2DOptions", padding=1, **SLIDING)
    operands = [x, block, constant(graph, [[0, 1], [0, 2]])]
    graph.op("BATCH_TO_SPACE_ND", operands, [graph.output("y", [2, 5, 7, 1])])
    compiled(model.save(tmp_path / "model.tflite")).assert_agrees()


def one_operator(path, name, shape):
    model = models.Model()
    graph = model.graph()
    graph.op(name, [graph.input("x", [3])], [graph.output("y", shape)])
    return model.save(path)


def test_a_model_that_needs_no_kernel_still_links(compiled, tmp_path):
    library = compiled(one_operator(tmp_path / "model.tflite", "ZEROS_LIKE", [3]))
    assert not library.kernels
    library.assert_agrees()


def test_an_operator_that_would_fail_only_on_the_device_is_refused(build, tmp_path):
    source = one_operator(tmp_path / "model.tflite", "MATRIX_DIAG", [3, 3])
    assert "MATRIX_DIAG" in inspect(source).obstacles["tvm"][0]
    with pytest.raises(Rejected, match="operator MATRIX_DIAG"):
        build(source, targets.resolve("native"), tmp_path / "out")


def test_narrow_weights_give_the_numbers_of_their_float_values(compiled, tmp_path):
    """LiteRT would round the input too, so the reference is the same layers in float."""
    random, steps = np.random.default_rng(0), {}
    layers = {
        "CONV_2D": ((8, 3, 3, 4), 0, [1, 4, 6, 8], "Conv2DOptions", SLIDING),
        "DEPTHWISE_CONV_2D": ((1, 3, 3, 4), 3, SHAPE, "DepthwiseConv2DOptions", SLIDING),
        "FULLY_CONNECTED": ((5, 96), 0, [1, 5], "FullyConnectedOptions", {}),
    }

    def saved(is_narrow):
        model = models.Model()
        graph = model.graph()
        x = graph.input("x", SHAPE)
        for name, (sizes, axis, shape, options, fields) in layers.items():
            stored = steps.setdefault(name, random.integers(-127, 128, sizes))
            scales = 2.0 ** -(7 + np.arange(sizes[axis]))
            along = [-1 if nth == axis else 1 for nth in range(len(sizes))]
            for form in ("dynamic range", "dequantised", "half"):
                real = stored * scales.reshape(along)
                if not is_narrow:
                    weights = graph.constant(real)
                elif form == "half":
                    weights = graph.constant(real, "float16")
                else:
                    weights = graph.constant(stored, "int8")
                    graph.raw.tensors[weights].quantization = schema.QuantizationParametersT(
                        scale=list(scales), zeroPoint=[0] * len(scales), quantizedDimension=axis
                    )
                if is_narrow and form != "dynamic range":
                    weights = graph.op("DEQUANTIZE", [weights], [graph.tensor(sizes)])
                inputs = [x, weights, graph.constant(np.ones(shape[-1]))]
                graph.op(name, inputs, [graph.output(f"{name} {form}", shape)], options, **fields)
        return model.save(tmp_path / f"{is_narrow}.tflite")

    built = compiled(saved(True))
    built.source = base.load(base.Source("litert", {"model": str(saved(False))}), 1)
    # A kernel may round its input to 8 bits, as LiteRT does.
    built.assert_agrees(atol=0.05)


def test_the_best_rows_as_yolo26_picks_them(compiled, tmp_path):
    model = models.Model()
    graph = model.graph()
    scores, rows = graph.input("scores", [1, 40]), graph.input("rows", [1, 40, 3])
    results = [graph.output("best", [1, 7]), graph.output("places", [1, 7], "int32")]
    graph.op("TOPK_V2", [scores, constant(graph, 7)], results)
    chosen = [graph.output("chosen", [1, 7, 3])]
    graph.op("GATHER", [rows, results[1]], chosen, "GatherOptions", axis=1, batchDims=1)
    built = compiled(model.save(tmp_path / "model.tflite"))
    built.assert_agrees({name: values.round(1) for name, values in built.noise().items()})


@pytest.mark.parametrize("by_class", [False, True])
def test_an_ssd_s_boxes_are_decoded_and_suppressed(compiled, tmp_path, by_class):
    model, random = models.Model(), np.random.default_rng(0)
    graph = model.graph()
    inputs = [graph.input("codes", [1, 60, 4]), graph.input("scores", [1, 60, 4])]
    inputs.append(graph.constant(random.uniform(0.3, 0.6, (60, 4))))
    outputs = [graph.output(name, []) for name in ("boxes", "classes", "best", "count")]
    graph.op("TFLite_Detection_PostProcess", inputs, outputs)
    options = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"use_regular_nms": by_class, "detections_per_class": 5}
    options |= {"nms_score_threshold": 0.2, "nms_iou_threshold": 0.5}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    graph.raw.operators[-1].customOptions = list(flexbuffers.Dumps(options))
    built = compiled(model.save(tmp_path / "model.tflite"))
    assert built.model.describe() == built.source.describe()
    job = built.noise()
    for offset in (0, -0.75, -2):
        job["scores"] = built.noise()["scores"] + np.float32(offset)
        expected, actual = (each.infer(job, "") for each in (built.source, built.model))
        count = int(expected["count"].item())
        assert (actual["count"].item(), count > 0) == (count, offset > -2)
        # LiteRT leaves in the other places whatever was there.
        for name in ("boxes", "classes", "best"):
            np.testing.assert_allclose(actual[name][0, :count], expected[name][0, :count], 1e-5)
