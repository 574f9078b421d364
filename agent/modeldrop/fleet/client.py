"""The Python API. Its work runs on an event loop in a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from modeldrop.config.loading import load_config
from modeldrop.fleet import deploying, requests
from modeldrop.fleet.asking import Asker
from modeldrop.fleet.connection import connect
from modeldrop.fleet.deploying import Desk, Terms
from modeldrop.fleet.outcome import Outcome, Until, Waiting
from modeldrop.fleet.packing import Contents
from modeldrop.fleet.progress import Notify, ignore
from modeldrop.fleet.pruning import Pruned, prune
from modeldrop.fleet.requests import Input, Result
from modeldrop.fleet.signer import Signer
from modeldrop.fleet.view import Device, watch
from modeldrop.protocol.deployment import Gates
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import first_problem
from modeldrop.protocol.topics import check_name, device_target, group_target

T = TypeVar("T")
StrPath = str | os.PathLike[str]
Passphrase = str | Callable[[], str | None] | None


class Client:
    """Talks to a fleet through its broker. Threads may share one; close it when done.

    `settings` are keys of the config file, such as `username`, `password_file` or `prefix`. They
    outrank `MODELDROP_*` variables, which outrank the file `config`. It connects on first use.
    Every failure is a `ModeldropError` with a `code`.
    """

    def __init__(
        self, broker: str | None = None, *, config: StrPath | None = None, **settings: Any
    ) -> None:
        self._config = load_config(_path(config), {"broker": broker, **settings})
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="modeldrop", daemon=True
        )
        self._thread.start()
        self._resources = contextlib.AsyncExitStack()
        self._asker: Asker | None = None
        self._connecting = asyncio.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel what is unfinished, and disconnect."""
        if not self._loop.is_closed():
            self._run(self._shut())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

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
        return self.submit(
            model, job, device=device, group=group, parameters=parameters, timeout=timeout
        ).result()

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
        """`infer` without the wait. Jobs are sent in order, and any number may be submitted."""
        if device is not None and group is None:
            target = device_target(check_name(device, "device"))
        elif group is not None and device is None:
            target = group_target(check_name(group, "group"))
        else:
            raise Rejected(Code.BAD_INPUT, "name either a device or a group")
        check_name(model, "model")
        payload, user = requests.encode(job, parameters or {})
        return self._start(self._ask(target, model, payload, user, timeout))

    def push(
        self,
        model: StrPath,
        *variants: StrPath,
        key: StrPath,
        to: str,
        name: str | None = None,
        version: str | None = None,
        labels: StrPath | None = None,
        label_offset: int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        recipe: StrPath | None = None,
        samples: Sequence[StrPath | tuple[StrPath, str | None]] = (),
        params: StrPath | None = None,
        optimize: bool = False,
        pin: bool = False,
        allow_interface_change: bool = False,
        probation: float = 60.0,
        probation_jobs: int = 3,
        max_latency_ms: float | None = None,
        max_memory_mib: float | None = None,
        shadow: float | None = None,
        shadow_jobs: int = 50,
        shadow_share: float = 0.25,
        annotations: Mapping[str, str] | None = None,
        mirror: str | None = None,
        mirror_dir: StrPath | None = None,
        spread: float = 0.0,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
    ) -> Outcome:
        """Publish a release to `to` ("all", "groups/G" or "devices/D"), and wait for its devices.

        Each argument means what the option of that name does in `modeldrop push`. Once the
        release is published, a refusal or a timeout is a `DeploymentError` with the `outcome`.
        """
        pairs = (sample if isinstance(sample, tuple) else (sample, None) for sample in samples)
        contents = Contents(
            [Path(path) for path in (model, *variants)],
            version,
            _path(labels),
            label_offset,
            [mean] if isinstance(mean, int | float) else mean,
            [std] if isinstance(std, int | float) else std,
            _path(recipe),
            [(Path(path), label) for path, label in pairs],
            _path(params),
            optimize,
        )
        shadowing = {"agreement": shadow, "jobs": shadow_jobs, "share": shadow_share}
        gates = make_gates(
            probation_s=probation,
            probation_jobs=probation_jobs,
            max_latency_ms=max_latency_ms,
            max_memory_mib=max_memory_mib,
            shadow=None if shadow is None else shadowing,
        )
        terms = Terms(
            gates, pin, allow_interface_change, annotations or {}, mirror, _path(mirror_dir), spread
        )

        async def push(work: Desk) -> Outcome:
            if name is None:
                deploying.check_name_is_meant(work)
            return await deploying.push(work, contents, terms, Waiting(wait, timeout, min_devices))

        chosen = deploying.default_name(contents) if name is None else name
        return self._deploy(chosen, to, key, passphrase, on_progress, push)

    def rollback(
        self,
        name: str,
        *,
        key: StrPath,
        to: str,
        version: str | None = None,
        pin: bool = False,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
    ) -> Outcome:
        """Go back to the release before the present one, or to an earlier `version`."""
        waiting = Waiting(wait, timeout, min_devices)
        return self._deploy(
            name,
            to,
            key,
            passphrase,
            on_progress,
            lambda w: deploying.rollback(w, version, pin, waiting),
        )

    def remove(
        self,
        name: str,
        *,
        key: StrPath,
        to: str,
        pin: bool = False,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
    ) -> Outcome:
        """Take a model off the target's devices."""
        waiting = Waiting(wait, timeout, min_devices)
        return self._deploy(
            name, to, key, passphrase, on_progress, lambda w: deploying.remove(w, pin, waiting)
        )

    def withdraw(
        self,
        name: str,
        *,
        key: StrPath,
        to: str,
        wait: Until | None = "serving",
        timeout: float = 120.0,
        min_devices: int = 1,
        passphrase: Passphrase = None,
        on_progress: Notify = ignore,
    ) -> Outcome:
        """Drop the target's own claim or pin, so that its devices follow their other targets."""
        waiting = Waiting(wait, timeout, min_devices)
        return self._deploy(
            name, to, key, passphrase, on_progress, lambda w: deploying.withdraw(w, waiting)
        )

    def status(self) -> dict[str, Device]:
        """Every device that the broker knows, by name. Raises if the listing may be cut short."""

        async def read() -> dict[str, Device]:
            async with connect(self._config) as connection, watch(connection) as view:
                view.require_whole()
                return dict(sorted(view.devices.items()))

        return self._run(read())

    def prune(self, *, dry_run: bool = False) -> list[Pruned]:
        """Clear the blobs that no deployment, history, running push or device reaches."""
        return self._run(prune(self._config, dry_run=dry_run))

    def _deploy(
        self,
        name: str,
        target: str,
        key: StrPath,
        passphrase: Passphrase,
        notify: Notify,
        act: Callable[[Desk], Awaitable[T]],
    ) -> T:
        ask = passphrase if callable(passphrase) else lambda: passphrase
        signer = Signer.load(Path(key), ask, self._config.trust)

        async def deploy() -> T:
            async with deploying.desk(self._config, signer, target, name, notify) as work:
                return await act(work)

        return self._run(deploy())

    async def _ask(
        self, target: str, model: str, payload: bytes, user: dict[str, str], timeout_s: float
    ) -> Result:
        async with self._connecting:
            if self._asker is None:
                opening = connect(self._config, for_jobs=True)
                connection = await self._resources.enter_async_context(opening)
                self._asker = Asker(connection)
                self._resources.enter_context(connection.handling(self._asker.absorb))
        answer = await self._asker.ask(target, model, payload, user, timeout_s)
        return requests.decode(answer.payload, answer.user or {})

    async def _shut(self) -> None:
        await self._resources.aclose()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self._loop.is_closed():
            work.close()
            raise RuntimeError("the client is closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._start(work)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise
        except OSError as error:
            raise Rejected(Code.BAD_INPUT, f"{error.filename}: {error.strerror}") from error


def make_gates(**fields: Any) -> Gates:
    try:
        return Gates.model_validate(fields)
    except ValidationError as error:
        raise Rejected(Code.BAD_INPUT, first_problem(error)) from None


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
