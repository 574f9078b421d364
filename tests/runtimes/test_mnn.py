import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from modeldrop.compiler.inspection import inspect
from modeldrop.protocol.errors import Rejected
from modeldrop.runtimes import base
from modeldrop.runtimes.base import Source, TensorSpec
from rigs import models, variants


def load(path, runtime="mnn"):
    return base.load(Source(runtime, {"model": str(path)}), 1)


def convolution(path):
    """NHWC in and out, with an open batch, behind a signature that renames both."""
    model = models.Model()
    graph = model.graph()
    x, y = graph.input("serving_default_x:0", [-1, 6, 5, 3]), graph.output("Call:0", [-1, 6, 5, 7])
    kernel = graph.constant(np.random.default_rng(0).normal(size=(7, 3, 3, 3)))
    operands = [x, kernel, graph.constant(np.arange(7))]
    graph.op("CONV_2D", operands, [y], "Conv2DOptions", strideW=1, strideH=1)
    signature = schema.SignatureDefT()
    signature.signatureKey = "serving_default"
    signature.inputs, signature.outputs = [schema.TensorMapT()], [schema.TensorMapT()]
    vars(signature.inputs[0]).update(name='the "picture", é', tensorIndex=x)
    vars(signature.outputs[0]).update(name="--map", tensorIndex=y)
    model.raw.signatureDefs = [signature]
    return model.save(path)


def test_a_variant_keeps_the_sources_signature_layout_and_open_batch(tmp_path):
    path = convolution(tmp_path / "model.tflite")
    source, variant = load(path, "litert"), load(variants.compiled(path, "mnn"))
    assert variant.describe() == source.describe()
    for batch in (1, 3, 1):
        picture = np.random.default_rng(batch).random((batch, 6, 5, 3), "float32")
        wanted, got = (
            model.infer({'the "picture", é': picture}, "serving_default")["--map"]
            for model in (source, variant)
        )
        np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)


@pytest.fixture
def counter(tmp_path):
    path = variants.onnx_model(
        tmp_path / "model.onnx",
        [("Add", ["a", "b"], ["sum"]), ("Greater", ["a", "b"], ["more"])],
        {"a": ["n"], "b": ["n"]},
        {"sum": ["n"], "more": (["n"], "bool")},
        dtype="int64",
    )
    return load(variants.compiled(path, "mnn"))


def test_types_that_mnn_lacks_reach_clients_as_the_source_has_them(counter):
    outputs = counter.infer({"a": np.int64([5, -7]), "b": np.int64([1, 2])}, "")
    np.testing.assert_array_equal(outputs["sum"], np.int64([6, -5]), strict=True)
    np.testing.assert_array_equal(outputs["more"], np.array([True, False]), strict=True)


def test_a_number_beyond_32_bits_is_refused_not_wrapped(counter):
    with pytest.raises(Rejected, match="input a must fit 32 bits"):
        counter.infer({"a": np.int64([2**32 + 1]), "b": np.int64([1])}, "")


def test_shapes_that_do_not_fit_fail_that_job_only(counter):
    good = {"a": np.int64([1, 2]), "b": np.int64([3, 4])}
    counter.infer(good, "")
    with pytest.raises(Rejected, match=r"cannot take the shapes a \[2\], b \[3\]"):
        counter.infer(good | {"b": np.int64([1, 2, 3])}, "")
    assert counter.infer(good, "")["sum"].tolist() == [4, 6]


@pytest.fixture
def pooling(tmp_path):
    nodes = [("MaxPool", ["x"], ["y"], {"kernel_shape": [2, 2], "strides": [2, 2]})]
    ports = {"x": [1, 3, "height", 8]}, {"y": [1, 3, "half", 4]}
    return variants.compiled(variants.onnx_model(tmp_path / "m", nodes, *ports), "mnn").read_bytes()


def test_a_file_from_mnns_own_converter_is_described_with_its_open_sizes(pooling, tmp_path):
    (tmp_path / "plain").write_bytes(pooling.replace(b"modeldrop:", b"otherwise:"))
    (signature,) = inspect(tmp_path / "plain").description.signatures
    assert signature.inputs == (TensorSpec("x", "FP32", (1, 3, -1, 8)),)
    assert signature.outputs == (TensorSpec("y", "FP32", (1, 3, -1, 4)),)


def test_a_variant_of_a_newer_format_is_refused(pooling, tmp_path):
    newer = tmp_path / "newer.mnn"
    newer.write_bytes(pooling.replace(b'"format":1', b'"format":2'))
    with pytest.raises(Rejected, match="a newer modeldrop"):
        load(newer)


@pytest.mark.parametrize(
    "name", ["vww_f32", "resnet8_f32", "resnet_large_f32", "ultraface_slim_320"]
)
def test_public_float_models_answer_as_on_litert(corpus, name):
    path = corpus / "models" / f"{name}.tflite"
    source, variant = load(path, "litert"), load(variants.compiled(path, "mnn"))
    assert variant.describe() == source.describe()
    (signature,) = source.describe().signatures
    (spec,) = signature.inputs
    photo = Image.open(corpus / "inputs" / "grace_hopper.bmp").resize(spec.shape[2:0:-1])
    inputs = {spec.name: np.asarray(photo, "float32")[None] / 255}
    got = variant.infer(inputs, signature.name)
    for output, wanted in source.infer(inputs, signature.name).items():
        np.testing.assert_allclose(got[output], wanted, atol=1e-3, strict=True)


@pytest.mark.parametrize(
    ("name", "anchor"), [("ultraface_slim_320", 4271), ("ultraface_slim_320_int8", 4381)]
)
def test_public_mnn_files_find_the_face(corpus, name, anchor):
    model = load(corpus / "models" / f"{name}.mnn")
    (signature,) = model.describe().signatures
    assert signature.inputs == (TensorSpec("input", "FP32", (1, 3, 240, 320)),)
    photo = Image.open(corpus / "inputs" / "grace_hopper.bmp").resize((320, 240), Image.BILINEAR)
    planes = (np.asarray(photo, "float32").transpose(2, 0, 1)[None] - 127) / 128
    scores = model.infer({"input": planes}, "")["scores"][0, :, 1]
    assert scores[anchor] > 0.99
    assert np.median(scores) < 0.2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("squeezenet_v1.1_noweights", "conv1 has no weights"),
        ("ultraface_rfb_320_int8", "EltwiseInt8"),
    ],
)
def test_public_mnn_files_that_cannot_run_are_refused_with_the_cause(corpus, name, cause):
    with pytest.raises(Rejected, match=cause) as caught:
        load(corpus / "models" / f"{name}.mnn")
    assert caught.value.code == "load_failed"
