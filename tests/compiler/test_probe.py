import struct

import numpy as np

from modeldrop.compiler.inspection import inspect
from rigs import models
from rigs.local import results


def test_custom_operator_that_litert_runs_is_not_refused(tmp_path):
    model = models.Model()
    graph = model.graph()
    x, y = graph.input("x", [1, 1, 1, 1]), graph.output("y", [1, 2, 2, 1])
    weights, bias = graph.constant(np.reshape([1, 2, 3, 4], (1, 2, 2, 1))), graph.constant([10])
    graph.op("Convolution2DTransposeBias", [x, weights, bias], [y])
    # MediaPipe's options are a C struct: SAME padding, and strides of 2.
    graph.raw.operators[0].customOptions = list(struct.pack("<3i", 1, 2, 2))
    path = model.save(tmp_path / "m.tflite")
    assert inspect(path).obstacles["litert"] == ()
    (tmp_path / "job.json").write_text("[2]")
    (result,) = results("predict", path, tmp_path / "job.json")
    assert result["outputs"][0]["data"] == [12, 14, 16, 18]
