"""What the corpus's index records for each model, reproduced through a broker.

With --full, a device on tflite-runtime and one on each other runtime that takes the model join in.
"""

import base64
import csv
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from modeldrop import Rejected
from modeldrop.runtimes.base import DTYPES
from rigs import variants
from rigs.broker import Mosquitto
from rigs.corpus import CORPUS
from rigs.fleet import Fleet

# The runtime's public interface, under the same Python as the device. The files are .npz.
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


def pytest_generate_tests(metafunc):
    others = ["tflite-runtime", "tvm", "mnn"] if metafunc.config.getoption("full") else []
    metafunc.parametrize("device", ["litert", *others], indirect=True, scope="module")


@pytest.fixture(scope="module")
def device(request, corpus, tmp_path_factory):
    """Named after its runtime. Each test replaces its one model."""
    folder, runtime = tmp_path_factory.mktemp("corpus"), request.param
    python = os.environ["TEST_TFLITE_PYTHON"] if runtime == "tflite-runtime" else sys.executable
    broker = Mosquitto(folder / "broker")
    fleet = Fleet(folder, broker)
    wanted = runtime.replace("tflite-runtime", "litert")
    device = fleet.daemon(runtime, f'model.m.runtime = "{wanted}"', start=False)
    device.command = [python, "-m", "modeldrop"]
    yield device.start()
    fleet.close()
    broker.stop()


class Served:
    def __init__(self, device):
        self.device = device
        self.loaded = device.fleet.client.status()[device.name].models["m"].serving.model_dump()

    def submit(self, job, parameters=None):
        client = self.device.fleet.client
        return client.submit("m", job, device=self.device.name, parameters=parameters)

    def result(self, job):
        return self.submit(job).result().response

    def outputs(self, job, parameters=None):
        return self.submit(job, parameters).result().outputs


@pytest.fixture
def serve(device, corpus, tmp_path):
    def serve(name, labels=None, recipe=None, **flags):
        files = [corpus / "models" / f"{name}.tflite"]
        if device.name in ("tvm", "mnn"):
            try:
                files.append(variants.compiled(files[0], device.name))
            except Rejected as error:
                pytest.skip(f"{device.name} does not take {name}: {error}")
        if recipe:
            flags["recipe"] = tmp_path / "recipe.toml"
            flags["recipe"].write_text(recipe)
        labels = labels and corpus / "labels" / labels
        device.fleet.push(*files, labels=labels, allow_interface_change=True, **flags)
        served = Served(device)
        assert served.loaded["runtime"] == device.name.replace("tflite-runtime", "litert")
        return served

    return serve


@pytest.fixture(scope="module")
def interpreted(device):
    if device.name in ("tvm", "mnn"):
        pytest.skip("it is about the TFLite interpreters")


@pytest.fixture(scope="module")
def bare(device, interpreted):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([device.command[0], "-c", BARE], **pipes) as process:

        def run(*paths):
            print(*paths, sep="\t", file=process.stdin, flush=True)
            assert process.stdout.readline()
            return np.load(paths[-1])

        yield run


@pytest.mark.parametrize("name", RUNNABLE)
def test_model_gives_the_runtimes_own_outputs(serve, bare, corpus, tmp_path, name):
    model, random = corpus / "models" / f"{name}.tflite", np.random.default_rng(0)
    served, inputs = serve(name), {}
    for tensor in served.loaded["inputs"]:
        dtype = "S3" if tensor["datatype"] == "BYTES" else DTYPES[tensor["datatype"]]
        most = 100 if "parameters" in tensor else 9
        values = random.integers(1, most, [abs(size) for size in tensor["shape"]])
        inputs[tensor["name"]] = np.asarray(values).astype(dtype)
    np.savez(tmp_path / "in.npz", **inputs)
    expected = bare(model, tmp_path / "in.npz", tmp_path / "out.npz")
    got = served.outputs(tmp_path / "in.npz")
    texts = {name: array.astype(str) for name, array in got.items() if array.dtype.hasobject}
    np.testing.assert_equal(got | texts, dict(expected))


@pytest.mark.parametrize("name", REFUSED)
def test_model_that_cannot_run_is_refused_with_the_cause(serve, interpreted, name):
    with pytest.raises(Rejected, match=REFUSED[name]):
        serve(name)


def test_signature_is_chosen_by_the_job(serve, measured):
    served, x = serve("multi_signatures"), np.float32([1, 2, 3])
    assert list(served.loaded["signatures"]) == ["add", "sub"]
    for name, expected in measured["multi_signatures"][0]["result"].items():
        outputs = served.outputs({"x": x}, {"signature": name})
        assert outputs["output_0"].tolist() == expected["output_0"]


@pytest.mark.parametrize(
    "name",
    ["mobilenet_v1_0.25_128_quant", "mobilenet_v2_1.0_224_quant", "tf2_mobilenet_v2_1.0_224_ptq"],
)
def test_photos_get_their_labels_with_no_options(serve, measured, corpus, name):
    served = serve(name)
    for photo, (index, label, *_) in measured[name][0]["top1"].items():
        best = served.result(corpus / "inputs" / photo)["predictions"]
        assert (index, label) in [(each["index"], each["label"]) for each in best[:2]]
        assert photo != "parrot.jpg" or best[0]["label"] == "macaw"


def test_parrot_sent_by_mosquitto_pub_is_a_macaw(serve, device, corpus):
    serve("mobilenet_v2_1.0_224_quant", "imagenet_labels.txt")
    topic, wire = f"modeldrop/devices/{device.name}/%s/m", device.fleet.wire
    wire.subscribe(topic % "results")
    send = ["mosquitto_pub", "-h", "127.0.0.1", "-p", str(device.fleet.broker.port)]
    subprocess.run([*send, "-t", topic % "infer", "-f", corpus / "inputs/parrot.jpg"], check=True)
    assert json.loads(wire.first(topic % "results").payload)["predictions"][0]["label"] == "macaw"


@pytest.mark.parametrize("name", ["vww_f32", "vww_int8"])
def test_person_is_told_from_no_person(serve, measured, corpus, name):
    served = serve(name, recipe='picture.filter = "lanczos"', mean=0, std=255)
    for photo, chance in measured[name][0]["p_person"].items():
        got = served.outputs(corpus / "inputs" / photo, {"dequantize": "true"})
        assert next(iter(got.values()))[0, 1] == pytest.approx(chance, abs=0.03)


def test_lstm_is_reset_between_digits(serve, corpus):
    served, digits = serve("mnist_lstm_f32"), np.load(corpus / "inputs/mnist_test_1000.npz")
    jobs = [served.submit(digit) for digit in digits["x"] / 255]
    answers = [job.result().outputs["sequential"].argmax() for job in jobs]
    assert (answers == digits["y"]).sum() == 978


def test_ssd_finds_the_cat_and_the_person(serve, measured, corpus):
    name = "ssd_mobilenet_v1_coco_uint8"
    with pytest.raises(Rejected, match=r"91 labels and the model has 90.*--label-offset -1"):
        serve(name, "ssdlite_labelmap.txt")
    served = serve(name, "ssdlite_labelmap.txt", label_offset=-1)
    for case in measured[name]:
        _, label, _, box = case["detections_over_0_5"][0]
        found = served.result(corpus / "inputs" / case["input"])["predictions"]
        best = next(each["box"] for each in found if each["label"] == label)
        corners = [best[side] for side in ("ymin", "xmin", "ymax", "xmax")]
        assert corners == pytest.approx(np.clip(box, 0, 1), abs=0.05)


def test_deeplab_outlines_the_bird(serve, corpus):
    served = serve("deeplabv3_mnv2_dm05_pascal_quant", "pascal_voc_segmentation_labels.txt")
    result = served.result(corpus / "inputs/bird_segmentation.bmp")
    assert [each["label"] for each in result["predictions"][:2]] == ["background", "bird"]
    ours = np.asarray(Image.open(io.BytesIO(base64.b64decode(result["mask"])))) == 3
    true = np.asarray(Image.open(corpus / "inputs/bird_segmentation_mask.bmp")) == 3
    assert (ours & true).sum() / (ours | true).sum() > 0.8


def test_movenet_finds_the_joints(serve, corpus):
    name = "movenet_single_pose_lightning_ptq"
    result = serve(name, recipe='task = "keypoints"').result(corpus / "inputs/squat.bmp")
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


def fresh(model, steps):
    interpreter = Interpreter(str(model))
    run = interpreter.get_signature_runner()
    ((name, tensor),) = run.get_input_details().items()
    scale, zero = tensor["quantization"]
    stored = np.clip(np.rint(steps / np.float32(scale)) + zero, -128, 127).astype(np.int8)
    return [run(**{name: step[None]})["dense"].item() for step in stored]


def test_interleaved_streams_each_equal_a_fresh_interpreter(serve, measured, corpus):
    features = np.load(corpus / "inputs/wake_features.npz")
    clips = {name: features[name][:198].reshape(-1, 3, 40) for name in ("okay_nabu_2", "alexa_1")}
    served, heard = serve("okay_nabu"), {name: [] for name in clips}
    for step in range(66):
        for name, clip in clips.items():
            sequence = {"sequence_id": name, "sequence_start": str(step == 0)}
            heard[name].append(served.outputs(clip[step], sequence)["dense"].item())
    for name, clip in clips.items():
        alone = served.outputs(clip, {"sequence_id": "1", "sequence_start": True})
        assert heard[name] == alone["dense"].ravel().tolist()
        if served.device.name == "litert":  # tflite-runtime rounds otherwise
            assert heard[name] == fresh(corpus / "models/okay_nabu.tflite", clip)
        loudest = np.convolve(heard[name], np.ones(5) / 5 / 256).max()
        assert loudest == pytest.approx(measured["okay_nabu"][0]["max_mean_of_5"][name], abs=0.02)
