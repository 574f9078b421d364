"""The main job, from the package as users install it."""

import os
import site
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from rigs.corpus import ROOT
from rigs.fleet import COMMAND


def run_main_job(fleet, affine, command, operator):
    pi = fleet.daemon("pi", start=False, wrapper=["env", "-C", fleet.folder])
    pi.command = command
    pi.start()
    for scale in (2, 3):
        options = ["--name", "m", "--all", "--key", fleet.key, "--broker", fleet.broker.url]
        subprocess.run([*operator, "push", affine(scale), *options], cwd=fleet.folder, check=True)
        assert pi.ask("m")["outputs"][0]["data"] == [scale * x for x in (1, 2, 3, 4)]
    return pi


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_package_installed_outside_the_checkout_runs_the_main_job(fleet, affine, tmp_path, source):
    pip, home = (
        [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"],
        tmp_path / "v",
    )
    package, alone = f"git+{ROOT.as_uri()}", ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *alone, "--wheel-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("modeldrop-*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (packages,) = home.glob("lib/python*/site-packages")
    subprocess.run([*pip, "install", *alone, "--target", packages, package], check=True)
    # The dependencies are borrowed. A folder named here has its own .pth files ignored, so the
    # checkout stays out of reach.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    command = [home / "bin/python", packages / "bin/modeldrop"]
    where = [command[0], "-c", "import modeldrop; print(modeldrop.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(packages))
    run_main_job(fleet, affine, command, command)
    assert (packages / "modeldrop/py.typed").exists()
    assert list(packages.glob("modeldrop/tools/demo/*.tflite"))


def test_device_on_tflite_runtime_runs_the_main_job(fleet, affine):
    python = os.environ.get("TEST_TFLITE_PYTHON")
    if not python:
        pytest.skip("scripts/test makes the tflite-runtime environment, on Python 3.11")
    pi = run_main_job(fleet, affine, [python, "-m", "modeldrop"], COMMAND)
    assert pi.status()["runtimes"] == {"litert": "2.14.0"}


@pytest.mark.parametrize(
    ("machine", "runtime"),
    [("aarch64", "ai-edge-litert"), ("armv7l", "tflite-runtime"), ("armv8l", "tflite-runtime")],
)
def test_pip_is_asked_for_the_runtime_that_the_machine_has_wheels_of(machine, runtime):
    """armv8l is 32-bit Raspberry Pi OS on a 64-bit kernel, under `linux32`."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    facts = {"platform_machine": machine}
    wanted = {r.name for r in map(Requirement, listed) if not r.marker or r.marker.evaluate(facts)}
    assert wanted & {"ai-edge-litert", "tflite-runtime"} == {runtime}
