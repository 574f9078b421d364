"""Where each rollout stands, for display. It is read from deployments that are not verified."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import UnverifiedDeployment, View
from modeldrop.fleet.deploy.confirm import DeviceOutcome, DeviceState, device_outcome
from modeldrop.fleet.rollout.steps import Steps, rollout_sequence
from modeldrop.fleet.rollout.waves import wave_result, winning_claim
from modeldrop.protocol.deployment import SERVE, Deployment
from modeldrop.protocol.errors import Code

Newest = Mapping[str, UnverifiedDeployment]
"""One model's deployments, by target."""


@dataclass(frozen=True)
class Rollout:
    """Its `state` is `unfinished`, `halted` or `finished`."""

    model: str
    target: str
    version: str | None
    sequence: int
    state: str
    waves: tuple[str, ...]
    wave: int
    devices: dict[str, int]
    """How many of the target's devices are in each state."""
    reason: str | None = None
    interrupted: bool = False
    """It has more to do, and no command is doing it."""
    members: dict[str, str] = field(default_factory=dict, repr=False)
    """The state of each of the target's devices."""

    @property
    def activity(self) -> str:
        """`running`, `interrupted`, `halted` or `finished`."""
        if self.interrupted:
            return "interrupted"
        return "running" if self.state == "unfinished" else self.state


def rollouts(view: View, newest: Newest, devices: Mapping[str, Device]) -> Iterator[Rollout]:
    """`devices` know what is wanted of them."""
    under_way = {t: s for t, s in Steps.by_target(newest).items() if s.forward or s.back}
    for target, seen in newest.items():
        last = seen.deployment
        if last.rollout and not last.is_step and last.action == SERVE and target not in under_way:
            members = {d.name: _after(devices[d.name], last) for d in view.addressed(target)}
            # Once every device has moved on, it is history.
            if set(members.values()) - {DeviceState.OUTRANKED}:
                waves = last.rollout.waves
                about = (last.model, target, last.version, last.sequence, "finished", waves)
                yield Rollout(*about, len(waves), _counts(members), members=members)
    for target, steps in under_way.items():
        every, halt = steps.forward | steps.back, steps.halt()
        last = max(every.values(), key=lambda step: step.rollout.wave if step.rollout else 0)
        assert last.rollout
        keys = _signers(every, devices, last.model)
        members = {
            d.name: _in_a_wave(devices[d.name], every[d.name])
            if d.name in every
            else _in_no_wave(d, newest, keys, bool(halt))
            for d in view.addressed(target)
        }
        yield Rollout(
            last.model,
            target,
            halt.version if halt else last.version,
            rollout_sequence(last),
            "halted" if halt else "unfinished",
            last.rollout.waves,
            last.rollout.wave,
            _counts(members),
            halt.reason if halt else None,
            _is_interrupted(view, steps, members),
            members,
        )


def is_whole(view: View) -> bool:
    """Whether it has all leases, keys and settings. An older ACL may deny those topics."""
    return not view.problem and view.connection.topics.pending("+", "+") in view.filters


def _is_interrupted(view: View, steps: Steps, members: Mapping[str, str]) -> bool:
    if not ((step := steps.any_forward()) and step.release):
        return False
    if not is_whole(view):
        # Leases may be missing from the listing. A command would have begun the next wave.
        return DeviceState.WAITING not in members.values()
    return not view.is_rolling_out(step.model, step.release)


def _counts(members: Mapping[str, str]) -> dict[str, int]:
    return {str(state): count for state, count in sorted(Counter(members.values()).items())}


def _signers(
    steps: Mapping[str, Deployment], devices: Mapping[str, Device], model: str
) -> set[str]:
    given = (
        (step, devices[name].wanted.get(model)) for name, step in steps.items() if name in devices
    )
    return {key for step, w in given if w and w.target == step.target for key in w.keys}


def _in_no_wave(device: Device, newest: Newest, keys: set[str], halted: bool) -> str:
    if (seen := winning_claim(device, newest)) and seen.deployment.pin:
        return DeviceState.PINNED
    trusted = device.status.keys if device.status else ()
    if keys and trusted and keys.isdisjoint(trusted):
        return DeviceState.SKIPPED
    if halted:
        return DeviceState.UNTOUCHED
    return DeviceState.QUEUED if device.state == "online" else DeviceState.OFFLINE


def _in_a_wave(device: Device, step: Deployment) -> str:
    assert step.rollout
    if not step.rollout.halt:
        return _shown_state(wave_result(device, step, None), device, step.model)
    report = device.models.get(step.model)
    serves = report.serving.release if report and report.serving else None
    if serves == step.release:
        return DeviceState.ROLLED_BACK
    return DeviceState.WAITING if device.state == "online" else DeviceState.OFFLINE


def _after(device: Device, deployment: Deployment) -> str:
    wanted = device.wanted.get(deployment.model)
    if wanted and wanted.release != deployment.release:
        return DeviceState.PINNED if wanted.pin else DeviceState.OUTRANKED
    outcome = device_outcome(device, deployment, None, "serving")
    return _shown_state(outcome, device, deployment.model)


def _shown_state(outcome: DeviceOutcome, device: Device, model: str) -> str:
    if outcome.code == Code.UPDATE_HELD and device.state == "online":
        return "held"
    if outcome.state == DeviceState.WAITING:
        codes = {finding.code for finding in device.assess().findings if finding.model == model}
        if Code.UNTRUSTED_KEY in codes:
            return DeviceState.SKIPPED
    return outcome.state
