"""Push a model, swap it, and use it, the way that the README does."""

import json
import subprocess

import pytest

from rigs import models
from rigs.fleet import X
from rigs.link import PoorLink
from rigs.waiting import until


def test_pushed_model_serves_and_the_next_push_replaces_it(fleet, affine):
    pi = fleet.daemon()
    for scale in (2, 3):
        outcome = fleet.push(affine(scale), version=f"v{scale}")
        assert [(d.device, d.state) for d in outcome.devices] == [("pi", "done")]
        result = pi.ask("m")
        assert result["model_version"] == f"v{scale}"
        assert result["outputs"][0]["data"] == [scale * x for x in (1, 2, 3, 4)]
    pi.until(lambda: len(pi.workers()) == 1)
    phases = [event["phase"] for event in pi.events() if event["version"] == "v3"]
    assert phases == ["fetching", "testing", "tuning", "active"]
    assert pi.stop() == 0
    until(lambda: pi.status()["state"] == "stopped")


@pytest.mark.parametrize(("ours", "theirs"), [("5", "mqttv5"), ("3.1.1", "mqttv311")])
def test_mosquitto_pub_and_sub_are_enough(fleet, affine, ours, theirs):
    fleet.daemon("pi", f'mqtt_version = "{ours}"')
    fleet.cli("push", affine(2), "--all", "--name", "m")
    common = ["-h", "127.0.0.1", "-p", str(fleet.broker.port), "-V", theirs, "-q", "1"]
    listen = ["mosquitto_sub", *common, "-t", "modeldrop/devices/+/results/#", "-c", "-i", "app"]
    subprocess.run([*listen, "-E"], check=True)
    job = ["-t", "modeldrop/devices/pi/infer/m/door/7", "-m", json.dumps(X)]
    subprocess.run(["mosquitto_pub", *common, *job], check=True)
    heard = subprocess.check_output([*listen, "-v", "-C", "1", "-W", "60"], text=True)
    topic, result = heard.split(" ", 1)
    assert topic == "modeldrop/devices/pi/results/m/door/7"
    assert json.loads(result)["id"] == "door/7"
    assert json.loads(result)["outputs"][0]["data"] == [2, 4, 6, 8]


def test_models_are_updated_on_their_own_and_served_after_a_restart_with_no_updates(fleet, affine):
    with PoorLink(fleet.broker.port) as uplink:
        pi = fleet.daemon("pi", f'update_broker = "{uplink.url}"')
        fleet.push(affine(2), name="a")
        (worker_of_a,) = pi.workers()
        fleet.push(affine(3), name="b")
        fleet.push(affine(4), name="b")
        assert worker_of_a.is_running()
        pi.kill()
        until(lambda: pi.status()["state"] == "offline" and not worker_of_a.is_running())
    pi.start(ready=False)
    assert [pi.ask(name)["outputs"][0]["data"][0] for name in "ab"] == [2, 4]


def test_device_that_slept_through_two_pushes_takes_only_the_last(fleet, affine):
    for scale in (2, 3):
        fleet.push(affine(scale), version=f"v{scale}", wait=None)
    pi = fleet.daemon()
    pi.until(lambda: pi.serving("m") == "v3")
    assert {event["version"] for event in pi.events()} == {"v3"}


def test_health_counts_jobs_errors_and_restarts(fleet, affine):
    pi = fleet.daemon("pi", "health_interval_s = 0.2")
    fleet.push(affine(2))
    pi.ask("m")
    pi.ask("m", b"nonsense")
    pi.workers()[0].kill()
    pi.ask("m")
    pi.until(lambda: pi.health()["models"].get("m", {}).get("jobs") == 3)
    health = pi.health()["models"]["m"]
    assert (health["errors"], health["faults"], health["restarts"], health["queue"]) == (1, 0, 1, 0)
    assert 0 < health["p50_ms"] <= health["p99_ms"]


def test_daemon_loads_nothing_numerical_and_workers_no_pydantic(fleet, affine):
    pi = fleet.daemon("pi", start=False, wrapper=["env", "PYTHONVERBOSE=1"]).start()
    fleet.push(affine(2))
    pi.ask("m")
    imported = {line.split("'")[1] for line in pi.log().splitlines() if line.startswith("import '")}
    assert "modeldrop.device.daemon" in imported
    ours = {f"modeldrop.{name}" for name in ("runtimes", "compiler", "fleet", "tools")}
    assert not imported & {"numpy", "PIL", "ai_edge_litert", "tflite_runtime", "rich", *ours}
    mapped = " ".join(each.path for each in pi.workers()[0].memory_maps())
    assert "numpy" in mapped and "pydantic" not in mapped and "/PIL/" not in mapped


def test_infer_prints_each_result_and_goes_on_after_an_error(fleet, tmp_path):
    fleet.daemon()
    (tmp_path / "labels.txt").write_text("cat\ndog\x1b[2J\n")
    model = models.dense(tmp_path / "pets.tflite", [[1, 0], [0, 1]], softmax=True)
    fleet.cli("push", model, "--all", "--labels", tmp_path / "labels.txt")
    jobs = [tmp_path / name for name in ("bad.json", "absent.json", "good.json")]
    jobs[0].write_text("[1, 2, 3]")
    jobs[2].write_text("[0, 9]")
    done = fleet.cli("infer", "pets", *jobs, "--device", "pi", expect=1)
    assert "bad_input" in done.stderr and "absent.json" in done.stderr
    assert "1.000  dog" in done.stdout and "\x1b" not in done.stdout
    done = fleet.cli("infer", "pets", jobs[2], "--device", "pi", "--json")
    assert json.loads(done.stdout)["predictions"][0]["index"] == 1


def test_push_says_what_the_release_will_not_do(fleet, affine, tmp_path):
    fleet.daemon()
    assert "litert-2 is out" in fleet.cli("push", affine(2), affine(3), "--all").stderr
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    model = models.fixed(tmp_path / "pets", [1, 8, 8, 3], {"y": [[0.2, 0.8]]}, "float32")
    push = ["push", model, "--all", "--name", "pets", "--labels", tmp_path / "labels.txt"]
    assert "refuses pictures" in fleet.cli(*push).stderr
    assert "refuses pictures" not in fleet.cli(*push, "--mean", 0, "--std", 255).stderr


def test_device_that_trusts_no_key_says_how_to_make_one(fleet, tmp_path):
    done = fleet.cli("run", "--state-dir", tmp_path / "state", expect=1)
    assert "modeldrop keygen" in done.stderr and not (tmp_path / "state").exists()
