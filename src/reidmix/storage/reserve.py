"""Disk space that a gallery holds back, so that it can be opened and erased from when the disk is full."""

import errno
import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from reidmix.files import attach_path_to_errors
from reidmix.storage.private_files import Permissions, write_all

RESERVE_NAME = ".reserve"
RESERVE_BYTES = 8 * 2**20  # the write-ahead log of one batch of deletions, with a margin
_SQLITE_FULL_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_WRITE")


def restore_reserve(gallery_directory: Path, permissions: Permissions) -> None:
    """Raise `OSError` if the disk has no room for the whole reserve. New data must not use that space."""
    path = gallery_directory / RESERVE_NAME
    with attach_path_to_errors(path), permissions.open_for_update(path) as file:
        # Random bytes, because a compressing file system stores zeros in no space.
        write_all(file, os.urandom(max(0, RESERVE_BYTES - file.seek(0, os.SEEK_END))))


def release_reserve(gallery_directory: Path, byte_count: int = RESERVE_BYTES) -> None:
    with suppress(FileNotFoundError):
        path = gallery_directory / RESERVE_NAME
        os.truncate(path, max(0, path.stat().st_size - byte_count))


def is_reserve_depleted(gallery_directory: Path) -> bool:
    with suppress(OSError):
        return (gallery_directory / RESERVE_NAME).stat().st_size < RESERVE_BYTES
    return False


def is_disk_full(error: BaseException | None) -> bool:
    """Return True if `error`, or one of its causes, reports a full disk or an exceeded quota."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorname", None) in _SQLITE_FULL_ERRORS
    return error is not None and is_disk_full(error.__cause__)
