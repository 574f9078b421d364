"""The Python API."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

from modeldrop.config.keys import load_trusted_keys
from modeldrop.config.loading import load_config
from modeldrop.fleet import commands, sync_bridge
from modeldrop.fleet.admin import audit
from modeldrop.fleet.admin.forget import forget
from modeldrop.fleet.admin.history import Entry, history
from modeldrop.fleet.admin.prune import Pruned, prune
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.broker.view import watch
from modeldrop.fleet.deploy import preflight
from modeldrop.fleet.deploy.confirm import Outcome, Until, Waiting
from modeldrop.fleet.deploy.context import DeployContext, open_context
from modeldrop.fleet.deploy.mode import DeployMode, ModeOptions, PushOptions, read_mode, split_mode
from modeldrop.fleet.deploy.options import (
    ReleaseOptions,
    StrPath,
    checked,
    optional_path,
    read_options,
)
from modeldrop.fleet.deploy.signer import Keys, Signer, load_signing_keys
from modeldrop.fleet.inference import codec
from modeldrop.fleet.inference.codec import Input, Result
from modeldrop.fleet.inference.requester import JobRequester
from modeldrop.fleet.progress import Notice, Notify, ignore
from modeldrop.fleet.promote import promote
from modeldrop.fleet.release.build import ReleaseInputs
from modeldrop.fleet.rollout.run import RolloutOptions, roll_out
from modeldrop.fleet.rollout.waves import parse_waves
from modeldrop.fleet.snapshot import Snapshot, snapshot
from modeldrop.fleet.unpublished import open_base
from modeldrop.protocol.deployment import RolloutPlan
from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.topics import ALL, check_name, check_target, device_target, group_target

Passphrase = str | Callable[[], str | None] | None
Targets = str | Sequence[str]
Waves = str | Sequence[str | int]


class Client:
    """Talks to a fleet through its broker. Threads may share one; close it when done.

    `settings` are keys of the config file, such as `username`, `password_file` or `prefix`. They
    outrank `MODELDROP_*` variables, which outrank the file `config`. It connects on first use.
    Every failure is a `ModeldropError` with a `code`.
    """

    def __init__(
        self, broker: str | None = None, *, config: StrPath | None = None, **settings: Any
    ) -> None:
        self._config = load_config(optional_path(config), {"broker": broker, **settings})
        self._loop_thread = sync_bridge.LoopThread()
        self._resources = contextlib.AsyncExitStack()
        self._requester: JobRequester | None = None
        self._connecting = asyncio.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect. Unfinished calls, in any thread, fail with the code `closed`."""
        self._loop_thread.close(self._resources.aclose)

    def infer(
        self,
        model: str,
        job: Input,
        *,
        device: str | None = None,
        group: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        timeout: float = 30.0,
    ) -> Result:
        """Run one job on a device, or on any member of a group, and wait for its result.

        A job is an array, arrays by input name, or a file as its path or its bytes. `parameters`
        are the request's, such as `sequence_id` or `dequantize`.
        """
        self._loop_thread.check_may_block()
        return sync_bridge.wait(
            self.submit(
                model, job, device=device, group=group, parameters=parameters, timeout=timeout
            )
        )

    def submit(
        self,
        model: str,
        job: Input,
        *,
        device: str | None = None,
        group: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        timeout: float = 30.0,
    ) -> concurrent.futures.Future[Result]:
        """`infer` without the wait. Jobs are sent in order, and any number may be submitted.

        Done-callbacks run one at a time, on a thread from which they may call the client.
        """
        if device is not None and group is None:
            target = device_target(check_name(device, "device"))
        elif group is not None and device is None:
            target = group_target(check_name(group, "group"))
        else:
            raise Rejected(Code.BAD_INPUT, "name either a device or a group")
        check_name(model, "model")
        payload, user = codec.encode(job, parameters or {})
        return self._loop_thread.start(self._request(target, model, payload, user, timeout))

    def push(
        self,
        model: StrPath,
        *variants: StrPath,
        key: Keys = (),
        to: Targets,
        pin: bool = False,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
        **options: Unpack[PushOptions],
    ) -> Outcome:
        """Publish a release to `to`, and wait for its devices.

        `to` is "all", "groups/G" or "devices/D", or a list of groups and devices. `key` is a key's
        file or URI, or a list of them.

        Each argument means what the option of that name does in `modeldrop push`. `options` are
        name, version, annotations, labels, label_offset, mean, std, recipe, samples, params,
        shapes, optimize, encrypt, allow_unencrypted, allow_interface_change, probation,
        probation_jobs, max_latency_ms, max_memory_mib, shadow, shadow_jobs, shadow_share, mirror,
        mirror_dir, spread, dry_run, out, base and outrank. Once the release is published, a
        refusal or a timeout is a `DeploymentError` with the `outcome`.
        """
        mode, rest = split_mode(options)
        inputs, deploy_options = read_options((model, *variants), rest, pin=pin)
        waiting = Waiting(wait, timeout, min_devices)
        name, operation = _resolve_name(
            inputs, rest, lambda ctx: commands.push(ctx, inputs, deploy_options, waiting)
        )
        return self._deploy(name, to, key, passphrase, on_progress, operation, mode, offline=True)

    def rollout(
        self,
        model: StrPath,
        *variants: StrPath,
        key: Keys = (),
        to: Targets,
        waves: Waves = "1,10%,100%",
        max_error_rate: float | None = None,
        max_p99_ms: float | None = None,
        min_jobs: int = 0,
        timeout: float = 300.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
        **options: Unpack[PushOptions],
    ) -> Outcome:
        """`push` in gated waves. Call it again, on any machine, to go on after an interruption.

        A halt, or a wave that has not passed in time, is a `DeploymentError` with the `outcome`.
        """
        mode, rest = split_mode(options)
        inputs, deploy_options = read_options((model, *variants), rest)
        plan = _plan(mode, waves, max_error_rate, max_p99_ms, min_jobs)
        order = RolloutOptions(plan, timeout, min_devices, mode.dry_run)
        name, operation = _resolve_name(
            inputs, rest, lambda ctx: roll_out(ctx, inputs, deploy_options, order)
        )
        return self._deploy(name, to, key, passphrase, on_progress, operation, mode)

    def promote(
        self,
        name: str,
        *,
        key: Keys = (),
        from_: str,
        to: Targets,
        allow_interface_change: bool = False,
        waves: Waves | None = None,
        max_error_rate: float | None = None,
        max_p99_ms: float | None = None,
        min_jobs: int = 0,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
        **options: Unpack[ModeOptions],
    ) -> Outcome:
        """Give `to` the release that the target `from_` has proved: at once, or in `waves`."""
        check_target(from_)
        mode = read_mode(options)
        how: Waiting | RolloutOptions = Waiting(wait, timeout, min_devices)
        if mode.base:
            raise Rejected(Code.BAD_INPUT, "only the broker can show what canaries have proved")
        if waves is not None and wait is None:
            raise Rejected(
                Code.BAD_INPUT, "waves are waited for, so --no-wait does not go with them"
            )
        if waves is not None:
            plan = _plan(mode, waves, max_error_rate, max_p99_ms, min_jobs)
            how = RolloutOptions(plan, timeout, min_devices, mode.dry_run)
        elif min_jobs or (max_error_rate, max_p99_ms) != (None, None):
            raise Rejected(Code.BAD_INPUT, "limits go with --waves")

        async def operation(ctx: DeployContext) -> Outcome:
            return await promote(ctx, from_, allow_interface_change, how)

        return self._deploy(name, to, key, passphrase, on_progress, operation, mode, wide=True)

    def rollback(
        self,
        name: str,
        *,
        key: Keys = (),
        to: Targets,
        version: str | None = None,
        pin: bool = False,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
        **options: Unpack[ModeOptions],
    ) -> Outcome:
        """Go back to the release before the present one, or to an earlier `version`.

        With no `version`, an unfinished rollout is halted instead.
        """
        waiting, mode = Waiting(wait, timeout, min_devices), read_mode(options)
        operation = partial(commands.rollback, version=version, pin=pin, waiting=waiting)
        return self._deploy(name, to, key, passphrase, on_progress, operation, mode)

    def remove(
        self,
        name: str,
        *,
        key: Keys = (),
        to: Targets,
        pin: bool = False,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
        **options: Unpack[ModeOptions],
    ) -> Outcome:
        """Take a model off the target's devices."""
        waiting, mode = Waiting(wait, timeout, min_devices), read_mode(options)
        operation = partial(commands.remove, pin=pin, waiting=waiting)
        return self._deploy(name, to, key, passphrase, on_progress, operation, mode, offline=True)

    def withdraw(
        self,
        name: str,
        *,
        key: Keys = (),
        to: Targets,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
        **options: Unpack[ModeOptions],
    ) -> Outcome:
        """Drop the target's own claim or pin, so that its devices follow their other targets."""
        waiting, mode = Waiting(wait, timeout, min_devices), read_mode(options)
        operation = partial(commands.withdraw, waiting=waiting)
        return self._deploy(name, to, key, passphrase, on_progress, operation, mode, offline=True)

    def status(self) -> dict[str, Device]:
        """Every device that the broker knows, by name. Raises if the listing may be cut short."""

        async def read() -> dict[str, Device]:
            async with (
                connect(self._config) as connection,
                watch(connection, overview=True) as view,
            ):
                view.require_complete()
                return snapshot(view).devices

        return self._loop_thread.run(read())

    def watch(self, *, interval: float = 1.0) -> Generator[Snapshot]:
        """The fleet now, and then every `interval` seconds. It outlasts a lost connection."""

        async def follow() -> AsyncGenerator[Snapshot]:
            async with (
                connect(self._config) as connection,
                watch(connection, overview=True) as view,
            ):
                while True:
                    yield snapshot(view)
                    await asyncio.sleep(interval)
                    if connection.session.link:
                        with contextlib.suppress(Unavailable):  # the snapshot says so
                            await view.catch_up()

        return self._loop_thread.iterate(follow())

    def events(
        self, *, session: str | None = None, on_progress: Notify = ignore
    ) -> Generator[dict[str, Any]]:
        """The records that `modeldrop events` prints, from the first `next` on.

        With a `session`, the broker keeps what happens between two calls that use that name.
        """
        if session is not None:
            check_name(session, "session")
        notice = Notice("note", "listening")
        return self._loop_thread.iterate(
            audit.records(self._config, session, lambda: on_progress(notice))
        )

    def history(self, name: str) -> list[Entry]:
        """What each target has and had of a model. The keys in `trust` verify it."""
        return self._loop_thread.run(history(self._config, check_name(name, "model")))

    def forget(self, device: str) -> list[str]:
        """Clear a retired device's reports and deployments, and return their topics."""
        return self._loop_thread.run(forget(self._config, check_name(device, "device")))

    def prune(self, *, dry_run: bool = False) -> list[Pruned]:
        """Clear the blobs that no deployment, history, running push or device reaches."""
        return self._loop_thread.run(prune(self._config, dry_run=dry_run))

    def _deploy(
        self,
        name: str,
        to: Targets,
        key: Keys,
        passphrase: Passphrase,
        notify: Notify,
        operation: Callable[[DeployContext], Awaitable[Outcome]],
        mode: DeployMode,
        *,
        wide: bool = False,
        offline: bool = False,
    ) -> Outcome:
        get_passphrase = passphrase if callable(passphrase) else lambda: passphrase
        signer = Signer.of(
            load_signing_keys(key, get_passphrase), load_trusted_keys(self._config.trust)
        )

        async def deploy() -> Outcome:
            async with open_context(
                self._config,
                signer,
                to,
                name,
                notify,
                wide=wide,
                mode=mode,
                may_be_offline=offline,
                base=base,
            ) as ctx:
                return await operation(ctx)

        with open_base(mode.base) as base:
            return self._loop_thread.run(deploy())

    async def _request(
        self, target: str, model: str, payload: bytes, user: dict[str, str], timeout_s: float
    ) -> Result:
        async with self._connecting:
            if self._requester is None:
                opening = connect(self._config, for_jobs=True)
                connection = await self._resources.enter_async_context(opening)
                self._requester = JobRequester(connection)
                self._resources.enter_context(connection.handling(self._requester.on_message))
        answer = await self._requester.request(target, model, payload, user, timeout_s)
        return codec.decode(answer.payload, answer.user or {})


def _resolve_name(
    inputs: ReleaseInputs,
    options: ReleaseOptions,
    operation: Callable[[DeployContext], Awaitable[Outcome]],
) -> tuple[str, Callable[[DeployContext], Awaitable[Outcome]]]:
    """The model's name, and `operation` behind a check if that name is only a guess."""
    if (name := options.get("name")) is not None:
        return name, operation

    async def with_name_check(ctx: DeployContext) -> Outcome:
        for one in ctx.each():
            preflight.check_name_is_meant(one)
        return await operation(ctx)

    return preflight.default_name(inputs), with_name_check


def _plan(
    mode: DeployMode,
    waves: Waves,
    max_error_rate: float | None,
    max_p99_ms: float | None,
    min_jobs: int,
) -> RolloutPlan:
    """`in_waves` gives it each of the command's targets in turn."""
    if mode.out or mode.base:
        raise Rejected(
            Code.BAD_INPUT,
            "each wave is signed once the last has passed, so waves cannot go through a file: use "
            "`push --out` for a canary group, and then `promote --out`",
        )
    return checked(
        RolloutPlan,
        target=ALL,
        waves=parse_waves(waves),
        max_error_rate=max_error_rate,
        max_p99_ms=max_p99_ms,
        min_jobs=min_jobs,
    )
