"""People, the sightings that belong to them, their names and notes, and rejected sightings."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, bindparam, func, select

from reidmix.errors import NotFound
from reidmix.storage.database import Transaction, split_ids
from reidmix.storage.records import Correction, SightingKind
from reidmix.storage.repositories import summaries
from reidmix.storage.schema import PAGE_BYTES, people, person_notes, rejections, sightings

# `person_id` is -1 for a sighting that is not linked.
MEMBERSHIP = np.dtype([("sighting_id", "i8"), ("person_id", "i8"), ("confidence", "f8"), ("correction", "i1")])
_MEMBERSHIPS = select(
    sightings.c.id,
    func.coalesce(sightings.c.person_id, -1),
    func.coalesce(sightings.c.confidence, 0),
    sightings.c.correction,
)
_CURRENT_ID = func.coalesce(people.c.merged_into, people.c.id)


class Membership(NamedTuple):
    sighting_id: int
    person_id: int
    confidence: float
    correction: int = Correction.NONE


class Notes(NamedTuple):
    name: str = ""
    note: str = ""


def find_current_id(transaction: Transaction, person_id: int) -> int | None:
    """Return the id that a person has now. It differs from `person_id` after a merge."""
    return (
        transaction.fetch_scalar(select(_CURRENT_ID).where(people.c.id == person_id)) if 0 < person_id < 2**63 else None
    )


def get_current_id(transaction: Transaction, person_id: int) -> int:
    if (current_id := find_current_id(transaction, person_id)) is None:
        raise NotFound(f"{transaction.directory}: has no person {person_id}; `reidmix people` lists them")
    return current_id


def find_current_ids(transaction: Transaction, person_ids: Iterable[int]) -> dict[int, int]:
    statements = (select(people.c.id, _CURRENT_ID).where(people.c.id.in_(ids)) for ids in split_ids(person_ids))
    return {row[0]: row[1] for statement in statements for row in transaction.execute(statement)}


def insert_person(transaction: Transaction) -> int:
    return insert_people(transaction, 1)[0]


def insert_people(transaction: Transaction, count: int) -> list[int]:
    """Return the new ids in ascending order. The caller must give each a sighting in the same transaction."""
    transaction.execute_many(people.insert(), [{"version": 0}] * count)
    return transaction.fetch_column(select(people.c.id).order_by(people.c.id.desc()).limit(count))[::-1]


def list_person_ids(
    transaction: Transaction, before_id: int | None = None, limit: int | None = None, offset: int = 0
) -> list[int]:
    """Return the ids in descending order."""
    statement = select(people.c.id).where(people.c.merged_into.is_(None)).order_by(people.c.id.desc())
    statement = statement if before_id is None else statement.where(people.c.id < before_id)
    return transaction.fetch_column(statement.limit(limit).offset(offset))


def count_people(transaction: Transaction) -> int:
    return transaction.fetch_scalar(select(func.count()).where(people.c.merged_into.is_(None)))


def _fetch_memberships(transaction: Transaction, column: ColumnElement[int], ids: Iterable[int]) -> NDArray[Any]:
    parts = [transaction.fetch_array(_MEMBERSHIPS.where(column.in_(batch)), MEMBERSHIP) for batch in split_ids(ids)]
    return np.concatenate([np.empty(0, MEMBERSHIP), *parts])


def read_memberships(transaction: Transaction, sighting_ids: Iterable[int]) -> NDArray[Any]:
    return _fetch_memberships(transaction, sightings.c.id, sighting_ids)


def read_members(transaction: Transaction, person_ids: Iterable[int]) -> NDArray[Any]:
    return _fetch_memberships(transaction, sightings.c.person_id, person_ids)


def read_all_memberships(transaction: Transaction) -> NDArray[Any]:
    """Return rows of `MEMBERSHIP` for all linked sightings."""
    return transaction.fetch_array(_MEMBERSHIPS.where(sightings.c.person_id + 0 > 0), MEMBERSHIP)


def list_sighting_ids(transaction: Transaction, person_id: int) -> list[int]:
    return sorted(read_members(transaction, [person_id])["sighting_id"].tolist())


def _match_unlinked(transaction: Transaction) -> ColumnElement[bool]:
    """Untracked boxes are linked only in a gallery without tracks."""
    is_unlinked, kinds = sightings.c.person_id.is_(None), [SightingKind.IMAGE, SightingKind.TRACK]

    def has_sighting(*conditions: ColumnElement[bool]) -> bool:
        return transaction.fetch_scalar(select(sightings.c.id).where(*conditions).limit(1)) is not None

    if has_sighting(is_unlinked, sightings.c.kind == SightingKind.BOX):
        kinds += [] if has_sighting(sightings.c.kind == SightingKind.TRACK) else [SightingKind.BOX]
    return is_unlinked & sightings.c.kind.in_(kinds)


def list_unlinked_ids(transaction: Transaction, limit: int | None = None) -> list[int]:
    """Return the sightings that linking would give to a person."""
    return transaction.fetch_column(select(sightings.c.id).where(_match_unlinked(transaction)).limit(limit))


def count_unlinked(transaction: Transaction) -> int:
    return transaction.fetch_scalar(select(func.count()).where(_match_unlinked(transaction)))


def set_memberships(transaction: Transaction, memberships: Sequence[Membership]) -> None:
    """A person who is left without sightings is deleted."""
    statement = sightings.update().where(sightings.c.id == bindparam("sighting_id"))
    with summaries.track_changes(transaction, [membership.sighting_id for membership in memberships]):
        transaction.execute_many(statement, [membership._asdict() for membership in memberships])


def pin_sightings(transaction: Transaction, sighting_ids: Iterable[int]) -> None:
    """Keep linked sightings with their person. Their confidence and verification do not change."""
    for ids in split_ids(sighting_ids):
        is_unpinned = sightings.c.id.in_(ids) & (sightings.c.correction == Correction.NONE)
        transaction.execute(sightings.update().where(is_unpinned).values(correction=Correction.PINNED))


def find_corrected_ids(transaction: Transaction, person_ids: Iterable[int | None]) -> set[int]:
    """Return those of `person_ids` whom a user named or corrected. Both actions pin one of the person's sightings."""
    members = read_members(transaction, filter(None, set(person_ids)))
    return set(members["person_id"][members["correction"] != Correction.NONE].tolist())


def merge_person(transaction: Transaction, person_id: int, into_id: int) -> None:
    """Move the sightings of `person_id`. That id, and those merged into it, then resolve to `into_id`."""
    is_alias = (people.c.id == person_id) | (people.c.merged_into == person_id)
    transaction.execute(people.update().where(is_alias).values(merged_into=into_id))
    transaction.execute(person_notes.delete().where(person_notes.c.person_id == person_id))
    with summaries.track_changes(transaction, list_sighting_ids(transaction, person_id)):
        transaction.execute(sightings.update().where(sightings.c.person_id == person_id).values(person_id=into_id))


def read_notes(transaction: Transaction, person_ids: Iterable[int]) -> dict[int, Notes]:
    """People without a name and a note are omitted."""
    columns = select(*person_notes.c["person_id", "name", "note"])
    statements = (columns.where(person_notes.c.person_id.in_(ids)) for ids in split_ids(person_ids))
    return {
        row.person_id: Notes(row.name, row.note) for statement in statements for row in transaction.execute(statement)
    }


def set_notes(transaction: Transaction, person_id: int, notes: Notes) -> None:
    transaction.execute(person_notes.delete().where(person_notes.c.person_id == person_id))
    if any(notes):
        transaction.execute(
            person_notes.insert(), {"person_id": person_id, "padding": bytes(PAGE_BYTES), **notes._asdict()}
        )
    transaction.execute(people.update().where(people.c.id == person_id).values(version=people.c.version + 1))


def add_rejection(transaction: Transaction, sighting_id: int, person_id: int) -> None:
    is_same = (rejections.c.sighting_id == sighting_id) & (rejections.c.person_id == person_id)
    transaction.execute(rejections.delete().where(is_same))
    transaction.execute(rejections.insert().values(sighting_id=sighting_id, person_id=person_id))


def list_rejected_ids(transaction: Transaction, person_id: int) -> list[int]:
    """Return the sightings that a user said are not this person, unless they have since joined that person."""
    aliases = select(people.c.id).where((people.c.id == person_id) | (people.c.merged_into == person_id))
    statement = select(sightings.c.id).join_from(rejections, sightings).where(rejections.c.person_id.in_(aliases))
    return transaction.fetch_column(statement.where(sightings.c.person_id.is_distinct_from(person_id)))


def list_rejections(transaction: Transaction) -> list[tuple[int, int]]:
    """Return each rejected sighting's id, with the current id of the person whom it is not."""
    rows = transaction.execute(select(rejections.c.sighting_id, _CURRENT_ID).join_from(rejections, people))
    return [(row[0], row[1]) for row in rows]
