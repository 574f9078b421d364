"""One connection to a broker, on the event loop: reading, writing and keep-alive."""

import asyncio
import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from paho.mqtt.client import WebsocketConnectionError

from modeldrop.config.settings import Config
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.transport import LARGE_PAYLOAD_BYTES
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.capabilities import Capabilities
from modeldrop.transport.mqtt.codec import Message
from modeldrop.transport.mqtt.connect import CONNECT_TIMEOUT_S, ClientOptions, Control
from modeldrop.transport.mqtt.decoder import Decoder
from modeldrop.transport.mqtt.websocket import FRAME_BYTES, WebSocket

_TRIAL_S = 5.0
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_UNSUPPORTED_VERSION, _NOT_ALLOWED_IN = 0x84, (0x85, 0x86, 0x87, 0x8A, 0x8C)
_NO_RETAIN, _NO_QOS = 0x9A, 0x9B
_QUICKACK = getattr(socket, "TCP_QUICKACK", None)  # only Linux has it


class WrongVersion(Unavailable):
    """The broker says that it lacks this version of MQTT."""


class Unanswered(Unavailable):
    """The broker hung up on CONNECT or said nothing, as one that lacks this version may."""


class WillRefused(Unavailable):
    """The broker lacks the retained messages or the QoS that our will asks for."""

    lacks: dict[str, Any]
    """The fields of `Capabilities` that the refusal shows."""


class Listener(Protocol):
    max_payload_bytes: int

    def next_packet_id(self) -> int: ...
    def message_arrived(self, message: Message) -> None: ...
    def publish_answered(self, packet_id: int, reason: int) -> None: ...
    def request_answered(self, packet_id: int, granted: Sequence[bool]) -> None: ...


class Link:
    """Make one with `open`. It delivers nothing until `start`."""

    def __init__(
        self, control: Control, opened: socket.socket, v5: bool, listener: Listener
    ) -> None:
        self.v5 = v5
        self.resumed = False
        self.window = 20
        """How many QoS 1 messages we may have in flight."""
        self.capabilities = Capabilities()
        self.backlog_bytes = 0
        self.received_bytes = 0
        self.quick_acks = True
        self.drained: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[str] = self._loop.create_future()
        self._accepted: asyncio.Future[Any] = self._loop.create_future()
        self._control, self._socket, self._listener = control, opened, listener
        self._tls = opened if isinstance(opened, ssl.SSLSocket) else None
        self._websocket = WebSocket() if control.transport == "websockets" else None
        self._plain = not (self._tls or self._websocket)
        self._fd = opened.fileno()
        self._decoder = Decoder(v5, listener.max_payload_bytes)
        self._queued: list[bytes | memoryview] = []
        self._sending = memoryview(b"")
        self._blocked = self._reading = False
        self._started = False
        self._keepalive_s = float(control.keepalive)
        self._silent_ticks = 0
        self._timer: asyncio.TimerHandle | None = None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        control.next_id = listener.next_packet_id
        control.on_connect = self._on_connack
        control.on_subscribe = control.on_unsubscribe = lambda _c, _u, packet_id, codes, _p: (
            listener.request_answered(packet_id, [not code.is_failure for code in codes])
        )
        self._loop.add_reader(self._fd, self._read)
        self._send_control()

    @classmethod
    async def open(
        cls,
        config: Config,
        identity: ClientOptions,
        v5: bool,
        listener: Listener,
        *,
        trial: bool = False,
        known: Capabilities | None = None,
    ) -> Self:
        """A `trial` of a version gives up on silence sooner: after ten times what dialling took."""
        broker, began = identity.endpoint, time.monotonic()
        control = Control(config, identity, v5, known or Capabilities())
        try:
            link = cls(control, await _dial(control), v5, listener)
        except ssl.SSLCertVerificationError as error:
            raise Rejected(
                Code.BROKER_REFUSED,
                f"the certificate of {broker} is not trusted: {error.verify_message} "
                "(check ca_file, the host name and the clock)",
            ) from None
        except (OSError, WebsocketConnectionError) as error:
            raise Unavailable(Code.BROKER_UNREACHABLE, f"cannot reach {broker}: {error}") from None
        try:
            answers, timeout_s = (link._accepted, link.closed), CONNECT_TIMEOUT_S
            if trial:
                timeout_s = min(timeout_s, max(_TRIAL_S, 10 * (time.monotonic() - began)))
            await asyncio.wait(answers, timeout=timeout_s, return_when="FIRST_COMPLETED")
            link._check_accepted(str(broker))
        except BaseException:
            link.close("it did not open")
            raise
        return link

    @property
    def max_packet_bytes(self) -> int:
        return self.capabilities.max_packet_bytes

    @property
    def is_midway(self) -> bool:
        """Whether a packet has begun to arrive and not ended."""
        return self._decoder.is_midway

    def start(self) -> None:
        if self.closed.done():
            return
        self._started = True
        self._timer = self._loop.call_later(self._keepalive_s / 2, self._keep_alive)
        self._loop.add_reader(self._fd, self._read)
        self._read(buffered=True)

    def subscribe(self, filters: Sequence[tuple[str, int]]) -> int:
        packet_id = self._control.subscribe(list(filters))[1]
        self._send_control()
        return packet_id or 0

    def unsubscribe(self, filters: Sequence[str]) -> int:
        packet_id = self._control.unsubscribe(list(filters))[1]
        self._send_control()
        return packet_id or 0

    async def disconnect(self) -> None:
        """Send DISCONNECT, which drops the will."""
        if not self.closed.done():
            self._control.disconnect()
            self._send_control()
            self.flush()
            # Closing first could reset the connection, and lose what the broker has yet to read.
            await asyncio.wait([self.closed], timeout=1)

    def write(self, data: bytes, at_once: bool = False) -> None:
        """What is written in one turn of the loop leaves in one system call, unless `at_once`."""
        if not (self._queued or self._blocked or self._reading):
            if at_once and self._plain:
                # An error is left for `flush` to meet, since that may call our listener back.
                with contextlib.suppress(OSError):
                    data = data[self._socket.send(data) :]
                if not data:
                    return
            self._loop.call_soon(self.flush)
        self._queued.append(data)
        self.backlog_bytes += len(data)

    def flush(self) -> None:
        while (self._sending or self._queued) and not self.closed.done():
            if not self._sending:
                self._sending = self._next_to_send()
                continue
            try:
                # After a short write, TLS must be offered the same bytes again.
                sent = self._socket.send(self._sending)
            except _WOULD_BLOCK:
                sent = 0
            except OSError as error:
                # What the broker sent last, such as a TLS alert, says more than a broken pipe does.
                self._blocked = True
                self._read()
                return self.close(str(error))
            if not sent:
                if not self._blocked:
                    self._blocked = True
                    self._loop.add_writer(self._fd, self._writable)
                return None
            self._sending = self._sending[sent:] or memoryview(b"")
            self.backlog_bytes -= sent
        if self._blocked and not self.closed.done():
            self._blocked = False
            self._loop.remove_writer(self._fd)
        return self.drained()

    def close(self, why: str) -> None:
        if self.closed.done():
            return
        self.closed.set_result(why)
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        if self._timer:
            self._timer.cancel()
        self._socket.close()
        self._queued.clear()
        self._sending = memoryview(b"")

    def _next_to_send(self) -> memoryview:
        queued = self._queued
        large = (n for n, data in enumerate(queued) if len(data) > LARGE_PAYLOAD_BYTES)
        count = next(large, len(queued)) or 1
        data = memoryview(b"".join(queued[:count]) if count > 1 else queued[0])
        del queued[:count]
        if self._websocket is None:
            return data
        if len(data) > FRAME_BYTES:
            queued.insert(0, data[FRAME_BYTES:])
            data = data[:FRAME_BYTES]
        framed = self._websocket.frame(data)
        self.backlog_bytes += len(framed) - len(data)
        return memoryview(framed)

    def _on_connack(self, _client: Any, _data: Any, flags: Any, reason: Any, offer: Any) -> None:
        if self._accepted.done():
            return
        self.resumed = flags.session_present
        self.window = min(getattr(offer, "ReceiveMaximum", self.window), 256)
        self.capabilities = Capabilities.announced(offer)
        self._keepalive_s = getattr(offer, "ServerKeepAlive", 0) or self._keepalive_s
        self._accepted.set_result(reason)
        self._loop.remove_reader(self._fd)

    def _check_accepted(self, broker: str) -> None:
        if not self._accepted.done():
            if self.closed.done():
                raise Unanswered(
                    Code.BROKER_UNREACHABLE,
                    f"{broker} did not accept the connection: {self.closed.result()} "
                    "(does it expect TLS, or a client certificate?)",
                )
            raise Unanswered(Code.BROKER_UNREACHABLE, f"{broker} does not answer")
        reason = self._accepted.result()
        if reason.value in _NOT_ALLOWED_IN:
            raise Rejected(
                Code.BROKER_REFUSED,
                f"{broker} refused the connection: {reason} (check username and password_file)",
            )
        if reason.value in (_NO_RETAIN, _NO_QOS):
            refused = WillRefused(Code.BROKER_REFUSED, f"{broker} refused the connection: {reason}")
            refused.lacks = {"retain": False} if reason.value == _NO_RETAIN else {"max_qos": 0}
            raise refused
        if reason.is_failure:
            kind = WrongVersion if reason.value == _UNSUPPORTED_VERSION else Unavailable
            raise kind(Code.BROKER_UNREACHABLE, f"{broker} refused the connection: {reason}")

    def _send_control(self) -> None:
        for packet in self._control.written:
            self.write(packet)
        self._control.written.clear()

    def _writable(self) -> None:
        # On a slow uplink our ping waits behind a large message, but the peer is taking bytes.
        self._silent_ticks = 0
        self.flush()

    def _keep_alive(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks > 3:
            return self.close(f"it was silent for {self._keepalive_s * 1.5:g} s")
        self._timer = self._loop.call_later(self._keepalive_s / 2, self._keep_alive)
        return self.write(codec.PINGREQ)

    def _read(self, buffered: bool = False) -> None:
        tls, websocket = self._tls, self._websocket
        try:
            if buffered:
                self._deliver()
            while not self.closed.done():
                count = self._receive()
                self.received_bytes += count
                self._silent_ticks, self._reading = 0, True
                try:
                    self._deliver()
                    if websocket and websocket.pong and not self._queued:
                        self.write(b"")
                finally:
                    self._reading = False
                if not count or (websocket and websocket.closed):
                    return self.close("the broker closed the connection")
                if wrote := bool(self._queued) and not self._blocked:
                    self.flush()
                if self.closed.done():
                    break
                # A broker that leaves Nagle's algorithm on waits 40 ms for a delayed ACK, unless
                # what we wrote has carried one.
                if _QUICKACK and (self._blocked or not wrote):
                    self._socket.setsockopt(socket.IPPROTO_TCP, _QUICKACK, self.quick_acks)
                if not (tls and self._started and tls.pending()):
                    break
        except _WOULD_BLOCK:
            if tls and not self.closed.done() and tls.pending():
                self._loop.call_soon(self._read)
        except (OSError, codec.Malformed) as error:
            self.close(str(error))
        return None

    def _receive(self) -> int:
        space = self._decoder.space()
        count = self._socket.recv_into(space)
        self._decoder.advance(self._websocket.unframe(space[:count]) if self._websocket else count)
        return count

    def _deliver(self) -> None:
        """What follows the CONNACK waits in the decoder until `start`."""
        listener, next_packet = self._listener, self._decoder.next
        while (self._started or not self._accepted.done()) and (packet := next_packet()):
            if isinstance(packet, bytes):
                if packet[0] != codec.PINGRESP and not self._control.feed(packet):
                    raise codec.Malformed("the reply is not MQTT")
            elif not self._started:
                raise codec.Malformed("the reply is not MQTT")
            elif isinstance(packet, tuple):
                listener.publish_answered(*packet)
            else:
                listener.message_arrived(packet)


async def _dial(control: Control) -> socket.socket:
    """In a thread that nobody joins, so that a stop never waits for a name lookup."""
    loop = asyncio.get_running_loop()
    opened: asyncio.Future[socket.socket] = loop.create_future()

    def settle(outcome: Any) -> None:
        if isinstance(outcome, Exception):
            if not opened.cancelled():
                opened.set_exception(outcome)
        elif opened.cancelled():
            outcome.close()
        else:
            opened.set_result(outcome)

    def dial() -> None:
        outcome: socket.socket | Exception
        try:
            outcome = control.dial()
        except (OSError, WebsocketConnectionError, ModeldropError) as error:
            outcome = error
        except ValueError as error:
            outcome = Rejected(Code.BAD_CONFIG, f"cannot connect with these settings: {error}")
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, outcome)

    threading.Thread(target=dial, name="dial", daemon=True).start()
    return await opened
