"""Creating files with the permissions of the gallery's database, and flushing them to disk."""

import os
import stat
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Self

_MAX_SYNC_THREADS = 16


@dataclass(frozen=True)
class Permissions:
    """An owner who shares the database with a group thereby shares the blobs and the embeddings too."""

    file_mode: int

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls(stat.S_IMODE(path.stat().st_mode) & 0o660 | 0o600)

    def create_directory(self, directory: Path) -> None:
        if not directory.is_dir():
            self.create_directory(directory.parent)
            directory.mkdir(0o700, exist_ok=True)
            if self.file_mode != 0o600:
                directory.chmod(self.file_mode | (self.file_mode & 0o440) >> 2)
            sync_paths([directory.parent])

    def open_for_update(self, path: Path) -> FileIO:
        """Open `path` for reading and writing without truncating it. It is created if it is missing."""
        with suppress(FileNotFoundError):
            return FileIO(path, "r+")
        self.create_directory(path.parent)
        file = FileIO(path, "x+", opener=lambda name, flags: os.open(name, flags, 0o600))
        if self.file_mode != 0o600:
            path.chmod(self.file_mode)
        return file


def write_all(file: FileIO, content: bytes) -> None:
    """An unbuffered write may be partial, as on a nearly full disk."""
    view = memoryview(content)
    while view:
        view = view[file.write(view) :]


def sync_paths(paths: Iterable[Path]) -> None:
    """Flush files and directories. Concurrent calls of fsync share one commit of the file system's journal."""
    if len(unique_paths := set(paths)) <= 2:
        for path in unique_paths:
            _sync_path(path)
        return
    with ThreadPoolExecutor(_MAX_SYNC_THREADS) as executor:
        list(executor.map(_sync_path, unique_paths))


def _sync_path(path: Path) -> None:
    is_directory = path.is_dir()
    if is_directory and os.name == "nt":  # Windows cannot open a directory
        return
    descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
