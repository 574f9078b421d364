"""`bundle-1/fleet.tar` is a bundle of format 1, and is never changed.

It holds the deployment and blobs of `1/retained.json`, and keys and settings under `1/test.pem`.
"""

import base64
import json
from pathlib import Path

from rigs.bundles import imported, run
from rigs.operating import retained

FORMATS = Path(__file__).parent
BUNDLE, KEY = FORMATS / "bundle-1/fleet.tar", FORMATS / "1/test.pem.pub"


def test_bundle_of_format_1_is_shown_and_published_whole(fleet):
    assert "3 of 3: m on all" in run("sign", BUNDLE, "--dry-run").stdout
    result = imported(fleet.broker.url, BUNDLE, "--no-wait", "--trust", KEY, "--admin", KEY)
    assert [(d["action"], d["verified"]) for d in result["documents"]] == [("publish", True)] * 3
    stored = json.loads((FORMATS / "1/retained.json").read_text())
    expected = {
        topic.removeprefix("modeldrop/"): base64.b64decode(payload)
        for topic, payload in stored.items()
        if "/devices/" not in topic
    }
    found = retained(fleet, "#")
    assert found.pop("trust/1") and found.pop("all/settings") and found == expected
