"""Who goes in which wave of a rollout, and whether a device has passed. No I/O."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.deploy.confirm import (
    DeviceOutcome,
    DeviceState,
    away,
    device_outcome,
    kept_by,
    untrusting,
)
from modeldrop.fleet.deploy.draft import failed_releases
from modeldrop.fleet.deploy.signer import Signer
from modeldrop.protocol.deployment import (
    MAX_HISTORY,
    Claim,
    Deployment,
    R,
    ReleaseRef,
    RolloutPlan,
    winner,
)
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import digest_of
from modeldrop.protocol.status import ModelHealth, ModelStatus
from modeldrop.protocol.topics import device_target

_EVERYONE = "100%"
_MAX_WAVES = 32
_WAVE = re.compile(r"[0-9]{1,9}|[0-9]{1,3}(\.[0-9]{1,6})?%")


def parse_waves(waves: str | Sequence[str | int]) -> tuple[str, ...]:
    """Each wave says how many devices have the release once it ends. The last is always all."""
    given = waves.split(",") if isinstance(waves, str) else waves
    words, last = [str(word).strip() for word in given], {True: Fraction(), False: Fraction()}
    for number, word in enumerate(words, 1):
        share = word.endswith("%")
        size = Fraction(word.removesuffix("%")) if _WAVE.fullmatch(word) else Fraction()
        if not size or (share and size > 100):
            raise Rejected(
                Code.BAD_INPUT,
                f"{word!r} is not a wave: give a number of devices or a share, as in 1,10%,100%",
            )
        if size <= last[share] or last[True] == 100 or number > _MAX_WAVES:
            raise Rejected(
                Code.BAD_INPUT,
                f"wave {word} adds no device: a wave counts those before it too, so each must be "
                f"larger than the last, and there may be {_MAX_WAVES}",
            )
        last[share] = size
    return tuple(words if last[True] == 100 else [*words, _EVERYONE])


def wave_size(wave: str, devices: int) -> int:
    if wave.endswith("%"):
        return math.ceil(Fraction(wave[:-1]) * devices / 100)
    return min(int(wave), devices)


def wave_order(devices: Iterable[Device], version: str | None) -> list[Device]:
    """The order in which devices join waves.

    It is the same on every operator's machine, differs for each version, and puts one device of
    each kind of CPU early.
    """
    shuffled = sorted(devices, key=lambda d: digest_of(f"{version} {d.name}".encode()))
    before, places = Counter[object](), {}
    for device in shuffled:
        cpu = device.status.cpu if device.status else None
        kind = cpu and (cpu.arch, cpu.model)
        places[device.name] = before[kind]
        before[kind] += 1
    return sorted(shuffled, key=lambda device: places[device.name])


def winning_claim(device: Device, claims: Mapping[str, R]) -> R | None:
    targets = device.targets
    return winner((claims[target] for target in targets if target in claims), targets)


def rollback_history(
    device: Device, model: str, claims: Mapping[str, Claim]
) -> tuple[ReleaseRef, ...]:
    """What the device is to have if the rollout halts, and the history behind that."""
    claim, refused = winning_claim(device, claims), failed_releases([device], model)
    releases = claim.deployment.proved_releases() if claim else ()
    return tuple(past for past in releases if past.release not in refused)[:MAX_HISTORY]


def eligibility(
    device: Device, final_deployment: Deployment, claims: Mapping[str, Claim], signer: Signer
) -> DeviceOutcome:
    """Where a device stands that is in no wave yet. Only a `queued` one may join."""
    name, claim = device.name, winning_claim(device, claims)
    report = device.models.get(final_deployment.model) or ModelStatus()
    if claim and (claim.deployment.pin or claim.deployment.sequence > final_deployment.sequence):
        return kept_by(device, claim.deployment)
    if (
        own := claims.get(device_target(name))
    ) and own.deployment.sequence > final_deployment.sequence:
        return DeviceOutcome(
            name, DeviceState.OUTRANKED, detail="its part in the rollout was withdrawn"
        )
    distrust = untrusting(device, signer.ids)
    if absence := away(device, final_deployment.model):
        return replace(distrust, state=DeviceState.OFFLINE) if distrust else absence
    if report.update and report.update.pin:
        return DeviceOutcome(name, DeviceState.PINNED, detail=f"{report.update.target} is pinned")
    if distrust:
        return replace(distrust, state=DeviceState.SKIPPED)
    if serving := report.serving:
        unknown = claim is None or (
            serving.key_id not in signer.trusted and serving.sequence > claim.deployment.sequence
        )
        if unknown:
            why = (
                f"no deployment under your keys stands for its version {serving.version}, so a "
                "halt could not bring that back (if the broker lost it, push it again; if another "
                "key signed it, name that with --trust)"
            )
            return DeviceOutcome(name, DeviceState.BLOCKED, detail=why)
    return DeviceOutcome(name, DeviceState.QUEUED)


def wave_result(device: Device, step: Deployment, key_ids: tuple[str, ...] | None) -> DeviceOutcome:
    """Where a device stands that was given the release. `done` is past every gate."""
    plan = step.rollout
    assert plan
    outcome = replace(device_outcome(device, step, key_ids, "active"), wave=plan.wave)
    if outcome.state != DeviceState.DONE:
        return outcome
    if device.state != "online" or not device.health:
        return replace(outcome, state=DeviceState.OFFLINE, detail=None)
    if plan.max_error_rate is None and plan.max_p99_ms is None and not plan.min_jobs:
        return outcome
    health = device.health.models.get(step.model)
    if not health or health.release != step.release or health.on_probation:
        return replace(outcome, state=DeviceState.WAITING, detail="its health is due")
    if health.release_jobs < plan.min_jobs:
        jobs = f"it has had {health.release_jobs} of {plan.min_jobs} jobs"
        return replace(outcome, state=DeviceState.WAITING, detail=jobs)
    if why := _exceeded_limit(health, plan):
        return replace(outcome, state=DeviceState.FAILED, code=Code.OVER_BUDGET, detail=why)
    return (
        outcome if health.release_jobs else replace(outcome, detail="no job has tried the limits")
    )


def _exceeded_limit(health: ModelHealth, plan: RolloutPlan) -> str | None:
    jobs, errors, rate = health.release_jobs, health.release_errors, plan.max_error_rate
    if rate is not None and errors > Fraction(str(rate)) * jobs:
        return f"{errors} of {jobs} jobs ended in an error, and the limit is {100 * rate:g}%"
    if plan.max_p99_ms and health.p99_ms and health.p99_ms > plan.max_p99_ms:
        return f"its p99 is {health.p99_ms:g} ms, and the limit is {plan.max_p99_ms:g} ms"
    return None
