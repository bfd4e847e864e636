"""Reading and writing the embeddings of sightings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import exists, select

from reidmix.errors import InputError
from reidmix.matching import lsh
from reidmix.matching.similarity import FloatArray
from reidmix.storage.database import Transaction
from reidmix.storage.embedding_files import Ids, MissingRecord, RecordFiles
from reidmix.storage.private_files import sync_paths
from reidmix.storage.records import ConcurrentDeletion
from reidmix.storage.repositories import models
from reidmix.storage.repositories.models import StoredModel
from reidmix.storage.schema import sightings, staged_embeddings


def read_vectors(transaction: Transaction, model: StoredModel, sighting_ids: Ids | Sequence[int]) -> FloatArray:
    """The vector of a sighting that was deleted after the transaction began may be zeros."""
    return _read_records(transaction, model, model.embedding_files.vectors, sighting_ids).astype(np.float32)


def read_sketches(transaction: Transaction, model: StoredModel, sighting_ids: Ids) -> lsh.HashArray:
    return _read_records(transaction, model, model.embedding_files.sketches, sighting_ids)


def _read_records(
    transaction: Transaction, model: StoredModel, files: RecordFiles, sighting_ids: Ids | Sequence[int]
) -> NDArray[Any]:
    try:
        return files.read(np.asarray(sighting_ids, np.int64))
    except MissingRecord as error:
        with transaction.database.read() as latest:
            is_stored = latest.fetch_scalar(select(sightings.c.id).where(sightings.c.id == error.sighting_id))
            if is_stored and models.get_active_model(latest).id == model.id:
                raise InputError(
                    f"{error.path}: is missing or truncated. Restore it, or embed the stored crops again with "
                    "index --rebuild --model MODEL"
                ) from error
        raise ConcurrentDeletion(f"{error.path}: was deleted while it was read; try again") from error


def has_all_vectors(transaction: Transaction, model: StoredModel) -> bool:
    """Return False if a file of `model` is missing or truncated."""
    ids = transaction.fetch_array(select(sightings.c.id).order_by(sightings.c.id), np.dtype([("id", "i8")]))["id"]
    files = model.embedding_files
    return files.vectors.contains(ids) and files.sketches.contains(ids)


def write_vectors(
    transaction: Transaction, model: StoredModel, sighting_ids: Sequence[int], vectors: FloatArray
) -> list[Path]:
    """Write the vectors and their sketches. Return the paths that the caller must flush to disk."""
    ids, files, rounded = np.asarray(sighting_ids, np.int64), model.embedding_files, vectors.astype("<f2")
    sketches = lsh.compute_simhashes(rounded.astype(np.float32), models.read_hyperplanes(transaction, model.id))
    permissions = transaction.permissions
    return files.vectors.write(ids, rounded, permissions) + files.sketches.write(ids, sketches, permissions)


def list_unstaged_ids(transaction: Transaction) -> list[int]:
    is_staged = exists().where(staged_embeddings.c.sighting_id == sightings.c.id)
    return transaction.fetch_column(select(sightings.c.id).where(~is_staged).order_by(sightings.c.id))


def stage_vectors(
    transaction: Transaction, model: StoredModel, sighting_ids: Sequence[int], vectors: FloatArray
) -> None:
    """Store embeddings of the staged `model`."""
    sync_paths(write_vectors(transaction, model, sighting_ids, vectors))
    unstage_vectors(transaction, sighting_ids)
    transaction.execute_many(staged_embeddings.insert(), [{"sighting_id": sighting_id} for sighting_id in sighting_ids])


def unstage_vectors(transaction: Transaction, sighting_ids: Sequence[int]) -> None:
    transaction.execute(staged_embeddings.delete().where(staged_embeddings.c.sighting_id.in_(sighting_ids)))
