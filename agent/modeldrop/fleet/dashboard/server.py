"""The dashboard's HTTP side. It answers GET, from the latest snapshot, and changes nothing."""

import ipaddress
import json
import socket
import sys
from collections.abc import Collection
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from modeldrop.fleet.dashboard import content, metrics
from modeldrop.fleet.dashboard.history import History
from modeldrop.fleet.snapshot import Snapshot
from modeldrop.protocol.errors import Code, Rejected

_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/dashboard.css": ("dashboard.css", "text/css; charset=utf-8"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript; charset=utf-8")
        for name in ("dashboard", "dom", "glance", "panel", "plot", "rows", "text")
    },
}
_HEADERS = {
    # Trusted Types make the browser refuse any attempt to put text in as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_DEFAULT_ROWS = 100

Answer = tuple[HTTPStatus, str, bytes]


class Dashboard(ThreadingHTTPServer):
    """Give it snapshots with `show`. `names` are the host names that it may be asked for by."""

    def __init__(self, host: str, port: int, names: Collection[str] = ()) -> None:
        self.fleet, self.history = Snapshot(), History()
        self._names = {name.lower() for name in ("localhost", host, *names)}
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or error
            raise Rejected(Code.BAD_INPUT, f"cannot listen on {host}:{port}: {why}") from None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/"

    @property
    def is_private(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def show(self, fleet: Snapshot) -> None:
        self.history.add(fleet)
        self.fleet = fleet

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # without the name lookup, which can take seconds

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def answer(self, target: str, host: str) -> Answer:
        try:
            url, name = urlsplit(target), urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return _plain(HTTPStatus.BAD_REQUEST, "that is not a URL")
        # Against DNS rebinding: any site could point its own name here, and read the page.
        if name not in self._names and not _is_address(name):
            return _plain(HTTPStatus.MISDIRECTED_REQUEST, "allow this host name with --allow-host")
        fleet, query = self.fleet, {key: some[-1] for key, some in parse_qs(url.query).items()}
        if url.path in _FILES:
            file, kind = _FILES[url.path]
            return HTTPStatus.OK, kind, (resources.files(__package__) / file).read_bytes()
        if url.path == "/metrics":
            return HTTPStatus.OK, metrics.CONTENT_TYPE, metrics.exposition(fleet)
        if url.path == "/api/fleet":
            rows = query.get("rows", "")
            limit = int(rows) if rows.isdecimal() and len(rows) < 10 else _DEFAULT_ROWS
            search, opened = query.get("search", ""), query.get("open", "")
            return _json(content.overview(fleet, self.history, search, limit, opened))
        if url.path == "/api/device" and (device := fleet.devices.get(query.get("name", ""))):
            return _json(content.details(device, self.history))
        return _plain(HTTPStatus.NOT_FOUND, "there is no such page or device")


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 30
    server_version, sys_version = "modeldrop", ""

    def do_GET(self) -> None:
        status, kind, body = self.server.answer(self.path, self.headers.get("Host", "localhost"))
        self.send_response(status)
        for header in {**_HEADERS, "Content-Type": kind, "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _plain(status: HTTPStatus, text: str) -> Answer:
    return status, "text/plain; charset=utf-8", f"{text}\n".encode()


def _json(value: object) -> Answer:
    return HTTPStatus.OK, "application/json", json.dumps(content.sanitized(value)).encode()
