"""Targets: the recent detections, each of which gets a close-up in the next frame."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.detections import DUPLICATE_IOU_THRESHOLD, Detections, find_overlapping
from reidmix.media.boxes import Boxes, compute_iou

MIN_TARGET_SCORE = 0.1
MIN_PERSISTENT_SCORE, TARGET_TIMEOUT_SECONDS = 0.2, 0.6  # such a target is kept this long without a detection
MIN_FAST_SPEED, _MIN_FAST_SCORE = 1.2, 0.5  # in box heights per second; walking is about 0.8
_MAX_SPEED = 3.0  # likewise, of a confident newcomer, whose velocity is unknown
_MAX_PREDICTION_SECONDS, _MARGIN_SECONDS = 0.4, 0.27
_MAX_HEIGHT_RATIO = 1.25  # of two detections of a person that do not overlap

TARGET_DTYPE = np.dtype(
    [
        ("box", float, 4),
        ("score", float),  # 0 if its last close-up missed it
        ("expiry_time", float),  # after which one miss drops it
        ("change", float),  # the accumulated share of its pixels that changed since its last close-up
        ("velocity", float),  # horizontal, in box heights per second
        ("is_newcomer", bool),
    ]
)
type Targets = NDArray[Any]  # of TARGET_DTYPE


def compute_reach(targets: Targets, elapsed_seconds: float) -> Boxes:
    """Return each box, extended horizontally to where its person may be after `elapsed_seconds`."""
    unknown_speeds = (_MAX_SPEED - MIN_FAST_SPEED) * (targets["is_newcomer"] & (targets["score"] >= _MIN_FAST_SCORE))
    shifts = np.zeros((len(targets), 4))
    shifts[:, 0], shifts[:, 2] = (
        np.minimum(targets["velocity"], -unknown_speeds),
        np.maximum(targets["velocity"], unknown_speeds),
    )
    return targets["box"] + shifts * _get_heights(targets["box"])[:, None] * min(
        elapsed_seconds, _MAX_PREDICTION_SECONDS
    )


def widen_for_walking(boxes: Boxes, elapsed_seconds: float) -> Boxes:
    """Widen `boxes` by as much of a walk of `elapsed_seconds`, either way, as a close-up's margin does not cover."""
    seconds = np.clip(elapsed_seconds - _MARGIN_SECONDS, 0, _MAX_PREDICTION_SECONDS)
    return boxes + seconds * MIN_FAST_SPEED * _get_heights(boxes)[:, None] * [-1, 0, 1, 0]


def has_fast_target(targets: Targets) -> bool:
    return bool(((np.abs(targets["velocity"]) >= MIN_FAST_SPEED) & (targets["score"] >= _MIN_FAST_SCORE)).any())


def update_targets(
    targets: Targets, timestamp: float, elapsed_seconds: float, found: Detections, truncated: Detections
) -> Targets:
    """Replace the targets that were `found`, drop the expired ones, and add what needs a close-up of its own."""
    found = found.select_boxes(found.scores >= MIN_TARGET_SCORE)
    new, is_replaced = np.zeros(len(found.boxes), TARGET_DTYPE), np.zeros(len(targets), bool)
    new["box"], new["score"], new["is_newcomer"] = *found, True
    new["expiry_time"] = timestamp + TARGET_TIMEOUT_SECONDS * (found.scores >= MIN_PERSISTENT_SCORE)
    if len(targets) and len(new):
        ious = compute_iou(found.boxes[:, None], targets["box"])
        is_replaced = (ious >= DUPLICATE_IOU_THRESHOLD).any(0)
        is_available = (ious >= 0.2) | (~is_replaced & (targets["score"] == 0))
        rows, columns, velocities = _find_predecessors(found.boxes, targets, is_available, elapsed_seconds)
        is_replaced[columns] |= np.abs(velocities) >= MIN_FAST_SPEED
        previous = targets[columns]
        new["is_newcomer"][rows] = False
        new["velocity"][rows] = np.where(previous["is_newcomer"], velocities, (velocities + previous["velocity"]) / 2)
        new["expiry_time"][rows] = np.maximum(new["expiry_time"][rows], previous["expiry_time"])
    kept = targets[~is_replaced & ((targets["score"] > 0) | (targets["expiry_time"] > timestamp))]
    kept["is_newcomer"] = False
    targets, boxes = np.concatenate([new, kept]), truncated.boxes[truncated.scores >= MIN_PERSISTENT_SCORE]
    boxes = boxes[~find_overlapping(boxes, targets["box"], 0.2)]
    return np.concatenate([targets, np.array([(box, 0, timestamp, 1, 0, False) for box in boxes], TARGET_DTYPE)])


def _find_predecessors(
    boxes: Boxes, targets: Targets, is_available: NDArray[np.bool_], elapsed_seconds: float
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]:
    """Return the indices of `boxes` that are within reach of a target, that target's index, and their velocities."""
    heights, target_heights = _get_heights(boxes)[:, None], _get_heights(targets["box"])
    shifts = (boxes[:, None] - targets["box"]) / heights[..., None]
    velocities = shifts[..., [0, 2]].mean(2) / elapsed_seconds
    is_possible = is_available & (np.abs(velocities) <= _MAX_SPEED) & (np.abs(shifts[..., [1, 3]].mean(2)) < 0.3)
    is_possible &= np.abs(np.log(heights / target_heights)) < np.log(_MAX_HEIGHT_RATIO)
    errors = np.where(is_possible, np.abs(velocities - targets["velocity"]), np.inf)
    rows = np.flatnonzero(is_possible.any(1))
    return rows, (columns := errors[rows].argmin(1)), velocities[rows, columns]


def _get_heights(boxes: Boxes) -> NDArray[np.float64]:
    return boxes[:, 3] - boxes[:, 1]
