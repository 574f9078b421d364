"""The loss or damage of any one stored file costs no model, and shows in health."""

import hashlib
import shutil
import signal
import subprocess

import pytest

from modeldrop.config.copies import read_copies, seal
from modeldrop.config.identity import DeviceIdentity
from modeldrop.config.keys import load_private_key
from modeldrop.device.model.state import ModelState
from modeldrop.device.storage.durable import write_copies
from modeldrop.device.storage.state_file import StateFile
from modeldrop.device.storage.store import Store
from modeldrop.protocol.deployment import Deployment
from modeldrop.protocol.signing import TrustedKey, verify
from rigs.corpus import ROOT
from rigs.disks import Disk
from rigs.hooks import in_workers
from rigs.releases import DESIRED, publish_altered, signed

FORMAT_1 = ROOT / "tests/formats/1"
DAMAGE = {
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
    "one letter": lambda path: path.write_text(
        path.read_text().replace('["litert"]', '["litart"]')
    ),
}


def disk_errors(pi):
    return [p["detail"] for p in pi.health()["problems"] if p["code"] == "disk_error"]


def stored_copy(pi, model):
    path = pi.state_dir / "models/m/files" / hashlib.sha256(model.read_bytes()).hexdigest()
    assert path.exists()
    return path


@pytest.mark.parametrize("damage", DAMAGE)
def test_model_and_replay_protection_survive_a_damaged_state(fleet, affine, damage):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v1")
    old = fleet.wire.retained(DESIRED)
    fleet.push(affine(3), version="v2")
    pi.stop()
    fleet.wire.publish(DESIRED, old, retain=True)
    DAMAGE[damage](pi.state_dir / "models/m/state.json")
    pi.start()
    assert pi.ask("m").get("model_version") == "v2"
    pi.until(lambda: pi.events()[-1]["code"] == "stale" and disk_errors(pi))
    assert "state.json" in disk_errors(pi)[0]
    assert read_copies(pi.state_dir / "models/m/state.json", ModelState).in_step


def test_files_are_kept_when_every_copy_of_the_state_is_lost(fleet, affine):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v1")
    pi.stop()
    deployment, files = fleet.wire.retained(DESIRED), {*pi.state_dir.glob("models/m/files/*")}
    for message in [DESIRED, *(f"modeldrop/blobs/m/{path.name}" for path in files)]:
        fleet.wire.publish(message, b"", retain=True)
    for copy in pi.state_dir.glob("models/m/*.json"):
        copy.unlink()
    pi.start()
    assert "push again" in pi.until(lambda: disk_errors(pi), 20)[0]
    assert pi.ask("m")["code"] == "unknown_model"
    assert {*pi.state_dir.glob("models/m/files/*")} == files
    fleet.wire.publish(DESIRED, deployment)
    pi.until(lambda: pi.serving("m") == "v1")


def test_changed_letter_in_a_state_without_a_checksum_is_repaired_offline(fleet):
    pi = fleet.daemon("pi", f'trust = ["{FORMAT_1 / "test.pem.pub"}"]', start=False)
    shutil.copytree(FORMAT_1 / "state", pi.state_dir)
    DAMAGE["one letter"](pi.state_dir / "models/m/state.json")
    pi.start()
    pi.until(lambda: pi.serving("m") == "v2" and disk_errors(pi))
    assert pi.ask("m", b"[1, 5]")["outputs"][0]["data"] == [2, 10]


@pytest.mark.parametrize("then", ["its worker dies", "it is pushed again"])
def test_model_that_is_damaged_under_a_running_daemon_is_repaired(fleet, affine, then):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v1")
    (worker,), stored = pi.workers(), stored_copy(pi, affine(2))
    with stored.open("r+b") as file:
        file.write(affine(7).read_bytes())
    if then == "its worker dies":
        worker.send_signal(signal.SIGKILL)
    else:
        fleet.push(affine(2), version="v1")
    pi.until(lambda: not worker.is_running(), 20)
    answer = pi.until(lambda: pi.ask("m").get("outputs"))
    assert answer[0]["data"] == [2, 4, 6, 8] and stored.read_bytes() == affine(2).read_bytes()
    pi.until(lambda: disk_errors(pi))


@pytest.mark.parametrize("newer", ["shadowing", "rejected"])
def test_damage_is_mended_while_a_newer_push_waits_or_stands_rejected(fleet, affine, newer):
    pi = fleet.daemon()
    if newer == "rejected":
        fleet.push(affine(1), version="v0")
    fleet.push(affine(2), version="v1")
    pi.until(lambda: len(pi.workers()) == 1)
    (worker,) = pi.workers()
    if newer == "rejected":
        publish_altered(fleet, affine(3), b"not a model")
    else:
        fleet.push(affine(3), version="v2", wait=None, shadow=0.5)
    pi.until(lambda: pi.update("m")["phase"] == newer)
    stored_copy(pi, affine(2)).write_bytes(affine(7).read_bytes())
    worker.kill()
    version, scale = ("v2", 3) if newer == "shadowing" else ("v1", 2)
    pi.until(lambda: disk_errors(pi) and pi.ask("m").get("model_version") == version)
    assert pi.ask("m")["outputs"][0]["data"][0] == scale


def test_rollback_to_a_stored_release_needs_no_room(fleet, affine):
    with Disk(fleet.folder, 16) as disk:
        pi = fleet.daemon("pi", "limits.min_free_bytes = 0", start=False, wrapper=disk.wrapper)
        pi.state_dir = disk.mount / "state"
        pi.start()
        fleet.push(affine(2), version="v1")
        fleet.push(affine(3), version="v2")
        for filler in range(3):  # ext4 finds a few more blocks after each flush
            command = ["dd", "if=/dev/zero", f"of={disk.outside}/{filler}", "bs=4k"]
            subprocess.run(command, capture_output=True)
            subprocess.run(["sync", "--file-system", disk.outside], check=True)
        fleet.client.rollback("m", key=fleet.key, to="all", timeout=20)
        assert pi.ask("m")["model_version"] == "v1"
        pi.until(lambda: [p["code"] for p in pi.health()["problems"]] == ["no_space"])
        pi.kill()


def test_read_error_in_a_worker_delays_a_release_and_does_not_reject_it(fleet, affine, tmp_path):
    wrapper, broken = in_workers(
        tmp_path,
        "def fail(event, about):\n"
        "    if event == 'open' and '/files/' in str(about[0]):\n"
        "        if os.path.getsize(about[0]) < 100:\n"  # a sample, and not the model
        "            raise OSError(5, os.strerror(5))\n"
        "sys.addaudithook(fail)",
    )
    broken.touch()
    pi = fleet.daemon(wrapper=wrapper)
    fleet.push(affine(2), version="v1", wait=None)
    pi.until(lambda: pi.update("m").get("code"))
    assert (pi.update("m")["phase"], pi.update("m")["code"]) == ("testing", "disk_error")
    broken.unlink()
    pi.until(lambda: pi.serving("m") == "v1")


@pytest.mark.parametrize("name", ["identity.json", "identity.backup.json"])
def test_no_changed_bit_or_cut_in_one_copy_changes_the_document(tmp_path, name):
    identity = DeviceIdentity(device="pi-7", marks={"serial": ("0a1b",)})
    write_copies(tmp_path / "identity.json", identity)
    whole = seal(identity)
    spoiled = [whole[:cut] for cut in range(len(whole))]
    for at in range(len(whole)):
        spoiled += [
            whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :] for bit in range(8)
        ]
    for data in spoiled:
        (tmp_path / name).write_bytes(data)
        copies = read_copies(tmp_path / "identity.json", DeviceIdentity)
        assert copies.document == identity and not copies.in_step, data


def test_stored_deployment_is_verified_again_at_load(tmp_path, public_key):
    key = public_key.with_suffix("")
    keys = {"k": TrustedKey(load_private_key(key, lambda: None).public_key())}
    envelope = signed(key, Deployment(target="all", model="m", sequence=5, action="withdraw"))
    state = ModelState().with_claim(verify(envelope, target="all", model="m", keys=keys))
    store = Store(tmp_path, "m")
    write_copies(store.folder / "state.json", state)
    assert StateFile(store).load(keys) == (state, None)

    forged = ModelState.decode(state.encode().replace(b"withdraw", b"remove"))
    write_copies(store.folder / "state.json", forged)
    loaded, damage = StateFile(store).load(keys)
    assert loaded.claims == () and "dropped" in damage
