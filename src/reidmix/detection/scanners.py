"""Scanners, which detect people in one camera's consecutive frames, and skip what has not changed."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.camera_motion import NO_MOTION, CameraMotion
from reidmix.detection.changes import ChangeDetector, Changes
from reidmix.detection.detections import (
    NO_DETECTIONS,
    Detections,
    find_overlapping,
    suppress_duplicates,
)
from reidmix.detection.discovery import DiscoverySchedule, compute_level_scales
from reidmix.detection.mosaic import Network, Region, detect_regions, merge_regions
from reidmix.detection.targets import (
    MIN_PERSISTENT_SCORE,
    MIN_TARGET_SCORE,
    TARGET_DTYPE,
    compute_reach,
    has_fast_target,
    update_targets,
    widen_for_walking,
)
from reidmix.media.boxes import Boxes, compute_areas
from reidmix.media.frames import Frame

IDLE_INTERVAL_SECONDS = 0.5  # between analysed frames while nobody moves
MAX_REUSE_SECONDS = 30.0  # after this, a whole frame is examined even if nothing changed
FAST_RATE_FACTOR = 2.4  # while the camera moves, or a person runs
MAX_FOCUS_SCALE, MAX_FOCUS_SCALE_RATIO = 1.9, 2.2  # of a region, and of a merged region over any of its parts
FOCUS_MARGINS = np.array([0.28, 0.2])  # horizontal and vertical, in box heights
MIN_CANDIDATE_SCORE = 0.07
BACKTRACK_FRAME_COUNT = 8
MAX_REUSED_CHANGE = 0.03  # the accumulated share of a target's pixels that may change before it is examined again
_MIN_COVERED_IOU = 0.65  # with a target, from which a candidate lies inside that one's close-up


class Scan(NamedTuple):
    detections: Detections
    is_unchanged: NDArray[np.bool_]  # for each box: no pixel in it changed since the previous scan
    camera_motion: CameraMotion = NO_MOTION  # since the previous scan

    def select_boxes(self, indices: NDArray[np.bool_]) -> Scan:
        return Scan(self.detections.select_boxes(indices), self.is_unchanged[indices], self.camera_motion)


class Scanner(ABC):
    """Use one instance per camera and per thread."""

    def __init__(self, sampling_rate: float) -> None:
        self.sampling_interval = self._interval = 1 / sampling_rate
        self._change_detector = ChangeDetector()
        self._last_scan_time = -math.inf
        self._detections = NO_DETECTIONS

    def is_due(self, timestamp: float) -> bool:
        return self.has_interval_elapsed(timestamp - self._last_scan_time)

    def has_interval_elapsed(self, elapsed_seconds: float) -> bool:
        return elapsed_seconds >= 0.95 * self._interval

    def scan_frame(self, frame: Frame) -> Scan:
        changes = self._change_detector.detect_changes(frame)
        try:
            self._detections = self._detect_people(frame, changes)
        except BaseException:
            self._change_detector = ChangeDetector()  # otherwise the changes of this frame would never be examined
            raise
        self._last_scan_time = frame.second
        self._interval = self._choose_interval(changes)
        is_unchanged = changes.compute_changed_shares(self._detections.boxes) == 0
        return Scan(self._detections, is_unchanged, changes.camera_motion)

    def scan_frames(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, Scan]]:
        """Scan those of `frames` that are due, and the last one."""
        skipped_frame = None
        for frame in frames:
            skipped_frame = None if self.is_due(frame.second) else frame
            if not skipped_frame:
                yield frame, self.scan_frame(frame)
        if skipped_frame:
            yield skipped_frame, self.scan_frame(skipped_frame)

    @abstractmethod
    def _detect_people(self, frame: Frame, changes: Changes) -> Detections: ...

    def _count_intervals(self, frame: Frame, changes: Changes) -> float:
        """Return the sampling intervals since the last scan. Infinity makes every level of discovery due."""
        if frame.is_sparse and (frame.interval or 0) > 1.5 * self.sampling_interval:
            return math.inf
        rate_factor = 1 if changes.camera_motion == NO_MOTION else FAST_RATE_FACTOR
        return max(1e-3, frame.second - self._last_scan_time) / self.sampling_interval * rate_factor

    def _choose_interval(self, changes: Changes) -> float:
        return self.sampling_interval


class WholeFrameScanner(Scanner):
    """Calls `detect` on each frame in which anything changed."""

    def __init__(self, detect: Callable[[Frame], Detections], sampling_rate: float) -> None:
        super().__init__(sampling_rate)
        self._detect, self._last_detection_time = detect, -math.inf

    def _detect_people(self, frame: Frame, changes: Changes) -> Detections:
        if not changes.cells.any() and frame.second - self._last_detection_time < MAX_REUSE_SECONDS:
            return self._detections
        self._last_detection_time = frame.second
        return self._detect(frame)


class RegionScanner(Scanner):
    """Runs `network` twice on a frame: to discover candidates, and then on a close-up of each candidate or target.

    A target is a recent detection. Only the second pass reports people, so each is seen at the network's best scale.
    """

    def __init__(self, network: Network, sampling_rate: float) -> None:
        super().__init__(sampling_rate)
        self._network = network
        self._schedule: DiscoverySchedule | None = None
        self._targets = np.empty(0, TARGET_DTYPE)
        self._has_moving_targets = False

    def scan_frames(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, Scan]]:
        """Discovery lags behind a person's entry, so each newcomer is followed back through the preceding frames."""
        history: deque[tuple[Frame, Scan]] = deque()
        for frame, scan in super().scan_frames(frames):
            frame.clear_cache()
            if not frame.is_sparse:
                self._backtrack_people(
                    history, frame.second, self._targets["box"][self._targets["is_newcomer"]], scan.camera_motion
                )
            history.append((frame, scan))
            if len(history) > BACKTRACK_FRAME_COUNT:
                yield history.popleft()
        yield from history

    def _backtrack_people(
        self, history: deque[tuple[Frame, Scan]], timestamp: float, boxes: Boxes, motion: CameraMotion
    ) -> None:
        for index in reversed(range(len(history))):
            frame, scan = history[index]
            boxes = motion.to_inverse().transform_boxes(boxes)
            boxes = boxes[~find_overlapping(boxes, scan.detections.boxes)]
            boxes, timestamp = widen_for_walking(boxes, timestamp - frame.second), frame.second
            found, is_truncated = self._detect_close_ups(frame, boxes)
            frame.clear_cache()
            found = found.select_boxes(~is_truncated & ~find_overlapping(found.boxes, scan.detections.boxes))
            found = found.select_boxes(suppress_duplicates(*found))
            detections = Detections.concatenate([scan.detections, found])
            is_unchanged = np.pad(scan.is_unchanged, (0, len(found.boxes)))
            history[index] = frame, Scan(detections, is_unchanged, motion := scan.camera_motion)
            boxes = found.boxes[(found.scores >= MIN_TARGET_SCORE) & find_overlapping(found.boxes, boxes, 0.2)]
            if not len(boxes):
                break

    def _detect_people(self, frame: Frame, changes: Changes) -> Detections:
        if not self._schedule or self._schedule.frame_size != changes.frame_size:
            scales = compute_level_scales(frame.width * frame.pixel_aspect, frame.height)
            self._schedule = DiscoverySchedule(self._network, changes, frame.pixel_aspect, scales)
            self._last_scan_time = -math.inf
        targets = self._targets.copy()
        self._schedule.record_changes(changes)
        self._schedule.record_people(targets["box"][targets["score"] >= MIN_PERSISTENT_SCORE], frame.second)
        targets["box"] = changes.camera_motion.transform_boxes(targets["box"])
        targets["change"] += (changed_shares := changes.compute_changed_shares(targets["box"]))
        elapsed_seconds = max(1e-3, frame.second - self._last_scan_time)
        interval_count = self._count_intervals(frame, changes)
        candidates = self._discover_candidates(frame, self._schedule.select_regions(frame.second, interval_count))
        candidates = candidates[~find_overlapping(candidates, targets["box"], _MIN_COVERED_IOU)]
        self._has_moving_targets = bool(changed_shares.any() or len(candidates))
        is_due = targets["change"] >= MAX_REUSED_CHANGE
        reach = compute_reach(targets[is_due], elapsed_seconds)
        found, is_truncated = self._detect_close_ups(frame, np.concatenate([reach, candidates]))
        targets["score"][is_due] = targets["change"][is_due] = 0
        truncated, found = found.select_boxes(is_truncated), found.select_boxes(~is_truncated)
        found = found.select_boxes(suppress_duplicates(*found))
        self._targets = update_targets(targets, frame.second, elapsed_seconds, found, truncated)
        detected = self._targets[self._targets["score"] > 0]
        weak = found.select_boxes((found.scores < MIN_TARGET_SCORE) & ~find_overlapping(found.boxes, detected["box"]))
        return Detections.concatenate([Detections(detected["box"], detected["score"]), weak])

    def _discover_candidates(self, frame: Frame, regions: list[Region]) -> Boxes:
        if not regions:
            return np.empty((0, 4))
        found, is_truncated = detect_regions(self._network, frame, regions)
        is_candidate = found.scores >= MIN_CANDIDATE_SCORE
        boxes = found.boxes[is_candidate]
        return boxes[suppress_duplicates(boxes, (found.scores - is_truncated)[is_candidate])]

    def _detect_close_ups(self, frame: Frame, boxes: Boxes) -> tuple[Detections, NDArray[np.bool_]]:
        if not len(boxes):
            return NO_DETECTIONS, np.empty(0, bool)
        heights = boxes[:, 3] - boxes[:, 1]
        scales = np.minimum(self._network.person_height / heights, MAX_FOCUS_SCALE)
        margins = (self._network.person_height / scales)[:, None] * FOCUS_MARGINS / [frame.pixel_aspect, 1]
        boxes = (boxes + np.hstack([-margins, margins])).clip(0, [frame.width, frame.height] * 2)
        is_inside = compute_areas(boxes) * scales**2 >= 256
        regions = merge_regions(boxes[is_inside], scales[is_inside], MAX_FOCUS_SCALE_RATIO)
        return detect_regions(self._network, frame, regions)

    def _choose_interval(self, changes: Changes) -> float:
        if changes.camera_motion != NO_MOTION or has_fast_target(self._targets):
            return self.sampling_interval / FAST_RATE_FACTOR
        is_idle = not (self._has_moving_targets or (self._schedule and self._schedule.has_queued_regions))
        return max(self.sampling_interval, IDLE_INTERVAL_SECONDS * is_idle)
