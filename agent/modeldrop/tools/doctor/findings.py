"""The outcome of one check."""

from typing import Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

Verdict = Literal["ok", "unproved", "warning", "failed"]


class Finding(NamedTuple):
    check: str
    verdict: Verdict
    detail: str
    remedy: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", detail)


def unproved(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, "unproved", detail, remedy)


def warning(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, "warning", detail, remedy)


def failed(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, "failed", detail, remedy)


def from_json(line: str) -> Finding:
    """A line from a device, which may be of any later version, or hostile."""
    try:
        return TypeAdapter(Finding).validate_json(line)
    except ValidationError:
        return failed("answer", f"cannot read: {line[:200]}", "use the device's modeldrop version")


def size(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{round(count / (1 << shift), 1):g} {unit}"
    return f"{count} bytes"
