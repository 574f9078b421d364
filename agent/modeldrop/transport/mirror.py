"""Files from a static HTTPS server, each named by its digest, read in ranges."""

import asyncio
import http.client
import ssl
import urllib.request
from collections.abc import AsyncGenerator, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from modeldrop.protocol.errors import Code, Rejected, Unavailable
from modeldrop.protocol.release import MAX_BLOB_BYTES, Piece
from modeldrop.protocol.schema import digest_of

_TIMEOUT_S = 30.0


def check_mirror(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "https" or not parts.hostname or parts.username or parts.query:
        raise Rejected(
            Code.BAD_INPUT, "a mirror is an https:// folder, with no credentials and no query"
        )
    return url.rstrip("/")


class Mirror:
    def __init__(self, url: str, ca_file: Path | None) -> None:
        self._url, self._ca_file = check_mirror(url), ca_file

    async def read(self, digest: str) -> bytes:
        """A release or an index."""
        try:
            with await asyncio.to_thread(self._open, digest, None) as response:
                data = await asyncio.to_thread(response.read, MAX_BLOB_BYTES + 1)
        except (OSError, http.client.HTTPException) as error:
            raise self._missing(digest, error) from None
        return self._checked(data, digest, digest)

    async def pull(self, file: str, pieces: Sequence[Piece]) -> AsyncGenerator[tuple[str, bytes]]:
        """Yield the pieces of one file, each checked against its name. Close it when done."""
        for run in _runs(pieces):
            span = f"bytes={run[0].offset}-{run[-1].offset + run[-1].size - 1}"
            try:
                with await asyncio.to_thread(self._open, file, span) as response:
                    if response.status != http.client.PARTIAL_CONTENT and run[0].offset:
                        raise OSError("the server ignores Range requests")
                    for piece in run:
                        data = await asyncio.to_thread(response.read, piece.size)
                        if len(data) < piece.size:
                            raise OSError("the download was cut short")
                        yield piece.sha256, self._checked(data, piece.sha256, file)
            except (OSError, http.client.HTTPException) as error:
                raise self._missing(file, error) from None

    def _open(self, name: str, span: str | None) -> http.client.HTTPResponse:
        request = urllib.request.Request(
            f"{self._url}/{name}", headers={"Range": span} if span else {}
        )
        context = ssl.create_default_context(cafile=self._ca_file)
        response: http.client.HTTPResponse = urllib.request.urlopen(
            request, timeout=_TIMEOUT_S, context=context
        )
        return response

    def _missing(self, name: str, error: Exception) -> Unavailable:
        return Unavailable(Code.BLOB_MISSING, f"cannot fetch {self._url}/{name}: {error}")

    def _checked(self, data: bytes, digest: str, name: str) -> bytes:
        if digest_of(data) != digest:
            raise Unavailable(Code.BLOB_CORRUPT, f"{self._url}/{name} is damaged: upload it again")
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
