"""Agglomerative clustering with average linkage and cannot-link constraints."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.similarity import FloatArray, IndexArray

# Maps the mean similarities (N) and the mean features of one cluster (F) and of N others (N, F) to affinities (N).
AffinityFunction = Callable[[FloatArray, NDArray[np.float64], NDArray[np.float64]], NDArray[np.float64]]


@dataclass
class AgglomerativeClustering:
    """Each row starts as a singleton cluster, unless passed to `fix_cluster`. A cluster's id is its first row."""

    vectors: FloatArray  # L2-normalised
    features: NDArray[np.float64]  # (rows, F), for the affinity
    neighbours: Iterable[tuple[int, int]]  # clusters are compared only if such a pair connects them
    cannot_link: Iterable[tuple[int, int]] = ()
    # A cluster pair gets the maximum bonus of its row pairs.
    bonuses: Mapping[tuple[int, int], float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._vector_sums, self._feature_sums = self.vectors.copy(), self.features.copy()
        self._members = [[row] for row in range(len(self.vectors))]
        self._sizes = np.ones(len(self.vectors), np.intp)
        self._is_fixed = np.zeros(len(self.vectors), bool)
        self._neighbour_bonuses: dict[int, dict[int, float]] = defaultdict(dict)
        self._cannot_links: dict[int, dict[int, float]] = defaultdict(dict)
        for adjacency, pairs in ((self._neighbour_bonuses, self.neighbours), (self._cannot_links, self.cannot_link)):
            for row_a, row_b in pairs:
                if row_a != row_b:
                    adjacency[row_a][row_b] = adjacency[row_b][row_a] = 0.0
        for (row_a, row_b), bonus in self.bonuses.items():
            if row_a != row_b:
                self._neighbour_bonuses[row_a][row_b] = self._neighbour_bonuses[row_b][row_a] = max(
                    bonus, self._neighbour_bonuses[row_a].get(row_b, 0)
                )
        # Per row, the lowest affinity at which its cluster was absorbed.
        self.merge_affinities = np.full(len(self.vectors), np.nan)

    def fix_cluster(self, rows: Sequence[int]) -> None:
        """Merge `rows` into a fixed cluster, which may grow but never merges with another fixed cluster."""
        for row in rows[1:]:
            self._merge_pair(rows[0], row)
        self._is_fixed[rows[0]] = True

    def merge_clusters(
        self, affinity: AffinityFunction, min_affinity: float, deferred_rows: Collection[int] = ()
    ) -> IndexArray:
        """Merge the pair with the highest affinity while it is at least `min_affinity`. Return cluster ids by row.

        `deferred_rows`, which must not be fixed, are considered only after all other rows have been merged.
        """
        is_active = np.ones(len(self.vectors), bool)
        if deferred_rows:
            is_active[list(deferred_rows)] = False
            self._merge_greedily(affinity, min_affinity, is_active)
        self._merge_greedily(affinity, min_affinity, np.ones_like(is_active))
        clusters = np.empty(len(self.vectors), np.intp)
        for cluster_id, rows in enumerate(self._members):
            clusters[rows] = cluster_id
        return clusters

    def _merge_greedily(self, affinity: AffinityFunction, min_affinity: float, is_active: NDArray[np.bool_]) -> None:
        # The heap has only each cluster's best candidate. The rest are in a sorted iterator, which is discarded when
        # the cluster grows.
        heap: list[tuple[float, int, int, int, int, int, Iterator[tuple[float, int, int]]]] = []
        members = self._members

        def push_next_candidate(row: int, size: int, candidates: Iterator[tuple[float, int, int]]) -> None:
            for cost, other, other_size in candidates:
                if len(members[other]) == other_size:
                    pair = (row, other) if row < other else (other, row)
                    heapq.heappush(heap, (cost, *pair, size + other_size, row, size, candidates))
                    return

        def push_candidates(row: int, only_later: bool) -> None:
            neighbour_bonuses, cannot_links = self._neighbour_bonuses[row], self._cannot_links[row]
            other_rows, bonuses = (
                np.fromiter(neighbour_bonuses, np.intp, len(neighbour_bonuses)),
                np.fromiter(neighbour_bonuses.values(), float, len(neighbour_bonuses)),
            )
            is_allowed = (other_rows > (row if only_later else -1)) & is_active[other_rows]
            if cannot_links:
                is_allowed &= [other not in cannot_links for other in neighbour_bonuses] or False
            if self._is_fixed[row]:
                is_allowed &= ~self._is_fixed[other_rows]
            if not len(other_rows := other_rows[is_allowed]):
                return
            size, sizes = len(members[row]), self._sizes[other_rows]
            mean_similarities = self._vector_sums.take(other_rows, 0) @ self._vector_sums[row] / (sizes * size)
            affinities = affinity(
                mean_similarities, self._feature_sums[row] / size, self._feature_sums[other_rows] / sizes[:, None]
            )
            costs = -affinities - bonuses[is_allowed]
            order = np.lexsort((other_rows, costs))[: np.count_nonzero(costs <= -min_affinity)]
            push_next_candidate(
                row, size, zip(costs[order].tolist(), other_rows[order].tolist(), sizes[order].tolist(), strict=True)
            )

        for row in list(self._neighbour_bonuses):
            if is_active[row]:
                push_candidates(row, only_later=True)
        while heap:
            merge_cost, target, source, size, row, row_size, candidates = heapq.heappop(heap)
            if len(members[row]) != row_size:
                continue
            if len(members[target + source - row]) != size - row_size:
                push_next_candidate(row, row_size, candidates)
            else:
                for cluster in (target, source):
                    is_anchor = self._is_fixed[cluster] or (
                        2 * self._sizes[cluster] > size and not self._is_fixed[target + source - cluster]
                    )
                    if not is_anchor:
                        self.merge_affinities[self._members[cluster]] = np.fmin(
                            self.merge_affinities[self._members[cluster]], -merge_cost
                        )
                self._merge_pair(target, source)
                push_candidates(target, only_later=False)

    def _merge_pair(self, target: int, source: int) -> None:
        for values in (self._vector_sums, self._feature_sums, self._sizes, self._is_fixed):
            values[target] += values[source]
        self._members[target] += self._members[source]
        self._members[source] = []
        for adjacency in (self._neighbour_bonuses, self._cannot_links):
            target_edges = adjacency[target]
            for other, value in adjacency.pop(source, {}).items():
                del (other_edges := adjacency[other])[source]
                if other != target and target_edges.get(other, -1) < value:
                    other_edges[target] = target_edges[other] = value
