"""The dashboard's server, and its metrics under promtool."""

import shutil
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from rigs.reports import HOSTILE, report
from rigs.waiting import until


def test_metrics_pass_promtool_whatever_devices_say(fleet, dashboard):
    report(fleet, "good", number=7)
    report(fleet, "hostile", text=HOSTILE, number=10**400)
    report(fleet, "dead")
    fleet.wire.publish("modeldrop/devices/dead/status", {"state": "offline"}, retain=True)
    fleet.wire.publish("modeldrop/devices/junk/health", b"{", retain=True)
    page = until(lambda: '"junk"' in (body := dashboard.get("metrics")[1]) and body)
    assert shutil.which("promtool"), "promtool is not installed: run scripts/test"
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=page.encode(), capture_output=True
    )
    assert checked.returncode == 0, checked.stderr

    values = {
        (sample.name.removeprefix("modeldrop_"), sample.labels.get("device")): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    assert values["model_jobs_total", "good"] == 7
    assert 'model_recent_predictions{class="cat",device="good",model="m"} 7' in page
    assert 'model_recent_scores{device="good",from="0.9",model="m"} 7' in page
    assert values["model_recent_empty_results", "good"] == 3
    assert values["device_spool_dropped_results_total", "good"] == 2
    assert values["model_latency_p99_seconds", "good"] == 0.006
    assert (values["device_online", "hostile"], values["device_online", "dead"]) == (1, 0)
    assert ("device_temperature_celsius", "dead") not in values
    assert values["device_problems", "junk"] == 1


def test_server_is_on_loopback_read_only_and_deaf_to_other_names(fleet, dashboard):
    assert dashboard.url.startswith("http://127.0.0.1:")
    assert dashboard.get(headers={"Host": "rebound.test"})[0] == 421
    assert dashboard.get(headers={"Host": "fleet.test:80"})[0] == 200
    assert dashboard.get(data=b"{}")[0] == 501
    for path in ("server.py", "../__init__.py", "api/device?name=nobody"):
        assert dashboard.get(path)[0] == 404
    assert dashboard.get("api/fleet?rows=-1")[0] == 200
    port = dashboard.url.rstrip("/").rpartition(":")[2]
    assert "already in use" in fleet.cli("dashboard", "--port", port, expect=1).stderr
