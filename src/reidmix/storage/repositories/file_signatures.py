"""The size and timestamps that each file had when it was indexed. Paths are stored as hashes."""

from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select

from reidmix.storage.database import MAX_BOUND_IDS, Transaction
from reidmix.storage.repositories.sources import hash_path
from reidmix.storage.schema import file_signatures


class IndexedFile(NamedTuple):
    signature: bytes
    content_hash: bytes  # of this file; its source may be a longer version
    source_id: int


def find_indexed_files(transaction: Transaction, paths: Sequence[Path]) -> dict[Path, IndexedFile]:
    """`paths` are absolute."""
    path_by_hash, files = {hash_path(path): path for path in paths}, dict[Path, IndexedFile]()
    for path_hashes in batched(path_by_hash, MAX_BOUND_IDS, strict=False):
        rows = transaction.execute(select(file_signatures).where(file_signatures.c.path_hash.in_(path_hashes)))
        files |= {path_by_hash[path_hash]: IndexedFile(*values) for path_hash, *values in rows}
    return files


def store_indexed_files(transaction: Transaction, files: Mapping[Path, IndexedFile]) -> None:
    rows = [{"path_hash": hash_path(path), **file._asdict()} for path, file in files.items()]
    path_hashes = [row["path_hash"] for row in rows]
    transaction.execute(file_signatures.delete().where(file_signatures.c.path_hash.in_(path_hashes)))
    transaction.execute_many(file_signatures.insert(), rows)
