"""Write docs/schemas and the update diagram from the code. A test fails while they are stale."""

import json
import re
from collections import defaultdict
from pathlib import Path

from modeldrop.protocol import (
    deployment,
    jobs,
    management,
    model_list,
    release,
    signing,
    status,
    trust,
)
from modeldrop.protocol.phases import TRANSITIONS

DOCS = Path(__file__).resolve().parents[1] / "docs"
MESSAGES = {
    "request": jobs.Request,
    "result": jobs.Result,
    "error": jobs.Error,
    "status": status.Status,
    "health": status.Health,
    "model": status.ModelStatus,
    "event": status.Event,
    "envelope": signing.Envelope,
    "deployment": deployment.Deployment,
    "model-list": model_list.ModelList,
    "lease": deployment.Lease,
    "release": release.Release,
    "trust": trust.FleetKeys,
    "settings": management.Settings,
    "admin-request": management.AdminRequest,
    "admin-response": management.AdminResponse,
}
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def diagram() -> str:
    arrows = defaultdict(list)
    for (before, trigger), after in TRANSITIONS.items():
        if before != after:
            arrows[before, after].append(trigger)
    lines = [f"    {a} --> {b}: {', '.join(why)}\n" for (a, b), why in arrows.items()]
    return "".join(["stateDiagram-v2\n    [*] --> fetching: a deployment wins\n", *lines])


def generated() -> dict[Path, str]:
    files = {}
    for name, message in MESSAGES.items():
        schema = _DIALECT | message.model_json_schema()
        # Code that was generated from the published schemas knows this type by its first name.
        text = json.dumps(schema, indent=1).replace("ReleaseRef", "Past")
        files[DOCS / "schemas" / f"{name}.json"] = text + "\n"
    page = DOCS / "architecture.md"
    files[page] = re.sub(r"stateDiagram-v2\n[^`]*", diagram(), page.read_text())
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
