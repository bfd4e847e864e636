"""Keeping blobs and embeddings consistent with the database across a crash.

A writer records each sighting in the journal before it writes or abandons that sighting's files. After the
transaction, whether it committed or not, `reconcile_files` makes those files agree with the database. If the writer
was killed, the next one does that.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, select

from reidmix.files import attach_path_to_errors
from reidmix.storage.blobs import get_blob_path, get_replacement_path
from reidmix.storage.embedding_files import SHARD_RECORDS, EmbeddingFiles
from reidmix.storage.private_files import Permissions, sync_paths, write_all
from reidmix.storage.schema import models, sightings

JOURNAL_NAME = ".file-journal"


class JournalEntry(NamedTuple):
    sighting_id: int
    blob_directory: str
    revision: int | None  # that the transaction writes; None if it deletes the sighting


def append_entries(gallery_directory: Path, entries: Iterable[JournalEntry], permissions: Permissions) -> None:
    path = gallery_directory / JOURNAL_NAME
    with attach_path_to_errors(path), permissions.open_for_update(path) as file:
        file.seek(0, os.SEEK_END)
        write_all(file, json.dumps(list(entries)).encode() + b"\n")
    sync_paths([path, gallery_directory])


def reconcile_files(gallery_directory: Path, connection: Connection) -> None:
    """Call this with the write lock held, and outside a write transaction. It needs no free space."""
    if not (path := gallery_directory / JOURNAL_NAME).exists():
        return
    entries = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):  # no file was touched for a line that is truncated
            entries += [JournalEntry(*fields) for fields in json.loads(line)]
    stored = dict[int, JournalEntry]()
    columns = sightings.c.id, sightings.c.blob_directory, sightings.c.revision
    for ids in batched({entry.sighting_id for entry in entries}, 10_000, strict=False):
        rows = connection.execute(select(*columns).where(sightings.c.id.in_(ids)))
        stored |= {row.id: JournalEntry(*row) for row in rows}

    changed_directories = set()
    for entry in entries:
        if entry.revision == 0 and entry == stored.get(entry.sighting_id):  # written at its final path
            continue
        blob_path = get_blob_path(gallery_directory, entry.blob_directory, entry.sighting_id)
        changed_directories.add(blob_path.parent)
        with suppress(FileNotFoundError):
            if entry == stored.get(entry.sighting_id):
                get_replacement_path(blob_path).replace(blob_path)
            else:
                get_replacement_path(blob_path).unlink()
        if entry.sighting_id not in stored:
            blob_path.unlink(missing_ok=True)
    for directory in changed_directories:
        with suppress(OSError):  # unless it is empty
            directory.rmdir()
            directory.parent.rmdir()
    deleted_ids = {entry.sighting_id for entry in entries} - stored.keys()
    changed_files = _erase_embeddings(gallery_directory, connection, deleted_ids) if deleted_ids else []
    sync_paths(filter(Path.exists, [*changed_directories, *changed_files]))
    path.unlink()


def _erase_embeddings(gallery_directory: Path, connection: Connection, sighting_ids: set[int]) -> list[Path]:
    ids = np.fromiter(sighting_ids, np.int64)
    empty_shards, changed_paths = [], []
    for shard in np.unique(ids // SHARD_RECORDS).tolist():
        in_shard = sightings.c.id.between(shard * SHARD_RECORDS, (shard + 1) * SHARD_RECORDS - 1)
        if connection.scalar(select(sightings.c.id).where(in_shard).limit(1)) is None:
            empty_shards.append(shard)
    for model_id, dimension in connection.execute(select(models.c.id, models.c.dimension)).all():
        embedding_files = EmbeddingFiles.locate(gallery_directory, model_id, dimension)
        for files in (embedding_files.vectors, embedding_files.sketches):
            for shard in empty_shards:
                files.delete_shard(shard)
            changed_paths += [files.directory, *files.erase(ids)]
    return changed_paths
