"""Files from a static HTTPS server, each named by its digest, read in ranges."""

import asyncio
import contextlib
import functools
import http.client
import re
import socket
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.release import MAX_BLOB_BYTES, Piece
from modeldrop.protocol.schema import digest_of
from modeldrop.version import __version__

_TIMEOUT_S = 30.0
_SKIP_BYTES = 1 << 20
# Some CDNs refuse urllib's own.
_IDENTITY = {"User-Agent": f"modeldrop/{__version__}"}


def check_mirror(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        plain = (
            re.fullmatch(r"[!-~]+", url) and not set(url) & set("?#") and "@" not in parts.netloc
        )
        if plain and parts.scheme == "https" and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise Rejected(
        Code.BAD_INPUT,
        "a mirror is an https:// folder, with no credentials and no query; write spaces and "
        "letters outside ASCII with %",
    )


class Mirror:
    def __init__(self, url: str, ca_file: Path | None) -> None:
        self._url, self._ca_file = check_mirror(url), ca_file

    async def read(self, digest: str) -> bytes:
        """A release or an index."""
        async with self._get(digest, {}) as response:
            data = await asyncio.to_thread(response.read, MAX_BLOB_BYTES + 1)
        return self._checked(data, digest, digest)

    async def pull(self, file: str, pieces: Sequence[Piece]) -> AsyncGenerator[tuple[str, bytes]]:
        """Yield the pieces of one file, each checked against its name. Close it when done."""
        for run in _runs(pieces):
            span = f"bytes={run[0].offset}-{run[-1].offset + run[-1].size - 1}"
            async with self._get(file, {"Range": span}) as response:
                # A server that knows no ranges sends the whole file, which then serves every run.
                whole = response.status != http.client.PARTIAL_CONTENT
                at = 0 if whole else run[0].offset
                for piece in pieces[pieces.index(run[0]) :] if whole else run:
                    while at < piece.offset:
                        at += len(await _read(response, min(_SKIP_BYTES, piece.offset - at)))
                    data, at = await _read(response, piece.size), at + piece.size
                    yield piece.sha256, self._checked(data, piece.sha256, file)
            if whole:
                return

    @contextlib.asynccontextmanager
    async def _get(
        self, name: str, headers: dict[str, str]
    ) -> AsyncIterator[http.client.HTTPResponse]:
        request = urllib.request.Request(f"{self._url}/{name}", headers=_IDENTITY | headers)
        try:
            response = await asyncio.to_thread(
                lambda: urllib.request.urlopen(request, timeout=_TIMEOUT_S, context=self._tls)
            )
            with response, socket.socket(fileno=socket.dup(response.fileno())) as line:
                try:
                    yield response
                finally:
                    # Closing waits for a read that is under way, and jobs would wait with it.
                    with contextlib.suppress(OSError):
                        line.shutdown(socket.SHUT_RDWR)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unavailable(
                Code.BLOB_MISSING, f"cannot fetch {request.full_url}: {error}"
            ) from None

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise OSError(f"mirror_ca_file {self._ca_file}: {error.strerror}") from None

    def _checked(self, data: bytes, digest: str, name: str) -> bytes:
        if digest_of(data) != digest:
            raise Unavailable(Code.BLOB_CORRUPT, f"{self._url}/{name} is damaged: upload it again")
        return data


async def _read(response: http.client.HTTPResponse, size: int) -> bytes:
    data = await asyncio.to_thread(response.read, size)
    if len(data) < size:
        raise OSError("the download was cut short")
    return data


def _runs(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    run: list[Piece] = []
    for piece in pieces:
        if run and run[-1].offset + run[-1].size != piece.offset:
            yield run
            run = []
        run.append(piece)
    if run:
        yield run
