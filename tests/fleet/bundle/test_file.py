"""The bundle's format, with the standard library's `tarfile` as the other reader and writer."""

import gzip
import hashlib
import io
import os
import random
import tarfile

import pytest

from modeldrop.fleet.bundle import file as bundle_file
from modeldrop.fleet.bundle.file import MAX_BUNDLE_BYTES, open_bundle, save_bundle
from modeldrop.protocol.deployment import Lease
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.signing import sign
from rigs.bundles import Key, deployment

ENVELOPE, BLOB = sign(deployment(), Key()), b"weights" * 100
HEADER = ("modeldrop-bundle.json", b'{"format": 1}')


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def by_hand(*members, **attributes):
    """As docs/bundles.md describes it. `attributes` are those of the last member."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in (*members, ("checksum", None)):
            info, data = tarfile.TarInfo(name), data or sha256(stream.getvalue()).encode()
            info.size = len(data)
            for attribute in attributes if (name, data) == members[-1] else ():
                setattr(info, attribute, attributes[attribute])
            tar.addfile(info, io.BytesIO(data))
        return stream.getvalue() + bytes(1024)


def document(envelope):
    return f"documents/{sha256(envelope)}", envelope


def refusal(path, content):
    path.write_bytes(content)
    with pytest.raises(Rejected) as caught, open_bundle(path):
        pass
    return caught.value


@pytest.fixture
def path(tmp_path):
    save_bundle(tmp_path / "a.tar", [ENVELOPE, ENVELOPE], [BLOB, BLOB])
    return tmp_path / "a.tar"


def test_tar_reads_a_bundle_and_can_write_one(path):
    members = [document(ENVELOPE), (f"blobs/{sha256(BLOB)}", BLOB)]
    with tarfile.open(path) as tar:
        assert [(m.name, tar.extractfile(m).read()) for m in tar][1:-1] == members
    path.write_bytes(by_hand(HEADER, *reversed(members)))
    with open_bundle(path) as bundle:
        assert [entry.envelope for entry in bundle.entries] == [ENVELOPE]
        assert [bundle.read_blob(name) for name in bundle.sizes] == [BLOB]


def test_every_cut_and_every_changed_byte_is_refused(path, scale):
    whole = path.read_bytes()
    chosen = random.Random(1).sample(range(len(whole)), scale(150, len(whole)))
    for at in {*chosen, *range(0, len(whole), 512), len(whole) - 1}:
        assert ("cut short" if at > 21 else "not a bundle") in str(refusal(path, whole[:at]))
        refusal(path, whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])


def test_a_member_that_is_dropped_or_added_is_noticed(path):
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        _, first, second, _ = (member.offset for member in tar)
    assert "checksum is wrong" in str(refusal(path, whole[:first] + whole[second:]))
    assert "checksum is wrong" in str(refusal(path, whole[:second] + whole[first:]))
    assert "follows its checksum" in str(refusal(path, whole + whole))


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (b"", "malformed", "not a bundle"),
        (gzip.compress(by_hand(HEADER)), "malformed", "decompress it"),
        (by_hand((HEADER[0], b'{"format": 2}')), "unsupported", "upgrade"),
        (by_hand((HEADER[0], b'{"requires": ["zstd"]}')), "unsupported", "zstd"),
        (by_hand(HEADER, ("../escaped", BLOB)), "malformed", "not named after"),
        (by_hand(HEADER, (f"blobs/../{sha256(BLOB)}", BLOB)), "malformed", "not named after"),
        (by_hand(HEADER, (f"blobs/{sha256(b'')}", BLOB)), "malformed", "not named after"),
        (by_hand(HEADER, ("a", b"x"), type=tarfile.SYMTYPE), "malformed", "not a plain file"),
        (by_hand(HEADER, ("a", b"x"), type=tarfile.XHDTYPE), "malformed", "not a plain file"),
        (by_hand(HEADER, ("a", bytes(61441))), "too_large", "61441 bytes"),
        (by_hand(HEADER, document(b"[" * 50_000)), "malformed", "document 1"),
        (
            by_hand(HEADER, document(sign(Lease(model="m", release="0" * 64, expires=1)))),
            "unsupported",
            "lease",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(path, content, code, words):
    error = refusal(path, content)
    assert error.code == code and words in error.message
    assert list(path.parent.iterdir()) == [path] and not (path.parent.parent / "escaped").exists()


def test_an_oversize_file_is_refused_unread(path):
    os.truncate(path, MAX_BUNDLE_BYTES + 1)
    with pytest.raises(Rejected, match="bytes at most"), open_bundle(path):
        pass
    path.unlink()


@pytest.mark.parametrize("limit", ["MAX_BLOBS", "MAX_DOCUMENTS", "MAX_DOCUMENT_BYTES"])
def test_a_writer_keeps_to_the_readers_limits(path, monkeypatch, limit):
    monkeypatch.setattr(bundle_file, limit, 0)
    assert refusal(path, path.read_bytes()).code == "too_large"
    with pytest.raises(Rejected, match="at most"):
        save_bundle(path, [ENVELOPE], [BLOB])


def test_an_interrupted_write_leaves_the_earlier_file(path):
    def interrupted():
        yield b"first"
        raise KeyboardInterrupt

    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        save_bundle(path, [], interrupted())
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_write_keeps_the_mode_and_a_link_and_spares_a_pipe(path):
    link, pipe = path.with_name("link"), path.with_name("pipe")
    link.symlink_to(path)
    path.chmod(0o600)
    save_bundle(link, [])
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with pytest.raises(Rejected, match="not a regular file"):
        save_bundle(pipe, [])
    with pytest.raises(Rejected, match="not a regular file"), open_bundle(pipe):
        pass


def test_a_blob_that_changes_after_the_check_is_not_given_out(path):
    with open_bundle(path) as bundle:
        path.write_bytes(path.read_bytes().replace(b"weights", b"heights"))
        with pytest.raises(Rejected, match="changed while"):
            bundle.read_blob(sha256(BLOB))
