"""Cohort offsets and match probabilities, on synthetic scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reidmix.matching.grading import ImpostorDistribution, compute_match_probabilities, grade_probability

DIM = 64
IMPOSTORS = ImpostorDistribution(np.zeros(3), np.full(3, DIM**-0.5))  # the distribution of random unit vectors


@given(count=st.integers(2, 300), shift=st.floats(-1, 2), seed=st.integers(0, 99))
def test_cohort_offset_follows_impostors_and_ignores_same_person(count, shift, seed):
    scores = np.random.default_rng(seed).normal(size=(1, count))
    is_same_person = np.zeros((1, count), bool)
    base_offset = IMPOSTORS.compute_cohort_offsets(scores, is_same_person)
    assert IMPOSTORS.compute_cohort_offsets(scores + shift, is_same_person) - base_offset == pytest.approx(
        shift * count / (count + 10)
    )
    with_genuine = np.append(scores, [[9, 9]], 1)
    assert IMPOSTORS.compute_cohort_offsets(
        with_genuine, np.append(is_same_person, [[True, True]], 1)
    ) == pytest.approx(base_offset)


def test_probability_decreases_with_gallery_size():
    impostor_scores = np.random.default_rng(0).normal(size=10_000)
    match_probabilities = [
        float(
            compute_match_probabilities(
                np.array(3.3), IMPOSTORS.compute_top_impostor_score(impostor_scores[:gallery_size])
            )
        )
        for gallery_size in (10, 1000, 10_000)
    ]
    assert [grade_probability(probability) for probability in match_probabilities] == ["likely", "possible", "unlikely"]
