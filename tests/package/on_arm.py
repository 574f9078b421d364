"""An ARM package's own files, on Debian's Python for that CPU, under qemu: scripts/test-arm."""

import json
import os
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from modeldrop.compiler.tvm import targets
from modeldrop.compiler.tvm.build import build
from modeldrop.runtimes import base
from rigs import layers, variants
from rigs.broker import Mosquitto
from rigs.cameras import clip
from rigs.fleet import Fleet
from rigs.local import RECIPES
from rigs.sounds import saved

ROOT, PACKAGE = Path(os.environ["TEST_ROOT"]), Path(os.environ["TEST_PACKAGE"])
# The emulator, its CPU, and that CPU as a Raspberry Pi 4 or 2 describes it.
QEMU, CPU, PART, FEATURES = {
    "arm64": ("aarch64", "cortex-a72", "0xd08", "fp asimd evtstrm crc32 cpuid"),
    "armhf": ("arm", "cortex-a7", "0xc07", "half thumb vfp edsp neon vfpv3 tls vfpv4 idiva idivt"),
}[PACKAGE.stem.rpartition("_")[2]]
MODEL = "models/mobilenet_v1_0.25_128_quant.tflite"
SIZE = (512, 384)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """The package's `modeldrop`. Only its link to Python changes, so that workers are emulated."""
    tree = tmp_path_factory.mktemp("package")
    subprocess.run(["dpkg-deb", "--extract", PACKAGE, tree], check=True)
    core = f"Features\t: {FEATURES}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    core += f"CPU variant\t: 0x0\nCPU part\t: {PART}\nCPU revision\t: 3\n\n"
    (ROOT / "proc").mkdir(exist_ok=True)
    (ROOT / "proc/cpuinfo").write_text(
        "".join(f"processor\t: {number}\n{core}" for number in range(os.cpu_count()))
    )
    home = tree / "usr/lib/modeldrop"
    python, settings = home / "bin/python", home / "pyvenv.cfg"
    settings.write_text(settings.read_text().replace("/usr/bin", f"{ROOT}/usr/bin"))
    # On a board, update-alternatives puts these two on the path.
    libraries = ":".join(
        str(p) for name in ("blas", "lapack") for p in ROOT.glob(f"usr/lib/*/{name}")
    )
    emulator = [f"qemu-{QEMU}-static", "-L", str(ROOT)]
    emulator += ["-U", "PYTHONDONTWRITEBYTECODE"]  # the root comes without any bytecode
    emulator += ["-E", f"LD_LIBRARY_PATH={libraries}"] if libraries else []
    program = shlex.quote(f"{ROOT}{python.readlink()}")
    python.unlink()
    start = f'exec {shlex.join(emulator)} -cpu "${{QEMU_CPU:-{CPU}}}" -0 "$0" {program} "$@"'
    python.write_text(f"#!/bin/sh\n{start}\n")
    python.chmod(0o755)
    return [python, "-I", tree / "usr/bin/modeldrop"]


@pytest.fixture(scope="module")
def pi(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("fleet")
    broker = Mosquitto(folder / "broker")
    fleet = Fleet(folder, broker)
    try:
        daemon = fleet.daemon(start=False)
        daemon.command = command
        yield daemon.start()
        assert daemon.stop() == 0
    finally:
        broker.stop()
        fleet.close()


def names_the_parrot(pi, corpus, name, model):
    labels = corpus / "labels/imagenet_labels.txt"
    outcome = pi.fleet.push(model, name=name, labels=labels, timeout=600)
    assert [device.state for device in outcome.devices] == ["done"], pi.log()
    result = pi.ask(name, (corpus / "inputs/parrot.jpg").read_bytes())
    assert result["predictions"][0]["label"] == "macaw", result
    return result["parameters"]["runtime"]


def test_arm64_answers_macaw_on_litert(pi, corpus):
    assert pi.status()["cpu"]["arch"] == "aarch64"
    assert names_the_parrot(pi, corpus, "birds", corpus / MODEL) == "litert"


def test_arm64_answers_macaw_on_a_cross_compiled_tvm_variant(pi, corpus):
    library = variants.compiled(corpus / MODEL, "tvm", "rpi4")
    assert names_the_parrot(pi, corpus, "compiled", library) == "tvm"


@pytest.mark.parametrize(
    "name", ["vww_f32", "resnet8_f32", "resnet_large_f32", "ultraface_slim_320"]
)
def test_arm64_gives_litert_s_outputs_from_a_library_for_rpi4(pi, corpus, name):
    source = corpus / "models" / f"{name}.tflite"
    model = base.load(base.Source("litert", {"model": str(source)}), 1)
    signature, random = model.describe().signatures[0], np.random.default_rng(0)
    job = {spec.name: random.random(np.abs(spec.shape), np.float32) for spec in signature.inputs}
    pi.fleet.push(variants.compiled(source, "tvm", "rpi4"), name=name, timeout=600)
    result = pi.fleet.client.infer(name, job, device=pi.name, timeout=120)
    assert result.parameters["runtime"] == "tvm"
    for output, array in model.infer(job, signature.name).items():
        np.testing.assert_allclose(result.outputs[output], array, atol=2e-4, strict=True)


KERNELS = {
    "int8": partial(layers.quantised, dtype="int8"),
    "uint8": partial(layers.quantised, dtype="uint8"),
    "dynamic-range": layers.dynamic_range,
    "float": layers.floats,
}
RUN_ONCE = """
import sys, numpy
from modeldrop.runtimes import base, tvm
tvm.this_cpu = lambda: ("aarch64", frozenset(sys.argv[1:]))
model = base.load(base.Source("tvm", {"model": "model.tvm"}), 2)
numpy.savez("answers", **model.infer(dict(numpy.load("job.npz")), ""))
"""


@pytest.mark.parametrize("board", ["rpi3", "rpi4", "rpi5"])
@pytest.mark.parametrize("kind", KERNELS)
def test_arm64_gives_litert_s_outputs_from_each_kind_of_kernel(command, tmp_path, kind, board):
    """qemu emulates the board's own core, so an instruction that it lacks would be a crash."""
    source, target = KERNELS[kind](tmp_path / "model.tflite"), targets.resolve(board)
    build(source, target, tmp_path / "model.tvm")
    model = base.load(base.Source("litert", {"model": str(source)}), 1)
    job = layers.job(model.describe().signatures[0])
    np.savez(tmp_path / "job", **job)
    program = [command[0], "-I", "-c", RUN_ONCE, *target.features]
    subprocess.run(program, cwd=tmp_path, env=os.environ | {"QEMU_CPU": target.cpu}, check=True)
    layers.assert_close(dict(np.load(tmp_path / "answers.npz")), model.infer(job, ""))


@pytest.mark.parametrize("runtime", ["mnn", "onnx"])
def test_arm64_serves_the_other_runtimes(pi, tmp_path, runtime):
    model = variants.onnx_affine(tmp_path / "double.onnx", 2, 0)
    pi.fleet.push(model if runtime == "onnx" else variants.compiled(model, "mnn"), name=runtime)
    result = pi.ask(runtime)
    assert result["parameters"]["runtime"] == runtime
    assert result["outputs"][0]["data"] == [2, 4, 6, 8]


def hears_a_flac(pi, corpus):
    wave, rate = soundfile.read(corpus / "inputs/yes_1000ms.wav")
    recipe = RECIPES / "code/mfcc.toml"
    pi.fleet.push(corpus / "models/kws_int8.tflite", name="words", recipe=recipe, timeout=600)
    return pi.ask("words", saved(wave, rate, "FLAC"))["predictions"][0]["label"]


def test_arm64_hears_yes_through_libsndfile(pi, corpus):
    assert hears_a_flac(pi, corpus) == "yes"


def test_armhf_hears_yes_through_debian_s_libsndfile(pi, corpus):
    assert hears_a_flac(pi, corpus) == "yes"


def sees_the_parrot_in_h264(pi, corpus):
    video = clip(
        pi.folder / "parrot.mp4", [Image.open(corpus / "inputs/parrot.jpg").resize(SIZE)], 1
    )
    fleet, topic = pi.fleet, "modeldrop/devices/eye/results/seen/parrot"
    eye = fleet.daemon("eye", "", "--stream", f"file:{video}=seen", start=False)
    eye.command = pi.command
    eye.start()
    fleet.wire.subscribe(topic)
    labels = corpus / "labels/imagenet_labels.txt"
    fleet.push(corpus / MODEL, name="seen", labels=labels, to="devices/eye", timeout=600)
    result = json.loads(eye.until(lambda: fleet.wire.on(topic), 300)[0].payload)
    assert eye.stop() == 0
    fleet.client.forget("eye")
    return result["predictions"][0]["label"] == "macaw"


def test_arm64_decodes_video(pi, corpus):
    assert sees_the_parrot_in_h264(pi, corpus)


def test_armhf_decodes_video(pi, corpus):
    assert sees_the_parrot_in_h264(pi, corpus)


def test_calibration_refuses_no_healthy_model(command, corpus):
    tests = Path(__file__).parents[1]
    pythons = [sys.executable, os.environ["TEST_TFLITE_PYTHON"], command[0]]
    program = [sys.executable, tests / "worker/checks/calibration.py", *pythons]
    assert subprocess.run(program, env=os.environ | {"PYTHONPATH": str(tests)}).returncode == 0


def test_armhf_answers_macaw_on_tflite_runtime(pi, corpus):
    assert pi.status()["cpu"]["arch"] == "armv7l"
    assert pi.status()["runtimes"] == {"litert": "2.14.0"}
    assert names_the_parrot(pi, corpus, "birds", corpus / MODEL) == "litert"


def test_armhf_passes_doctor_with_debian_s_older_libraries(pi, command):
    options = ["--config", pi.config_file, "--state-dir", pi.state_dir, "--broker", pi.broker_url]
    done = subprocess.run([*command, "doctor", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "armv7l" in done.stdout
