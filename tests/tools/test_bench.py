import json
import subprocess

import numpy as np

from rigs import models, variants
from rigs.fleet import COMMAND, clean_environment


def bench(*arguments, expect=0):
    done = subprocess.run(
        [*COMMAND, "bench", *map(str, arguments)],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def plans(report):
    return {(t["variant"], t["threads"], t["workers"]) for t in report["timings"]}


def test_sweep_times_every_plan_and_chooses_one_of_them(affine):
    options = ["--exhaustive", "--objective", "throughput", "--cpus", 2, "--json"]
    report = json.loads(bench(affine(2), *options).stdout)
    shapes = [(1, 1), (2, 1), (1, 2)] if report["cpus"] == 2 else [(1, 1)]
    assert plans(report) == {("litert", *shape) for shape in shapes}
    assert tuple(report["choice"].values()) in plans(report)
    assert all(t["latency_ms"] > 0 and t["runtime"] == "litert" for t in report["timings"])


def test_variants_with_other_answers_or_inputs_are_out_of_the_race(tmp_path, affine):
    wider = models.affine(tmp_path / "wider.tflite", 2, 0, size=5)
    lines = bench(affine(2), affine(3), wider, "--cpus", 1, "--seconds", 100).stdout.splitlines()
    assert lines[0].split()[:4] == ["variant", "runtime", "threads", "workers"]
    assert lines[1].split()[:5] == ["*", "litert", "litert", "1", "1"]
    assert lines[2].startswith("litert-2 is out: ")
    assert lines[3].startswith("litert-3 is out: clients would notice it")


def test_stateful_model_gets_one_worker(tmp_path):
    model = models.accumulator(tmp_path / "sum.tflite")
    options = ["--exhaustive", "--objective", "throughput", "--cpus", 2, "--json"]
    assert {workers for *_, workers in plans(json.loads(bench(model, *options).stdout))} == {1}


def test_file_that_is_no_model_is_named(tmp_path):
    (tmp_path / "notes.tflite").write_text("not a model")
    report = json.loads(bench(tmp_path / "notes.tflite", "--json", expect=1).stdout)
    assert report["code"] == "bad_model"
    assert "notes.tflite" in report["error"]


def test_profile_lists_each_kernel_with_its_calls_and_shapes(tmp_path):
    layers = [("MatMul", [a, "w"], [b]) for a, b in ("xa", "ab")] + [("MatMul", ["b", "v"], ["y"])]
    weights = {"w": np.eye(8, dtype=np.float32), "v": np.ones((8, 3), np.float32)}
    model = variants.onnx_model(tmp_path / "m.onnx", layers, {"x": [1, 8]}, {"y": [1, 3]}, weights)
    report = json.loads(bench(model, "--profile", "--seconds", 0.1, "--json").stdout)
    kernels = report["kernels"]
    assert sorted((k["calls"], k["output"]) for k in kernels) == [(1, [1, 3]), (2, [1, 8])]
    assert kernels[0]["ms"] >= kernels[1]["ms"] > 0
