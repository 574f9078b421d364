"""Made-up devices as a snapshot holds them, for tests that need no broker."""

import time

from modeldrop.fleet.broker.device import Device
from modeldrop.protocol.condition import OnBroker, Wanted
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.status import Health, ModelStatus, Status

KEY, OTHER_KEY = "a" * 16, "b" * 16


def release(version):
    return digest_of(version.encode())


def wanted(version, sequence=2, **fields):
    usual = {"target": "all", "pin": False, "keys": (KEY,)}
    return Wanted(version, version and release(version), sequence=sequence, **usual | fields)


def device(name="pi", version="1", *, models=("m",), want=None, **parts):
    """A device that is well, and serves `version` of each model.

    `status`, `health`, `load`, `report`, `update` and `broker` replace fields of those parts.
    """
    status, health, load, report, update, broker = (
        parts.pop(part, {}) for part in ("status", "health", "load", "report", "update", "broker")
    )
    assert not parts
    deployed = {"version": version, "release": release(version), "target": "all", "sequence": 1}
    plan = {"runtime": "litert", "variant": "litert", "threads": 1, "workers": 1}
    serving = deployed | plan | {"key_id": KEY, "inputs": [], "outputs": []}
    update = deployed | {"phase": "active"} | update
    report = {"serving": serving, "update": update, "seen": {"all": update["sequence"]}} | report
    usual = {"release": release(version), "jobs": 100, "release_jobs": 100, "recent_errors": 0}
    load = usual | {"p50_ms": 2, "p99_ms": 6} | load
    usual = {"time": time.time(), "interval_s": 300, "ready": True, "uptime_s": 1000}
    health = usual | {"temperature_c": 48.5, "models": dict.fromkeys(models, load)} | health
    want = want or wanted(version, 1)
    return Device(
        name,
        Status(**{"state": "online", "agent": "0.2.0", "keys": [KEY]} | status),
        Health(**health),
        {model: ModelStatus(**report) for model in models},
        health["time"],
        wanted=dict.fromkeys(models, want),
        on_broker=OnBroker(**broker),
    )


def failing(name="pi", detail="expected 4 values, and got 3"):
    counts = {"jobs": 60, "release_jobs": 60, "release_errors": 60, "recent_errors": 20}
    error = {"last_error": {"code": "bad_input", "detail": detail}}
    return device(name, load=counts | error | {"p50_ms": None, "p99_ms": None})


def updating(name="pi", **update):
    update = {"version": "2", "release": release("2"), "sequence": 2, "phase": "fetching"} | update
    return device(name, want=wanted("2"), update=update)


def removed(name="pi"):
    update = {"version": None, "release": None, "sequence": 2, "phase": "removed"}
    parts = {"report": {"serving": None}, "health": {"models": {}}}
    return device(name, want=wanted(None), update=update, **parts)
