"""Aggregates of sightings' time intervals: each person's dwell time, and the people in each camera and hour."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# `timeline` is 0 if dated, and else the source's id; `first` and `last` then count from the source's start.
INTERVAL = np.dtype(
    [(name, "i8") for name in ("person_id", "camera_id", "timeline", "utc_offset")] + [("first", "f8"), ("last", "f8")]
)
HOURLY_COUNT = np.dtype([(name, "i8") for name in ("camera_id", "hour_start", "utc_offset", "person_count")])
HOUR_SECONDS = 3600
_TICKS_PER_SECOND = 100_000  # so that the sum of 2 million people's spans of a year fits 63 bits

Intervals = NDArray[Any]  # of INTERVAL


def compute_dwell_seconds(intervals: Intervals) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the people's ids, and the length of the union of each one's intervals, to the millisecond."""
    if not len(intervals):
        return np.empty(0, np.int64), np.empty(0)
    rows = intervals[np.lexsort((intervals["first"], intervals["timeline"], intervals["person_id"]))]
    first, last = (np.rint(rows[name] * _TICKS_PER_SECOND).astype(np.int64) for name in ("first", "last"))
    is_new_person = np.diff(rows["person_id"], prepend=-1) != 0
    group_starts = np.flatnonzero(is_new_person | (np.diff(rows["timeline"], prepend=-1) != 0))
    # Shift the groups so that they follow one another. One running maximum then serves them all.
    spans = np.maximum.reduceat(last, group_starts) - first[group_starts]
    shifts = np.repeat(spans.cumsum() - spans - first[group_starts], np.diff(group_starts, append=len(rows)))
    covered_until = np.concatenate([[0], np.maximum.accumulate(last + shifts)[:-1]])
    added = (last + shifts - np.maximum(first + shifts, covered_until)).clip(0)
    totals = np.add.reduceat(added, np.flatnonzero(is_new_person))
    return rows["person_id"][is_new_person], (totals / _TICKS_PER_SECOND).round(3)


def count_people_by_hour(intervals: Intervals) -> NDArray[Any]:
    """Return rows of `HOURLY_COUNT` for the dated intervals. Hours are those of each interval's own zone."""
    rows = intervals[intervals["timeline"] == 0]
    first, last = ((rows[name] + rows["utc_offset"]).astype(np.int64) // HOUR_SECONDS for name in ("first", "last"))
    hour_counts = last - first + 1
    rows = rows.repeat(hour_counts)
    hours = np.arange(len(rows)) + (first - hour_counts.cumsum() + hour_counts).repeat(hour_counts)
    keys = np.stack(
        [rows["camera_id"], hours * HOUR_SECONDS - rows["utc_offset"], rows["utc_offset"], rows["person_id"]]
    )
    keys = keys[:, np.lexsort(keys[::-1])]
    differs = np.ones(keys.shape, bool)
    differs[:, 1:] = keys[:, 1:] != keys[:, :-1]
    cell_starts = np.flatnonzero(differs[:3].any(0))
    counts = np.empty(len(cell_starts), HOURLY_COUNT)
    counts["camera_id"], counts["hour_start"], counts["utc_offset"] = keys[:3, cell_starts]
    counts["person_count"] = np.add.reduceat(differs.any(0), cell_starts, dtype=np.int64)
    return counts
