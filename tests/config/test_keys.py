"""Signing keys in files and in a token. The token is SoftHSM2; no cloud signer is run."""

import base64
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from modeldrop.config.keys import key_name, load_private_key, load_public_key
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.signing import key_id
from rigs.fleet import clean_environment

PIN = "73915062"


def private_pem(key, form=pem.PrivateFormat.PKCS8):
    return key.private_bytes(pem.Encoding.PEM, form, pem.NoEncryption())


def refusal(source, passphrase=None):
    with pytest.raises(Rejected) as raised:
        load_private_key(source, lambda: passphrase)
    assert raised.value.code == "bad_key"
    return raised.value.message


def test_p256_file_signs_as_openssl_verifies_and_another_curve_is_refused(tmp_path):
    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)

    openssl("ecparam -name prime256v1 -genkey -out key")
    openssl("pkey -in key -pubout -out key.pub")
    key = load_private_key(tmp_path / "key", lambda: None)
    assert key.public_key() == load_public_key(tmp_path / "key.pub")
    (tmp_path / "data").write_bytes(b"data")
    (tmp_path / "signature").write_bytes(key.sign(b"data"))
    openssl("dgst -sha256 -verify key.pub -signature signature data")
    openssl("ecparam -name secp384r1 -genkey -out key")
    assert "not an Ed25519 or P-256 private key" in refusal(tmp_path / "key")


@pytest.mark.parametrize("curve", [None, ec.SECP256R1()])
def test_key_given_in_place_of_its_path_is_never_quoted(curve):
    key = ec.generate_private_key(curve) if curve else ed25519.Ed25519PrivateKey.generate()
    text = private_pem(key).decode().strip()
    body = "".join(text.splitlines()[1:-1])
    lost = [text.replace("\n", joint) for joint in ("\n", "", " ", "\\n", "\r\n")]
    for given in (*lost, body, base64.b64encode(text.encode()).decode()):
        for source in (given, Path(given).absolute()):
            said = refusal(source) + key_name(source)
            assert "write the key to a file" in said
            assert not any(given[at : at + 12] in said for at in range(len(given) - 12))


def test_missing_file_is_named():
    with pytest.raises(Rejected, match=r"/home/ann/Projects/Fleet2/keys/of/this/year/release\.key"):
        load_private_key("/home/ann/Projects/Fleet2/keys/of/this/year/release.key", lambda: None)


@pytest.mark.parametrize(
    "uri", ["hsm:2?label=a&pin={}", "hsm:2;pin-value={}", "hsm:2?{}", "pkcs11:id=2?pin-value={}"]
)
def test_pin_in_a_uri_is_refused_and_never_shown(uri):
    said = refusal(uri.format(PIN)) + key_name(uri.format(PIN))
    assert "hsm:[ID][?label=TOKEN]" in said and PIN not in said


@pytest.fixture
def token(tmp_path, monkeypatch):
    """Key 2 is of P-256, and key 3 of P-384. Returns the first one's id."""
    (tmp_path / "tokens").mkdir()
    (tmp_path / "softhsm.conf").write_text(f"directories.tokendir = {tmp_path}/tokens\n")
    monkeypatch.setenv("SOFTHSM2_CONF", str(tmp_path / "softhsm.conf"))
    monkeypatch.setenv("PYKCS11LIB", "/usr/lib/softhsm/libsofthsm2.so")
    assert Path(os.environ["PYKCS11LIB"]).exists(), "SoftHSM2 is not installed: run scripts/test"

    def softhsm(*arguments):
        subprocess.run(["softhsm2-util", *arguments, "--pin", PIN], check=True, capture_output=True)

    softhsm("--init-token", "--free", "--label", "release keys", "--so-pin", "0000")
    keys = {"02": ec.generate_private_key(ec.SECP256R1())}
    keys["03"] = ec.generate_private_key(ec.SECP384R1())
    for number, key in keys.items():
        (path := tmp_path / "imported").write_bytes(private_pem(key))
        softhsm("--import", path, "--token", "release keys", "--label", number, "--id", number)
        path.unlink()
    return key_id(keys["02"].public_key())


def test_release_signed_in_a_token_is_served(fleet, affine, token, tmp_path):
    uri, pin = "hsm:2?label=release+keys", tmp_path / "pin"
    assert token in fleet.cli("keygen", tmp_path / "token", "--from", uri).stdout
    pi = fleet.daemon("pi", f'trust = ["{tmp_path}/token.pub"]')

    assert "needs its PIN" in refusal(uri)
    assert "devices verify P-256 and Ed25519 only" in refusal("hsm:3", PIN)
    assert "could not find ECDSA key" in refusal("hsm:4", PIN)
    assert "No PKCS#11 token found for label other" in refusal("hsm:2?label=other", PIN)
    with pytest.raises(Rejected, match="the PIN is wrong"):
        fleet.push(affine(2), key=uri, passphrase="11111111")
    assert not pi.model("m")

    pin.write_text(f"{PIN}\r\n")
    options = ["--name", "m", "--all", "--probation", "0", "--passphrase-file", pin]
    fleet.cli("push", affine(2), "--key", uri, *options)
    assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
    assert pi.model("m")["serving"]["key_id"] == token


def test_daemon_imports_no_signer_and_no_cipher():
    script = "import sys, modeldrop.device.main, modeldrop.worker.handler; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env=clean_environment())
    unwanted = {b"securesystemslib", b"pkcs11", b"modeldrop.protocol.encryption"}
    assert not unwanted & set(loaded.split())
