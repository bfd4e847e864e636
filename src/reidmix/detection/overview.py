"""A scanner for networks that need a scene's context, as transformers do, and fail on a mosaic of close-ups."""

import math

import numpy as np

from reidmix.detection.changes import Changes
from reidmix.detection.detections import HIGH_CONFIDENCE_THRESHOLD, Detections, suppress_duplicates
from reidmix.detection.detectors import NetworkDetector
from reidmix.detection.discovery import FINEST_SCALE_RANGE, DiscoverySchedule, compute_level_scales, space_levels
from reidmix.detection.mosaic import Network, Region, detect_regions, merge_regions
from reidmix.detection.scanners import Scanner
from reidmix.media.frames import Frame

MIN_OVERVIEW_HEIGHT = 48  # input pixels; a smaller person is taken from a finer level
CONTEXT_MARGINS = np.array([-1.5, -0.7, 1.5, 0.7])  # around a small person, in box heights


class OverviewScanner(Scanner):
    """Runs `network` on the whole frame. Finer levels add only the people who are too small for that."""

    def __init__(self, network: Network, sampling_rate: float) -> None:
        super().__init__(sampling_rate)
        self._network = network
        self._schedule: DiscoverySchedule | None = None

    def _detect_people(self, frame: Frame, changes: Changes) -> Detections:
        size, frame_box = (
            (frame.width * frame.pixel_aspect, frame.height),
            np.array([0.0, 0, frame.width, frame.height]),
        )
        scale = float(np.divide(self._network.max_size, size).min())
        finest_scale = min(compute_level_scales(*size)[-1], FINEST_SCALE_RANGE[0])
        if not self._schedule or self._schedule.frame_size != changes.frame_size:
            scales = space_levels(scale, finest_scale)
            self._schedule = DiscoverySchedule(self._network, changes, frame.pixel_aspect, scales)
            self._last_scan_time = -math.inf
        previous = self._detections.boxes[self._detections.scores >= HIGH_CONFIDENCE_THRESHOLD]
        self._schedule.record_changes(changes)
        self._schedule.record_people(previous, frame.second)
        regions = self._schedule.select_regions(frame.second, self._count_intervals(frame, changes))
        regions = [region for region in regions if region.scale > scale]
        if not (changes.cells.any() or regions):
            return self._detections
        heights = previous[:, 3:] - previous[:, 1:2]
        if finest_scale > scale and (is_small := heights[:, 0] * scale < MIN_OVERVIEW_HEIGHT).any():
            boxes = changes.camera_motion.transform_boxes(previous + heights * CONTEXT_MARGINS)[is_small]
            boxes = boxes.clip(0, np.tile(frame_box[2:], 2))
            boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= 8).all(1)]
            close_up_scale = min(1, self._network.person_height / heights.min())
            regions += merge_regions(boxes, np.full(len(boxes), close_up_scale), 1)
        overview, _ = detect_regions(self._network, frame, [Region(frame_box, scale)])
        fine, is_truncated = detect_regions(self._network, frame, regions)
        is_kept = ~is_truncated & ((fine.boxes[:, 3] - fine.boxes[:, 1]) * scale < 1.5 * MIN_OVERVIEW_HEIGHT)
        detections = Detections.concatenate([overview, fine.select_boxes(is_kept)])
        return detections.select_boxes(suppress_duplicates(*detections))


class OverviewDetector(NetworkDetector):
    def create_scanner(self) -> Scanner:
        return OverviewScanner(self.network, self.sampling_rate)
