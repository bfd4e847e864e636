"""Pieces of tracks: splitting a track where its person may change, and smoothing its boxes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.similarity import FloatArray, l2_normalize
from reidmix.media.interpolation import MAX_GAP_SECONDS
from reidmix.tracking.appearance import CameraWhitening, SimilarityStatistics, find_concurrent_pairs
from reidmix.tracking.kalman import Floats

OBSERVATION_DTYPE = np.dtype(
    [
        ("step", np.int64),  # the index of its analysed frame
        ("time", float),
        ("track", np.int64),  # of the online tracker
        ("identity", np.int64),  # 0 until its output track is final
        ("box", float, 4),  # centre and size, with the camera's motion removed
        ("score", float),
        ("duration", float),  # in seconds, for which it counts as evidence
        ("is_unchanged", bool),
        ("embedding", object),  # None, or a vector whose length is its weight
        ("whitened", object),  # likewise; see `calibrate_appearance`
        ("crop", object),  # None, or (quality, TrackletCrop)
    ]
)
type Observations = NDArray[Any]  # of OBSERVATION_DTYPE, in order of time

MAX_MISSED_SECONDS = 0.91  # a track is split where the detector missed it for longer
SPLIT_NEUTRAL_SHARE, MIN_SPLIT_SCORE = 0.65, 1.2  # and where appearance gives this many nats for a change of person
CHUNK_SECONDS = 2.5  # of a track, whose mean embedding is one sample for the similarity statistics
CHANGE_WINDOW = 8  # embeddings on each side of a possible change of person
HALF_RELIABLE_WEIGHT = 0.1  # of embeddings, at which their score counts half
VELOCITY_SECONDS, VELOCITY_PRIOR = 0.85, 0.02  # the window's time constant; the ridge on a slope, in seconds squared
SMOOTHING_SECONDS = np.array([0.22, 0.22, 0.46, 0.46])  # the kernel's width for the centre and the size


@dataclass(frozen=True, eq=False)
class Piece:
    observations: Observations

    @cached_property
    def embedded_indices(self) -> NDArray[np.intp]:
        return np.flatnonzero([embedding is not None for embedding in self.observations["embedding"]])

    @cached_property
    def appearance(self) -> FloatArray | None:
        """The weighted sum of its whitened embeddings."""
        return self.observations["whitened"][self.embedded_indices].sum() if len(self.embedded_indices) else None

    @cached_property
    def ends(self) -> Floats:
        """The box and its velocity at the first and at the last observation: (2 ends, 2, 4)."""
        times, boxes = self.observations["time"], self.observations["box"]
        offsets = times - times[[0, -1], None]
        weights = np.exp(-np.abs(offsets) / VELOCITY_SECONDS) * self.observations["score"]
        return np.stack(_fit_lines(offsets, weights, boxes, VELOCITY_PRIOR), 1)


def compute_reliabilities(weights: NDArray[np.floating]) -> NDArray[np.floating]:
    return weights / (weights + HALF_RELIABLE_WEIGHT)


def _fit_lines(offsets: Floats, weights: Floats, values: Floats, ridge: float) -> tuple[Floats, Floats]:
    """Regress `values` (n, k) on each row of `offsets` (m, n). Return the intercepts and slopes, each (m, k)."""
    totals = weights.sum(1, keepdims=True)
    mean_offsets = (weights * offsets).sum(1, keepdims=True) / totals
    centred = offsets - mean_offsets
    slopes = (weights * centred) @ values / ((weights * centred**2).sum(1, keepdims=True) + ridge)
    return weights @ values / totals - slopes * mean_offsets, slopes


def split_at_gaps(observations: Observations, step_times: Floats) -> list[Piece]:
    """Split an online track. `step_times` is indexed by `step`.

    The observations that have an identity stay together.
    """
    steps, is_final = observations["step"], observations["identity"] > 0
    missed_seconds = step_times[steps[1:] - 1] - step_times[steps[:-1]]
    is_gap = (missed_seconds > MAX_MISSED_SECONDS) & ~is_final[1:]
    return list(map(Piece, np.split(observations, np.flatnonzero(is_gap) + 1)))


def calibrate_appearance(pieces: list[Piece], impostor_similarity: float) -> SimilarityStatistics:
    """Set the field `whitened` of each piece's observations, and return the statistics of its similarities."""
    statistics = SimilarityStatistics(impostor_similarity)
    if not (pieces := [piece for piece in pieces if len(piece.embedded_indices)]):
        return statistics
    tracks = [np.array(piece.observations["embedding"][piece.embedded_indices].tolist()) for piece in pieces]
    time_spans = np.array([piece.observations["time"][[0, -1]] for piece in pieces])
    person_count = int(((time_spans[:, 0] <= time_spans[:, :1]) & (time_spans[:, :1] <= time_spans[:, 1])).sum(1).max())
    whitened = CameraWhitening.from_tracks(tracks, person_count).whiten_embeddings(np.concatenate(tracks))
    chunks, owners = [], []
    for owner, (piece, rows) in enumerate(
        zip(pieces, np.split(whitened, np.cumsum([len(track) for track in tracks])), strict=False)
    ):
        piece.observations["whitened"][piece.embedded_indices] = np.fromiter(rows, object)
        chunk_indices = piece.observations["time"][piece.embedded_indices] // CHUNK_SECONDS
        chunks.append(np.add.reduceat(rows, np.unique(chunk_indices, return_index=True)[1]))
        owners += [owner] * len(chunks[-1])
    means = l2_normalize(np.concatenate(chunks))
    similarities, is_genuine = means @ means.T, np.triu(np.equal.outer(owners, owners), 1)
    is_impostor = np.triu(find_concurrent_pairs(time_spans)[np.ix_(owners, owners)])
    statistics.add_pairs(similarities[is_genuine], similarities[is_impostor])
    return statistics


def split_at_changes(piece: Piece, statistics: SimilarityStatistics) -> Iterator[Piece]:
    """Split `piece` where its appearance becomes another person's. Observations with an identity stay together."""
    pending = [piece]
    while pending:
        if index := _find_change_of_person(part := pending.pop(), statistics):
            pending += Piece(part.observations[:index]), Piece(part.observations[index:])
        else:
            yield part


def _find_change_of_person(piece: Piece, statistics: SimilarityStatistics) -> int:
    """Return the index of the first observation of another person, or 0."""
    observations, indices = piece.observations, piece.embedded_indices
    if len(indices) < 2:
        return 0
    sums = np.pad(np.array(observations["whitened"][indices].tolist()).cumsum(0), ((1, 0), (0, 0)))
    cuts = np.arange(1, len(indices))
    before = sums[cuts] - sums[(cuts - CHANGE_WINDOW).clip(0)]
    after = sums[(cuts + CHANGE_WINDOW).clip(max=len(indices))] - sums[cuts]
    weights = np.minimum(np.linalg.norm(before, axis=1), np.linalg.norm(after, axis=1))
    similarities = (l2_normalize(before) * l2_normalize(after)).sum(1)
    scores = -statistics.score_similarities(similarities, SPLIT_NEUTRAL_SHARE) * compute_reliabilities(weights)
    scores[observations["identity"][indices[cuts]] > 0] = 0
    if scores[cut := scores.argmax()] < MIN_SPLIT_SCORE:
        return 0
    span = observations[indices[cut] : indices[cut + 1] + 1]  # the box jumps where the person changes
    jumps = np.abs(np.diff(span["box"], axis=0)).sum(1) * (span["identity"][1:] == 0)
    return int(indices[cut] + 1 + jumps.argmax())


def smooth_boxes(observations: Observations, step_times: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Return the steps that the track spans, apart from long gaps, and its boxes there by local linear regression."""
    times, steps = observations["time"], np.arange(observations["step"][0], observations["step"][-1] + 1)
    offsets, boxes = times - times[:, None], np.empty((len(times), 4))
    for coordinate, width in enumerate(SMOOTHING_SECONDS):
        weights = np.exp(-0.5 * (offsets / width) ** 2) * observations["score"]
        boxes[:, [coordinate]] = _fit_lines(offsets, weights, observations["box"][:, [coordinate]], 1e-4)[0]
    following = observations["step"].searchsorted(steps)
    is_known = (observations["step"][following] == steps) | (times[following] - times[following - 1] <= MAX_GAP_SECONDS)
    steps = steps[is_known]
    return steps, np.stack([np.interp(step_times[steps], times, column) for column in boxes.T], 1)
