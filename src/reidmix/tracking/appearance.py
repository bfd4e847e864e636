"""Scoring appearance by what one camera's own tracks show of equal and of different people.

Small, dark or uniformly dressed people move both distributions far from a model's thresholds. Crops of one track give
genuine pairs, and crops of concurrent tracks give impostor pairs, so no labels are needed.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.similarity import FloatArray, l2_normalize

# The prior: means relative to the model's threshold, a standard deviation, and its weight in pairs.
PRIOR_GENUINE_OFFSET, PRIOR_IMPOSTOR_OFFSET, PRIOR_STD, PRIOR_PAIR_COUNT = 0.1, -0.3, 0.15, 6
MAX_PAIR_COUNT = 500  # past this, older pairs lose weight
MIN_STD = 0.03
CENTRING_PRIOR_COUNT = 3.0  # of people; with few, their mean is not the camera's
WHITENING_RIDGE, WHITENING_PRIOR_COUNT = 0.004, 2.0  # the share of the total variance; in samples


class SimilarityStatistics:
    """The means and variances of genuine and of impostor similarities."""

    def __init__(self, impostor_threshold: float) -> None:
        means = impostor_threshold + np.array([PRIOR_GENUINE_OFFSET, PRIOR_IMPOSTOR_OFFSET])
        self._moments = PRIOR_PAIR_COUNT * np.stack([np.ones(2), means, means**2 + PRIOR_STD**2], 1)

    def add_pairs(self, genuine: NDArray[np.floating], impostor: NDArray[np.floating]) -> None:
        self._moments += [(len(values), values.sum(), values @ values) for values in (genuine, impostor)]
        self._moments *= np.minimum(1, MAX_PAIR_COUNT / self._moments[:, :1])

    def score_similarities(
        self, similarities: NDArray[np.floating], neutral_share: float, min_neutral: NDArray[np.float64] | float = -1
    ) -> NDArray[np.float64]:
        """Return log-likelihood ratios in nats, for two Gaussians of equal variance.

        They are 0 at `neutral_share` of the way from the impostor mean to the genuine mean, or at `min_neutral`.
        """
        means, squares = (self._moments[:, 1:] / self._moments[:, :1]).T
        separation = max(0, means[0] - means[1])
        neutral = np.maximum(means[1] + neutral_share * separation, min_neutral)
        return (similarities - neutral) * separation / max(MIN_STD**2, (squares - means**2).mean())


def find_concurrent_pairs(time_spans: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return whether each two different rows of `time_spans`, which are (start, end), overlap."""
    start_times, end_times = time_spans.T
    is_concurrent = (start_times[:, None] <= end_times) & (start_times <= end_times[:, None])
    np.fill_diagonal(is_concurrent, False)
    return is_concurrent


class CameraWhitening(NamedTuple):
    """Removes a camera's mean embedding, and shrinks the directions in which one person's crops vary."""

    mean: FloatArray
    directions: FloatArray  # orthonormal rows
    shrinkages: FloatArray  # of each direction, in 0..1

    @classmethod
    def from_tracks(cls, tracks: Sequence[FloatArray], person_count: int) -> Self:
        """Each of `tracks` holds embeddings in order of time, whose lengths are their weights."""
        mean = l2_normalize(np.concatenate(tracks)).mean(0) * (person_count - 1) / (person_count + CENTRING_PRIOR_COUNT)
        differences = np.concatenate([np.diff(l2_normalize(track), axis=0) for track in tracks])
        differences = differences[:: 1 + len(differences) // 400]
        variances, combinations = np.linalg.eigh(differences @ differences.T)
        ridge = 1e-6 + variances.sum() * (WHITENING_RIDGE + WHITENING_PRIOR_COUNT / max(1, len(differences)))
        return cls(mean, l2_normalize(combinations.T @ differences), 1 - np.sqrt(ridge / (variances.clip(0) + ridge)))

    def whiten_embeddings(self, embeddings: FloatArray) -> FloatArray:
        """Keep the length of each of `embeddings`."""
        centred = l2_normalize(embeddings) - self.mean
        whitened = centred - (centred @ self.directions.T * self.shrinkages) @ self.directions
        return (l2_normalize(whitened) * np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)
