"""The gallery's counters, and the log of changed sightings from which readers catch up."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import func, select, text

from reidmix.storage.database import Transaction
from reidmix.storage.reserve import RESERVE_BYTES
from reidmix.storage.schema import PAGE_BYTES, changes, models, owned_files, state

MAX_LOGGED_CHANGES = 50_000
_EMPTY_DATABASE_BYTES = 2**20  # an upper bound


class Position(NamedTuple):
    """Identifies a state of the sightings' times, cameras and embeddings."""

    epoch: int
    change_id: int


class Counters(NamedTuple):
    last_sighting_id: int
    sighting_count: int
    sighting_bytes: int
    max_duration: float


_COUNTERS = select(*state.c[Counters._fields])
_POSITION = select(state.c.epoch, select(func.coalesce(func.max(changes.c.id), 0)).scalar_subquery())


def get_counters(transaction: Transaction) -> Counters:
    return Counters(*transaction.execute(_COUNTERS).one())


def set_counters(transaction: Transaction, counters: Counters) -> None:
    transaction.execute(state.update(), counters._asdict())


def get_position(transaction: Transaction) -> Position:
    return Position(*transaction.execute(_POSITION).one())


def increment_epoch(transaction: Transaction) -> None:
    """Make readers reload. Inserting, extending and deleting sightings do not need this."""
    transaction.execute(state.update().values(epoch=state.c.epoch + 1))


def log_changes(transaction: Transaction, sighting_ids: Sequence[int]) -> None:
    transaction.execute_many(changes.insert(), [{"sighting_id": sighting_id} for sighting_id in sighting_ids])
    transaction.execute(
        changes.delete().where(changes.c.id <= get_position(transaction).change_id - MAX_LOGGED_CHANGES)
    )


def list_changed_ids(transaction: Transaction, after_change_id: int) -> list[int]:
    """Return the ids of the sightings that changed. At most `MAX_LOGGED_CHANGES` changes may have passed."""
    return sorted(set(transaction.fetch_column(select(changes.c.sighting_id).where(changes.c.id > after_change_id))))


def get_link_options(transaction: Transaction) -> tuple[float | None, bool] | None:
    """Return the threshold and the calibration flag of the last link, or None before the first."""
    options = transaction.fetch_scalar(select(state.c.link_options))
    return options and tuple(options)


def set_link_options(transaction: Transaction, threshold: float | None, calibrate: bool) -> None:
    transaction.execute(state.update().values(link_options=[threshold, calibrate]))


def is_model_provisional(transaction: Transaction) -> bool:
    """Return whether the gallery was created for camera settings, and no caller has chosen its model yet."""
    return transaction.fetch_scalar(select(state.c.is_model_provisional))


def set_model_provisional(transaction: Transaction, is_provisional: bool) -> None:
    transaction.execute(state.update().values(is_model_provisional=is_provisional))


def compute_size_bytes(transaction: Transaction) -> int:
    """Return the size of the blobs, embeddings, uploads, model, reserve and used database pages."""
    page_count, free_count = (transaction.fetch_scalar(text(f"PRAGMA {n}")) for n in ("page_count", "freelist_count"))
    file_bytes = transaction.fetch_scalar(select(func.sum(owned_files.c.size_bytes))) or 0
    return (
        get_counters(transaction).sighting_bytes + file_bytes + (page_count - free_count) * PAGE_BYTES + RESERVE_BYTES
    )


def compute_fixed_bytes(transaction: Transaction) -> int:
    """Return about the size that the gallery would have without footage."""
    model_bytes = select(func.sum(owned_files.c.size_bytes)).where(owned_files.c.name.startswith("model-"))
    hyperplane_bytes = select(func.sum(func.length(models.c.hyperplanes)))
    return (
        (transaction.fetch_scalar(model_bytes) or 0)
        + transaction.fetch_scalar(hyperplane_bytes)
        + RESERVE_BYTES
        + _EMPTY_DATABASE_BYTES
    )
