"""mAP, CMC and mINP, from the ranks of each query's true matches.

With a query's G matches at ranks r₁ < … < r_G:  AP = mean(j / rⱼ),  INP = G / r_G,  CMC@k = [r₁ ≤ k].
Matches at ranks 1 and 3 give AP 5/6 and INP 2/3.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reidmix.errors import InputError
from reidmix.matching.neighbours import iterate_similarities
from reidmix.matching.reranking import rerank_similarities
from reidmix.matching.similarity import FloatArray, IndexArray
from reidmix.media.boxes import to_numpy

CMC_RANKS = 50


@dataclass(frozen=True, eq=False)
class Scores:
    """Metrics in percent. `cmc[k - 1]` is the percentage of queries with a true match in the top k."""

    map: float
    minp: float
    cmc: NDArray[np.float64]
    queries: int  # the number of scored queries
    skipped: int  # the number of queries without a true match; excluded from every mean
    camera_rule: bool  # whether same-camera matches were excluded

    def get_cmc(self, k: int) -> float:
        return float(self.cmc[k - 1])

    @property
    def rank1(self) -> float:
        return self.get_cmc(1)

    @property
    def rank5(self) -> float:
        return self.get_cmc(5)

    @property
    def rank10(self) -> float:
        return self.get_cmc(10)

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name}={getattr(self, name):.2f}" for name in ("map", "rank1", "minp"))
        return f"Scores({metrics}, queries={self.queries}, skipped={self.skipped}, camera_rule={self.camera_rule})"


def score(
    query: ArrayLike,
    gallery: ArrayLike,
    *,
    query_ids: ArrayLike,
    gallery_ids: ArrayLike,
    query_cameras: ArrayLike | None = None,
    gallery_cameras: ArrayLike | None = None,
    rerank: bool = False,
) -> Scores:
    """Rank the gallery embeddings for each query by cosine similarity, and score the rankings.

    If cameras are given, gallery images with both the query's person and its camera are excluded. Ties are broken by
    gallery index. Memory beyond the embeddings is independent of the query count. `rerank` applies k-reciprocal
    re-ranking.
    """
    query_vectors, gallery_vectors = validate_and_normalize(query, "query"), validate_and_normalize(gallery, "gallery")
    if query_vectors.shape[1] != gallery_vectors.shape[1]:
        raise InputError(f"query has dimension {query_vectors.shape[1]}, but gallery has {gallery_vectors.shape[1]}")
    people = encode_labels(query_ids, gallery_ids, "ids", len(query_vectors), len(gallery_vectors))
    cameras = None
    if query_cameras is not None and gallery_cameras is not None:
        cameras = encode_labels(query_cameras, gallery_cameras, "cameras", len(query_vectors), len(gallery_vectors))
    elif query_cameras is not None or gallery_cameras is not None:
        raise InputError("pass both query_cameras and gallery_cameras, or neither")
    similarity_rows = (rerank_similarities if rerank else iterate_similarities)(query_vectors, gallery_vectors)
    return summarise_ranks(list(compute_match_ranks(similarity_rows, people, cameras)), cameras is not None)


def validate_and_normalize(embeddings: ArrayLike, name: str) -> FloatArray:
    rows = np.asarray(to_numpy(embeddings), np.float32)
    if rows.ndim != 2 or not rows.size:
        raise InputError(f"{name} must have the shape (images, dimensions), not {rows.shape}")
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if len(invalid_rows := np.flatnonzero(~np.isfinite(norms) | (norms == 0))):
        raise InputError(
            f"{name} row {invalid_rows[0]} has a zero or non-finite norm ({len(invalid_rows):,} such rows)"
        )
    return np.ascontiguousarray(rows / norms[:, None])


def compute_match_ranks(
    rows: Iterable[FloatArray], people: tuple[IndexArray, IndexArray], cameras: tuple[IndexArray, IndexArray] | None
) -> Iterator[IndexArray]:
    """Yield each query's ascending 1-based match ranks. `people` and `cameras` are (query, gallery) label pairs."""
    order = np.argsort(people[1], kind="stable")
    starts, ends = (np.searchsorted(people[1][order], people[0], side) for side in ("left", "right"))
    for index, row in enumerate(rows):
        matches = order[starts[index] : ends[index]]
        matches = apply_camera_rule(row, matches, cameras, index)
        yield _rank_matches(row, matches) if len(matches) else matches


def apply_camera_rule(
    row: FloatArray, matches: IndexArray, cameras: tuple[IndexArray, IndexArray] | None, query_index: int
) -> IndexArray:
    """Return the `matches` from other cameras than the query's. Set the others to −∞ in the similarity `row`."""
    if cameras is None:
        return matches
    is_excluded = cameras[1][matches] == cameras[0][query_index]
    row[matches[is_excluded]] = -np.inf
    return matches[~is_excluded]


def _rank_matches(row: FloatArray, matches: IndexArray) -> IndexArray:
    """Return the ranks of `matches` by counting higher scores. Scores below the lowest match are not sorted."""
    match_scores = np.sort(row[matches])[::-1]
    is_candidate = row >= match_scores[-1]
    candidate_scores = np.sort(row.compress(is_candidate))
    lower_counts = candidate_scores.searchsorted(match_scores, "left")
    if (candidate_scores.searchsorted(match_scores, "right") - lower_counts == 1).all():
        return len(candidate_scores) - lower_counts
    candidate_indices = np.flatnonzero(is_candidate)  # a match is tied: order by gallery index too
    return np.flatnonzero(np.isin(candidate_indices[np.argsort(-row[candidate_indices], kind="stable")], matches)) + 1


def summarise_ranks(ranks: Sequence[IndexArray], camera_rule: bool) -> Scores:
    scored_ranks = [query_ranks for query_ranks in ranks if len(query_ranks)]
    if not scored_ranks:
        hint = (
            " under another camera; to score one camera's images, omit query_cameras and gallery_cameras"
            if camera_rule
            else ""
        )
        raise InputError(f"nothing to score: no query's person is in the gallery{hint}")
    first_ranks = np.array([query_ranks[0] for query_ranks in scored_ranks])
    return Scores(
        map=100 * float(np.mean([compute_average_precision(query_ranks) for query_ranks in scored_ranks])),
        minp=100 * float(np.mean([len(query_ranks) / query_ranks[-1] for query_ranks in scored_ranks])),
        cmc=100 * (first_ranks[:, None] <= np.arange(1, CMC_RANKS + 1)).mean(0),
        queries=len(scored_ranks),
        skipped=len(ranks) - len(scored_ranks),
        camera_rule=camera_rule,
    )


def compute_average_precision(ranks: IndexArray) -> float:
    return float((np.arange(1, len(ranks) + 1) / ranks).sum()) / len(ranks)


def encode_labels(
    query_labels: Any, gallery_labels: Any, parameter_suffix: str, query_count: int, gallery_count: int
) -> tuple[IndexArray, IndexArray]:
    """Encode the query and gallery labels as integers, with one shared mapping."""
    label_arrays = [np.asarray(to_numpy(labels)) for labels in (query_labels, gallery_labels)]
    for name, labels, count in zip(("query", "gallery"), label_arrays, (query_count, gallery_count), strict=True):
        if labels.shape != (count,):
            raise InputError(
                f"{name}_{parameter_suffix} must contain one label for each of {count:,} rows, not shape {labels.shape}"
            )
    codes = np.unique(np.concatenate(label_arrays), return_inverse=True)[1]
    return codes[:query_count], codes[query_count:]
