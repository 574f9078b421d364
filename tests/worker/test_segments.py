import asyncio
import json
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from modeldrop.fleet.release.samples import make_samples
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.jobs import Result
from modeldrop.runtimes import base
from rigs import models, variants
from rigs.local import RECIPES, results
from rigs.sounds import saved
from rigs.worker import RunningWorker, load_of, request

LABELS = ["quiet", "loud"]
# 1000 samples of silence, and 2000 at 0.75.
STEP = saved(np.repeat([0, 0.75, 0.75], 1000), 8000)


def loudness(path, length, transposed=False):
    """For each 1000 samples: one less their peak, and their peak."""
    nodes = [
        ("Reshape", ["x", "frames"], ["framed"]),
        ("ReduceMax", ["framed"], ["peak"], {"axes": [1]}),
        ("Sub", ["one", "peak"], ["rest"]),
        ("Concat", ["rest", "peak"], ["rows"], {"axis": 1}),
        ("Transpose" if transposed else "Identity", ["rows"], ["y"]),
    ]
    weights = {"frames": np.int64([-1, 1000]), "one": np.float32(1)}
    output = [2, "f"] if transposed else ["f", 2]
    return variants.onnx_model(path, nodes, {"x": [length]}, {"y": output}, weights)


def best(answer):
    return answer["predictions"][0]["label"], pytest.approx(answer["predictions"][0]["score"], 1e-3)


def timeline(result):
    return [(each["start"], each["end"], *best(each)) for each in result["segments"]]


@pytest.mark.parametrize(("length", "transposed"), [(1000, False), ("n", False), (3000, True)])
def test_windows_and_frames_have_times_and_are_combined(start, tmp_path, length, transposed):
    model = loudness(tmp_path / "m", length, transposed)
    worker = start(model, {"sound": {"rate": 8000, "combine": "max"}}, LABELS, runtime="onnx")
    result = worker.result(STEP)
    Result.model_validate(result | {"parameters": result["parameters"] | {"release": "0" * 64}})
    assert timeline(result) == [
        (0, 0.125, "quiet", 1),
        (0.125, 0.25, "loud", 0.75),
        (0.25, 0.375, "loud", 0.75),
    ]
    assert [each["score"] for each in result["predictions"]] == [1, 0.75]
    only = worker.result(STEP, {"labels": "loud", "threshold": "0.5"})
    assert [len(each["predictions"]) for each in [only, *only["segments"]]] == [1, 0, 1, 1]
    if length == "n":
        assert best(worker.result(np.repeat(np.float32([0.25, 1]), 1000))) == ("loud", 1)


def test_sliver_at_the_end_hardly_moves_the_mean(start, tmp_path):
    worker = start(
        loudness(tmp_path / "m", 1000), {"sound": {"rate": 8000}}, LABELS, runtime="onnx"
    )
    result = worker.result(saved(np.repeat([0, 1.0], [1000, 10]), 8000))
    assert timeline(result) == [(0, 0.125, "quiet", 1), (0.00125, 0.12625, "loud", 1)]
    assert best(result) == ("quiet", 1000 / 1010)


def test_embeddings_of_windows_are_averaged(start, tmp_path):
    recipe = {"task": "embedding", "normalize": False, "sound": {"rate": 8000}}
    result = start(loudness(tmp_path / "m", 1000), recipe, runtime="onnx").result(STEP)
    assert [each["embedding"] for each in result["segments"]] == [[1, 0], *[[0.25, 0.75]] * 2]
    assert result["embedding"] == [0.5, 0.5]


def test_sample_of_a_long_sound_vouches_for_all_of_it(start, tmp_path):
    (tmp_path / "s.wav").write_bytes(saved(np.repeat([0, 0.9, 0.9], 1000), 8000))
    (tmp_path / "l").write_text(json.dumps(LABELS))
    load = load_of(
        loudness(tmp_path / "m", 1000), {"sound": {"rate": 8000}}, tmp_path / "l", "onnx"
    )
    (sample,) = asyncio.run(make_samples(load, [(tmp_path / "s.wav", "loud")])).samples
    with RunningWorker(load) as worker:
        assert worker.refusal(sample, tmp_path) is None
        later = replace(sample, job=saved(np.repeat([0, 1, 1.0], 1000), 8000))
        assert "away from the reference" in worker.refusal(later, tmp_path)
        # As 0.1.0 recorded it, from the first window alone.
        del sample.tolerance["windows"]
        assert worker.refusal(replace(sample, label="quiet"), tmp_path) is None


def summing(path):
    nodes = [("Mul", ["x", "gain"], ["more"]), ("Add", ["sum", "more"], ["next"])]
    inputs = {"x": ["n", 1], "sum": ["n", 1], "gain": []}
    outputs = {"y": ["n", 1], "next": ["n", 1]}
    return variants.onnx_model(path, [*nodes, ("Identity", ["next"], ["y"])], inputs, outputs)


def test_state_is_fed_back_within_a_sequence_only(start, tmp_path):
    recipe = {"state": {"sum": "next"}, "constants": {"gain": 10}}
    worker = start(summing(tmp_path / "m"), recipe, runtime="onnx")
    assert worker.loaded["stateful"]
    assert [t["name"] for t in worker.loaded["inputs"] + worker.loaded["outputs"]] == ["x", "y"]

    def total(values, **properties):
        return worker.outputs(np.float32(values)[:, None], properties)["y"].ravel().tolist()

    assert total([1, 2], sequence_id="a", sequence_start="1") == [10, 30]
    assert total([5], sequence_id="b", sequence_start="1") == [50]
    assert total([1, 2]) == [10, 20]
    assert total([1], sequence_id="a") + total([1], sequence_id="b") == [40, 60]


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"sound": {"rate": 8000}}, r"\[constants\].*\[state\]"),
        ({"state": {"sum": "nxt"}}, "names the output 'nxt'"),
        ({"constants": {"gain": "ten"}}, "not a number"),
    ],
)
def test_inputs_that_nothing_fills_are_named(start, tmp_path, recipe, words):
    with pytest.raises(Rejected, match=words):
        start(summing(tmp_path / "m"), recipe, runtime="onnx")


def test_rate_input_gets_the_rate(start, tmp_path):
    inputs = {"x": [1000, 1], "sample_rate": ([1], "int32")}
    nodes = [("Cast", ["sample_rate"], ["y"], {"to": 1})]
    model = variants.onnx_model(tmp_path / "m", nodes, inputs, {"y": [1]})
    worker = start(model, {"sound": {"rate": 8000}}, runtime="onnx")
    assert worker.outputs(STEP)["y"].tolist() == [8000] * 3


def test_model_with_variables_keeps_them_along_one_sound(start, tmp_path):
    model = models.accumulator(tmp_path / "m")
    (tmp_path / "c.py").write_text("def prepare(job): return [[job.sound.max()]]")
    recipe = {"sound": {"rate": 8000, "window_s": 0.125}, "code": {"file": "c.py"}}
    with RunningWorker(load_of(model, recipe) | {"code": str(tmp_path / "c.py")}) as worker:
        for _ in range(2):
            assert worker.outputs(STEP)["y"].ravel().tolist() == [0, 0.75, 1.5]


def case(corpus, name):
    folder = corpus.parent / "cases" / name
    options = "--labels", folder / "l.txt", "--recipe", folder / "r.toml"
    return results("predict", folder / "m.onnx", folder, *options)


@pytest.mark.parametrize("name", ["long-sound", "scores-by-frame"])
def test_reported_long_sounds_are_loud(corpus, name):
    (result,) = case(corpus, name)
    assert best(result) == ("loud", 0.646)
    assert list(map(best, result["segments"])) == [("quiet", 0.881), *[("loud", 0.946)] * 2]
    assert sorted(each["index"] for each in result["predictions"]) == [0, 1, 2]


def test_reported_kinds_of_wav_and_rate_input_are_loud(corpus):
    found = [result["predictions"][0] for result in case(corpus, "wav-kinds")]
    assert [(p["label"], round(p["score"], 2)) for p in found] == [("loud", 0.95)] * 3
    assert best(case(corpus, "rate-input")[0])[0] == "loud"


def test_reported_independent_logits_get_a_sigmoid(corpus):
    owl = case(corpus, "independent-logits")[0]["predictions"][0]
    assert (owl["label"], owl["score"]) == ("owl", pytest.approx(0.00012, abs=1e-5))


def test_yamnet_hears_the_speech_after_the_silence(corpus):
    exports = corpus.parent / "exports"
    index = {each["name"]: each for each in json.loads((exports / "index.json").read_text())}
    expected = index["yamnet.tflite"]["expected"]["speech_after_silence.wav"]
    files = exports / "yamnet.tflite", exports / "speech_after_silence.wav"
    options = "--labels", exports / "yamnet_class_map.csv", "--recipe", RECIPES / "yamnet.toml"
    (result,) = results("predict", *files, *options)
    # The reference leaves out the last 0.4 s, which fill no window.
    assert len(result["segments"]) == len(expected["windows"]) + 1
    heard = [*result["segments"][:-1], result]
    for answer, (label, score) in zip(heard, [*expected["windows"], expected["mean"]], strict=True):
        found = answer["predictions"][0]
        assert (found["label"], found["score"]) == (label, pytest.approx(score, abs=0.02))


def test_silero_equals_onnx_runtime_on_a_wav_and_on_chunks(corpus, start):

    model, wav = (
        corpus.parent / "exports" / n for n in ("silero_vad.onnx", "speech_after_silence.wav")
    )
    wave, bare = (
        soundfile.read(wav, dtype="float32")[0],
        base.load(base.Source("onnx", {"model": str(model)}), 1),
    )
    padded, state, expected = np.pad(wave, (64, -len(wave) % 512)), np.zeros((2, 1, 128), "f"), []
    for at in range(0, len(wave), 512):
        feed = {"input": padded[None, at : at + 576], "state": state, "sr": np.array(16000)}
        score, state = bare._session.run(None, feed)
        expected.append(score.item())
    assert min(expected) < 0.01 and max(expected) > 0.99
    recipe = tomllib.loads((RECIPES / "silero-vad.toml").read_text())
    worker = start(model, recipe, recipe["labels"], runtime="onnx")

    def speech(chunks):
        scores = []
        for at, chunk in enumerate(chunks):
            flags = {"sequence_start": str(at == 0), "sequence_end": str(at == len(chunks) - 1)}
            result = worker.result(chunk, {"sequence_id": "s", "labels": "speech"} | flags)
            scores += [each["predictions"][0]["score"] for each in result.get("segments", [result])]
        return pytest.approx(scores, abs=1e-5), result

    whole = worker.result(wav, {"labels": "speech"})["segments"]
    assert [s["predictions"][0]["score"] for s in whole] == pytest.approx(expected, abs=1e-5)
    scores, last = speech([saved(part, 16000) for part in np.split(wave, [100, 30_000, 77_777])])
    assert (scores, last["segments"][-1]["end"]) == (expected, 10)
    assert speech(list(wave[: 60 * 512].reshape(60, 512)))[0] == expected[:60]
    assert speech([padded[at * 512 :][:576] for at in range(60)])[0] == expected[:60]
    assert "512 new samples" in worker.failure(request(input=wave[None, :500])).error
    with pytest.raises(Rejected, match=r"sound\.context_s"):
        start(model, recipe | {"sound": {"rate": 16000, "hop_s": 0.032}}, runtime="onnx")
