"""TLS, WebSockets, the shipped ACLs and the shipped bridge."""

import json
import socket
import ssl
import threading

import numpy as np
import pytest

from modeldrop import Client, ModeldropError
from rigs import models
from rigs.broker import Mosquitto, Wire
from rigs.fleet import Fleet, X
from rigs.secured import login, toml
from rigs.waiting import until


@pytest.fixture
def fleet(tmp_path, secured):
    made = Fleet(tmp_path, secured.broker, login("operator"), **secured.settings("operator"))
    yield made
    made.close()


@pytest.mark.parametrize("port", [8883, 8884, 8443], ids=["password", "certificate", "websocket"])
def test_main_job_runs_on_each_listener_and_no_secret_leaks(fleet, secured, tmp_path, port):
    settings = secured.settings("pi-7", port) | {"log_level": "debug", "groups": ["cameras"]}
    marked = ["env", "AWS_SECRET_ACCESS_KEY=secret-of-aws"]
    pi = fleet.daemon("pi-7", toml(settings), broker=settings["broker"], wrapper=marked)
    fleet.push(models.identity(tmp_path / "m", [-1]))
    big = {"x": np.arange(12_000 if port == 8443 else 500_000, dtype="float32")}
    with Client(**secured.settings("app", 8443 if port == 8443 else 8883)) as app:
        assert (app.infer("m", big, device="pi-7").outputs["y"] == big["x"]).all()
        assert app.infer("m", b"[7]", group="cameras").outputs["y"].tolist() == [7]
    (worker,) = pi.workers()
    said = [pi.log(), *map(bytes.decode, fleet.said.values()), str(worker.environ())]
    assert not any("secret-of" in text or "PRIVATE KEY" in text for text in said)
    assert pi.log().count("connected to") == 3


def test_device_cannot_speak_for_another_or_write_a_deployment_or_a_blob(fleet, secured):
    theirs = ["status", "health", "events", "models/m", "results/m", "infer/m", "desired/m"]
    forbidden = [f"devices/pi-7/{kind}" for kind in theirs]
    forbidden += ["all/desired/_models"]
    forbidden += ["all/desired/m", "groups/cameras/desired/m", "devices/pi-8/desired/m"]
    forbidden += ["blobs/m/0", "pending/m/0", "groups/cameras/results/m", "replies/pi-7/0"]
    watcher = Wire(secured.broker.port, login=login("operator"))
    device = Wire(secured.broker.port, login=login("pi-8"))
    try:
        watcher.subscribe("modeldrop/#")
        device.subscribe("modeldrop/#")
        for topic in [*forbidden, "devices/pi-8/results/m"]:
            device.publish(f"modeldrop/{topic}", b"{}")
        watcher.first("modeldrop/devices/pi-8/results/m")
        assert len(watcher.messages) == 1
        for name in ("pi-7", "pi-8"):
            watcher.publish(f"modeldrop/devices/{name}/infer/m", X)
        device.first("modeldrop/devices/pi-8/infer/m")
        assert len(device.messages) == 1
    finally:
        watcher.close()
        device.close()


def test_wrong_password_and_untrusted_certificate_are_named(secured, monkeypatch):
    good = secured.settings("operator")
    cases = {
        "check username and password_file": {"password_file": str(secured.folder / "app")},
        "is not trusted": {"ca_file": None},
        "mismatch": {"broker": good["broker"].replace("localhost", "127.0.0.1")},
        "client certificate": {"broker": secured.settings("pi-7", 8884)["broker"]},
    }
    for words, change in cases.items():
        with Client(**good | change) as client, pytest.raises(ModeldropError, match=words):
            client.status()
    monkeypatch.setenv("SSL_CERT_FILE", good["ca_file"])
    with Client(**good | {"ca_file": None}) as trusting_the_system:
        assert trusting_the_system.status() == {}


def test_alpn_is_offered(secured):
    context, chosen = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(secured.folder / "broker.crt", secured.folder / "broker.key")
    context.set_alpn_protocols(["x-amzn-mqtt-ca"])
    with socket.create_server(("127.0.0.1", 0)) as server:

        def accept():
            with context.wrap_socket(server.accept()[0], server_side=True) as stream:
                chosen.append(stream.selected_alpn_protocol())

        threading.Thread(target=accept, daemon=True).start()
        url, ca = f"mqtts://localhost:{server.getsockname()[1]}", secured.folder / "ca.crt"
        client = Client(url, ca_file=ca, alpn="x-amzn-mqtt-ca", mqtt_version="5")
        with client, pytest.raises(ModeldropError):
            client.status()
    assert chosen == ["x-amzn-mqtt-ca"]


def test_bridge_keeps_results_while_the_uplink_is_down(fleet, secured, affine, tmp_path):
    local = Mosquitto(tmp_path / "local", secured.localized("bridge.conf", tmp_path / "local"))
    nearby = Wire(local.port)
    far = Wire(secured.broker.port, login=login("app"), persistent=True)
    try:
        settings = secured.settings("pi-7", 8884)
        settings["update_broker"] = settings.pop("broker")
        pi = fleet.daemon("pi-7", toml(settings), broker=local.url)
        fleet.push(affine(2))
        until(lambda: "as pi-7-bridge" in secured.broker.log())
        assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
        far.subscribe("modeldrop/devices/pi-7/results/m/+")
        secured.broker.stop()
        ids = {nearby.ask("pi-7", "m", X)["id"] for _ in range(5)}
        secured.broker.start()
        until(lambda: {json.loads(m.payload)["id"] for m in far.messages} == ids)
    finally:
        far.close()
        nearby.close()
        local.stop()


def test_operator_writes_the_list_of_models_and_a_device_reads_it(fleet, secured):
    topic, device = "modeldrop/all/desired/_models", Wire(secured.broker.port, login=login("pi-8"))
    try:
        fleet.wire.publish(topic, b"listed", retain=True)
        assert device.retained(topic) == b"listed"
    finally:
        device.close()
