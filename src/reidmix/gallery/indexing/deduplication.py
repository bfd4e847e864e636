"""Matching a video's tracks with those that the gallery stores or has erased, by the positions of their boxes.

Ids cannot do this: a tracker that runs again numbers the same people differently.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from reidmix.media.box_table import UNTRACKED, BoxRows
from reidmix.media.boxes import compute_iou, xywh_to_xyxy
from reidmix.media.interpolation import interpolate_boxes

MIN_STORED_IOU, MIN_ERASED_IOU = 0.7, 0.5
_BUCKET_FRAMES = 256


class KnownTrack(NamedTuple):
    id: int  # of its sighting, or of its tombstone
    rows: BoxRows
    is_erased: bool


class TrackMatch(NamedTuple):
    erased: KnownTrack | None  # the erased track that this one is
    stored: KnownTrack | None  # the last of the stored tracks that this one is
    erased_frames: set[int]  # in which its box lies on an erased person


class TrackDeduplicator:
    def __init__(self, tracks: Sequence[KnownTrack], frame_rate: float) -> None:
        self._tracks = sorted(tracks, key=lambda track: not track.is_erased)  # the first wins a tie
        self._frame_rate = frame_rate
        self._frame_ranges = np.array([track.rows["frame"][[0, -1]] for track in self._tracks]).reshape(-1, 2)
        self._buckets: dict[int, list[int]] = defaultdict(list)
        for index, (first, last) in enumerate(self._frame_ranges.tolist()):
            for bucket in _list_buckets(first, last):
                self._buckets[bucket].append(index)

    def match_track(self, rows: BoxRows) -> TrackMatch:
        """Each box goes to the known track that it overlaps most. Two tracks are one if half their common frames do."""
        if not (candidates := self._find_simultaneous(rows)):
            return TrackMatch(None, None, set())
        known_boxes = np.array([interpolate_boxes(track.rows, rows["frame"], self._frame_rate) for track in candidates])
        overlaps = compute_iou(xywh_to_xyxy(rows["box"]), known_boxes)  # NaN where the known track has no box
        is_erased = np.array([track.is_erased for track in candidates])
        overlaps_above_minimum = np.where(
            overlaps >= np.where(is_erased, MIN_ERASED_IOU, MIN_STORED_IOU)[:, None], overlaps, 0
        )
        is_best = (overlaps_above_minimum > 0) & (
            overlaps_above_minimum.argmax(0) == np.arange(len(candidates))[:, None]
        )
        common_counts = np.isfinite(overlaps).sum(1)
        matches = [
            candidates[index] for index in np.flatnonzero((2 * is_best.sum(1) >= common_counts) & (common_counts > 0))
        ]
        return TrackMatch(
            erased=next((track for track in matches if track.is_erased), None),
            stored=max(
                (t for t in matches if not t.is_erased), key=lambda track: track.rows["frame"][-1], default=None
            ),
            erased_frames=set(rows["frame"][is_best[is_erased].any(0)].tolist()),
        )

    def _find_simultaneous(self, rows: BoxRows) -> list[KnownTrack]:
        first, last = rows["frame"][[0, -1]].tolist()
        indices = np.unique(
            np.fromiter(chain(*(self._buckets.get(b, ()) for b in _list_buckets(first, last))), np.intp)
        )
        ranges = self._frame_ranges[indices]
        tracks = [self._tracks[index] for index in indices[(ranges[:, 0] <= last) & (ranges[:, 1] >= first)]]
        if rows["track"][0] == UNTRACKED:
            return tracks
        return [track for track in tracks if track.is_erased or track.rows["track"][0] != UNTRACKED]


def _list_buckets(first_frame: int, last_frame: int) -> range:
    return range(first_frame // _BUCKET_FRAMES, last_frame // _BUCKET_FRAMES + 1)
