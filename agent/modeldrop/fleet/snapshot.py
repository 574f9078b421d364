"""What the broker's deployments ask of a fleet, for display. Nothing here is obeyed or signed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from modeldrop.fleet.broker.device import Device, Wanted
from modeldrop.fleet.broker.view import UnverifiedDeployment, View
from modeldrop.fleet.deploy.confirm import DeviceState
from modeldrop.fleet.rollout.steps import Steps, rollout_sequence
from modeldrop.fleet.rollout.waves import wave_result, winning_claim
from modeldrop.protocol.deployment import SERVE, Deployment


@dataclass(frozen=True)
class Rollout:
    """One that is `unfinished` (running, or interrupted) or `halted`."""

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


@dataclass(frozen=True)
class Snapshot:
    """A fleet at one moment."""

    devices: dict[str, Device] = field(default_factory=dict)
    rollouts: tuple[Rollout, ...] = ()
    problem: str | None = None
    """Why this may be out of date or incomplete, if it may."""


def snapshot(view: View) -> Snapshot:
    """It shares nothing that changes with the view, so another thread may read it."""
    desired = {model: unverified_by_target(view, model) for model in sorted(view.desired)}
    devices = {
        name: replace(
            device,
            models=dict(device.models),
            unreadable=dict(device.unreadable),
            wanted=dict(_wanted(device, desired)),
        )
        for name, device in sorted(view.devices.items())
    }
    running = tuple(one for newest in desired.values() for one in rollouts(view, newest))
    return Snapshot(devices, running, view.problem)


def unverified_by_target(view: View, model: str) -> dict[str, UnverifiedDeployment]:
    return {seen.deployment.target: seen for seen in view.unverified(model)}


def rollouts(view: View, newest: Mapping[str, UnverifiedDeployment]) -> Iterator[Rollout]:
    for target, steps in Steps.by_target(newest).items():
        every = steps.forward | steps.back
        if not every:
            continue
        last = max(every.values(), key=lambda step: step.rollout.wave if step.rollout else 0)
        assert last.rollout
        halt = steps.halt()
        states = Counter(
            _in_a_wave(device, every[device.name])
            if device.name in every
            else _in_no_wave(device, newest, bool(halt))
            for device in view.addressed(target)
        )
        yield Rollout(
            last.model,
            target,
            halt.version if halt else last.version,
            rollout_sequence(last),
            "halted" if halt else "unfinished",
            last.rollout.waves,
            last.rollout.wave,
            {str(state): count for state, count in sorted(states.items())},
            halt.reason if halt else None,
        )


def _in_no_wave(device: Device, newest: Mapping[str, UnverifiedDeployment], halted: bool) -> str:
    if (seen := winning_claim(device, newest)) and seen.deployment.pin:
        return DeviceState.PINNED
    return (
        DeviceState.UNTOUCHED
        if halted
        else DeviceState.QUEUED
        if device.state == "online"
        else DeviceState.OFFLINE
    )


def _in_a_wave(device: Device, step: Deployment) -> str:
    assert step.rollout
    if not step.rollout.halt:
        return wave_result(device, step, None).state
    report = device.models.get(step.model)
    serves = report.serving.release if report and report.serving else None
    if serves == step.release:
        return DeviceState.ROLLED_BACK
    return DeviceState.WAITING if device.state == "online" else DeviceState.OFFLINE


def _wanted(
    device: Device, desired: Mapping[str, Mapping[str, UnverifiedDeployment]]
) -> Iterator[tuple[str, Wanted]]:
    if device.status is None:
        return  # its groups are not known
    for model, newest in desired.items():
        if seen := winning_claim(device, newest):
            d = seen.deployment
            version, release = (d.version, d.release) if d.action == SERVE else (None, None)
            yield model, Wanted(version, release, d.target, d.sequence, d.pin)
