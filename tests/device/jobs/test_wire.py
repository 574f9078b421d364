"""What a plain MQTT client sees of a device, whatever it sends."""

import json
import subprocess

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput

from rigs import models
from rigs.broker import Mosquitto
from rigs.fleet import Fleet, X
from rigs.load import tensor_job

INFER, RESULTS = "modeldrop/devices/pi/infer", "modeldrop/devices/pi/results"
LIMITS = "[limits]\nmax_job_bytes = 300_000\nmax_result_bytes = 200_000\njob_timeout_s = 2"


@pytest.fixture(scope="module")
def pi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wire")
    broker = Mosquitto(folder / "broker")
    fleet = Fleet(folder, broker)
    pi = fleet.daemon("pi", LIMITS)
    fleet.push(models.affine(folder / "m", 2, 0))
    fleet.push(models.identity(folder / "same", [-1]), name="same")
    fleet.push(models.slow(folder / "slow"), name="slow")
    fleet.wire.subscribe("modeldrop/replies/#")
    yield pi
    fleet.close()
    broker.stop()


@pytest.fixture
def wire(pi):
    """Whatever the test did, the next job is served."""
    pi.fleet.wire.messages.clear()
    yield pi.fleet.wire
    assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]


def exchange(wire, path, payload, **options):
    wire.subscribe(f"{RESULTS}/{path}")
    wire.publish(f"{INFER}/{path}", payload, **options)
    return wire.first(f"{RESULTS}/{path}")


@pytest.mark.parametrize(("path", "qos"), [("m", 0), ("m/a", 1), ("m/a/é ü/c", 1), ("m/", 0)])
def test_result_has_the_jobs_tail_qos_and_correlation(wire, path, qos):
    answer = exchange(wire, path, X | {"id": "mine"}, qos=qos, CorrelationData=b"\0\xff")
    assert (answer.qos, answer.properties.CorrelationData) == (qos, b"\0\xff")
    result = json.loads(answer.payload)
    assert result["id"] == "mine" and result["parameters"]["device"] == "pi"


def test_response_topic_is_honoured_only_under_replies(pi, wire):
    wire.publish(f"{INFER}/m", X, ResponseTopic="modeldrop/replies/app/1")
    assert "outputs" in json.loads(wire.first("modeldrop/replies/app/1").payload)
    for borrowed in ("modeldrop/devices/pi/status", "modeldrop/repliesX/a", "other/replies/a"):
        assert "outputs" in pi.ask("m", ResponseTopic=borrowed)


def test_response_topic_that_the_broker_would_hang_up_on_is_not_used(pi, wire):
    deep = "modeldrop/replies" + "/a" * 248
    assert pi.ask("m", b"garbage", ResponseTopic=deep)["code"] == "bad_input"
    assert "outputs" in pi.ask("m", ResponseTopic=deep) and "disconnected" not in pi.log()


def test_tritonclient_writes_the_job_and_reads_the_result(wire):
    x = InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.float32([[1, 2, 3, 4]]))
    body, length = InferenceServerClient.generate_request_body([x])
    header = [("Inference-Header-Content-Length", str(length))]
    answer = exchange(wire, "m/triton", body, UserProperty=header)
    length = int(dict(answer.properties.UserProperty)["Inference-Header-Content-Length"])
    result = InferenceServerClient.parse_response_body(answer.payload, header_length=length)
    assert result.as_numpy("y").tolist() == [[2, 4, 6, 8]]


@pytest.mark.parametrize(
    ("model", "payload", "code", "says"),
    [
        ("absent", X, "unknown_model", "it has: m, same, slow"),
        ("m", b"", "bad_input", "empty"),
        ("m", b"\xff\xfe garbage", "bad_input", "JSON"),
        ("m", tensor_job("x", "FP32", [1, 2, 3]), "bad_input", "[1, 4]"),
        ("m", b" " * 400_000, "too_large", "max_job_bytes is 300000"),
        ("same", tensor_job("x", "FP32", [1] * 60_000), "result_too_large", "200000"),
        ("slow", tensor_job("n", "INT32", [2**31 - 1]), "timeout", "2 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_job_gets_an_error_that_says_why(pi, wire, model, payload, code, says):
    error = pi.ask(model, payload)
    assert (error["code"], error["model_name"]) == (code, model) and says in error["error"]


def test_job_too_large_to_read_keeps_its_own_id(pi, wire):
    assert pi.ask("m", {"id": "big", "inputs": [0] * 200_000})["id"] == "big"


def test_tail_that_is_too_deep_is_refused_on_that_tail(wire):
    assert json.loads(exchange(wire, "m/a/b/c/d", X).payload)["code"] == "bad_input"


def test_job_that_waits_past_its_deadline_is_not_run(pi, wire):
    hang = tensor_job("n", "INT32", [2**31 - 1])
    wire.publish(f"{INFER}/slow", hang)
    assert (
        pi.ask("slow", tensor_job("n", "INT32", [1]), MessageExpiryInterval=1)["code"] == "expired"
    )
    wire.publish(f"{INFER}/slow", hang)
    assert pi.ask("slow", tensor_job("n", "INT32", [1], timeout=1000))["code"] == "expired"


def test_property_that_paho_cannot_parse_costs_nothing(pi, wire):
    wire.subscribe(f"{RESULTS}/m/bom")
    send = [
        "mosquitto_pub",
        "-h",
        "127.0.0.1",
        "-p",
        str(pi.fleet.broker.port),
        "-V",
        "5",
        "-q",
        "1",
    ]
    marked = ["-D", "publish", "user-property", "note", "\ufeffhello"]
    subprocess.run([*send, "-t", f"{INFER}/m/bom", "-m", json.dumps(X), *marked], check=True)
    assert "outputs" in json.loads(wire.first(f"{RESULTS}/m/bom").payload)
    assert "disconnected" not in pi.log()


def test_retained_job_is_not_run_at_a_reconnection(fleet, affine):
    fleet.push(affine(2), wait=None)
    fleet.wire.publish(f"{INFER}/m/old", X, retain=True)
    fleet.wire.subscribe(f"{RESULTS}/m/old")
    fleet.daemon()
    assert json.loads(fleet.wire.first(f"{RESULTS}/m/old").payload)["code"] == "retained_job"


@pytest.mark.parametrize("limit", ["max_packet_size 100000", "message_size_limit 100000"])
def test_result_above_the_brokers_limit_becomes_an_error(tmp_path, limit):
    broker = Mosquitto(tmp_path / "broker", limit)
    fleet = Fleet(tmp_path, broker)
    try:
        pi = fleet.daemon()
        fleet.push(models.identity(tmp_path / "m", [-1]))
        # Each 1 comes back as 1.0.
        job = json.dumps(tensor_job("x", "FP32", [1] * 40_000), separators=(",", ":"))
        assert pi.ask("m", job)["code"] == "result_too_large"
        assert pi.ask("m", b"[5]")["outputs"][0]["data"] == [5]
    finally:
        fleet.close()
        broker.stop()


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [("retain_available false", "retain_available true"), ("max_qos 0", "max_qos 1")],
)
def test_health_names_what_the_broker_lacks_with_the_remedy(tmp_path, setting, remedy):
    broker = Mosquitto(tmp_path / "broker", setting)
    fleet = Fleet(tmp_path, broker)
    try:
        pi = fleet.daemon(start=False).start(ready=False)
        pi.until(lambda: pi.health().get("ready"))
        (problem,) = pi.health()["problems"]
        assert problem["code"] == "broker_refused" and remedy in problem["detail"]
        assert "disconnected" not in pi.log()
    finally:
        fleet.close()
        broker.stop()
