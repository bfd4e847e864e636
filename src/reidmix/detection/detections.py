"""Detected boxes with their scores."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.media.boxes import Boxes, compute_iou

HIGH_CONFIDENCE_THRESHOLD = 0.5  # from which one detection is taken for a person
MIN_BLURRED_SCORE = 0.12  # lower, because a missed person costs more than a needless blur
MIN_DETECTION_SCORE = 0.05
DUPLICATE_IOU_THRESHOLD = 0.45


class Detections(NamedTuple):
    boxes: Boxes  # left, top, right, bottom, in pixels
    scores: NDArray[np.float64]

    @classmethod
    def from_raw(cls, boxes: NDArray[Any], scores: NDArray[Any], width: float, height: float) -> Self:
        """Clip `boxes` to `width` × `height`. Drop those below MIN_DETECTION_SCORE, or with a side below 2 pixels."""
        boxes = boxes.astype(np.float64).clip(0, [width, height] * 2)
        keep = (scores >= MIN_DETECTION_SCORE) & (boxes[:, 2:] - boxes[:, :2] >= 2).all(1)
        return cls(boxes[keep], scores[keep].astype(np.float64))

    @classmethod
    def concatenate(cls, parts: Iterable[Detections]) -> Self:
        return cls(*map(np.concatenate, zip(NO_DETECTIONS, *parts, strict=True)))

    def select_boxes(self, indices: NDArray[Any]) -> Detections:
        return Detections(self.boxes[indices], self.scores[indices])


NO_DETECTIONS = Detections(np.empty((0, 4)), np.empty(0))


def suppress_duplicates(boxes: Boxes, priorities: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the indices that non-maximum suppression keeps, by descending priority. Memory is linear in `boxes`."""
    remaining, kept = np.argsort(-priorities, kind="stable"), []
    while len(remaining):
        kept.append(remaining[0])
        remaining = remaining[1:][compute_iou(boxes[remaining[1:]], boxes[remaining[0]]) < DUPLICATE_IOU_THRESHOLD]
    return np.array(kept, np.intp)


def find_overlapping(boxes: Boxes, others: Boxes, min_iou: float = DUPLICATE_IOU_THRESHOLD) -> NDArray[np.bool_]:
    """Return a mask of the `boxes` that have at least `min_iou` with one of `others`."""
    return (compute_iou(boxes[:, None], others) >= min_iou).any(1)
