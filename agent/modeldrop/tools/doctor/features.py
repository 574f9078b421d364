"""Findings on the parts of MQTT that a broker may leave out."""

from modeldrop.config.settings import Config
from modeldrop.tools.doctor.findings import Finding, Verdict, ok, unproved, warning
from modeldrop.transport.features import EXACT_ONLY, NO_RETAINED, NO_SHARED, Retention

_UNTRIED = (
    "with no message to itself, the device cannot try them",
    "let it read and write its `infer/_probe` topic",
)


def lacking(check: str, message: str, verdict: Verdict = "failed") -> Finding:
    """`message` is what the broker lacks, a colon, and the remedy."""
    detail, _, remedy = message.partition(": ")
    return Finding(check, verdict, detail, remedy)


def check_sharing(works: bool | None) -> Finding:
    if works is None:
        return unproved("sharing", *_UNTRIED)
    if works:
        return ok("sharing", "shared subscriptions work, which group jobs need")
    return lacking("sharing", NO_SHARED, "warning")


def check_retention(found: Retention | None, config: Config) -> Finding:
    if found is None:
        return unproved("retained", *_UNTRIED)
    if found is Retention.NONE:
        return lacking("retained", NO_RETAINED)
    if found is Retention.ALL:
        return ok("retained", "retained messages come for exact topics and for wildcards")
    if config.models:
        return ok("retained", f"{EXACT_ONLY}, and the config names the models")
    return warning(
        "retained",
        f"{EXACT_ONLY}, so this device finds its models by the list that `push` keeps",
        "name `devices` in operators' configs, for status and rollouts; on devices or operators "
        "that run modeldrop 0.1.0, name `models` too",
    )
