"""Adapters for third-party trackers. Each converts the model's threshold to its tracker's scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.matching.similarity import FloatArray
from reidmix.media.boxes import validate_boxes, xywh_to_xyxy
from reidmix.models.encoder import Encoder, as_encoder

Frame = NDArray[np.uint8]  # BGR, as OpenCV and these trackers provide it
DEFAULT_FALSE_MATCH_RATE = 0.01  # fraction of impostor pairs that exceed the threshold


class _Adapter:
    # The tracker compares a box with the mean of a tracklet's embeddings.
    _pairing, _candidate_count = "image and track", 1

    def __init__(self, model: Encoder | StrPath = "fast", *, false_matches: float = DEFAULT_FALSE_MATCH_RATE) -> None:
        self.encoder = as_encoder(model)
        self.false_matches = false_matches

    @property
    def similarity(self) -> float:
        """The cosine similarity that a box and another person's tracklet exceed with probability `false_matches`."""
        if (thresholds := self.encoder.header.thresholds) is None:
            raise InputError("this model has no thresholds; `reidmix adapt` fits them on labelled crops")
        return thresholds.compute_threshold(self._pairing, self._candidate_count, false_matches=self.false_matches)


class Boxmot(_Adapter):
    """`BotSort(reid_model=adapter, appearance_thresh=adapter.appearance_thresh)`"""

    @property
    def appearance_thresh(self) -> float:
        return 1 - self.similarity

    def get_features(self, boxes: ArrayLike, image: Frame) -> FloatArray:
        """Boxes are left, top, right, bottom; or rotated: centre x, centre y, width, height, radians."""
        boxes = np.asarray(boxes)
        xyxy = _compute_enclosing_boxes(boxes[:, :4], boxes[:, 4]) if boxes.shape[1:] == (5,) else boxes
        return self.encoder.embed_boxes(image, xyxy, channels="bgr")


class Ultralytics(_Adapter):
    """`adapter.attach(tracker)`, for a `BOTSORT`."""

    @property
    def appearance_thresh(self) -> float:
        return (1 + self.similarity) / 2

    def attach(self, tracker: Any) -> None:
        tracker.appearance_thresh = tracker.args.appearance_thresh = self.appearance_thresh
        # With model="auto", the tracker would pass the detector's features to the encoder instead of the frame.
        tracker.encoder, tracker.args.with_reid, tracker.args.model = self, True, "reidmix"

    def __call__(self, image: Frame, detections: NDArray[Any]) -> list[FloatArray]:
        """Rows begin with centre x, centre y, width and height."""
        xyxy = _compute_enclosing_boxes(validate_boxes(detections[:, :4]), np.zeros(len(detections)))
        return list(self.encoder.embed_boxes(image, xyxy, channels="bgr"))


class DeepSortRealtime(_Adapter):
    """`adapter.update(tracker, detections, frame)`, for a
    `DeepSort(embedder=None, max_cosine_distance=adapter.max_cosine_distance)`.
    """

    # DeepSort takes the nearest of a tracklet's embeddings. They are correlated, and count as about 6 independent ones.
    _pairing, _candidate_count = "images", 6

    @property
    def max_cosine_distance(self) -> float:
        return 1 - self.similarity

    def update(self, tracker: Any, detections: Sequence[Any], frame: Frame) -> Any:
        """Detections are `([left, top, width, height], confidence, class)`. Returns the tracks."""
        xyxy = xywh_to_xyxy(validate_boxes([detection[0] for detection in detections]))
        embeddings, valid = self.encoder.embed_boxes(frame, xyxy, channels="bgr", return_valid=True)
        # DeepSort drops an empty box but not its embedding, which would misalign all later embeddings.
        valid_detections = [detection for detection, is_valid in zip(detections, valid, strict=True) if is_valid]
        return tracker.update_tracks(valid_detections, embeds=list(embeddings[valid]))


def _compute_enclosing_boxes(cxcywh: NDArray[Any], radians: NDArray[Any]) -> NDArray[np.float64]:
    """Return the axis-aligned xyxy bounding box of each rotated box (centre x, centre y, width, height)."""
    cos, sin = np.abs(np.cos(radians))[:, None], np.abs(np.sin(radians))[:, None]
    half_size = (cxcywh[:, 2:] * cos + cxcywh[:, :1:-1] * sin) / 2
    return np.concatenate([cxcywh[:, :2] - half_size, cxcywh[:, :2] + half_size], 1)
