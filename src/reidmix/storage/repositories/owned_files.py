"""The register of model files and upload directories that the gallery created. It deletes no others."""

from collections.abc import Iterable

from sqlalchemy import exists, func, select

from reidmix.storage.database import Transaction, split_ids
from reidmix.storage.records import RegionKind
from reidmix.storage.schema import camera_regions, owned_files, sources


def register_file(transaction: Transaction, name: str, size_bytes: int = 0, source_id: int | None = None) -> None:
    unregister_file(transaction, name)
    transaction.execute(owned_files.insert().values(name=name, size_bytes=size_bytes, source_id=source_id))


def unregister_file(transaction: Transaction, name: str) -> bool:
    """Return whether `name` was registered."""
    return bool(transaction.execute(owned_files.delete().where(owned_files.c.name == name)).rowcount)


def list_names(transaction: Transaction, prefix: str) -> list[str]:
    """Return the names that begin with `prefix`, and belong to no source."""
    conditions = owned_files.c.source_id.is_(None), owned_files.c.name.startswith(prefix)
    return transaction.fetch_column(select(owned_files.c.name).where(*conditions))


def list_names_of_sources(transaction: Transaction, source_ids: Iterable[int]) -> list[str]:
    statements = (select(owned_files.c.name).where(owned_files.c.source_id.in_(ids)) for ids in split_ids(source_ids))
    return [name for statement in statements for name in transaction.fetch_column(statement)]


def count_uploads(transaction: Transaction, camera_id: int) -> int:
    statement = select(func.count()).select_from(owned_files.join(sources))
    return transaction.fetch_scalar(statement.where(sources.c.camera_id == camera_id))


_SOURCE_CAMERA_ID = select(sources.c.camera_id).where(sources.c.id == owned_files.c.source_id).correlate(owned_files)
_IS_MASK = camera_regions.c.kind == RegionKind.PRIVACY_MASK
_ANY_MASK = select(camera_regions.c.id).where(_IS_MASK).limit(1)
_UNMASKED_UPLOAD = (
    select(owned_files.c.name, owned_files.c.source_id)
    .where(
        exists().where(
            _IS_MASK,
            camera_regions.c.camera_id == _SOURCE_CAMERA_ID.scalar_subquery(),
            camera_regions.c.id > owned_files.c.masked_region_id,
        )
    )
    .limit(1)
)


def find_unmasked_upload(transaction: Transaction) -> tuple[str, int] | None:
    """Return the name and source id of an upload to which a privacy mask of its camera has not been applied."""
    row = transaction.execute(_UNMASKED_UPLOAD).first() if transaction.fetch_scalar(_ANY_MASK) else None
    return (row.name, row.source_id) if row else None


def mark_masked(transaction: Transaction, name: str, region_id: int, size_bytes: int) -> None:
    values = {"masked_region_id": region_id, "size_bytes": size_bytes}
    transaction.execute(owned_files.update().where(owned_files.c.name == name).values(values))


def find_earliest_retention_time(transaction: Transaction) -> float | None:
    """Return the retention time of the oldest source whose file the gallery owns."""
    source_ids = select(owned_files.c.source_id)
    return transaction.fetch_scalar(select(func.min(sources.c.retention_time + 0)).where(sources.c.id.in_(source_ids)))
