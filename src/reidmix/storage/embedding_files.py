"""Embeddings and their SimHash sketches, as fixed-size records at an offset that the sighting's id determines.

A record exists at exactly one position, so overwriting it with zeros erases it, and needs no free space.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.files import attach_path_to_errors
from reidmix.matching.lsh import HASH_WORDS
from reidmix.storage.layout import EMBEDDINGS_NAME
from reidmix.storage.private_files import Permissions, write_all

SHARD_RECORDS = 2**14
_MAX_SKIPPED_BYTES = 8192  # on average for each record, up to which one sequential read is faster than many seeks

Ids = NDArray[np.int64]


class MissingRecord(Exception):
    def __init__(self, path: Path, sighting_id: int) -> None:
        super().__init__(path, sighting_id)
        self.path, self.sighting_id = path, sighting_id


@dataclass(frozen=True)
class RecordFiles:
    """A table of `width` values of `dtype` for each id, in shards of `SHARD_RECORDS` ids."""

    directory: Path
    suffix: str
    dtype: str
    width: int

    @property
    def record_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize

    def get_shard_path(self, shard: int) -> str:
        return f"{self.directory}/{shard}{self.suffix}"

    def read(self, ids: Ids) -> NDArray[Any]:
        """Return the records of `ids`. An erased one is zeros. Raise `MissingRecord` if its file is gone or short."""
        records, size = np.empty((len(ids), self.width), self.dtype), self.record_bytes
        for shard, indices, slots in _group_by_shard(ids):
            first, last, content = int(slots[0]), int(slots[-1]), b""
            is_dense = (last - first + 1 - len(slots)) * size <= _MAX_SKIPPED_BYTES * len(slots)
            with suppress(FileNotFoundError), FileIO(self.get_shard_path(shard)) as file:
                if is_dense:
                    content = _read_at(file, first * size, (last - first + 1) * size)
                else:
                    content = b"".join([_read_at(file, slot * size, size) for slot in slots.tolist()])
            if len(content) != size * (last - first + 1 if is_dense else len(slots)):
                raise MissingRecord(Path(self.get_shard_path(shard)), int(ids[indices[-1]]))
            block = np.frombuffer(content, self.dtype).reshape(-1, self.width)
            records[indices] = block[slots - first] if is_dense else block
        return records

    def contains(self, ids: Ids) -> bool:
        """Return whether the files are long enough to hold all of `ids`."""
        for shard, _, slots in _group_by_shard(ids):
            path = Path(self.get_shard_path(shard))
            if not path.is_file() or path.stat().st_size < (slots[-1] + 1) * self.record_bytes:
                return False
        return True

    def write(self, ids: Ids, records: NDArray[Any], permissions: Permissions) -> list[Path]:
        """Return the paths that the caller must flush to disk."""
        paths, records = [self.directory], records.astype(self.dtype, copy=False)
        for shard, indices, slots in _group_by_shard(ids):
            paths.append(path := Path(self.get_shard_path(shard)))
            with attach_path_to_errors(path), permissions.open_for_update(path) as file:
                for run in np.split(np.arange(len(slots)), np.flatnonzero(np.diff(slots) != 1) + 1):
                    file.seek(int(slots[run[0]]) * self.record_bytes)
                    write_all(file, records[indices[run]].tobytes())
        return paths

    def erase(self, ids: Ids) -> list[Path]:
        """Overwrite the records of `ids` with zeros. Return the paths that the caller must flush to disk."""
        paths = []
        for shard, _, slots in _group_by_shard(ids):
            path = Path(self.get_shard_path(shard))
            with suppress(FileNotFoundError), attach_path_to_errors(path), FileIO(path, "r+") as file:
                paths.append(path)
                for offset in (slots * self.record_bytes).tolist():
                    # Trailing zeros may be a hole, and writing to one would need free space.
                    if length := len(_read_at(file, offset, self.record_bytes).rstrip(b"\0")):
                        file.seek(offset)
                        write_all(file, bytes(length))
        return paths

    def delete_shard(self, shard: int) -> None:
        Path(self.get_shard_path(shard)).unlink(missing_ok=True)


@dataclass(frozen=True)
class EmbeddingFiles:
    """One model's embeddings: the mean of a sighting's crops' unit vectors, not calibrated."""

    vectors: RecordFiles
    sketches: RecordFiles

    @classmethod
    def locate(cls, gallery_directory: Path, model_id: int, dimension: int) -> Self:
        directory = gallery_directory / EMBEDDINGS_NAME / str(model_id)
        return cls(
            RecordFiles(directory, ".vectors", "<f2", dimension), RecordFiles(directory, ".sketches", "<u8", HASH_WORDS)
        )

    @property
    def record_bytes(self) -> int:
        return self.vectors.record_bytes + self.sketches.record_bytes


def _read_at(file: FileIO, offset: int, size: int) -> bytes:
    if sys.platform != "win32":  # one system call, and so one release of the GIL
        return os.pread(file.fileno(), size, offset)
    file.seek(offset)
    return file.read(size)


def _group_by_shard(ids: Ids) -> Iterator[tuple[int, NDArray[np.intp], Ids]]:
    """Yield each shard's number, the indices of its `ids`, and their slots in ascending order."""
    order = np.argsort(ids)
    shards, slots = np.divmod(ids[order], SHARD_RECORDS)
    starts = np.flatnonzero(np.diff(shards, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(ids)], strict=False):
        yield int(shards[start]), order[start:end], slots[start:end]
