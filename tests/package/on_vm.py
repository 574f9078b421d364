"""The package's life under real systemd: scripts/test-vm. Each test builds on those before it."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from modeldrop.config.keys import generate_key
from rigs import models, variants
from rigs.admins import Key, command
from rigs.broker import Mosquitto, free_port
from rigs.certificates import Authority
from rigs.fleet import Fleet, X
from rigs.logins import logins
from rigs.vm import VirtualMachine

PYTHON = "/usr/lib/modeldrop/bin/python"
LOGIN = "--username board --password-file /mnt/password --ca-file /mnt/ca.crt"
ENROLL = "modeldrop enroll --broker mqtts://broker.test --trust /mnt/release.key.pub"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A broker and an operator on this machine, and the board."""
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    authority, files = Authority(folder / "ca"), folder / "files"
    lines = f"{logins(folder, 'board')}listener {port} 127.0.0.1\n{authority.listener()}"
    broker = Mosquitto(folder / "broker", lines)
    fleet = Fleet(folder, broker)
    files.mkdir()
    for source, name in {
        os.environ["TEST_PACKAGE"]: "first.deb",
        os.environ["TEST_UPGRADE"]: "second.deb",
        f"{fleet.key}.pub": "release.key.pub",
        authority.certificate: "ca.crt",
        folder / "board": "password",
    }.items():
        shutil.copy(source, files / name)
    (files / "password").chmod(0o600)
    other_key = generate_key(files / "other.key")
    generate_key(files / "admin.key")
    command("keygen", files / "model.secret", "--secret")
    shutil.copy(files / "password", files / "next-password")
    vm = VirtualMachine(Path(os.environ["TEST_ROOT"]), folder, files, port)
    try:
        vm.wait_for_boot()
        yield SimpleNamespace(vm=vm, fleet=fleet, folder=folder, other_key=other_key, name=None)
    finally:
        vm.close()
        fleet.close()
        broker.stop()


@pytest.fixture
def vm(site):
    return site.vm


def said(site, topic):
    return site.fleet.latest(f"devices/{site.name}/{topic}")


def push(site, model, name, **options):
    outcome = site.fleet.push(model, name=name, timeout=600, **options)
    assert [device.state for device in outcome.devices] == ["done"], site.vm.journal()


def doubles(site, model="double"):
    result = site.fleet.wire.ask(site.name, model, X)
    return "outputs" in result and result["outputs"][0]["data"] == [2, 4, 6, 8]


def counting(n):
    return {"inputs": [{"name": "n", "shape": [1], "datatype": "INT32", "data": [n]}]}


def greedy(path):
    """INT32 n [1] -> FP32 y [1], by way of n floats."""
    model = models.Model()
    graph = model.graph()
    n, y = graph.input("n", [1], "int32"), graph.output("y", [1])
    ones = graph.op("FILL", [n, graph.constant(1)], [graph.tensor([-1])], "FillOptions")
    graph.op("GATHER", [ones, graph.constant([0], "int32")], [y], "GatherOptions")
    return model.save(path)


def test_package_installs_with_no_compiler_and_waits_for_a_config(vm):
    assert not vm.run("command -v cc gcc pip pip3 || true")
    assert "modeldrop enroll" in vm.run("dpkg -i /mnt/first.deb")
    assert (vm.unit("UnitFileState"), vm.unit("ActiveState")) == ("enabled", "inactive")


def test_enroll_with_no_login_starts_the_service(vm):
    assert "This is device board-" in vm.run(f"{ENROLL} --ca-file /mnt/ca.crt")
    assert vm.unit("ActiveState") == "active"


def test_enroll_with_a_wrong_password_changes_nothing(vm):
    before = vm.run("echo wrong >/root/wrong; cat /etc/modeldrop/modeldrop.toml")
    output = vm.run(f"{ENROLL} {LOGIN.replace('/mnt/password', '/root/wrong')}", expect=1)
    assert "nothing was changed" in output
    assert vm.run("cat /etc/modeldrop/modeldrop.toml") == before


def test_enroll_again_adds_a_password_that_only_systemd_reads(site, vm):
    site.name = json.loads(vm.run(f"{ENROLL} {LOGIN} --group cameras --json"))["device"]
    vm.until(lambda: said(site, "status").get("groups") == ["cameras"])
    vm.until(lambda: said(site, "health").get("ready"))
    assert "u'board'" in site.fleet.broker.log()
    assert vm.run(f"ps -o user:20= -p {vm.unit('MainPID')}") == "modeldrop"
    denied = vm.run("runuser -u modeldrop cat /etc/modeldrop/credentials/password", expect=1)
    assert "Permission denied" in denied
    print(vm.run("systemd-analyze security --threshold=20 modeldrop >/run/s; tail -n 1 /run/s"))


def test_push_is_served_and_shows_in_the_status_line_and_the_journal(site, vm):
    push(site, models.affine(site.folder / "double.tflite", 2, 0), "double", version="v2")
    assert doubles(site)
    vm.until(lambda: vm.unit("StatusText") == f"{site.name}: serving double v2 (litert)")
    assert "fetching" in vm.run("journalctl -o cat MODEL=double VERSION=v2")


def test_doctor_finds_nothing_wrong(vm):
    findings = json.loads(vm.run("modeldrop doctor --json"))["findings"]
    passed = [finding["check"] for finding in findings if finding["verdict"] == "ok"]
    assert {"tls", "service", "state folder"} <= set(passed), findings
    assert passed.count("runtime") == 4, findings


def test_file_that_the_service_cannot_read_is_found_by_doctor_and_mended_by_enroll(site, vm):
    vm.run("chmod 600 /etc/modeldrop/ca.crt")
    assert "may not read /etc/modeldrop/ca.crt" in vm.run("modeldrop doctor", expect=1)
    vm.run("modeldrop enroll; runuser -u modeldrop -- test -r /etc/modeldrop/ca.crt")
    assert doubles(site)


@pytest.mark.parametrize("runtime", ["tvm", "mnn", "onnx"])
def test_runtime_works_under_the_unit(site, runtime):
    model = variants.onnx_affine(site.folder / "double.onnx", 2, 0)
    if runtime != "onnx":
        model = variants.compiled(model, runtime, "x86-64-v2" if runtime == "tvm" else "native")
    push(site, model, runtime)
    assert said(site, f"models/{runtime}")["serving"]["runtime"] == runtime
    assert doubles(site, runtime)
    site.fleet.client.remove(runtime, key=site.fleet.key, to="all")


def test_admin_manages_the_service_and_a_model_key_is_a_credential(site, vm):
    more = "--admin /mnt/admin.key.pub --secret /mnt/model.secret --credential /mnt/next-password"
    vm.run(f"modeldrop enroll {more}")
    vm.until(lambda: said(site, "status").get("managed") and said(site, "health").get("ready"))
    main, files = vm.unit("MainPID"), site.folder / "files"

    def admin(*arguments):
        options = ["--broker", site.fleet.broker.url, "--timeout", "600"]
        return command(*arguments, *options, by=[Key(files / "admin.key")]).stdout

    model = models.affine(site.folder / "hidden.tflite", 2, 0)
    push(site, model, "hidden", encrypt=files / "model.secret")
    assert "1 done" in admin("configure", "--all", "--set", "password_file=next-password")
    assert "restarted" in admin("restart", "--device", site.name)
    assert doubles(site, "hidden")
    site.fleet.client.remove("hidden", key=site.fleet.key, to="all")
    assert "the settings of all are in effect" in admin("logs", "--device", site.name)
    assert json.loads(admin("doctor", "--remote", site.name, "--json"))["ok"]
    vm.until(lambda: vm.unit("StatusText") == f"{site.name}: serving double v2 (litert)")
    assert (vm.unit("MainPID"), vm.unit("NRestarts")) == (main, "0")
    assert vm.unit("ActiveState") == "active"


def test_worker_killed_for_memory_costs_only_that_worker(site, vm):
    push(site, greedy(site.folder / "greedy.tflite"), "greedy", wait="active")
    main, limit = vm.unit("MainPID"), 500 << 20
    vm.run(f"systemctl set-property --runtime modeldrop MemoryMax={limit}")
    # A worker cannot allocate more than the unit may use, so something else must take a part.
    vm.run("""
        sh -c 'echo $$ >/sys/fs/cgroup/system.slice/modeldrop.service/cgroup.procs
            fallocate --length 200M /dev/shm/taken'""")
    answer = site.fleet.wire.ask(site.name, "greedy", counting(75_000_000))
    vm.run("rm /dev/shm/taken")
    assert answer.get("code") == "worker_crashed", answer
    assert "Memory cgroup out of memory" in vm.run("dmesg")
    assert site.fleet.wire.ask(site.name, "greedy", counting(1))["outputs"][0]["data"] == [1]
    assert doubles(site)
    assert vm.unit("MainPID") == main
    assert "Killed" in vm.run("journalctl -o cat MODEL=greedy CODE=worker_crashed")
    vm.until(lambda: said(site, "health")["memory_total_bytes"] == limit)
    assert said(site, "health")["models"]["double"]["restarts"] == 0
    site.fleet.client.remove("greedy", key=site.fleet.key, to="all")


def test_cpu_quota_is_noticed_and_the_model_is_timed_again(site, vm):
    def tuning():
        return said(site, "models/double")["serving"]["tuning"]

    assert said(site, "status")["cpu"]["count"] == 2
    vm.until(lambda: tuning()["basis"] == "measured")
    before = tuning()["timings"]
    vm.run("systemctl set-property --runtime modeldrop CPUQuota=150%")
    vm.until(lambda: said(site, "status")["cpu"]["count"] == 1)
    vm.until(lambda: tuning()["basis"] == "measured" and tuning()["timings"] != before)
    assert {timing["threads"] for timing in tuning()["timings"]} == {1}
    vm.run("systemctl set-property --runtime modeldrop CPUQuota=")


def test_reload_takes_a_new_key_without_a_restart(site, vm):
    main = vm.unit("MainPID")
    vm.run("""
        cp /mnt/other.key.pub /etc/modeldrop/trust
        sed -i 's|^trust = \\[|&"trust/other.key.pub", |' /etc/modeldrop/modeldrop.toml
        systemctl reload modeldrop""")
    vm.until(lambda: site.other_key in said(site, "status")["keys"])
    vm.until(lambda: vm.unit("ActiveState") == "active")
    assert vm.unit("MainPID") == main


def test_stop_answers_the_job_in_hand_and_says_stopped(site, vm):
    push(site, models.slow(site.folder / "slow.tflite"), "slow")
    wire, jobs = site.fleet.wire, f"modeldrop/devices/{site.name}/infer/slow"
    results = f"modeldrop/devices/{site.name}/results/slow/last"
    wire.subscribe(results)
    wire.publish(f"{jobs}/last", counting(200_000))
    assert doubles(site)  # jobs arrive in order, so the slow one is in hand
    vm.run("systemctl stop modeldrop")
    assert json.loads(wire.first(results).payload)["outputs"][0]["data"] == [200_000]
    vm.until(lambda: said(site, "status")["state"] == "stopped")
    assert vm.unit("Result") == "success"


def test_confinement_works_under_the_unit(site, vm):
    """The unit's own filter on system calls must let a worker give up the credentials."""
    vm.run(f"""
        mkdir /run/systemd/system/modeldrop.service.d
        cat >/run/confined.py <<'END'
import os
from modeldrop.worker import sandbox
password = os.environ["CREDENTIALS_DIRECTORY"] + "/broker_password"
open(password).close()
sandbox.forbid_reading(sandbox.CREDENTIALS)
try:
    open(password)
except PermissionError:
    print("shut out of the password")
END
        printf '[Service]\\nExecStartPre={PYTHON} /run/confined.py\\n' \\
            >/run/systemd/system/modeldrop.service.d/confined.conf
        systemctl daemon-reload
        systemctl start modeldrop
        rm -r /run/systemd/system/modeldrop.service.d
        systemctl daemon-reload""")
    assert "shut out of the password" in vm.journal()
    site.fleet.client.remove("slow", key=site.fleet.key, to="all")


def test_wedged_daemon_is_restarted_by_the_watchdog(site, vm):
    assert vm.unit("NRestarts") == "0"
    before = said(site, "status")["instance"]
    vm.run(f"kill -STOP {vm.unit('MainPID')}")
    vm.until(lambda: said(site, "status")["instance"] != before)
    journal = vm.run("journalctl -u modeldrop")
    assert "Watchdog timeout" in journal
    assert "most recent call first" in journal
    assert vm.unit("NRestarts") == "1"
    assert doubles(site)


def test_boot_with_no_broker_reaches_ready_with_the_model_loaded(site, vm):
    site.fleet.broker.stop()  # it keeps nothing, so from here on the board has the only copy
    vm.reboot()
    vm.until(lambda: vm.unit("ActiveState") == "active")
    assert vm.unit("StatusText") == (
        f"{site.name}: serving double v2 (litert); not connected to mqtts://broker.test:8883"
    )
    # Longer than WatchdogSec, and still fed.
    since = int(vm.unit("ActiveEnterTimestampMonotonic"))
    vm.until(lambda: int(vm.unit("WatchdogTimestampMonotonic")) > since + 65e6)
    assert vm.unit("NRestarts") == "0"


def test_upgrade_keeps_config_identity_and_model(site, vm):
    kept = "cd /etc/modeldrop; sha256sum *.* */* /var/lib/modeldrop/identity.json"
    before, main = vm.run(kept), vm.unit("MainPID")
    vm.run("dpkg -i /mnt/second.deb")
    assert "-2+" in vm.run("dpkg-query -W modeldrop")
    assert vm.unit("MainPID") not in (main, "0")
    assert vm.run(kept) == before
    site.fleet.said.clear()
    site.fleet.broker.start()
    site.fleet.rejoin()
    vm.until(lambda: said(site, "health").get("ready"))
    assert doubles(site)


def test_removing_keeps_the_data_and_purging_removes_it(vm):
    vm.run("dpkg --remove modeldrop")
    vm.run("pgrep -u modeldrop", expect=1)
    vm.run("test -e /etc/modeldrop/modeldrop.toml -a -e /var/lib/modeldrop/identity.json")
    vm.run("dpkg --purge modeldrop")
    assert not vm.run("find /etc /usr /var/lib -xdev -name '*modeldrop*'")
