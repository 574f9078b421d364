import re

import pytest

from modeldrop.config.keys import generate_key, load_private_key, load_public_key
from modeldrop.config.loading import load_config
from modeldrop.config.settings import Config, Limits, ModelSettings
from modeldrop.protocol.errors import Rejected
from rigs.corpus import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, flags=None, **environment):
        (tmp_path / "c.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "c.toml", flags, environment)

    return load


def test_example_shows_every_key_and_loads_with_all_of_them(load):
    text = re.sub(r"(?m)^# (\w+ = |\[\[)", r"\1", (ROOT / "configs/modeldrop.toml").read_text())
    config = load(text)
    for section, kind in ((config, Config), (config.model["birds"], ModelSettings)):
        assert section.model_fields_set == set(kind.model_fields)
    assert config.limits.model_fields_set == set(Limits.model_fields)
    for name, default in Limits():
        assert default in (None, getattr(config.limits, name))


def test_flags_outrank_the_environment_which_outranks_the_file(load, tmp_path):
    config = load(
        'device = "a"\nprefix = "p"\ncpus = 1\ntrust = ["k.pub"]\n[limits]\nmax_job_bytes = 5',
        {"device": "c", "groups": []},
        MODELDROP_DEVICE="b",
        MODELDROP_CPUS="3",
        MODELDROP_GROUPS="x, y",
        MODELDROP_JOB_TIMEOUT_S="2.5",
    )
    assert (config.device, config.prefix, config.cpus, config.groups) == ("c", "p", 3, ("x", "y"))
    assert (config.limits.max_job_bytes, config.limits.job_timeout_s) == (5, 2.5)
    assert config.trust[0].key == tmp_path / "k.pub"


def test_file_saved_on_windows_reads_the_same(load):
    assert load(b'\xef\xbb\xbfdevice = "a"\r\ncpus = 2\r\n') == load('device = "a"\ncpus = 2')


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('brokr = "x"', "did you mean broker?"),
        ("[limits]\nmax_jobs_bytes = 1", "did you mean max_job_bytes?"),
        ("max_job_bytes = 1", "did you mean max_job_bytes in [limits]?"),
        ("[limits]\ntuning_s = 1", "tuning_s, above the first [section]"),
        ("[model.m]\nthread = 1", "did you mean threads?"),
        ('device = "a/b"', "not a valid device name"),
        ('broker = "localhost"', "mqtt://HOST:1883"),
        ('broker = "mqtt://me:hunter2@host"', "holds no credentials"),
        ('prefix = "a/#"', "no wildcard"),
        ('password_file = "p"', "needs a username"),
        ("cpus = ", "not valid TOML"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("device = 'é'".encode("utf-16"), "not UTF-8"),
    ],
    ids=range(13),
)
def test_bad_setting_is_named(load, text, says):
    with pytest.raises(Rejected) as raised:
        load(text)
    assert says in str(raised.value) and "hunter2" not in str(raised.value)


def test_stream_has_a_topic_or_a_source_and_a_source_gets_a_name_with_no_secret(load, tmp_path):
    given = [
        "cameras/+/snapshot=m",
        "/dev/sensors/1=m",
        "rtsp://me:hunter2@10.0.0.7:554/a?key=hunter2=m",
        "rtsp://me:hunter2@10.0.0.7:554/a?key=hunter2=other",
        "rtsp://10.0.0.7/b=m",
        "http://me:hunter2@hunter2@camera/=m",
        "/dev/video0=m",
        "alsa:hw:1,0=m",
        "file:clips/yard.mp4=m",
    ]
    streams = load(f"streams = {given}").streams
    assert [s.topic for s in streams[:3]] == ["cameras/+/snapshot", "/dev/sensors/1", None]
    assert [s.name for s in streams[2:]] == [
        *("10.0.0.7", "10.0.0.7", "10.0.0.7-2", "camera", "video0", "alsa-hw-1-0", "yard")
    ]
    assert streams[-1].source == f"file:{tmp_path}/clips/yard.mp4"
    assert "hunter2" not in repr(streams)


@pytest.mark.parametrize(
    ("streams", "says"),
    [
        ('{model = "m"}', "either a topic or a source"),
        ('{model = "m", topic = "a", source = "alsa:x"}', "either a topic or a source"),
        ('"rtmp://me:hunter2@host/a=m"', "expected rtsp://"),
        ('"http://me:hunter2/@hunter2@camera/=m"', "write / as %2F"),
        ('"rtsp://host/a?password=hunter2&b"', "SOURCE=MODEL"),
        ('{model = "m", topic = "a", qos = 2}', "qos"),
        ('{model = "m", topic = "a", fps = 2}', "fps goes with a source"),
        ('"alsa:x=m", "alsa:x=m"', "two streams of m are named alsa-x"),
        (
            '{name="a", model="m", source="alsa:x"}, {name="a", model="n", source="alsa:y"}',
            "two sources are named a",
        ),
    ],
)
def test_bad_stream_is_named(load, streams, says):
    with pytest.raises(Rejected) as raised:
        load(f"streams = [{streams}]")
    assert says in str(raised.value) and "hunter2" not in str(raised.value)


def test_misspelt_variable_is_named(load):
    with pytest.raises(Rejected, match="did you mean MODELDROP_BROKER"):
        load("", MODELDROP_BROKR="x")


def test_key_is_private_never_overwritten_and_not_mistaken_for_its_other_half(tmp_path):
    key, public = tmp_path / "k", tmp_path / "k.pub"
    generate_key(key)
    assert key.stat().st_mode & 0o777 == 0o600
    public.write_bytes(b"\xef\xbb\xbf" + public.read_bytes().replace(b"\n", b"\r\n"))
    assert load_public_key(public) == load_private_key(key, lambda: None).public_key()
    with pytest.raises(Rejected, match="never overwritten"):
        generate_key(key)
    with pytest.raises(Rejected, match="keep it off devices"):
        load_public_key(key)
    with pytest.raises(Rejected, match="sign with the private one"):
        load_private_key(public, lambda: None)
