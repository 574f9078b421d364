"""Each runtime in a worker whose memory is limited, as a pool limits it to what the device has."""

from pathlib import Path

import numpy as np
import pytest

from modeldrop import system
from modeldrop.pool.machine import read_numbers
from rigs import models, variants
from rigs.memory import MIB
from rigs.worker import RunningWorker, load_of

ROOM_BYTES = 64 * MIB
ITEM = (64, 64, 1)
"""Each item of a batch takes two maps of 1 MiB."""


def tflite(path):
    model = models.Model()
    graph = model.graph()
    x, y = graph.input("x", [-1, *ITEM]), graph.output("y", [-1, 1, 1, 64])
    first, second = (graph.tensor([-1, 64, 64, 64]) for _ in range(2))
    operands = [x, graph.constant(np.ones((64, 1, 1, 1))), graph.constant(np.zeros(64))]
    steps = {"strideW": 1, "strideH": 1}
    graph.op("CONV_2D", operands, [first], "Conv2DOptions", **steps)
    near = {"filterWidth": 3, "filterHeight": 3}
    graph.op("MAX_POOL_2D", [first], [second], "Pool2DOptions", **steps, **near)
    whole = {"filterWidth": 64, "filterHeight": 64, "padding": 1}
    graph.op("AVERAGE_POOL_2D", [second], [y], "Pool2DOptions", **steps, **whole)
    return model.save(path)


def onnx(path):
    nodes = [
        ("Transpose", ["x"], ["planes"], {"perm": [0, 3, 1, 2]}),
        ("Conv", ["planes", "kernel"], ["first"]),
        ("MaxPool", ["first"], ["second"], {"kernel_shape": [3, 3]}),
        ("GlobalAveragePool", ["second"], ["y"]),
    ]
    kernel = {"kernel": np.ones((64, 1, 1, 1), "float32")}
    return variants.onnx_model(path, nodes, {"x": ["n", *ITEM]}, {"y": ["n", 64, 1, 1]}, kernel)


@pytest.mark.parametrize(
    ("runtime", "build", "code"),
    [
        ("litert", tflite, "bad_input"),
        ("mnn", lambda path: variants.compiled(tflite(path), "mnn"), "bad_input"),
        ("onnx", onnx, "too_large"),
    ],
    ids=["litert", "mnn", "onnx"],
)
def test_what_fits_is_served_whatever_came_before_and_the_rest_names_memory(
    runtime, build, code, tmp_path
):
    load = load_of(build(tmp_path / "model"), runtime=runtime) | {"threads": 2}
    with RunningWorker(load) as running:

        def serves(batch):
            y = running.outputs(np.ones((batch, *ITEM), "float32"))["y"]
            np.testing.assert_allclose(y.reshape(batch, 64), 1, atol=1e-3)

        pid = running.worker.pid
        used_bytes = read_numbers(Path(f"/proc/{pid}/status"))["VmData"] << 10
        system.limit_data(pid, used_bytes + ROOM_BYTES)
        for batch in (1, 9, 17, 24):
            serves(batch)
        failure = running.failure(np.ones((100, *ITEM), "float32"))
        assert failure.code == code and "memory" in failure.error, failure
        for batch in (1, 24):
            serves(batch)
