"""Tracklets: one person's boxes in one video, with a few representative crops.

Box files and the built-in tracker both produce tracklets, which are the indexer's only video input.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reidmix.errors import InputError
from reidmix.media.box_table import UNTRACKED, BoxRows
from reidmix.media.boxes import Boxes, clip_boxes, compute_areas, compute_intersection_areas, xywh_to_xyxy
from reidmix.media.frames import Frame
from reidmix.media.images import shrink_image
from reidmix.media.video import Video
from reidmix.progress import Progress, log

CROPS_PER_TRACKLET = 8
CROP_BATCH_SIZE = 128  # crops per embedding call and per commit
MAX_CROP_SIZE = (256, 512)  # width and height
_MIN_RELATIVE_QUALITY = 0.5  # as a fraction of the tracklet's highest quality
_MAX_BOXES_FOR_OCCLUSION = 2000  # per frame; above this, occlusion is not computed


class TrackletCrop(NamedTuple):
    """The crop of one person in one frame."""

    frame: int
    second: float
    box: list[float]  # left, top, width, height
    image: Image.Image
    fingerprint: bytes  # of the whole frame; identifies a source after frames were appended

    @classmethod
    def from_frame(cls, frame: Frame, box: NDArray[Any]) -> Self:
        (pixel_box,), _ = clip_boxes(xywh_to_xyxy(box[None]), frame.width, frame.height)
        image = shrink_image(frame.crop(pixel_box), MAX_CROP_SIZE)
        return cls(frame.number, frame.second, box.astype(float).round(2).tolist(), image, frame.fingerprint)


class Tracklet(NamedTuple):
    """One person's boxes and crops within one source, or a single untracked box."""

    rows: BoxRows  # sorted by frame
    time_span: tuple[float, float]  # first and last timestamp, in seconds
    crops: list[TrackletCrop]
    frame_jpeg: bytes | None = None  # one whole frame, for sources without a video file
    is_motionless: bool = False  # neither its position nor its pixels changed, so it may be a poster or a mannequin

    @property
    def id(self) -> int:
        return int(self.rows["track"][0])


class TrackletBatch(NamedTuple):
    """Tracklets to commit together. An active tracklet may appear again in a later batch, with more rows."""

    tracklets: list[Tracklet]
    resume_frame: int = 0  # the frame number at which interrupted tracking can resume


class TrackBoxes(NamedTuple):
    """The rows of one track in a box file, before the video is decoded."""

    rows: BoxRows
    crop_rows: BoxRows  # the rows selected for cropping


def split_tracks(rows: BoxRows, width: int, height: int) -> list[TrackBoxes]:
    """Group `rows`, which must be sorted by frame, by track id. Each untracked box forms its own group."""
    rows_by_frame = np.split(rows, np.flatnonzero(np.diff(rows["frame"])) + 1)
    qualities = np.concatenate([compute_box_quality(frame_rows, width, height) for frame_rows in rows_by_frame])
    order = np.argsort(rows["track"], kind="stable")
    track_ids = rows["track"][order]
    groups = np.split(order, np.flatnonzero((np.diff(track_ids) != 0) | (track_ids[1:] == UNTRACKED)) + 1)
    return [TrackBoxes(rows[indices], rows[indices[select_crop_indices(qualities[indices])]]) for indices in groups]


def select_crop_indices(qualities: NDArray[np.float64], count: int = CROPS_PER_TRACKLET) -> NDArray[np.intp]:
    """Return the index of the highest quality in each of `count` equal buckets, subject to _MIN_RELATIVE_QUALITY."""
    buckets = np.array_split(np.arange(len(qualities)), min(count, len(qualities)))
    best_indices = np.array([bucket[qualities[bucket].argmax()] for bucket in buckets])
    return best_indices[qualities[best_indices] >= _MIN_RELATIVE_QUALITY * qualities[best_indices].max()]


def compute_box_quality(rows: BoxRows, width: int, height: int) -> NDArray[np.float64]:
    """Score the boxes of one frame. The score rises with height, confidence, visibility and the fraction in frame."""
    boxes = xywh_to_xyxy(rows["box"])
    inside_fraction = (compute_intersection_areas(boxes, np.array([0, 0, width, height])) / compute_areas(boxes)).clip(
        max=1
    )
    confidence = np.where(rows["confidence"] > 0, rows["confidence"], 1)  # -1 means unknown
    return (
        inside_fraction
        * np.minimum(compute_visibility(boxes), rows["visible"])
        * confidence
        * rows["box"][:, 3].clip(max=256) ** 0.25
    )


def compute_visibility(boxes: Boxes) -> NDArray[np.float64]:
    """Return the unoccluded fraction of each box. A box occludes those whose bottom edge is higher in the frame."""
    if len(boxes) > _MAX_BOXES_FOR_OCCLUSION:
        return np.ones(len(boxes))
    occluded_fraction = (
        compute_intersection_areas(boxes[:, None], boxes)
        / compute_areas(boxes)[:, None]
        * (boxes[:, 3] > boxes[:, None, 3])
    )
    return (1 - occluded_fraction).prod(1)


def read_tracklets(video: Video, tracks: Sequence[TrackBoxes]) -> Iterator[TrackletBatch]:
    """Decode `video` once, and yield batches of tracklets in the order in which `tracks` end."""
    tracks_by_first_frame = defaultdict(list)
    for track in tracks:
        tracks_by_first_frame[int(track.rows["frame"][0])].append(track)
    last_frame = max((int(track.rows["frame"][-1]) for track in tracks), default=0)
    pending_crops: dict[int, list[tuple[list[TrackletCrop], NDArray[Any]]]] = defaultdict(list)
    tracklets_by_last_frame: dict[int, list[Tracklet]] = defaultdict(list)
    completed: list[Tracklet] = []
    with Progress(f"Reading {video.path.name}", last_frame) as progress:
        for frame in islice(video, last_frame):
            for track in tracks_by_first_frame.pop(frame.number, ()):
                tracklet = Tracklet(track.rows, (frame.second, frame.second), [])
                tracklets_by_last_frame[int(track.rows["frame"][-1])].append(tracklet)
                for row in track.crop_rows:
                    pending_crops[int(row["frame"])].append((tracklet.crops, row["box"]))
            for crops, box in pending_crops.pop(frame.number, ()):
                crops.append(TrackletCrop.from_frame(frame, box))
            if ended := tracklets_by_last_frame.pop(frame.number, None):
                completed += [tracklet._replace(time_span=(tracklet.time_span[0], frame.second)) for tracklet in ended]
                if sum(len(tracklet.crops) for tracklet in completed) >= CROP_BATCH_SIZE:
                    yield TrackletBatch(completed)
                    completed = []
            progress.advance(1)
    # The box file's producer counted damaged packets as frames.
    if tracks_by_first_frame or tracklets_by_last_frame:
        if progress.completed < 0.9 * last_frame:
            raise InputError(f"{video.path}: truncated or damaged: it ends after {progress.completed:,} frames")
        log.warning("%s: only %d frames can be decoded; dropped the later boxes", video.path, frame.number)
        completed += [
            Tracklet(
                truncated.rows[truncated.rows["frame"] <= frame.number],
                (truncated.time_span[0], frame.second),
                truncated.crops,
            )
            for truncated in chain(*tracklets_by_last_frame.values())
            if truncated.crops
        ]
    yield TrackletBatch(completed)
