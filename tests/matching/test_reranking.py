import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import reidmix
from reidmix.matching import neighbours, reranking
from reidmix.matching.neighbours import find_nearest_neighbours
from reidmix.matching.similarity import l2_normalize


def rerank_dense(pool, queries, gallery_start, k1=20, k2=6, original_weight=0.3):
    """Reference implementation of the paper's algorithm, with dense matrices."""
    squared = np.square(pool[:, None].astype(float) - pool).sum(2)
    distance = squared / squared.max(1, keepdims=True)
    order = np.argsort(distance, 1)

    def find_reciprocal(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    weights = np.zeros_like(distance)
    for i in range(len(pool)):
        reciprocal = find_reciprocal(i, k1)
        half_sets = [find_reciprocal(j, round(k1 / 2)) for j in reciprocal]
        expanded = list(
            reciprocal.union(
                *(half_set for half_set in half_sets if 3 * len(half_set & reciprocal) > 2 * len(half_set))
            )
        )
        weights[i, expanded] = np.exp(-distance[i, expanded]) / np.exp(-distance[i, expanded]).sum()
    weights = weights[order[:, :k2]].mean(1)
    shared = np.minimum(weights[:queries, None], weights[gallery_start:]).sum(2)
    return (1 - original_weight) * (1 - shared / (2 - shared)) + original_weight * distance[:queries, gallery_start:]


def make_clustered_embeddings(count, seed, person_count=12, noise=0.7):
    rng = np.random.default_rng(seed)
    ids = rng.integers(person_count, size=count)
    return l2_normalize(
        (rng.normal(size=(person_count, 16))[ids] + noise * rng.normal(size=(count, 16))).astype("f4")
    ), ids


@given(queries=st.integers(1, 20), gallery=st.integers(2, 70), seed=st.integers(0, 99))
def test_sparse_reranking_matches_dense_reference(queries, gallery, seed):
    pool, _ = make_clustered_embeddings(queries + gallery, seed)
    # Otherwise rounding decides the neighbours.
    assume(np.diff(np.sort(pool.astype(float) @ pool.T, 1)[:, -22:]).min() > 1e-6)
    actual = np.array(list(reranking.rerank_similarities(pool[:queries], pool[queries:])))
    np.testing.assert_allclose(1 - actual, rerank_dense(pool, queries, queries), atol=1e-5)


def test_identical_query_and_gallery_are_pooled_once():
    pool, _ = make_clustered_embeddings(60, 0)
    np.testing.assert_allclose(
        1 - np.array(list(reranking.rerank_similarities(pool, pool))), rerank_dense(pool, 60, 0), atol=1e-5
    )


@pytest.mark.parametrize(("rows", "count"), [(5, 9), (300, 3), (270, 21)])
def test_tiled_search_finds_nearest_and_minimum_similarities(monkeypatch, rows, count):
    monkeypatch.setattr(neighbours, "_TILE_ROWS", 128)
    pool, _ = make_clustered_embeddings(rows, 1)
    result, products = find_nearest_neighbours(pool, count), pool @ pool.T
    # Neighbours that tie within rounding error may be in either order.
    expected = -np.sort(-products, 1)[:, :count]
    np.testing.assert_allclose(np.take_along_axis(products, result.rows, 1), expected, atol=1e-6)
    assert np.diff(np.sort(result.rows, 1)).all()
    np.testing.assert_allclose(result.min_similarities, products.min(1), atol=1e-6)


def test_duplicate_rows_give_finite_scores():
    pool = make_clustered_embeddings(3, 0)[0].repeat(30, 0)
    assert np.isfinite(list(reranking.rerank_similarities(pool[:30], pool))).all()
    assert np.isfinite(list(reranking.rerank_similarities(pool[:2], pool[:25]))).all()


def test_reranking_improves_map_and_enforces_row_limit(monkeypatch):
    rows, ids = make_clustered_embeddings(400, 0, person_count=20, noise=0.8)
    arguments = {"query": rows[:80], "gallery": rows[80:], "query_ids": ids[:80], "gallery_ids": ids[80:]}
    assert reidmix.score(**arguments, rerank=True).map > reidmix.score(**arguments).map + 3
    monkeypatch.setattr(reranking, "MAX_ROWS", 399)
    with pytest.raises(reidmix.InputError, match="at most 399"):
        reidmix.score(**arguments, rerank=True)


@pytest.mark.parametrize(("option", "expected_text"), [("rerank", "re-ranked"), ("calibrate", "calibrated")])
def test_evaluate_reports_use_of_target_images(fitted, crowd, option, expected_text, tmp_path):
    baseline, changed = (
        reidmix.evaluate(
            crowd, fitted, report=tmp_path / "r.html" if is_enabled else None, **{option: is_enabled}
        ).targets[0]
        for is_enabled in (False, True)
    )
    assert not baseline.uses_target_images
    assert changed.uses_target_images
    assert expected_text in changed.rule
    assert changed.map != baseline.map
