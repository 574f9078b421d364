"""The dashboard's page, in one headless browser. Most tests hand its server made-up snapshots."""

import signal
import threading
import time
from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys

from modeldrop import Snapshot
from modeldrop.config.keys import generate_key
from modeldrop.fleet.dashboard.server import Dashboard
from rigs import browser as browsers
from rigs.devices import KEY, OTHER_KEY, device, failing, release, removed, updating, wanted
from rigs.reports import HOSTILE, report
from rigs.waiting import until

OFFLINE = {"state": "offline"}


class Page:
    def __init__(self, browser, server):
        self.browser, self.server, self.run = browser, server, browser.execute_script
        self._shown = 0

    def open(self, *devices, at="", **fields):
        self.give(*devices, **fields)
        self.visit(self.server.url + at)

    def visit(self, url):
        self.browser.get(url)
        self.shows("#where", "prefix")

    def give(self, *devices, **fields):
        self._shown += 1
        fields = {"broker": f"mqtt://broker:{self._shown}", "prefix": "modeldrop"} | fields
        self.server.show(Snapshot({each.name: each for each in devices}, **fields))

    def change(self, *devices, **fields):
        """Returns once the page has drawn it. The event saves waiting for the next second."""
        self.give(*devices, **fields)
        self.run("dispatchEvent(new Event('popstate'))")
        self.shows("#where", f"broker:{self._shown} ")

    def each(self, selector, expression="n.innerText"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(n => {expression})"
        return self.run(script, selector)

    def text(self, selector):
        return "|".join(self.each(selector))

    def shows(self, selector, words):
        until(lambda: words in self.text(selector), what=lambda: self.text("body"))

    def lists(self, *names):
        def listed():
            return self.each("[data-device]", "n.dataset.device")

        until(lambda: listed() == list(names), what=listed)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def focused(self):
        return self.run("return document.activeElement.id || document.activeElement.innerText")

    def box(self, selector):
        return self.each(selector, "n.getBoundingClientRect().toJSON()")[0]


@pytest.fixture(scope="module")
def browser():
    with browsers.start() as driver:
        yield driver


@pytest.fixture
def page(browser):
    browsers.resize(browser, *browsers.DESKTOP)
    with Dashboard("127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        browsers.console(browser)
        yield Page(browser, server)
        logged = [entry for entry in browsers.console(browser) if entry["source"] != "network"]
        browser.get("about:blank")
        server.shutdown()
    assert not logged


def test_page_follows_rollouts_to_every_end(fleet, simulate, affine, dashboard, page, background):
    generate_key(fleet.folder / "other.key")
    simulate("a", "b", "c", "d")
    fleet.push(affine(2), version="v1")
    page.visit(dashboard.url)
    page.shows("#versions", "version v1: 4 devices")
    page.shows("#conditions", "4 well")
    assert fleet.broker.url in page.text("#where")
    simulate("stranger", trust=[f"{fleet.folder}/other.key.pub"])
    page.shows("[data-device=stranger]", f"untrusted_key: m v1 is signed by key {fleet.key_id}")
    page.shows("#conditions", "1 trouble")

    command = ("rollout", affine(3), "--all", "--name", "m", "--version", "v2", "--waves", 2)
    running = background(*command, "--probation", 0, "--min-devices", 5)
    page.shows("#rollouts", "4 done")
    page.shows("#rollouts", "Running, in wave 2 of 2")
    running.send_signal(signal.SIGINT)
    page.shows("#rollouts", "Interrupted in wave 2 of 2")
    assert "queued" not in page.text("#rollouts")
    page.find("#rollouts button.skipped").click()
    page.lists("stranger")
    fleet.client.rollback("m", key=fleet.key, to="all")
    page.shows("#rollouts", "4 rolled back")
    assert "an operator rolled it back" in page.text("#rollouts")
    assert 'rollout_halted{model="m",target="all",version="v2"} 1' in dashboard.get("metrics")[1]
    where = {"key": fleet.key, "to": "all", "name": "m"}
    fleet.client.rollout(affine(4), version="v3", waves="2", probation=0, **where)
    page.shows("#rollouts", "Finished, in 2 waves")
    page.shows("#rollouts", "4 done")
    assert "m v3 to all" in page.text("#rollouts")

    loaded = page.run("return performance.getEntriesByType('resource').map(r => r.name)")
    assert loaded and all(url.startswith(dashboard.url) for url in loaded)
    assert not browsers.console(page.browser)
    fleet.broker.stop()
    page.shows("#problem", "is lost, so this is out of date")
    dashboard.terminate()
    assert dashboard.wait(30) == 0
    page.shows("#problem", "The dashboard does not answer")


def test_what_a_device_says_stays_text(fleet, page):
    report(fleet, "hostile", text=HOSTILE, number=10**400)
    fleet.wire.publish("modeldrop/devices/junk/status", b"<b>", retain=True)
    page.open(*fleet.client.status().values(), at="#hostile")
    page.shows("[data-device=junk]", "its status cannot be read")
    page.shows("#device", "Dropped <img src=x")
    assert "<script>1</script>\\x1b[2J\\r\\n\\u202e" in page.text("[data-device=hostile]")
    assert page.browser.title == "modeldrop" and not page.each("body img, body script")
    assert not page.text("#problem")
    assert page.run("return document.documentElement.scrollWidth <= innerWidth")


def test_failing_jobs_are_trouble_with_the_last_error(page):
    page.open(device("good"), failing("bad"), at="#bad")
    page.lists("bad", "good")
    assert page.each("[data-device=bad] a.trouble") == ["bad"]
    assert page.each("[data-device=bad] > :first-child [data-unit=errors]") == ["60"]
    assert "bad_input" in page.text("td.words") and "expected 4 values" in page.text("td.words")
    assert "60 jobs, 60 errors" in page.text("#device") and "no job" not in page.text("#device")


def test_plot_and_counts_are_of_the_serving_version_and_leave_out_its_absence(page):
    def lines():
        return page.each("polyline.p50", "[...n.points].map(point => point.y)")

    page.open(device(), at="#pi")
    page.change(device(load={"p50_ms": 4}))
    ((first, second),) = lines()
    assert second < first
    page.change(device(status=OFFLINE))
    page.change(device())
    assert [len(line) for line in lines()] == [2, 1]

    page.change(device(version="2", load={"release": release("1")}))
    assert not lines() and "100" not in page.text("#rows")
    page.change(device(version="2", load={"jobs": 107, "release_jobs": 7}))
    assert [len(line) for line in lines()] == [1] and "7 jobs, 0 errors" in page.text("#device")
    assert "107" not in page.text("#rows") and "version 1 had p50 2" in page.text("#device")


def test_offline_readings_are_marked_as_old_and_removed_models_are_gone(page):
    dead = device("dead", status=OFFLINE, health={"time": time.time() - 630})
    page.open(dead, removed("bare"), at="#dead")
    row = page.text("[data-device=dead] > :first-child")
    assert "offline" in row and "48.5" not in row and "100" not in row
    assert "its last, from 10 min ago" in page.text("#device")
    assert "48.5" in page.text("#device .old")
    assert page.each("[data-device=bare] .model-name") == [""]
    assert page.each("#versions button") == ["version 1: 1 device"]


def test_panel_has_the_update_the_reason_and_all_that_the_device_reports(page):
    managed = {"admins": [KEY], "admin_threshold": 1, "trust": 3, "settings": {"all": 17}}
    rich = device(
        want=wanted("2"),
        update={"version": "2", "sequence": 2, "phase": "rejected", "code": "sample_failed"}
        | {"detail": "sample 4 differs"},
        status={"managed": managed},
        health={"spool": {"waiting": 12}, "sources": {"door": {"connected": True, "fps": 4.5}}},
        load={"histogram": {"classes": {"cat": 9}, "scores": [0] * 9 + [9]}},
        broker={"complete": False},
    )
    page.open(rich, at="#pi", trust=4)
    assert "Update to 2 from all: rejected: sample_failed" in page.text("#device .update")
    assert "sample 4 differs" in page.text("#device .finding")
    for words in ("0.2.0", "version 3; the broker has 4", "all 17", "12 waiting", "door", "cat"):
        assert words in page.text("#device")
    assert page.each(".scores i", "n.offsetHeight > 0") == [False] * 9 + [True]


def test_empty_page_names_the_broker_the_prefix_and_the_first_commands(page):
    page.open(broker="mqtts://hub:8883", prefix="site/a")
    assert page.each("#start code")[:2] == ["mqtts://hub:8883", "site/a"]
    keygen, run, push = page.each("#start pre")
    assert keygen == "modeldrop keygen release.key"
    assert run.startswith("MODELDROP_PREFIX=site/a modeldrop run --broker mqtts://hub:8883 --trust")
    assert "modeldrop push" in push
    page.change(device(models=()))
    assert [command.split()[1] for command in page.each("#start pre")] == ["push"]
    page.change(device())
    assert not page.find("#start").is_displayed()


def test_filter_takes_words_fields_and_wildcards_and_outlasts_a_reload(page):
    page.open(
        device("dock-1", status={"groups": ["yard"]}),
        updating("dock-10", phase="rejected"),
        device("gate", "2", status={"keys": [OTHER_KEY]}),
        device("line-3"),
    )
    for words, names in {
        "line": ["line-3"],
        "rejected": ["dock-10"],
        "DOCK-*": ["dock-10", "dock-1"],
        "dock-1": ["dock-1"],
        "version:2,3": ["gate"],
        "online -group:yard -drift": ["gate", "line-3"],
        "colour:red": [],
    }.items():
        page.find("#search").send_keys(Keys.CONTROL, "a")
        page.find("#search").send_keys(words)
        page.lists(*names)
    page.shows("#rows", "There is no field colour")
    page.find("#conditions .trouble").click()
    page.lists("dock-10")
    page.browser.refresh()
    page.lists("dock-10")
    assert page.find("#search").get_property("value") == "condition:trouble"
    page.find("#versions button.v1").click()
    page.lists("gate")
    page.find("#totals button").click()
    page.lists("dock-10", "dock-1", "gate", "line-3")


def test_tab_passes_a_device_with_two_models_while_the_page_changes(page):
    def fleet(degrees):
        return [device(n, models=("m", "n"), health={"temperature_c": degrees}) for n in "abc"]

    page.open(*fleet(40))
    page.find("#search").click()
    for degrees, name in enumerate("abc"):
        page.press(Keys.TAB)
        page.change(*fleet(degrees))
        assert page.focused() == name


def test_selection_and_scroll_position_outlast_changes_and_a_new_order(page):
    def long(jobs):
        return failing("long", f"{'word ' * 300}{jobs}")

    reason = "document.querySelector('[data-device=long] .words > div')"
    page.open(failing("a"), device("b"), long(1))
    page.run(f"{reason}.scrollTop = 30; getSelection().selectAllChildren({reason})")
    selected = page.run("return getSelection().toString()")
    page.change(device("a"), failing("b"), long(2))
    page.change(device("a"), device("b"), long(3))
    page.lists("long", "a", "b")
    assert "word" in selected and page.run("return getSelection().toString()") == selected
    page.run("getSelection().removeAllRanges()")
    page.change(failing("a"), device("b"), long(4))
    page.change(device("a"), device("b"), long(5))
    assert page.text("[data-device=long] .finding").endswith("word 5")
    assert page.run(f"return {reason}.scrollTop") == 30


def test_click_lands_even_if_the_fleet_changes_while_the_button_is_down(page):
    answers = "return performance.getEntriesByType('resource').length"
    page.open(device("a"), device("b"))
    ActionChains(page.browser).click_and_hold(page.find("[data-device=a] a")).perform()
    page.give(device("a"), failing("b"))
    before = page.run(answers)
    until(lambda: page.run(answers) > before + 1)
    ActionChains(page.browser).release().perform()
    page.shows("#device h2", "a")


def test_long_list_keeps_its_warning_in_sight_and_opens_a_panel_at_its_row(page):
    many = [device(f"d{number:03}") for number in range(130)]
    page.open(*many)
    page.shows("#rest", "100 of 130 devices")
    page.find("[data-device=d090] a").click()
    until(lambda: page.focused() == "device")
    row, panel = page.box("[data-device=d090] > tr"), page.box("#device")
    assert 0 <= panel["top"] - row["bottom"] < 10
    assert row["top"] >= 0 and panel["bottom"] <= browsers.DESKTOP[1]

    many[90] = failing("d090")
    page.change(*many, problem="the connection is lost")
    assert page.focused() == "device" and page.run("return scrollY") > 1000
    assert 0 <= page.box("#problem")["top"] < 20 and 0 < page.box("#device")["top"] < 900
    page.press(Keys.ESCAPE)
    until(lambda: page.focused() == "d090")
    assert not page.each("#device")

    page.run("document.querySelector('#tiles a:last-child').click()")
    page.shows("[data-device=d129] #device h2", "d129")
    page.find("#close").click()
    until(lambda: not page.each("#device"))
    page.find("#rest button").click()
    until(lambda: len(page.each("[data-device]", "1")) == 130)


def test_phone_shows_the_wanted_version_and_labels_that_can_be_read(page):
    browsers.resize(page.browser, *browsers.PHONE)
    pi = replace(updating("a-device-with-a-long-name"), wanted={"m": wanted("2.10.0-rc.1")})
    page.open(pi, at=f"#{pi.name}")
    box = page.box("td.version .wanted")
    assert "2.10.0-rc.1" in page.text("td.version") and 0 < box["left"] < box["right"] <= 375
    assert page.each("html, #rows", "n.scrollWidth <= n.clientWidth") == [True, True]
    assert min(page.each("svg text", "n.getBoundingClientRect().height")) >= 12


def test_version_keeps_its_colour_when_another_leaves(page):
    def colours():
        pairs = "[n.title, getComputedStyle(n).backgroundColor]"
        return dict(page.each("#versions .bar span", pairs))

    page.open(device("a", "1"), device("b", "2"), device("c", "2"))
    before = colours()
    assert list(before) == ["version 1: 1 device", "version 2: 2 devices"]
    page.change(device("a", "3"), device("b", "2"), device("c", "2"))
    assert colours()["version 2: 2 devices"] == before["version 2: 2 devices"]
    assert colours()["version 3: 1 device"] not in before.values()
