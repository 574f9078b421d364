"""One reader process, seen from its parent. It parses a camera's bytes, so it may say anything."""

import asyncio
import contextlib
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import Any

from pydantic import TypeAdapter

from modeldrop.aio import uninterrupted
from modeldrop.config.settings import Limits
from modeldrop.config.sources import Address
from modeldrop.pool.launch import Child, launch
from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.protocol.text import printable
from modeldrop.reader import messages
from modeldrop.reader.messages import Alive, Failed, Kind, Opened, Picture, Sound
from modeldrop.worker.ipc import HEADER

Message = Alive | Opened | Picture | Sound

_TYPES = {
    Kind.ALIVE: Alive,
    Kind.OPENED: Opened,
    Kind.PICTURE: Picture,
    Kind.SOUND: Sound,
    Kind.FAILED: Failed,
}
_READERS: dict[int, TypeAdapter[Any]] = {
    kind: TypeAdapter(meta, config={"allow_inf_nan": False}) for kind, meta in _TYPES.items()
}
_MAX_META_BYTES = 1 << 16
_MAX_RATE = 384_000
_MIN_OPEN_S = 10.0


class Reader:
    """Make one with `started`. `receive` raises when the source or the reader fails."""

    def __init__(self, child: Child, limits: Limits) -> None:
        self._child, self._socket, self._limits = child, child.socket, limits
        self._socket.setblocking(False)
        self._loop, self._buffer = asyncio.get_running_loop(), memoryview(bytearray(1024))
        self._max_body_bytes = max(3 * limits.max_picture_pixels + 1024, limits.max_job_bytes)
        self._timeout_s, self._silence = limits.load_timeout_s, "its reader did not start"
        self._is_open = False

    def send(self, kind: Kind, meta: Any) -> None:
        # Requests are few and small. If the reader has ended or hangs, `receive` says so.
        with contextlib.suppress(OSError):
            self._socket.send(messages.head(kind, meta))

    async def receive(self) -> tuple[Message, bytes]:
        try:
            async with asyncio.timeout(self._timeout_s):
                message, body = await self._receive()
        except TimeoutError:
            why = f"{self._silence} for {self._timeout_s:g} s"
            raise Unavailable(Code.SOURCE_UNAVAILABLE, why) from None
        except (EOFError, OSError):
            raise Unavailable(Code.WORKER_CRASHED, await self._explain_exit()) from None
        except (KeyError, ValueError):
            raise Unavailable(Code.WORKER_CRASHED, "its reader sent a malformed message") from None
        if isinstance(message, Failed):
            code = Code.__members__.get(message.code.upper(), Code.SOURCE_UNAVAILABLE)
            raise Unavailable(code, printable(message.why[:500]))
        self._is_open |= isinstance(message, Opened)
        self._timeout_s, self._silence = self._limits.source_timeout_s, "it has sent nothing"
        if not self._is_open:
            self._timeout_s, self._silence = max(self._timeout_s, _MIN_OPEN_S), "it gave no answer"
        return message, body

    async def _receive(self) -> tuple[Message | Failed, bytes]:
        kind, meta_bytes, body_bytes = HEADER.unpack(await self._read(HEADER.size))
        if meta_bytes > _MAX_META_BYTES or body_bytes > self._max_body_bytes:
            raise ValueError
        message = _READERS[kind].validate_json(await self._read(meta_bytes))
        if isinstance(message, Sound) and (body_bytes % 2 or not 0 < message.rate <= _MAX_RATE):
            raise ValueError
        return message, await self._read(body_bytes)

    async def _read(self, size: int) -> bytes:
        if size > len(self._buffer):
            self._buffer = memoryview(bytearray(size))
        filled = 0
        while filled < size:
            if not (
                count := await self._loop.sock_recv_into(self._socket, self._buffer[filled:size])
            ):
                raise EOFError
            filled += count
        return bytes(self._buffer[:size])

    async def _explain_exit(self) -> str:
        process = self._child.process
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, 1.0)
        status = process.poll() or 0
        return f"its reader {f'died of {signal.strsignal(-status)}' if status < 0 else 'ended'}"


@contextlib.asynccontextmanager
async def started(address: Address, limits: Limits, secrets: list[str]) -> AsyncIterator[Reader]:
    try:
        child = launch(sys.executable, (), background=False, module="modeldrop.reader")
    except OSError as error:
        raise Unavailable(Code.SOURCE_UNAVAILABLE, f"its reader cannot start: {error}") from None
    try:
        reader = Reader(child, limits)
        request = messages.Open(
            kind=address.kind,
            place=address.place,
            options=address.options,
            max_pixels=limits.max_picture_pixels,
            max_file_bytes=limits.max_job_bytes,
            secrets=secrets,
        )
        reader.send(Kind.OPEN, request)
        yield reader
    finally:
        await uninterrupted(_stop(child))


async def _stop(child: Child) -> None:
    child.process.kill()
    # A process inside a hung driver may not end at once. Python reaps it later.
    with contextlib.suppress(subprocess.TimeoutExpired):
        await asyncio.to_thread(child.process.wait, 5.0)
    child.last_output()
    child.socket.close()
