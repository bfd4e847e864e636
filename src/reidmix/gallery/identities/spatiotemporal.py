"""Spatiotemporal evidence on two tracks: they are simultaneous, one continues the other, or their transition is usual.

`table` is an array of `INDEX_ROW`, and pairs are of its rows.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.similarity import IndexArray, sample_evenly
from reidmix.media.box_table import BoxRows
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.storage.records import SightingKind
from reidmix.tracking.kalman import KalmanBoxFilters

Pair = tuple[int, int]
RowBoxReader = Callable[[int], BoxRows | None]

MAX_GAP_SECONDS = 10.0  # between a track and its continuation
MAX_FRAGMENT_SHARE = 0.25  # of the other track's span
MAX_CONTINUATION_BONUS, MAX_TRANSITION_BONUS = 6.0, 4.0  # nats
_CHANCE_CONTINUATION_SCORE = 1.0  # nats; people use the same doors and paths
_MIN_TRANSITIONS, _MAX_TRANSITIONS = 5, 200  # confident links between two cameras
_MAX_TRANSITION_SECONDS = 900.0


def _get_timelines(table: NDArray[Any]) -> tuple[IndexArray, NDArray[np.float64], NDArray[np.float64]]:
    """Return each row's timeline, first second and last second. A camera's dated videos share a timeline."""
    return np.where(table["is_dated"], -table["camera_id"], table["source_id"]), table["first"], table["last"]


def find_cannot_link_pairs(table: NDArray[Any], read_boxes: RowBoxReader, is_new: NDArray[np.bool_]) -> Iterator[Pair]:
    """Yield the pairs, with a new row, that one camera saw at once, or that are in one photo."""
    timeline, first, last = _get_timelines(table)
    timeline = np.where(table["kind"] != SightingKind.IMAGE, timeline, table["source_id"])
    active_rows: list[int] = []
    for row in np.lexsort((first, timeline)).tolist():
        active_rows = [other for other in active_rows if timeline[other] == timeline[row] and last[other] >= first[row]]
        for other in active_rows if is_new[row] else (other for other in active_rows if is_new[other]):
            if table["source_id"][row] != table["source_id"][other] or _have_common_frame(
                read_boxes(row), read_boxes(other)
            ):
                yield other, row
        active_rows.append(row)


def find_fragments(table: NDArray[Any], cannot_link_pairs: Iterable[Pair]) -> set[int]:
    """Return the tracks that are simultaneous with a much longer one. Each may be the remnant of an identity switch.

    If it joined its person first, its cannot-link constraint would keep the longer track out.
    """
    spans = (table["last"] - table["first"]).tolist()
    return {
        row
        for pair in cannot_link_pairs
        for row, other in (pair, pair[::-1])
        if spans[row] < MAX_FRAGMENT_SHARE * spans[other]
    }


def _have_common_frame(first: BoxRows | None, second: BoxRows | None) -> bool:
    """Overlapping spans do not suffice, because a tracker may switch a person to a new id and back."""
    if first is None or second is None:
        return True
    indices = second["frame"].searchsorted(first["frame"]).clip(max=len(second) - 1)
    return bool((second["frame"][indices] == first["frame"]).any())


def score_track_continuations(table: NDArray[Any], read_boxes: RowBoxReader, pairs: IndexArray) -> dict[Pair, float]:
    """Return a bonus in nats where a track begins soon after another ended, near its predicted position."""
    timeline, first, last = _get_timelines(table)
    before, after = _order_pairs(pairs, first)
    gaps = first[after] - last[before]
    is_within_gap = (timeline[before] == timeline[after]) & (gaps > 0) & (gaps <= MAX_GAP_SECONDS)
    bonuses = {}
    for earlier_row, later_row, gap in zip(
        before[is_within_gap].tolist(), after[is_within_gap].tolist(), gaps[is_within_gap].tolist(), strict=True
    ):
        earlier_boxes, later_boxes = read_boxes(earlier_row), read_boxes(later_row)
        if earlier_boxes is not None and later_boxes is not None:
            motion = _estimate_end_motion(earlier_boxes, last[earlier_row] - first[earlier_row])
            ratio = motion.score_boxes(xywh_to_xyxy(later_boxes["box"][:1]), gap)[0, 0]
            bonuses[earlier_row, later_row] = float(
                np.clip(ratio - _CHANCE_CONTINUATION_SCORE, 0, MAX_CONTINUATION_BONUS)
            )
    return bonuses


def _estimate_end_motion(rows: BoxRows, duration_seconds: float) -> KalmanBoxFilters:
    """Return a Kalman filter fitted to the last boxes of `rows`. Second 0 is the track's end."""
    seconds = np.interp(rows["frame"], rows["frame"][[0, -1]], (-duration_seconds, 0))
    recent = np.flatnonzero(seconds >= -1.5)
    first, *others = recent[sample_evenly(len(recent), 4)]
    motion, boxes = KalmanBoxFilters(), xywh_to_xyxy(rows["box"])[:, None]
    motion.add_filters(boxes[first], seconds[first])
    for index in others:
        motion.update_filters([0], boxes[index], np.ones(1), seconds[index])
    return motion


def score_transition_times(table: NDArray[Any], people: IndexArray, pairs: IndexArray) -> dict[Pair, float]:
    """Return a bonus in nats where the time between two cameras is usual for them.

    `people` holds each row's person where that is confident, and else -1. Their consecutive sightings give a kernel
    density estimate of the transition time for each pair of cameras, which is compared with a uniform distribution.
    """
    _, first, last = _get_timelines(table)
    is_dated, camera = table["is_dated"], table["camera_id"].astype(np.int64)
    confident_rows = np.flatnonzero(is_dated & (people >= 0))
    confident_rows = confident_rows[np.lexsort((first[confident_rows], people[confident_rows]))]
    steps = np.stack([confident_rows[:-1], confident_rows[1:]], 1)[
        people[confident_rows[:-1]] == people[confident_rows[1:]]
    ]

    def select_transitions(row_pairs: IndexArray) -> tuple[IndexArray, IndexArray, NDArray[np.float64]]:
        before, after = _order_pairs(row_pairs, first)
        seconds = first[after] - last[before]
        is_transition = (
            is_dated[before] & is_dated[after] & (camera[before] != camera[after]) & (seconds < _MAX_TRANSITION_SECONDS)
        )
        return (
            np.stack([before, after], 1)[is_transition],
            (camera[before] << 32 | camera[after])[is_transition],
            seconds[is_transition],
        )

    (_, routes, times), (candidates, candidate_routes, candidate_times) = (
        select_transitions(steps),
        select_transitions(pairs),
    )
    bonuses: dict[Pair, float] = {}
    for route in np.intersect1d(routes, candidate_routes):
        if len(observed := times[routes == route][-_MAX_TRANSITIONS:]) >= _MIN_TRANSITIONS:
            bandwidth = max(1, 1.5 * np.median(np.abs(observed - np.median(observed))) * len(observed) ** -0.2)
            distances = (candidate_times[candidate_routes == route, None] - observed) / bandwidth
            density = np.exp(-(distances**2) / 2).mean(1) / (bandwidth * math.sqrt(2 * math.pi))
            ratios = np.log(0.3 + 0.7 * density * np.ptp(first[is_dated])).clip(0, MAX_TRANSITION_BONUS)
            bonuses |= {
                (a, b): r
                for (a, b), r in zip(candidates[candidate_routes == route].tolist(), ratios.tolist(), strict=True)
                if r
            }
    return bonuses


def _order_pairs(pairs: IndexArray, first: NDArray[np.float64]) -> IndexArray:
    return np.where((first[pairs[:, 0]] <= first[pairs[:, 1]])[:, None], pairs, pairs[:, ::-1]).T
