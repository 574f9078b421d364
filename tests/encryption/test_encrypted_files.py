"""Model keys, the encrypted form of a file, and workers that load one."""

import asyncio
import hmac
import json
import os
import platform
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher as Block
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.ciphers.modes import CTR
from cryptography.hazmat.primitives.cmac import CMAC

from modeldrop.config.model_keys import generate_model_key, load_model_key
from modeldrop.fleet.release.build import ReleaseInputs, pack
from modeldrop.fleet.release.encrypting import EncryptedChunkSet
from modeldrop.protocol.encryption import Cipher, ModelKey, with_labels_changed
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.release import MAX_BLOB_BYTES, Encryption, Release, Variant
from modeldrop.worker.decryption import Decryptor
from modeldrop.worker.ipc import Check, Kind
from rigs import exports
from rigs.worker import RunningWorker, load_of

FORMATS = Path(__file__).parents[1] / "formats/1"
KEY = ModelKey(bytes(range(32)))


def encrypted(folder, source, key=KEY, model="m"):
    """The ciphertext's path, and the blobs."""
    chunks = EncryptedChunkSet(key, model, Path(tempfile.mkdtemp(dir=folder)))
    file = chunks.add_file(source)
    return chunks.whole[file.sha256], {digest: chunks.read(digest) for digest in chunks.blobs}


def encrypted_load(folder, model, **options):
    return load_of(encrypted(folder, model)[0], **options) | {"cipher_key": KEY.cipher_key("m")}


def siv_as_in_rfc_5297(key, associated, plaintext):
    def mac(data):
        (cmac := CMAC(AES(key[:32]))).update(data)
        return int.from_bytes(cmac.finalize())

    doubled = (zero := mac(bytes(16))) << 1 & (1 << 128) - 1 ^ 0x87 * (zero >> 127)
    end = int.from_bytes(plaintext[-16:]) ^ doubled ^ mac(associated)
    iv = mac(plaintext[:-16] + end.to_bytes(16))
    counter = CTR((iv & ~(1 << 63 | 1 << 31)).to_bytes(16))
    return iv.to_bytes(16) + Block(AES(key[32:]), counter).encryptor().update(plaintext)


def test_file_is_what_the_manual_says(tmp_path):
    piece = b"some weights, of more than one block"
    key = hmac.digest(KEY.secret, b"modeldrop 1 aes-siv m", "sha512")
    expected = (len(piece) + 16).to_bytes(2) + siv_as_in_rfc_5297(key, b"piece", piece)
    assert encrypted(tmp_path, piece)[0].read_bytes() == expected


@pytest.mark.parametrize("size", [0, 1, MAX_BLOB_BYTES - 18, MAX_BLOB_BYTES - 17, 3_000_000])
def test_file_of_any_size_comes_back_from_blobs_within_the_limit(tmp_path, monkeypatch, size):
    monkeypatch.setattr("modeldrop.system.disable_core_dumps", lambda: None)
    for data in (bytes(size), np.random.default_rng(0).bytes(size)):
        path, blobs = encrypted(tmp_path, data)
        assert all(len(blob) <= MAX_BLOB_BYTES for blob in blobs.values())
        decryptor = Decryptor(KEY.cipher_key("m"))
        in_memory = decryptor.plain_load(load_of(path))["files"]["model"]
        assert Path(in_memory).read_bytes() == decryptor.read(str(path)) == data
        os.close(int(Path(in_memory).name))


def test_insertion_changes_few_blobs_and_another_key_or_model_shares_none(tmp_path):
    data = np.random.default_rng(0).bytes(4 << 20)
    blobs = encrypted(tmp_path, data)[1]
    edited = encrypted(tmp_path, data[:99_999] + b"more" + data[99_999:])[1]
    assert len(edited.keys() - blobs.keys()) <= 4 < 80 < len(blobs)
    for other in ({"key": ModelKey(bytes(32))}, {"model": "n"}):
        others = encrypted(tmp_path, data, **other)[1]
        assert not others.keys() & blobs.keys()
        assert len({*map(len, others.values())} & {*map(len, blobs.values())}) < 10


def test_same_inputs_and_key_make_the_same_release(tmp_path):
    generate_model_key(key := tmp_path / "key")
    (tmp_path / "labels.txt").write_text("cat\ndog")
    (tmp_path / "job.json").write_text("[1, 5]")
    inputs = ReleaseInputs(
        [FORMATS / "model.tflite"],
        labels=tmp_path / "labels.txt",
        samples=[(tmp_path / "job.json", "dog")],
        encrypt=key,
    )
    folders = (Path(tempfile.mkdtemp(dir=tmp_path)) for _ in range(2))
    first, second = (asyncio.run(pack(inputs, "m", [], f, lambda _: None)) for f in folders)
    assert (first.digest, first.content) == (second.digest, second.content)


def test_labels_of_a_chain_are_hidden_and_a_later_format_is_refused(tmp_path):
    recipe = {"then": {"model": "n", "labels": ["person", ""]}}
    variants = (Variant(name="a", runtime="litert", files={}),)
    plain = Release(version="1", variants=variants, recipe=recipe)
    release = EncryptedChunkSet(KEY, "m", tmp_path).finished(plain)
    assert b"person" not in release.encode() and b"encryption" not in plain.encode()
    assert with_labels_changed(release.recipe, Cipher(KEY.cipher_key("m")).decrypt_label) == recipe
    later = release.model_copy(update={"encryption": Encryption(format=2, key_id="k")})
    with pytest.raises(Rejected, match="encrypted in format 2"):
        later.check_supported()


@pytest.mark.parametrize("runtime", ["litert", "onnx", "mnn", "tvm"])
def test_each_runtime_serves_from_memory_in_a_confined_worker(tmp_path, runtime):
    if runtime == "tvm" and platform.machine() != "x86_64":
        pytest.skip("the library is built for x86-64")
    model, job = FORMATS / f"model.{runtime.replace('litert', 'tflite')}", b"[1, 5]"
    if runtime == "onnx":
        answer = {"y": np.array([[2, 10]], np.float32)}
        model = exports.answering(tmp_path / "m.onnx", answer, shape=(1, 2))
    (tmp_path / "password").touch()
    more = {"secrets": [str(tmp_path / "password")], "wider": (2,)}
    with RunningWorker(encrypted_load(tmp_path, model, runtime=runtime) | more) as worker:
        for threads in (0, 2):
            assert worker.result(job, threads=threads)["outputs"][0]["data"] == [2, 10]
        process = Path(f"/proc/{worker.worker.pid}")
        assert "/memfd:modeldrop-0" in (process / "maps").read_text()
        assert re.search(r"core file size +0 +0", (process / "limits").read_text())
        assert int((process / "coredump_filter").read_text(), 16) == 0


def test_failed_sample_names_no_label_and_another_models_key_loads_nothing(tmp_path):
    labels = encrypted(tmp_path, json.dumps(["cat", "dog"]).encode())[0]
    load = encrypted_load(tmp_path, FORMATS / "model.tflite", labels=labels)
    label = Cipher(load["cipher_key"]).encrypt_label("cat")
    sample = str(encrypted(tmp_path, b"[1, 5]")[0])
    with RunningWorker(load) as worker, pytest.raises(Rejected) as failure:
        worker.call(Kind.CHECK, Check(sample=sample, label=label, reference=None, tolerance={}))
    assert failure.value.message == "the answer is not the sample's label"
    with pytest.raises(Rejected, match="does not decrypt the release"):
        RunningWorker(load | {"cipher_key": KEY.cipher_key("n")})


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return {}['porous']", "code.py, line 1: KeyError"),
        ("return ['porous']", "interpret in code.py must return a list of predictions"),
    ],
)
def test_errors_of_encrypted_code_quote_none_of_its_values(tmp_path, body, said):
    code = encrypted(tmp_path, f"def interpret(outputs, job): {body}".encode())[0]
    load = encrypted_load(tmp_path, FORMATS / "model.tflite", recipe={"code": {"file": "code.py"}})
    sample = str(encrypted(tmp_path, b"[1, 5]")[0])
    with RunningWorker(load | {"code": str(code)}) as worker, pytest.raises(Rejected) as failure:
        worker.call(Kind.CHECK, Check(sample=sample, label=None, reference=None, tolerance={}))
    assert said in failure.value.message and "porous" not in failure.value.message


def test_model_key_file_is_private_checked_and_never_quoted(tmp_path):
    key_id, path = generate_model_key(tmp_path / "key"), tmp_path / "key"
    line = path.read_text().strip()
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(Rejected, match="never overwritten"):
        generate_model_key(path)
    path.write_bytes(f"\ufeff{line} \r\n".encode())
    assert load_model_key(path).id == key_id and line[-64:] not in repr(load_model_key(path))
    spoiled = {
        line[:-1]: "cut short or altered",
        line[:-1] + "01"[line[-1] == "0"]: "cut short or altered",
        line.replace("secret-1", "secret-2"): "has format 2",
        (FORMATS / "test.pem").read_text(): "is not a model key",
    }
    for text, cause in spoiled.items():
        path.write_text(text)
        with pytest.raises(Rejected, match=cause) as refusal:
            load_model_key(path)
        assert line[-40:-8] not in str(refusal.value)
    with pytest.raises(Rejected, match="looks like a key itself") as refusal:
        load_model_key(Path(line))
    assert line[-40:-8] not in str(refusal.value)
