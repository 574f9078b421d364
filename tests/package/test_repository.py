"""Real apt, with a state of its own, against the repository that scripts/build-deb writes."""

import os
import re
import runpy
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from rigs.corpus import ROOT

repository = SimpleNamespace(**runpy.run_path(str(ROOT / "packaging/debian/repository.py")))


@pytest.fixture
def keys(monkeypatch):
    # Not under tmp_path, which is too long for the agent's socket.
    with tempfile.TemporaryDirectory() as home:
        monkeypatch.setenv("GNUPGHOME", home)
        for name in ("ours", "theirs"):
            make = ["--batch", "--passphrase", "", "--quick-generate-key", name, "ed25519"]
            subprocess.run(["gpg", *make, "sign", "never"], check=True, capture_output=True)
        yield
        subprocess.run(["gpgconf", "--kill", "gpg-agent"], check=True)


def package(folder, version, architecture="arm64", text="a stand-in"):
    (folder / "tree/DEBIAN").mkdir(0o755, parents=True, exist_ok=True)
    (folder / "tree/DEBIAN/control").write_text(
        f"Package: modeldrop\nVersion: {version}\nArchitecture: {architecture}\n"
        f"Maintainer: modeldrop <root@localhost>\nDescription: {text}\n"
    )
    path = folder / f"modeldrop_{version}_{architecture}.deb"
    subprocess.run(["dpkg-deb", "-b", folder / "tree", path], check=True, capture_output=True)
    return path


class Board:
    """It has version 1 installed, and the manual's source for apt. Nothing of ours is read."""

    def __init__(self, root, served):
        self.root = root
        for folder in (
            "etc/apt/sources.list.d",
            "var/lib/apt/lists",
            "var/lib/dpkg",
            "var/cache/apt",
        ):
            (root / folder).mkdir(parents=True)
        (root / "key.gpg").write_bytes((served / "modeldrop.gpg").read_bytes())
        source = re.search(
            r"Types: deb\n.*?\.gpg\n", (ROOT / "docs/deployment.md").read_text(), re.S
        )
        text = re.sub(r"https://\S+", f"copy:{served}", source[0])
        text = re.sub(r"\S+\.gpg", f"{root}/key.gpg", text)
        (root / "etc/apt/sources.list.d/modeldrop.sources").write_text(text)
        (root / "var/lib/dpkg/status").write_text(
            "Package: modeldrop\nStatus: install ok installed\nVersion: 1\nArchitecture: arm64\n"
        )
        (root / "apt.conf").write_text(
            f'Dir "{root}"; Dir::State::status "{root}/var/lib/dpkg/status";\n'
            'APT::Architecture "arm64"; APT::Architectures { "arm64"; }; APT::Sandbox::User "root";'
        )

    def apt(self, *arguments):
        environment = os.environ | {"APT_CONFIG": str(self.root / "apt.conf"), "LC_ALL": "C"}
        line = ["apt-get", *arguments]
        return subprocess.run(line, env=environment, cwd=self.root, capture_output=True, text=True)

    def upgrade(self):
        found = re.search(r"Inst modeldrop \[1\] \((\S+)", self.apt("--simulate", "upgrade").stdout)
        return found and found[1]


def test_apt_takes_what_our_key_signed_and_nothing_else(keys, tmp_path):
    served = tmp_path / "served"
    repository.add(
        served, "py3.11", [package(tmp_path, "2"), package(tmp_path, "7", "armhf")], "ours"
    )
    repository.add(served, "py3.13", [package(tmp_path, "8")], "ours")
    board = Board(tmp_path / "board", served)
    assert board.apt("update", "--error-on=any").returncode == 0
    assert board.upgrade() == "2"
    assert board.apt("download", "modeldrop").returncode == 0

    (board.root / "modeldrop_2_arm64.deb").unlink()
    published = served / "pool/py3.11/modeldrop_2_arm64.deb"
    genuine = published.read_bytes()
    published.write_bytes(genuine[:-1] + b"x")
    assert "Hash Sum mismatch" in board.apt("download", "modeldrop").stdout
    published.write_bytes(genuine)

    repository.add(served, "py3.11", [package(tmp_path, "3")], "theirs")
    refused = board.apt("update", "--error-on=any")
    assert refused.returncode and "NO_PUBKEY" in refused.stderr
    assert board.upgrade() == "2"

    repository.add(served, "py3.11", [], "ours")
    assert board.apt("update", "--error-on=any").returncode == 0
    assert board.upgrade() == "3"


def test_mistakes_leave_the_signed_indexes_as_they_were(keys, tmp_path):
    def indexes():
        return {p: p.read_bytes() for p in Path(served, "dists").rglob("*") if p.is_file()}

    served = tmp_path / "served"
    repository.check_tools("ours")
    repository.add(served, "py3.11", [package(tmp_path, "2")], "ours")
    before = indexes()
    with pytest.raises(SystemExit, match="exactly one"):
        repository.check_tools("nobody")
    with pytest.raises(SystemExit, match="--revision"):
        repository.add(served, "py3.11", [package(tmp_path, "2", text="rebuilt")], "ours")
    with pytest.raises(SystemExit, match="gpg failed"):
        repository.add(served, "py3.11", [package(tmp_path, "3")], "nobody")
    assert indexes() == before
