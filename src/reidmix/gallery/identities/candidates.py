"""Selecting the linked sightings with which a batch of new ones is clustered."""

import numpy as np
from numpy.typing import NDArray

from reidmix.gallery.search.row_table import Mask, RowTable
from reidmix.gallery.search.vector_index import VectorIndex
from reidmix.matching.grading import SAME_PERSON_SCORE
from reidmix.matching.similarity import FloatArray, IndexArray, sample_evenly
from reidmix.storage.repositories import people

WINDOW_SIZE = 4096  # the sightings nearest in time, which are all candidates
HISTORY_SIZE = 1_000_000  # the sightings nearest in time, among which similar ones are found by their sketches
_SHORTLIST_SIZE = 32
_MAX_HISTORY_HITS = 2  # for each representative
_MAX_MEMBERS = 16  # of a person who was found in the history
_BLOCK_SIZE = 512
_UNDATED_TIME_KEY = 1e12


def compute_time_keys(table: RowTable) -> NDArray[np.float64]:
    """Return each row's start. Undated rows follow all dated ones, in the order in which they were indexed."""
    return np.where(table["is_dated"], table["first"], _UNDATED_TIME_KEY + table["id"])


def select_candidates(
    index: VectorIndex, new_rows: IndexArray, is_linked: Mask, calibrate: bool, threshold: float | None
) -> IndexArray:
    """Return all linked rows of an exact index. Otherwise return those nearest in time, and similar people's rows."""
    linked_rows = np.flatnonzero(is_linked)
    if index.is_exact or len(linked_rows) <= WINDOW_SIZE:
        return linked_rows
    time_keys = compute_time_keys(index.table)
    new_times = np.sort(time_keys[new_rows])[sample_evenly(len(new_rows), 64)]
    linked_times = time_keys[linked_rows]
    distances = np.abs(linked_times - new_times[((new_times[1:] + new_times[:-1]) / 2).searchsorted(linked_times)])
    order = np.argpartition(distances, [WINDOW_SIZE, min(HISTORY_SIZE, len(distances) - 1)])
    window_rows, history_rows = (
        linked_rows[order[:WINDOW_SIZE]],
        np.sort(linked_rows[order[WINDOW_SIZE : HISTORY_SIZE + 1]]),
    )

    if threshold is None:
        impostors = index.get_impostors(calibrate)
        track_sides = 2 * bool((index.table["crop_count"][new_rows] > 1).any())
        threshold = impostors.score_to_similarity(SAME_PERSON_SCORE + impostors.site_offset, track_sides)
    queries = _select_representatives(index.read_vectors(new_rows, calibrate), threshold)
    hit_rows = _search_history(index, history_rows, queries, calibrate, threshold)
    person_ids = people.read_memberships(index.transaction, index.table["id"][hit_rows].tolist())["person_id"]
    members = np.sort(
        people.read_members(index.transaction, set(person_ids.tolist())), order=["person_id", "sighting_id"]
    )
    groups = np.split(members["sighting_id"], np.flatnonzero(np.diff(members["person_id"])) + 1)
    member_rows = index.table.find_rows(np.concatenate([ids[sample_evenly(len(ids), _MAX_MEMBERS)] for ids in groups]))
    return np.concatenate([window_rows, hit_rows, member_rows[is_linked[member_rows]]])


def _select_representatives(vectors: FloatArray, min_similarity: float) -> FloatArray:
    """Return a subset of `vectors`, such that each of the others has `min_similarity` to one of it."""
    representatives = vectors[:0]
    for block in np.array_split(vectors, 1 + len(vectors) // _BLOCK_SIZE):
        block = block[~(block @ representatives.T >= min_similarity).any(1)]
        is_similar, kept = block @ block.T >= min_similarity, list[int]()
        for row in range(len(block)):
            if not is_similar[row, kept].any():
                kept.append(row)
        representatives = np.concatenate([representatives, block[kept]])
    return representatives


def _search_history(
    index: VectorIndex, history_rows: IndexArray, queries: FloatArray, calibrate: bool, min_similarity: float
) -> IndexArray:
    calibration, sketch_index, hits = index.get_calibration(calibrate), index.build_sketch_index(history_rows), []
    for block in np.array_split(queries, 1 + len(queries) // _BLOCK_SIZE):
        shortlists = [
            history_rows[
                sketch_index.find_candidates(
                    calibration.transform_query(query), calibration.offsets, None, _SHORTLIST_SIZE
                )
            ]
            for query in block
        ]
        vectors = index.read_vectors(np.concatenate(shortlists), calibrate)
        parts = np.split(vectors, np.cumsum([len(rows) for rows in shortlists]))
        for query, rows, part in zip(block, shortlists, parts, strict=False):
            best = np.argsort(-(similarities := part @ query))[:_MAX_HISTORY_HITS]
            hits.append(rows[best[similarities[best] >= min_similarity]])
    return np.concatenate(hits)
