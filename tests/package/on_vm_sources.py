"""V4L2 and ALSA under the shipped unit, on the kernel's test drivers: scripts/test-vm --sources.

`vivid` is a camera that shows colour bars, and `snd-dummy` a sound card that records silence.
Each test builds on those before it.
"""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rigs import models
from rigs.broker import Mosquitto
from rigs.fleet import Fleet
from rigs.vm import VirtualMachine

CONFIG = """
broker = "mqtt://broker.test:8883"
device = "pi"
trust = ["release.key.pub"]
tuning_s = 0
health_interval_s = 2
limits = {source_timeout_s = 60, load_timeout_s = 600}
streams = [
    {name = "eye", source = "/dev/video0#size=320x180&format=yuyv422", model = "bars", fps = 1},
    {name = "ear", source = "alsa:plughw:CARD=Dummy#rate=16000", model = "wave"},
    {name = "away", source = "rtsp://me:hunter2@127.0.0.1:8554/live", model = "bars"},
]
"""
# White, yellow, cyan, green, magenta, red, blue and black.
BARS = [[1, 1, 1], [1, 1, 0], [0, 1, 1], [0, 1, 0], [1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 0, 0]]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    broker, files = Mosquitto(folder / "broker"), folder / "files"
    fleet = Fleet(folder, broker)
    files.mkdir()
    shutil.copy(os.environ["TEST_PACKAGE"], files / "modeldrop.deb")
    shutil.copy(f"{fleet.key}.pub", files)
    (files / "board.toml").write_text(CONFIG)
    fleet.wire.subscribe("modeldrop/devices/pi/results/#")
    vm = VirtualMachine(Path(os.environ["TEST_ROOT"]), folder, files, broker.port)
    try:
        vm.wait_for_boot()
        yield SimpleNamespace(vm=vm, fleet=fleet, folder=folder)
    finally:
        vm.close()
        fleet.close()
        broker.stop()


def problems(site):
    return str(site.fleet.latest("devices/pi/health").get("problems"))


def latest_output(site, tail):
    topic = f"modeldrop/devices/pi/results/{tail}"
    site.vm.until(lambda: len(site.fleet.wire.on(topic)) > 3)
    return np.array(json.loads(site.fleet.wire.on(topic)[-1].payload)["outputs"][0]["data"])


def test_service_starts_before_its_devices_are_plugged_in_and_names_them(site):
    site.vm.run("dpkg -i /mnt/modeldrop.deb; modeldrop enroll --config /mnt/board.toml")
    site.vm.until(lambda: all(f"source {name}" in problems(site) for name in ("eye", "ear")))
    # With its fake buffer, snd-dummy writes no samples at all into the reader's memory.
    site.vm.run("modprobe vivid n_devs=1 node_types=0x1; modprobe snd-dummy fake_buffer=0")


def test_camera_s_colour_bars_reach_the_model(site):
    model = models.identity(site.folder / "bars.tflite", [1, 8, 32, 3], "uint8")
    site.fleet.push(model, name="bars", timeout=600)
    colours = latest_output(site, "bars/eye").reshape(8, 8, 4, 3)[-1, :, 2]
    # vivid draws them at 75%.
    np.testing.assert_allclose(colours, 191 * np.array(BARS), atol=8)


def test_sound_card_s_samples_reach_the_model(site):
    (recipe := site.folder / "recipe.toml").write_text("[sound]\nrate = 16000\n")
    model = models.identity(site.folder / "wave.tflite", [1, 16000])
    site.fleet.push(model, name="wave", recipe=recipe, timeout=600)
    np.testing.assert_array_equal(latest_output(site, "wave/ear"), np.zeros(16000))


def test_only_the_service_reads_a_config_with_a_password(site):
    assert site.vm.run("stat -c '%a %G' /etc/modeldrop/modeldrop.toml") == "640 modeldrop"
    assert "hunter2" not in site.vm.run("journalctl --no-pager; ps axeww")


def test_doctor_samples_both_devices(site):
    said = site.vm.run("systemctl stop modeldrop; modeldrop doctor --json", expect=1)
    assert "gave a frame of 320 x 180" in said and "gave sound at 16000 Hz" in said, said


def test_unit_hides_devices_again_once_no_source_needs_them(site):
    assert site.vm.unit("PrivateDevices") == "no"
    site.vm.run("modeldrop enroll --stream frames=bars")
    assert site.vm.unit("PrivateDevices") == "yes"
