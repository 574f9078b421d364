"""The page in headless Chromium, and the metrics under promtool."""

import re
import shutil
import subprocess
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rigs.browser import chromium
from rigs.reports import HOSTILE, report
from rigs.waiting import until


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def dashboard(background):
    process = background("dashboard", "--port", 0, "--allow-host", "fleet.test")
    process.url = until(lambda: re.search(r"http://\S+", process.out()), what=process.err)[0]
    return process


def get(url, **options):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, **options)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def text(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(n => n.innerText).join('|')"
    return browser.execute_script(script, selector)


def count(browser, selector):
    return browser.execute_script("return document.querySelectorAll(arguments[0]).length", selector)


def shows(browser, selector, words):
    until(lambda: words in text(browser, selector), what=lambda: text(browser, "body"))


def test_page_follows_a_rollout_and_its_halt(fleet, simulate, affine, dashboard, browser, failure):
    simulate("a", "b", "c", "d")
    fleet.push(affine(2), version="v1")
    browser.get(dashboard.url)
    shows(browser, "#versions", "v1 on 4")
    assert (
        text(browser, "#totals") == "4 devices · 4 online" and count(browser, "#tiles .well") == 4
    )

    waves = {"key": fleet.key, "to": "all", "name": "m", "version": "v2", "waves": "2"}
    failure(fleet.client.rollout, affine(3), probation=0, min_devices=5, timeout=2, **waves)
    shows(browser, "#rollouts", "4 done")
    assert "m v2 to all" in text(browser, "#rollouts") and "wave 2 of 2" in text(
        browser, "#rollouts"
    )
    fleet.client.rollback("m", key=fleet.key, to="all")
    shows(browser, "#rollouts", "4 rolled back")
    assert "an operator rolled it back" in text(browser, "#rollouts")
    assert (
        "modeldrop_rollout_halted" + '{model="m",target="all",version="v2"} 1'
        in (get(f"{dashboard.url}metrics")[1])
    )

    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert loaded and all(url.startswith(dashboard.url) for url in loaded)
    assert not browser.get_log("browser")
    fleet.broker.stop()
    shows(browser, "#problem", "is lost, so this is out of date")
    dashboard.terminate()
    assert dashboard.wait(30) == 0
    shows(browser, "#problem", "The dashboard does not answer")


def test_device_has_a_plot_and_a_tuning_table_and_its_words_stay_text(fleet, dashboard, browser):
    report(fleet, "good")
    report(fleet, "hostile", text=HOSTILE, number=10**400)
    fleet.wire.publish("modeldrop/devices/junk/status", b"<b>", retain=True)
    browser.get("about:blank")
    browser.get_log("browser")
    browser.get(dashboard.url)
    shows(browser, "[data-device=junk]", "its status cannot be read")
    shows(browser, "[data-device=good]", "48.5")
    browser.execute_script("document.querySelector('[data-device=good] a').click()")
    shows(browser, "#device .chosen", "1.5")
    report(fleet, "good", p50_ms=4)
    shows(browser, "#device .legend", "p99 12")
    first, second = browser.execute_script(
        "return [...document.querySelector('polyline.p50').points].map(point => point.y)"
    )
    assert second < first

    browser.get(f"{dashboard.url}#hostile")
    shows(browser, "#device", "Dropped <img src=x")
    assert "<script>1</script>\\x1b[2J\\r\\n\\u202e" in text(browser, "[data-device=hostile]")
    assert browser.title == "modeldrop" and not count(browser, "body img, body script")
    assert not text(browser, "#problem") and not browser.get_log("browser")
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_long_list_says_that_it_is_cut_and_can_be_searched(fleet, dashboard, browser):
    for number in range(130):
        report(fleet, f"d{number}", wait=False)
    browser.get(dashboard.url)
    shows(browser, "#rest", "100 of 130 devices")
    browser.find_element("css selector", "#rest button").click()
    until(lambda: count(browser, "#rows tbody tr") == 130)
    browser.find_element("id", "search").send_keys("d12 online")
    until(lambda: count(browser, "#rows tbody tr") == 11)


def test_metrics_pass_promtool_whatever_devices_say(fleet, dashboard):
    report(fleet, "good", number=7)
    report(fleet, "hostile", text=HOSTILE, number=10**400)
    report(fleet, "dead")
    fleet.wire.publish("modeldrop/devices/dead/status", {"state": "offline"}, retain=True)
    fleet.wire.publish("modeldrop/devices/junk/health", b"{", retain=True)
    page = until(lambda: '"junk"' in (body := get(f"{dashboard.url}metrics")[1]) and body)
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
    assert get(dashboard.url, headers={"Host": "rebound.test"})[0] == 421
    assert get(dashboard.url, headers={"Host": "fleet.test:80"})[0] == 200
    assert get(dashboard.url, data=b"{}")[0] == 501
    for path in ("server.py", "../__init__.py", "api/device?name=nobody"):
        assert get(dashboard.url + path)[0] == 404
    assert get(f"{dashboard.url}api/fleet?rows=-1")[0] == 200
    port = dashboard.url.rstrip("/").rpartition(":")[2]
    assert "already in use" in fleet.cli("dashboard", "--port", port, expect=1).stderr
