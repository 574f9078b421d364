import asyncio
import json
import time

import numpy as np
import pytest

from modeldrop.fleet.release.samples import make_samples
from modeldrop.protocol.errors import Rejected
from modeldrop.worker.ipc import JobInfo, Kind
from rigs import models
from rigs.worker import encode, load_of, request


def samples_of(model, given=(), recipe=None, labels=None):
    return asyncio.run(make_samples(load_of(model, recipe, labels), given))


def test_seeded_samples_are_tiny_and_tell_a_model_from_a_slightly_different_one(start, tmp_path):
    model = models.affine(tmp_path / "m", 2, 1, size=100_000)
    made = samples_of(model)
    assert (len(made.samples), made.notes) == (3, [])
    assert all(len(sample.job) < 32 and len(sample.reference) < 4096 for sample in made.samples)
    same, other = start(model), start(models.affine(tmp_path / "o", 2.05, 1, size=100_000))
    assert [same.refusal(sample, tmp_path) for sample in made.samples] == [None] * 3
    assert "away from the reference" in other.refusal(made.samples[0], tmp_path)
    smaller = start(models.affine(tmp_path / "s", 2, 1))
    assert "the reference took" in smaller.refusal(made.samples[0], tmp_path)


def test_model_that_gives_nan_is_refused_at_push(tmp_path):
    with pytest.raises(Rejected, match="NaN"):
        samples_of(models.affine(tmp_path / "m", np.nan, 0))


def test_push_says_when_seeds_prove_nothing(tmp_path):
    (note,) = samples_of(models.affine(tmp_path / "m", 0, 0)).notes
    assert "near zero" in note


def test_demanded_label_must_be_the_answer_at_push_and_on_the_device(start, tmp_path):
    (tmp_path / "job.json").write_text("[5, 0]")
    (tmp_path / "labels").write_text('["cat, Felis", "dog"]')
    model = models.dense(tmp_path / "m", np.eye(2))
    with pytest.raises(Rejected, match=r"sample job\.json: the answer should be dog, and is cat"):
        samples_of(model, [(tmp_path / "job.json", "dog")], labels=tmp_path / "labels")
    (sample,) = samples_of(
        model, [(tmp_path / "job.json", "Cat")], labels=tmp_path / "labels"
    ).samples
    assert start(model, {}, ["cat", "dog"]).refusal(sample, tmp_path) is None
    assert "should be Cat" in start(model, {}, ["dog", "cat"]).refusal(sample, tmp_path)


def test_sample_that_is_a_sequence_runs_its_items_as_steps(start, tmp_path):
    model, steps = models.accumulator(tmp_path / "m"), np.float32([[1], [2], [3]])
    (tmp_path / "job").write_bytes(encode(request({"sequence_id": 7}, x=steps)))
    (sample,) = samples_of(model, [(tmp_path / "job", None)]).samples
    assert json.loads(sample.reference)["outputs"] == {"y": [1, 3, 6]}
    busy = start(model, max_sequences=1)
    busy.outputs([10], {"sequence_id": "7", "sequence_start": "true"})
    assert busy.refusal(sample, tmp_path) is None
    assert busy.outputs([10], {"sequence_id": "7"})["y"].item() == 20


def test_seeds_back_up_a_sample_that_healthy_kernels_disagree_on(corpus):
    given = [(corpus / "inputs/parrot.jpg", None)]
    recipe = {"picture": {"mean": 0, "std": 1}}
    made = samples_of(corpus / "models/resnet8_int8.tflite", given, recipe)
    # How far the kernels are apart depends on this CPU.
    unstable = made.samples[0].reference is None
    assert (len(made.samples), len(made.notes)) == ((4, 1) if unstable else (1, 0))


def agrees(serving, shadow, payload):
    meta, result = serving.send(payload)
    job, info = encode(payload), JobInfo("j", time.monotonic() - 9, time.monotonic() - 8)
    compare = {"job": tuple(info), "job_bytes": len(job), "header_length": meta.header_length}
    return shadow.call(Kind.COMPARE, compare, job + result).meta


@pytest.mark.parametrize("labels", [None, ["a", "b"]])
def test_classifiers_agree_when_their_best_class_does(start, tmp_path, labels):
    serving = start(models.dense(tmp_path / "a", [[1, 0], [0, 1]], softmax=True), {}, labels)
    shadow = start(models.dense(tmp_path / "b", [[9, 0], [0, 3]], softmax=True), {}, labels)
    assert agrees(serving, shadow, [2, 1]) is True
    assert agrees(serving, shadow, [1, 2]) is False


def test_tensors_agree_when_they_are_close(start, tmp_path):
    serving, shadow = (start(models.affine(tmp_path / f"{n}", 1, n)) for n in (0, 1))
    for parameters in ({}, {"binary_data_output": True, "timeout": 60e6}):
        for level, expected in ((100, True), (1, False)):
            job = request(parameters, x=np.full((1, 4), level, np.float32))
            assert agrees(serving, shadow, job) is expected


@pytest.mark.parametrize(
    ("name", "photo"),
    [
        ("kws_int8", None),
        ("mobilenet_v1_0.25_128_quant", None),
        ("ssd_mobilenet_v1_coco_uint8", "cat.bmp"),
    ],
)
def test_healthy_model_passes_and_damaged_weights_do_not(start, corpus, tmp_path, name, photo):
    model = corpus / "models" / f"{name}.tflite"
    recipe = {"task": "detection"} if photo else {}
    samples = samples_of(
        model, [(corpus / "inputs" / photo, None)] if photo else [], recipe
    ).samples
    healthy, damaged = start(model, recipe), start(models.damaged(model, tmp_path / "d"), recipe)
    assert not any(healthy.refusal(sample, tmp_path) for sample in samples)
    assert any(damaged.refusal(sample, tmp_path) for sample in samples)
