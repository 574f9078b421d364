"""What the corpus's index records for each model, reproduced by a worker."""

import base64
import csv
import io
import json
import subprocess

import numpy as np
import pytest
from PIL import Image

from modeldrop.fleet.recipes import prepare
from modeldrop.protocol.errors import Rejected
from modeldrop.runtimes.base import DTYPES
from rigs.corpus import CORPUS
from rigs.worker import PYTHON, request

# The runtime's public interface, under the same Python as the worker. The files are .npz.
BARE = """
import sys
import numpy as np
try:
    from ai_edge_litert.interpreter import Interpreter
except ImportError:
    from tflite_runtime.interpreter import Interpreter

for line in sys.stdin:
    model, inputs, outputs = line.strip().split("\\t")
    interpreter, given = Interpreter(model, num_threads=1), dict(np.load(inputs))
    interpreter.allocate_tensors()
    if signatures := interpreter.get_signature_list():
        got = interpreter.get_signature_runner(next(iter(signatures)))(**given)
    else:
        for tensor in interpreter.get_input_details():
            interpreter.set_tensor(tensor["index"], given[tensor["name"]])
        interpreter.invoke()
        details = interpreter.get_output_details()
        got = {tensor["name"]: interpreter.get_tensor(tensor["index"]) for tensor in details}
    got = {name: a.astype(str) if a.dtype.kind in "OS" else a for name, a in got.items()}
    np.savez(outputs, **got)
    print(flush=True)
"""
REFUSED = {
    "mobilenet_v1_0.25_128_quant_edgetpu": "edgetpu-custom-op",
    "person_detect_vela": "ethos-u",
    "multi_add_flex": "FlexAddV2",
    "person_detect": "quantized_dimension",
}
RUNNABLE = sorted({path.stem for path in CORPUS.glob("models/*.tflite")} - set(REFUSED))


@pytest.fixture(scope="module")
def measured(corpus):
    index = json.loads((corpus / "index.json").read_text())
    return {e["name"][len("models/") :].removesuffix(".tflite"): e.get("measured") for e in index}


@pytest.fixture
def serve(start, corpus):
    def serve(name, labels=None, recipe=None, **flags):
        model = corpus / "models" / f"{name}.tflite"
        ready = prepare(model, labels=labels and corpus / "labels" / labels, **flags)
        return start(model, ready.recipe | (recipe or {}), ready.labels)

    return serve


@pytest.fixture(scope="module")
def bare():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([PYTHON, "-c", BARE], **pipes) as process:

        def run(*paths):
            print(*paths, sep="\t", file=process.stdin, flush=True)
            assert process.stdout.readline()
            return np.load(paths[-1])

        yield run


@pytest.mark.parametrize("name", RUNNABLE)
def test_model_gives_the_runtimes_own_outputs(start, bare, corpus, tmp_path, name):
    model, random = corpus / "models" / f"{name}.tflite", np.random.default_rng(0)
    worker, inputs = start(model), {}
    for tensor in worker.loaded["inputs"]:
        dtype = "S3" if tensor["datatype"] == "BYTES" else DTYPES[tensor["datatype"]]
        most = 100 if "parameters" in tensor else 9
        values = random.integers(1, most, [abs(size) for size in tensor["shape"]])
        inputs[tensor["name"]] = np.asarray(values).astype(dtype)
    np.savez(tmp_path / "in.npz", **inputs)
    expected = bare(model, tmp_path / "in.npz", tmp_path / "out.npz")
    np.testing.assert_equal(worker.outputs(tmp_path / "in.npz"), dict(expected))


@pytest.mark.parametrize("name", REFUSED)
def test_model_that_cannot_run_is_refused_with_the_cause(start, corpus, name):
    with pytest.raises(Rejected, match=REFUSED[name]) as raised:
        start(corpus / "models" / f"{name}.tflite")
    assert raised.value.code == "load_failed"


def test_signature_is_chosen_by_the_job(serve, measured):
    worker, x = serve("multi_signatures"), np.float32([1, 2, 3])
    assert list(worker.loaded["signatures"]) == ["add", "sub"]
    for name, expected in measured["multi_signatures"][0]["result"].items():
        outputs = worker.outputs(request({"signature": name}, x=x))
        assert outputs["output_0"].tolist() == expected["output_0"]


@pytest.mark.parametrize(
    "name",
    ["mobilenet_v1_0.25_128_quant", "mobilenet_v2_1.0_224_quant", "tf2_mobilenet_v2_1.0_224_ptq"],
)
def test_photos_get_their_labels_with_no_options(serve, measured, corpus, name):
    worker = serve(name)
    for photo, (index, label, *_) in measured[name][0]["top1"].items():
        best = worker.result(corpus / "inputs" / photo)["predictions"]
        assert (index, label) in [(each["index"], each["label"]) for each in best[:2]]
        assert photo != "parrot.jpg" or best[0]["label"] == "macaw"


@pytest.mark.parametrize("name", ["vww_f32", "vww_int8"])
def test_person_is_told_from_no_person(serve, measured, corpus, name):
    worker = serve(name, recipe={"picture": {"mean": 0, "std": 255, "filter": "lanczos"}})
    for photo, chance in measured[name][0]["p_person"].items():
        got = worker.outputs(corpus / "inputs" / photo, {"dequantize": "true"})
        assert next(iter(got.values()))[0, 1] == pytest.approx(chance, abs=0.03)


def test_lstm_is_reset_between_digits(serve, corpus):
    worker, digits = serve("mnist_lstm_f32"), np.load(corpus / "inputs/mnist_test_1000.npz")
    answers = [worker.outputs(digit)["sequential"].argmax() for digit in digits["x"] / 255]
    assert (answers == digits["y"]).sum() == 978


def test_ssd_finds_the_cat_and_the_person(serve, measured, corpus):
    name = "ssd_mobilenet_v1_coco_uint8"
    with pytest.raises(Rejected, match=r"91 labels and the model has 90.*--label-offset -1"):
        serve(name, "ssdlite_labelmap.txt")
    worker = serve(name, "ssdlite_labelmap.txt", label_offset=-1)
    for case in measured[name]:
        _, label, _, box = case["detections_over_0_5"][0]
        found = worker.result(corpus / "inputs" / case["input"])["predictions"]
        best = next(each["box"] for each in found if each["label"] == label)
        corners = [best[side] for side in ("ymin", "xmin", "ymax", "xmax")]
        assert corners == pytest.approx(np.clip(box, 0, 1), abs=0.05)


def test_deeplab_outlines_the_bird(serve, corpus):
    worker = serve("deeplabv3_mnv2_dm05_pascal_quant", "pascal_voc_segmentation_labels.txt")
    result = worker.result(corpus / "inputs/bird_segmentation.bmp")
    assert [each["label"] for each in result["predictions"][:2]] == ["background", "bird"]
    ours = np.asarray(Image.open(io.BytesIO(base64.b64decode(result["mask"])))) == 3
    true = np.asarray(Image.open(corpus / "inputs/bird_segmentation_mask.bmp")) == 3
    assert (ours & true).sum() / (ours | true).sum() > 0.8


def test_movenet_finds_the_joints(serve, corpus):
    name = "movenet_single_pose_lightning_ptq"
    result = serve(name, recipe={"task": "keypoints"}).result(corpus / "inputs/squat.bmp")
    points = {each["index"]: each["point"] for each in result["predictions"]}
    rows = csv.DictReader((corpus / "labels" / f"{name}_reference.csv").read_text().splitlines())
    errors = [
        abs(points[int(row["keypoint_id"])][axis] - float(row[f"keypoint_{axis}"]))
        for row in rows
        for axis in "xy"
    ]
    assert len(errors) == 34
    assert np.mean(errors) < 0.015
    assert max(errors) < 0.05


def test_interleaved_streams_each_equal_a_fresh_interpreter(serve, measured, corpus):
    features = np.load(corpus / "inputs/wake_features.npz")
    clips = {name: features[name][:198].reshape(-1, 3, 40) for name in ("okay_nabu_2", "alexa_1")}
    worker, heard = serve("okay_nabu"), {name: [] for name in clips}
    for step in range(66):
        for name, clip in clips.items():
            sequence = {"sequence_id": name, "sequence_start": str(step == 0)}
            heard[name].append(worker.outputs(clip[step], sequence)["dense"].item())
    for name, clip in clips.items():
        alone = serve("okay_nabu").outputs(clip, {"sequence_id": "1", "sequence_start": "true"})
        assert heard[name] == alone["dense"].ravel().tolist()
        loudest = np.convolve(heard[name], np.ones(5) / 5 / 256).max()
        assert loudest == pytest.approx(measured["okay_nabu"][0]["max_mean_of_5"][name], abs=0.02)
