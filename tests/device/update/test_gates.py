"""A bad release never serves, or not for long, and the one before it goes on."""

import json
import signal

import pytest

from modeldrop import DeploymentError
from rigs import models
from rigs.link import PoorLink
from rigs.load import Load, tensor_job
from rigs.releases import publish_altered


def index(number):
    return tensor_job("index", "INT32", [number])


def refusal(fleet, *files, **options):
    with pytest.raises(DeploymentError) as raised:
        fleet.push(*files, **options)
    return raised.value


@pytest.fixture
def pi(fleet, affine):
    pi = fleet.daemon()
    fleet.push(affine(2), version="v2")
    return pi


@pytest.mark.parametrize(
    ("content", "code"),
    [("another model", "sample_failed"), ("half a model", "load_failed"), ("noise", "load_failed")],
)
def test_signed_release_with_a_bad_model_is_rejected_for_good(fleet, pi, affine, content, code):
    bad = {
        "another model": affine(3.5).read_bytes(),
        "half a model": affine(3).read_bytes()[:200],
        "noise": bytes(range(256)) * 9,
    }
    publish_altered(fleet, affine(3), bad[content])
    pi.until(lambda: pi.update("m")["phase"] == "rejected")
    assert pi.update("m")["code"] == code and pi.ask("m")["model_version"] == "v2"
    pi.stop()
    tried = pi.log().count(": testing")
    pi.start()
    assert pi.ask("m")["model_version"] == "v2" and pi.update("m")["phase"] == "rejected"
    fleet.push(affine(4), version="v4")
    assert pi.log().count(": testing") == tried + 1


def test_new_device_falls_back_on_the_history(fleet, affine):
    fleet.push(affine(2), version="v2", wait=None)
    publish_altered(fleet, affine(3), b"not a model")
    pi = fleet.daemon()
    pi.until(lambda: pi.serving("m") == "v2")
    assert pi.update("m")["phase"] == "rejected"


@pytest.mark.parametrize("budget", [{"max_latency_ms": 1e-6}, {"max_memory_mib": 1}], ids=str)
def test_release_over_budget_is_rejected_and_a_new_push_may_try_it_again(fleet, pi, affine, budget):
    assert refusal(fleet, affine(3), version="v3", **budget).code == "over_budget"
    assert pi.ask("m")["model_version"] == "v2"
    fleet.push(affine(3), version="v3", max_latency_ms=1e4, max_memory_mib=1e4)
    assert pi.ask("m")["model_version"] == "v3"


def test_change_of_interface_needs_its_flag(fleet, pi, affine):
    wider = affine(3, size=5)
    done = fleet.cli("push", wider, "--all", "--name", "m", expect=1)
    assert "--allow-interface-change" in done.stderr and pi.ask("m")["model_version"] == "v2"
    fleet.push(wider, allow_interface_change=True)
    assert pi.ask("m", b"[1, 1, 1, 1, 1]")["outputs"][0]["data"] == [3] * 5


def test_shadow_promotes_only_a_release_that_agrees_and_never_answers(fleet, pi, affine):
    gate = {"shadow": 0.9, "shadow_jobs": 10, "shadow_share": 0.5}
    with Load(fleet.broker.port, "pi", "m", window=1) as load:
        assert refusal(fleet, affine(9), version="v9", **gate).code == "shadow_disagreed"
        fleet.push(affine(2.001), version="near", **gate)
        load.progress()
    assert {answer["model_version"] for answer in load.answers.values()} == {"v2", "near"}
    assert "shadowing" in [event["phase"] for event in pi.events() if event["version"] == "near"]


def test_runtime_error_in_probation_brings_back_the_previous_with_no_updates(fleet, tmp_path):
    with PoorLink(fleet.broker.port) as uplink:
        pi = fleet.daemon("pi", f'update_broker = "{uplink.url}"')
        fleet.push(models.picky(tmp_path / "good", rows=100), version="good")
        fleet.push(models.picky(tmp_path / "bad", rows=50), version="bad", probation=3600)
        # Neither a malformed job nor one that both versions fail is the new one's fault.
        assert pi.ask("m", b"junk")["code"] == "bad_input"
        assert pi.ask("m", index(200))["code"] == "inference_failed"
        assert pi.ask("m", index(1))["model_version"] == "bad"
        uplink.open.clear()
        rescued = pi.ask("m", index(70))
        assert (rescued["model_version"], rescued["outputs"][0]["data"]) == ("good", [700])
        assert pi.ask("m", index(1))["model_version"] == "good"
        pi.until(lambda: "bad: rolled_back" in pi.log())
        pi.kill()
        uplink.cut()
        uplink.open.set()
        pi.start()
        pi.until(lambda: pi.update("m")["phase"] == "rolled_back")
        assert pi.update("m")["code"] == "inference_failed"
        assert pi.ask("m", index(1))["model_version"] == "good"
        pi.until(lambda: len(pi.workers()) == 1)


def test_hang_in_probation_brings_back_the_previous(fleet, affine):
    pi = fleet.daemon("pi", "limits.job_timeout_s = 2")
    fleet.push(affine(2), version="v2")
    fleet.push(affine(3), version="v3", probation=3600)
    pi.until(lambda: len(pi.workers()) == 1)
    pi.workers()[0].send_signal(signal.SIGSTOP)
    assert pi.ask("m")["model_version"] == "v2"
    pi.until(lambda: pi.update("m")["phase"] == "rolled_back")
    assert pi.update("m")["code"] == "timeout"


def test_crashes_in_probation_bring_back_the_previous(fleet, pi, affine):
    fleet.push(affine(3), version="v3", probation=3600)
    for deaths in range(1, 4):
        pi.until(lambda: len(pi.workers()) == 1 and pi.ask("m")["model_version"] == "v3")
        pi.workers()[0].send_signal(signal.SIGSEGV)
        pi.until(lambda deaths=deaths: pi.log().count("Segmentation fault") >= deaths)
    pi.until(lambda: pi.update("m")["phase"] == "rolled_back")
    assert pi.update("m")["code"] == "worker_crashed" and pi.ask("m")["model_version"] == "v2"


def test_release_that_keeps_bringing_the_board_down_takes_the_blame(fleet, pi, affine):
    fleet.push(affine(3), version="v3", probation=3600)
    for _ in range(5):
        assert pi.ask("m")["model_version"] == "v3"
        pi.kill()
        pi.start(ready=False)
    assert pi.ask("m")["model_version"] == "v2"
    pi.until(lambda: pi.update("m")["code"] == "keeps_restarting")


def test_idle_device_finishes_probation_on_the_samples(fleet, pi, affine):
    fleet.push(affine(3), version="v3", probation=0.2, probation_jobs=5, wait="active")
    pi.until(lambda: [e["phase"] for e in pi.events()][-2:] == ["probation", "active"])


def test_swap_that_unloads_first_holds_jobs_and_never_runs_two_copies(fleet, affine):
    pi, copies = fleet.daemon("pi", 'swap = "unload_first"'), set()
    fleet.push(affine(2), version="v2")
    with Load(fleet.broker.port, "pi", "m") as load:
        publish_altered(fleet, affine(3), b"not a model")
        pi.until(lambda: copies.add(len(pi.workers())) or pi.update("m")["phase"] == "rejected")
        load.progress()
        fleet.push(affine(4), version="v4", wait=None)
        pi.until(lambda: copies.add(len(pi.workers())) or pi.serving("m") == "v4")
        load.progress()
    assert max(copies) == 1 and not load.errors()


def test_damaged_file_falls_back_and_is_fetched_again(fleet, affine):
    with PoorLink(fleet.broker.port) as uplink:
        pi = fleet.daemon("pi", f'update_broker = "{uplink.url}"')
        for scale in (1, 2, 3):
            fleet.push(affine(scale), version=f"v{scale}")

        def stored():
            return {path.read_bytes(): path for path in pi.state_dir.glob("models/m/files/*")}

        pi.until(lambda: "v3: active" in pi.log() and len(pi.workers()) == 1)
        pi.stop()
        assert [affine(scale).read_bytes() in stored() for scale in (1, 2, 3)] == [0, 1, 1]
        stored()[affine(3).read_bytes()].write_bytes(affine(7).read_bytes())
        uplink.open.clear()
        pi.start(ready=False)
        assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
        uplink.open.set()
        pi.until(lambda: pi.ask("m")["model_version"] == "v3")
        assert pi.ask("m")["outputs"][0]["data"] == [3, 6, 9, 12]


def test_damaged_state_is_rebuilt_from_the_broker(fleet, pi):
    pi.stop()
    (pi.state_dir / "models/m/state.json").write_bytes(b"\0" * 100)
    pi.start()
    pi.until(lambda: pi.ask("m").get("model_version") == "v2")


def test_state_from_a_later_modeldrop_is_left_whole(fleet, pi):
    pi.stop()
    state = pi.state_dir / "models/m/state.json"
    later = json.dumps(json.loads(state.read_text()) | {"format": 2})
    state.write_text(later)
    done = fleet.cli("run", "--config", pi.config_file, "--state-dir", pi.state_dir, expect=1)
    assert "later modeldrop" in done.stderr and state.read_text() == later
