"""The prior for two sightings that are close in time. Without it, links get rarer as a gallery grows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.linking import MIN_PRIOR_TRACKS
from reidmix.matching.similarity import IndexArray

VISIT_SECONDS = 900.0
_VISIT_SHARE = 0.5  # of a sighting's partners that lie within `VISIT_SECONDS` of it


def compute_gap_seconds(table: NDArray[Any], rows: IndexArray, neighbours: IndexArray) -> NDArray[np.float64]:
    """Return the time between each of `rows` and each of its `neighbours`. It is NaN if either is undated."""
    first, last = (np.where(table["is_dated"], table[name], np.nan) for name in ("first", "last"))
    return np.maximum(first[neighbours] - last[rows, None], first[rows, None] - last[neighbours])


def compute_proximity_bonuses(
    table: NDArray[Any], rows: IndexArray, gap_seconds: NDArray[np.float64], sighting_count: int
) -> NDArray[np.float64]:
    """Return the nats by which each pair's prior exceeds that of a random pair among `sighting_count`.

    It is 0 for a pair that is not within `VISIT_SECONDS`, and in a gallery that spans no more than that.
    """
    firsts, lasts = (np.sort(table[name][table["is_dated"]]) for name in ("first", "last"))
    nearby_counts = firsts.searchsorted(table["last"][rows] + VISIT_SECONDS, "right") - lasts.searchsorted(
        table["first"][rows] - VISIT_SECONDS
    )
    concentrations = max(sighting_count, MIN_PRIOR_TRACKS) / np.maximum(nearby_counts, MIN_PRIOR_TRACKS)
    return np.where(gap_seconds <= VISIT_SECONDS, np.log(1 + _VISIT_SHARE * (concentrations[:, None] - 1)), 0)
