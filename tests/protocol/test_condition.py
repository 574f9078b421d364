"""Each device's condition and its reason, and that `status` and the metrics give the same."""

import time

import pytest

from modeldrop import Snapshot
from modeldrop.cli import fleet_table
from modeldrop.fleet.dashboard.metrics import exposition
from modeldrop.protocol.condition import Evidence, Published, assess
from rigs.devices import KEY, OTHER_KEY, device, failing, release, removed, updating, wanted

OFFLINE = {"state": "offline"}
LONG_AGO = time.time() - 3600
REFUSAL = {
    "model": "m",
    "target": "all",
    "envelope": "e" * 64,
    "code": "not_permitted",
    "detail": "no",
}
LOST = {"lost": {"m": "the broker has nothing"}}
PROBLEM = {"code": "key_revoked", "detail": "its key is revoked"}


def managed(broker=None, state="online", **fields):
    status = {"state": state, "managed": {"admins": [KEY], "admin_threshold": 1} | fields}
    return device(status=status, broker=broker or {})


def old_agent(errors):
    return device(load={"recent_errors": None, "release_errors": errors})


CASES = {
    "well": (device, "well", None),
    "removed": (removed, "well", None),
    "fetching": (updating, "updating", "fetching"),
    "not yet seen": (lambda: device(want=wanted("2", issued=time.time())), "updating", "drift"),
    "held": (lambda: updating(code="update_held"), "waiting", "update_held"),
    "no secret": (lambda: updating(code="secret_missing"), "trouble", "secret_missing"),
    "rejected": (lambda: updating(phase="rejected"), "trouble", "rejected"),
    "other key": (lambda: device(want=wanted("2", keys=(OTHER_KEY,))), "trouble", "untrusted_key"),
    "one of two keys": (
        lambda: device(want=wanted("2", keys=(OTHER_KEY, KEY))),
        "updating",
        "drift",
    ),
    "refused": (
        lambda: device(want=wanted("2", envelope="e" * 64), health={"refusals": [REFUSAL]}),
        "trouble",
        "not_permitted",
    ),
    "refused what is not wanted": (lambda: device(health={"refusals": [REFUSAL]}), "well", None),
    "never seen": (lambda: device(want=wanted("2", issued=LONG_AGO)), "trouble", "not_accepted"),
    "just started": (
        lambda: device(want=wanted("2", issued=LONG_AGO), health={"uptime_s": 1}),
        "updating",
        "drift",
    ),
    "failing": (failing, "trouble", "bad_input"),
    "recovered": (lambda: device(load={"release_errors": 90, "recent_errors": 9}), "well", None),
    "one bad job": (lambda: device(load={"release_jobs": 1, "recent_errors": 1}), "well", None),
    "old release failed": (
        lambda: device(load={"release": release("0"), "recent_errors": 20}),
        "well",
        None,
    ),
    "0.1.0 failing": (lambda: old_agent(60), "trouble", "jobs_failing"),
    "0.1.0 mostly well": (lambda: old_agent(5), "well", None),
    "problem": (lambda: device(health={"problems": [PROBLEM]}), "trouble", "key_revoked"),
    "not ready": (lambda: device(health={"ready": False}), "trouble", "not_ready"),
    "warning": (lambda: device(health={"warnings": [PROBLEM]}), "well", None),
    "offline": (lambda: device(status=OFFLINE, health={"problems": [PROBLEM]}), "away", "offline"),
    "silent": (lambda: device(health={"time": LONG_AGO}), "away", "silent"),
    "revoked, unmanaged": (
        lambda: device(broker={"revoked": frozenset([KEY])}),
        "trouble",
        "key_revoked",
    ),
    "trust is current": (lambda: managed({"trust": Published(2)}, trust=2), "well", None),
    "trust is new": (lambda: managed({"trust": Published(2)}, trust=1), "updating", "trust_behind"),
    "trust is ignored": (
        lambda: managed({"trust": Published(2, LONG_AGO)}, trust=1),
        "trouble",
        "trust_behind",
    ),
    "trust of other admins": (
        lambda: managed({"trust": Published(1, keys=(OTHER_KEY,))}),
        "trouble",
        "untrusted_key",
    ),
    "settings of another admin": (
        lambda: managed({"settings": {"all": Published(5, keys=(OTHER_KEY,))}}),
        "trouble",
        "untrusted_key",
    ),
    "settings of an admin to come": (
        lambda: managed(
            {
                "trust": Published(1, keys=(OTHER_KEY, KEY)),
                "settings": {"all": Published(5, keys=(OTHER_KEY,))},
            }
        ),
        "updating",
        "trust_behind",
    ),
    "trust differs": (
        lambda: managed({"trust": Published(1, None, "0" * 64)}, trust=1, trust_digest="1" * 64),
        "trouble",
        "conflict",
    ),
    "trust is lost": (lambda: managed(trust=1), "trouble", "broker_behind"),
    "settings are new": (
        lambda: managed({"settings": {"all": Published(5)}}),
        "updating",
        "settings_behind",
    ),
    "settings are lost": (lambda: managed(settings_seen={"all": 5}), "trouble", "broker_behind"),
    "settings fail": (
        lambda: managed(settings_problem={"code": "setting_locked", "detail": "x"}),
        "trouble",
        "setting_locked",
    ),
    "moved": (lambda: managed(state="stopped", moved_to="mqtt://b", trust=3), "away", "moved"),
    "deployment is lost": (lambda: device(broker=LOST), "trouble", "broker_behind"),
    "listing is cut": (lambda: managed({"complete": False}, trust=1), "well", None),
}


@pytest.mark.parametrize(("make", "condition", "code"), CASES.values(), ids=CASES)
def test_condition_and_reason_are_the_same_everywhere(make, condition, code):
    pi = make()
    said = pi.to_json()
    assert (said["condition"], said["reason"] and said["reason"]["code"]) == (condition, code)
    _, row, *remarks = fleet_table.lines([pi], fleet_table.Extras())
    assert row.split()[2] == condition
    assert condition != "trouble" or said["reason"]["detail"] in "".join(remarks)
    series = (
        f'modeldrop_device_condition{{code="{code or ""}",condition="{condition}",device="pi"}}'
    )
    assert f"{series} 1" in exposition(Snapshot({"pi": pi})).decode()


@pytest.mark.parametrize(("target", "condition"), [("all", "trouble"), ("groups/g", "well")])
def test_device_minds_a_refusal_unless_it_follows_a_narrower_target(target, condition):
    pi = device(health={"refusals": [REFUSAL]}, update={"target": target})
    assert assess(Evidence("online", pi.status, pi.health, pi.models)).condition == condition


def test_table_shows_no_figure_that_is_not_current():
    swapped = device("swapped", "2", load={"release": release("1"), "p50_ms": 77})
    devices = [swapped, device("dead", status=OFFLINE), removed("bare")]
    _, *rows = (line.split() for line in fleet_table.lines(devices, fleet_table.Extras()))
    assert "77" not in rows[0] and "100" not in rows[0] and "48.5" in rows[0]
    assert "48.5" not in rows[1] and "100" not in rows[1]
    assert "m" not in rows[2]


def test_details_show_keys_settings_sources_spool_classes_and_scores():
    pi = device(
        status={
            "managed": {"admins": [], "admin_threshold": 1, "trust": 3, "settings": {"all": 7}},
            "secrets": [OTHER_KEY],
        },
        health={"spool": {"waiting": 4}, "sources": {"door": {"connected": True, "fps": 5}}},
        load={"histogram": {"classes": {"cat": 9}, "scores": [0, 9]}},
    )
    text = "\n".join(fleet_table.lines([pi], fleet_table.Extras(details=True)))
    for words in (
        "version 3 of",
        "all 7",
        f"model keys: {OTHER_KEY}",
        "4 result(s) waiting",
        "door: connected, 5 fps",
        "cat 9",
    ):
        assert words in text
