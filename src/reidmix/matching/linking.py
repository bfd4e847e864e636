"""Scores whether two tracks show the same person, without assuming that any track has a genuine link.

The log-odds of a pair are the sum of a log-likelihood ratio of its normalised similarity, a spatiotemporal bonus and a
log prior. The prior is the mean number of genuine links per track, estimated from the tracks by EM. It approaches zero
if all people are distinct, and rises if a few people recur.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.grading import ImpostorDistribution, sigmoid
from reidmix.matching.similarity import FloatArray, IndexArray, sample_evenly

NEIGHBOUR_COUNT = 32  # link candidates per track
LOG_RATIO_SLOPE, LOG_RATIO_INTERCEPT = 2.85, -2.5  # the log-likelihood ratio of a normalised score
PRIOR_FIT_PENALTY = 1.5  # nats, subtracted during EM so that similar impostors do not raise the prior
# Applied to the prior below one link per track, where most close pairs are similar impostors.
_SPARSE_PRIOR_EXPONENT = 2.5
MIN_PRIOR_TRACKS = 50  # lower bound on the prior's denominator, so that tiny galleries are not over-linked
COHORT_SAMPLE_SIZE = 1024
_HYPERPRIOR_LINKS_PER_TRACK, _HYPERPRIOR_TRACK_COUNT = 1.0, 5
_CHUNK_ELEMENTS = 2**24  # maximum number of similarities in memory
_MIN_TRACKS_FOR_TORCH = 16_000  # below this, importing torch costs more than its faster products save


class Neighbourhood(NamedTuple):
    rows: IndexArray  # (new tracks, neighbours), indices into all tracks
    similarities: FloatArray


def find_neighbours(new_rows: IndexArray, vectors: FloatArray) -> Neighbourhood:
    """Return the nearest neighbours in `vectors` of each of `new_rows`, excluding the row itself."""
    neighbour_count = min(NEIGHBOUR_COUNT, len(vectors) - 1)
    if len(new_rows) == len(vectors) > _MIN_TRACKS_FOR_TORCH:
        from reidmix.matching.neighbours import find_nearest_neighbours

        result = find_nearest_neighbours(vectors, neighbour_count + 1)
        return Neighbourhood(result.rows[:, 1:], result.similarities[:, 1:])
    neighbour_rows, similarities = (
        np.empty((len(new_rows), neighbour_count), np.intp),
        np.empty((len(new_rows), neighbour_count), np.float32),
    )
    for start in range(0, len(new_rows), chunk_size := max(128, _CHUNK_ELEMENTS // len(vectors))):
        for index, products in enumerate(vectors[new_rows[start : start + chunk_size]] @ vectors.T, start):
            products[new_rows[index]] = -2
            top_indices = np.argpartition(products, -neighbour_count)[-neighbour_count:]
            neighbour_rows[index] = top_indices[np.argsort(-products[top_indices])]
            similarities[index] = products[neighbour_rows[index]]
    return Neighbourhood(neighbour_rows, similarities)


@dataclass
class LinkModel:
    """The log-odds that two tracks or clusters are one person. A row's features are (is_track, cohort offset)."""

    impostors: ImpostorDistribution
    track_count: int  # in the gallery
    links_per_track: float = _HYPERPRIOR_LINKS_PER_TRACK

    def compute_features(
        self, rows: IndexArray, vectors: FloatArray, is_track: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        sample_indices = sample_evenly(len(vectors), COHORT_SAMPLE_SIZE)
        cohort, offsets = vectors[sample_indices], []
        for chunk in np.array_split(rows, 1 + len(rows) // 2048):
            track_sides = is_track[chunk, None] + is_track[sample_indices].mean()
            scores = self.impostors.standardise_similarities(vectors[chunk] @ cohort.T, track_sides)
            offsets.append(
                self.impostors.compute_cohort_offsets(
                    scores, self.impostors.find_same_person(scores) | (chunk[:, None] == sample_indices)
                )
            )
        return np.stack([is_track[rows], np.concatenate(offsets)], 1)

    def compute_log_odds(
        self, similarities: FloatArray, features: NDArray[np.float64], other_features: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        feature_sums = features + other_features
        scores = self.impostors.standardise_similarities(similarities, feature_sums[..., 0]) - feature_sums[..., 1] / 2
        return LOG_RATIO_SLOPE * scores + LOG_RATIO_INTERCEPT + self._compute_log_prior(_SPARSE_PRIOR_EXPONENT)

    def _compute_log_prior(self, exponent: float) -> float:
        return math.log(
            min(self.links_per_track, self.links_per_track**exponent) / max(self.track_count, MIN_PRIOR_TRACKS)
        )

    def fit_prior(
        self,
        similarities: FloatArray,
        features: NDArray[np.float64],
        other_features: NDArray[np.float64],
        bonuses: NDArray[np.float64] | float = 0,
    ) -> None:
        """Fit `links_per_track` by EM to `similarities` of shape (tracks, neighbours), with a hyperprior."""
        log_ratios = (
            self.compute_log_odds(similarities, features[:, None], other_features)
            - self._compute_log_prior(_SPARSE_PRIOR_EXPONENT)
            - PRIOR_FIT_PENALTY
            + bonuses
        )
        for _ in range(20):
            expected_link_count = sigmoid(log_ratios + self._compute_log_prior(1)).sum()
            self.links_per_track = (expected_link_count + _HYPERPRIOR_LINKS_PER_TRACK * _HYPERPRIOR_TRACK_COUNT) / (
                len(features) + _HYPERPRIOR_TRACK_COUNT
            )
