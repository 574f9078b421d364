"""Releases with several variants, from `push` through Mosquitto to real daemons."""

import hashlib
import platform
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from modeldrop.config.model_keys import generate_model_key
from modeldrop.runtimes import base
from rigs import variants
from rigs.worker import RunningWorker, arrays_of, load_of

FLOAT_MODELS = ["vww_f32", "resnet8_f32", "resnet_large_f32", "ultraface_slim_320"]
RACING = "tuning_s = 120"


def devices_on(fleet, *runtimes, names=("m",)):
    """A device for each runtime, named after it, that serves on it whatever is fastest."""
    return [
        fleet.daemon(runtime, "".join(f'[model.{n}]\nruntime = "{runtime}"\n' for n in names))
        for runtime in runtimes
    ]


def served(device, name="m"):
    return device.until(lambda: device.model(name).get("serving"))


def holds(device, path):
    return any(device.state_dir.rglob(hashlib.sha256(path.read_bytes()).hexdigest()))


def assert_all_answer_as_the_source(fleet, devices, runtime, source, name="m", batch=1):
    model = base.load(base.Source(runtime, {"model": str(source)}), 1)
    signature, random = model.describe().signatures[0], np.random.default_rng(0)
    job = {
        spec.name: random.random([batch if n == -1 else n for n in spec.shape], np.float32)
        for spec in signature.inputs
    }
    expected = model.infer(job, signature.name)
    for device in devices:
        result = fleet.client.infer(name, job, device=device.name)
        assert result.parameters["runtime"] == served(device, name)["runtime"] == device.name
        for ports in ("inputs", "outputs"):
            assert served(device, name)[ports] == served(devices[0], name)[ports]
        assert list(result.outputs) == list(expected)
        for output, array in expected.items():
            np.testing.assert_allclose(result.outputs[output], array, atol=2e-4, strict=True)


@pytest.mark.parametrize("runtime", ["litert", "tvm", "mnn"])
def test_job_that_borrows_cores_runs_on_more_threads_with_the_same_answer(corpus, runtime):
    source = corpus / "models" / "resnet_large_f32.tflite"
    model = source if runtime == "litert" else variants.compiled(source, runtime)
    with RunningWorker(load_of(model, runtime=runtime) | {"wider": (2,)}) as worker:
        job = np.random.default_rng(0).random((1, 32, 32, 3), np.float32)
        stats = list(Path(f"/proc/{worker.worker.pid}/task").glob("*/schedstat"))

        def run(threads):
            """The answer, and the CPU time that threads other than the first have had."""
            answers = [arrays_of(worker.result(job, threads=threads)) for _ in range(20)]
            time.sleep(0.3)  # idle threads spin for a moment
            others = (path for path in stats if path.parent.name != str(worker.worker.pid))
            return answers[-1], sum(int(path.read_text().split()[0]) for path in others)

        (narrow, first), (_, second), (wide, third), (_, fourth) = map(run, (0, 0, 2, 0))
    assert third - second > 10 * max(second - first, fourth - third)
    for name, array in narrow.items():
        np.testing.assert_allclose(wide[name], array, atol=1e-5)


@pytest.mark.timeout(600)
def test_each_runtime_serves_the_same_answers(fleet, corpus):
    devices = devices_on(fleet, "litert", "tvm", "mnn", names=FLOAT_MODELS)
    for name in FLOAT_MODELS:
        source = corpus / "models" / f"{name}.tflite"
        others = (variants.compiled(source, to) for to in ("tvm", "mnn"))
        fleet.push(source, *others, name=name, min_devices=3)
        assert_all_answer_as_the_source(fleet, devices, "litert", source, name)


def test_an_onnx_model_is_optimized_and_served_by_three_runtimes(fleet, tmp_path):
    source = variants.onnx_classifier(tmp_path / "m.onnx", batch="batch")
    devices = devices_on(fleet, "onnx", "tvm", "mnn")
    fleet.cli("push", source, "--optimize", "--all", "--probation", 0, "--min-devices", 3)
    assert_all_answer_as_the_source(fleet, devices, "onnx", source, batch=2)


def test_optimize_goes_on_without_a_variant_that_cannot_be_imported(fleet, tmp_path):
    ports = {"x": [1, 2, 2]}, {"y": [1]}
    source = variants.onnx_model(tmp_path / "m.onnx", [("Det", ["x"], ["y"])], *ports)
    devices, notices = devices_on(fleet, "mnn"), []
    fleet.push(source, optimize=True, on_progress=notices.append)
    (skipped,) = (notice.text for notice in notices if "going on without" in notice.text)
    assert "TVM" in skipped
    assert "Det" in skipped
    assert_all_answer_as_the_source(fleet, devices, "onnx", source)


def test_the_fastest_variant_wins_and_the_status_says_why(fleet, tmp_path):
    """The source takes a long way round to the same answer, so that no load can tip the race."""
    slow = [("Sin", [f"t{step}"], [f"t{step + 1}"]) for step in range(3000)]
    slow += [("Mul", ["t3000", "zero"], ["nothing"]), ("Add", ["t0", "nothing"], ["y"])]
    ports = {"t0": [1, 512]}, {"y": [1, 512]}
    source = variants.onnx_model(tmp_path / "slow", slow, *ports, {"zero": np.float32([0])})
    quick = variants.onnx_model(tmp_path / "quick", [("Abs", ["t0"], ["y"])], *ports)
    np.save(tmp_path / "sample.npy", np.linspace(0, 1, 512, dtype=np.float32)[None])
    pi = fleet.daemon(config=f"{RACING}\n[model.m]\nthreads = 1")
    fleet.push(source, variants.compiled(quick, "tvm"), samples=[tmp_path / "sample.npy"])
    timings = pi.until(lambda: served(pi)["tuning"]["timings"])
    pi.until(lambda: served(pi)["runtime"] == "tvm")
    ranked = sorted(timings, key=lambda timing: timing["latency_ms"])
    assert [timing["variant"] for timing in ranked] == ["tvm", "onnx"]
    assert re.search(r"runs on tvm, .*: tvm \S+ ms, onnx \S+ ms", fleet.cli("status").stdout)


def test_a_plain_library_is_served_with_each_parameter_file(fleet, tmp_path):
    library, recipe = variants.plain_library(tmp_path), tmp_path / "recipe.toml"
    recipe.write_text('[[inputs]]\nname = "x"\ndatatype = "FP32"\nshape = [1, 3]\n')
    generate_model_key(key := tmp_path / "model.secret")
    fleet.daemon("pi", "", "--secret", key)
    for weight, more in ((1, []), (2, ["--encrypt", key])):
        params = variants.parameter_file(tmp_path / "params", w=np.full((3, 2), weight))
        options = ["--params", params, "--recipe", recipe, "--probation", 0, *more]
        fleet.cli("push", library, "--name", "m", "--all", *options)
        result = fleet.client.infer("m", np.float32([[1, 2, 3]]), device="pi")
        assert result.outputs["output_0"].tolist() == [[6 * weight] * 2]


def altered(path, library, old, new):
    assert old in library.read_bytes()
    path.write_bytes(library.read_bytes().replace(old, new))
    return path


def test_a_device_fetches_only_the_variants_that_it_can_run(fleet, affine, tmp_path):
    source = affine(3)
    library = variants.compiled(source, "tvm")
    newer_cpu = altered(tmp_path / "cpu", library, b'"cpu_features": ["', b'"cpu_features":["x')
    older_tvm = altered(tmp_path / "old", library, b'"tvm_version": "0.', b'"tvm_version":"10.')
    (device,) = devices_on(fleet, "tvm")
    fleet.push(source, newer_cpu, older_tvm, library)
    files = (source, newer_cpu, older_tvm, library)
    assert [holds(device, path) for path in files] == [True, False, False, True]
    assert served(device)["variant"] == "tvm-3"
    dropped = served(device)["tuning"]["dropped"]
    assert "this CPU lacks" in dropped["tvm"]
    assert "needs TVM 10." in dropped["tvm-2"]


def with_illegal_instructions(path, library):
    """The library, with every kernel starting on an instruction that no CPU has."""
    illegal = b"\x0f\x0b" if platform.machine() == "x86_64" else bytes(4)
    listing = subprocess.run(["nm", "-D", library], capture_output=True, text=True, check=True)
    data = bytearray(library.read_bytes())
    for address, _, _ in (row.split() for row in listing.stdout.splitlines() if " T __tvm" in row):
        # The linker puts code at the file offset of its address.
        data[int(address, 16) : int(address, 16) + len(illegal)] = illegal
    path.write_bytes(data)
    return path


def test_variants_that_crash_or_differ_lose_the_race_and_nothing_else(fleet, affine, tmp_path):
    source, pi = affine(3), fleet.daemon(config=RACING)
    crashing = with_illegal_instructions(tmp_path / "crashing", variants.compiled(source, "tvm"))
    wrong = variants.compiled(affine(3.1), "mnn")
    renamed = variants.onnx_model(
        tmp_path / "renamed",
        [("Mul", ["x", "scale"], ["z"])],
        {"x": [1, 4]},
        {"z": [1, 4]},
        {"scale": np.float32([3])},
    )
    fleet.push(source, crashing, wrong, renamed, wait="active")
    assert pi.ask("m")["outputs"][0]["data"] == [3, 6, 9, 12]
    dropped = served(pi)["tuning"]["dropped"]
    assert (served(pi)["runtime"], set(dropped)) == ("litert", {"tvm", "mnn", "onnx"})
    assert "Illegal instruction" in dropped["tvm"]
    assert "output y" in dropped["mnn"]
    assert re.search("dropped tvm: .*Illegal instruction", fleet.cli("status").stdout)

    pi.stop()
    assert pi.start().ask("m")["parameters"]["runtime"] == "litert"
    assert served(pi)["tuning"]["dropped"] == dropped
