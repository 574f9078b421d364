"""Admins' requests: the log, a restart, and the doctor's findings."""

import asyncio
import contextlib
import itertools
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from modeldrop.aio import Slot
from modeldrop.device.daemon import Daemon
from modeldrop.device.management.log_ring import LogRing
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.management import (
    DOCTOR,
    LOGS,
    RESTART,
    AdminRequest,
    AdminResponse,
    request_address,
)
from modeldrop.protocol.topics import Topics
from modeldrop.protocol.trust import Admins

_MAX_AT_ONCE = 4
"""A further request ends the oldest, whose sender has most likely gone."""
_PART_BYTES = 32 * 1024
_FOLLOW_POLL_S = 0.25
_DOCTOR_S = 180.0


class Requests:
    """Owns the nonce. Each accepted request changes it, and so does each start."""

    def __init__(
        self,
        daemon: Daemon,
        state_dir: Path,
        ring: LogRing,
        check_start: Callable[[], None],
        restart: Callable[[], None],
    ) -> None:
        self._check_start = check_start
        self.nonce = secrets.token_hex(16)
        self._daemon, self._state_dir, self._ring, self._restart = daemon, state_dir, ring, restart
        self._device, self._topics = daemon.host.device, Topics(daemon.host.config.prefix)
        self._slots = [Slot() for _ in range(_MAX_AT_ONCE)]
        self._turns = itertools.cycle(self._slots)
        self._doctor_turn = asyncio.Lock()
        daemon.updates.subscribe([self._topics.request(self._device, "+")])

    def arrived(self, request_id: str, envelope: bytes, admins: Admins) -> None:
        """Raises unless it is genuine and new."""
        signed = admins.verify(AdminRequest, envelope, request_address(self._device, request_id))
        request = signed.document
        if request.nonce != self.nonce:
            raise Rejected(Code.STALE, "its nonce has been used, or is from before a restart")
        if request.action not in (LOGS, RESTART, DOCTOR):
            raise Rejected(Code.UNSUPPORTED, f"this modeldrop lacks {request.action!r}: upgrade it")
        self.nonce = secrets.token_hex(16)
        self._daemon.presence.status.changed()
        if not request.after:
            signers = ", ".join(signed.signers)
            self._daemon.events.managed("request", f"{signers} asked for {request.action}")
        slot = next((slot for slot in self._slots if slot.key is None), None) or next(self._turns)
        slot.start(lambda: self._answer(request, slot), request_id)

    def refuse(self, request_id: str, error: ModeldropError) -> None:
        response = AdminResponse(code=error.code, error=error.message[:2000])
        topic = self._topics.response(self._device, request_id)
        self._daemon.updates.publish(topic, response.encode())

    async def stop(self) -> None:
        for slot in self._slots:
            await slot.clear()

    async def _answer(self, request: AdminRequest, slot: Slot) -> None:
        topic, parts = self._topics.response(self._device, request.id), itertools.count()
        config = self._daemon.host.config
        part_bytes = min(_PART_BYTES, (config.max_packet_bytes or 2 * _PART_BYTES) // 2)

        async def send(lines: Sequence[str], last: bool, cursor: str = "") -> None:
            batches = _batches(lines, part_bytes)
            for batch in batches:
                is_final = batch is batches[-1]
                response = AdminResponse(
                    part=next(parts),
                    last=last and is_final,
                    lines=tuple(batch),
                    cursor=cursor if is_final else "",
                )
                await self._daemon.updates.send(topic, response.encode(), retain=False)

        try:
            if request.action == RESTART:
                self._check_start()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(send((), last=True), 5)
                self._restart()
            elif request.action == DOCTOR:
                await send((), last=False)
                await send(await self._doctor(), last=True)
            else:
                ends = time.monotonic() + request.follow_s
                lines, cursor = self._ring.after(request.after)
                await send(lines, not request.follow_s, cursor)
                is_due = not request.follow_s
                while not is_due:
                    await asyncio.sleep(_FOLLOW_POLL_S)
                    lines, cursor = self._ring.after(cursor)
                    is_due = time.monotonic() > ends
                    if lines or is_due:
                        await send(lines, is_due, cursor)
        except ModeldropError as error:
            self.refuse(request.id, error)
        slot.key = None

    async def _doctor(self) -> list[str]:
        """In a child, since it loads the runtimes."""
        own = {"device": self._device, "state_dir": self._state_dir}
        config = self._daemon.host.config.model_copy(update=own).model_dump_json().encode()
        command, pipe = [sys.executable, "-P", "-m", "modeldrop.tools.doctor"], subprocess.PIPE
        async with self._doctor_turn:
            try:
                child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
            except OSError as error:
                raise Unavailable(Code.OVERLOADED, f"the doctor cannot start: {error}") from None
            try:
                output, errors = await asyncio.to_thread(child.communicate, config, _DOCTOR_S)
            except subprocess.TimeoutExpired:
                raise Unavailable(Code.TIMEOUT, f"the doctor took over {_DOCTOR_S:g} s") from None
            finally:
                child.kill()
                await asyncio.to_thread(child.wait)
        if not output:
            last = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise Unavailable(Code.WORKER_CRASHED, f"the doctor ended with no finding: {last}")
        return output.decode(errors="replace").splitlines()


def _batches(lines: Sequence[str], max_bytes: int) -> list[list[str]]:
    batches: list[list[str]] = [[]]
    size = 0
    for line in lines:
        size += len(line.encode(errors="replace"))
        if size > max_bytes and batches[-1]:
            batches.append([])
            size = len(line.encode(errors="replace"))
        batches[-1].append(line)
    return batches
