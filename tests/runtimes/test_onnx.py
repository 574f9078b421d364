import os
import subprocess
import sys

import numpy as np
import pytest

from modeldrop.protocol.errors import Rejected
from modeldrop.runtimes import base
from modeldrop.runtimes.base import Source, TensorSpec
from rigs import variants


def load(path):
    return base.load(Source("onnx", {"model": str(path)}), 1)


def test_each_job_chooses_an_open_size(tmp_path):
    model = load(variants.onnx_affine(tmp_path / "m.onnx", 2, 1, batch="n"))
    assert model.describe().signatures[0].inputs == (TensorSpec("x", "FP32", (-1, 4)),)
    for batch in (3, 1):
        assert (
            model.infer({"x": np.ones((batch, 4), "float32")}, "")["y"].tolist()
            == [[3] * 4] * batch
        )


def test_strings_go_in_and_out_as_bytes(tmp_path):
    nodes = [("Identity", ["x"], ["y"])]
    model = load(variants.onnx_model(tmp_path / "m", nodes, {"x": [2]}, {"y": [2]}, dtype=object))
    words = ["größe".encode(), b""]
    assert model.infer({"x": np.array(words, object)}, "")["y"].tolist() == words
    with pytest.raises(Rejected, match="input x must hold UTF-8"):
        model.infer({"x": np.array([b"\xff", b""], object)}, "")


def test_a_runtime_error_fails_that_job_only(tmp_path):
    nodes, table = [("Gather", ["table", "i"], ["y"])], {"table": np.float32([10, 20])}
    model = load(
        variants.onnx_model(tmp_path / "m", nodes, {"i": ([1], "int64")}, {"y": [1]}, table)
    )
    with pytest.raises(Rejected, match="out of data bounds") as caught:
        model.infer({"i": np.int64([2])}, "")
    assert caught.value.code == "inference_failed"
    assert model.infer({"i": np.int64([1])}, "")["y"].tolist() == [20]


def test_an_unknown_operator_is_named(tmp_path):
    path = variants.onnx_model(tmp_path / "m", [("Wobble", ["x"], ["y"])], {"x": [1]}, {"y": [1]})
    with pytest.raises(Rejected, match="Wobble"):
        load(path)


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    # The hook ends the process at the import, so that a failing test sends nothing either.
    script = """if True:
        import os, sys
        from modeldrop.runtimes import base

        class Hook:
            def find_spec(name, *rest):
                if name == "onnxruntime":
                    sys.exit(os.environ["ORT_DISABLE_TELEMETRY"])

        sys.meta_path.insert(0, Hook)
        base.load(base.Source("onnx", {"model": "unused"}), 1)
    """
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stderr == b"1\n"
