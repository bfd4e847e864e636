"""Rendering a sighting's frame and clip, and excerpts of a video, with the other or the erased people blurred."""

import io
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from reidmix.detection.detections import MIN_BLURRED_SCORE
from reidmix.detection.detectors import Detector
from reidmix.errors import InputError
from reidmix.gallery.boxes import read_source_boxes
from reidmix.gallery.indexing.deduplication import MIN_ERASED_IOU
from reidmix.gallery.indexing.signatures import compute_signature, find_content_hash, find_unchanged_files
from reidmix.gallery.indexing.versions import find_other_version
from reidmix.gallery.search.results import Interval
from reidmix.media.box_table import BOX_ROW_DTYPE, UNTRACKED, BoxRows
from reidmix.media.boxes import Boxes, compute_areas, compute_intersection_areas, compute_iou, xywh_to_xyxy
from reidmix.media.clips import compute_display_size, encode_jpeg, open_video_writer, render_redacted_frame
from reidmix.media.frames import Frame
from reidmix.media.images import read_image
from reidmix.media.interpolation import interpolate_boxes
from reidmix.media.regions import Polygon
from reidmix.media.video import Video
from reidmix.progress import log
from reidmix.storage.blobs import Blob, Crop, select_thumbnail
from reidmix.storage.database import Database
from reidmix.storage.records import Sighting, Source
from reidmix.storage.repositories import regions, sightings, sources, tombstones

CLIP_SECONDS, MARGIN_SECONDS = 8.0, 0.5
_WHOLE_FRAME = (0, 0, 1e6, 1e6)  # left, top, width, height; boxes are clipped to the frame
type VideoCache = dict[tuple[bytes, Path, bytes | None], Video | None]
type _Detections = tuple[tuple[int, Boxes], ...]  # the numbers and boxes of the detected frames around a frame


class Rendering(NamedTuple):
    frame: bytes | None  # JPEG
    clip: bytes | None  # MP4
    clip_seconds: tuple[float, float] | None = None  # of its first and last frame, from the source's start


@dataclass
class ClipRenderer:
    """With `get_detector`, it blurs other people's detected and stored boxes. It keeps no transaction open."""

    database: Database
    get_detector: Callable[[], Detector] | None
    videos: VideoCache = field(default_factory=dict)  # opened and verified

    def read_crops(self, sighting: Sighting, interval: Interval) -> list[Crop]:
        """Return the sighting's stored crops that are inside `interval`."""
        since, until = _to_source_seconds(sighting.source, interval)
        return [crop for crop in self._read_blob(sighting).crops if since <= crop.second <= until]

    def _read_blob(self, sighting: Sighting) -> Blob:
        with self.database.read() as transaction:
            return sightings.read_blob(transaction, sighting)

    def render_sighting(
        self, sighting: Sighting, with_clip: bool = True, interval: Interval = (None, None)
    ) -> Rendering:
        """Render a frame and a clip of the sighting's first segment, from frames inside `interval` only."""
        source, blob, (first_second, last_second) = sighting.source, self._read_blob(sighting), sighting.seconds
        since, until = _to_source_seconds(source, interval)
        if source.is_live:  # the stored frame has no timestamp
            return Rendering(blob.frame_jpeg if since <= first_second and last_second <= until else None, None)
        own_crops = [crop for crop in blob.crops if crop.second <= last_second] or blob.crops
        crops = [crop for crop in own_crops if since <= crop.second <= until]
        thumbnail = select_thumbnail(crops or own_crops)
        if not source.is_video:
            return Rendering(self._render_photo(sighting, thumbnail.box) if thumbnail.box else None, None)
        if not (video := self.open_video(source)):
            return Rendering(None, None)
        start, end = max(first_second - MARGIN_SECONDS, since), min(last_second + MARGIN_SECONDS, until)
        still_second = thumbnail.second if crops else (max(first_second, since) + min(last_second, until)) / 2
        first = max(start, min(still_second - CLIP_SECONDS / 2, end - CLIP_SECONDS))
        last = min(end, first + CLIP_SECONDS)
        if not with_clip:
            first, last = still_second - 1e-3, still_second + 1e-3
        frames = video.read_frames_between(first, last, (thumbnail.frame or 1, thumbnail.second))
        blurred_tracks = self._read_blurred_tracks(source, sighting.id, first, last)
        with self.database.read() as transaction:
            erased_tracks = list(tombstones.read_tombstones(transaction, source.id).values())

        def get_own_box(frame_number: int) -> Boxes | None:
            (box,) = interpolate_boxes(blob.segment_boxes[0], [frame_number], video.frame_rate)
            # A track may run on to an erased person, who must not become its unblurred subject.
            is_erased = (compute_iou(_get_boxes_at(erased_tracks, frame_number), box) >= MIN_ERASED_IOU).any()
            return box if np.isfinite(box).all() and not is_erased else None

        still, clip, seconds = None, io.BytesIO(), []
        with _open_clip_writer(clip, video) if with_clip else nullcontext() as write_frame:
            for frame, detections in self._add_detections(f for f in frames if since <= f.second <= until):
                seconds.append(frame.second)
                detected = [_exclude_person(boxes, get_own_box(number)) for number, boxes in detections]
                others = np.concatenate([_get_boxes_at(blurred_tracks, frame.number), *detected])
                image = render_redacted_frame(frame, get_own_box(frame.number), others)
                if write_frame:
                    write_frame(image, frame.second - max(0, first))
                if still is None or frame.second <= still_second + 1e-3:
                    still = image
        if still and with_clip:
            return Rendering(encode_jpeg(still), clip.getvalue(), (seconds[0], seconds[-1]))
        return Rendering(encode_jpeg(still) if still else None, None)

    def render_excerpt(self, source: Source, first: float, last: float) -> bytes | None:
        """Return a span of a video as MP4, with only the erased people blurred. None if it has no frames."""
        if not (video := self.open_video(source)):
            return None
        with self.database.read() as transaction:
            anchor = sightings.find_frame_anchor(transaction, source.id, first)
        blurred_tracks, clip, is_empty = self._read_blurred_tracks(source, 0, first, last), io.BytesIO(), True
        with _open_clip_writer(clip, video) as write_frame:
            for frame in video.read_frames_between(first, last, anchor):
                write_frame(
                    render_redacted_frame(frame, None, _get_boxes_at(blurred_tracks, frame.number)),
                    frame.second - first,
                )
                is_empty = False
        return None if is_empty else clip.getvalue()

    def open_video(self, source: Source) -> Video | None:
        """Return the video with its camera's current privacy masks. None if the file is missing or has changed."""
        if source.is_live:
            return None
        if (key := (source.content_hash, source.path, compute_signature(source.path))) not in self.videos:
            try:
                self.videos[key] = self._open_verified_video(source)
            except InputError as error:
                log.warning("%s. Its sightings have only their stored crops", error)
                self.videos[key] = None
        if video := self.videos[key]:
            video.privacy_masks = self._read_privacy_masks(source)
        return video

    def _read_privacy_masks(self, source: Source) -> tuple[Polygon, ...]:
        with self.database.read() as transaction:
            camera_id = (sources.find_source(transaction, source.id) or source).camera_id
            return regions.read_regions(transaction, camera_id).privacy_masks

    def _open_verified_video(self, source: Source) -> Video:
        with self.database.read() as transaction:
            status = sources.find_status(transaction, source.id)
            file = find_unchanged_files(transaction, [source.path]).get(source.path)
        video = Video(source.path, status.fps if status else None)
        if (file.content_hash if file else video.compute_content_hash()) != source.content_hash:
            other_version = find_other_version(self.database, video)
            if not other_version or other_version.id != source.id:
                raise InputError(f"{source.path}: is no longer the video that was indexed")
        return video

    def _render_photo(self, sighting: Sighting, box: list[float]) -> bytes | None:
        source, own_box = sighting.source, xywh_to_xyxy(np.array(box))
        with self.database.read() as transaction:
            if find_content_hash(transaction, source.path) != source.content_hash:
                return None
        try:
            frame = Frame.from_array(read_image(source.path))
        except InputError:
            return None
        frame.privacy_masks = self._read_privacy_masks(source)
        stored_boxes = _get_boxes_at(self._read_blurred_tracks(source, sighting.id, 0, 0), frame.number)
        return encode_jpeg(
            render_redacted_frame(
                frame,
                own_box,
                np.concatenate([stored_boxes, _exclude_person(self._create_box_finder()(frame), own_box)]),
            )
        )

    def _read_blurred_tracks(self, source: Source, subject_id: int, first: float, last: float) -> list[BoxRows]:
        """Return the erased tracks, and with a detector also the stored tracks of the other people."""
        with self.database.read() as transaction:
            tracks = list(tombstones.read_tombstones(transaction, source.id).values())
            if self.get_detector and source.is_video:
                others = sightings.list_by_seconds(transaction, source.id, first, last)
                tracks += [
                    read_source_boxes(transaction, other, source.id) for other in others if other.id != subject_id
                ]
            status = sources.find_status(transaction, source.id)
        # A video that grew after its erasure still begins with the erased frames.
        if status and status.erased_frame_count:
            tracks.append(
                np.array([(n, UNTRACKED, _WHOLE_FRAME, 1, 1) for n in (1, status.erased_frame_count)], BOX_ROW_DTYPE)
            )
        return tracks

    def _create_box_finder(self) -> Callable[[Frame], Boxes]:
        """Return a function from one camera's consecutive frames to the boxes to blur in each."""
        if not self.get_detector:
            return lambda _: np.empty((0, 4))
        scanner = self.get_detector().create_scanner()

        def find_boxes(frame: Frame) -> Boxes:
            frame.interval = math.inf  # so every change is examined at once, and nobody enters unblurred
            boxes, scores = scanner.scan_frame(frame).detections
            return boxes[scores >= MIN_BLURRED_SCORE]

        return find_boxes

    def _add_detections(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, _Detections]]:
        """The detector runs at its own rate. A frame between two of its frames gets the boxes of both."""
        interval = 0.95 / self.get_detector().sampling_rate if self.get_detector else 0
        pending_frames, detected_second = list[Frame](), -math.inf
        find_boxes = self._create_box_finder()
        detections: deque[tuple[int, Boxes]] = deque(maxlen=2)

        def release_frames() -> Iterator[tuple[Frame, _Detections]]:
            detections.append((pending_frames[-1].number, find_boxes(pending_frames[-1])))
            while pending_frames:
                yield pending_frames.pop(0), tuple(detections)

        for frame in frames:
            pending_frames.append(frame)
            if frame.second - detected_second >= interval:
                detected_second = frame.second
                yield from release_frames()
        if pending_frames:
            yield from release_frames()


def _to_source_seconds(source: Source, interval: Interval) -> tuple[float, float]:
    """Convert `interval` to seconds from the start of `source`, with a tolerance for the rounding of timestamps."""
    (since, until), offset = interval, source.start or 0
    return -math.inf if since is None else since - offset - 1e-4, math.inf if until is None else until - offset + 1e-4


def _open_clip_writer(file: io.BytesIO, video: Video) -> AbstractContextManager[Callable[[Image.Image, float], None]]:
    return open_video_writer(
        file, compute_display_size(video.width, video.height, video.pixel_aspect), video.frame_rate
    )


def _get_boxes_at(tracks: Sequence[BoxRows], frame_number: int) -> Boxes:
    """Every gap of a track is bridged, because a needless blur is safe."""
    current_tracks = (rows for rows in tracks if rows["frame"][0] <= frame_number <= rows["frame"][-1])
    return np.reshape([interpolate_boxes(rows, [frame_number]) for rows in current_tracks], (-1, 4))


def _exclude_person(boxes: Boxes, person: Boxes | None) -> Boxes:
    """Return `boxes` without the detections of `person`."""
    if person is None:
        return boxes
    return boxes[
        (compute_iou(boxes, person) < 0.5) & (compute_intersection_areas(boxes, person) < 0.9 * compute_areas(boxes))
    ]
