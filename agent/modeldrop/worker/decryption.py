"""Decrypting a release's files into this worker's memory."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modeldrop import system
from modeldrop.protocol.encryption import Cipher, read_records, with_labels_changed
from modeldrop.protocol.errors import Code, Unavailable
from modeldrop.worker import ipc

_MAX_THREADS = 4
"""Writes to one file take turns, so more would only wait."""


class Decryptor:
    """Owns the plain copies of the model's files, which last as long as the worker.

    Every runtime takes a path, and TVM's library can only be loaded from one. So a copy is a
    memfd, a file that is on no file system, and its path is that of its descriptor.
    """

    def __init__(self, cipher_key: bytes) -> None:
        system.disable_core_dumps()
        self.cipher = Cipher(cipher_key)
        self._descriptors: list[int] = []
        self._mappings: list[object] = []

    def plain_load(self, load: ipc.Load) -> ipc.Load:
        plain = load.copy()
        plain["files"] = {role: self._memory_file(path) for role, path in load["files"].items()}
        plain["recipe"] = with_labels_changed(load["recipe"], self.cipher.decrypt_label)
        return plain

    def read(self, path: str) -> bytes:
        return b"".join(self.cipher.decrypt_piece(ciphertext) for _, ciphertext in _records(path))

    def count_as_resident(self) -> None:
        """Map the copies that the runtime only read, or the worker's size would leave them out."""
        mapped = Path("/proc/self/maps").read_text(errors="replace")
        for descriptor in self._descriptors:
            name = str(Path(_path_of(descriptor)).readlink())
            if name not in mapped and os.fstat(descriptor).st_size:
                self._mappings.append(system.map_resident(descriptor))

    def _memory_file(self, path: str) -> str:
        try:
            descriptor = os.memfd_create(f"modeldrop-{len(self._descriptors)}")
            self._decrypt_into(descriptor, _records(path))
        except OSError as error:
            raise Unavailable(
                Code.MODEL_UNAVAILABLE, f"cannot hold the decrypted model: {error.strerror}"
            ) from None
        self._descriptors.append(descriptor)
        return _path_of(descriptor)

    def _decrypt_into(self, descriptor: int, records: Iterator[tuple[int, bytes]]) -> None:
        """On several cores: AES-SIV's MAC is serial within a piece, and takes most of the time."""
        reading = threading.Lock()

        def next_record() -> tuple[int, bytes] | None:
            with reading:
                return next(records, None)

        def work() -> None:
            for offset, ciphertext in iter(next_record, None):
                piece = self.cipher.decrypt_piece(ciphertext)
                while piece:
                    written = os.pwrite(descriptor, piece, offset)
                    piece, offset = piece[written:], offset + written

        count = min(_MAX_THREADS, len(system.allowed_cpus()))
        with ThreadPoolExecutor(count) as threads:
            for done in [threads.submit(work) for _ in range(count)]:
                done.result()


def _records(path: str) -> Iterator[tuple[int, bytes]]:
    try:
        with Path(path).open("rb") as file:
            yield from read_records(file)
    except OSError as error:
        raise Unavailable(Code.DISK_ERROR, f"cannot read {path}: {error.strerror}") from None


def _path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"
