"""Assigns each frame's detections to tracks, by motion and appearance.

The score of a track-detection pair is the sum of two log-likelihood ratios, from the Kalman filter and from the
embeddings. The Hungarian algorithm maximises the total. As in ByteTrack (Zhang et al., 2022), low-confidence detections
are assigned in a second pass, and cannot start a track. A detection is embedded only if its motion score is ambiguous,
or to refresh its track's appearance.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.scanners import Scan
from reidmix.matching.similarity import FloatArray, l2_normalize
from reidmix.media.boxes import Boxes, compute_iou
from reidmix.media.tracklets import compute_visibility
from reidmix.tracking.appearance import SimilarityStatistics, find_concurrent_pairs
from reidmix.tracking.evidence import MIN_SCORE_SECONDS
from reidmix.tracking.kalman import KalmanBoxFilters

MIN_START_SCORE = 0.29  # a detection below it can only continue a track
MAX_LOST_SECONDS = 10.0  # a lost track can be reassociated for this long
MAX_TRACK_SECONDS = 1800.0  # longer tracks are split, to bound memory
REASSOCIATION_WINDOW_SECONDS = 2.5  # a new track can be merged into a lost one for this long
MIN_HITS_TO_CONFIRM = 3
EMBEDDING_INTERVAL_SECONDS, REASSOCIATION_EMBEDDING_INTERVAL_SECONDS = 0.7, 0.35
MIN_MOTION_MARGIN = 3.0  # nats over the next best pair, above which no embedding is needed
LOST_PENALTY = 0.3  # nats, multiplied by the logarithm of the time since the last detection
MIN_ASSIGNMENT_SCORE, MIN_LOW_CONFIDENCE_ASSIGNMENT_SCORE, MIN_MERGE_SCORE = 3.1, 7.2, 2.7  # nats
APPEARANCE_WEIGHT, MAX_APPEARANCE_SCORE, MAX_APPEARANCE_PENALTY = 1.4, 8.0, 10.0  # a factor, and bounds in nats
NEUTRAL_SHARE = 0.59  # see `score_similarities`
NEAREST_TRACK_MARGIN = 0.1  # the neutral similarity is at most this far below that to the nearest concurrent track
APPEARANCE_DECAY = 0.85  # factor on the accumulated embedding at each update
DUPLICATE_IOU_THRESHOLD = 0.6  # a detection that overlaps an assigned one this much starts no track

EmbedFunction = Callable[[NDArray[np.intp]], FloatArray]  # maps detection indices to embeddings


@dataclass(eq=False)
class Track:
    start_time: float
    last_time: float  # of its latest detection
    score: float = 0  # likewise
    id: int = 0  # 0 until the track is confirmed
    hit_count: int = 0  # of detections from MIN_START_SCORE
    score_seconds: float = 0
    appearance: FloatArray | None = None  # exponentially weighted sum of embeddings
    last_embedding_time: float = -math.inf
    # The lost tracks that this one may continue, each with its motion log-likelihood ratio.
    predecessors: dict[Track, float] = field(default_factory=dict)

    def update_appearance(self, embedding: FloatArray, weight: float, timestamp: float) -> None:
        weighted = weight * embedding
        self.appearance = weighted if self.appearance is None else APPEARANCE_DECAY**weight * self.appearance + weighted
        self.last_embedding_time = timestamp


class AssociationResult(NamedTuple):
    assignments: dict[Track, int]  # track to detection index
    embeddings: dict[int, FloatArray]  # by detection index, of those that needed one; their lengths are their weights
    merged: list[tuple[Track, Track]]  # (lost track, new track merged into it)


class Associator:
    def __init__(self, impostor_similarity: float) -> None:
        """`impostor_similarity` is a high quantile of the cosine similarity between a track and impostor crops."""
        self.impostor_similarity = impostor_similarity
        self._statistics = SimilarityStatistics(impostor_similarity)
        self.tracks: list[Track] = []
        self.filters = KalmanBoxFilters()  # in the order of `tracks`
        self.last_step_time = -math.inf
        self._id_counter = itertools.count(1)

    def associate_detections(
        self, timestamp: float, scan: Scan, embed: EmbedFunction, duration: float
    ) -> AssociationResult:
        """Process one frame, which stands for `duration` seconds of footage."""
        self._keep_tracks([row for row, track in enumerate(self.tracks) if not self._has_ended(track, timestamp)])
        self.filters.apply_camera_motion(scan.camera_motion)
        boxes, scores = scan.detections
        result = AssociationResult({}, {}, [])
        if len(boxes):
            lost_seconds = (self.last_step_time - self.filters.update_times)[:, None]
            motion_scores = self.filters.score_boxes(boxes, timestamp) - LOST_PENALTY * np.log1p(5 * lost_seconds)
            detection_by_row = self._assign_detections(result, timestamp, scan, motion_scores, embed)
            indices = list(detection_by_row.values())
            self.filters.update_filters(list(detection_by_row), boxes[indices], scores[indices], timestamp)
            result.assignments.update((self.tracks[row], index) for row, index in detection_by_row.items())
            self._record_similarities(result)
            self._start_tracks(result, timestamp, scan, motion_scores)
            for track, index in result.assignments.items():
                track.last_time, track.score = timestamp, float(scores[index])
                track.hit_count += track.score >= MIN_START_SCORE
                track.score_seconds += track.score * duration
                if (embedding := result.embeddings.get(index)) is not None:
                    weight = float(np.linalg.norm(embedding))
                    track.update_appearance(embedding / weight, weight, timestamp)
            self._reassociate_lost_tracks(result, timestamp)
            for track in result.assignments:
                if not track.id and (
                    track.hit_count >= MIN_HITS_TO_CONFIRM or track.score_seconds >= MIN_SCORE_SECONDS
                ):
                    track.id = next(self._id_counter)
        self.last_step_time = timestamp
        return result

    def predict_boxes(self, tracks: list[Track], timestamp: float) -> Boxes:
        rows = {track: row for row, track in enumerate(self.tracks)}
        return self.filters.predict_boxes(timestamp)[[rows[track] for track in tracks]]

    def _keep_tracks(self, rows: list[int]) -> None:
        self.tracks = [self.tracks[row] for row in rows]
        self.filters.keep_filters(rows)

    def _has_ended(self, track: Track, timestamp: float) -> bool:
        was_missed, lost_seconds = track.last_time < self.last_step_time, timestamp - track.last_time
        return (
            (was_missed and lost_seconds > (MAX_LOST_SECONDS if track.id else 0.5))
            or lost_seconds > 3 * MAX_LOST_SECONDS  # footage is missing
            or timestamp - track.start_time > MAX_TRACK_SECONDS
        )

    def _assign_detections(
        self,
        result: AssociationResult,
        timestamp: float,
        scan: Scan,
        motion_scores: NDArray[np.float64],
        embed: EmbedFunction,
    ) -> dict[int, int]:
        """Fill `result.embeddings`. Return the detection index for each row of `tracks` that has one."""
        boxes, scores = scan.detections
        high, low = np.flatnonzero(scores >= MIN_START_SCORE), np.flatnonzero(scores < MIN_START_SCORE)
        high_scores, visibilities = motion_scores[:, high], compute_visibility(boxes[high])
        columns = self._select_columns_to_embed(timestamp, high_scores, visibilities, scan.is_unchanged[high])
        if len(columns):
            embeddings = embed(high[columns])
            weights = (visibilities * scores[high])[columns, None].clip(0.05) ** 2
            result.embeddings.update(zip(high[columns].tolist(), embeddings * weights.astype(np.float32), strict=True))
            if self.tracks:
                high_scores[:, columns] += self._score_appearance(embeddings) * visibilities[columns].clip(0.3)
        pairs = {row: int(high[column]) for row, column in solve_assignment(high_scores, MIN_ASSIGNMENT_SCORE)}
        rows = [row for row in range(len(self.tracks)) if row not in pairs]
        low = low[compute_iou(boxes[low, None], boxes[high]).max(1, initial=0) < DUPLICATE_IOU_THRESHOLD]
        low_pairs = solve_assignment(motion_scores[np.ix_(rows, low)], MIN_LOW_CONFIDENCE_ASSIGNMENT_SCORE)
        return pairs | {rows[row]: int(low[column]) for row, column in low_pairs}

    def _select_columns_to_embed(
        self,
        timestamp: float,
        motion_scores: NDArray[np.float64],
        visibilities: NDArray[np.float64],
        is_unchanged: NDArray[np.bool_],
    ) -> NDArray[np.intp]:
        needs_embedding = np.ones(len(visibilities), bool)
        for row, column in solve_assignment(motion_scores, MIN_MOTION_MARGIN):
            track, min_rival_score = self.tracks[row], motion_scores[row, column] - MIN_MOTION_MARGIN
            rival_count = (motion_scores[row] > min_rival_score).sum() + (
                motion_scores[:, column] > min_rival_score
            ).sum()
            interval = REASSOCIATION_EMBEDDING_INTERVAL_SECONDS if track.predecessors else EMBEDDING_INTERVAL_SECONDS
            is_due = timestamp - track.last_embedding_time >= interval and visibilities[column] > 0.7
            needs_embedding[column] = not is_unchanged[column] and (rival_count > 2 or is_due)  # it counts itself twice
        return np.flatnonzero(needs_embedding)

    def _score_appearance(self, embeddings: FloatArray) -> NDArray[np.float64]:
        """Return log-likelihood ratios in nats, of shape (tracks, embeddings)."""
        means = l2_normalize(np.array([track.appearance for track in self.tracks]))
        time_spans = np.array([(track.start_time, track.last_time) for track in self.tracks])
        is_rival = find_concurrent_pairs(time_spans) & np.array([track.id > 0 for track in self.tracks])
        min_neutral = (
            np.where(is_rival, _compute_similarities(means, means), -1).max(1, keepdims=True) - NEAREST_TRACK_MARGIN
        )
        scores = self._statistics.score_similarities(
            _compute_similarities(means, embeddings), NEUTRAL_SHARE, min_neutral
        )
        return (APPEARANCE_WEIGHT * scores).clip(-MAX_APPEARANCE_PENALTY, MAX_APPEARANCE_SCORE)

    def _record_similarities(self, result: AssociationResult) -> None:
        """Compare the embedding of each assigned detection with its own track, and with the other assigned ones."""
        indices = list(result.assignments.values())
        if rows := [row for row, index in enumerate(indices) if index in result.embeddings]:
            means = l2_normalize(np.array([track.appearance for track in result.assignments]))
            embeddings = l2_normalize(np.array([result.embeddings[indices[row]] for row in rows]))
            similarities = _compute_similarities(embeddings, means)
            is_genuine = np.eye(len(indices), dtype=bool)[rows]
            self._statistics.add_pairs(similarities[is_genuine], similarities[~is_genuine])

    def _start_tracks(
        self, result: AssociationResult, timestamp: float, scan: Scan, motion_scores: NDArray[np.float64]
    ) -> None:
        boxes, taken = scan.detections.boxes, list(result.assignments.values())
        lost = [(row, track) for row, track in enumerate(self.tracks) if track.id and track not in result.assignments]
        for index in result.embeddings.keys() - taken:
            if compute_iou(boxes[index], boxes[taken]).max(initial=0) < DUPLICATE_IOU_THRESHOLD:
                predecessors = {track: float(motion_scores[row, index]) for row, track in lost}
                self.tracks.append(track := Track(timestamp, timestamp, predecessors=predecessors))
                self.filters.add_filters(boxes[index, None], timestamp)
                result.assignments[track] = index
                taken.append(index)

    def _reassociate_lost_tracks(self, result: AssociationResult, timestamp: float) -> None:
        """Merge new tracks into lost ones. The first crops after an occlusion are unreliable, so this is retried."""
        rows = {track: row for row, track in enumerate(self.tracks)}
        for track in self.tracks:
            is_in_window = timestamp - track.start_time <= REASSOCIATION_WINDOW_SECONDS
            track.predecessors = {
                lost_track: log_ratio
                for lost_track, log_ratio in track.predecessors.items()
                if is_in_window and lost_track.last_time < track.start_time and lost_track in rows
            }
        candidates = [
            track
            for track, index in result.assignments.items()
            if index in result.embeddings and track.predecessors and track.hit_count > 1
        ]
        if not candidates:
            return
        total_scores = self._score_appearance(l2_normalize(np.array([track.appearance for track in candidates])))
        total_scores += [[new.predecessors.get(lost_track, -1e3) for new in candidates] for lost_track in self.tracks]
        for row, column in solve_assignment(total_scores, MIN_MERGE_SCORE):
            lost_track, new_track = self.tracks[row], candidates[column]
            lost_track.last_time, lost_track.score = timestamp, new_track.score
            lost_track.update_appearance(l2_normalize(cast(FloatArray, new_track.appearance)), 1, timestamp)
            result.assignments[lost_track] = result.assignments.pop(new_track)
            result.merged.append((lost_track, new_track))
            rows[lost_track] = rows.pop(new_track)
        self.tracks = list(rows)
        self.filters.keep_filters(list(rows.values()))


def _compute_similarities(rows: FloatArray, columns: FloatArray) -> FloatArray:
    """Avoids BLAS, whose threads spin after each call. In a crowd, that took a sixth of all CPU time."""
    return np.einsum("id,jd->ij", rows, columns)


def solve_assignment(scores: NDArray[np.float64], min_score: float) -> list[tuple[int, int]]:
    """Return the (row, column) pairs of the maximum-weight assignment among `scores` above `min_score`."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    rows, columns = linear_sum_assignment(np.maximum(scores - min_score, 0), maximize=True)
    return [
        (row, column)
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True)
        if scores[row, column] > min_score
    ]
