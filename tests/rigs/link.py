"""A poor link to a broker of the test's own: slow, late, held or cut at will, and metered."""

import contextlib
import queue
import socket
import threading
import time

_RECEIVE_MAXIMUM, _SESSION_EXPIRY = 0x21, 0x11


class PoorLink:
    """`delay_s` is added in each direction. It and `bytes_per_s` may be changed at any time.

    `window` imitates a broker that keeps only so many QoS 1 messages in flight, as EMQX (32) and
    HiveMQ (50) do, by rewriting the Receive Maximum in each MQTT 5 CONNECT. On 3.1.1, Mosquitto's
    own `max_inflight_messages` does that.
    """

    def __init__(self, port, bytes_per_s=None, *, delay_s=0.0, window=None):
        self.bytes_per_s, self.delay_s, self.down_bytes = bytes_per_s, delay_s, 0
        self.open = threading.Event()
        """While clear, connections are accepted and nothing passes."""
        self.open.set()
        self.reading = threading.Event()
        """While clear, the broker seems to have stopped reading, and still writes."""
        self.reading.set()
        self.tamper = lambda data: data
        self._port, self._window, self._sockets = port, window, []
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        _spawn(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _end(self._server)
        self.cut()
        self.open.set()
        self.reading.set()

    def cut(self):
        """End every connection, and lose what is on its way."""
        sockets, self._sockets = self._sockets, []
        _end(*sockets)

    def stall(self, seconds):
        """Let nothing pass for this long, and return when it is over."""
        self.open.clear()
        time.sleep(seconds)
        self.open.set()

    def _accept(self):
        """Only the server's end stops it: an error on one connection ends just that one."""
        with contextlib.suppress(OSError):
            while True:
                near = self._server.accept()[0]
                try:
                    self._join(near)
                except OSError:
                    _end(near)

    def _join(self, near):
        far = self._connect(near, self._port)
        for source, sink, down in ((near, far, False), (far, near, True)):
            # Bounded, so that a stall pushes back on the sender as a real link does.
            line = queue.Queue(256 if self.delay_s else 1)
            _spawn(self._take, source, line, down)
            _spawn(self._give, source, sink, line, down)

    def _connect(self, near, port):
        """The other half of `near`'s connection. From here on, `cut` may end both at any time."""
        far = socket.create_connection(("127.0.0.1", port))
        for each in (near, far):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets += [near, far]
        return far

    def _take(self, source, line, down):
        with contextlib.suppress(OSError):
            if self._window and not down:
                line.put((time.monotonic(), _with_window(_first_packet(source), self._window)))
            while data := source.recv(65536):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                line.put((time.monotonic(), data))
        line.put(None)

    def _give(self, source, sink, line, down):
        for taken, data in iter(line.get, None):
            if (pause_s := taken + self.delay_s - time.monotonic()) > 0:
                time.sleep(pause_s)
            self.open.wait()
            if sink.fileno() < 0:
                continue
            if down:
                self.down_bytes += len(data)
                data = self.tamper(data)
            else:
                self.reading.wait()
            if self.bytes_per_s:
                time.sleep(len(data) / self.bytes_per_s)
            # After a failure, the other direction still delivers what it holds, and then ends both.
            with contextlib.suppress(OSError):
                sink.sendall(data)
        _end(source, sink)


def _spawn(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _first_packet(source):
    head = source.recv(2, socket.MSG_WAITALL)
    while len(head) >= 2 and head[-1] & 0x80 and (more := source.recv(1)):
        head += more
    size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[1:]))
    return head, source.recv(size, socket.MSG_WAITALL)


def _with_window(connect, window):
    head, body = connect
    if body[:7] != b"\0\4MQTT\5":
        return head + body
    # paho writes properties in the order of their numbers, and these are the only two that we send.
    at = 11 + 5 * (body[10] > 0 and body[11] == _SESSION_EXPIRY)
    assert body[at] == _RECEIVE_MAXIMUM, "the client declares no Receive Maximum"
    return head + body[: at + 1] + window.to_bytes(2) + body[at + 3 :]


def _end(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
