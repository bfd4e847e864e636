import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from reidmix import InputError, score
from reidmix.matching import neighbours


def compute_reference_scores(similarity, ids, cameras):
    """Return each query's AP, INP and first match rank, by sorting every row of `similarity`."""
    aps, inps, first_ranks = [], [], []
    for query, row in enumerate(similarity):
        order = sorted(range(len(row)), key=lambda item: (-row[item], item))
        candidates = [
            item for item in order if not (ids[1][item] == ids[0][query] and cameras[1][item] == cameras[0][query])
        ]
        ranks = [rank for rank, item in enumerate(candidates, 1) if ids[1][item] == ids[0][query]]
        if ranks:
            aps.append(sum(j / rank for j, rank in enumerate(ranks, 1)) / len(ranks))
            inps.append(len(ranks) / ranks[-1])
            first_ranks.append(ranks[0])
    return aps, inps, first_ranks


def create_unit_vectors(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1)


def test_metrics_for_matches_at_ranks_one_and_three():
    scores = score(
        create_unit_vectors(0), 7 * create_unit_vectors(10, 20, 30, 40), query_ids=["a"], gallery_ids=list("abac")
    )
    assert scores.map == pytest.approx(100 * 5 / 6)
    assert scores.minp == pytest.approx(100 * 2 / 3)
    assert scores.rank1 == pytest.approx(100)
    assert not scores.camera_rule


def test_camera_rule_excludes_only_same_person_in_same_camera():
    labels = {"query_ids": [1, 9], "gallery_ids": [1, 2, 1], "query_cameras": [0, 0], "gallery_cameras": [0, 0, 1]}
    scores = score(torch.tensor(create_unit_vectors(0, 0)), create_unit_vectors(10, 20, 30), **labels)
    assert scores.map == 50
    assert scores.rank1 == 0
    assert scores.rank5 == 100
    assert scores.queries == 1
    assert scores.skipped == 1


@given(
    seed=st.integers(0, 10**6), query_count=st.integers(1, 12), gallery_count=st.integers(1, 60), has_ties=st.booleans()
)
def test_scores_match_sorting_reference(seed, query_count, gallery_count, has_ties):
    rng = np.random.default_rng(seed)
    # Rows of ±1/2 have exact products, and so many exact ties.
    query, gallery = (
        rng.choice([-0.5, 0.5], (count, 4)) if has_ties else rng.normal(size=(count, 4))
        for count in (query_count, gallery_count)
    )
    ids, cameras = (
        [rng.integers(label_count, size=count) for count in (query_count, gallery_count)] for label_count in (5, 3)
    )
    aps, inps, first_ranks = compute_reference_scores(query @ gallery.T / np.linalg.norm(gallery, axis=1), ids, cameras)
    assume(aps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "_CHUNK_ELEMENTS", 1)
        patch.setattr(neighbours, "_MIN_CHUNK_ROWS", 5)
        scores = score(
            query, gallery, query_ids=ids[0], gallery_ids=ids[1], query_cameras=cameras[0], gallery_cameras=cameras[1]
        )
    assert scores.map == pytest.approx(100 * np.mean(aps))
    assert scores.minp == pytest.approx(100 * np.mean(inps))
    assert scores.cmc == pytest.approx([100 * np.mean(np.array(first_ranks) <= k) for k in range(1, 51)])
    assert scores.queries == len(aps)
    assert scores.skipped == query_count - len(aps)


def test_constant_embeddings_score_at_chance():
    people = np.arange(317)
    rows = np.tile(np.random.default_rng(0).normal(size=1280), (317, 1))
    scores = score(rows, rows, query_ids=people, gallery_ids=people)
    assert scores.rank1 == pytest.approx(100 / 317)
    assert scores.map == pytest.approx(100 * np.mean(1 / (people + 1)))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"gallery": [[1, 0], [np.nan, 0]]}, "gallery row 1"),
        ({"query": [[0, 0]]}, "query row 0"),
        ({"query": [[1, 0, 0]]}, "dimension 3"),
        ({"gallery_ids": [1]}, "one label for each of 2 rows"),
        ({"query_ids": [7]}, "nothing to score"),
        ({"query_cameras": [0]}, "both"),
        ({"query_cameras": [0], "gallery_cameras": [0, 0]}, "omit query_cameras"),
    ],
)
def test_rejects_invalid_input(overrides, expected_message):
    arguments = {"query": [[1, 0]], "gallery": [[1, 0], [0, 1]], "query_ids": [1], "gallery_ids": [1, 2]}
    with pytest.raises(InputError, match=expected_message):
        score(**arguments | overrides)
