import platform

import pytest

from modeldrop.compiler.tvm import targets
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.release import Platform
from modeldrop.runtimes.tvm_library import this_cpu

HASWELL = "cx16 pni popcnt sse4_1 sse4_2 ssse3 abm avx avx2 bmi1 bmi2 f16c fma movbe aes"


@pytest.fixture
def linkers(monkeypatch):
    monkeypatch.setattr(targets.shutil, "which", lambda program: program)


@pytest.mark.parametrize(
    ("arch", "model", "features", "cpu", "lanes"),
    [
        ("x86_64", "", HASWELL, "x86-64-v3", 8),
        ("x86_64", "", HASWELL.replace("fma", ""), "x86-64-v2", 4),
        ("x86_64", "", f"{HASWELL} avx_vnni", "x86-64-v3", 8),
        ("x86_64", "", "", "x86-64", 4),
        ("aarch64", "Cortex-A72", "fp asimd crc32", "cortex-a72", 4),
        ("aarch64", "0xd03 + 0xd08", "fp asimd crc32", "cortex-a72", 4),
        ("aarch64", "Cortex-A76", "fp asimd", "generic", 4),
    ],
)
def test_a_device_gets_a_target_that_it_can_run(linkers, arch, model, features, cpu, lanes):
    device = Platform(arch=arch, cpu_model=model, cpu_features=tuple(features.split()))
    target = targets.for_platform(device)
    assert (target.cpu, target.lanes) == (cpu, lanes)
    assert set(target.features) <= set(device.cpu_features)
    assert targets.resolve(target.name) == target


def test_a_library_needs_the_8_bit_instructions_that_it_may_use(linkers):
    plain, extended = map(targets.resolve, ("x86-64-v4", "x86-64-v4-vnni-vbmi"))
    assert set(extended.features) - set(plain.features) == {"avx512_vnni", "avx512vbmi"}
    for target in (plain, extended):
        assert targets.for_platform(Platform(arch="x86_64", cpu_features=target.features)) == target


def test_native_asks_for_nothing_that_this_cpu_lacks(linkers):
    target, (arch, features) = targets.resolve("native"), this_cpu()
    assert target.arch == arch
    assert set(target.features) <= features


def test_llvm_s_names_are_known_with_the_kernel_s_spelling_of_features(build, linkers):
    assert {"pni", "sse4_2", "avx2", "bmi1"} <= set(targets.resolve("znver2").features)
    neoverse = targets.resolve("neoverse-n1")
    assert neoverse.arch == "aarch64"
    assert {"asimd", "asimddp"} <= set(neoverse.features)


def test_an_unknown_target_is_told_the_choices(build):
    with pytest.raises(Rejected, match=r"no target named rpi9.*rpi4"):
        targets.resolve("rpi9")


def test_a_32_bit_board_is_refused():
    with pytest.raises(Rejected, match="not on armv7l"):
        targets.for_platform(Platform(arch="armv7l"))


@pytest.mark.skipif(platform.machine() == "aarch64", reason="no cross linker is needed")
def test_a_missing_linker_is_named_with_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Rejected, match="apt install gcc-aarch64-linux-gnu"):
        targets.resolve("rpi4")
