"""Bringing a release's files into the store, fetching only the pieces that it lacks."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from modeldrop.device.storage import durable
from modeldrop.device.storage.durable import on_disk
from modeldrop.device.storage.store import Store
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.release import MAX_BLOB_BYTES, File, Piece, Release, decode_index
from modeldrop.protocol.schema import digest_of
from modeldrop.transport.blobs import Blobs

_SYNC_BYTES = 4 << 20
"""A power cut loses no more of a download than this."""


class BlobSource(Protocol):
    """What it gives has been checked against its digest."""

    async def read(self, digest: str) -> bytes: ...
    def pull(self, file: str, pieces: Sequence[Piece]) -> AsyncGenerator[tuple[str, bytes]]: ...


class BrokerSource:
    def __init__(self, blobs: Blobs, model: str) -> None:
        self._blobs, self._model = blobs, model

    async def read(self, digest: str) -> bytes:
        return (await self._blobs.read(self._model, [digest]))[digest]

    def pull(self, file: str, pieces: Sequence[Piece]) -> AsyncGenerator[tuple[str, bytes]]:
        return self._blobs.pull(self._model, [piece.sha256 for piece in pieces])


class Download:
    def __init__(
        self,
        store: Store,
        source: BlobSource,
        bytes_per_s: int | None,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._store, self._source = store, source
        self._bytes_per_s, self._on_progress = bytes_per_s, on_progress
        self._done = self._total = 0
        self._not_before = time.monotonic()

    async def release(self, digest: str) -> Release:
        await on_disk(self._store.prepare)
        release = Release.decode((await self._small([digest]))[0])
        release.check_supported()
        return release

    async def lacking(self, files: Iterable[File]) -> list[File]:
        distinct = {file.sha256: file for file in files}.values()
        return await on_disk(lambda: [f for f in distinct if not self._store.is_intact(f.sha256)])

    async def bytes_to_write(self, files: Collection[File]) -> int:
        def written(file: File) -> int:
            partial = self._store.partial(file.sha256)
            return min(file.size, partial.stat().st_blocks * 512) if partial.exists() else 0

        return await on_disk(lambda: sum(file.size - written(file) for file in files))

    async def files(self, files: Collection[File], seed_releases: Collection[str]) -> None:
        """Pieces that the stored releases `seed_releases` hold are copied from them."""
        self._total = sum(file.size for file in files)
        local = await on_disk(lambda: self._local_pieces(seed_releases))
        for file in files:
            pieces = decode_index(file, await self._small(file.index))
            if any(piece.size > MAX_BLOB_BYTES for piece in pieces):
                raise Rejected(Code.MALFORMED, f"file {file.sha256} has an oversize piece")
            missing = await on_disk(functools.partial(self._reuse, file, pieces, local))
            self._advance(file.size - sum(piece.size for piece in missing))
            await self._fetch(file, missing)
            await on_disk(functools.partial(self._store.complete, file))

    async def _small(self, digests: Sequence[str]) -> list[bytes]:
        found = []
        for digest in digests:
            data = await on_disk(functools.partial(self._store.get, digest))
            if data is None:
                data = await self._source.read(digest)
                await on_disk(functools.partial(self._store.put, data))
            found.append(data)
        return found

    def _local_pieces(self, seed_releases: Collection[str]) -> dict[str, tuple[Path, int]]:
        return {
            piece.sha256: (self._store.path(file.sha256), piece.offset)
            for release in filter(None, map(self._store.release, seed_releases))
            for file in release.files()
            for piece in self._store.pieces(file) or ()
        }

    def _reuse(
        self, file: File, pieces: list[Piece], local: dict[str, tuple[Path, int]]
    ) -> list[Piece]:
        partial, missing = self._store.partial(file.sha256), []
        partial.touch()
        for piece in pieces:
            if _read_piece(partial, piece.offset, piece):
                local[piece.sha256] = partial, piece.offset
        for piece in pieces:
            if _read_piece(partial, piece.offset, piece):
                continue
            if piece.sha256 in local and (data := _read_piece(*local[piece.sha256], piece)):
                _write(partial, data, [piece])
            else:
                missing.append(piece)
        return missing

    async def _fetch(self, file: File, missing: list[Piece]) -> None:
        partial, unsynced = self._store.partial(file.sha256), 0
        places: dict[str, list[Piece]] = {}
        for piece in missing:
            places.setdefault(piece.sha256, []).append(piece)
        distinct = [same[0] for same in places.values()]
        async with contextlib.aclosing(self._source.pull(file.sha256, distinct)) as blobs:
            async for digest, data in blobs:
                await on_disk(functools.partial(_write, partial, data, places[digest]))
                self._advance(len(data) * len(places[digest]))
                if (unsynced := unsynced + len(data)) >= _SYNC_BYTES:
                    unsynced = 0
                    await on_disk(lambda: durable.sync(partial))
                if self._bytes_per_s:
                    now = time.monotonic()
                    self._not_before = max(self._not_before, now - 1)
                    self._not_before += len(data) / self._bytes_per_s
                    await asyncio.sleep(self._not_before - now)

    def _advance(self, size: int) -> None:
        self._done += size
        self._on_progress(self._done, self._total)


def _read_piece(path: Path, offset: int, piece: Piece) -> bytes | None:
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        data = os.pread(file.fileno(), piece.size, offset)
        if digest_of(data) == piece.sha256:
            return data
    return None


def _write(path: Path, data: bytes, places: Iterable[Piece]) -> None:
    with path.open("r+b") as file:
        for piece in places:
            file.seek(piece.offset)
            file.write(data)
