"""What `compile` and `--optimize` do not do twice, or at all."""

import importlib.metadata
import os
import signal
import time
from functools import partial

import numpy as np
import pytest

from modeldrop.compiler import cache, driver
from modeldrop.compiler.inspection import inspect
from modeldrop.compiler.isolation import Stopped
from modeldrop.compiler.tvm import targets
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.release import Platform
from modeldrop.runtimes.tvm_library import this_cpu
from rigs import models, variants


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/modeldrop/variants"


@pytest.fixture
def children(monkeypatch):
    """The subjects of the child processes that the driver has started."""
    subjects, isolated = [], driver.isolated
    monkeypatch.setattr(
        driver, "isolated", lambda *given: subjects.append(given[0]) or isolated(*given)
    )
    return subjects


def optimize(model, runtime, cpus=((),)):
    """The variants' contents and the notes."""
    version = importlib.metadata.version({"tvm": "apache-tvm", "mnn": "MNN"}[runtime])
    platforms = [
        Platform(arch=this_cpu()[0], cpu_features=features, runtimes={runtime: version})
        for features in cpus
    ]
    notes = []
    built = driver.optimize(model, platforms, model.parent, notes.append, runtimes=[runtime])
    return [path.read_bytes() for path in built], notes


def test_a_second_optimize_compiles_nothing(tmp_path, children):
    first, notes = optimize(models.affine(tmp_path / "m", 2, 1), "mnn")
    assert (notes, len(children)) == (["built MNN"], 2)
    again = optimize(models.affine(tmp_path / "renamed", 2, 1), "mnn")
    assert (again, len(children)) == ((first, ["took MNN from the cache"]), 2)
    assert not driver.compile_model(tmp_path / "m", "mnn", tmp_path / "o", afresh=True).cached


def filled(tmp_path, scale=2, target="aarch64"):
    entry = entry_of(tmp_path, scale, target)
    (tmp_path / "variant").write_bytes(bytes(1000))
    entry.store(tmp_path / "variant", {"scale": scale})
    return entry


def entry_of(tmp_path, scale=2, target="aarch64"):
    cpu = targets.for_platform(Platform(arch=target))
    return cache.Entry(inspect(models.affine(tmp_path / "m", scale, 1)), "tvm", cpu)


def test_another_model_target_or_compiler_has_another_entry(tmp_path, monkeypatch):
    out = tmp_path / "out"
    filled(tmp_path)
    assert entry_of(tmp_path).fetch(out) == {"scale": 2}
    assert entry_of(tmp_path, scale=3).fetch(out) is None
    assert entry_of(tmp_path, target="x86_64").fetch(out) is None
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "99")
    monkeypatch.setattr(cache, "_compilers", cache._compilers.__wrapped__)
    assert entry_of(tmp_path).fetch(out) is None


@pytest.mark.parametrize("suffix", [".variant", ".json"])
def test_a_damaged_entry_counts_as_absent(tmp_path, folder, suffix):
    entry = filled(tmp_path)
    (path,) = folder.glob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:-1])
    assert entry.fetch(tmp_path / "out") is None
    assert not (tmp_path / "out").exists()


def test_another_entrys_files_and_changed_facts_count_as_absent(tmp_path, folder):
    entry, other = filled(tmp_path), entry_of(tmp_path, scale=3)
    for suffix in (".variant", ".json"):
        other._path(suffix).write_bytes(entry._path(suffix).read_bytes())
    assert other.fetch(tmp_path / "out") is None
    entry._path(".json").write_text(entry._path(".json").read_text().replace("scale", "scalf"))
    assert entry.fetch(tmp_path / "out") is None


def test_nothing_is_kept_of_a_model_that_was_replaced_while_it_compiled(tmp_path, folder):
    entry = entry_of(tmp_path)
    newer = models.affine(tmp_path / "m", 3, 1)
    entry.store(newer, {})
    entry.store_failure("it is cut short")
    assert (entry.fetch(tmp_path / "out"), entry.failure()) == (None, None)


def test_a_failure_takes_the_place_of_the_variant_before_it(tmp_path):
    entry = filled(tmp_path)
    entry.store_failure("it is wrong")
    assert (entry.fetch(tmp_path / "out"), entry.failure()) == (None, "it is wrong")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_compiler_ends_optimize_and_is_not_remembered(
    tmp_path, folder, monkeypatch, number
):
    isolated, stop = driver.isolated, partial(signal.raise_signal, number)
    monkeypatch.setattr(driver, "isolated", lambda *given: isolated(*given[:3], stop))
    # A shell starts a background job with SIGINT ignored, and a child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(Stopped, match="MNN's converter was stopped"):
            optimize(models.affine(tmp_path / "m", 2, 1), "mnn")
    finally:
        signal.signal(signal.SIGINT, before)
    assert list(folder.iterdir()) == []


def test_a_folder_that_others_can_write_is_not_used(tmp_path, folder):
    entry = filled(tmp_path)
    folder.chmod(0o777)
    assert entry.fetch(tmp_path / "out") is None


def test_what_was_used_longest_ago_makes_room(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    entries = []
    for scale in (1, 2, 3):
        entries.append(filled(tmp_path, scale))
        time.sleep(0.02)  # File times are coarse.
        entries[0].fetch(tmp_path / "out")
        time.sleep(0.02)
    assert [bool(entry.fetch(tmp_path / "out")) for entry in entries] == [True, False, True]


def test_only_optimize_remembers_a_failure_and_only_for_a_day(tmp_path, folder, children):
    ports = {"x": [1, 2, 2]}, {"y": [1, 2, 2]}
    model = variants.onnx_model(tmp_path / "m", [("Hardmax", ["x"], ["y"])], *ports)
    for count in (1, 1):
        built, (note,) = optimize(model, "mnn")
        assert (built, len(children), "Hardmax" in note) == ([], count, True)
    with pytest.raises(Rejected, match="Hardmax"):
        driver.compile_model(model, "mnn", tmp_path / "out")
    (failure,) = folder.iterdir()
    os.utime(failure, (0, time.time() - 25 * 3600))
    optimize(model, "mnn")
    assert len(children) == 3


def test_a_library_that_cannot_win_is_given_up_once_for_all_cpus(tmp_path, children, scale):
    if scale(True, False):
        pytest.skip("only with --full")
    ports = {"x": [1, 2, 4, 4, 4]}, {"y": [1, 2, 2, 2, 2]}
    weights = {"w": np.ones((2, 2, 3, 3, 3), np.float32)}
    model = variants.onnx_model(tmp_path / "m", [("Conv", ["x", "w"], ["y"])], *ports, weights)
    built, (note,) = optimize(model, "tvm", cpus=((), tuple(this_cpu()[1])))
    assert (built, children) == ([], ["TVM's compiler"])
    assert "100% of the convolutions' work is in conv3d" in note


def test_no_converter_starts_on_what_it_is_known_to_refuse(tmp_path, corpus, children):
    (tmp_path / "m").symlink_to(corpus / "models/kws_hybrid_f32io.tflite")
    assert "dynamic-range" in optimize(tmp_path / "m", "mnn")[1][0]
    ports = {"x": [1, "length"]}, {"y": [1, "length"]}
    model = variants.onnx_model(tmp_path / "open", [("Relu", ["x"], ["y"])], *ports)
    assert "fix its size with --shape" in optimize(model, "tvm")[1][0]
    assert children == []
