"""Clustering sightings in memory, on synthetic embeddings with known identities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reidmix.gallery.identities.clustering import cluster_sightings
from reidmix.gallery.identities.spatiotemporal import find_fragments
from reidmix.matching.clustering import AgglomerativeClustering
from reidmix.matching.grading import ImpostorDistribution
from reidmix.matching.linking import LinkModel
from reidmix.matching.similarity import l2_normalize
from reidmix.media.box_table import BOX_ROW_DTYPE
from reidmix.storage.records import SightingKind
from reidmix.storage.repositories.sightings import INDEX_ROW

DIM = 64
IMPOSTORS = ImpostorDistribution(np.zeros(3), np.full(3, DIM**-0.5))  # the distribution of random unit vectors


def make_person_embeddings(people, noise, seed=0, shared_weight=0.0):
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(99).normal(size=(max(people) + 2, DIM))
    return l2_normalize(
        (centres[people] + shared_weight * centres[-1] + noise * rng.normal(size=(len(people), DIM))).astype("f4")
    )


def build_table(row_count, cameras=0, start_times=None):
    """Return rows of `INDEX_ROW` for tracks in separate videos."""
    table = np.zeros(row_count, INDEX_ROW)
    table["id"] = table["source_id"] = np.arange(row_count) + 1
    table["camera_id"], table["crop_count"], table["kind"] = cameras, 2, SightingKind.TRACK
    if start_times is not None:
        table["is_dated"], table["first"], table["last"] = True, start_times, start_times
    return table


def cluster_table(table, vectors, read_boxes=lambda _: None):
    unassigned = np.full(len(table), -1)
    return cluster_sightings(table, vectors, unassigned, unassigned, LinkModel(IMPOSTORS, len(table)), read_boxes)


def link_tracks(vectors, cameras=0, start_times=None):
    return cluster_table(build_table(len(vectors), cameras, start_times), vectors)


@pytest.mark.parametrize("shared_weight", [0, 0.7])
def test_linking_separates_impostors_with_similar_clothing(shared_weight):
    assert len(set(link_tracks(make_person_embeddings(np.arange(200), 0.7, shared_weight=shared_weight))[0])) >= 190


def test_linking_clusters_recurring_people_with_confidence():
    people = np.arange(120) // 4
    clusters, confidence = link_tracks(make_person_embeddings(people, 0.6))
    assert len(set(zip(clusters, people, strict=True))) == len(set(clusters)) == 30
    assert 0.5 <= confidence.min() < confidence.max() <= 1


def test_transition_times_link_tracks_with_weak_appearance():
    """Every transition between the two cameras takes 60 seconds. A third of the people have noisy embeddings."""
    people, cameras = np.arange(120) // 2, np.arange(120) % 2 + 1
    vectors = np.where((people < 40)[:, None], make_person_embeddings(people, 0.5), make_person_embeddings(people, 1.5))
    start_times = 1.8e9 + 300 * people + cameras * 60 + np.random.default_rng(0).normal(0, 2, 120)
    without_times, with_times = (
        link_tracks(vectors, cameras, times)[0][80:].reshape(-1, 2) for times in (None, start_times)
    )
    assert np.equal(*with_times.T).sum() >= np.equal(*without_times.T).sum() + 4
    unusual_times = start_times + 1000 * ((people >= 40) & (cameras == 2))
    with_unusual_times = link_tracks(vectors, cameras, unusual_times)[0][80:].reshape(-1, 2)
    assert np.equal(*with_unusual_times.T).sum() == np.equal(*without_times.T).sum()


@pytest.mark.parametrize(("spacing_seconds", "is_linked"), [(60, True), (86400, False)])
def test_visit_is_linked_however_long_the_history(spacing_seconds, is_linked):
    """These 120 tracks are in a gallery of a million. Appearance alone is too weak for that prior."""
    people, visit_numbers = np.divmod(np.arange(120), 4)
    table = build_table(120, visit_numbers + 1, 1.8e9 + 100 * people + spacing_seconds * visit_numbers)
    unassigned, model = np.full(120, -1), LinkModel(IMPOSTORS, 1_000_000)
    vectors = make_person_embeddings(people, 1.0)
    clusters, _ = cluster_sightings(table, vectors, unassigned, unassigned, model, lambda _: None)
    assert len(set(zip(clusters, people, strict=True))) == len(set(clusters))
    assert len(set(clusters)) < 50 if is_linked else len(set(clusters)) > 100


def test_fragment_of_an_identity_switch_does_not_split_a_person():
    """Rows 0 and 1 are one person on two cameras. Row 2, a fragment simultaneous with row 1, is nearest to row 0."""
    vectors = l2_normalize(np.float32([[1, 0], [1, 0.3], [1, -0.1]]))
    table = np.array([(0, 40), (0, 40), (10, 14)], [("first", float), ("last", float)])

    def cluster_rows(deferred_rows):
        clustering = AgglomerativeClustering(vectors, np.zeros((3, 0)), [(0, 1), (0, 2), (1, 2)], cannot_link=[(1, 2)])
        return clustering.merge_clusters(lambda means, *_: means, 0.5, deferred_rows).tolist()

    assert cluster_rows(()) == [0, 1, 0]
    assert cluster_rows(find_fragments(table, [(1, 2)])) == [0, 0, 2]
    assert find_fragments(table, [(0, 1)]) == set()


def test_deferred_row_is_still_merged():
    clustering = AgglomerativeClustering(
        l2_normalize(np.float32([[1, 0], [1, 0.3], [1, -0.1]])), np.zeros((3, 0)), [(0, 1), (1, 2)]
    )
    assert clustering.merge_clusters(lambda means, *_: means, 0.5, {0}).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("gap_seconds", "offset_pixels", "is_linked"),
    [(0.5, 0, True), (0.5, 400, False), (30, 0, False)],
    ids=["continuation", "far from the predicted position", "after a long gap"],
)
def test_continuation_links_tracks_with_weak_appearance(gap_seconds, offset_pixels, is_linked):
    """Tracks 0 and 1 last 2 seconds at 10 frames per second, and move at 20 pixels per second."""
    vectors = make_person_embeddings(np.arange(40), 0.5)
    orthogonal = l2_normalize(vectors[1] - vectors[0] @ vectors[1] * vectors[0])
    vectors[1] = 0.3 * vectors[0] + np.sqrt(1 - 0.3**2) * orthogonal
    table = build_table(40)
    table["source_id"][1] = table["source_id"][0]
    table["first"][1] = 2 + gap_seconds
    table["last"] = table["first"] + 2

    def read_boxes(sighting_id):
        frames = np.arange(21) + round(10 * table["first"][sighting_id - 1])
        left = offset_pixels * (sighting_id == 2)
        return np.array([(n + 1, sighting_id, (left + 2 * n, 50, 40, 100), 1, 1) for n in frames], BOX_ROW_DTYPE)

    clusters, _ = cluster_table(table, vectors, read_boxes)
    assert (clusters[0] == clusters[1]) == is_linked


@given(count=st.integers(1, 16), threshold=st.floats(-0.5, 0.9), seed=st.integers(0, 99))
def test_clustering_equals_naive_average_linkage(count, threshold, seed):
    rng = np.random.default_rng(seed)
    vectors = l2_normalize(rng.normal(size=(count, 4)).astype("f4"))
    cannot_link = np.triu(rng.random((count, count)) < 0.1, 1)
    cannot_link |= cannot_link.T
    groups = [[row] for row in range(count)]
    while merges := [
        (mean, a, b)
        for a in groups
        for b in groups
        if a < b and not cannot_link[np.ix_(a, b)].any() and (mean := (vectors[a] @ vectors[b].T).mean()) >= threshold
    ]:
        _, a, b = max(merges)
        groups = [sorted(a + b), *(group for group in groups if group not in (a, b))]
    pairs, cannot_link_pairs = (
        map(tuple, np.argwhere(mask).tolist()) for mask in (np.ones_like(cannot_link), cannot_link)
    )
    clustering = AgglomerativeClustering(vectors, np.zeros((count, 0)), pairs, cannot_link_pairs)
    clusters = clustering.merge_clusters(lambda means, *_: means, threshold)
    assert sorted(np.flatnonzero(clusters == label).tolist() for label in set(clusters)) == sorted(groups)
