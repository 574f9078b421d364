"""Fleets too large for every run. scripts/test-fleet runs these, and shows what they measure."""

import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from modeldrop import Client
from modeldrop.config.keys import generate_key
from rigs import models
from rigs.broker import SHIPPED_QUEUE, STOCK_QUEUE, Mosquitto, Wire
from rigs.fleet import clean_environment
from rigs.load import Load, tensor_job
from rigs.operating import deployments, retained, touched, versions
from rigs.simulated import Simulated
from rigs.waiting import until

SMALL, LARGE = 200, 2000
HEALTH_INTERVAL_S = 30
SERVES_V2 = re.compile(r"^device-\d+ .* v2 ", re.MULTILINE)
# The command line, which then says how much memory it took.
MEASURED = """
import atexit, sys
from modeldrop.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()
"""


def test_twenty_real_daemons(fleet, tmp_path):
    names = [f"pi-{number:02}" for number in range(20)]
    for name in names:
        fleet.daemon(name, "health_interval_s = 5")
    old, good, bad = (models.picky(tmp_path / f"{rows}.tflite", rows) for rows in (8, 9, 4))
    fleet.push(old, version="old", timeout=600)
    options = ["--all", "--name", "m", "--waves", "1,10%,100%", "--probation", 5, "--json"]
    options += ["--max-error-rate", 0, "--min-jobs", 20]

    def job(number):
        time.sleep(0.04)
        return tensor_job("index", "INT32", [number % 8])

    with contextlib.ExitStack() as stack:
        loads = [stack.enter_context(Load(fleet.broker.port, n, "m", job, 1)) for n in names]
        began = time.monotonic()
        passed = json.loads(fleet.cli("rollout", good, "--version", "good", *options).stdout)
        between = time.monotonic()
        assert list(deployments(fleet)) == ["all"]
        halted = fleet.cli("rollout", bad, "--version", "bad", *options, expect=1)
        ended = time.monotonic()
        for load in loads:
            load.progress(5)

    assert Counter(device["wave"] for device in passed["devices"]) == {1: 1, 2: 1, 3: 18}
    assert {device["state"] for device in passed["devices"]} == {"done"}
    listed = json.loads(halted.stdout)["devices"]
    assert Counter(device["state"] for device in listed) == {"failed": 1, "untouched": 19}
    assert len(touched(fleet, "bad")) == 1 and versions(fleet) == dict.fromkeys(names, "good")
    for load in loads:
        assert not load.errors() and len(load.answers) == load.sent
        assert all(a["outputs"][0]["data"] == [n % 8 * 10] for n, a in load.answers.items())
        assert {"old", "good"} <= {answer["model_version"] for answer in load.answers.values()}
    print(
        f"\n20 real daemons: {sum(load.sent for load in loads):,} jobs, all answered rightly, "
        f"{sum(load.repeats for load in loads)} twice. The good release took "
        f"{between - began:.1f} s in 3 waves; the bad one was halted and undone in "
        f"{ended - between:.1f} s."
    )


class Run(NamedTuple):
    seconds: float
    mib: float
    out: str


class Site:
    """A broker with simulated devices, which nobody watches but the command that is measured."""

    def __init__(self, folder, size, stack, queue=SHIPPED_QUEUE):
        self.size, self.folder, self.key = size, folder, folder / "release.key"
        settings = f"sys_interval 1\nconnection_messages false\n{queue}"
        self.broker = Mosquitto(folder / "broker", settings)
        stack.callback(self.broker.stop)
        self.process = psutil.Process(self.broker.process.pid)
        self.empty_bytes = self.process.memory_info().rss
        generate_key(self.key)
        names = [f"device-{number:05}" for number in range(size)]
        # Each board has a disk of its own, so they must not queue for one here.
        states = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        for half in (names[::2], names[1::2]):
            stack.callback(Simulated(self.broker.url, states, self.key, half).stop)
        self._wire = Wire(self.broker.port)
        stack.callback(self._wire.close)
        for topic in ("clients/connected", "bytes/+", "messages/+"):
            self._wire.subscribe(f"$SYS/broker/{topic}", qos=0)
        until(lambda: self.counters().get("clients/connected", 0) > 2 * size, 600)
        with Client(self.broker.url) as client:
            until(lambda: sum(d.state == "online" for d in client.status().values()) == size)

    def counters(self):
        return {m.topic[12:]: int(m.payload) for m in list(self._wire.messages)}

    def totals(self):
        """The broker's bytes, packets and CPU seconds so far, after its next count."""
        heard = len(self._wire.messages)
        until(lambda: len(self._wire.messages) >= heard + 4)
        counted = self.counters()
        return (
            counted["bytes/received"] + counted["bytes/sent"],
            counted["messages/received"] + counted["messages/sent"],
            sum(self.process.cpu_times()[:2]),
        )

    def per_device(self, before):
        return [(b - a) / self.size for a, b in zip(before, self.totals(), strict=True)]

    def run(self, *arguments):
        environment = {"MODELDROP_BROKER": self.broker.url, "MODELDROP_KEY": str(self.key)}
        began = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-c", MEASURED, *map(str, arguments)],
            env=clean_environment() | environment,
            capture_output=True,
            text=True,
        )
        seconds = time.monotonic() - began
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return Run(seconds, int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1]) / 1024, done.stdout)

    def deploy(self, command, scale, *options):
        model = models.affine(self.folder / f"{scale}.tflite", scale, 0)
        naming = ["--name", "m", "--version", f"v{scale}", "--probation", 0, "--timeout", 900]
        run = self.run(command, model, "--all", *naming, *options)
        assert run.out == f"m v{scale} on all: {self.size} done\n"
        return run


def compare(figures):
    """Print each figure for both sizes. None may grow faster than the fleet, give or take half."""
    print(f"\n{'simulated devices':<32}{SMALL:>10,}{LARGE:>10,}{'ratio':>8}")
    ratios = {name: figures[LARGE][name] / small for name, small in figures[SMALL].items()}
    for name, ratio in ratios.items():
        print(f"{name:<32}{figures[SMALL][name]:>10.2f}{figures[LARGE][name]:>10.2f}{ratio:>8.1f}")
    assert max(ratios.values()) < 1.5 * LARGE / SMALL


def test_push_and_status_with_simulated_devices(tmp_path):
    figures = {}
    for size in (SMALL, LARGE):
        with contextlib.ExitStack() as stack:
            site = Site(tmp_path / str(size), size, stack)
            push = site.deploy("push", 2)
            statuses = [site.run("status") for _ in range(5)]
            assert all(len(SERVES_V2.findall(run.out)) == size for run in statuses)
            figures[size] = {
                "push, s": push.seconds,
                "push, MiB": push.mib,
                "status, median of 5, s": statistics.median(run.seconds for run in statuses),
                "status, slowest of 5, s": max(run.seconds for run in statuses),
                "status --json, s": site.run("status", "--json").seconds,
                "status, MiB": max(run.mib for run in statuses),
            }
    compare(figures)
    assert figures[LARGE]["status, median of 5, s"] < 2


def test_plan_beside_status_with_simulated_devices(tmp_path):
    """One device in a hundred is pinned, and the model is as large as MobileNetV2 in INT8."""
    with contextlib.ExitStack() as stack:
        site, file = Site(tmp_path, LARGE, stack), tmp_path / "fleet.toml"
        table = '[{}.models.m]\nfiles = "{}.tflite"\nprobation = 0\npin = {}\n'
        pins = [f"devices.device-{number:05}" for number in range(0, LARGE, 100)]
        pinned = "".join(table.format(target, "large", "true") for target in pins)
        models.affine(tmp_path / "large.tflite", 1, 0, padding_bytes=3_500_000)
        for scale in (2, 3):
            models.affine(tmp_path / f"{scale}.tflite", scale, 0)
        file.write_text(table.format("all", 2, "false") + pinned)
        applied = site.run("apply", file, "--timeout", 900)
        assert f" on all: {LARGE - len(pins)} done\n" in applied.out
        turns = [(site.run("status"), site.run("plan", file, "--check")) for _ in range(5)]
        file.write_text(table.format("all", 3, "false") + pinned)
        changed = [site.run("plan", file) for _ in range(5)]
    assert all(f"reaches {LARGE - len(pins):,} devices" in run.out for run in changed)
    status, same, new = (
        statistics.median(run.seconds for run in runs)
        for runs in (*zip(*turns, strict=True), changed)
    )
    print(f"\n{LARGE:,} simulated devices, median of 5: status {status:.2f} s")
    print(f"  plan with no change: {same:.2f} s, {same / status:.2f} times as long")
    print(f"  plan with a new release to build: {new:.2f} s, {new / status:.2f} times as long")
    assert same <= 2 * status


def test_rollout_and_status_with_simulated_devices_on_a_stock_broker(tmp_path):
    """The large fleet's reports can overflow that broker's queue, and are then listed in parts."""
    figures = {}
    for size in (SMALL, LARGE):
        with contextlib.ExitStack() as stack:
            site = Site(tmp_path / str(size), size, stack, STOCK_QUEUE)
            rollout = site.deploy("rollout", 2, "--waves", "1,10%,100%")
            assert list(deployments(site)) == ["all"]
            statuses = [site.run("status") for _ in range(5)]
            assert all(len(SERVES_V2.findall(run.out)) == size for run in statuses)
            figures[size] = {
                "rollout, s": rollout.seconds,
                "rollout, MiB": rollout.mib,
                "stock status, slowest of 5, s": max(run.seconds for run in statuses),
            }
    compare(figures)


def test_load_on_the_broker_of_simulated_devices(tmp_path):
    with contextlib.ExitStack() as stack:
        site = Site(tmp_path, LARGE, stack)
        before = site.totals()
        site.deploy("push", 2)
        pushed, before, began = site.per_device(before), site.totals(), time.monotonic()
        time.sleep(HEALTH_INTERVAL_S - 1)
        idle = [60 * part / (time.monotonic() - began) for part in site.per_device(before)]
        memory = (site.process.memory_info().rss - site.empty_bytes) / LARGE
        connections = site.counters()["clients/connected"] // LARGE
        kept = retained(site, "devices/#")
    assert (connections, len(kept)) == (2, 3 * LARGE)
    print(f"\nOn Mosquitto, for each of {LARGE:,} simulated devices with one model:")
    print(f"  {connections} connections, and {memory / 1024:.1f} KiB of the broker's memory")
    print(f"  3 retained messages, of {sum(map(len, kept.values())) / LARGE:,.0f} bytes in all")
    for what, (size, packets, cpu_s) in {
        "an idle minute": idle,
        "a push of a tiny model": pushed,
    }.items():
        print(f"  {what}: {size:,.0f} bytes, {packets:.1f} packets, {1000 * cpu_s:.2f} ms of CPU")
