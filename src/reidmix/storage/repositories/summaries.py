"""Totals that are derived from linked sightings: each person's dwell time, and the people in each camera and hour.

They are updated in the transaction that changes the sightings, so that reading them scans no sightings.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, bindparam, case, func, select

from reidmix.storage.database import Transaction, split_ids
from reidmix.storage.intervals import (
    HOUR_SECONDS,
    HOURLY_COUNT,
    INTERVAL,
    Intervals,
    compute_dwell_seconds,
    count_people_by_hour,
)
from reidmix.storage.records import Sighting, SightingFilter
from reidmix.storage.repositories.sightings import FIRST_TIME, LAST_TIME, WITH_FIRST_SEGMENT, build_conditions
from reidmix.storage.schema import hourly_counts, people, segments, sightings, sources

_INTERVALS = (
    select(
        sightings.c.person_id,
        func.coalesce(sightings.c.camera_id, 0),
        case((sightings.c.start_time.is_(None), segments.c.source_id), else_=0),
        func.coalesce(sources.c.utc_offset, 0),
        FIRST_TIME,
        LAST_TIME,
    )
    .select_from(WITH_FIRST_SEGMENT.join(sources, sources.c.id == segments.c.source_id))
    .where(sightings.c.person_id + 0 > 0)  # the sum keeps SQLite from choosing the index of people
)


def read_intervals(transaction: Transaction, sighting_filter: SightingFilter) -> Intervals:
    """Return the intervals of the linked sightings that pass `sighting_filter`."""
    return _fetch_intervals(transaction, *build_conditions(transaction, sighting_filter))


def _fetch_intervals(transaction: Transaction, *conditions: ColumnElement[bool]) -> Intervals:
    return transaction.fetch_array(_INTERVALS.where(*conditions), INTERVAL)


def _fetch_intervals_by_id(transaction: Transaction, sighting_ids: Iterable[int]) -> Intervals:
    parts = [_fetch_intervals(transaction, sightings.c.id.in_(ids)) for ids in split_ids(sighting_ids)]
    return np.concatenate([np.empty(0, INTERVAL), *parts])


def read_hourly_counts(transaction: Transaction) -> NDArray[Any]:
    return transaction.fetch_array(select(hourly_counts), HOURLY_COUNT)


def count_undated_people(transaction: Transaction) -> dict[int, int]:
    """Return the number of people in each camera's undated sightings. The unknown camera is 0."""
    camera_id = func.coalesce(sightings.c.camera_id, 0)
    statement = select(camera_id, func.count(sightings.c.person_id.distinct())).where(sightings.c.start_time.is_(None))
    return {key: count for key, count in transaction.execute(statement.group_by(camera_id)) if count}


def read_dwell_seconds(transaction: Transaction) -> NDArray[np.float64]:
    statement = select(people.c.dwell_seconds).where(people.c.sighting_count > 0)
    return transaction.fetch_array(statement, np.dtype([("seconds", "f8")]))["seconds"]


@contextmanager
def track_changes(transaction: Transaction, sighting_ids: Sequence[int]) -> Iterator[None]:
    """Refresh the totals after the body has changed the people, cameras or times of `sighting_ids`.

    A person who has no sighting left is deleted, unless they were merged into another.
    """
    before = _fetch_intervals_by_id(transaction, sighting_ids)
    yield
    _refresh_totals(transaction, np.concatenate([before, _fetch_intervals_by_id(transaction, sighting_ids)]))


def refresh_extended(transaction: Transaction, previous_sightings: Sequence[Sighting]) -> None:
    """Refresh the totals after sightings have grown."""
    if linked_ids := [sighting.id for sighting in previous_sightings if sighting.person]:
        _refresh_totals(transaction, _fetch_intervals_by_id(transaction, linked_ids))


def refresh_all(transaction: Transaction) -> None:
    _refresh_totals(transaction, _fetch_intervals(transaction))


def _refresh_totals(transaction: Transaction, changed: Intervals) -> None:
    for person_ids in split_ids(np.unique(changed["person_id"]).tolist()):
        _refresh_people(transaction, person_ids)
    dated = changed[changed["timeline"] == 0]
    for camera_id in np.unique(dated["camera_id"]).tolist():
        own = np.sort(dated[dated["camera_id"] == camera_id], order="first")
        ends = np.maximum.accumulate(own["last"])
        starts = np.flatnonzero(own["first"] > np.append(-np.inf, ends[:-1]) + 2 * HOUR_SECONDS)
        for first, last in zip(own["first"][starts].tolist(), ends[np.append(starts[1:], 0) - 1].tolist(), strict=True):
            _refresh_hours(transaction, camera_id, first - HOUR_SECONDS, last)


def _refresh_people(transaction: Transaction, person_ids: Sequence[int]) -> None:
    intervals = _fetch_intervals(transaction, sightings.c.person_id.in_(person_ids))
    (ids, seconds), counts = compute_dwell_seconds(intervals), np.unique(intervals["person_id"], return_counts=True)[1]
    transaction.execute_many(
        people.update().where(people.c.id == bindparam("person_id")).values(version=people.c.version + 1),
        [
            {"person_id": person_id, "sighting_count": count, "dwell_seconds": dwell_seconds}
            for person_id, count, dwell_seconds in zip(ids.tolist(), counts.tolist(), seconds.tolist(), strict=True)
        ],
    )
    if empty_ids := list(set(person_ids).difference(ids.tolist())):
        transaction.execute(people.update().where(people.c.id.in_(empty_ids)).values(sighting_count=0, dwell_seconds=0))
        transaction.execute(
            people.delete().where(people.c.id.in_(empty_ids), func.coalesce(people.c.merged_into, 0) == 0)
        )


def _refresh_hours(transaction: Transaction, camera_id: int, first_start: float, last_start: float) -> None:
    """Count again in the hours of `camera_id` that start from `first_start` to `last_start`."""
    conditions = build_conditions(transaction, SightingFilter(None, first_start, last_start + HOUR_SECONDS))
    counts = count_people_by_hour(
        _fetch_intervals(transaction, sightings.c.camera_id == (camera_id or None), *conditions)
    )
    counts = counts[(counts["hour_start"] >= first_start) & (counts["hour_start"] <= last_start)]
    is_stale = (hourly_counts.c.camera_id == camera_id) & hourly_counts.c.hour_start.between(first_start, last_start)
    transaction.execute(hourly_counts.delete().where(is_stale))
    names = hourly_counts.c.keys()
    transaction.execute_many(hourly_counts.insert(), [dict(zip(names, row, strict=True)) for row in counts.tolist()])
