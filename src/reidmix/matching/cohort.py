"""A query's cohort: which of its nearest items are one person, and how similar the nearest impostors are.

Impostors are counted as people, not as items, so more sightings of one person do not lower a match's probability.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reidmix.matching import linking
from reidmix.matching.grading import (
    LIKELY_THRESHOLD,
    SAME_PERSON_SCORE,
    TOP_IMPOSTOR_COUNT,
    ImpostorDistribution,
    compute_match_probabilities,
    compute_uniform_margin,
    sigmoid,
)

Scores = NDArray[np.float64]  # standardised similarities

# A high median score means similar clothing, or many sightings of few people. Known impostors exclude the former.
MIN_KNOWN_IMPOSTOR_PAIRS, MAX_MARGIN_WITH_KNOWN_IMPOSTORS = 10, 0.5
MAX_PRIOR_ODDS = 0.1  # limits false matches when one person dominates the gallery
# A group merges with the match if they overlap by this fraction of the smaller one. The number of merges is limited,
# because similar impostors would form a chain.
MIN_MERGE_OVERLAP, MAX_MERGES = 0.7, 3
_EM_ITERATIONS = 30
_INITIAL_GENUINE_FRACTION, _MIN_GENUINE_FRACTION = 0.01, 1e-6


class Cohort(NamedTuple):
    offset: float  # mean excess of the query's impostor scores over the model's
    top_impostor_score: float  # the mean score of the most similar impostors
    site_offset: float
    top_score: float = -math.inf  # of the best match
    log_prior_odds: float = -math.inf  # that any one item shows the person of the best match
    is_truncated: bool = False  # whether a top impostor may be among the unexamined items
    merged: Cohort | None = None  # the estimate if the groups that overlap the match are the same person

    def compute_probabilities(self, scores: NDArray[Any]) -> Scores:
        """Return the probability that each item shows the query's person. It never falls as the score rises.

        An item has two estimates, and takes the larger: its own, as if it were the best match; and the probability
        of the best match, times the posterior that the item is another sighting of that person.
        """
        top_probability = compute_match_probabilities(
            np.array(self.top_score), self.top_impostor_score, self.site_offset
        )
        posterior = sigmoid(_compute_log_likelihood_ratios(scores - self.offset) + self.log_prior_odds)
        result = np.maximum(
            compute_match_probabilities(scores, self.top_impostor_score, self.site_offset), top_probability * posterior
        )
        if self.merged is None:
            return result
        # A merged group may be a similar impostor, so this estimate is capped below LIKELY_THRESHOLD.
        return np.maximum(
            result, LIKELY_THRESHOLD * np.tanh(self.merged.compute_probabilities(scores) / LIKELY_THRESHOLD)
        )


class CohortItems(NamedTuple):
    """The gallery's items that a cohort is estimated from: the nearest to the query, and an even sample."""

    scores: Scores  # against the query
    is_nearest: NDArray[np.bool_]
    is_sampled: NDArray[np.bool_]
    is_confirmed: NDArray[np.bool_]
    gallery_size: int  # without the query's own items


def estimate_cohort(
    impostors: ImpostorDistribution,
    items: CohortItems,
    score_against: Callable[[int], Scores],
    same_person_score: float,
) -> Cohort:
    """Group `items` greedily around the best scores. The first group is the match, and the next are impostors.

    `score_against(index)` returns the scores of all items against one of them.
    """
    if not len(items.scores):
        return Cohort(impostors.site_offset, impostors.compute_top_impostor_score(items.scores), impostors.site_offset)

    @cache
    def find_group(leader: int) -> NDArray[np.bool_]:
        scores = score_against(leader)
        margin = compute_uniform_margin(scores[None, items.is_sampled]).item()
        if impostors.known_impostor_pairs >= MIN_KNOWN_IMPOSTOR_PAIRS:
            margin = min(margin, MAX_MARGIN_WITH_KNOWN_IMPOSTORS)
        return (scores > max(same_person_score, SAME_PERSON_SCORE + margin)) | (np.arange(len(scores)) == leader)

    cohort, merged = (_estimate_from_groups(impostors, items, find_group, max_merges) for max_merges in (0, MAX_MERGES))
    return cohort if merged == cohort else cohort._replace(merged=merged)


def _estimate_from_groups(
    impostors: ImpostorDistribution, items: CohortItems, find_group: Callable[[int], NDArray[np.bool_]], max_merges: int
) -> Cohort:
    """Up to `max_merges` groups that overlap the match are merged into it, and are not impostors."""
    is_match = find_group(int(items.scores.argmax())) | items.is_confirmed
    is_grouped, impostor_indices, merge_count = is_match.copy(), list[int](), 0
    while len(impostor_indices) < TOP_IMPOSTOR_COUNT and not is_grouped.all():
        leader = int(np.where(is_grouped, -np.inf, items.scores).argmax())
        is_grouped |= (group := find_group(leader))
        min_overlap = max(2, MIN_MERGE_OVERLAP * min(int(group.sum()), int(is_match.sum())))
        if merge_count < max_merges and (group & is_match).sum() >= min_overlap:  # another view of the same person
            is_match, merge_count = is_match | group, merge_count + 1
        else:
            impostor_indices.append(leader)

    # Each sampled item outside the nearest represents `sample_weight` gallery items.
    nearest_count = int(items.is_nearest.sum())
    sample_weight = (items.gallery_size - nearest_count) / max(1, len(items.scores) - nearest_count)
    match_count = float(np.where(items.is_nearest, 1, sample_weight)[is_match].sum())
    prior_odds = (match_count - 1) / max(linking.MIN_PRIOR_TRACKS, items.gallery_size - match_count)
    has_all_impostors = len(impostor_indices) == TOP_IMPOSTOR_COUNT and items.is_nearest[impostor_indices].all()
    return Cohort(
        offset=float(
            impostors.compute_cohort_offsets(items.scores[None, items.is_sampled], is_match[None, items.is_sampled])[0]
        ),
        top_impostor_score=impostors.compute_top_impostor_score(items.scores[impostor_indices]),
        site_offset=impostors.site_offset,
        top_score=float(items.scores.max()),
        log_prior_odds=math.log(min(prior_odds, MAX_PRIOR_ODDS)) if prior_odds > 0 else -math.inf,
        is_truncated=not has_all_impostors and len(items.scores) < items.gallery_size,
    )


def estimate_same_person_score(pair_scores: Scores, site_offset: float) -> float:
    """Return the score above which two items are grouped as one person. `pair_scores` are of random pairs.

    If impostors are similar, it is up to `site_offset` above `SAME_PERSON_SCORE`. It is lower if EM estimates a high
    fraction of genuine pairs, as at a site with few distinct people.
    """
    if site_offset <= 0 or not len(pair_scores):
        return SAME_PERSON_SCORE
    log_ratios, genuine_fraction = _compute_log_likelihood_ratios(pair_scores - site_offset), _INITIAL_GENUINE_FRACTION
    for _ in range(_EM_ITERATIONS):
        posteriors = sigmoid(log_ratios + math.log(genuine_fraction / (1 - genuine_fraction)))
        genuine_fraction = float(np.clip(posteriors.mean(), _MIN_GENUINE_FRACTION, 1 - _MIN_GENUINE_FRACTION))
    even_odds_score = site_offset - (linking.LOG_RATIO_INTERCEPT + math.log(genuine_fraction)) / linking.LOG_RATIO_SLOPE
    return float(np.clip(even_odds_score, SAME_PERSON_SCORE, SAME_PERSON_SCORE + site_offset))


def _compute_log_likelihood_ratios(normalised_scores: NDArray[Any]) -> Scores:
    """Return the log-likelihood ratios of genuine against impostor pairs, with the penalty of linking's prior."""
    return linking.LOG_RATIO_SLOPE * normalised_scores + linking.LOG_RATIO_INTERCEPT - linking.PRIOR_FIT_PENALTY
