"""Discovery as Home Assistant reads it: retained configs, whose templates Jinja renders."""

import json
import re

import jinja2
import numpy as np

from modeldrop import Client
from rigs import models
from rigs.pictures import quadrants, saved
from rigs.waiting import until

TOPIC = re.compile(r"homeassistant/(binary_)?sensor/[A-Za-z0-9_-]+/[A-Za-z0-9_-]+/config")


def entities(fleet):
    """Each entity's state by its name."""
    latest, found = {m.topic: m.payload for m in fleet.wire.on("#")}, {}
    for topic, payload in latest.items():
        if topic.startswith("homeassistant/") and payload:
            assert TOPIC.fullmatch(topic)
            config = json.loads(payload)
            state = (latest.get(config["state_topic"]) or b"").decode()
            if state and "value_template" in config:
                state = jinja2.Template(config["value_template"]).render(
                    value_json=json.loads(state)
                )
            gone = latest.get(config.get("availability_topic"), b"online") != b"online"
            found[config["name"]] = "unavailable" if gone else state
    return found


def test_entities_follow_the_device_its_models_and_its_streams(fleet, tmp_path):
    for topic in ("homeassistant/#", "modeldrop/devices/+/homeassistant/+"):
        fleet.wire.subscribe(topic)
    fleet.daemon("quiet")
    config = "home_assistant = true\nhealth_interval_s = 0.5"
    pi = fleet.daemon("pi.1", config, "--stream", "cameras/+=m", "--stream", "hall=m")
    bare = {"Online": "online", "Condition": "well"}
    until(lambda: entities(fleet) == bare, what=lambda: entities(fleet))

    (tmp_path / "labels.txt").write_text("cat\n{{ 6 * 7 }}\n")
    scores = {"scores": np.array([[0.25, 0.75]])}
    model = models.fixed(tmp_path / "m.tflite", [1, 32, 32, 3], scores)
    fleet.push(model, labels=tmp_path / "labels.txt", version="1.0", to="devices/pi.1")
    until(lambda: entities(fleet).get("m version") == "1.0")
    for camera in ("door", "yard"):
        fleet.wire.publish(f"cameras/{camera}", saved(quadrants(), "JPEG"))
    until(lambda: {"m cameras/door", "m cameras/yard"} <= entities(fleet).keys())
    until(lambda: entities(fleet)["m cameras/yard"] == "{{ 6 * 7 }}")
    until(lambda: entities(fleet)["m latency p99"] != "None")
    assert float(entities(fleet)["m latency p99"]) > 0
    configs = {m.topic: json.loads(m.payload) for m in fleet.wire.on("homeassistant/#")}
    assert len({config["unique_id"] for config in configs.values()}) == len(configs) == 8
    assert {config["device"]["name"] for config in configs.values()} == {"pi.1"}

    for _ in range(3):
        pi.ask("m", b"no picture")
    until(lambda: entities(fleet)["Condition"] == "trouble")
    state = fleet.wire.on("+/devices/+/homeassistant/condition")[-1]
    assert json.loads(state.payload)["code"] == "bad_input"

    pi.kill()
    until(lambda: set(entities(fleet).values()) == {"offline", "unavailable"})
    pi.start()
    fleet.client.remove("m", key=fleet.key, to="devices/pi.1")
    until(lambda: entities(fleet) == bare, what=lambda: entities(fleet))
    assert pi.stop() == 0
    until(lambda: entities(fleet)["Online"] == "offline")
    with Client(fleet.broker.url, home_assistant=True) as client:
        client.forget("pi.1")
    until(lambda: not entities(fleet))


def test_refused_deployment_is_trouble_and_a_misspelt_section_a_warning(fleet, affine):
    for topic in ("homeassistant/#", "modeldrop/devices/+/homeassistant/+"):
        fleet.wire.subscribe(topic)
    trust = f'trust = [{{key = "{fleet.key}.pub", models = ["detector"]}}]'
    streams = 'streams = [{topic = "a", model = "detector"}, {topic = "b", model = "detectr"}]'
    sections = f"{streams}\n[model.detecter]\n[model.detector]"
    pi = fleet.daemon("pi", f"home_assistant = true\n{trust}\n{sections}")
    fleet.push(affine(2), name="detector")
    warning = "[model.detecter] in the config matches no model; the device has detector"
    both = [warning, warning.replace("[model.detecter]", "[[streams]] for detectr")]
    pi.until(lambda: [each["detail"] for each in pi.health()["warnings"]] == both)
    assert pi.log().count(warning) == 1
    assert f"pi: warning: unused_section: {warning}" in fleet.cli("status", "--check").stdout

    fleet.push(affine(3), name="other", wait=None)
    until(lambda: entities(fleet).get("Condition") == "trouble")
    pi.until(lambda: pi.health().get("refusals"))
    assert fleet.client.status()["pi"].assess().reason.code == "not_permitted"
    fleet.wire.publish("modeldrop/all/desired/other", b"", retain=True)
    until(lambda: entities(fleet)["Condition"] == "well")
