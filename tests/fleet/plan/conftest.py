import json
from pathlib import Path
from typing import NamedTuple

import pytest
import tomlkit

from modeldrop.fleet.release import build
from rigs import admins

_SAMPLES = {}


class Ran(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def actions(self):
        return {change["target"]: change["action"] for change in self.json["changes"]}


@pytest.fixture
def samples_made_once(monkeypatch):
    """These tests build a few models many times, and starting a worker is most of the cost."""
    make_samples = build.make_samples

    async def remembered(load, given):
        key = Path(load["files"]["model"]).read_bytes(), repr((load["recipe"], given))
        if key not in _SAMPLES:
            _SAMPLES[key] = await make_samples(load, given)
        return _SAMPLES[key]

    monkeypatch.setattr(build, "make_samples", remembered)


@pytest.fixture
def command(fleet, monkeypatch, samples_made_once):
    """command("plan", path) runs the command line in this process."""
    monkeypatch.setenv("MODELDROP_BROKER", fleet.broker.url)
    monkeypatch.setenv("MODELDROP_KEY", str(fleet.key))

    def run(*arguments, expect=0):
        done = admins.command(*arguments, expect=expect)
        return Ran(done.stdout, done.stderr)

    return run


@pytest.fixture
def describe(tmp_path, affine):
    """describe({"all": 2, "groups/g": (3, {"pin": True})}) writes a fleet file for the model `m`.

    A number N stands for version N, which answers N * x.
    """

    def write(targets):
        document = {}
        for target, given in targets.items():
            scale, more = given if isinstance(given, tuple) else (given, {})
            table = document
            for key in (*target.split("/"), "models"):
                table = table.setdefault(key, {})
            usual = scale and {"files": affine(scale).name, "version": str(scale), "probation": 0}
            table["m"] = (usual or {}) | more
        (tmp_path / "fleet.toml").write_text(tomlkit.dumps(document))
        return tmp_path / "fleet.toml"

    return write
