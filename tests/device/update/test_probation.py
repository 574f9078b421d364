"""A fault counts against a new release unless a proved, trusted one fails the same job."""

import json
import signal

import pytest

from modeldrop.config.keys import generate_key
from rigs import models
from rigs.fleet import X
from rigs.hooks import in_workers
from rigs.load import tensor_job


def index(number):
    return tensor_job("index", "INT32", [number])


def rolls_back(pi, code, to):
    pi.until(lambda: pi.update("m")["phase"] == "rolled_back" and pi.serving("m") == to, 20)
    assert pi.update("m")["code"] == code


def failing(pi):
    return [p["code"] for p in pi.health()["problems"] if "is failing" in p["detail"]]


def test_bad_release_behind_a_bad_one_gives_way_to_the_last_proved(fleet, tmp_path):
    pi = fleet.daemon()
    fleet.push(models.picky(tmp_path / "v1", rows=100), version="v1")
    for version, rows in (("v2", 50), ("v3", 51)):
        fleet.push(models.picky(tmp_path / version, rows=rows), version=version, probation=3600)
    assert pi.ask("m", index(70)).get("model_version") == "v1"
    rolls_back(pi, "inference_failed", to="v1")


@pytest.mark.parametrize("job", ["with a timeout", "of a sequence"])
def test_hang_rolls_back_whatever_the_job_asks_for(fleet, affine, tmp_path, job):
    pi = fleet.daemon("pi", "limits.job_timeout_s = 2")
    model, first, second = affine(2), X, X | {"parameters": {"timeout": 1_000_000}}
    if job == "of a sequence":
        model, step = models.accumulator(tmp_path / "sum"), {"inputs": [{"data": [1]}]}
        first = step | {"parameters": {"sequence_id": 1, "sequence_start": True}}
        second = step | {"parameters": {"sequence_id": 1}}
    fleet.push(model, version="v1")
    fleet.push(model, version="v2", probation=3600)
    pi.until(lambda: len(pi.workers()) == 1)
    assert pi.ask("m", first)["model_version"] == "v2"
    pi.workers()[0].send_signal(signal.SIGSTOP)
    answer = pi.ask("m", second)
    assert answer.get("model_version", answer.get("code")) == ("timeout", "v1")[first is X]
    rolls_back(pi, "timeout", to="v1")


def test_hang_that_outlasts_the_probation_still_rolls_back(fleet, tmp_path):
    pi = fleet.daemon("pi", "limits.job_timeout_s = 6")
    fleet.push(models.picky(tmp_path / "v1"), version="v1")
    gates = {"probation": 5, "probation_jobs": 0, "allow_interface_change": True}
    fleet.push(models.slow(tmp_path / "v2"), version="v2", **gates)
    assert pi.ask("m", tensor_job("n", "INT32", [2**31 - 1]))["code"] == "timeout"
    rolls_back(pi, "timeout", to="v1")


def test_release_with_another_interface_is_not_excused_by_the_one_before(fleet, affine, tmp_path):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v1")
    picky = models.picky(tmp_path / "v2", rows=50)
    fleet.push(picky, version="v2", probation=3600, allow_interface_change=True)
    assert pi.ask("m", index(70))["code"] == "inference_failed"
    rolls_back(pi, "inference_failed", to="v1")


def test_restarts_are_counted_across_checkpoints(fleet, affine, scale):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v1")
    fleet.push(affine(3), version="v2", probation=3600)

    def seconds_left():
        state = json.loads((pi.state_dir / "models/m/state.json").read_bytes())
        return state["installed"][0]["trial"]["seconds"]

    for kill in range(5):
        assert pi.ask("m")["model_version"] == "v2"
        if kill >= scale(4, 0):
            pi.until(lambda before=seconds_left(): seconds_left() < before)  # noqa: B008
        pi.kill()
        pi.start(ready=False)
    rolls_back(pi, "keeps_restarting", to="v1")


def test_revoked_release_is_no_fallback_and_health_says_what_fails(fleet, tmp_path):
    new = tmp_path / "new.key"
    new_id = generate_key(new)
    pi = fleet.daemon("pi", f'trust = ["{fleet.key}.pub", "{new}.pub"]')
    fleet.push(models.picky(tmp_path / "v1", rows=100), version="v1")
    fleet.push(models.picky(tmp_path / "v2", rows=50), version="v2", key=new, probation=3600)
    pi.configure(f'trust = ["{new}.pub"]')
    pi.process.send_signal(signal.SIGHUP)
    pi.until(lambda: pi.status()["keys"] == [new_id])
    assert pi.ask("m", index(70)).get("code") == "inference_failed"
    pi.until(lambda: failing(pi) == ["inference_failed"] == [pi.update("m")["code"]])
    assert pi.ask("m", index(1))["model_version"] == "v2"

    pi.configure(f'trust = ["{fleet.key}.pub", "{new}.pub"]')
    pi.process.send_signal(signal.SIGHUP)
    rolls_back(pi, "inference_failed", to="v1")


def test_first_release_that_failed_is_proved_only_by_live_jobs(fleet, tmp_path):
    pi = fleet.daemon("pi", "health_interval_s = 0.5")
    fleet.push(models.picky(tmp_path / "v1", rows=50), version="v1", probation=3)
    assert pi.ask("m", index(70))["code"] == "inference_failed"
    pi.until(lambda: failing(pi))
    since = pi.health()["uptime_s"]
    pi.until(lambda: pi.health()["uptime_s"] > since + 4)
    assert pi.update("m")["phase"] == "probation" and failing(pi) == ["inference_failed"]
    pi.until(lambda: pi.ask("m", index(1)) and pi.update("m")["phase"] == "active")
    pi.until(lambda: not pi.health()["problems"] and not pi.update("m")["code"])


def test_device_goes_back_although_the_proved_release_dies_once_in_loading(fleet, tmp_path):
    wrapper, flag = in_workers(tmp_path, "os.unlink(FLAG); os.kill(os.getpid(), 9)")
    pi = fleet.daemon(wrapper=wrapper)
    fleet.push(models.picky(tmp_path / "v1", rows=100), version="v1")
    fleet.push(models.picky(tmp_path / "v2", rows=50), version="v2", probation=3600)
    flag.touch()
    assert pi.ask("m", index(70))["model_version"] == "v1" and not flag.exists()
    rolls_back(pi, "inference_failed", to="v1")


def test_failing_release_comes_back_only_if_it_answers_the_failed_job(fleet, tmp_path):
    pi = fleet.daemon()
    fleet.push(models.picky(tmp_path / "v1", rows=100), version="v1", probation=3600)
    pi.ask("m", index(500))
    fleet.push(models.picky(tmp_path / "v2", rows=50), version="v2", probation=3600)
    assert pi.ask("m", index(500))["code"] == "inference_failed"
    pi.until(lambda: pi.update("m")["code"] and pi.update("m")["phase"] == "probation")
    assert pi.ask("m", index(1))["model_version"] == "v2"
    assert pi.ask("m", index(70))["model_version"] == "v1"
    rolls_back(pi, "inference_failed", to="v1")
