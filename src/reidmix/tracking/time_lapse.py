"""Recognising a time-lapse that is stored at a video's frame rate, so that its timestamps understate the motion."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

from reidmix.detection.detectors import Detector
from reidmix.detection.scanners import Scan
from reidmix.media.boxes import compute_iou
from reidmix.media.frames import Frame
from reidmix.media.tracklets import Tracklet
from reidmix.media.video import Video

ASSUMED_INTERVAL_SECONDS = 3.0  # between the frames of a time-lapse
_MAX_FRAME_INTERVAL_SECONDS = 0.11  # in slower video, a runner's boxes in adjacent frames do not overlap either
_MIN_SCORE = 0.7  # of a box that is expected in the next frame
_MIN_IOU, _IOU_LOSS_PER_SECOND = 0.5, 4.0  # of its successor there
_MIN_VANISHED_COUNT, _MIN_VANISHED_SHARE = 2, 0.3
_PROBE_FRAME_COUNT = 6


class TimeLapseDetected(Exception):
    """People do not persist from one frame to the next."""


class TimeLapseMonitor:
    """Suspects a time-lapse when people vanish between scans, as runners do too, and then checks adjacent frames."""

    def __init__(self, video: Video, detector: Detector) -> None:
        self.is_enabled = True
        self._video, self._detector, self._min_vanished_count = video, detector, _MIN_VANISHED_COUNT
        self._previous: Scan | None = None
        self._box_count = self._vanished_count = 0

    def check_scan(self, frame: Frame, scan: Scan) -> None:
        """Raise TimeLapseDetected if the video is one."""
        previous, self._previous, interval = self._previous, scan, 1 / self._video.frame_rate
        if not (self.is_enabled and previous) or interval > _MAX_FRAME_INTERVAL_SECONDS:
            return
        box_count, vanished_count = _count_vanished(previous, scan, 0.2)
        self._box_count, self._vanished_count = self._box_count + box_count, self._vanished_count + vanished_count
        if self._vanished_count >= max(self._min_vanished_count, _MIN_VANISHED_SHARE * self._box_count):
            self._check_adjacent_frames(frame, interval)
            self._min_vanished_count, self._box_count, self._vanished_count = 2 * self._min_vanished_count, 0, 0

    def _check_adjacent_frames(self, last_frame: Frame, interval: float) -> None:
        start, anchor = (
            last_frame.second - (_PROBE_FRAME_COUNT - 0.5) * interval,
            (last_frame.number, last_frame.second),
        )
        scanner, scans = self._detector.create_scanner(), []
        for frame in self._video.read_frames_between(start, last_frame.second, anchor):
            frame.interval = math.inf  # so that it is examined in full
            scans.append(scanner.scan_frame(frame))
        counts = [_count_vanished(*pair, _MIN_IOU - _IOU_LOSS_PER_SECOND * interval) for pair in pairwise(scans)]
        box_count, vanished_count = map(sum, zip((0, 0), *counts, strict=True))
        if vanished_count > max(_MIN_VANISHED_COUNT, _MIN_VANISHED_SHARE * box_count):
            raise TimeLapseDetected


def _count_vanished(earlier: Scan, later: Scan, min_iou: float) -> tuple[int, int]:
    """Return the number of confident boxes in `earlier`, and of those that have no successor in `later`."""
    boxes = later.camera_motion.transform_boxes(earlier.detections.boxes[earlier.detections.scores >= _MIN_SCORE])
    return len(boxes), int((compute_iou(boxes[:, None], later.detections.boxes).max(1, initial=0) < min_iou).sum())


class TimeStretcher:
    """Gives frames the assumed interval for tracking, and gives tracklets the file's own timestamps again."""

    def __init__(self) -> None:
        self._file_seconds: dict[int, float] = {}  # by frame number

    def stretch_frames(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        for frame in frames:
            self._file_seconds[frame.number] = frame.second
            frame.second, frame.interval = frame.number * ASSUMED_INTERVAL_SECONDS, ASSUMED_INTERVAL_SECONDS
            yield frame

    def restore_tracklet(self, tracklet: Tracklet) -> Tracklet:
        first, last = (self._file_seconds[number] for number in tracklet.rows["frame"][[0, -1]].tolist())
        crops = [crop._replace(second=self._file_seconds[crop.frame]) for crop in tracklet.crops]
        return tracklet._replace(time_span=(first, last), crops=crops)
