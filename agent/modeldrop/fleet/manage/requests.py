"""Asking one device for its log, a restart or the doctor's findings."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.connection import connect
from modeldrop.fleet.broker.view import MAX_REPORT_BYTES, View, watch
from modeldrop.fleet.manage.authority import too_few
from modeldrop.protocol.errors import Code, Rejected, Unavailable, error_for
from modeldrop.protocol.management import (
    LOGS,
    MAX_FOLLOW_S,
    NOT_MANAGED,
    RESTART,
    AdminRequest,
    AdminResponse,
)
from modeldrop.protocol.signing import SigningKey, key_id, sign
from modeldrop.protocol.status import Status
from modeldrop.protocol.topics import Address, check_name
from modeldrop.transport.mqtt.codec import Message

_RESEND_S = 3.0
"""A request is not retained, so one that is sent while the device reconnects is lost."""
_MAX_QUEUED = 1024


class RemoteDevice:
    """Make one with `open_device`. Each wait ends after `timeout_s` of silence."""

    def __init__(self, view: View, name: str, keys: Sequence[SigningKey], timeout_s: float) -> None:
        self._view, self.name, self._keys, self._timeout_s = view, name, keys, timeout_s
        self._topics = view.connection.topics
        self._sent: set[str] = set()
        self._responses: list[tuple[str, AdminResponse]] = []

    def check(self) -> Status:
        device = self._view.devices.get(self.name)
        if not (device and device.status):
            why = f"no device {self.name} has reported (`status` lists them)"
            raise Rejected(Code.NOT_FOUND, why)
        if (managed := device.status.managed) is None:
            raise Rejected(Code.NOT_MANAGED, f"{self.name} is {NOT_MANAGED}")
        if managed.moved_to:
            raise Rejected(Code.NOT_FOUND, f"{self.name} has moved to {managed.moved_to}")
        ids = {key_id(key.public_key()) for key in self._keys}
        if len(ids.intersection(managed.admins)) < managed.admin_threshold:
            raise too_few(ids, managed.admins, managed.admin_threshold)
        return device.status

    async def ask(self, action: str, **fields: Any) -> AsyncIterator[AdminResponse]:
        """Its responses in order, up to the last. A broker may repeat and reorder them."""
        accepted, due = await self._send_until_accepted(action, fields), 0
        parts: dict[int, AdminResponse] = {}
        silence_s = self._timeout_s + fields.get("follow_s", 0)
        instance = self.check().instance
        while True:
            await self._until(lambda: self._responses or self._has_left(instance), silence_s)
            if not self._responses:
                raise Unavailable(Code.CLOSED, f"{self.name} stopped before it had answered")
            arrived, self._responses = self._responses, []
            for response in (response for request, response in arrived if request == accepted):
                if response.code:
                    raise error_for(response.code, f"{self.name}: {response.error}")
                parts[response.part] = response
            while part := parts.pop(due, None):
                yield part
                if part.last:
                    return
                due += 1

    async def follow_log(self) -> AsyncIterator[AdminResponse]:
        """Until cancelled. A request lasts a minute, so the device stops once nobody reads."""
        cursor = ""
        while True:
            try:
                async for response in self.ask(LOGS, after=cursor, follow_s=MAX_FOLLOW_S):
                    cursor = response.cursor or cursor
                    yield response
            except Unavailable as error:
                if error.code != Code.CLOSED:
                    raise

    async def restart(self, wait: bool) -> None:
        before = self.check().instance
        with contextlib.suppress(_Restarted):
            await self._send_until_accepted(RESTART, {})

        def is_back() -> bool:
            device = self._view.devices.get(self.name)
            fresh = device and device.state == "online" and device.health and device.health.ready
            return bool(fresh) and self.check().instance != before

        if wait:
            await self._until(is_back, self._timeout_s, "has not come back")

    def on_message(self, address: Address, message: Message) -> None:
        is_ours = address.kind == "responses" and address.model in self._sent
        if is_ours and len(self._responses) < _MAX_QUEUED:
            with contextlib.suppress(Rejected):
                response = AdminResponse.decode(message.payload[:MAX_REPORT_BYTES])
                self._responses.append((address.model, response))

    async def _send_until_accepted(self, action: str, fields: dict[str, Any]) -> str:
        """Gives the request's id. If another admin uses up the nonce, it is signed anew."""
        ends, instance = time.monotonic() + self._timeout_s, self.check().instance
        while True:
            await self._until(lambda: self.check().state == "online", ends - time.monotonic())
            status, self._responses = self.check(), []
            if action == RESTART and status.instance != instance:
                raise _Restarted
            assert status.managed
            request = AdminRequest(
                device=self.name,
                id=secrets.token_hex(8),
                nonce=status.managed.nonce,
                action=action,
                **fields,
            )
            self._sent = {request.id}
            topic, envelope = (
                self._topics.request(self.name, request.id),
                sign(request, *self._keys),
            )
            async with self._view.connection.deadline():
                await self._view.connection.session.send(topic, envelope, retain=False)
            with contextlib.suppress(Unavailable):
                await self._until(lambda: self._responses, min(_RESEND_S, ends - time.monotonic()))
            now = self.check().managed
            if not self._responses and now and now.nonce != request.nonce:  # the link is only slow
                with contextlib.suppress(Unavailable):
                    left_s = ends - time.monotonic()
                    await self._until(lambda: self._responses or self._has_left(instance), left_s)
            if self._responses and (first := self._responses[0][1]).code != Code.STALE:
                if first.code:
                    raise error_for(first.code, f"{self.name}: {first.error}")
                return request.id
            if time.monotonic() > ends:
                raise self._timeout("does not answer: check the ACL for its requests and responses")
            await asyncio.sleep(0.2)

    def _has_left(self, instance: str) -> bool:
        status = self.check()
        return status.instance != instance or status.state != "online"

    async def _until(
        self, condition: Callable[[], object], timeout_s: float, what: str = "has not answered"
    ) -> None:
        ends = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() > ends:
                raise self._timeout(what)
            await self._view.changed(0.05)

    def _timeout(self, what: str) -> Unavailable:
        state = self._view.devices[self.name].state
        why = f"after {self._timeout_s:g} s, {self.name} is {state} and {what}"
        return Unavailable(Code.TIMEOUT, why)


class _Restarted(Exception):
    """The device has restarted, and its response was lost."""


@contextlib.asynccontextmanager
async def open_device(
    config: Config, name: str, keys: Sequence[SigningKey], timeout_s: float
) -> AsyncIterator[RemoteDevice]:
    check_name(name, "device")
    async with connect(config) as connection, watch(connection, device=name) as view:
        remote = RemoteDevice(view, name, keys, timeout_s)
        remote.check()
        with connection.handling(remote.on_message):
            await connection.subscribe([connection.topics.response(name, "+")])
            yield remote
