"""Streams' results on disk, in SQLite. Every method blocks, so call them off the event loop."""

import contextlib
import os
import secrets
import shutil
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from modeldrop.device.storage import durable
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable

Row = tuple[int, str, int, bytes]
"""Its number, which gives the order, its topic, the length of its JSON, and its payload."""

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE results (id INTEGER PRIMARY KEY, topic, header_length, payload, crc32);
CREATE TABLE totals (dropped);
INSERT INTO totals VALUES (0);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_SELECT = "SELECT id, topic, header_length, payload, crc32 FROM results"
_LEAST_BYTES = 64 << 10
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Spool:
    """Owns the folder. Nothing is made there until the first result must be written."""

    def __init__(self, folder: Path, limit_bytes: int, min_free_bytes: int) -> None:
        self.problems: list[ModeldropError] = []
        self._folder, self._path = folder, folder / f"format-{FORMAT}.sqlite"
        self._limit_bytes, self._min_free_bytes = limit_bytes, min_free_bytes
        self._db: sqlite3.Connection | None = None
        self._damage: str | None = None

    def open(self, done: int) -> tuple[int, int, int]:
        """How many rows follow number `done`, the last number, and the total that were dropped."""
        found = 0, 0, 0
        with self._guarded():
            try:
                if self._path.exists() and not self._damage:
                    found = self._load(done)
            except sqlite3.DatabaseError as error:
                if not _is_damage(error):
                    raise
                self._damage = str(error)
            if self._damage:
                self._salvage(done)
                found = self._load(done)
            self.problems = [p for p in self.problems if p.code != Code.UNSUPPORTED] + [
                Rejected(
                    Code.UNSUPPORTED,
                    f"{path} holds results in a later format, which this modeldrop leaves unsent",
                )
                for path in sorted(self._folder.glob("format-*.sqlite"))
                if path != self._path
            ]
        return found

    def read(self, after: int, most: int, most_bytes: int) -> list[tuple[int, Row | None]]:
        """The next rows by number. One that fails its checksum is None."""
        rows: list[tuple[int, Row | None]] = []
        if self._db:
            query = f"{_SELECT} WHERE id > ? ORDER BY id LIMIT ?"
            with self._guarded(), contextlib.closing(self._db.execute(query, (after, most))) as c:
                for stored in c:
                    rows.append((stored[0], row := _checked(stored)))
                    if (most_bytes := most_bytes - (len(row[3]) if row else 0)) <= 0:
                        break
        return rows

    def write(self, rows: Sequence[Row], done: int, dropped: int) -> list[int]:
        """In one commit, add `rows` and delete those up to `done`. Returns those that gave way."""
        evicted: list[int] = []
        with self._guarded():
            if self._db is None:
                durable.make_folder(self._folder)
                self._db = _connect(self._path)
                durable.sync(self._folder)
            db, spare = self._db, shutil.disk_usage(self._folder).free - self._min_free_bytes
            limit = max(min(self._limit_bytes, self._path.stat().st_size + spare), _LEAST_BYTES)
            with db:
                db.execute("DELETE FROM results WHERE id <= ?", (done,))
                for row in rows:
                    if len(row[3]) > limit:
                        evicted.append(row[0])
                        continue
                    _insert(db, row)
                    while _used_bytes(db) > limit and (oldest := _one(db, "min(id) FROM results")):
                        db.execute("DELETE FROM results WHERE id = ?", (oldest,))
                        evicted.append(oldest)
                db.execute("UPDATE totals SET dropped = ?", (dropped + len(evicted),))
            if not _one(db, "min(id) FROM results"):
                db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")
        return evicted

    def close(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """After an error, `open` comes next."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.close()
            if _is_damage(error):
                self._damage = str(error)
            is_full = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
            raise Unavailable(
                Code.NO_SPACE if is_full else Code.DISK_ERROR,
                f"the spool cannot be used, so streams' results wait in memory: {error}",
            ) from None

    def _load(self, done: int) -> tuple[int, int, int]:
        with contextlib.closing(sqlite3.connect(self._path)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            version = db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            self._path.rename(self._folder / f"format-{version}-{secrets.token_hex(4)}.sqlite")
            return 0, 0, 0
        db = self._db = _connect(self._path)
        waiting = _one(db, f"count(*) FROM results WHERE id > {done}")
        return waiting, _one(db, "max(id) FROM results"), _one(db, "max(dropped) FROM totals")

    def _salvage(self, done: int) -> None:
        """Copy what can be read, from both ends, to a new file. The damaged one is kept."""
        self.close()
        draft, kept = self._folder / "draft.sqlite", self._folder / "damaged.sqlite"
        for stale in (draft, kept, Path(f"{draft}-wal"), Path(f"{kept}-wal")):
            stale.unlink(missing_ok=True)
        with contextlib.closing(_connect(draft)) as new:
            with new, contextlib.closing(sqlite3.connect(self._path)) as old:
                old.text_factory, dropped = _text, 0
                for order in ("ASC", "DESC"):
                    with contextlib.suppress(sqlite3.DatabaseError):
                        old.execute("PRAGMA writable_schema = ON")  # tolerates a file cut short
                        rows = old.execute(f"{_SELECT} WHERE id > {done} ORDER BY id {order}")
                        for row in filter(None, map(_checked, rows)):
                            _insert(new, row)
                with contextlib.suppress(sqlite3.DatabaseError):
                    dropped = _one(old, "max(dropped) FROM totals")
                saved = _one(new, "count(*) FROM results")
                lost = _one(new, "max(id) - min(id) + 1 FROM results") - saved
                new.execute("UPDATE totals SET dropped = ?", (dropped + max(lost, 1),))
            new.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        os.link(self._path, kept)
        with contextlib.suppress(FileNotFoundError):
            Path(f"{self._path}-wal").replace(f"{kept}-wal")
        durable.move_durably(draft, self._path)
        why = f"the spool was damaged ({self._damage}): {saved} results were saved from {kept}"
        self.problems, self._damage = [Unavailable(Code.DISK_ERROR, why)], None


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, check_same_thread=False)
    try:
        db.text_factory = _text
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if is_new := not db.execute("PRAGMA user_version").fetchone()[0]:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # With a write-ahead log, a commit costs one fsync.
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -256;"
            "PRAGMA wal_autocheckpoint = 128; PRAGMA journal_size_limit = 524288;"
            "PRAGMA secure_delete = OFF;" + (_SCHEMA if is_new else "")
        )
    except sqlite3.Error:
        db.close()
        raise
    return db


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE


def _one(db: sqlite3.Connection, query: str) -> int:
    value = db.execute(f"SELECT {query}").fetchone()[0]
    return value if isinstance(value, int) else 0


def _used_bytes(db: sqlite3.Connection) -> int:
    pages = "page_count - freelist_count"
    return _one(
        db, f"({pages}) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )


def _crc32(row: Row) -> int:
    return zlib.crc32(row[3], zlib.crc32(f"{row[1]} {row[2]}".encode()))


def _insert(db: sqlite3.Connection, row: Row) -> None:
    db.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?)", (*row, _crc32(row)))


def _checked(stored: tuple[int, str, int, bytes, int]) -> Row | None:
    row = stored[:4]
    return row if isinstance(row[3], bytes) and _crc32(row) == stored[4] else None
