"""The posters, mannequins and other fixed objects that a camera's detector takes for people."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import select

from reidmix.storage.database import Transaction
from reidmix.storage.schema import PAGE_BYTES, fixed_objects


class FixedObject(NamedTuple):
    id: int
    box: list[float]  # left, top, right, bottom, as fractions of the frame
    thumbnail: bytes | None  # None once a user has removed the object; sightings at its box are then kept


def list_objects(transaction: Transaction, camera_id: int | None) -> list[FixedObject]:
    statement = select(*fixed_objects.c[FixedObject._fields]).where(fixed_objects.c.camera_id == camera_id)
    return [FixedObject(*row) for row in transaction.execute(statement.order_by(fixed_objects.c.id))]


def insert_object(transaction: Transaction, camera_id: int, box: Sequence[float], thumbnail: bytes) -> None:
    values = {"camera_id": camera_id, "box": list(box), "padding": bytes(PAGE_BYTES), "thumbnail": thumbnail}
    transaction.execute(fixed_objects.insert(), values)


def set_thumbnail(transaction: Transaction, object_id: int, thumbnail: bytes | None) -> None:
    transaction.execute(fixed_objects.update().where(fixed_objects.c.id == object_id).values(thumbnail=thumbnail))
