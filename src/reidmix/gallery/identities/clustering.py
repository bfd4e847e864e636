"""Clustering sightings in memory, by appearance, time and position."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.gallery.boxes import BoxReader
from reidmix.gallery.identities import spatiotemporal
from reidmix.gallery.identities.proximity import VISIT_SECONDS, compute_gap_seconds, compute_proximity_bonuses
from reidmix.gallery.identities.spatiotemporal import Pair
from reidmix.matching.clustering import AgglomerativeClustering
from reidmix.matching.grading import sigmoid
from reidmix.matching.linking import LinkModel, find_neighbours
from reidmix.matching.similarity import FloatArray, IndexArray
from reidmix.media.box_table import BoxRows
from reidmix.storage.records import SightingKind

MIN_CONFIDENT_LINK = 0.9  # the confidence of links from which transition times are learnt
_MIN_LOG_ODDS = -10  # below it, no bonus and no mean over a cluster could join a pair
_MIN_DISTANT_LOG_ODDS = -4  # the same for a pair that is too far apart in time for any bonus


def cluster_sightings(
    table: NDArray[Any],
    vectors: FloatArray,
    person_ids: IndexArray,
    confident_ids: IndexArray,
    model: LinkModel,
    read_boxes: BoxReader,
    threshold: float | None = None,
) -> tuple[IndexArray, NDArray[np.float64]]:
    """Return each row's cluster and confidence. Rows whose `person_ids` are -1 are new; the others stay together.

    With a `threshold`, the mean cosine similarity alone decides.
    """
    new_rows, is_track = np.flatnonzero(person_ids < 0), table["crop_count"] > 1
    cluster, confidence = np.arange(len(table)), np.ones(len(table))
    if len(table) < 2:
        return cluster, confidence
    neighbours, similarities = find_neighbours(new_rows, vectors)
    features = np.zeros((len(table), 2))
    features[new_rows] = model.compute_features(new_rows, vectors, is_track)
    # Only the new rows, and the people near them, take part. For this, a row's cohort stands in for its neighbour's.
    gap_seconds = compute_gap_seconds(table, new_rows, neighbours)
    proximities = compute_proximity_bonuses(table, new_rows, gap_seconds, model.track_count)
    if threshold is None:
        log_odds = model.compute_log_odds(similarities, features[new_rows, None], features[new_rows, None])
        is_close = log_odds + proximities > np.where(gap_seconds > VISIT_SECONDS, _MIN_DISTANT_LOG_ODDS, _MIN_LOG_ODDS)
    else:
        is_close = similarities >= threshold
    linked_rows = np.flatnonzero(np.isin(person_ids, person_ids[neighbours[is_close]]) & (person_ids >= 0))
    if len(linked_rows):
        features[linked_rows] = model.compute_features(linked_rows, vectors, is_track)
    model.fit_prior(np.where(is_close, similarities, -1), features[new_rows], features[neighbours], proximities)
    active_rows = np.union1d(new_rows, linked_rows)
    pairs, pair_proximities = _list_distinct_pairs(new_rows, neighbours, is_close, proximities)
    active_pairs, active_table = active_rows.searchsorted(pairs), table[active_rows]

    def read_row_boxes(row: int) -> BoxRows | None:
        return read_boxes(int(active_table["id"][row])) if active_table["kind"][row] != SightingKind.IMAGE else None

    is_new = person_ids[active_rows] < 0
    cannot_link_pairs = list(spatiotemporal.find_cannot_link_pairs(active_table, read_row_boxes, is_new))
    fragments = {row for row in spatiotemporal.find_fragments(active_table, cannot_link_pairs) if is_new[row]}
    fixed = defaultdict(list)
    for row in active_rows.searchsorted(linked_rows).tolist():
        fixed[person_ids[active_rows[row]]].append(row)

    def run_clustering(bonuses: Mapping[Pair, float]) -> None:
        clusters = AgglomerativeClustering(
            vectors[active_rows], features[active_rows], map(tuple, active_pairs.tolist()), cannot_link_pairs, bonuses
        )
        for members in fixed.values():
            clusters.fix_cluster(members)
        assignments = (
            clusters.merge_clusters(model.compute_log_odds, 0, fragments)
            if threshold is None
            else clusters.merge_clusters(lambda means, *_: means, threshold)
        )
        cluster[active_rows] = active_rows[assignments]
        merge_affinities = clusters.merge_affinities
        if threshold is not None:
            merge_affinities = model.compute_log_odds(merge_affinities, features[active_rows], features[active_rows])
        confidence[active_rows] = np.nan_to_num(sigmoid(merge_affinities), nan=1)

    bonuses: dict[Pair, float] = {}
    if threshold is None:
        has_bonus = pair_proximities > 0
        bonuses = dict(
            zip(map(_sort_pair, active_pairs[has_bonus].tolist()), pair_proximities[has_bonus].tolist(), strict=True)
        )
        for pair, bonus in spatiotemporal.score_track_continuations(active_table, read_row_boxes, active_pairs).items():
            bonuses[_sort_pair(pair)] = bonuses.get(_sort_pair(pair), 0) + bonus
    run_clustering(bonuses)
    # A cluster that holds a stored person is that person. Others get numbers that no person has.
    label = np.where(person_ids >= 0, person_ids, person_ids.max() + 1 + np.arange(len(table)))
    label[cluster[linked_rows]] = person_ids[linked_rows]
    confident_ids = np.where(
        person_ids >= 0, confident_ids, np.where(confidence >= MIN_CONFIDENT_LINK, label[cluster], -1)
    )
    transition_bonuses = spatiotemporal.score_transition_times(table, confident_ids, pairs) if threshold is None else {}
    # A usual transition time already counts the proximity in time, so the larger of the two bonuses applies.
    active_bonuses = ((_sort_pair(active_rows.searchsorted(p).tolist()), v) for p, v in transition_bonuses.items())
    if higher_bonuses := {pair: bonus for pair, bonus in active_bonuses if bonus > bonuses.get(pair, 0)}:
        run_clustering(bonuses | higher_bonuses)
    return cluster, confidence


def _sort_pair(pair: Sequence[int]) -> Pair:
    return min(pair), max(pair)


def _list_distinct_pairs(
    rows: IndexArray, neighbours: IndexArray, is_chosen: NDArray[np.bool_], values: NDArray[np.float64]
) -> tuple[IndexArray, NDArray[np.float64]]:
    """Return the pairs of each row with its chosen neighbours, in order and the lower row first, and their `values`."""
    size = max(rows.max(), neighbours.max()) + 1
    keys = np.minimum(rows[:, None], neighbours) * size + np.maximum(rows[:, None], neighbours)
    distinct_keys, indices = np.unique(keys[is_chosen], return_index=True)
    return np.stack(np.divmod(distinct_keys, size), 1), values[is_chosen][indices]
