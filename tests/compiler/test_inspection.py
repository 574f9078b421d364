import os
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest

from modeldrop.compiler.importers import IMPORTED
from modeldrop.compiler.inspection import inspect
from modeldrop.protocol.errors import Rejected
from modeldrop.runtimes import base
from modeldrop.runtimes.base import TensorSpec
from rigs import models, variants


def one_operator(path, name):
    model = models.Model()
    graph = model.graph()
    graph.op(name, [graph.input("x", [1, 4])], [graph.output("y", [1, 4])])
    return model.save(path)


def refusal(path):
    with pytest.raises(Rejected) as caught:
        inspect(path).check()
    assert caught.value.code == "bad_model"
    return caught.value.message


def test_a_tflite_file_is_counted_and_weighed(tmp_path):
    report = inspect(models.dense(tmp_path / "m", np.ones((3, 5)), softmax=True))
    assert report.details == {"schema_version": 3, "subgraphs": 1}
    assert report.operators == {"FULLY_CONNECTED": 1, "SOFTMAX": 1}
    assert report.weight_bytes == 4 * (15 + 3)
    assert report.obstacles == {"litert": (), "tvm": (), "mnn": ()}


def test_quantisation_and_open_sizes_are_reported(tmp_path):
    report = inspect(models.identity(tmp_path / "m", [-1, 4], "int8", (0.5, -3)))
    assert report.description.signatures[0].inputs == (TensorSpec("x", "INT8", (-1, 4), 0.5, -3),)
    assert "tensor x is INT8" in report.obstacles["mnn"]


def test_operators_in_every_subgraph_count(tmp_path):
    report = inspect(models.slow(tmp_path / "m"))
    assert (report.details["subgraphs"], report.operators["ADD"]) == (3, 3)
    assert report.obstacles["mnn"] == ("operator WHILE cannot be imported",)
    report.check()


def test_state_stands_in_the_way_of_compiling_only(tmp_path):
    report = inspect(models.accumulator(tmp_path / "m"))
    report.check()
    assert report.obstacles["tvm"] == ("it keeps state between jobs",)


def test_a_result_sized_by_the_data_stands_in_the_way_of_compiling_only(tmp_path):
    ports = {"x": [8]}, {"y": ([1, "n"], "int64")}
    report = inspect(variants.onnx_model(tmp_path / "m", [("NonZero", ["x"], ["y"])], *ports))
    cause = ("operator NonZero sizes its result by the data",)
    assert report.obstacles == {"onnx": (), "tvm": cause, "mnn": cause}


@pytest.mark.parametrize(
    ("operator", "cause"),
    [
        ("edgetpu-custom-op", "Edge TPU"),
        ("ethos-u", "Ethos-U"),
        ("FlexErf", "TensorFlow"),
        ("MyLayer", "custom"),
    ],
)
def test_an_operator_that_litert_lacks_is_named(tmp_path, operator, cause):
    message = refusal(one_operator(tmp_path / "m", operator))
    assert f"operator {operator} " in message
    assert cause in message


def test_an_onnx_file_is_counted_and_weighed(tmp_path):
    path = variants.onnx_classifier(tmp_path / "misnamed.tflite", batch="n")
    report = inspect(path)
    assert (report.runtime, report.details["opset"], report.operators["Conv"]) == ("onnx", 17, 1)
    assert report.weight_bytes == 4 * (162 + 6 + 30 + 5)
    assert report.description.signatures[0].inputs[0].shape == (-1, 3, 12, 10)


def test_a_custom_onnx_operator_is_named(tmp_path):
    nodes = [("Warp", ["x"], ["y"], {"domain": "org.example"})]
    path = variants.onnx_model(tmp_path / "m", nodes, {"x": [1]}, {"y": [1]})
    assert "operator org.example.Warp is a custom one" in refusal(path)


def test_onnx_weights_in_a_second_file_that_is_missing_are_named(tmp_path):
    path = variants.onnx_classifier(tmp_path / "m.onnx")
    onnx.save_model(
        onnx.load(path), path, save_as_external_data=True, size_threshold=0, location="w.data"
    )
    (tmp_path / "w.data").unlink()
    assert "weights are in w.data, which is not beside it" in refusal(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"x", "is not a model"),
        (b"<!DOCTYPE html><title>Not found</title>", "is not a model"),
        (bytes(4096), "is not a model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"\x7fELF" + bytes(12), "cut short"),
    ],
    ids=range(7),
)
def test_what_is_no_model_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "m.tflite").write_bytes(content)
    message = refusal(tmp_path / "m.tflite")
    assert cause in message
    assert "m.tflite" in message


def test_what_is_no_file_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is not a file" in refusal(tmp_path / "pipe")
    assert "is not a file" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent")


@pytest.fixture(params=["litert", "onnx", "mnn"])
def whole(request, tmp_path):
    if request.param == "litert":
        return models.dense(tmp_path / "m", np.ones((3, 5)), softmax=True).read_bytes()
    path = variants.onnx_classifier(tmp_path / "m")
    return (path if request.param == "onnx" else variants.compiled(path, "mnn")).read_bytes()


def test_a_file_cut_anywhere_is_refused(tmp_path, whole):
    # The last bytes of a flatbuffer may be padding.
    for size in range(1, len(whole) - 8, 7):
        (tmp_path / "cut").write_bytes(whole[:size])
        assert "cut short" in refusal(tmp_path / "cut"), size


def test_damage_gives_a_report_or_a_refusal_and_nothing_else(tmp_path, whole, monkeypatch):
    # Without MNN, no damaged file costs a child process.
    monkeypatch.setitem(sys.modules, "MNN", None)
    dice, codes = random.Random(0), set()
    for _ in range(400):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[dice.randrange(len(whole))] = dice.randrange(256)
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            inspect(tmp_path / "damaged").check()
        except Rejected as error:
            codes.add(error.code)
    assert codes == {"bad_model"}


def test_the_lists_of_operators_are_those_of_mnns_converter():
    for runtime, framework in (("litert", "TFLITE"), ("onnx", "ONNX")):
        script = f"import _tools; _tools.mnnconvert(['mnnconvert', '-f', '{framework}', '--OP'])"
        lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
        listed = {line.strip() for line in lines if line.strip().isidentifier()}
        assert set(IMPORTED[runtime]["mnn"]) - {"TFLite_Detection_PostProcess"} == listed


def test_the_lists_of_operators_are_those_of_tvms_front_ends(tmp_path):
    script = """if True:
        import sys, tflite
        from tvm.relax.frontend.onnx.onnx_frontend import _get_convert_map
        from tvm.relax.frontend.tflite.tflite_frontend import OperatorConverter
        model = tflite.Model.GetRootAsModel(open(sys.argv[1], "rb").read(), 0)
        print(*OperatorConverter(model, model.Subgraphs(0), None, None).convert_map)
        print(*_get_convert_map(), "If")
    """
    command = [sys.executable, "-c", script, models.affine(tmp_path / "m", 1, 0)]
    for_tflite, for_onnx = subprocess.check_output(command, text=True).splitlines()
    assert set(IMPORTED["litert"]["tvm"]) == set(for_tflite.split()) - {"DETECTION_POSTPROCESS"}
    assert set(IMPORTED["onnx"]["tvm"]) == set(for_onnx.split())


REFUSED = {
    "mobilenet_v1_0.25_128_quant_edgetpu.tflite": "edgetpu-custom-op",
    "person_detect_vela.tflite": "ethos-u",
    "multi_add_flex.tflite": "FlexAddV2",
    "person_detect.tflite": "quantized_dimension",
    "squeezenet_v1.1_noweights.mnn": "conv1 has no weights",
    "ultraface_rfb_320_int8.mnn": "EltwiseInt8",
}


@pytest.mark.parametrize("name", REFUSED)
def test_public_models_that_cannot_run_are_refused_with_the_cause(corpus, name):
    assert REFUSED[name] in refusal(corpus / "models" / name)


def test_public_models_are_described_as_litert_describes_them(corpus):
    paths = [path for path in (corpus / "models").glob("*.tflite") if path.name not in REFUSED]
    assert paths
    for path in paths:
        report = inspect(path)
        report.check()
        loaded = base.load(base.Source("litert", {"model": str(path)}), 1).describe()
        if "TFLite_Detection_PostProcess" in report.operators:
            # The file holds no shapes for that operator's outputs.
            assert report.description.signatures[0].inputs == loaded.signatures[0].inputs
        else:
            assert report.description == loaded, path.name
