import json

import numpy as np
import pytest

from modeldrop import Client, ModeldropError
from rigs import models
from rigs.fleet import X
from rigs.pictures import quadrants, saved
from rigs.waiting import until


def classifier(path, best):
    scores = np.eye(3, dtype="float32")[[best]]
    return models.fixed(path, [1, 32, 32, 3], {"scores": scores})


def test_models_arrive_serve_swap_roll_out_and_roll_back(fleet, tmp_path):
    labels, picture = tmp_path / "labels.txt", saved(quadrants(1600, 1200), "JPEG")
    labels.write_text("cat\ndog\nbird\n")

    def seen_by(device):
        return fleet.client.infer("m", picture, device=device).predictions[0]["label"]

    a = fleet.daemon("a", fleet.settings)
    fleet.push(classifier(tmp_path / "1.tflite", 0), labels=labels, version="1.0")
    assert seen_by("a") == "cat"
    fleet.push(classifier(tmp_path / "2.tflite", 1), labels=labels, version="2.0")
    assert a.ask("m", picture)["predictions"][0]["label"] == "dog"

    # What the broker retains is all that a late device has to go by.
    b = fleet.daemon("b", fleet.settings)
    b.until(lambda: b.serving("m") == "2.0")
    third = {"labels": labels, "version": "3.0", "probation": 0, "max_error_rate": 0}
    model = classifier(tmp_path / "3.tflite", 2)
    outcome = fleet.client.rollout(model, key=fleet.key, to="all", name="m", **third)
    assert sorted((d.wave, d.state) for d in outcome.devices) == [(1, "done"), (3, "done")]
    assert [seen_by("a"), seen_by("b")] == ["bird", "bird"]
    fleet.client.rollback("m", key=fleet.key, to="all", version="1.0")
    assert [seen_by("a"), seen_by("b")] == ["cat", "cat"]

    b.kill()
    until(lambda: b.status()["state"] == "offline")
    listed = json.loads(fleet.cli("status", "--json", "--config", fleet.config).stdout)
    assert [(d["device"], d["state"], d["models"]["m"]["serving"]["version"]) for d in listed] == [
        ("a", "online", "1.0"),
        ("b", "offline", "1.0"),
    ]
    assert len(fleet.client.forget("b")) == 3 and list(fleet.client.status()) == ["a"]


def test_many_pieces_a_burst_of_jobs_and_a_job_sent_during_a_restart(fleet, affine):
    a = fleet.daemon("a", fleet.settings)
    fleet.push(affine(2, padding_bytes=700_000))
    jobs = [fleet.client.submit("m", np.full((1, 4), n, "float32"), device="a") for n in range(200)]
    assert [job.result().outputs["y"][0, 0] for job in jobs] == list(range(0, 400, 2))

    assert a.stop() == 0
    waiting = fleet.client.submit("m", np.ones((1, 4), "float32"), device="a", timeout=90)
    a.start()
    assert waiting.result().outputs["y"][0, 0] == 2


@pytest.mark.parametrize("fleet", ["aedes"], indirect=True)
def test_device_is_ready_without_waiting_for_a_health_interval(fleet):
    assert fleet.daemon("a", f"{fleet.settings}health_interval_s = 3600").health()["ready"]


@pytest.mark.parametrize("fleet", ["aws-limits"], indirect=True)
def test_job_over_the_size_limit_is_refused_before_it_is_sent(fleet):
    with pytest.raises(ModeldropError, match="the broker takes 131072"):
        fleet.client.infer("m", np.zeros(40_000, "float32"), device="a")


@pytest.mark.parametrize("fleet", ["aws-limits"], indirect=True)
def test_unpaced_burst_breaches_the_imitated_limits(fleet):
    with Client(fleet.broker.url) as hasty:
        for _ in range(400):
            hasty.submit("m", b"{}", device="a")
        until(lambda: fleet.broker.breaches)
    assert "too fast" in fleet.broker.breaches[0]
    fleet.broker.breaches = []


@pytest.mark.parametrize("fleet", ["window-32", "rabbitmq", "aedes"], indirect=True)
def test_1500_jobs_beside_a_slow_one_are_all_answered(fleet, affine, tmp_path):
    a = fleet.daemon("a", f"{fleet.settings}[model.slow]\njob_timeout_s = 200")
    fleet.push(affine(2))
    fleet.push(models.slow(tmp_path / "slow.tflite"), name="slow", wait="active")
    # Frozen, its worker is as slow as any, and takes no CPU from the others.
    held = max(a.workers(), key=lambda worker: worker.create_time())
    held.suspend()
    slow = fleet.client.submit("slow", np.array([5], "int32"), device="a", timeout=200)
    # Not our client, which would hold back what exceeds 512 jobs.
    fleet.wire.subscribe("modeldrop/devices/a/results/m/+")
    fleet.client.infer("m", np.ones((1, 4), "float32"), device="a")  # so the slow one is there
    for number in range(1500):
        # Mosquitto queues 1,000, and on a busy machine the sender could get that far ahead.
        until(lambda sent=number: sent - len(fleet.wire.messages) < 600, what=a.log)
        fleet.wire.publish(f"modeldrop/devices/a/infer/m/{number}", X, wait=number % 100 == 99)

    def answered():
        results = [json.loads(m.payload) for m in fleet.wire.on("modeldrop/devices/a/results/m/+")]
        return {int(r["id"]) for r in results if r.get("outputs")}

    until(lambda: len(fleet.wire.messages) >= 1500 and len(answered()) == 1500, what=a.log)
    assert not slow.done()
    held.resume()
    assert slow.result().model_name == "slow"
