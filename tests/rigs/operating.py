"""What an operator can see of a fleet, read with a plain client."""

import base64
import json
import uuid

from rigs.broker import Wire
from rigs.waiting import until


def retained(fleet, topic_filter):
    """Payloads by topic, without the prefix. Mosquitto sends them ahead of a later message."""
    wire, end = Wire(fleet.broker.port), f"end/{uuid.uuid4().hex}"
    try:
        wire.subscribe(end)
        wire.subscribe(f"modeldrop/{topic_filter}")
        wire.publish(end, b"")
        until(lambda: any(message.topic == end for message in wire.messages))
        return {m.topic.removeprefix("modeldrop/"): m.payload for m in wire.messages if m.retain}
    finally:
        wire.close()


def deployments(fleet, model="m"):
    """By target."""
    found = retained(fleet, f"all/desired/{model}") | retained(fleet, f"+/+/desired/{model}")
    return {
        topic.rpartition("/desired/")[0]: json.loads(base64.b64decode(json.loads(data)["payload"]))
        for topic, data in found.items()
    }


def versions(fleet, model="m"):
    """What each device that has reported on the model serves."""
    fleet.wire.catch_up()
    names = [topic.split("/")[2] for topic in list(fleet.said) if topic.endswith(f"models/{model}")]
    reports = {name: fleet.latest(f"devices/{name}/models/{model}") for name in names}
    return {name: (report.get("serving") or {}).get("version") for name, report in reports.items()}


def until_served(fleet, expected):
    until(lambda: versions(fleet) == expected, what=lambda: versions(fleet))


def touched(fleet, version):
    """The devices that ever began on a version, in the order in which they did."""
    events = (json.loads(m.payload) for m in fleet.wire.on("modeldrop/devices/+/events"))
    return list(dict.fromkeys(event["device"] for event in events if event["version"] == version))


def states(outcome):
    return {device.device: device.state for device in outcome.devices}
