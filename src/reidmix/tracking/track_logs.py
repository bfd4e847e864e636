"""Turning tracked frames into tracklets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from reidmix.media.box_table import BOX_ROW_DTYPE, BoxRows
from reidmix.media.boxes import xyxy_to_xywh
from reidmix.media.frames import Frame
from reidmix.media.track_log import TrackLog
from reidmix.media.tracklets import Tracklet, compute_box_quality
from reidmix.tracking.association import Track
from reidmix.tracking.evidence import TrackEvidence, compute_evidence_seconds
from reidmix.tracking.tracker import TrackerStep

type TrackKey = Track | int  # a track of the built-in tracker, or another tracker's id


class PersonLog(TrackLog):
    """A track's log, with the evidence that it is a person."""

    def __init__(self) -> None:
        super().__init__()
        self.evidence = TrackEvidence()

    def extend(self, other: Self) -> None:
        super().extend(other)
        self.evidence.extend(other.evidence)

    def to_tracklet(self, track_id: int) -> Tracklet:
        return super().to_tracklet(track_id)._replace(is_motionless=self.evidence.is_motionless)


class TrackLogs(defaultdict[TrackKey, PersonLog]):
    """The logs of a live camera's tracks."""

    def __init__(self) -> None:
        super().__init__(PersonLog)

    def record_boxes(
        self,
        frame: Frame,
        keys: Sequence[TrackKey | None],
        rows: BoxRows,
        is_unchanged: NDArray[np.bool_] | None = None,
    ) -> NDArray[np.float64]:
        """Log the box of each of `keys` that is not None, and return each box's quality."""
        qualities = compute_box_quality(rows, frame.width, frame.height)
        for index, (key, row, quality) in enumerate(zip(keys, rows, qualities, strict=True)):
            if key is not None:
                (log := self[key]).add_detection(frame.number, frame.second, row["box"], row["confidence"])
                if quality > 0 and not (log.crops and is_unchanged is not None and is_unchanged[index]):
                    log.add_crop_candidate(frame, row["box"], quality)
        return qualities

    def record_step(self, frame: Frame, step: TrackerStep) -> tuple[BoxRows, NDArray[np.float64]]:
        """Apply the merges of `step`, and log its boxes. Return those, with their qualities, in assignment order."""
        for lost_track, new_track in step.result.merged:
            if new_track in self:
                self[lost_track].extend(self.pop(new_track))
        tracks, indices = list(step.result.assignments), list(step.result.assignments.values())
        (boxes, scores), is_unchanged = (
            step.scan.detections.select_boxes(np.array(indices, np.intp)),
            step.scan.is_unchanged[indices],
        )
        durations = compute_evidence_seconds(boxes, step.duration).tolist()
        for track, box, score, duration, unchanged in zip(
            tracks, boxes.tolist(), scores.tolist(), durations, is_unchanged.tolist(), strict=True
        ):
            self[track].evidence.add_detection(box, score, duration, unchanged)
        rows = np.ones(len(tracks), BOX_ROW_DTYPE)
        rows["box"], rows["confidence"] = xyxy_to_xywh(boxes), scores
        return rows, self.record_boxes(frame, tracks, rows, is_unchanged)

    def is_valid(self, key: TrackKey) -> bool:
        """Return whether the built-in tracker's track is confirmed and a person. Another tracker's always is."""
        return not isinstance(key, Track) or (key.id > 0 and self[key].evidence.is_person)

    def to_tracklets(self, keys: Iterable[TrackKey]) -> list[Tracklet]:
        """Return the tracklets of those of `keys` that are valid."""
        return [self[key].to_tracklet(get_track_id(key)) for key in keys if self.is_valid(key)]


def get_track_id(key: TrackKey) -> int:
    return key.id if isinstance(key, Track) else key


def may_be_merged(key: TrackKey) -> bool:
    """Return whether the track may still turn out to continue a lost one."""
    return isinstance(key, Track) and bool(key.predecessors)
