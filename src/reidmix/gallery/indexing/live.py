"""Adding a live camera's frames to a gallery. Tracks are committed as they continue, and soon after they end."""

import copy
import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reidmix.detection.detections import MIN_BLURRED_SCORE
from reidmix.errors import InputError
from reidmix.gallery.indexing.extraction import EmbeddedChunk
from reidmix.gallery.indexing.job import IndexJob
from reidmix.gallery.indexing.writer import SourceDeleted, TrackletWriter
from reidmix.media.box_table import BOX_ROW_DTYPE, UNTRACKED, parse_track_id
from reidmix.media.boxes import Boxes, clip_boxes, to_numpy, validate_pixel_boxes, xywh_to_xyxy, xyxy_to_xywh
from reidmix.media.clips import encode_jpeg, render_redacted_frame
from reidmix.media.frames import Frame, to_frame
from reidmix.media.images import Channels, ImageLike
from reidmix.media.regions import NO_REGIONS, CameraRegions
from reidmix.media.times import TimeLike, parse_time
from reidmix.media.tracklets import Tracklet, TrackletBatch
from reidmix.storage.database import Database, Transaction
from reidmix.storage.records import FrameSize, SourceKind, SourceStatus
from reidmix.storage.repositories import cameras, regions, sources
from reidmix.tracking.track_logs import TrackKey, TrackLogs, get_track_id, may_be_merged
from reidmix.tracking.tracker import TrackerStep, Tracks

FIRST_COMMIT_SECONDS, COMMIT_INTERVAL_SECONDS = 2.0, 20.0  # of a track
END_TIMEOUT_SECONDS, EVICTION_SECONDS = 1.0, 15.0  # unseen, after which a track is committed, and leaves memory
MAX_SOURCE_SECONDS = 3600.0  # then a new source begins, so that old ones expire whole
_ASSUMED_FRAME_RATE = 10.0  # of the frames that are added
_MIN_TIMESTAMP = 1e9  # a smaller time counts from an origin of its own, and not from 1970


class TrackedFrame(NamedTuple):
    frame: Frame
    boxes: Boxes
    track_ids: list[int]
    timestamp: float


def parse_tracked_frame(
    image: ImageLike | Frame, xyxy: ArrayLike, ids: ArrayLike, channels: Channels, time: TimeLike | float | None
) -> TrackedFrame:
    """Validate the arguments of `Gallery.add`. Boxes outside the frame are dropped."""
    frame, boxes, id_values = to_frame(image, channels), validate_pixel_boxes(xyxy), np.asarray(to_numpy(ids)).ravel()
    if len(id_values) != len(boxes):
        raise InputError(f"there are {len(boxes)} boxes and {len(id_values)} ids")
    try:
        track_ids = np.array([parse_track_id(str(value)) for value in id_values.tolist()], np.int64)
    except ValueError as error:
        raise InputError(str(error)) from error
    if len(tracked_ids := track_ids[track_ids != UNTRACKED]) != len(set(tracked_ids)):
        raise InputError(f"an id has two boxes in one frame: {track_ids.tolist()}")
    timestamp = (
        float(time) if isinstance(time, Real) else parse_time(cast(TimeLike, time or datetime.now(UTC))).timestamp()
    )
    if not 0 <= timestamp < 1e11:
        raise InputError(f"time must be a date and time, or seconds since 1970, not {time}")
    pixel_boxes, is_valid = clip_boxes(boxes, frame.width, frame.height)
    return TrackedFrame(frame, pixel_boxes[is_valid].astype(float), track_ids[is_valid].tolist(), timestamp)


class _BestFrame(NamedTuple):
    frame: Frame
    boxes: Boxes
    own_index: int  # into `boxes`

    def render_jpeg(self) -> bytes:
        return encode_jpeg(
            render_redacted_frame(self.frame, self.boxes[self.own_index], np.delete(self.boxes, self.own_index, 0))
        )


@dataclass
class _TrackState:
    due_second: float  # of its next commit
    last_second: float = 0
    has_changes: bool = True
    best_quality: float = 0
    best_frame: _BestFrame | None = None  # if it is better than the stored one


class LiveStream:
    """One camera's frames, in order of time. Threads may share it."""

    def __init__(self, database: Database, create_job: Callable[[], IndexJob], camera: str) -> None:
        self._database, self._create_job, self._camera = database, create_job, camera
        self._regions, self._frame_size = NO_REGIONS, FrameSize(0, 0)  # of the current source
        self.open_sighting_ids: Sequence[int] = ()  # stored, and still in view
        self._lock = threading.RLock()
        self._segment: tuple[IndexJob, TrackletWriter] | None = None
        self._logs, self._states = TrackLogs(), dict[TrackKey, _TrackState]()
        self._start_time = self._latest_time = math.inf
        self._frame_count = 0

    def read_regions(self) -> CameraRegions:
        """Return the camera's current regions, which another process may change at any time."""
        with self._database.read() as transaction:
            return regions.read_regions(transaction, self._camera)

    def add_boxes(self, frame: Frame, boxes: Boxes, track_ids: Sequence[int], timestamp: float) -> None:
        """Add a frame with the boxes and ids of another tracker."""
        with self._lock:
            self._begin_frame(frame := copy.copy(frame), timestamp)  # the caller's frame keeps its own masks
            is_excluded = self._regions.find_excluded_boxes(boxes, frame.width, frame.height)
            # A box without a key is not stored, but is blurred in the frames of the others.
            keys = [None if key == UNTRACKED or is_excluded[index] else key for index, key in enumerate(track_ids)]
            rows = np.ones(len(boxes), BOX_ROW_DTYPE)
            rows["box"] = xyxy_to_xywh(boxes)
            self._end_frame(frame, keys, boxes, self._logs.record_boxes(frame, keys, rows))

    def add_step(self, frame: Frame, step: TrackerStep, tracks: Tracks) -> None:
        """Add a frame that the built-in tracker has processed. `tracks` is what its `update` returned."""
        with self._lock:
            self._begin_frame(frame, step.timestamp)
            rows, qualities = self._logs.record_step(frame, step)
            for _, merged_track in step.result.merged:
                self._states.pop(merged_track, None)
            keys = list(step.result.assignments)
            boxes, scores = step.scan.detections
            is_unassigned = ~np.isin(np.arange(len(boxes)), list(step.result.assignments.values()))
            other_boxes = [  # to be blurred too
                tracks.boxes[~np.isin(tracks.ids, [track.id for track in keys])],
                boxes[is_unassigned & (scores >= MIN_BLURRED_SCORE)],
                step.excluded_boxes,
            ]
            self._end_frame(frame, keys, np.concatenate([xywh_to_xyxy(rows["box"]), *other_boxes]), qualities)

    def _begin_frame(self, frame: Frame, timestamp: float) -> None:
        """Apply the camera's privacy masks to `frame`. Other regions or another frame size begin a new source."""
        settings = self.read_regions(), FrameSize(frame.width, frame.height)
        is_in_order = self._start_time <= self._latest_time <= timestamp < self._start_time + MAX_SOURCE_SECONDS
        if not is_in_order or settings != (self._regions, self._frame_size):
            self.close()
            self._start_time, self._frame_count, (self._regions, self._frame_size) = timestamp, 0, settings
        frame.privacy_masks = tuple(dict.fromkeys((*frame.privacy_masks, *self._regions.privacy_masks)))
        self._latest_time = timestamp
        self._frame_count += 1
        frame.number, frame.second = self._frame_count, timestamp - self._start_time

    def _end_frame(
        self, frame: Frame, keys: Sequence[TrackKey | None], boxes: Boxes, qualities: NDArray[np.float64]
    ) -> None:
        for index, (key, quality) in enumerate(zip(keys, qualities, strict=True)):
            if key is not None:
                state = self._states.setdefault(key, _TrackState(frame.second + FIRST_COMMIT_SECONDS))
                state.has_changes, state.last_second = True, frame.second
                if quality >= 1.1 * state.best_quality:
                    state.best_quality, state.best_frame = quality, _BestFrame(frame, boxes, index)
        self.commit(frame.second)

    def commit(self, second: float = math.inf) -> None:
        """Commit the tracks that are due by `second`. By default, all."""
        with self._lock:
            due_states = {
                key: state
                for key, state in self._states.items()
                if state.has_changes
                and second >= min(state.due_second, state.last_second + END_TIMEOUT_SECONDS)
                and self._logs.is_valid(key)
                and (second == math.inf or not may_be_merged(key))
            }
            if due_states:
                self._write_tracklets([self._build_tracklet(key, state) for key, state in due_states.items()], second)
            self._update_open_ids(second)
            for state in due_states.values():
                state.has_changes, state.best_frame = False, None
                state.due_second = state.last_second + COMMIT_INTERVAL_SECONDS
            eviction_second = self._latest_time - self._start_time - EVICTION_SECONDS
            for key in [key for key, state in self._states.items() if state.last_second <= eviction_second]:
                del self._states[key], self._logs[key]

    def close(self) -> None:
        with self._lock:
            try:
                self.commit()
            finally:
                self._end_source()

    def _end_source(self) -> None:
        self._segment, self._logs, self._states, self.open_sighting_ids = None, TrackLogs(), {}, ()

    def _update_open_ids(self, second: float) -> None:
        if self._segment:
            keys = (key for key, state in self._states.items() if second < state.last_second + END_TIMEOUT_SECONDS)
            self.open_sighting_ids = tuple(
                filter(None, (self._segment[1].get_sighting_id(get_track_id(key)) for key in keys))
            )

    def _build_tracklet(self, key: TrackKey, state: _TrackState) -> Tracklet:
        (tracklet,) = self._logs.to_tracklets([key])
        return tracklet._replace(frame_jpeg=state.best_frame.render_jpeg()) if state.best_frame else tracklet

    def _write_tracklets(self, tracklets: list[Tracklet], second: float) -> None:
        job, writer = self._segment = self._segment or self._begin_source()

        def write_chunk(transaction: Transaction, chunk: EmbeddedChunk) -> None:
            writer.write_chunk(transaction, chunk)
            self._update_open_ids(second)  # before the commit, so that the linker never sees them as ended

        try:
            chunk = job.embedder.embed_chunk(TrackletBatch(tracklets), self._frame_size, self._regions)
            job.commit_chunk(chunk, write_chunk, lambda transaction: regions.read_regions(transaction, self._camera))
        except SourceDeleted:  # what follows is new footage
            self._end_source()
        except InputError, OSError:
            self._end_source()
            raise

    def _begin_source(self) -> tuple[IndexJob, TrackletWriter]:
        job, content_hash = self._create_job(), os.urandom(32)
        start = datetime.fromtimestamp(self._start_time).astimezone() if self._start_time >= _MIN_TIMESTAMP else None
        name = f"{start:%Y-%m-%d_%H-%M-%S}" if start else content_hash.hex()[:8]
        label = Path("live", re.sub(r"\W", "_", self._camera), name)

        def build_source_values(transaction: Transaction) -> dict[str, Any]:
            return sources.build_active_values(label, cameras.get_or_create_camera_id(transaction, self._camera), start)

        with job.database.write() as transaction:
            status = sources.find_status(transaction, sources.insert_source(transaction, SourceKind.LIVE, content_hash))
        return job, TrackletWriter(cast(SourceStatus, status), build_source_values, _ASSUMED_FRAME_RATE, job.outcome)
