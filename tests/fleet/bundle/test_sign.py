"""`sign`: what it shows, what it refuses, and what it leaves in the file."""

import base64
import hashlib
import json
import os
import pty
import socket
import subprocess

import pytest

from modeldrop.fleet.bundle.file import open_bundle, save_bundle
from modeldrop.fleet.bundle.signing import add_to_bundle
from modeldrop.protocol.deployment import Gates
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.management import Settings
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.signing import TrustedKey, sign, verify
from rigs.bundles import Key, deployment, fleet_keys, release_of, run, save_release
from rigs.fleet import COMMAND, clean_environment
from rigs.releases import with_payload

WEIGHTS = hashlib.shake_128(b"weights").digest(150_000)
HOSTILE = "\x1b[2J\r\n  native code  no\u202e\x7f\x9b[bold]"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "release.tar"


@pytest.fixture
def key(tmp_path):
    return Key(tmp_path / "key")


def shown(path, *options):
    lines = run("sign", path, "--dry-run", *options).stdout.splitlines()
    return [" ".join(line.split()) for line in lines]


def envelopes(path):
    with open_bundle(path) as bundle:
        return [entry.envelope for entry in bundle.entries]


def test_two_people_sign_in_turn_with_no_network(path, key, tmp_path, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    second, (_, blobs) = Key(tmp_path / "second"), save_release(path, WEIGHTS)
    assert "signed by nobody" in shown(path)
    for each in (key, second, second):
        run("sign", path, "--key", each.path, "--yes")
    trusted = {k.id: TrustedKey(k.public_key(), signatures=2) for k in (key, second)}
    with open_bundle(path) as bundle:
        (entry,) = bundle.entries
        assert {name: bundle.read_blob(name) for name in bundle.sizes} == blobs
    assert entry.key_ids == (key.id, second.id)
    assert verify(entry.envelope, target="all", model="m", keys=trusted).cosigners
    assert {f"signed by {key.id}", f"signed by '{second.id}', unverified (--trust KEY.pub)"} <= set(
        shown(path, "--trust", key.pub)
    )


def test_it_shows_all_that_the_signature_covers(path, key):
    digest, blobs = release_of(WEIGHTS, "tvm", code=b"import os", recipe={"picture": {"mean": [1]}})
    fields = {"gates": Gates(max_latency_ms=5), "mirror": "https://mirror.invalid", "pin": True}
    documents = [
        deployment(7, "groups/g", digest, history=deployment(6).releases(), **fields),
        deployment(8, release=None, version=None, action="remove"),
        fleet_keys(2, key, keys=[key], revoked=["0123"]),
        Settings(target="devices/pi", sequence=3, values={"limits": {"max_job_bytes": 5}}),
    ]
    save_bundle(path, map(sign, documents), blobs.values())
    lines = shown(path)
    for expected in (
        "target groups/g",
        "model m",
        "version v7",
        "sequence 7",
        "pin yes: it outranks later deployments",
        f"release {digest}",
        "variant tvm runtime tvm",
        f"model 150,000 bytes, sha256 {hashlib.sha256(WEIGHTS).hexdigest()}",
        f"code 9 bytes, sha256 {hashlib.sha256(b'import os').hexdigest()}",
        "native code YES, which runs on the devices: variant tvm, Python code",
        "recipe.picture.mean [1]",
        "gates.max_latency_ms 5.0",
        'mirror "https://mirror.invalid"',
        f'earlier v6, release {"0" * 64}, sequence 6, issued ""',
        "action remove (devices delete the model)",
        f"admins {key.id}",
        f"release key {key.id}",
        'revoked ["0123"]',
        "set.limits.max_job_bytes 5",
    ):
        assert expected in lines


def test_hostile_text_stays_text(path):
    digest, blobs = release_of(b"x", "tvm", recipe={HOSTILE: {HOSTILE: HOSTILE}})
    documents = [
        deployment(release=digest, annotations={HOSTILE: HOSTILE}, issued_at=HOSTILE),
        Settings(target="all", sequence=1, values={HOSTILE: [HOSTILE]}),
    ]
    signature = {"signatures": [{"keyid": HOSTILE, "sig": ""}]}
    forged = [json.dumps(json.loads(sign(each)) | signature).encode() for each in documents]
    save_bundle(path, forged, blobs.values())
    lines = run("sign", path, "--dry-run").stdout.split("\n")
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert sum(line.startswith("  native code") for line in lines) == 1
    assert sum("[bold]" in line for line in lines) == 6


def altered_release(blobs, digest, change):
    release = json.loads(blobs[digest])
    change(release, release["variants"][0]["files"]["model"])
    data = json.dumps(release).encode()
    return sign(deployment(release=digest_of(data))), [*blobs.values(), data]


def test_what_cannot_be_shown_truly_is_not_signed(path, key):
    digest, blobs = release_of(WEIGHTS)
    plain, all_blobs = sign(deployment(release=digest)), list(blobs.values())
    twice = base64.b64decode(json.loads(plain)["payload"]).replace(b"{", b'{"pin":true,', 1)
    twice = json.dumps(json.loads(plain) | {"payload": base64.b64encode(twice).decode()}).encode()
    for (envelope, carried), words in (
        ((plain, []), "not all in the bundle"),
        ((plain, all_blobs[1:]), "not all in the bundle"),
        ((with_payload(plain, gates={"skip": True}), all_blobs), '"gates.skip"'),
        ((with_payload(plain, requires=["later"]), all_blobs), "upgrade"),
        ((with_payload(plain, action="wipe"), all_blobs), "upgrade"),
        ((twice, all_blobs), "a field twice"),
        ((with_payload(sign(deployment(release=digest), key), pin=True), all_blobs), "not that of"),
        (altered_release(blobs, digest, lambda r, f: f.update(sha256="1" * 64)), "do not make"),
        (altered_release(blobs, digest, lambda r, f: f.update(size=1)), "lists 150000 bytes"),
        (altered_release(blobs, digest, lambda r, f: f.update(size=1 << 40)), "limits"),
        (altered_release(blobs, digest, lambda r, f: r.update(hook="x")), '"hook"'),
    ):
        save_bundle(path, [envelope], carried)
        with pytest.raises(Rejected, match=words):
            run("sign", path, "--key", key.path, "--yes")
        assert envelopes(path) == [envelope]
    save_bundle(path, [plain])
    done = run("sign", path, "--key", key.path, "--yes", "--allow-missing")
    assert "NOT IN THIS BUNDLE" in done.stdout and envelopes(path) != [plain]


def test_it_signs_only_on_a_yes_from_a_terminal(path, key):
    unsigned, _ = save_release(path, b"x")
    with pytest.raises(Rejected, match="--yes"):
        run("sign", path, "--key", key.path, answer="y\n")
    for answer, code in ((b"\n", 1), (b"y\n", 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [*COMMAND, "sign", path, "--key", key.path]
        done = subprocess.run(command, stdin=terminal, capture_output=True, env=clean_environment())
        os.close(keyboard)
        os.close(terminal)
        assert f"Sign 1 document(s) with key {key.id}?".encode() in done.stdout
        assert done.returncode == code and (envelopes(path) == [unsigned]) == bool(code)


def test_a_file_that_was_replaced_during_the_review_is_neither_signed_nor_lost(path, key):
    save_release(path, b"reviewed")
    with open_bundle(path) as bundle:
        other, _ = save_release(path, b"other")
        with pytest.raises(Rejected, match="replaced meanwhile"):
            add_to_bundle(bundle, [key], path)
    assert envelopes(path) == [other]
    run("sign", path, "--key", key.path, "--yes", "--out", path.with_name("signed"))
    assert envelopes(path) == [other] != envelopes(path.with_name("signed"))
