"""No error repeats a secret, wherever it was given by mistake."""

import base64
import json
import re

import pytest

from modeldrop.cli import app
from modeldrop.config.loading import load_config
from modeldrop.config.settings import Config
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.redaction import redacted
from rigs.broker import free_port
from rigs.corpus import ROOT

PEM = (ROOT / "tests/formats/1/test.pem").read_text()
BODY = PEM.splitlines()[1]
TOKEN = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"  # the example in AWS's manual
# What was given, and the part of it that must not come back.
SECRETS = [
    (PEM, BODY[-20:]),
    (PEM.replace("\n", "\\n"), BODY[-20:]),
    (BODY, BODY[-20:]),
    (ENCODED := base64.b64encode(PEM.encode()).decode(), ENCODED[70:90]),
    (f"modeldrop-secret-1:0123:{'5e' * 64}", "5e5e5e"),
    (TOKEN, TOKEN[-12:]),
    ("hf_" + "abcdefgh" * 4, "abcdefgh"),
    ("mqtts://pi:hunter2@127.0.0.1:1", "hunter2"),
    ("rtsp://pi:hun/ter2@127.0.0.1:1/a", "ter2"),
    ("ftp://127.0.0.1:1/a?auth=hunter2", "hunter2"),
]


@pytest.fixture
def said(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODELDROP_BROKER", f"mqtt://127.0.0.1:{free_port()}")

    def said(*arguments):
        assert app.run(arguments) != 0
        return "".join(capsys.readouterr())

    return said


@pytest.mark.parametrize(("secret", "part"), SECRETS, ids=range(len(SECRETS)))
def test_secret_in_an_argument_or_a_variable_is_not_repeated(said, monkeypatch, secret, part):
    lines = [[secret], ["status", secret], ["inspect", secret], ["dashboard", "--port", secret]]
    lines += [["status", *secret.split()], ["history", "m", "--json", "--trust", secret]]
    lines += [["status", option, secret] for option in ("--config", "--ca-file", "--broker")]
    lines += [["remove", "m", "--all", "--key", secret], ["forget", secret]]
    for line in lines:
        assert part not in said(*line), line
    for variable in ("KEY", "CONFIG", "CA_FILE", "CERT_FILE", "GROUPS", "KEEPALIVE_S", "TRUST"):
        with monkeypatch.context() as patch:
            patch.setenv(f"MODELDROP_{variable}", secret)
            assert part not in said("remove", "m", "--all"), variable


@pytest.mark.parametrize(("secret", "part"), SECRETS, ids=range(len(SECRETS)))
def test_secret_in_any_setting_is_not_repeated(tmp_path, secret, part):
    quoted, errors = json.dumps(secret), []
    lines = [f"{key} = {value}" for key in Config.model_fields for value in (quoted, f"[{quoted}]")]
    for line in (*lines, f"{quoted} = 1", f"password = {quoted}", f"key = {secret}"):
        (tmp_path / "config").write_text(line)
        try:
            load_config(tmp_path / "config", environment={})
        except Rejected as error:
            errors.append(error.message)
    assert len(errors) > 40
    assert [error for error in errors if part in error] == []


def test_secret_in_place_of_an_input_file_is_not_repeated(said, monkeypatch, broker):
    """These errors are printed for each file, and are not raised."""
    monkeypatch.setenv("MODELDROP_BROKER", broker.url)
    for secret, part in SECRETS[5:]:
        text = said("infer", "m", secret, "--device", "pi", "--json")
        assert "bad_input" in text and part not in text


@pytest.mark.parametrize(
    "line",
    [
        "status --username u --password-file hunter2",
        "status --password hunter2",
        "status --password=hunter2",
        "status --broker mqtt://pi:hunter2",
        "status --broker mqtt://pi:[hunter2]@host",
        "keygen k --passphrase hunter2",
        "remove m --all --key locked --passphrase-file hunter2",
    ],
)
def test_plain_password_is_not_repeated(said, tmp_path, line):
    (tmp_path / "locked").write_text(PEM.replace("PRIVATE", "ENCRYPTED PRIVATE"))
    assert "hunter2" not in said(*line.split())


def test_paths_urls_and_digests_are_left_alone():
    ordinary = [
        "cannot read /home/Ana/Models/ImageNet/MobileNetV2_INT8/EfficientDet-Lite0/model.tflite",
        "cannot read /models/SSDMobileNetV2FPNLite320x320COCO17.tflite: No such file or directory",
        "shots/FrontDoorCamNorthEastGateTestA_IMG0001.JPG: error (bad_input): it is cut short",
        f"the broker gives no blob {'0123456789abcdef' * 4}: push again",
        "cannot reach mqtts://broker.example.com:8883: is it up? (modeldrop status)",
        "hf:org/name@main/model.onnx, /run/user/0/a@b and C:/Users/me@home",
        *re.findall(r"(?m)^.*\w.*$", (ROOT / "configs/mosquitto/bridge.conf").read_text()),
    ]
    assert list(map(redacted, ordinary)) == ordinary
