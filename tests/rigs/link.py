"""A poor link to a broker of the test's own: slow, held or cut at will, and metered."""

import contextlib
import socket
import threading
import time


class PoorLink:
    def __init__(self, port, bytes_per_s=None):
        self.bytes_per_s, self.down_bytes = bytes_per_s, 0
        self.open = threading.Event()
        """While clear, connections are accepted and nothing passes."""
        self.open.set()
        self.tamper = lambda data: data
        self._port, self._sockets = port, []
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _end(self._server)
        self.cut()
        self.open.set()

    def cut(self):
        """End every connection, and lose what is on its way."""
        sockets, self._sockets = self._sockets, []
        _end(*sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._server.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except ConnectionError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for ends in ((near, far, False), (far, near, True)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, down):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                self.open.wait()
                if down:
                    self.down_bytes += len(data)
                    data = self.tamper(data)
                if self.bytes_per_s:
                    time.sleep(len(data) / self.bytes_per_s)
                sink.sendall(data)
        _end(source, sink)


def _end(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
