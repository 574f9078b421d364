import io
import json
import struct
import time
import zipfile

import numpy as np
import pytest
import tritonclient.http as triton

from modeldrop.runtimes.base import DTYPES
from modeldrop.worker.ipc import HEADER_LENGTH
from rigs import models
from rigs.worker import RunningWorker, arrays_of, encode, load_of, request

X = np.array([[1, 2, 3, 4]], np.float32)
Y = [[3, 5, 7, 9]]


@pytest.fixture(scope="module")
def affine(tmp_path_factory):
    model = models.affine(tmp_path_factory.mktemp("affine") / "m", 2, 1)
    with RunningWorker(load_of(model, max_tensor_bytes=1 << 20, max_result_bytes=20_000)) as worker:
        yield worker


def job(**fields):
    return {
        "inputs": [
            {"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]} | fields
        ]
    }


def binary(data, **fields):
    entry = {"name": "x", "shape": [1, 4], "datatype": "FP32"}
    header = {"id": 'a}"{', "inputs": [entry | {"parameters": {"binary_data_size": 16}} | fields]}
    return json.dumps(header).encode() + data


def npz(**arrays):
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


def npy_header(text):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


def bzip2_npz():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", encode(X))
    return stream.getvalue()


GOOD = {
    "flat": job(),
    "nested": job(data=[[1, 2, 3, 4]]),
    "no batch": job(shape=[4]),
    "no shape, name or type": {"inputs": [{"data": [1, 2, 3, 4]}]},
    "bare list": [[1, 2, 3, 4]],
    "doubles": job(datatype="FP64"),
    "BOM and CRLF": b"\xef\xbb\xbf" + json.dumps(job(), indent=1).replace("\n", "\r\n").encode(),
    "binary": binary(X.tobytes()),
    "npy": X,
    "npy of doubles": X[0].astype(np.float64),
    "big-endian npy": X.astype(">f4"),
    "npz": npz(x=X),
}
BAD = {
    "empty": (b"", "bad_input", "empty"),
    "text": (b"hello", "bad_input", "x (FP32 [1, 4])"),
    "cut JSON": (b'{"inputs": [', "bad_input", "not valid JSON"),
    "UTF-16": (json.dumps(job()).encode("utf-16"), "bad_input", "UTF-8"),
    "deep JSON": (b"[" * 10_000 + b"]" * 10_000, "bad_input", "not valid JSON"),
    "wide JSON": (b"[" + b"[]," * 100_000 + b"[]]", "too_large", "limit is 1048576"),
    "deep data": (b"[" * 100 + b"1" + b"]" * 100, "bad_input", "nested more than 16"),
    "no inputs": ({}, "bad_input", "x (FP32 [1, 4])"),
    "missing input": ({"inputs": []}, "bad_input", "x is missing"),
    "unknown input": (job(name="z\x1b"), "bad_input", r"no input 'z\x1b'"),
    "twice": ({"inputs": job()["inputs"] * 2}, "bad_input", "twice"),
    "wrong type": (job(datatype="INT32"), "bad_input", "takes FP32, not INT32"),
    "wrong shape": (job(shape=[2, 2]), "bad_input", "shape [2, 2]"),
    "negative shape": (job(shape=[-1, 4]), "bad_input", "above 0"),
    "huge shape": (job(shape=[10**6, 10**6]), "too_large", "limit is 1048576"),
    "too few": (job(data=[1]), "bad_input", "1 values"),
    "ragged": (job(data=[[1], [2, 3, 4]]), "bad_input", "different lengths"),
    "null": (job(data=[1, None, 3, 4]), "bad_input", "value 1 of input x is null"),
    "number as text": (job(data=[1, 2, "3", 4]), "bad_input", "'3', not a number"),
    "overflow": (job(data=[1e39, 2, 3, 4]), "bad_input", "range of FP32"),
    "short bytes": (binary(bytes(15)), "bad_input", "15 bytes follow"),
    "spare bytes": (binary(bytes(17)), "bad_input", "17 bytes follow"),
    "unknown output": (job() | {"outputs": [{"name": "q"}]}, "bad_input", "it has y"),
    "bad flag": (job() | {"parameters": {"dequantize": "maybe"}}, "bad_input", "true or false"),
    "pickle": (np.array([{}], object), "bad_input", "pickled"),
    "cut npy": (encode(X)[:-1], "bad_input", "15 bytes"),
    "huge npy": (
        npy_header("{'descr':'<f4','fortran_order':False,'shape':(99999999999,4)}"),
        "bad_input",
        "0 bytes",
    ),
    "npz bomb": (npz(x=np.zeros(1 << 20, np.float32)), "too_large", "limit"),
    "bzip2 npz": (bzip2_npz(), "bad_input", "numpy.savez"),
    "huge batch": (np.zeros((5000, 4), np.float32), "too_large", "4096"),
    "huge result": (np.zeros((4000, 4), np.float32), "result_too_large", "20000"),
    "picture": (b"\xff\xd8\xff\xe0", "bad_input", "not shaped like a picture"),
}


@pytest.mark.parametrize("name", GOOD)
def test_job_is_served_in_any_of_its_forms(affine, name):
    assert affine.outputs(GOOD[name])["y"].tolist() == Y


@pytest.mark.parametrize("name", BAD)
def test_bad_job_is_told_why_and_the_next_is_served(affine, name):
    payload, code, words = BAD[name]
    failure = affine.failure(payload)
    assert (failure.code, words in failure.error) == (code, True), failure
    assert affine.outputs(job())["y"].tolist() == Y


def test_result_names_the_job_the_release_and_the_source(affine):
    result = affine.result(job() | {"id": "mine"}, source="cameras/7")
    assert (result["id"], result["model_name"], result["model_version"]) == ("mine", "m", "1")
    parameters = result["parameters"]
    assert parameters.pop("time") == pytest.approx(time.time(), abs=60)
    assert parameters.pop("queue_ms") >= 0 <= parameters.pop("infer_ms")
    assert parameters == {
        "device": "d",
        "release": "r" * 64,
        "runtime": "litert",
        "source": "cameras/7",
    }
    assert affine.result(job(), id="tail")["id"] == "tail"


def test_repeated_header_does_not_repeat_the_id_values_or_options(affine):
    for number in range(3):
        result = affine.result(binary((X * number).tobytes()))
        assert (result["id"], arrays_of(result)["y"][0, 0]) == ('a}"{', 2 * number + 1)
    meta, body = affine.send(binary(X.tobytes()), {"binary_data_output": "true"})
    assert np.frombuffer(body[meta.header_length :], np.float32).tolist() == Y[0]


def test_binary_jobs_of_one_layout_each_get_their_own_answer(affine):
    def job(job_id, datatype, values):
        size = {"binary_data_size": values.nbytes}
        tensor = {"datatype": datatype, "shape": [1, 4], "parameters": size}
        return json.dumps({"id": job_id, "inputs": [tensor]}).encode() + values.tobytes()

    base = affine.outputs(np.zeros((1, 4), "f4"))["y"]
    step = affine.outputs(np.ones((1, 4), "f4"))["y"] - base
    for number, (job_id, datatype) in enumerate([("a", "FP32")] * 2 + [("b", "FP64")] * 2):
        payload = job(job_id, datatype, np.full(4, number, datatype.replace("FP", "float")))
        result = affine.result(payload)
        assert result["id"] == job_id
        assert result["outputs"][0]["data"] == (base + number * step).ravel().tolist()
    payload = job("a", "FP32", np.ones(4, "f4"))
    assert affine.send(payload)[0].header_length == 0
    assert affine.send(payload, {"binary_data_output": "true"})[0].header_length > 0
    assert affine.failure(payload + b"x").code == affine.failure(payload[:-1]).code == "bad_input"


def test_job_past_either_deadline_is_not_run(affine):
    then = time.monotonic() - 5
    assert affine.failure(X, received=then, deadline=then + 1).code == "expired"
    late = affine.failure(job() | {"id": "a", "parameters": {"timeout": 1_000_000}}, received=then)
    assert (late.code, late.id) == ("expired", "a")
    assert affine.failure(X, {"timeout": "1000000"}, received=then).code == "expired"
    assert affine.result(job() | {"parameters": {"timeout": 600e6}}, deadline=then + 600)["outputs"]


def test_nan_and_infinity_are_null_in_json(start, tmp_path):
    worker = start(models.identity(tmp_path / "m", [1, 4]))
    result = worker.result(np.array([np.nan, np.inf, -np.inf, 1], np.float32))
    assert result["outputs"][0]["data"] == [None, None, None, 1]


def test_batch_runs_on_a_model_fixed_at_one_item(affine):
    batch = np.asfortranarray(np.arange(12, dtype=np.float32).reshape(3, 4))
    assert (affine.outputs(batch)["y"] == batch * 2 + 1).all()


def test_header_length_of_zero_means_bare_numbers(affine):
    assert affine.outputs(X.tobytes(), {HEADER_LENGTH: "0"})["y"].tolist() == Y
    assert "has 16" in affine.failure(b"{}", {HEADER_LENGTH: "0"}).error
    assert "from 0 to 2" in affine.failure(b"{}", {HEADER_LENGTH: "-1"}).error


def extremes(datatype):
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return np.array([["", "ü\0", "猫"]], object)
    if datatype == "BOOL":
        return np.array([[True, False, True]])
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array([[limits.min, 1, limits.max]], dtype)


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    model = models.echo(tmp_path_factory.mktemp("types") / "m", DTYPES, [1, 3])
    with RunningWorker(load_of(model)) as worker:
        yield worker


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("with_length", [False, True])
def test_tritonclient_round_trips_every_type(every_type, as_bytes, with_length):
    inputs = [triton.InferInput(name, [1, 3], name) for name in DTYPES]
    for entry in inputs:
        entry.set_data_from_numpy(extremes(entry.name()), binary_data=as_bytes)
    outputs = [triton.InferRequestedOutput(name, binary_data=as_bytes) for name in DTYPES]
    body, length = triton.InferenceServerClient.generate_request_body(inputs, outputs, "r-1")
    properties = {HEADER_LENGTH: str(length)} if with_length and length else None
    meta, payload = every_type.send(body, properties)
    assert bool(meta.header_length) == as_bytes
    result = triton.InferenceServerClient.parse_response_body(
        payload, header_length=meta.header_length or None
    )
    assert result.get_response()["id"] == "r-1"
    for name in DTYPES:
        got = result.as_numpy(name)
        if name == "BYTES" and as_bytes:
            got = np.array([[item.decode() for item in got[0]]], object)
        assert (got.dtype, got.tolist()) == (DTYPES[name], extremes(name).tolist())


@pytest.mark.parametrize(
    ("name", "value"), [("UINT8", 256), ("INT8", -129), ("INT32", 1.5), ("BOOL", 2)]
)
def test_number_that_its_type_cannot_hold_is_refused(every_type, name, value):
    body = request(**{datatype: extremes(datatype) for datatype in DTYPES})
    next(entry for entry in body["inputs"] if entry["name"] == name)["data"][1] = value
    assert f"value 1 of input {name} is {value}" in every_type.failure(body).error


def test_reals_are_quantised_on_the_way_in_and_on_request_on_the_way_out(start, tmp_path):
    worker = start(models.identity(tmp_path / "m", [-1, 4], "int8", (0.5, 10)))
    reals = np.array([[0, 1.1, -1000, 1000], [1, 2, 3, 4]], np.float32)
    (output,) = worker.result(reals)["outputs"]
    assert output["data"] == [10, 12, -128, 127, 12, 14, 16, 18]
    assert output["parameters"] == {"scale": 0.5, "zero_point": 10}
    real = worker.outputs(request({"dequantize": True}, x=reals[:1]))["y"]
    assert (real.dtype, real.tolist()) == (np.float32, [[0, 1, -69, 58.5]])
    assert "must give its datatype" in worker.failure([1, 2, 3, 4]).error
    assert "takes INT8, or FP32" in worker.failure(np.zeros(4, np.uint8)).error


def test_raw_frame_follows_the_recipe_and_is_never_sniffed(start, tmp_path):
    raw = {"datatype": "INT16", "byte_order": "big", "skip_bytes": 2, "scale": 0.5, "offset": -1}
    worker = start(models.identity(tmp_path / "m", [1, 3]), {"raw": raw})
    frame = b'{"' + struct.pack(">3h", -2, 0, 300)
    assert worker.outputs(frame)["y"].tolist() == [[-2, -1, 149]]
    assert "has 7 bytes" in worker.failure(frame[:-1]).error
    assert worker.outputs(b"[1,2,3]", {HEADER_LENGTH: "7"})["y"].tolist() == [[1, 2, 3]]
