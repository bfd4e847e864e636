"""Converts a similarity to the probability that two images show one person.

1. The similarity is standardised by the model's impostor distribution.
2. Adaptive score normalisation, as in speaker verification, subtracts the query's cohort: its best matches among
   impostors. A query in common clothing has high cohort scores, and needs a higher similarity.
3. A logistic model gives the probability, from the standardised similarity and the top of the cohort: the three most
   similar impostors, who score higher in a larger gallery. `cohort.py` finds them, and `benchmarks/grading.py`
   measures the result.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.similarity import FloatArray, compute_pairwise_similarities
from reidmix.matching.thresholds import PAIRINGS, Thresholds, compute_pair_false_match_rate

Grade = Literal["likely", "possible", "unlikely"]
LIKELY_THRESHOLD, POSSIBLE_THRESHOLD = 0.5, 0.2
LOGISTIC_BIAS, SCORE_WEIGHT, TOP_IMPOSTOR_WEIGHT = -4.9, 3.56, -2.61  # of the logistic model
TOP_IMPOSTOR_COUNT = 3
NORMALISED_IMPOSTOR_STD = 0.9  # after cohort normalisation; it is 1 before
COHORT_RANK_RANGE = (0.01, 0.15)  # as fractions of the impostors, sorted by descending similarity
SAME_PERSON_SCORE = 3.3  # items above this standardised similarity are excluded from a cohort
# A median score in this range indicates uniform clothing. A higher one indicates a gallery of mostly one person.
_UNIFORM_MEDIAN_RANGE = (1.5, 4.2)
_MISSING_IMPOSTOR_SCORE = 0.5  # imputed if a gallery has fewer than TOP_IMPOSTOR_COUNT impostors
_OFFSET_SHRINKAGE_MIDPOINT = 10  # impostor count


def grade_probability(probability: float) -> Grade:
    return (
        "likely" if probability >= LIKELY_THRESHOLD else "possible" if probability >= POSSIBLE_THRESHOLD else "unlikely"
    )


def compute_match_probabilities(
    scores: NDArray[Any], top_impostor_score: float, site_offset: float = 0
) -> NDArray[np.float64]:
    """Return match probabilities from a query's standardised `scores` and its `top_impostor_score`.

    A positive `site_offset` is subtracted from both, so that similar impostors do not raise a site's grades.
    """
    shift = max(0, site_offset)
    return sigmoid(LOGISTIC_BIAS + SCORE_WEIGHT * (scores - shift) + TOP_IMPOSTOR_WEIGHT * (top_impostor_score - shift))


def compute_uniform_margin(scores: NDArray[Any]) -> NDArray[np.float64]:
    """Return, as a column, the increase of SAME_PERSON_SCORE for each row of `scores` due to uniform clothing."""
    median = np.median(scores, 1, keepdims=True) if scores.shape[1] >= 16 else np.zeros((len(scores), 1))
    return np.where(median < _UNIFORM_MEDIAN_RANGE[1], 2 * (median - _UNIFORM_MEDIAN_RANGE[0]), 0).clip(0)


def sigmoid(logits: Any) -> Any:
    return (1 + np.tanh(np.asarray(logits, np.float64) / 2)) / 2


def compute_min_score(candidate_count: int, false_matches: float) -> float:
    """Return the normalised score that the best of `candidate_count` impostors exceeds at the rate `false_matches`."""
    return -NORMALISED_IMPOSTOR_STD * NormalDist().inv_cdf(
        compute_pair_false_match_rate(false_matches, candidate_count)
    )


@dataclass(frozen=True)
class ImpostorDistribution:
    """The distribution of atanh(similarity) of impostor pairs, indexed by the number of tracks in a pair: 0, 1 or 2."""

    means: NDArray[np.float64]
    standard_deviations: NDArray[np.float64]
    site_offset: float = 0  # excess impostor similarity at this site, in standard deviations
    known_impostor_pairs: int = 0  # sample size of `site_offset`

    @classmethod
    def from_thresholds(cls, thresholds: Thresholds, calibration_strength: float) -> Self:
        """`calibration_strength` interpolates between the raw (0) and calibrated (1) distributions."""
        raw, calibrated = (
            np.array([(tail.centre, tail.spread) for tail in tails])
            for tails in zip(*map(thresholds.get_tails, PAIRINGS), strict=True)
        )
        means, standard_deviations = (raw + calibration_strength * (calibrated - raw)).T
        return cls(means, standard_deviations.clip(1e-3))

    @classmethod
    def from_vectors(cls, vectors: FloatArray) -> Self:
        """Estimate from `vectors`, for a model without thresholds. Assumes that most pairs are impostors."""
        z_values = apply_fisher_transform(compute_pairwise_similarities(vectors[:256]))
        median, upper_quantile = np.quantile(z_values, [0.5, 0.84]) if len(z_values) >= 10 else (0.3, 0.5)
        return cls(np.full(3, median), np.full(3, max(0.05, upper_quantile - median)))

    def fit_site_offset(self, impostor_similarities: FloatArray) -> Self:
        """Return a copy with `site_offset` estimated from `impostor_similarities` between tracks."""
        scores = self.standardise_similarities(impostor_similarities, 2)[None]
        site_offset = float(self.compute_cohort_offsets(scores, np.zeros(scores.shape, bool))[0])
        return replace(self, site_offset=site_offset, known_impostor_pairs=len(impostor_similarities))

    def standardise_similarities(self, similarities: Any, track_sides: Any) -> NDArray[np.float64]:
        return (apply_fisher_transform(similarities) - np.interp(track_sides, (0, 1, 2), self.means)) / np.interp(
            track_sides, (0, 1, 2), self.standard_deviations
        )

    def score_to_similarity(self, score: float, track_sides: int) -> float:
        """Invert `standardise_similarities`."""
        return math.tanh(self.means[track_sides] + score * self.standard_deviations[track_sides])

    def find_same_person(self, scores: NDArray[Any]) -> NDArray[np.bool_]:
        """Return a mask of the `scores` that are probably genuine. Uniform clothing raises the threshold."""
        return scores > SAME_PERSON_SCORE + np.maximum(compute_uniform_margin(scores), self.site_offset)

    def compute_top_impostor_score(self, impostor_scores: NDArray[Any]) -> float:
        """Return the mean of the TOP_IMPOSTOR_COUNT highest standardised `impostor_scores` of a query."""
        top_scores = np.sort(impostor_scores)[-TOP_IMPOSTOR_COUNT:]
        fill_score = (
            min([*top_scores, _MISSING_IMPOSTOR_SCORE + self.site_offset])
            if len(top_scores)
            else 2 * _MISSING_IMPOSTOR_SCORE + self.site_offset
        )
        return float(top_scores.sum() + fill_score * (TOP_IMPOSTOR_COUNT - len(top_scores))) / TOP_IMPOSTOR_COUNT

    def compute_cohort_offsets(self, scores: NDArray[Any], is_same_person: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return, for each row of standardised `scores`, its cohort mean minus the model's expected cohort mean.

        With few impostors, the result shrinks towards `site_offset`.
        """
        ranked, counts = -np.sort(np.where(is_same_person, np.inf, -scores)), (~is_same_person).sum(1)
        offsets = np.full(len(scores), self.site_offset, np.float64)
        for count in set(counts[counts >= 2].tolist()):
            ranks, expected = _compute_cohort_ranks(count)
            observed_offsets = ranked[counts == count, ranks].mean(1) - expected
            offsets[counts == count] = (count * observed_offsets + _OFFSET_SHRINKAGE_MIDPOINT * self.site_offset) / (
                count + _OFFSET_SHRINKAGE_MIDPOINT
            )
        return offsets


@lru_cache(4096)
def _compute_cohort_ranks(impostor_count: int) -> tuple[slice, float]:
    """Return the cohort's ranks, and their expected mean under a standard normal (Blom's approximation)."""
    first_rank = int(COHORT_RANK_RANGE[0] * impostor_count)
    ranks = range(first_rank, max(first_rank + 2, int(COHORT_RANK_RANGE[1] * impostor_count)))
    expected = [-NormalDist().inv_cdf((rank + 0.625) / (impostor_count + 0.25)) for rank in ranks]
    return slice(ranks.start, ranks.stop), sum(expected) / len(expected)


def apply_fisher_transform(similarities: Any) -> NDArray[np.float64]:
    """Return atanh(`similarities`), under which impostor similarities are approximately normal."""
    return np.arctanh(np.minimum(np.maximum(similarities, -0.9999), 0.9999))
