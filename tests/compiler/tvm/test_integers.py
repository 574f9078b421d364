"""Kernels on 8-bit weights against LiteRT. Their ARM forms run in tests/package/on_arm.py."""

import numpy as np
import pytest

from modeldrop.compiler.tvm import targets
from modeldrop.runtimes.tvm_library import this_cpu
from rigs import layers

QUICK = [("int8", "native"), ("uint8", "x86-64-v3")]
X86 = ["x86-64", "x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni"]


def assert_close(library):
    job, name = layers.job(library.signature), library.signature.name
    layers.assert_close(library.model.infer(job, name), library.source.infer(job, name))


@pytest.mark.parametrize("target", ["native", *X86])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_layers_are_within_a_step_of_litert_s(compiled, tmp_path, scale, dtype, target):
    arch, features = this_cpu()
    if scale((dtype, target) not in QUICK, False):
        pytest.skip("only with --full")
    if target != "native" and (
        arch != "x86_64" or not features.issuperset(targets.resolve(target).features)
    ):
        pytest.skip(f"this CPU cannot run {target}")
    library = compiled(layers.quantised(tmp_path / "model.tflite", dtype), target)
    assert_close(library)
    products = [k for k in library.kernels if k.operators[0] in ("conv2d", "matmul")]
    assert [k.name.partition("_")[0] for k in products] == ["integer"] * (6 + (dtype == "int8"))
    fused = {name for kernel in library.kernels for name in kernel.operators}
    assert "lookup" in fused
    assert not fused & {"sigmoid", "pad", "concat", "concatenate", "strided_slice"}


@pytest.mark.parametrize("target", ["native", "x86-64"])
def test_dynamic_range_layers_quantise_their_inputs_as_litert_does(
    compiled, tmp_path, scale, target
):
    if target != "native" and scale(True, this_cpu()[0] != "x86_64"):
        pytest.skip("only with --full, on x86")
    library = compiled(layers.dynamic_range(tmp_path / "model.tflite"), target)
    assert sum(kernel.name.startswith("integer_") for kernel in library.kernels) == 3
    assert_close(library)
    silence = {name: np.zeros_like(x) for name, x in layers.job(library.signature).items()}
    library.assert_agrees(silence)


def test_a_library_is_little_larger_than_its_8_bit_weights(compiled, tmp_path):
    net = layers.Layers("uint8")
    source = net.save(tmp_path / "model.tflite", net.dense(net.input("x", [2, 1024]), 512))
    library = compiled(source)
    assert library.path.stat().st_size < 1.1 * source.stat().st_size
    assert_close(library)


def test_only_weights_that_came_from_8_bits_are_taken_for_such(build):
    from modeldrop.compiler.tvm.integers import steps_of

    random = np.random.default_rng(0)
    whole = random.integers(-255, 1, (3, 3, 1, 500))
    whole[..., 0] = 0
    weights = whole.astype(np.float32) * random.uniform(1e-6, 9, 500).astype(np.float32)
    steps = steps_of(weights)
    np.testing.assert_allclose(steps.whole * steps.scales, weights, rtol=1e-6)
    assert -128 <= (steps.whole - steps.offset).min() <= (steps.whole - steps.offset).max() <= 127
    assert steps_of(random.normal(size=(3, 3, 1, 8)).astype(np.float32)) is None
    assert steps_of(np.float32([-200, 1, 200]).reshape(1, 1, 3, 1)) is None
    assert steps_of(np.ones((1, 1, 40_000, 1), np.float32)) is None, "its sums could overflow"
