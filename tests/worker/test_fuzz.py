"""Seeded damage to good inputs. Each must get an answer or a refusal, and never a traceback."""

import contextlib
import copy
import io
import json
import random
from collections import Counter

import numpy as np
import pytest

from modeldrop.fleet.release.recipe import prepare
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.recipe import read_recipe
from modeldrop.worker.ipc import Failure
from rigs import models
from rigs.pictures import quadrants, saved
from rigs.worker import encode, request

ODD = [
    None,
    True,
    -1,
    0,
    1.5,
    2**31,
    2**64 - 1,
    1e308,
    "",
    "x",
    "BYTES",
    [],
    [[]],
    {},
    [{}],
    [1],
    {"a": []},
]
WAV = b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0\x01\0\x02\0\x40\x1f\0\0\0\0\0\0\x04\0\x10\0data\x40\0\0\0"


def damage_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(min(len(data), chance.choice([64, 200, 10**6])) + 1)
        size = chance.choice([1, 1, 1, 4])
        new = chance.choice([chance.randbytes(size), b"\xff" * size, bytes(size), b"", b"9", b'"'])
        data[at : at + size] = new
    return bytes(data[: chance.choice([None] * 9 + [chance.randrange(len(data) + 1)])])


def damage_tree(tree, chance):
    tree = node = copy.deepcopy(tree)
    while True:
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and chance.random() < 0.8):
            break
        node = node[key]
    if chance.random() < 0.2:
        del node[key]
    else:
        node[key] = chance.choice(ODD)
    return tree


def tensor_jobs(array):
    flags = {"timeout": 10**9, "sequence_id": 1, "dequantize": True, "signature": ""}
    plain = request(flags, x=array) | {
        "id": "i",
        "outputs": [{"name": "y", "parameters": {"binary_data": True}}],
    }
    data = b"\x01\0\0\0a" * array.size if array.dtype.kind == "U" else array.tobytes()
    header = copy.deepcopy(plain)
    header["inputs"][0] |= {"data": None, "parameters": {"binary_data_size": len(data)}}
    archive = io.BytesIO()
    np.savez_compressed(archive, x=array)
    return [(plain, b""), (header, data), encode(array), archive.getvalue()]


CASES = {
    "pictures": ([1, 4, 4, 3], "uint8", {"picture": {"resize": "letterbox"}}),
    "sound": ([1, 32], "float32", {"sound": {"rate": 16000}, "task": "classification"}),
    "strings": ([-1], "object", {}),
    "dynamic": ([-1, -1], "int32", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_damaged_jobs_never_crash_a_worker(start, tmp_path, case, scale):
    shape, dtype, recipe = CASES[case]
    worker = start(models.identity(tmp_path / "m", shape, dtype), recipe, max_picture_pixels=10**6)
    seeds = tensor_jobs(np.ones(np.abs(shape), "U1" if dtype == "object" else dtype))
    if case == "pictures":
        seeds += [saved(quadrants(16, 16), kind) for kind in ("JPEG", "PNG", "BMP", "WEBP")]
        seeds.append(({"payload": {"type": "Buffer", "data": list(seeds[5])}}, b""))
    if case == "sound":
        seeds += [WAV + bytes(range(64))] * 2
    chance, codes = random.Random(case), Counter()
    for _ in range(scale(1000, 10_000)):
        payload = chance.choice(seeds)
        if isinstance(payload, tuple):
            payload = json.dumps(damage_tree(payload[0], chance)).encode() + payload[1]
        if not payload.startswith(b"{") or chance.random() < 0.3:
            payload = damage_bytes(payload, chance)
        outcome = worker.outcome(payload)
        code = outcome.code if isinstance(outcome, Failure) else "served"
        assert code in ("served", "bad_input", "too_large", "expired"), (outcome, payload)
        codes[code] += 1
    assert codes["served"] > 50 < codes["bad_input"]


def test_damaged_label_recipe_and_model_files_never_crash_push(tmp_path, scale):
    model = models.fixed(tmp_path / "m", [1, 4, 4, 3], {"y": [[0.1, 0.9]]}, "float32")
    models.add_metadata(model, "a\nb\n", [127.5], [64.0])
    files = [
        ("labels", "l.txt", b"0: a\n1: b\n2: c\n"),
        ("labels", "l.csv", b'index,name\n0,"a,b"\n1,c\n'),
        ("labels", "l.csv", b"a;0\nb;1\n"),
        ("labels", "l.json", b'{"0": ["n", "a"], "1": "b"}'),
        ("labels", "l.yaml", b"nc: 2\nnames:\n  0: a\n  1: 'b'\n"),
        ("labels", "l.txt", b"{0: 'a', 1: 'b'}"),
        ("labels", "l.pbtxt", b"item { id: 1 name: 'a' }\nitem { id: 2 name: 'b' }"),
        ("recipe", "r.toml", b'labels = ["a"]\ntop_k = 1\n[picture]\nmean = [1.5]\nstd = 2\n'),
        ("model", "damaged", model.read_bytes()),
    ]
    chance, read, runs = random.Random(0), 0, scale(1000, 10_000)
    for _ in range(runs):
        role, name, data = chance.choice(files)
        (tmp_path / name).write_bytes(damage_bytes(data, chance))
        with contextlib.suppress(Rejected):
            read += bool(prepare(**{"model": model, role: tmp_path / name}).labels)
    assert 0.03 < read / runs < 0.97


def test_damaged_recipe_is_read_or_refused(scale):
    recipe = {
        "format": 1,
        "requires": ["task"],
        "task": "detection",
        "threshold": 0.5,
        "picture": {"mean": [1, 2, 3], "std": 2, "width": 9, "layout": "nchw"},
        "raw": {"datatype": "INT16", "shape": [1, 2]},
        "sound": {"rate": 8000},
        "inputs": [{"name": "x"}],
    }
    chance, read, runs = random.Random(0), 0, scale(1000, 10_000)
    for _ in range(runs):
        with contextlib.suppress(Rejected):
            read += bool(read_recipe(damage_tree(recipe, chance)))
    assert 0.1 < read / runs < 0.9
