"""Encrypted releases, on a real broker and real daemons."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from modeldrop import Rejected
from modeldrop.config.model_keys import generate_model_key
from modeldrop.protocol.encryption import read_records
from rigs import models, released
from rigs.broker import Mosquitto
from rigs.fleet import Fleet
from rigs.operating import retained

WEIGHTS = np.random.default_rng(1).standard_normal((3, 50_000)).astype(np.float32)
LABELS = ["hairline-crack", "porous-weld-seam", "sound-casting"]
CODE = "def interpret(outputs, job):  # a trade secret\n    return [{'index': int(outputs['y'].argmax())}]\n"  # noqa: E501
JOB = WEIGHTS[1:2].round(1)
SAMPLE = json.dumps(JOB[0].tolist()).encode()
SECRETS = {
    # A run of 32 bytes from each 4 KiB, so that no piece can be missed.
    "weights": [WEIGHTS.tobytes()[at : at + 32] for at in range(0, WEIGHTS.nbytes - 32, 4096)],
    "labels": [label.encode() for label in LABELS],
    "code": [b"a trade secret"],
    "sample": [SAMPLE[5000:5200]],
}


@pytest.fixture
def fleet(tmp_path):
    folder = tmp_path / "broker"
    broker = Mosquitto(folder, f"persistence true\npersistence_location {folder}/")
    made = Fleet(tmp_path, broker)
    yield made
    made.close()
    broker.stop()


def found_in(path):
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    data = b"".join(file.read_bytes() for file in files)
    return {kind for kind, runs in SECRETS.items() if any(run in data for run in runs)}


def release_options(folder):
    (folder / "labels.txt").write_text("\n".join(LABELS))
    (folder / "code.py").write_text(CODE)
    (folder / "recipe.toml").write_text('[code]\nfile = "code.py"')
    (sample := folder / f"{LABELS[1]}.json").write_bytes(SAMPLE)
    named = {"labels": folder / "labels.txt", "recipe": folder / "recipe.toml"}
    return named | {"samples": [(sample, LABELS[1])]}


def answer(pi):
    result = pi.ask("m", json.dumps((2 * JOB[0]).tolist()).encode())
    return result["model_version"], result["predictions"][0]["label"]


@pytest.mark.parametrize("encrypted", [True, False], ids=["encrypted", "control"])
def test_nothing_secret_is_found_where_a_release_is_kept(fleet, tmp_path, encrypted):
    generate_model_key(key := tmp_path / "model.secret")
    (temporary := tmp_path / "tmp").mkdir()
    pi = fleet.daemon("pi", "tuning_s = 1", "--secret", key, wrapper=["env", f"TMPDIR={temporary}"])
    model = models.dense(tmp_path / "m.tflite", WEIGHTS)
    options = release_options(tmp_path) | {"encrypt": key if encrypted else None}
    fleet.push(model, version="1", **options)
    assert answer(pi) == ("1", LABELS[1])

    # An answer names a label by design, and the device's health counts those of recent answers.
    pi.stop()
    fleet.wire.publish("modeldrop/devices/pi/health", b"", retain=True)
    fleet.cli("export", "-o", bundle := tmp_path / "bundle", "--trust", f"{fleet.key}.pub")
    mirror = {"mirror": "https://127.0.0.1:1/m", "mirror_dir": tmp_path / "mirror"}
    fleet.push(model, name="mirrored", to="devices/other", wait=None, **options, **mirror)
    fleet.push(model, out=(unpublished := tmp_path / "unpublished"), **options)
    fleet.broker.stop()
    places = [
        fleet.broker.folder / "mosquitto.db",
        bundle,
        unpublished,
        pi.state_dir,
        tmp_path / "mirror",
    ]
    assert list(map(found_in, places)) == [set() if encrypted else set(SECRETS)] * len(places)
    assert not found_in(pi.folder / "log") and not list(temporary.iterdir())


def test_encrypted_model_is_updated_promoted_rolled_back_and_pruned(fleet, tmp_path):
    key, other = tmp_path / "model.secret", tmp_path / "credentials/other.secret"
    key_id, other_id = generate_model_key(key), generate_model_key(other)
    (tmp_path / "credentials/damaged.secret").write_text("oops")
    with_credentials = ["env", f"CREDENTIALS_DIRECTORY={other.parent}"]
    pi = fleet.daemon("pi", "", "--secret", key, wrapper=with_credentials)
    late = fleet.daemon("late", wrapper=with_credentials)
    assert pi.status()["secrets"] == [key_id, other_id] and late.status()["secrets"] == [other_id]
    assert "damaged.secret is not a model key" in late.log()

    def version(scale):
        return models.affine(tmp_path / f"{scale}.tflite", scale, 0, padding_bytes=1 << 20)

    def scale_on(daemon):
        return daemon.ask("m")["outputs"][0]["data"][0]

    # A device without the key is named beforehand, says so, and keeps serving.
    fleet.push(version(1), version="1", encrypt=other, min_devices=2)
    notes = []
    fleet.push(version(2), version="2", encrypt=key, wait=None, on_progress=notes.append)
    first_upload = [note.kind for note in notes].index("upload")
    assert any(f"late will wait for model key {key_id}" in n.text for n in notes[:first_upload])
    late.until(lambda: late.update("m").get("code") == "secret_missing")
    pi.until(lambda: pi.serving("m") == "2" and pi.update("m")["phase"] == "active")
    assert (scale_on(pi), scale_on(late)) == (2, 1)
    late.stop()
    shutil.copy(key, other.parent / "broker_model.secret")
    late.start().until(lambda: late.serving("m") == "2")

    # A small change moves few blobs. The others are cleared, so they can only come from the disk.
    before = set(retained(fleet, "blobs/#"))
    pi.stop()
    fleet.push(version(3), version="3", encrypt=key, to="devices/pi", wait=None)
    blobs = retained(fleet, "blobs/#")
    assert sum(len(blobs[topic]) for topic in blobs.keys() - before) < 128 << 10
    large = [topic for topic in before if len(blobs[topic]) > 20_000]
    assert len(large) > 30
    for topic in large:
        fleet.wire.publish(f"modeldrop/{topic}", b"", retain=True)
    assert not retained(fleet, "blobs/#").keys() & large
    pi.start().until(lambda: pi.serving("m") == "3" and pi.update("m")["phase"] == "active")
    for topic in large:
        fleet.wire.publish(f"modeldrop/{topic}", blobs[topic], retain=True)

    with pytest.raises(Rejected, match="pass --encrypt, or --allow-unencrypted"):
        fleet.push(version(4))
    assert retained(fleet, "blobs/#") == blobs

    # None of these is given a model key.
    assert [(one.cleared, one.skipped) for one in fleet.client.prune()] == [(0, None)]
    fleet.client.promote("m", key=fleet.key, from_="devices/pi", to="all")
    assert scale_on(late) == 3
    fleet.client.rollback("m", key=fleet.key, to="all")
    assert (scale_on(pi), scale_on(late)) == (2, 2)

    # A stored release whose key has gone is neither blamed nor deleted.
    late.stop()
    (other.parent / "broker_model.secret").unlink()
    late.start(ready=False).until(lambda: "secret_missing" in json.dumps(late.health()))
    late.stop()
    shutil.copy(key, other.parent)
    # As after `enroll --secret`: the config names a file that only systemd can read.
    (other.parent / key.name).rename(other.parent / "broker_root.secret")
    late.configure('secret = ["credentials/root.secret"]')
    assert scale_on(late.start()) == 2
    late.stop()

    # It answers as version 2 does, so it passes its shadow.
    shadow = {"shadow": 1, "shadow_jobs": 2, "shadow_share": 1, "wait": None}
    fleet.push(version(2), version="2b", encrypt=other, to="devices/pi", **shadow)
    pi.until(lambda: pi.ask("m")["model_version"] == "2b")
    fleet.push(version(4), allow_unencrypted=True, to="devices/pi")
    assert scale_on(pi) == 4


def test_stored_pieces_in_another_order_never_answer_and_are_repaired(fleet, tmp_path):
    """AES-SIV accepts each piece, and the model loads, so only the file's digest can tell."""
    generate_model_key(key := tmp_path / "model.secret")
    pi = fleet.daemon("pi", "", "--secret", key)
    fleet.push(models.dense(tmp_path / "m.tflite", WEIGHTS), encrypt=key)
    job = json.dumps(JOB[0].tolist()).encode()
    expected = pi.ask("m", job)["outputs"]
    pi.stop()
    path = max(pi.state_dir.glob("models/m/files/*"), key=lambda path: path.stat().st_size)
    whole = path.read_bytes()
    records = [len(each).to_bytes(2) + each for _, each in read_records(io.BytesIO(whole))]
    records[3], records[4] = records[4], records[3]
    path.write_bytes(b"".join(records))
    pi.start(ready=False)
    assert pi.until(lambda: pi.ask("m", job).get("outputs")) == expected
    assert path.read_bytes() == whole


def test_forgotten_encrypt_is_refused_wherever_the_encrypted_release_is(fleet, affine, tmp_path):
    def refused(**options):
        with pytest.raises(Rejected, match=r"version 1 of . is encrypted with model key"):
            fleet.push(affine(3), wait=None, **options)

    generate_model_key(key := tmp_path / "model.secret")
    mirror = {"name": "n", "mirror": "https://127.0.0.1:1/n", "mirror_dir": tmp_path / "mirror"}
    fleet.push(affine(2), version="1", encrypt=key, to="groups/far", wait=None, **mirror)
    refused(to="groups/far", **mirror)

    # Another target's plain release is newer than this target's encrypted one.
    fleet.push(affine(2), version="1", encrypt=key, wait=None)
    fleet.push(affine(4), to="groups/open", allow_unencrypted=True, wait=None)
    refused()

    # The broker loses the release, and then the deployments. The device still knows.
    pi = fleet.daemon("pi", "", "--secret", key)
    pi.until(lambda: pi.serving("m"))
    pi.stop()
    for lost in ("blobs/#", "+/+/desired/m", "all/desired/m"):
        topics = retained(fleet, lost)
        assert topics
        for topic in topics:
            fleet.wire.publish(f"modeldrop/{topic}", b"", retain=True)
        assert not retained(fleet, lost)
        refused()


def test_first_release_refuses_it_and_is_named_beforehand(fleet, affine, tmp_path):
    old, notes = released.daemon(fleet), []
    fleet.cli("keygen", key := tmp_path / "key", "--secret")
    fleet.push(affine(2), encrypt=key, wait=None, on_progress=notes.append)
    said = "old will refuse this release as unsupported, since it requires encryption"
    assert any(said in note.text for note in notes)
    old.until(lambda: old.update("m").get("code") == "unsupported")
    blobs = retained(fleet, "blobs/#")
    assert "requires encryption" in released.cli(fleet, "prune", expect=1).stderr
    assert retained(fleet, "blobs/#") == blobs


def test_stored_sample_of_the_first_format_is_served(fleet):
    """The folder holds a model key, and what the broker retained after a push with it."""
    stored = Path(__file__).parents[1] / "formats/encrypted-1"
    for topic, payload in json.loads((stored / "retained.json").read_text()).items():
        fleet.wire.publish(topic, base64.b64decode(payload), retain=True)
    trust = f'trust = ["{stored.parent / "1/test.pem.pub"}"]'
    pi = fleet.daemon("pi", trust, "--secret", stored / "test.secret")
    pi.until(lambda: pi.serving("m"))
    result = pi.ask("m", b"[1, 5]")
    assert (result["predictions"][0]["label"], result["outputs"][0]["data"]) == ("dog", [2, 10])
