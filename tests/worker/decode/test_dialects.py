import base64

import numpy as np
import pytest

from modeldrop.protocol.errors import Rejected
from rigs import models, variants
from rigs.local import results
from rigs.pictures import quadrants, saved
from rigs.worker import RunningWorker, load_of, request

KEYS = ["temperature", "air.humidity", "open"]


@pytest.fixture(scope="module")
def sensor(tmp_path_factory):
    model = models.identity(tmp_path_factory.mktemp("sensor") / "m", [-1, 3])
    with RunningWorker(load_of(model, {"fields": {"x": KEYS}})) as worker:
        yield worker


READING = {
    "open": True,
    "id": {"bus": 1},
    "air": {"humidity": 41},
    "temperature": 20.5,
    "data": "?",
}


@pytest.mark.parametrize(
    ("job", "rows"),
    [
        (READING, 1),
        ({"temperature": "20.5", "air.humidity": 41, "open": 1}, 1),
        ([READING, READING], 2),
        ({"instances": [READING] * 3}, 3),
        ({"instances": [[20.5, 41, 1]] * 2, "signature_name": "serving_default"}, 2),
        ([20.5, 41, 1], 1),
        (request(x=np.float32([[20.5, 41, 1]])), 1),
    ],
)
def test_fields_fill_the_input_in_the_recipes_order(sensor, job, rows):
    assert sensor.outputs(job)["y"].tolist() == [[20.5, 41, 1]] * rows


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (READING | {"air": 3}, "lacks the field 'air.humidity'"),
        (READING | {"temperature": None}, "field 'temperature' is null"),
        (READING | {"temperature": "20,5"}, "field 'temperature' is '20,5'"),
        ({"instances": []}, "one entry for each item"),
    ],
)
def test_bad_reading_names_its_field(sensor, job, words):
    assert words in sensor.failure(job).error


def test_fields_that_do_not_fit_the_model_are_refused(start, tmp_path):
    with pytest.raises(Rejected, match="lists 3 keys"):
        start(models.identity(tmp_path / "m", [1, 4]), {"fields": {"x": KEYS}})


def test_instances_name_several_inputs(start, tmp_path):
    worker = start(models.echo(tmp_path / "m", {"a": "float32", "b": "int32"}, [1, 2]))
    outputs = worker.outputs(
        {"instances": [{"b": [1, 2], "a": [3, 4]}, {"a": [5, 6], "b": [7, 8]}]}
    )
    assert (outputs["a"].tolist(), outputs["b"].tolist()) == ([[3, 4], [5, 6]], [[1, 2], [7, 8]])
    assert "[fields]" in worker.failure({"a": 1, "b": 2}).error


def test_picture_may_come_under_data_or_b64(start, tmp_path):
    worker = start(models.identity(tmp_path / "m", [1, 8, 8, 3], "uint8"))
    png = saved(quadrants(), "PNG")
    text, expected = base64.b64encode(png).decode(), worker.outputs(png)["y"]
    for job in ({"detector_name": "default", "data": text}, {"instances": [{"b64": text}]}):
        assert (worker.outputs(job)["y"] == expected).all()


def test_job_chooses_its_predictions_and_hears_what_was_ignored(start, tmp_path):
    labels, scores = ["ant", "bee, honeybee", "cat", "dog"], [0.1, 0.2, 0.3, 0.4]
    worker = start(
        models.identity(tmp_path / "m", [1, 4]), {"top_k": 3, "activation": "none"}, labels
    )

    def indexes(**parameters):
        result = worker.result(request(parameters, x=np.float32([scores])))
        texts = {k: str(v).replace("'", '"') for k, v in parameters.items()}
        assert worker.result(scores, texts)["predictions"] == result["predictions"]
        assert "ignored" not in result["parameters"]
        return [each["index"] for each in result["predictions"]]

    assert indexes(top_k=1) == [3]
    assert indexes(threshold=0.25) == [3, 2]
    assert indexes(labels=["Ant", 2], top_k=2) == [2, 0]
    assert indexes(labels="ant, honeybee") == [1, 0]
    assert indexes(labels="bee, honeybee") == [1]
    assert indexes() == [3, 2, 1]
    for name, value in {"top_k": "0", "threshold": "high", "labels": "ant,cow"}.items():
        assert f"parameter {name}" in worker.failure(scores, {name: value}).error
    job = request({"treshold": 0.9}, x=np.float32([scores])) | {"top_k": 1}
    ignored = worker.result(job, {"trace": "1"})["parameters"]["ignored"]
    assert ignored == ["trace", "treshold", "top_k"]


def test_job_sets_its_own_threshold_for_an_anomaly(start, affine):
    worker = start(affine(2), {"task": "reconstruction", "threshold": 0.5})
    for properties, labels in (
        ({}, ["anomaly"]),
        ({"threshold": "2"}, ["normal"]),
        ({"threshold": "2", "labels": "anomaly"}, []),
    ):
        assert [p["label"] for p in worker.result([1] * 4, properties)["predictions"]] == labels


def test_tflite_input_of_unknown_rank_takes_any_shape(start, tmp_path):
    model = models.Model()
    graph = model.graph()
    x, one = graph.input("x", []), graph.constant(1)
    graph.op("ADD", [x, one], [graph.output("y", [])], "AddOptions")
    graph.raw.tensors[one].hasRank = True
    worker = start(model.save(tmp_path / "m"))
    for shape in [(2, 3), (1,), ()]:
        assert worker.outputs(np.ones(shape))["y"].tolist() == np.full(shape, 2).tolist()


def test_top_k_is_ignored_where_there_are_no_predictions(sensor):
    assert sensor.result([1, 2, 3], {"top_k": "1"})["parameters"]["ignored"] == ["top_k"]


def test_input_of_unknown_rank_takes_any_shape_and_a_scalar_does_not(start, tmp_path):
    model = variants.onnx_model(
        tmp_path / "m", [("Mul", ["x", "k"], ["y"])], {"x": None, "k": []}, {"y": None}
    )
    worker = start(model, runtime="onnx")
    for shape in [(), (1,), (2, 3), (2, 0, 3)]:
        x = np.ones(shape, np.float32)
        np.testing.assert_array_equal(
            worker.outputs(request(x=x, k=np.float32([2])))["y"], np.float32(2) * x, strict=True
        )
    assert "input k" in worker.failure(request(x=x, k=np.float32([2, 3]))).error


def test_tensor_with_a_size_of_zero_is_served(start, tmp_path):
    nodes, inputs = [("Concat", ["a", "b"], ["y"], {"axis": 0})], {"a": [0, 2], "b": ["n", 2]}
    worker = start(
        variants.onnx_model(tmp_path / "m", nodes, inputs, {"y": ["m", 2]}), runtime="onnx"
    )
    empty = np.zeros((0, 2))
    assert worker.outputs(request(a=empty, b=np.ones((1, 2))))["y"].tolist() == [[1, 1]]
    np.savez(tmp_path / "job.npz", a=empty, b=empty)
    meta, body = worker.send(tmp_path / "job.npz", {"binary_data_output": "true"})
    assert b'"shape":[0,2]' in body and len(body) == meta.header_length
    assert "input b" in worker.failure(request(a=empty, b=np.zeros((0, 3)))).error


def test_reported_json_jobs_are_read(corpus, tmp_path):
    folder, other = (corpus.parent / "cases" / name for name in ("other-json", "bad-exif"))
    (tmp_path / "r.toml").write_text('fields.x = ["temperature", "humidity", "pressure"]')
    jobs = folder / "instances.json", folder / "sensor.json"
    answers = results("predict", folder / "m.onnx", *jobs, "--recipe", tmp_path / "r.toml")
    assert [each["outputs"][0]["data"] for each in answers] == [[1, 2, 3], [20.5, 41, 1009]]
    options = "--labels", other / "l.txt", "--mean", 0, "--std", 255
    (best, *_) = results("predict", other / "m.onnx", folder / "data.json", *options)[0][
        "predictions"
    ]
    assert (best["label"], best["score"]) == ("dog", pytest.approx(0.7))


def test_reported_zipmap_gives_its_label_and_probabilities(corpus):
    folder = corpus.parent / "cases/zipmap"
    (result,) = results(
        "predict", folder / "m.onnx", folder / "job.json", "--recipe", folder / "r.toml"
    )
    label, probability = (each["data"] for each in result["outputs"])
    assert (label, probability) == ([1], pytest.approx([0.090, 0.665, 0.245], abs=1e-3))
