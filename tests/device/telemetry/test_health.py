import os

import pytest

from modeldrop.device.telemetry.sensors import readings
from modeldrop.pool.machine import Machine, memory
from modeldrop.tools.doctor.hardware import check_cpu

THROTTLED = "sys/devices/platform/soc/soc:firmware/get_throttled"
MEMINFO = {"proc/meminfo": "MemTotal: 4096 kB\nMemAvailable: 3072 kB\n"}


def zones(*values):
    return {f"sys/class/thermal/thermal_zone{n}/temp": f"{v}\n" for n, v in enumerate(values)}


@pytest.mark.parametrize(
    ("values", "degrees"),
    [((48312, 61050), 61.0), ((-12500,), -12.5), ((0, -273000, "busy"), None), ((), None)],
)
def test_temperature_is_the_hottest_real_zone(system, values, degrees):
    root = system(zones(*values))
    assert readings(root, root)["temperature_c"] == degrees


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ({THROTTLED: "0"}, ()),
        ({THROTTLED: "40001"}, ("under_voltage", "throttled_occurred")),
        ({THROTTLED: "?"}, None),
        (
            {
                "sys/class/hwmon/hwmon1/name": "rpi_volt\n",
                "sys/class/hwmon/hwmon1/in0_lcrit_alarm": "1\n",
            },
            ("under_voltage",),
        ),
        ({}, None),
    ],
)
def test_raspberry_pi_flags_are_named(system, files, flags):
    root = system(files)
    assert readings(root, root)["throttling"] == flags


def test_doctor_names_the_remedy_for_a_weak_supply_and_for_heat(system):
    found = check_cpu(system({THROTTLED: "10000"} | zones(85000)))
    remedies = {finding.check: finding.remedy for finding in found}
    assert "supply" in remedies["power"]
    assert "cool" in remedies["temperature"]
    assert "virtual machine" in remedies["cpu"]  # no features are listed


def test_tightest_cgroup_above_us_bounds_memory_and_cpus(system):
    root = system(
        MEMINFO
        | {
            "proc/self/cgroup": "0::/system.slice/modeldrop.service\n",
            "sys/fs/cgroup/system.slice/memory.max": "1000000\n",
            "sys/fs/cgroup/system.slice/memory.current": "600000\n",
            "sys/fs/cgroup/system.slice/memory.stat": "inactive_file 50000\n",
            "sys/fs/cgroup/system.slice/cpu.max": "50000 100000\n",
            "sys/fs/cgroup/system.slice/modeldrop.service/memory.max": "max\n",
            "sys/fs/cgroup/system.slice/modeldrop.service/cpu.max": "max 100000\n",
        }
    )
    assert memory(root) == (1_000_000, 450_000)
    assert Machine.detect(root=root).cpus == 1


def test_cgroup_version_1_is_read_too(system):
    root = system(
        MEMINFO
        | {
            "proc/self/cgroup": "4:memory:/box\n3:cpu,cpuacct:/box\n",
            "sys/fs/cgroup/memory/box/memory.limit_in_bytes": "2000000\n",
            "sys/fs/cgroup/memory/box/memory.usage_in_bytes": "500000\n",
            "sys/fs/cgroup/cpu/box/cpu.cfs_quota_us": "-1\n",
            "sys/fs/cgroup/cpu/box/cpu.cfs_period_us": "100000\n",
        }
    )
    assert memory(root) == (2_000_000, 1_500_000)
    assert Machine.detect(root=root).cpus == len(os.sched_getaffinity(0))


def test_what_a_board_cannot_tell_is_left_out_of_its_health(fleet, system):
    bare = system({})
    assert "memory_total_bytes" not in readings(bare, bare)
    health = fleet.daemon().health()
    assert health["memory_total_bytes"] > 0
    for name, value in readings(bare).items():
        assert (name in health) == (value is not None), name


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU cannot become fewer")
def test_model_is_timed_again_on_fewer_cpus_and_for_a_new_runtime(fleet, affine, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    config = "tuning_s = 2\nhealth_interval_s = 0.4"
    pi = fleet.daemon("pi", config, wrapper=["env", f"PYTHONPATH={site}"])
    fleet.push(affine(2))

    def timings_unlike(old):
        tuning = pi.model("m")["serving"]["tuning"]
        return tuning["basis"] == "measured" and tuning["timings"] != old and tuning["timings"]

    first = pi.until(lambda: timings_unlike(None))
    os.sched_setaffinity(pi.process.pid, [min(os.sched_getaffinity(0))])
    pi.until(lambda: pi.status()["cpu"]["count"] == 1)
    second = pi.until(lambda: timings_unlike(first))
    assert {timing["threads"] for timing in second} == {1}

    (tmp_path / "draft").mkdir()
    (tmp_path / "draft/METADATA").write_text("Name: ai-edge-litert\nVersion: 99.0\n")
    (tmp_path / "draft").rename(site / "ai_edge_litert-99.0.dist-info")
    pi.until(lambda: pi.status()["runtimes"]["litert"] == "99.0")
    pi.until(lambda: timings_unlike(second))
