"""A match's probability depends on no filter, on no `top`, and not on the number of sightings of another person."""

from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reidmix import Gallery
from reidmix.gallery.search import vector_index
from reidmix.matching.cohort import Cohort, CohortItems, estimate_cohort, estimate_same_person_score
from reidmix.matching.grading import (
    SAME_PERSON_SCORE,
    ImpostorDistribution,
    compute_match_probabilities,
    grade_probability,
)
from reidmix.matching.similarity import l2_normalize
from support.synthetic_gallery import add_embeddings, add_video_tracks, draw_embeddings

CAMERAS = ("door", "hall", "yard")


def draw_people(count, dim, seed=0):
    """Return one unit vector for each person. Two of them have a similarity of about 0.3."""
    common = l2_normalize(np.random.default_rng(99).normal(size=dim))
    return draw_embeddings(common, count, noise=1.5, seed=seed)


@pytest.fixture(scope="module")
def crowded_gallery(tmp_path_factory):
    """60 people, with 3 sightings on each camera. Each camera has its own day."""
    with Gallery(tmp_path_factory.mktemp("probabilities") / "gallery") as gallery:
        gallery.create("fast")
        people = draw_people(60, gallery.encoder.dim)
        for day, camera in enumerate(CAMERAS, 1):
            vectors = [draw_embeddings(person, 3, 0.2 + 0.2 * day, 100 * day + n) for n, person in enumerate(people)]
            add_embeddings(gallery, np.concatenate(vectors), camera, datetime(2026, 3, day, 12, tzinfo=UTC))
        yield gallery


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("query", [{"track": 1}, {"track": 400}, {"wearing": "red top"}], ids=str)
@given(
    top=st.integers(1, 400),
    cameras=st.lists(st.sampled_from(CAMERAS), max_size=2, unique=True),
    since=st.sampled_from([None, "2026-03-02"]),
)
def test_filters_and_top_change_no_probability(crowded_gallery, is_exact, query, top, cameras, since):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vector_index, "MAX_EXACT_ROWS", 50_000 if is_exact else 0)
        expected = {match.id: match.probability for match in crowded_gallery.search(**query, top=540)[0].matches}
        (result,) = crowded_gallery.search(**query, top=top, cameras=cameras, since=since)
    assert [match.probability for match in result.matches] == pytest.approx(
        [expected[match.id] for match in result.matches], abs=1e-4
    )


def test_reranking_changes_no_probability(crowded_gallery):
    plain, reranked = (crowded_gallery.search(track=1, top=500, rerank=rerank)[0] for rerank in (False, True))
    assert {match.id: match.probability for match in reranked.matches} == pytest.approx(
        {match.id: match.probability for match in plain.matches}
    )


def test_more_sightings_of_an_impostor_do_not_lower_a_probability(tmp_path):
    def compute_probability(lookalike_count):
        with Gallery(tmp_path / str(lookalike_count)) as gallery:
            gallery.create("fast")
            person, *impostors = draw_people(301, gallery.encoder.dim)
            query_id, _ = add_embeddings(gallery, draw_embeddings(person, 2, noise=0.65))
            lookalike = draw_embeddings(person, 1, noise=1.0, seed=1)[0]
            add_embeddings(gallery, [*impostors, *draw_embeddings(lookalike, lookalike_count, noise=0.05, seed=2)])
            return gallery.search(track=query_id, calibrate=False)[0].matches[0].probability

    expected = compute_probability(1)
    assert 0.1 < expected < 0.9
    assert compute_probability(100) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("person_count", [3, 9])
@pytest.mark.parametrize("video_count", [5, 50])
def test_own_tracks_are_not_counted_as_impostors(tmp_path, person_count, video_count):
    """Everybody is in every video. Similarities are as in real footage: about 0.88 for one person, and 0.5 for two."""
    with Gallery(tmp_path / "gallery") as gallery:
        gallery.create("fast")
        rng = np.random.default_rng(0)
        people = draw_embeddings(l2_normalize(rng.normal(size=gallery.encoder.dim)), person_count, noise=0.8, seed=1)
        for video in range(video_count):
            noises = rng.uniform(0.2, 0.6, person_count)
            tracks = [
                draw_embeddings(people[n], 1, noises[n], seed=100 * video + n + 2)[0] for n in range(person_count)
            ]
            add_video_tracks(gallery, tracks)
        (result,) = gallery.search(track=1, top=1000)
    assert {match.track for match in result.matches if match.grade == "likely"} == {1}
    assert np.mean([match.grade != "unlikely" for match in result.matches if match.track == 1]) >= 0.6


@pytest.mark.parametrize(("shared_count", "expected_grade"), [(8, "possible"), (1, "unlikely")])
def test_a_group_that_overlaps_the_match_raises_grades_only_to_possible(shared_count, expected_grade):
    """The best item, 0, is similar to items 2 to 9. The next, 1, is similar to `shared_count` of those."""
    pair_scores = np.zeros((40, 40))
    pair_scores[0, 2:10] = pair_scores[1, 2 : 2 + shared_count] = 4
    is_true = np.ones(40, bool)
    items = CohortItems(np.array([5, 4] + [3] * 8 + [1] * 30, float), is_true, is_true, ~is_true, 40)
    cohort = estimate_cohort(
        ImpostorDistribution(np.zeros(3), np.ones(3)), items, pair_scores.__getitem__, SAME_PERSON_SCORE
    )
    assert grade_probability(cohort.compute_probabilities(np.array([1.82]))[0]) == expected_grade


def test_same_person_score_stays_high_among_many_people():
    impostors = np.random.default_rng(0).normal(1.5, 0.75, 30_000)
    assert estimate_same_person_score(impostors, 1.5) == SAME_PERSON_SCORE + 1.5


def test_a_site_offset_raises_no_probability():
    assert compute_match_probabilities(np.array(4.5), 3.5, site_offset=1.5) == pytest.approx(
        compute_match_probabilities(np.array(3.0), 2.0)
    )


@given(
    offset=st.floats(-1, 2),
    top_impostor_score=st.floats(0, 5),
    top_score=st.floats(0, 9),
    log_prior_odds=st.floats(-9, 3),
)
def test_probability_is_monotonic_in_the_score(offset, top_impostor_score, top_score, log_prior_odds):
    cohort = Cohort(offset, top_impostor_score, offset, top_score, log_prior_odds)
    assert (np.diff(cohort.compute_probabilities(np.linspace(-3, top_score, 50))) >= 0).all()
