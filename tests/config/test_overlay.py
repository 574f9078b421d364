"""What admins' settings may do to a board's config, and when a board holds updates."""

import calendar
import time

import pytest

from modeldrop import Rejected
from modeldrop.config.loading import load_config
from modeldrop.config.overlay import addressed_to, check_values, overlaid
from modeldrop.device.hold import CLOCK_WAIT_S, reason_to_hold
from rigs.admins import settings


def board(**values):
    return load_config(flags=values, environment={})


def camera(source, **more):
    return {"streams": [{"source": source, "model": "m", **more}]}


def test_narrower_targets_win_and_tables_merge_by_key():
    base = board(groups=["own"], username="u", limits={"max_sequences": 2}, tuning_s=1)
    documents = [
        settings("devices/d", tuning_s=4, username="", model={"m": {"threads": 2}}),
        settings("groups/b", tuning_s=3, cpus=3, limits={"max_queue_jobs": 5}),
        settings("groups/a", cpus=2, model={"m": {"workers": 1}}),
        settings("groups/own", swap="overlap"),
        settings("all", groups=["a"], update_groups=["b"], cpus=1),
    ]
    config = overlaid(base, addressed_to(base, "d", {each.target: each for each in documents}))
    assert (config.tuning_s, config.cpus, config.swap, config.username) == (4, 3, "auto", None)
    assert (config.limits.max_sequences, config.limits.max_queue_jobs) == (2, 5)
    assert (config.model["m"].threads, config.model["m"].workers) == (2, 1)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"broker": "mqtts://me:hunter2@host"}, "holds a password"),
        ({"broker": ["mqtt://a", "wss://host/mqtt?access_token=hunter2"]}, "holds a password"),
        ({"password": "hunter2"}, "holds a password"),
        (camera("rtsp://admin:hunter2@camera/a"), "holds a password"),
        (camera("http://camera/a.cgi?user=a&pwd=hunter2"), "holds a password"),
        (camera("http://camera/a.cgi?loginuse=a&loginpas=hunter2"), "holds a password"),
        (camera("https://camera/a?api-key=hunter2"), "holds a password"),
        ({"broker": "wss://host/mqtt?X-Amz-Signature=hunter2"}, "holds a password"),
        (camera("rtsp://camera/user=a_password=hunter2_channel=1"), "holds a password"),
        ({"streams": ["rtsp://admin:hunter2@camera/a=m"]}, "holds a password"),
        (camera("rtsp://camera/a", password_file="door"), "a user and no password"),
        (camera("file:/etc"), "a camera or a microphone"),
        (camera("/dev/v4l/../../etc/shadow"), "a camera or a microphone"),
        (camera("alsa:file:'|true'"), "a camera or a microphone"),
        ({"streams": [{"topic": f"t{n}", "model": "m"} for n in range(65)]}, "64 streams"),
        *(({key: "x"}, "cannot be set") for key in ("admin", "trust", "locked", "state_dir")),
        *(({key: "x"}, "cannot be set") for key in ("device", "secret", "credentials_dir")),
        ({"hold_update": True}, "did you mean hold_updates"),
        ({"update_window": "2-5"}, "such as 02:00-05:00"),
    ],
)
def test_what_no_admin_may_set_is_refused_without_the_value(values, complaint):
    with pytest.raises(Rejected, match=complaint) as raised:
        check_values(values, "all")
    assert "hunter2" not in str(raised.value)


def test_a_group_cannot_set_groups():
    with pytest.raises(Rejected, match="only for all, or for a device"):
        check_values({"update_groups": ["a"]}, "groups/g")


@pytest.mark.parametrize(
    ("lock", "values"),
    [
        ("broker", {"update_broker": "mqtt://a"}),
        ("limits", {"limits": {"max_sequences": 1}}),
        ("limits.max_sequences", {"limits": {"max_sequences": 1}}),
        ("model.m", {"model": {"m": {"threads": 1}}}),
    ],
)
def test_locked_keys_refuse_new_settings_and_are_left_out_of_stored_ones(lock, values):
    base, layers = board(locked=[lock]), [settings(cpus=1, **values)]
    with pytest.raises(Rejected, match="which this board's config locks"):
        overlaid(base, layers)
    config = overlaid(base, layers, skip_locked=True)
    assert (config.cpus, config.limits, config.update_broker) == (1, base.limits, None)
    assert config.for_model("m") == base.for_model("m")


def test_a_misspelt_lock_is_refused():
    for lock in ("brokers", "limits.max_jobs"):
        with pytest.raises(Rejected, match="expected a setting"):
            board(locked=[lock])


def test_settings_name_only_files_in_the_credentials_folder(tmp_path):
    base = board(credentials_dir=tmp_path, username="u")
    assert overlaid(base, [settings(password_file="new")]).password_file == tmp_path / "new"
    for name in ("../other", "~nobody-here/file", "/etc/shadow", "inner/file", "model.secret", "."):
        with pytest.raises(Rejected, match="password_file must"):
            overlaid(base, [settings(password_file=name)])
    with pytest.raises(Rejected, match="has no credentials_dir"):
        overlaid(board(), [settings(**camera("rtsp://u@camera/a", password_file="door"))])


def test_window_goes_by_local_time_and_holds_nothing_for_long_without_a_clock(monkeypatch):
    config = board(update_window="23:30-01:00")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        utc = [(17, 59), (18, 0), (19, 29), (19, 30)]
        held = [reason_to_hold(config, calendar.timegm((2027, 1, 1, *at, 0)), 0) for at in utc]
    time.tzset()
    why = "it waits for its update_window, 23:30-01:00 IST"
    assert held == [why, None, None, why]
    assert reason_to_hold(config, None, 0) and not reason_to_hold(config, None, CLOCK_WAIT_S)
    assert reason_to_hold(board(hold_updates=True), None, CLOCK_WAIT_S)
