"""Jobs for a group. Run with -s to see what each crash cost."""

import json
import signal

import pytest

from rigs import models
from rigs.waiting import until

SHARING = ["mosquitto", "mosquitto-3.1.1", "aws-limits"]
STEPS = 20_000


class Work:
    """Numbered jobs from a plain client, a few at a time, and who answered each."""

    def __init__(self, fleet):
        self._wire, self.sent = fleet.wire, 0
        self.answers = {}
        self._wire.client.message_callback_add("modeldrop/groups/g/results/#", self._answered)
        self._wire.subscribe("modeldrop/groups/g/results/m/+")

    def send(self):
        job = {"inputs": [{"name": "n", "shape": [1], "datatype": "INT32", "data": [STEPS]}]}
        self._wire.publish(f"modeldrop/groups/g/infer/m/{self.sent}", job)
        self.sent += 1

    def keep_busy(self, done, waiting=8):
        def step():
            if len(self.unanswered()) < waiting:
                self.send()
            return done()

        until(step, what=self.unanswered)

    def unanswered(self, since=0):
        return [n for n in range(since, self.sent) if n not in self.answers]

    def by(self, device):
        return [n for n, devices in list(self.answers.items()) if device in devices]

    def _answered(self, _client, _data, message):
        result = json.loads(message.payload)
        who = result["parameters"]["device"] if "outputs" in result else result["code"]
        self.answers.setdefault(int(result["id"]), []).append(who)


@pytest.fixture
def members(fleet, tmp_path):
    config = f"{fleet.settings}keepalive_s = 5"
    return [fleet.daemon(name, config, "--group", "g") for name in "ab"]


@pytest.fixture
def work(fleet, members, tmp_path):
    fleet.push(models.slow(tmp_path / "slow.tflite"), to="groups/g")
    made = Work(fleet)
    made.keep_busy(lambda: len(made.by("a")) > 3 and len(made.by("b")) > 3)
    return made


@pytest.mark.parametrize("fleet", SHARING, indirect=True)
def test_member_that_stops_or_drops_the_model_loses_no_job(fleet, members, work):
    a, b = members
    b.process.send_signal(signal.SIGTERM)
    work.keep_busy(lambda: b.process.poll() is not None)
    until(lambda: not work.unanswered(), what=work.unanswered)

    before = len(work.by("b"))
    b.start()
    work.keep_busy(lambda: len(work.by("b")) > before + 3)
    fleet.client.remove("m", key=fleet.key, to="devices/a", wait=None)
    work.keep_busy(lambda: not a.serving("m") and not a.workers())
    left_at = work.sent
    work.keep_busy(lambda: work.sent > left_at + 10)
    until(lambda: not work.unanswered(), what=work.unanswered)
    assert max(work.by("a")) < left_at
    assert {tuple(who) for who in work.answers.values()} == {("a",), ("b",)}


@pytest.mark.parametrize("fleet", SHARING, indirect=True)
def test_crash_costs_the_jobs_dealt_to_the_member_and_no_later_one(fleet, members, work, request):
    _, b = members
    until(lambda: not work.unanswered())
    # To the broker, a frozen process is a board that lost its power: nobody closes the socket.
    b.process.send_signal(signal.SIGSTOP)
    began = work.sent
    for _ in range(20):
        work.send()
    until(lambda: len(work.unanswered()) <= 10)
    b.kill()
    until(lambda: b.status()["state"] == "offline")
    noticed = work.sent
    work.keep_busy(lambda: work.sent >= noticed + 20, waiting=18)
    until(lambda: not work.unanswered(noticed))
    lost = work.unanswered()
    print(
        f"\n{request.node.callspec.id}: lost {len(lost)} of 20 jobs sent to two, one of them dead"
    )
    assert len(lost) == 10 and began <= min(lost)


@pytest.mark.parametrize("fleet", ["nats"], indirect=True)
def test_groups_still_take_deployments_and_streams_where_share_is_missing(fleet, affine):
    a = fleet.daemon("a", fleet.settings, "--group", "g", "--stream", "sensor=m")
    fleet.push(affine(2), to="groups/g")
    fleet.wire.subscribe("modeldrop/devices/a/results/m")
    job = {"inputs": [{"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]}]}
    fleet.wire.subscribe("modeldrop/groups/g/results/#")
    for count in range(1, 20):
        fleet.wire.publish("modeldrop/groups/g/infer/m", job)
        fleet.wire.publish("sensor", job)
        a.until(lambda n=count: len(fleet.wire.on("+/devices/a/results/m")) == n, timeout=20)
    assert "disconnected" not in a.log() and not fleet.wire.on("+/groups/g/results/#")
