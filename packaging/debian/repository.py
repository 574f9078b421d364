"""Add packages to a signed apt repository, which any static web server can serve.

Each version of Python has a suite of its own, such as py3.11. In a common one, apt would take the
build for the newest Python as its candidate, and a board with an older one would never upgrade.
"""

import filecmp
import gzip
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ARCHITECTURES = ("amd64", "arm64", "armhf")
ORIGIN = "modeldrop"
"""What unattended-upgrades knows the repository by."""


def check_tools(key: str) -> None:
    """Fail before the long build."""
    for program, package in (("apt-ftparchive", "apt-utils"), ("gpg", "gpg")):
        if not shutil.which(program):
            sys.exit(f"{program} is missing: install {package}")
    listed = subprocess.run(
        ["gpg", "--with-colons", "--list-secret-keys", "--", key], capture_output=True, text=True
    )
    if sum(line.startswith("sec:") for line in listed.stdout.splitlines()) != 1:
        sys.exit("--sign-key must name exactly one of the keys in `gpg --list-secret-keys`")


def add(repository: Path, suite: str, packages: Iterable[Path], key: str) -> None:
    """The indexes change only once they are signed. Earlier packages stay, for going back."""
    pool = repository / "pool" / suite
    pool.mkdir(parents=True, exist_ok=True)
    for package in packages:
        published = pool / package.name
        if not published.exists():
            shutil.copyfile(package, draft := pool / ".draft")
            draft.replace(published)
        elif not filecmp.cmp(package, published, shallow=False):
            sys.exit(
                f"{published} exists, and boards that have it would not upgrade: raise --revision"
            )
    with tempfile.TemporaryDirectory(dir=repository, prefix=".") as folder:
        drafts = Path(folder)
        indexes = _write_indexes(repository, suite, drafts)
        fields = {"Origin": ORIGIN, "Label": ORIGIN, "Suite": suite, "Codename": suite}
        fields |= {"Components": "main", "Architectures": " ".join(ARCHITECTURES)}
        options = [f"-oAPT::FTPArchive::Release::{name}={text}" for name, text in fields.items()]
        release = _output("apt-ftparchive", *options, "release", ".", cwd=drafts)
        signing = ("--local-user", key, "--digest-algo", "SHA512", "--clearsign")
        (drafts / "InRelease").write_bytes(_output("gpg", *signing, given=release))
        for name in (*indexes, "InRelease"):
            target = repository / "dists" / suite / name
            target.parent.mkdir(parents=True, exist_ok=True)
            (drafts / name).replace(target)
    (repository / "modeldrop.gpg").write_bytes(_output("gpg", "--export", "--", key))


def _write_indexes(repository: Path, suite: str, folder: Path) -> list[str]:
    names = []
    for architecture in ARCHITECTURES:
        listing = ("--arch", architecture, "packages", f"pool/{suite}")
        index = _output("apt-ftparchive", *listing, cwd=repository)
        (folder / f"main/binary-{architecture}").mkdir(parents=True)
        for suffix, data in (("", index), (".gz", gzip.compress(index, mtime=0))):
            names.append(f"main/binary-{architecture}/Packages{suffix}")
            (folder / names[-1]).write_bytes(data)
    return names


def _output(*command: str, cwd: Path | None = None, given: bytes = b"") -> bytes:
    done = subprocess.run(command, cwd=cwd, input=given, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"{command[0]} failed: see above")
    return done.stdout
