"""Deciding from a track's detections whether it is a person."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.detections import HIGH_CONFIDENCE_THRESHOLD
from reidmix.media.boxes import Boxes, compute_areas, compute_intersection_areas

MIN_SCORE_SECONDS = 0.45  # the integral of the score over time, so that it holds at any frame rate
SPARSE_FRAME_SECONDS = 1.0  # that a sparse frame stands for, so that one confident detection is a person
MIN_CROWDED_OVERLAP, CROWDED_WEIGHT = 0.3, 0.3  # the share of a box that others cover; the weight of its detection
MIN_PEAK_SCORE = 0.5
MAX_STATIONARY_RANGE = 0.4  # of a track's centre, in box heights
MIN_STATIONARY_CONFIDENT_SHARE = 0.25  # of detections; below it, a stationary track is a cone, a tripod or the like
MIN_UNCHANGED_SHARE = 0.6  # of a motionless track's detections; passers-by change the others


def compute_evidence_seconds(boxes: Boxes, duration: float) -> NDArray[np.float64]:
    """Return the seconds that each of one frame's tracked `boxes` counts for, if the frame stands for `duration`.

    A brief track that overlaps others is usually a part of them. A sparse frame may be a person's only one.
    """
    overlaps = compute_intersection_areas(boxes[:, None], boxes)
    np.fill_diagonal(overlaps, 0)
    is_crowded = overlaps.sum(1) > MIN_CROWDED_OVERLAP * compute_areas(boxes)
    return duration * np.where(is_crowded & (duration < SPARSE_FRAME_SECONDS), CROWDED_WEIGHT, 1)


@dataclass
class TrackEvidence:
    detection_count: int = 0
    unchanged_count: int = 0
    confident_count: int = 0
    score_seconds: float = 0
    peak_score: float = 0
    height_sum: float = 0
    centre_bounds: tuple[float, float, float, float] = (math.inf, math.inf, -math.inf, -math.inf)

    def add_detection(self, xyxy: Sequence[float], score: float, duration: float, is_unchanged: bool) -> None:
        """The detection stands for `duration` seconds of footage."""
        left, top, right, bottom = xyxy
        x, y = (left + right) / 2, (top + bottom) / 2
        is_confident = score >= HIGH_CONFIDENCE_THRESHOLD
        self.extend(type(self)(1, is_unchanged, is_confident, score * duration, score, bottom - top, (x, y, x, y)))

    def extend(self, other: Self) -> None:
        self.detection_count += other.detection_count
        self.unchanged_count += other.unchanged_count
        self.confident_count += other.confident_count
        self.score_seconds += other.score_seconds
        self.height_sum += other.height_sum
        self.peak_score = max(self.peak_score, other.peak_score)
        x, y, max_x, max_y = zip(self.centre_bounds, other.centre_bounds, strict=True)
        self.centre_bounds = min(x), min(y), max(max_x), max(max_y)

    @property
    def is_stationary(self) -> bool:
        left, top, right, bottom = self.centre_bounds
        return max(right - left, bottom - top) * self.detection_count <= MAX_STATIONARY_RANGE * self.height_sum

    @property
    def is_motionless(self) -> bool:
        # Every pixel counts as changed in the first frame.
        return self.is_stationary and self.unchanged_count >= max(1, MIN_UNCHANGED_SHARE * (self.detection_count - 1))

    @property
    def is_person(self) -> bool:
        if self.score_seconds < MIN_SCORE_SECONDS or self.peak_score < MIN_PEAK_SCORE:
            return False
        return not self.is_stationary or self.confident_count >= MIN_STATIONARY_CONFIDENT_SHARE * self.detection_count
