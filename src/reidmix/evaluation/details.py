"""Diagnostics for the evaluation report: example rankings, similarity histograms and source weights."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reidmix.data.records import Sample
from reidmix.evaluation.metrics import apply_camera_rule, compute_average_precision, compute_match_ranks, encode_labels
from reidmix.evaluation.targets import Target
from reidmix.matching.neighbours import iterate_similarities
from reidmix.matching.reranking import rerank_similarities
from reidmix.matching.similarity import FloatArray

EXAMPLE_COUNT, LIST_LENGTH = 5, 10
BIN_EDGES = np.linspace(-1, 1, 401)
_MAX_HISTOGRAM_QUERIES = 1000  # sampled evenly


class RankedMatch(NamedTuple):
    sample: Sample
    similarity: float
    is_correct: bool


class RankedList(NamedTuple):
    query: Sample
    average_precision: float  # in percent
    first_match_rank: int  # 1-based
    matches: list[RankedMatch]


@dataclass(frozen=True)
class EvaluationDetails:
    """Diagnostics of a dataset's first trial."""

    best: list[RankedList]
    worst: list[RankedList]
    positive_counts: NDArray[np.int64]  # histogram of same-person similarities over BIN_EDGES
    negative_counts: NDArray[np.int64]
    weights: dict[str, list[float]]  # voter -> weight of each source


def compute_details(target: Target) -> EvaluationDetails:
    trial = target.dataset.trials[0]
    query, gallery = target.embed_trial(trial)
    sizes = len(trial.query), len(trial.gallery)
    people = encode_labels(query.people, gallery.people, "ids", *sizes)
    cameras = encode_labels(query.cameras, gallery.cameras, "cameras", *sizes)
    compute_similarities = rerank_similarities if target.rerank else iterate_similarities
    ranks = list(compute_match_ranks(compute_similarities(query.embeddings, gallery.embeddings), people, cameras))
    precision_by_query = {
        index: compute_average_precision(query_ranks) for index, query_ranks in enumerate(ranks) if len(query_ranks)
    }
    order = sorted(precision_by_query, key=lambda index: -precision_by_query[index])

    def select_candidates(index: int, row: FloatArray) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Return the gallery indices that pass the camera rule, and a mask of the true matches among them."""
        is_same_person = people[1] == people[0][index]
        apply_camera_rule(row, np.flatnonzero(is_same_person), cameras, index)
        candidate_indices = np.flatnonzero(np.isfinite(row))
        return candidate_indices, is_same_person[candidate_indices]

    def build_ranked_list(index: int, row: FloatArray) -> RankedList:
        candidate_indices, is_correct = select_candidates(index, row)
        top_indices = np.argsort(-row[candidate_indices], kind="stable")[:LIST_LENGTH]
        cosines = (gallery.embeddings[candidate_indices[top_indices]] @ query.embeddings[index]).tolist()
        matches = [
            RankedMatch(trial.gallery[candidate_indices[position]], cosine, bool(is_correct[position]))
            for position, cosine in zip(top_indices, cosines, strict=True)
        ]
        return RankedList(trial.query[index], 100 * precision_by_query[index], int(ranks[index][0]), matches)

    best_indices, worst_indices = order[:EXAMPLE_COUNT], order[::-1][:EXAMPLE_COUNT]
    rows = enumerate(compute_similarities(query.embeddings, gallery.embeddings))
    ranked_lists = {
        index: build_ranked_list(index, row) for index, row in rows if index in best_indices or index in worst_indices
    }

    counts = np.zeros((2, len(BIN_EDGES) - 1), np.int64)
    sampled_queries = sorted(precision_by_query)[:: -(-len(precision_by_query) // _MAX_HISTOGRAM_QUERIES)]
    for index, row in zip(
        sampled_queries, iterate_similarities(query.embeddings[sampled_queries], gallery.embeddings), strict=True
    ):
        candidate_indices, is_correct = select_candidates(index, row)
        for histogram_index, values in enumerate(
            (row[candidate_indices[is_correct]], row[candidate_indices[~is_correct]])
        ):
            counts[histogram_index] += np.histogram(values.clip(-1, 1), len(BIN_EDGES) - 1, (-1, 1))[0]

    network, relevance = target.network, target.compute_relevance(trial)
    weights = network.compute_weights(network.get_site_relevance(target.output) if relevance is None else relevance)
    weights_by_voter = dict(zip(network.voter_names, weights.tolist(), strict=True))
    return EvaluationDetails(
        [ranked_lists[index] for index in best_indices],
        [ranked_lists[index] for index in worst_indices],
        counts[0],
        counts[1],
        weights_by_voter,
    )
