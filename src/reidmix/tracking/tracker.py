"""The public online tracker, which is called once per frame."""

import math
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.detectors import DetectFunction, Detector, FunctionDetector
from reidmix.detection.loading import load_detector
from reidmix.detection.scanners import Scan
from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.matching.similarity import FloatArray
from reidmix.media.boxes import Boxes, compute_areas
from reidmix.media.frames import Frame, to_frame
from reidmix.media.images import Channels, ImageLike, check_channels
from reidmix.media.regions import NO_REGIONS
from reidmix.models.encoder import Encoder, load
from reidmix.runtime.device_config import DeviceConfig
from reidmix.tracking.association import AssociationResult, Associator, EmbedFunction
from reidmix.tracking.evidence import SPARSE_FRAME_SECONDS

MAX_PREDICTION_SECONDS = 0.3  # a track is reported for this long after its last detection
_DEFAULT_IMPOSTOR_SIMILARITY = 0.6  # for models without thresholds


class Tracks(NamedTuple):
    """The tracked people in one frame."""

    boxes: NDArray[np.float32]  # (N, 4): left, top, right, bottom, in pixels
    ids: NDArray[np.int64]  # from 1
    scores: NDArray[np.float32]  # detection confidence


class TrackerStep(NamedTuple):
    """The outcome of processing one frame."""

    timestamp: float
    duration: float  # in seconds, of the footage that the frame stands for
    scan: Scan  # without the boxes that the camera's regions exclude
    excluded_boxes: Boxes
    result: AssociationResult


class Tracker:
    """Detects and tracks people in one camera's frames. Use one instance per camera and per thread.

    `detector` is a value of `--detector`, or a function from an RGB array to (xyxy, scores) or to supervision's
    Detections. `model` is the re-identification model: a name, a file or an encoder.
    """

    def __init__(
        self,
        detector: StrPath | Detector | DetectFunction | None = None,
        model: StrPath | Encoder = "fast",
        *,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        if detector is None or isinstance(detector, str | os.PathLike):
            detector = load_detector(detector, DeviceConfig(device, precision))
        elif not callable(detector):
            raise InputError(f"detector must be a name, a path or a callable, not {type(detector).__name__}")
        self.detector = detector if isinstance(detector, Detector) else FunctionDetector(detector)
        self.encoder = model if isinstance(model, Encoder) else load(model, device=device, precision=precision)
        self.regions = NO_REGIONS
        self.reset()

    def reset(self) -> None:
        """Clear all tracks, as for a new video. Ids restart at 1."""
        thresholds = self.encoder.header.thresholds
        self.associator = Associator(
            thresholds.compute_threshold("image and track") if thresholds else _DEFAULT_IMPOSTOR_SIMILARITY
        )
        self.scanner = self.detector.create_scanner()
        self.last_step: TrackerStep | None = None
        self._last_update_time = -math.inf

    def update(self, frame: ImageLike | Frame, *, channels: Channels, time: float) -> Tracks:
        """Return the tracks in `frame`. `time` is in seconds, from any origin. `channels` is "bgr" for OpenCV.

        A new track is reported from its third detection at the latest. Between detections, boxes are predicted.
        """
        if not self._last_update_time <= time < math.inf:
            raise InputError(
                f"time must be in seconds and must not decrease, from {self._last_update_time} to {time}; see reset()"
            )
        check_channels(channels)
        frame_interval = time - self._last_update_time if self.last_step else 0
        self._last_update_time = time
        if self.scanner.is_due(time):
            video_frame = to_frame(frame, channels)
            video_frame.second, video_frame.privacy_masks = time, self.regions.privacy_masks
            self._clip_bounds = [video_frame.width, video_frame.height] * 2
            video_frame.interval = video_frame.interval or frame_interval
            self.process_frame(video_frame, self.scanner.scan_frame(video_frame))
        min_time = self.associator.last_step_time - MAX_PREDICTION_SECONDS
        tracks = [track for track in self.associator.tracks if track.id and track.last_time >= min_time]
        boxes = self.associator.predict_boxes(tracks, time).clip(0, self._clip_bounds)
        is_in_frame = compute_areas(boxes) > 0
        ids, scores = np.array([t.id for t in tracks], np.int64), np.array([t.score for t in tracks], np.float32)
        return Tracks(boxes[is_in_frame].astype(np.float32), ids[is_in_frame], scores[is_in_frame])

    def process_frame(self, frame: Frame, scan: Scan) -> TrackerStep:
        """Advance the tracks to `frame`."""

        def embed_detections(indices: NDArray[np.intp]) -> FloatArray:
            return self.encoder.embed_boxes(frame.rgb(), scan.detections.boxes[indices], channels="rgb")

        return self.associate_scan(frame, scan, embed_detections)

    def associate_scan(self, frame: Frame, scan: Scan, embed: EmbedFunction) -> TrackerStep:
        """Like `process_frame`, but `embed` supplies the embeddings of `scan`'s boxes, and no pixel is read."""
        is_excluded = self.regions.find_excluded_boxes(scan.detections.boxes, frame.width, frame.height)
        excluded_boxes, kept = scan.detections.boxes[is_excluded], np.flatnonzero(~is_excluded)
        scan = scan.select_boxes(~is_excluded)
        sampled_seconds = min(frame.second - self.associator.last_step_time, self.scanner.sampling_interval)
        duration = SPARSE_FRAME_SECONDS if frame.is_sparse else max(sampled_seconds, frame.interval or 0)
        result = self.associator.associate_detections(
            frame.second, scan, lambda indices: embed(kept[indices]), duration
        )
        self.last_step = TrackerStep(frame.second, duration, scan, excluded_boxes, result)
        return self.last_step
