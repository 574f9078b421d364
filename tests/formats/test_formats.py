"""What a release stored opens whole in every later one.

Each numbered folder holds what a release of that format wrote, and is never changed: a device's
state after two pushes, all that the broker then retained, the throwaway key that signed them, and
the second model compiled for each runtime. A later folder holds only what changed: `2` has the
same device's state in layout 2, with checksums, second copies and signatures. `encrypted-1` is
opened in tests/encryption. `managed-1` has the fleet's keys and settings as a board stores them.
"""

import base64
import json
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from modeldrop.config.keys import load_public_key
from modeldrop.protocol.signing import key_id
from rigs.fleet import COMMAND, clean_environment

FORMATS = Path(__file__).parent
TRUSTING = f'trust = ["{FORMATS / "1/test.pem.pub"}"]'


def formats_with(name):
    folders = sorted(path.parent for path in FORMATS.glob(f"[0-9]*/{name}"))
    return pytest.mark.parametrize("stored", folders, ids=lambda folder: folder.name)


def answer(pi):
    result = pi.ask("m", b"[1, 5]")
    return result["model_version"], result["predictions"][0]["label"], result["outputs"][0]["data"]


@formats_with("state")
def test_state_folder_serves_under_its_name_with_nothing_on_the_broker(fleet, stored):
    pi = fleet.daemon("pi", TRUSTING, start=False)
    shutil.copytree(stored / "state", pi.state_dir)
    options = ["--config", pi.config_file, "--state-dir", pi.state_dir, "--broker", pi.broker_url]
    with (pi.folder / "log").open("w") as log:
        pi.process = subprocess.Popen(
            [*COMMAND, "run", *options], stderr=log, env=clean_environment()
        )
    pi.until(lambda: pi.serving("m") and pi.is_ready())
    assert answer(pi) == ("v2", "dog", [2, 10]) and pi.update("m")["phase"] == "active"
    assert not pi.health()["problems"] and (pi.state_dir / "models/m/state.backup.json").exists()


@formats_with("retained.json")
def test_retained_messages_bring_a_new_device_up_and_can_be_rolled_back(fleet, stored):
    for topic, payload in json.loads((stored / "retained.json").read_text()).items():
        fleet.wire.publish(topic, base64.b64decode(payload), retain=True)
    assert fleet.client.status()["pi"].models["m"].serving.version == "v2"
    assert [(one.cleared, one.skipped) for one in fleet.client.prune()] == [(0, None)]
    new = fleet.daemon("new", TRUSTING)
    new.until(lambda: new.serving("m"))
    assert answer(new) == ("v2", "dog", [2, 10])
    fleet.client.rollback("m", key=stored / "test.pem", to="all")
    assert answer(new) == ("v1", "dog", [1, 5])


@formats_with("model.tvm")
@pytest.mark.parametrize("runtime", ["tvm", "mnn"])
def test_compiled_variant_is_served(fleet, stored, runtime):
    if runtime == "tvm" and platform.machine() != "x86_64":
        pytest.skip("the library is built for x86-64")
    pi = fleet.daemon()
    fleet.push(stored / f"model.{runtime}")
    result = pi.ask("m", b"[1, 5]")
    assert (result["parameters"]["runtime"], result["outputs"][0]["data"]) == (runtime, [2, 10])


def test_stored_keys_and_settings_are_in_effect_with_nothing_on_the_broker(fleet):
    stored = FORMATS / "managed-1"
    pi = fleet.daemon("pi", f'{TRUSTING}\nadmin = "{stored / "admin.pub"}"', start=False)
    shutil.copytree(stored / "state", pi.state_dir)
    pi.start().until(lambda: len(pi.status()["managed"]["held"]) == 3)
    assert (pi.status()["managed"]["trust"], pi.status()["groups"]) == (2, ["cameras"])
    assert pi.status()["keys"] == [key_id(load_public_key(stored / "new.pub"))]
    assert not pi.health()["problems"] and not pi.status()["managed"]["settings_problem"]
