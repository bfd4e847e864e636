"""Recognising an unchanged file by its size and timestamps, without reading it."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from reidmix.errors import InputError
from reidmix.media.images import compute_content_hash
from reidmix.media.listing import read_frame_sequence
from reidmix.storage.database import Transaction
from reidmix.storage.repositories import file_signatures
from reidmix.storage.repositories.file_signatures import IndexedFile

_COARSE_TIMESTAMP_SECONDS = 2  # the resolution of FAT


def compute_signature(path: Path) -> bytes | None:
    """Return a hash that changes with the file, or with a directory's frames. None if it would be unreliable."""
    with suppress(OSError, InputError):
        if path.is_dir():
            files = read_frame_sequence(path)[0]
        else:  # an image may lie inside another file
            files = [path.parent if not path.exists() and path.parent.is_file() else path]
        statuses = [file.stat() for file in files]
        # With coarse timestamps, a file that was just modified could change again and keep its signature.
        if not any(
            s.st_mtime_ns % 10**9 == 0 and abs(time.time() - s.st_mtime) <= _COARSE_TIMESTAMP_SECONDS for s in statuses
        ):
            fields = [
                (file.name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in zip(files, statuses, strict=True)
            ]
            return hashlib.sha256(ascii(fields).encode()).digest()[:16]
    return None


def find_unchanged_files(transaction: Transaction, paths: Sequence[Path]) -> dict[Path, IndexedFile]:
    """Return those of the absolute `paths` that are as they were when they were indexed."""
    indexed_files = file_signatures.find_indexed_files(transaction, paths)
    return {path: file for path, file in indexed_files.items() if file.signature == compute_signature(path)}


def find_content_hash(transaction: Transaction, path: Path) -> bytes | None:
    """Return the content hash of the file at the absolute `path`, or None if it cannot be read."""
    if file := find_unchanged_files(transaction, [path]).get(path):
        return file.content_hash
    with suppress(InputError):
        return compute_content_hash(path)
    return None
