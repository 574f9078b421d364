"""Only what a trusted key signed for this device, and signed last, ever serves."""

import json
import signal

import pytest

from modeldrop import DeploymentError, Rejected
from modeldrop.config.keys import generate_key
from modeldrop.fleet.release.chunking import ChunkSet
from modeldrop.protocol.release import Release, Variant
from modeldrop.protocol.signing import peek
from rigs.corpus import ROOT
from rigs.releases import DESIRED, publish_altered, publish_release, signed, with_payload


def refusals(pi):
    return [event["code"] for event in pi.events() if event["event"] == "refused"]


def test_spoiled_deployments_are_refused_and_change_nothing(fleet, affine, tmp_path):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v2")
    old = fleet.wire.retained(DESIRED)
    fleet.push(affine(3), version="v3")
    pi.until(lambda: pi.serving("m") == "v3")
    reported = pi.model("m")
    newer = peek(old).model_copy(update={"sequence": 2**52})
    generate_key(tmp_path / "other.key")
    elsewhere = [{"target": "devices/other"}, {"model": "other"}]
    attempts = [
        ("stale", old),
        ("unsigned", newer.encode()),
        ("unsigned", json.dumps(json.loads(old) | {"signatures": []})),
        ("unsigned", signed(fleet.key, newer)[:-40]),
        ("unsigned", b"[" * 50_000),
        ("bad_signature", with_payload(old, sequence=2**52)),
        ("untrusted_key", signed(tmp_path / "other.key", newer)),
        *(("wrong_address", signed(fleet.key, newer.model_copy(update=to))) for to in elsewhere),
        ("too_large", b" " * 100_000),
    ]
    for _, envelope in [*attempts, (None, b"")]:
        fleet.wire.publish(DESIRED, envelope, retain=True)
    pi.until(lambda: len(refusals(pi)) == len(attempts))
    assert refusals(pi) == [code for code, _ in attempts]
    (held,) = pi.until(lambda: pi.model("m")["held"])
    assert peek(held.encode()).version == "v3" and pi.model("m") == reported | {"held": [held]}
    assert pi.ask("m")["model_version"] == "v3"

    fleet.wire.publish(DESIRED, old, retain=True)
    pi.until(lambda: len(refusals(pi)) == len(attempts) + 1)
    pi.kill()
    pi.start()
    pi.until(lambda: len(refusals(pi)) == len(attempts) + 2)
    assert pi.ask("m")["model_version"] == "v3"


def test_no_name_from_a_message_reaches_the_file_system(fleet, affine):
    pi = fleet.daemon()
    fleet.push(affine(2))
    genuine = peek(fleet.wire.retained(DESIRED))
    spoiled = [
        ("..", {"model": ".."}),
        ("m", {"sequence": 2**52, "release": "../../../escaped"}),
        ("m", {"sequence": 2**52, "version": "../escaped"}),
    ]
    for model, change in spoiled:
        envelope = signed(fleet.key, genuine.model_copy(update=change))
        fleet.wire.publish(f"modeldrop/all/desired/{model}", envelope)
    pi.until(lambda: refusals(pi) == ["malformed"] * 2)
    assert [path.name for path in pi.state_dir.glob("models/*")] == ["m"]
    assert not list(fleet.folder.rglob("*escaped*"))


def test_deployment_that_requires_an_unknown_field_is_unsupported(fleet, affine):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v2")
    change = {"sequence": 2**52, "requires": ("geofence",)}
    later = peek(fleet.wire.retained(DESIRED)).model_copy(update=change)
    fleet.wire.publish(DESIRED, signed(fleet.key, later))
    pi.until(lambda: pi.update("m").get("code") == "unsupported")
    assert "geofence" in pi.update("m")["detail"] and pi.ask("m")["model_version"] == "v2"


def test_key_may_be_limited_to_some_models_and_to_no_native_code(fleet, affine):
    pi = fleet.daemon(
        "pi", f'[[trust]]\nkey = "{fleet.key}.pub"\nmodels = ["m*"]\nnative_code = false'
    )
    fleet.push(affine(2), version="v2")
    with pytest.raises(DeploymentError) as raised:
        fleet.push(affine(2), name="other")
    assert raised.value.code == "not_permitted"
    publish_altered(fleet, affine(3), b"\x7fELF never loaded", runtime="tvm")
    pi.until(lambda: pi.update("m")["phase"] == "rejected")
    assert pi.update("m")["code"] == "not_permitted" and pi.ask("m")["model_version"] == "v2"


def test_keys_are_rotated_and_revoked_on_sighup_and_nothing_stops(fleet, affine, tmp_path):
    pi, new = fleet.daemon(), tmp_path / "new.key"
    (tmp_path / "phrase").write_text("open sesame\r\n")
    locked = ["--passphrase-file", tmp_path / "phrase"]
    new_id = json.loads(fleet.cli("keygen", new, *locked, "--json").stdout)["key_id"]
    fleet.push(affine(2), version="v2")
    (worker,) = pi.workers()
    stolen = peek(fleet.wire.retained(DESIRED)).model_copy(update={"sequence": 2**52})

    def trust(*keys):
        pi.configure(f"trust = {json.dumps([f'{key}.pub' for key in keys])}")
        pi.process.send_signal(signal.SIGHUP)

    with pytest.raises(Rejected, match="nothing was published"):
        fleet.push(affine(3), key=new, passphrase="open sesame")
    trust(tmp_path / "missing")
    pi.until(lambda: "nothing was reloaded" in pi.log())
    trust(fleet.key, new)
    pi.until(lambda: pi.status()["keys"] == [fleet.key_id, new_id])
    # Whoever stole the old key takes the highest sequence that they can.
    fleet.wire.publish(DESIRED, signed(fleet.key, stolen), retain=True)
    pi.until(lambda: pi.update("m")["sequence"] == 2**52)
    trust(new)
    pi.until(lambda: pi.status()["keys"] == [new_id] and refusals(pi)[-1:] == ["untrusted_key"])
    assert pi.ask("m")["model_version"] == "v2" and worker.is_running()

    with pytest.raises(Rejected, match="does not open"):
        fleet.push(affine(3), key=new, passphrase="wrong")
    fleet.cli("push", affine(3), "--all", "--name", "m", "--version", "v3", "--key", new, *locked)
    assert pi.ask("m")["model_version"] == "v3"


def test_native_code_cannot_hide_behind_the_name_of_another_variant(fleet, affine):
    pi = fleet.daemon("pi", f'[[trust]]\nkey = "{fleet.key}.pub"\nnative_code = false')
    stored, chunks = ROOT / "tests/formats/1", ChunkSet()
    fleet.push(stored / "model.tflite", version="v1")
    variants = tuple(
        Variant(name="same", runtime=runtime, files={"model": chunks.add_file(stored / name)})
        for runtime, name in (("tvm", "model.tvm"), ("litert", "model.tflite"))
    )
    publish_release(fleet, chunks, Release.model_construct(version="v2", variants=variants))
    pi.until(
        lambda: (
            pi.update("m")["version"] == "v2" and pi.update("m")["phase"] in ("active", "rejected")
        )
    )
    assert pi.ask("m", b"[1, 5]")["parameters"]["runtime"] == "litert"
    assert (pi.update("m")["phase"], pi.update("m")["code"]) == ("rejected", "malformed")
