"""Made-up reports, published as a device would, for tests of what shows them."""

import json
import time

HOSTILE = '<img src=x onerror="document.title=1"><script>1</script>\x1b[2J\r\n\u202e[bold]"}\\'


def report(fleet, name, *, text="litert", number=1, seen=None, p50_ms=2.0, wait=True):
    """`text` goes wherever a device may say anything, and `number` wherever it may count."""
    release, hostile = "0" * 64, text != "litert"
    plan = {"variant": text, "runtime": text, "threads": number, "workers": number}
    timing = plan | {"latency_ms": 1e308 if hostile else 1.5, "jobs_per_s": 600}
    tuning = {"objective": text, "basis": text, "timings": [timing], "dropped": {}}
    load = {"release": release, "jobs": number, "p50_ms": p50_ms, "p99_ms": 3 * p50_ms}
    classes = {text: number, f"{text * 9}a": 2, f"{text * 9}b": 2} if hostile else {"cat": number}
    load["histogram"] = {"classes": classes, "empty": 3, "scores": [0] * 9 + [number]}
    serving = {"version": text, "release": release, "target": text, "sequence": number}
    serving |= plan | {"key_id": text, "inputs": [], "outputs": [], "tuning": tuning}
    update = {"sequence": number, "phase": "active"}
    status = {"state": "online", "agent": text, "cpu": {"arch": text, "count": number}}
    health = {"time": seen or time.time(), "interval_s": 300, "ready": True, "temperature_c": 48.5}
    health["models"] = {"m": load, text: load}
    health["spool"] = {"waiting": number, "dropped": 2}
    if hostile:
        tuning["dropped"] = {text: text}
        serving["inputs"] = [{text: float("nan")}]
        update |= dict.fromkeys(("phase", "code", "detail", "version"), text)
        update["progress"] = {"done": number, "total": 0}
        health |= {"problems": [{"code": text, "detail": text * 50}], "throttling": [text]}
        health |= {"temperature_c": -1e308, "disk_free_bytes": number}
    model = {"serving": serving, "update": update}
    for topic, payload in [("status", status), ("health", health), ("models/m", model)]:
        fleet.wire.publish(
            f"modeldrop/devices/{name}/{topic}", json.dumps(payload), retain=True, wait=wait
        )
