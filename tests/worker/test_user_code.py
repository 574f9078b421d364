import json

import numpy as np
import pytest
from PIL import Image

from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.jobs import Result
from modeldrop.worker.ipc import Compare, JobInfo, Kind
from rigs import models, variants
from rigs.local import RECIPES, results
from rigs.pictures import saved
from rigs.worker import RunningWorker, load_of, request

CODE = """\
import sys

import numpy as np


def prepare(job):
    job.kind = job.parameters.get("kind", "json")
    if job.kind == "json":
        return [job.json["a"], 1 / job.json["b"]]
    if job.kind == "text":
        return np.float32(job.payload.split())
    if job.kind == "picture":
        return job.picture[0, 0, :2]
    if job.kind == "exit":
        sys.exit(3)
    return next(iter(job.tensors.values()))[-2:]


def interpret(outputs, job):
    if "say" in job.parameters:
        return eval(job.parameters["say"])
    ranked = [{"index": i, "score": outputs["y"][0, i]} for i in (-outputs["y"][0]).argsort()]
    return {"predictions": ranked, "kind": job.kind, "twice": outputs["y"] * 2}
"""


def running(folder, code, recipe=None):
    (folder / "stored").write_bytes(code if isinstance(code, bytes) else code.encode())
    (folder / "labels").write_text('["a", "b"]')
    model = models.identity(folder / "m", [1, 2])
    load = load_of(model, {"code": {"file": "mine.py"}, **(recipe or {})}, folder / "labels")
    return RunningWorker(load | {"code": str(folder / "stored")})


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with running(
        tmp_path_factory.mktemp("code"), b"\xef\xbb\xbf" + CODE.encode().replace(b"\n", b"\r\n")
    ) as made:
        yield made


@pytest.mark.parametrize(
    ("kind", "job"),
    [
        ("json", {"a": 1, "b": 0.25}),
        ("text", b"1 4"),
        ("picture", saved(Image.new("RGB", (3, 2), (1, 4, 9)), "PNG")),
        ("tensors", np.int16([9, 9, 1, 4])),
        ("tensors", request(anything=np.float32([9, 1, 4]))),
    ],
)
def test_every_kind_of_job_passes_through_the_code(worker, kind, job):
    result = worker.result(job, {"kind": kind})
    Result.model_validate(result | {"parameters": result["parameters"] | {"release": "0" * 64}})
    assert [(p["label"], p["score"]) for p in result["predictions"]] == [("b", 4), ("a", 1)]
    assert result["details"] == {"kind": kind, "twice": [[2, 8]]}


def test_only_parameters_that_the_code_never_reads_are_ignored(worker):
    result = worker.result(b"1 4", {"kind": "text", "knid": "text"})
    assert result["parameters"]["ignored"] == ["knid"]


def test_job_chooses_among_the_codes_predictions(worker):
    for choice, label in (({"top_k": "1"}, "b"), ({"threshold": "2"}, "b"), ({"labels": "a"}, "a")):
        found = worker.result({"a": 1, "b": 0.25}, choice)["predictions"]
        assert [each["label"] for each in found] == [label]


@pytest.mark.parametrize(
    ("job", "properties", "code", "words"),
    [
        ({"a": 1, "b": 0}, {}, "inference_failed", "mine.py, line 9: ZeroDivisionError: division"),
        (b"", {"kind": "exit"}, "inference_failed", "mine.py, line 15: SystemExit: 3"),
        (b"1 2 3", {"kind": "text"}, "inference_failed", "prepare in mine.py must return what"),
        (b"1 2", {"kind": "text", "say": "None"}, "inference_failed", "interpret in mine.py must"),
        (b"1 2", {"kind": "text", "say": "[{'score': 'x'}]"}, "inference_failed", "a score is 'x'"),
        (
            b"1 2",
            {"kind": "text", "say": "[{'index': 2}]"},
            "inference_failed",
            "beyond the labels",
        ),
        (b"1 2", {"kind": "text", "say": "[{'box': [1]}]"}, "inference_failed", "a box is not"),
        (b"1 2", {"kind": "text", "say": "job.refuse('too cold')"}, "bad_input", "too cold"),
        (b"1 2", {"kind": "picture"}, "bad_input", "takes a JPEG"),
    ],
)
def test_fault_is_the_releases_unless_the_code_refuses_the_job(
    worker, job, properties, code, words
):
    failure = worker.failure(job, properties)
    assert (failure.code, words in failure.error) == (code, True), failure


def test_shadow_compares_what_the_code_adds(worker):
    job = json.dumps({"a": 1, "b": 0.25}).encode()
    compare = Compare(job=tuple(JobInfo("", 0)), job_bytes=len(job), header_length=0)
    ours = worker.send(job)[1]
    assert worker.call(Kind.COMPARE, compare, job + ours).meta is True
    assert worker.call(Kind.COMPARE, compare, job + ours.replace(b"8.0", b"80.0")).meta is False


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def prepare(job):\n    import absent_package.x", "imports absent_package, which is not"),
        ("def prepare(job)\n    pass", "mine.py, line 1: SyntaxError"),
        ("def preprocess(job): pass", "must define prepare"),
    ],
)
def test_code_that_cannot_serve_is_named_at_load(tmp_path, code, words):
    with pytest.raises(Rejected, match=words):
        running(tmp_path, code)


def test_code_is_never_taken_from_a_variants_files(tmp_path):
    (tmp_path / "c").write_text(CODE)
    load = load_of(models.identity(tmp_path / "m", [1, 2]), {"code": {"file": "c"}})
    load["files"]["code"] = str(tmp_path / "c")
    with pytest.raises(Rejected, match="has no such file"):
        RunningWorker(load)


def test_mfcc_example_hears_yes(corpus):
    files = corpus / "models/kws_int8.tflite", corpus / "inputs/yes_1000ms.wav"
    options = "--recipe", RECIPES / "code/mfcc.toml", "--sample", f"{files[1]}=yes"
    best = results("predict", *files, *options)[0]["predictions"][0]
    assert (best["label"], best["score"] > 0.9) == ("yes", True)


def test_ctc_example_merges_repeats_and_drops_blanks(tmp_path):
    # The classes are blank, l, o and space.
    steps = np.eye(4, dtype=np.float32)[None, [0, 1, 1, 2, 0, 2, 3, 3, 1]] * 0.8 + 0.05
    ports = {"x": ["n", 3, 48, "w"]}, {"y": [1, 9, 4]}
    model = variants.onnx_model(tmp_path / "m", [("Identity", ["c"], ["y"])], *ports, {"c": steps})
    (tmp_path / "keys.txt").write_text("l\no\n")
    Image.new("RGB", (90, 30)).save(tmp_path / "line.png")
    options = "--recipe", RECIPES / "code/ctc.toml", "--labels", tmp_path / "keys.txt"
    (found,) = results("predict", model, tmp_path / "line.png", *options)[0]["predictions"]
    assert (found["label"], found["score"]) == ("loo l", pytest.approx(0.85))
