"""Accumulates the detections of one track, with a bounded number of crops."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.media.box_table import BOX_ROW_DTYPE, BoxRows
from reidmix.media.frames import Frame
from reidmix.media.interpolation import interpolate_rows
from reidmix.media.tracklets import CROPS_PER_TRACKLET, Tracklet, TrackletCrop, select_crop_indices


class TrackLog:
    """The detections of one track, and its highest-quality crop in each time bucket."""

    def __init__(self) -> None:
        self.frame_numbers: list[int] = []
        self.timestamps: list[float] = []
        self.values: list[list[float]] = []  # left, top, width, height, score
        self.bucket_seconds = 0.4  # doubles as the track grows
        self.crops: dict[int, tuple[float, TrackletCrop]] = {}  # bucket index to (quality, crop)

    @property
    def duration(self) -> float:
        return self.timestamps[-1] - self.timestamps[0] if self.timestamps else 0

    def add_detection(self, frame_number: int, timestamp: float, box: NDArray[Any], score: float) -> None:
        self.frame_numbers.append(frame_number)
        self.timestamps.append(timestamp)
        self.values.append([*box.tolist(), score])

    def add_crop_candidate(self, frame: Frame, box: NDArray[Any], crop_quality: float) -> None:
        """Store a crop of `box` if its time bucket is empty, or if `crop_quality` exceeds the bucket's best by 10%."""
        best = self.crops.get(int(frame.second / self.bucket_seconds))
        if best is None or crop_quality > 1.1 * best[0]:
            self.add_crops([(crop_quality, TrackletCrop.from_frame(frame, box))])

    def add_crops(self, crops: Iterable[tuple[float, TrackletCrop]]) -> None:
        by_quality = sorted([*self.crops.values(), *crops], key=lambda entry: entry[0])
        while (
            len(best_by_bucket := {int(entry[1].second / self.bucket_seconds): entry for entry in by_quality})
            > 2 * CROPS_PER_TRACKLET
        ):
            self.bucket_seconds *= 2
        self.crops = best_by_bucket

    def extend(self, other: Self) -> None:
        self.frame_numbers += other.frame_numbers
        self.timestamps += other.timestamps
        self.values += other.values
        self.add_crops(other.crops.values())

    def to_rows(self, track_id: int) -> BoxRows:
        """Return one row per frame, apart from the gaps that are too long to interpolate."""
        frame_numbers = np.arange(self.frame_numbers[0], self.frame_numbers[-1] + 1)
        values = interpolate_rows(
            frame_numbers, np.array(self.frame_numbers), np.array(self.timestamps), np.array(self.values)
        )
        rows = np.ones(len(frame_numbers), BOX_ROW_DTYPE)
        rows["frame"], rows["track"] = frame_numbers, track_id
        rows["box"], rows["confidence"] = values[:, :4], values[:, 4]
        return rows[np.isfinite(values[:, 0])]

    def to_tracklet(self, track_id: int) -> Tracklet:
        crops = [self.crops[bucket] for bucket in sorted(self.crops)]
        selected_indices = (
            select_crop_indices(np.array([crop_quality for crop_quality, _ in crops])).tolist() if crops else []
        )
        return Tracklet(
            self.to_rows(track_id),
            (self.timestamps[0], self.timestamps[-1]),
            [crops[index][1] for index in selected_indices],
        )
