"""The interface of a person detector, and its implementations for a network and for a user's function."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reidmix.detection.detections import HIGH_CONFIDENCE_THRESHOLD, Detections
from reidmix.detection.mosaic import Network
from reidmix.detection.scanners import RegionScanner, Scanner, WholeFrameScanner
from reidmix.errors import InputError
from reidmix.media.box_files import PERSON_CLASS_PATTERN
from reidmix.media.boxes import Boxes, to_numpy, validate_pixel_boxes
from reidmix.media.frames import Frame

# Maps an RGB frame to (xyxy, scores), or to supervision's Detections.
type DetectFunction = Callable[[NDArray[np.uint8]], Any]


class Detector(ABC):
    """A person detector. Implementations are thread-safe."""

    name: str = "custom"  # what a gallery records
    sampling_rate: float = 10  # frames to analyse per second of video

    @abstractmethod
    def __call__(self, frame: Frame) -> Detections:
        """Return the people in a single frame."""

    def create_scanner(self) -> Scanner:
        """Return a scanner for one camera's consecutive frames."""
        return WholeFrameScanner(self, self.sampling_rate)


class NetworkDetector(Detector):
    """Runs a network on regions of a frame, at the scales that its people need."""

    def __init__(self, name: str, network: Network, sampling_rate: float) -> None:
        self.name, self.network, self.sampling_rate = name, network, sampling_rate

    def __call__(self, frame: Frame) -> Detections:
        return self.create_scanner().scan_frame(frame).detections

    def create_scanner(self) -> Scanner:
        return RegionScanner(self.network, self.sampling_rate)


class FunctionDetector(Detector):
    """Calls a user's function on whole frames."""

    def __init__(self, detect: DetectFunction) -> None:
        self._detect = detect

    def __call__(self, frame: Frame) -> Detections:
        result = self._detect(np.array(frame.rgb(), order="C"))  # a copy, which the function may draw on
        if hasattr(result, "xyxy"):
            boxes, scores = _select_people(result)
        elif isinstance(result, tuple | list) and len(result) == 2:
            boxes, scores = result
        else:
            raise InputError(
                f"detector must return (xyxy, scores) or supervision's Detections, not {type(result).__name__}"
            )
        boxes, scores = validate_pixel_boxes(boxes), np.asarray(to_numpy(scores), np.float64).ravel()
        if len(scores) != len(boxes):
            raise InputError(f"detector returned {len(boxes)} boxes and {len(scores)} scores")
        if not (boxes[:, 2:] >= boxes[:, :2]).all():  # also true of NaN
            raise InputError(
                "detector's boxes must be (left, top, right, bottom), without NaN and not as a corner and size"
            )
        if not ((scores >= 0) & (scores <= 1)).all():
            raise InputError(f"detector's scores must be in 0..1, not from {scores.min():g} to {scores.max():g}")
        return Detections.from_raw(boxes, scores, frame.width, frame.height)


def _select_people(detections: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the boxes and scores of supervision's Detections. If its classes have names, keep only the people."""
    scores = np.ones(len(detections.xyxy)) if detections.confidence is None else detections.confidence
    if (class_names := detections.data.get("class_name")) is not None:
        is_person = np.array([bool(PERSON_CLASS_PATTERN.fullmatch(str(name))) for name in class_names], bool)
        return detections.xyxy[is_person], scores[is_person]
    if detections.class_id is not None and len(class_ids := np.unique(detections.class_id)) > 1:
        raise InputError(f"detector returned the classes {class_ids.tolist()} without names; return only the people")
    return detections.xyxy, scores


def detect_people(image: Image.Image, detector: Detector) -> Boxes:
    """Return the high-confidence person boxes in `image`, sorted from left to right."""
    boxes, scores = detector(Frame.from_array(np.asarray(image)))
    boxes = boxes[scores >= HIGH_CONFIDENCE_THRESHOLD].round()
    return boxes[np.argsort(boxes[:, 0])]
