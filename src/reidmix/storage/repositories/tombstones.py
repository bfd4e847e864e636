"""The boxes of erased sightings. Indexing leaves out tracks that match them, and rendering blurs them."""

import numpy as np
from sqlalchemy import func, select

from reidmix.media.box_table import BOX_ROW_DTYPE, BoxRows
from reidmix.storage.database import Transaction
from reidmix.storage.records import Segment
from reidmix.storage.schema import tombstones


def insert_tombstone(transaction: Transaction, segment: Segment, rows: BoxRows) -> None:
    source = segment.source
    start_time, end_time = (None if source.start is None else source.start + second for second in segment.seconds)
    values = {"source_id": source.id, "camera_id": source.camera_id, "start_time": start_time, "end_time": end_time}
    transaction.execute(tombstones.insert(), values | _build_box_values(rows))


def extend_tombstone(transaction: Transaction, tombstone_id: int, rows: BoxRows) -> None:
    transaction.execute(tombstones.update().where(tombstones.c.id == tombstone_id), _build_box_values(rows))


def read_tombstones(
    transaction: Transaction, source_id: int, frames: tuple[int, int] | None = None
) -> dict[int, BoxRows]:
    """Return the boxes by tombstone id. With `frames`, only of those that overlap that range."""
    statement = select(tombstones.c.id, tombstones.c.boxes).where(tombstones.c.source_id == source_id)
    if frames:
        statement = statement.where(tombstones.c.last_frame >= frames[0], tombstones.c.first_frame <= frames[1])
    return {row.id: np.frombuffer(row.boxes, BOX_ROW_DTYPE) for row in transaction.execute(statement)}


def delete_tombstones(transaction: Transaction, source_id: int) -> None:
    transaction.execute(tombstones.delete().where(tombstones.c.source_id == source_id))


def count_tombstones(transaction: Transaction) -> int:
    return transaction.fetch_scalar(select(func.count()).select_from(tombstones))


def _build_box_values(rows: BoxRows) -> dict[str, object]:
    return {"first_frame": int(rows["frame"][0]), "last_frame": int(rows["frame"][-1]), "boxes": rows.tobytes()}
