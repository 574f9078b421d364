"""The rules of a rollout's waves, with no broker. docs/fleets.md states each of them."""

import pytest

from modeldrop import Device, Rejected
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.fleet.rollout import steps, waves
from modeldrop.protocol.deployment import Claim, Deployment, ReleaseRef, RolloutPlan
from modeldrop.protocol.status import Health, ModelStatus, Status

OLD, NEW = "a" * 64, "b" * 64
SIGNER = Signer((), ("ours",), {"ours": None})


def deployment(target="all", sequence=1, release=OLD, **fields):
    version = "v1" if release == OLD else "v2"
    return Deployment(
        target=target, model="m", sequence=sequence, release=release, version=version, **fields
    )


def final(**limits):
    plan = RolloutPlan(target="all", waves=("1", "100%"), **limits)
    return deployment(sequence=10, release=NEW, rollout=plan)


def claims(*deployments):
    return {d.target: Claim(d, "ours", str(d.sequence), b"") for d in deployments}


def device(name="d", *, state="online", keys=("ours",), arch="aarch64", has=None, **more):
    """It serves the deployment `has`. `more` is that update's phase, and the model's health."""
    made = Device(name, Status(state=state, keys=keys, cpu={"arch": arch}))
    phase, load = more.pop("phase", "active"), {"release": has and has.release} | more
    made.health = Health(time=None, interval_s=30, ready=True, models={"m": load})
    if has:
        about = has.model_dump(include={"version", "release", "target", "sequence"})
        plan = {"runtime": "litert", "variant": "litert", "threads": 1, "workers": 1}
        made.models["m"] = ModelStatus(
            serving=about | plan | {"key_id": "ours", "inputs": [], "outputs": []},
            update=about | {"phase": phase},
            seen={has.target: has.sequence},
        )
    return made


def test_last_wave_is_always_everyone():
    assert waves.parse_waves(" 1, 10% ") == waves.parse_waves([1, "10%"]) == ("1", "10%", "100%")
    assert waves.parse_waves("100%") == ("100%",)


@pytest.mark.parametrize("text", ["", "0", "0%", "101%", "-1", "1.5", "2,2", "5%,1%", "100%,7"])
def test_wave_that_adds_no_device_is_refused(text):
    with pytest.raises(Rejected, match="wave"):
        waves.parse_waves(text)


@pytest.mark.parametrize(
    ("wave", "devices", "size"),
    [("10%", 11, 2), ("7%", 100, 7), ("0.1%", 3, 1), ("5", 3, 3), ("100%", 0, 0)],
)
def test_shares_round_up_exactly_and_counts_stop_at_the_fleet(wave, devices, size):
    assert waves.wave_size(wave, devices) == size


def test_order_is_repeatable_varies_by_version_and_has_each_cpu_early():
    fleet = [device(f"d{n}") for n in range(40)] + [device("rare", arch="armv7l")]

    def order(devices, version):
        return [d.name for d in waves.wave_order(devices, version)]

    assert order(fleet, "v2") == order(fleet[::-1], "v2") != order(fleet, "v3")
    assert all("rare" in order(fleet, f"v{n}")[:2] for n in range(10))


@pytest.mark.parametrize(
    ("board", "deployments", "state"),
    [
        (device(has=deployment()), [deployment()], "queued"),
        (device(), [], "queued"),
        (device(state="offline"), [deployment()], "offline"),
        (device(keys=("theirs",)), [deployment()], "skipped"),
        (device(), [deployment("devices/d", pin=True)], "pinned"),
        (device(), [deployment("devices/d", sequence=11)], "outranked"),
        (device(has=deployment()), [], "blocked"),
    ],
)
def test_only_a_free_online_device_that_can_be_rolled_back_is_queued(board, deployments, state):
    assert waves.eligibility(board, final(), claims(*deployments), SIGNER).state == state


@pytest.mark.parametrize(
    ("limits", "report", "state"),
    [
        ({}, {}, "done"),
        ({}, {"phase": "probation"}, "waiting"),
        ({}, {"phase": "rejected"}, "failed"),
        ({}, {"state": "offline"}, "offline"),
        ({"min_jobs": 5}, {"release_jobs": 4}, "waiting"),
        ({"min_jobs": 5}, {"release_jobs": 5}, "done"),
        ({"max_error_rate": 0.29}, {"release_jobs": 100, "release_errors": 29}, "done"),
        ({"max_error_rate": 0.29}, {"release_jobs": 100, "release_errors": 30}, "failed"),
        ({"max_error_rate": 0}, {"release": OLD, "release_errors": 1}, "waiting"),
        ({"max_p99_ms": 80}, {"p99_ms": 80}, "done"),
        ({"max_p99_ms": 80}, {"p99_ms": 81}, "failed"),
        ({"max_p99_ms": 80}, {"on_probation": True}, "waiting"),
    ],
)
def test_device_passes_after_probation_with_fresh_health_within_the_limits(limits, report, state):
    step = steps.forward_step(final(**limits), "d", 1, ())
    assert waves.wave_result(device(has=step, **report), step, ("ours",)).state == state


def test_halt_restores_what_the_device_had_or_removes_the_model():
    history = waves.rollback_history(device(has=deployment()), "m", claims(deployment()))
    assert history == (ReleaseRef(release=OLD, version="v1", sequence=1),)
    back = steps.rollback_step(steps.forward_step(final(), "d", 1, history), "why")
    assert (back.target, back.release, back.sequence) == ("devices/d", OLD, 11)
    assert steps.rollback_step(steps.forward_step(final(), "d", 1, ()), "why").action == "remove"
