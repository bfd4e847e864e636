"""The gallery's model: its file, and the hyperplanes of its sketches. A rebuild stages a second model."""

import shutil
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import select

from reidmix.errors import InputError
from reidmix.files import compute_sha256, get_partial_path, open_atomic
from reidmix.matching import lsh
from reidmix.matching.similarity import FloatArray
from reidmix.storage.database import Transaction
from reidmix.storage.embedding_files import EmbeddingFiles
from reidmix.storage.repositories import owned_files, state
from reidmix.storage.schema import models, staged_embeddings

_COLUMNS = select(models.c.id, models.c.file_name, models.c.aliases, models.c.dimension)
_ACTIVE_MODEL = _COLUMNS.where(models.c.state == "active")


class StoredModel(NamedTuple):
    id: int
    file_name: str
    aliases: list[str]
    dimension: int
    gallery_directory: Path

    @property
    def file(self) -> Path:
        return self.gallery_directory / Path(self.file_name).name

    @property
    def embedding_files(self) -> EmbeddingFiles:
        return EmbeddingFiles.locate(self.gallery_directory, self.id, self.dimension)

    def require_file(self) -> Path:
        if not self.file.is_file():
            raise InputError(f"{self.file}: the gallery's model is missing; index --rebuild --model MODEL gives it one")
        return self.file


def _build_model(transaction: Transaction, row: Any) -> StoredModel:
    return StoredModel(row.id, row.file_name, row.aliases, row.dimension, transaction.directory)


def format_file_name(model_file: Path) -> str:
    """Return the name of the gallery's copy of `model_file`. It depends on the content alone."""
    return f"model-{compute_sha256(model_file)[:16]}.safetensors"


def get_active_model(transaction: Transaction) -> StoredModel:
    return _build_model(transaction, transaction.execute(_ACTIVE_MODEL).one())


def find_staged_model(transaction: Transaction) -> StoredModel | None:
    row = transaction.execute(_COLUMNS.where(models.c.state == "staged")).first()
    return _build_model(transaction, row) if row else None


def read_hyperplanes(transaction: Transaction, model_id: int) -> FloatArray:
    return _decode_hyperplanes(transaction.fetch_scalar(select(models.c.hyperplanes).where(models.c.id == model_id)))


_decode_hyperplanes = lru_cache(2)(lsh.read_hyperplanes)


def stage_model(transaction: Transaction, model_file: Path, dimension: int) -> StoredModel:
    """Return the staged model for `model_file`. Any other staged model becomes obsolete."""
    file_name = format_file_name(model_file)
    if (staged := find_staged_model(transaction)) and staged.file_name == file_name:
        return staged
    transaction.execute(models.update().where(models.c.state == "staged").values(state="obsolete"))
    transaction.execute(staged_embeddings.delete())
    values = {"file_name": file_name, "aliases": [], "dimension": dimension}
    statement = models.insert().values(state="staged", hyperplanes=lsh.generate_hyperplanes(dimension), **values)
    return StoredModel(transaction.execute(statement).lastrowid, file_name, [], dimension, transaction.directory)


def copy_model_file(transaction: Transaction, model_file: Path) -> str:
    """Return the copy's name. A file that was in the directory already does not become the gallery's to delete."""
    copy = transaction.directory / format_file_name(model_file)
    if not copy.exists():
        owned_files.register_file(transaction, copy.name, model_file.stat().st_size)
    with open_atomic(copy) as file:
        file.write(model_file.read_bytes())
    return copy.name


def activate_model(transaction: Transaction, model_id: int, file_name: str, aliases: list[str]) -> None:
    """All other models become obsolete."""
    transaction.execute(models.update().where(models.c.id != model_id).values(state="obsolete"))
    values = {"state": "active", "file_name": file_name, "aliases": aliases}
    transaction.execute(models.update().where(models.c.id == model_id).values(values))
    transaction.execute(staged_embeddings.delete())
    state.set_model_provisional(transaction, False)
    state.increment_epoch(transaction)


def delete_obsolete_models(transaction: Transaction) -> None:
    """Delete the embeddings and files of the models that earlier transactions made obsolete."""
    for row in transaction.fetch_rows(_COLUMNS.where(models.c.state == "obsolete")):
        if (directory := _build_model(transaction, row).embedding_files.vectors.directory).exists():
            shutil.rmtree(directory)
        transaction.execute(models.delete().where(models.c.id == row.id))
    used_names = transaction.fetch_column(select(models.c.file_name))
    for name in set(owned_files.list_names(transaction, "model-")).difference(used_names):
        for path in (file := transaction.directory / Path(name).name, get_partial_path(file)):
            path.unlink(missing_ok=True)
        owned_files.unregister_file(transaction, name)
