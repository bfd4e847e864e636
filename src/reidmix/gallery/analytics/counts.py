"""How many people each camera saw in each hour, and how long each person was in view."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta, timezone
from functools import cache
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from reidmix.storage.database import Transaction
from reidmix.storage.intervals import INTERVAL, Intervals, compute_dwell_seconds, count_people_by_hour
from reidmix.storage.records import Sighting, SightingFilter
from reidmix.storage.repositories import cameras, summaries


class HourlyCount(TypedDict):
    camera: str | None
    hour: str | None  # None for undated footage
    people: int


class Counts(TypedDict):
    people: int
    counts: list[HourlyCount]
    stays: list[float]  # each person's seconds in view, in ascending order


def compute_counts(transaction: Transaction, sighting_filter: SightingFilter) -> Counts:
    """Count the linked sightings that pass `sighting_filter`. Without a filter, the stored totals are read."""
    if sighting_filter.is_unrestricted:
        dwell_seconds, hourly_counts = (
            summaries.read_dwell_seconds(transaction),
            summaries.read_hourly_counts(transaction),
        )
        undated_counts = summaries.count_undated_people(transaction)
    else:
        intervals = summaries.read_intervals(transaction, sighting_filter)
        dwell_seconds, hourly_counts = compute_dwell_seconds(intervals)[1], count_people_by_hour(intervals)
        undated_counts = _count_undated_people(intervals)
    counts = _format_counts(hourly_counts, undated_counts, cameras.list_camera_names(transaction))
    return {"people": len(dwell_seconds), "counts": counts, "stays": np.sort(dwell_seconds).tolist()}


def list_hourly_counts(sightings: Iterable[Sighting]) -> list[HourlyCount]:
    intervals = build_intervals(sighting_list := list(sightings))
    camera_names = {sighting.source.camera_id or 0: sighting.source.camera or "" for sighting in sighting_list}
    return _format_counts(count_people_by_hour(intervals), _count_undated_people(intervals), camera_names)


def build_intervals(sightings: Iterable[Sighting]) -> Intervals:
    def build_row(sighting: Sighting) -> tuple[float, ...]:
        (source, _, _, (first, _)), (last_source, _, _, (_, last)) = sighting.segments[0], sighting.segments[-1]
        keys = sighting.person or 0, source.camera_id or 0, source.id if source.start is None else 0
        return *keys, source.utc_offset or 0, (source.start or 0) + first, (last_source.start or 0) + last

    return np.fromiter(map(build_row, sightings), INTERVAL)


def _count_undated_people(intervals: Intervals) -> dict[int, int]:
    pairs = set(intervals[intervals["timeline"] != 0][["camera_id", "person_id"]].tolist())
    return Counter(camera_id for camera_id, _ in pairs)


def _format_counts(
    hourly_counts: NDArray[Any], undated_counts: Mapping[int, int], camera_names: Mapping[int, str]
) -> list[HourlyCount]:
    @cache
    def format_hour(hour_start: int, utc_offset: int) -> str:
        return datetime.fromtimestamp(hour_start, timezone(timedelta(0, utc_offset))).isoformat()

    rows = [(camera_names.get(camera_id, ""), "", count) for camera_id, count in undated_counts.items()]
    rows += [
        (camera_names.get(camera_id, ""), format_hour(hour_start, utc_offset), count)
        for camera_id, hour_start, utc_offset, count in hourly_counts.tolist()
    ]
    return [{"camera": camera or None, "hour": hour or None, "people": count} for camera, hour, count in sorted(rows)]
