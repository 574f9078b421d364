"""A release that is built as `push` builds it, and served by the worker that a device uses."""

import contextlib
import json
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from modeldrop.compiler.sources import default_name
from modeldrop.fleet.inference.codec import Result, decode
from modeldrop.fleet.progress import Notice, Notify
from modeldrop.fleet.release.build import ReleaseInputs, pack
from modeldrop.pool.machine import Machine
from modeldrop.pool.process import Worker
from modeldrop.protocol.chains import second_model
from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.worker import ipc

_JOB_TIMEOUT_S = 600.0
_MAX_THREADS = 4


class LocalModel:
    """Owns one worker, which it replaces if a job ends it."""

    def __init__(self, load: ipc.Load) -> None:
        self.recipe: dict[str, Any] = load["recipe"]
        self.labels: list[str | None] | None = None
        if load["labels"]:
            self.labels = json.loads(Path(load["labels"]).read_bytes())
        self._load = load
        self._worker: Worker | None = None

    async def answer(self, name: str, payload: bytes, parameters: Mapping[str, str]) -> Result:
        """Raises the error that a device would send."""
        if not (self._worker and self._worker.alive):
            await self.close()
            self._worker = await Worker.start(self._load)
        name = name.encode(errors="replace").decode()
        job = ipc.JobInfo(name, time.monotonic(), properties=dict(parameters))
        meta, body = await self._worker.call(ipc.Kind.JOB, job, payload, timeout_s=_JOB_TIMEOUT_S)
        if meta.crops:
            body = body[: len(body) - meta.crops.picture_bytes]
        return decode(body, {ipc.HEADER_LENGTH: str(meta[0] or len(body))})

    async def close(self) -> None:
        if self._worker:
            await self._worker.stop()


@contextlib.asynccontextmanager
async def local_model(inputs: ReleaseInputs, notify: Notify) -> AsyncIterator[LocalModel]:
    machine, name = (
        Machine.detect(),
        default_name(inputs.models[0]).encode(errors="replace").decode(),
    )
    with tempfile.TemporaryDirectory(prefix="modeldrop-") as folder:
        built = await pack(
            inputs, name, [machine.platform], Path(folder), notify, for_devices=False
        )
        if not built.loads:
            why = built.release.variants[0].obstacle(machine.platform)
            raise Unavailable(Code.RUNTIME_MISSING, f"the model cannot run here: {why}")
        load = next(iter(built.loads.values())).copy()
        load["model_version"], load["release"] = built.release.version, built.digest
        load["device"], load["threads"] = "local", min(machine.cpus, _MAX_THREADS)
        model = LocalModel(load)
        if second := second_model(model.recipe):
            notify(Notice("note", f"[then] runs only on a device: no box is given to {second}"))
        try:
            yield model
        finally:
            await model.close()
