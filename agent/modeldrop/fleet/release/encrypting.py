"""Encrypting a release as it is cut into blobs."""

from collections.abc import Iterator
from pathlib import Path

from modeldrop.fleet.release.chunking import ChunkSet, cut
from modeldrop.protocol.encryption import (
    RECORD_OVERHEAD_BYTES,
    Cipher,
    ModelKey,
    with_labels_changed,
)
from modeldrop.protocol.features import ENCRYPTION
from modeldrop.protocol.release import MAX_BLOB_BYTES, Encryption, File, Release


class EncryptedChunkSet(ChunkSet):
    """Cuts first and encrypts after, so that an edit changes as few blobs as in a plain release.

    The ciphertext is kept in `scratch`, from where it is read as any other file is.
    """

    def __init__(self, key: ModelKey, model: str, scratch: Path) -> None:
        super().__init__()
        self._key_id, self._scratch = key.id, scratch
        self._cipher, self._seed = Cipher(key.cipher_key(model)), key.chunking_seed(model)
        self._files = 0

    def add_file(self, source: Path | bytes) -> File:
        self._files += 1
        path = self._scratch / f"encrypted-{self._files}"
        return self.add_pieces(path, self._write_records(source, path))

    def finished(self, release: Release) -> Release:
        """Also hides what the release's own JSON says of labels. A file's name often tells one."""
        hide = self._cipher.encrypt_label
        samples = tuple(
            sample.model_copy(
                update={
                    "name": str(number),
                    "label": None if sample.label is None else hide(sample.label),
                }
            )
            for number, sample in enumerate(release.samples, 1)
        )
        changes = {
            "requires": (*release.requires, ENCRYPTION),
            "encryption": Encryption(key_id=self._key_id),
            "recipe": with_labels_changed(release.recipe, hide),
            "samples": samples,
        }
        return release.model_copy(update=changes)

    def _write_records(self, source: Path | bytes, path: Path) -> Iterator[bytes]:
        with path.open("xb") as file:
            for piece in cut(source, MAX_BLOB_BYTES - RECORD_OVERHEAD_BYTES, self._seed):
                file.write(record := self._cipher.encrypt_piece(piece))
                yield record
