"""Revising the online tracks of a file with later footage in view, in memory that does not grow with its length."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reidmix.detection.camera_motion import NO_MOTION, CameraMotion
from reidmix.media.box_table import BOX_ROW_DTYPE
from reidmix.media.boxes import xywh_to_xyxy, xyxy_to_xywh
from reidmix.media.frames import Frame
from reidmix.media.regions import NO_REGIONS, CameraRegions
from reidmix.media.tracklets import Tracklet, TrackletCrop, compute_box_quality
from reidmix.tracking.association import MAX_TRACK_SECONDS, Track
from reidmix.tracking.evidence import compute_evidence_seconds
from reidmix.tracking.joining import MAX_JOIN_GAP_SECONDS, join_pieces
from reidmix.tracking.kalman import Floats, cxcywh_to_xyxy, xyxy_to_cxcywh
from reidmix.tracking.pieces import (
    OBSERVATION_DTYPE,
    Observations,
    calibrate_appearance,
    smooth_boxes,
    split_at_changes,
    split_at_gaps,
)
from reidmix.tracking.track_logs import PersonLog
from reidmix.tracking.tracker import TrackerStep

LOOKAHEAD_SECONDS = MAX_JOIN_GAP_SECONDS  # an observation's identity is final once this much footage follows it
REVISION_INTERVAL_SECONDS = 10.0
CONTEXT_SECONDS = 20.0  # of final observations, which later ones are compared with
_CROP_INTERVAL_SECONDS = 0.35


class _Step(NamedTuple):
    frame_number: int
    time: float
    camera_motion: CameraMotion  # since the previous step


class Stitcher:
    """Buffers a tracker's steps. Periodically splits and joins the tracks, and logs what is past the lookahead."""

    def __init__(self, impostor_similarity: float, extract_crops: bool, regions: CameraRegions = NO_REGIONS) -> None:
        self._regions = regions
        self._impostor_similarity, self._extract_crops = impostor_similarity, extract_crops
        self._steps: list[_Step] = []
        self._rows: list[tuple[object, ...]] = []  # observations since the last revision, with boxes as corners
        self._observations: Observations = np.empty(0, OBSERVATION_DTYPE)  # likewise with corners
        self._track_keys: dict[Track, int] = {}
        self._merged_keys: dict[int, int] = {}
        self._crop_times: dict[Track, float] = {}
        self._logs: dict[int, PersonLog] = {}  # by identity
        self._track_ids: dict[int, int] = {}  # by identity, of those that are people
        self._key_counter, self._id_counter = itertools.count(1), itertools.count(1)
        self._frame_bounds = [0, 0, 0, 0]
        self.final_time = -math.inf  # up to which the logs are complete

    def add_step(self, frame: Frame, step: TrackerStep) -> list[Tracklet]:
        """Return the tracklets that have ended for good."""
        (boxes, scores), result = step.scan.detections, step.result
        for lost_track, new_track in result.merged:
            self._merged_keys[self._get_key(new_track)] = self._get_key(lost_track)
        crops = self._crop_people(frame, step) if self._extract_crops and result.embeddings else {}
        durations = compute_evidence_seconds(boxes[list(result.assignments.values())], step.duration)
        for (track, index), duration in zip(result.assignments.items(), durations, strict=True):
            values = boxes[index], scores[index], duration, step.scan.is_unchanged[index], result.embeddings.get(index)
            self._rows.append(
                (len(self._steps), step.timestamp, self._get_key(track), 0, *values, None, crops.get(index))
            )
        self._steps.append(_Step(frame.number, step.timestamp, step.scan.camera_motion))
        self._frame_bounds = [frame.width, frame.height] * 2
        start_time = max(self.final_time, self._steps[0].time)
        is_due = step.timestamp - LOOKAHEAD_SECONDS >= start_time + REVISION_INTERVAL_SECONDS
        return self._revise_tracks(step.timestamp - LOOKAHEAD_SECONDS) if is_due else []

    def flush_tracklets(self) -> list[Tracklet]:
        return self._revise_tracks(math.inf) if self._steps else []

    def list_open_tracklets(self) -> list[Tracklet]:
        """Return the final part of each track that continues."""
        return list(self._build_tracklets(self._logs))

    def find_frame_number(self, timestamp: float) -> int:
        """Return the number of the last buffered frame up to `timestamp`, or else of the first."""
        return max((s.frame_number for s in self._steps if s.time <= timestamp), default=self._steps[0].frame_number)

    def _get_key(self, track: Track) -> int:
        return self._track_keys.get(track) or self._track_keys.setdefault(track, next(self._key_counter))

    def _crop_people(self, frame: Frame, step: TrackerStep) -> dict[int, tuple[float, TrackletCrop]]:
        """Only embedded detections are cropped, so that a split puts each crop with its own person."""
        indices = list(step.result.assignments.values())
        boxes, scores = step.scan.detections
        rows, crops = np.ones(len(indices), BOX_ROW_DTYPE), {}
        rows["box"], rows["confidence"] = xyxy_to_xywh(boxes[indices]), scores[indices]
        qualities = compute_box_quality(rows, frame.width, frame.height).tolist()
        for (track, index), box, quality in zip(step.result.assignments.items(), rows["box"], qualities, strict=True):
            is_due = step.timestamp >= self._crop_times.get(track, -math.inf) + _CROP_INTERVAL_SECONDS
            if index in step.result.embeddings and is_due and quality > 0:
                crops[index], self._crop_times[track] = (quality, TrackletCrop.from_frame(frame, box)), step.timestamp
        return crops

    def _revise_tracks(self, final_time: float) -> list[Tracklet]:
        observations = np.concatenate([self._observations, np.array(self._rows, OBSERVATION_DTYPE)])
        for new_key, lost_key in self._merged_keys.items():
            observations["track"][observations["track"] == new_key] = lost_key
        step_times, transforms = np.array([step.time for step in self._steps]), self._accumulate_camera_motion()
        scales, shifts = np.split(transforms[observations["step"]], [1], 1)
        observations["box"] = xyxy_to_cxcywh((observations["box"] - shifts) / scales)
        pieces = [piece for track in _group_tracks(observations) for piece in split_at_gaps(track, step_times)]
        statistics = calibrate_appearance(pieces, self._impostor_similarity)
        tracks = join_pieces([part for piece in pieces for part in split_at_changes(piece, statistics)], statistics)
        ended_logs, kept = dict(self._logs), [observations[:0]]
        for track in sorted(tracks, key=lambda track: (track.observations["time"][0], track.observations["track"][0])):
            if identity := self._log_track(track.observations, step_times, transforms, final_time):
                ended_logs[identity] = self._logs[identity]
            times = track.observations["time"]
            if times[-1] > final_time and (not identity or self._logs[identity].duration < MAX_TRACK_SECONDS):
                ended_logs.pop(identity, None)
                kept.append(track.observations[times > final_time - CONTEXT_SECONDS])
            else:
                kept.append(track.observations[times > final_time])
        tracklets = list(self._build_tracklets(ended_logs))
        for identity in ended_logs:
            del self._logs[identity]
            self._track_ids.pop(identity, None)
        self._retain_observations(np.concatenate(kept), transforms, final_time)
        return tracklets

    def _accumulate_camera_motion(self) -> Floats:
        """Return a scale and the shifts of four corner coordinates for each step, from the first step's picture."""
        motions = itertools.accumulate(
            (s.camera_motion for s in self._steps[1:]), CameraMotion.compose_with, initial=NO_MOTION
        )
        return np.array(list(motions), float)[:, [0, 1, 2, 1, 2]]

    def _log_track(self, observations: Observations, step_times: Floats, transforms: Floats, final_time: float) -> int:
        """Make `observations` final up to `final_time`. Return their identity, or 0 if they all come later."""
        if observations["time"][0] > final_time:
            return 0
        identity = int(observations["identity"][0]) or next(self._key_counter)
        log = self._logs.setdefault(identity, PersonLog())
        steps, boxes = smooth_boxes(observations, step_times)
        boxes = _to_frame_boxes(boxes, transforms[steps]).clip(0, self._frame_bounds)
        is_new = (step_times[steps] > self.final_time) & (step_times[steps] <= final_time)
        is_new &= (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
        scores = np.interp(steps, observations["step"], observations["score"])
        for step, box, score in zip(steps[is_new].tolist(), xyxy_to_xywh(boxes[is_new]), scores[is_new], strict=True):
            log.add_detection(self._steps[step].frame_number, self._steps[step].time, box, float(score))
        is_now_final = (observations["identity"] == 0) & (observations["time"] <= final_time)
        new = observations[is_now_final]
        raw_boxes = _to_frame_boxes(new["box"], transforms[new["step"]]).tolist()
        for box, values in zip(raw_boxes, new[["score", "duration", "is_unchanged"]].tolist(), strict=True):
            log.evidence.add_detection(box, *values)
        log.add_crops(filter(None, new["crop"]))
        observations["identity"][is_now_final], observations["crop"][is_now_final] = identity, None
        return identity

    def _build_tracklets(self, logs: dict[int, PersonLog]) -> Iterator[Tracklet]:
        for identity, log in logs.items():
            if log.evidence.is_person and log.timestamps and (log.crops or not self._extract_crops):
                track_id = self._track_ids.get(identity) or self._track_ids.setdefault(identity, next(self._id_counter))
                rows = (tracklet := log.to_tracklet(track_id)).rows  # an interpolated gap may lead through a region
                is_excluded = self._regions.find_excluded_boxes(xywh_to_xyxy(rows["box"]), *self._frame_bounds[:2])
                if not is_excluded.all():
                    yield tracklet._replace(rows=rows[~is_excluded])

    def _retain_observations(self, observations: Observations, transforms: Floats, final_time: float) -> None:
        observations["box"] = _to_frame_boxes(observations["box"], transforms[observations["step"]])
        dropped_count = sum(step.time <= final_time - CONTEXT_SECONDS for step in self._steps)
        observations["step"] -= dropped_count
        del self._steps[:dropped_count]
        self._observations, self._rows, self._merged_keys, self.final_time = observations, [], {}, final_time
        self._track_keys = {t: key for t, key in self._track_keys.items() if t.last_time > final_time - CONTEXT_SECONDS}
        self._crop_times = {track: time for track, time in self._crop_times.items() if time > final_time}


def _group_tracks(observations: Observations) -> list[Observations]:
    """Group by online track. Final observations go by identity, with the rest of the online track that they end in."""
    observations = observations[np.argsort(observations["step"], kind="stable")]
    pairs = observations[["identity", "track"]].tolist()  # both come from one counter, so they never collide
    last_track_by_identity = {identity: track for identity, track in pairs if identity}
    last_identity_by_track = {track: identity for identity, track in pairs if identity}
    group_by_track = {t: i for t, i in last_identity_by_track.items() if last_track_by_identity[i] == t}
    groups = np.array([identity or group_by_track.get(track, track) for identity, track in pairs], np.int64)
    return [observations[groups == group] for group in np.unique(groups)]


def _to_frame_boxes(stabilized_boxes: Floats, transforms: Floats) -> Floats:
    return cxcywh_to_xyxy(stabilized_boxes * transforms[:, :1]) + transforms[:, 1:]
