"""The published schemas are the code's, and what really goes over the wire fits them."""

import base64
import json
import runpy

import jsonschema
import numpy as np
from paho.mqtt.client import topic_matches_sub

from modeldrop.protocol.model_list import ModelList
from modeldrop.protocol.topics import PROBE_PAYLOAD
from rigs import models
from rigs.admins import command, keys_in, managed_by
from rigs.corpus import ROOT
from rigs.waiting import until


def test_generated_docs_are_fresh():
    files = runpy.run_path(ROOT / "scripts/generate_docs.py")["generated"]()
    stale = [path.name for path, text in files.items() if path.read_text() != text]
    assert not stale, "run scripts/generate_docs.py"


def test_every_message_fits_its_schema(fleet, tmp_path):
    kinds = {
        "+/devices/+/status": "status",
        "+/devices/+/health": "health",
        "+/devices/+/models/+": "model",
        "+/devices/+/events": "event",
        "+/all/desired/+": "envelope",
        "+/pending/+/+": "envelope",
        "+/trust/+": "envelope",
        "+/all/settings": "envelope",
        "+/devices/+/requests/+": "envelope",
        "+/devices/+/responses/+": "admin-response",
        "+/devices/+/infer/m/#": "request",
        "+/devices/+/results/m/#": "result",
    }
    heard, fitted = [], set()
    fleet.wire.client.message_callback_add("#", lambda _c, _u, message: heard.append(message))
    fleet.wire.subscribe("#")
    (admin,) = keys_in(tmp_path, "admin")
    pi = fleet.daemon("pi", f"tuning_s = 10\n{managed_by(admin)}")
    for words in ("trust --threshold 1", "configure --all --set swap=auto", "logs --device pi"):
        command(*words.split(), "--broker", fleet.broker.url, by=[admin])
    (tmp_path / "labels").write_text("cat\ndog\n")
    fleet.push(models.dense(tmp_path / "m", np.eye(2)), labels=tmp_path / "labels")
    for data in ([1, 2], [[1, 2], [3, 4]], [1, 2, 3]):
        fleet.wire.publish("modeldrop/devices/pi/infer/m", {"id": 7, "inputs": [{"data": data}]})
    until(lambda: sum("/results/" in message.topic for message in heard) == 3)
    pi.stop()

    def check(kind, payload):
        schema = json.loads((ROOT / "docs/schemas" / f"{kind}.json").read_text())
        document = json.loads(payload)
        jsonschema.validate(document, schema)
        assert set(document) <= set(schema["properties"])
        fitted.add(kind)
        return document

    for message in (message for message in heard if message.payload != PROBE_PAYLOAD):
        kind = next((k for f, k in kinds.items() if topic_matches_sub(f, message.topic)), None)
        if kind == "envelope" and message.payload:
            envelope = check(kind, message.payload)
            inner = envelope["payloadType"].removesuffix("+json").rpartition(".")[2]
            check(inner.replace("request", "admin-request"), base64.b64decode(envelope["payload"]))
        elif kind and message.payload:
            check(
                "error" if kind == "result" and b'"error":' in message.payload else kind,
                message.payload,
            )
        elif message.topic.endswith(pi.model("m")["serving"]["release"]) and message.payload:
            check("release", message.payload)
    check("model-list", ModelList(models=("m",)).encode())  # Mosquitto is never sent one
    assert fitted == {path.stem for path in (ROOT / "docs/schemas").iterdir()}
