"""The probability that a gallery's rows show a query's person. No filter, and no limit on a result, affects it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.gallery.search.cannot_link import find_cannot_link_rows
from reidmix.gallery.search.queries import Query
from reidmix.gallery.search.row_table import Mask
from reidmix.gallery.search.vector_index import VectorIndex
from reidmix.matching.cohort import Cohort, CohortItems, Scores, estimate_cohort
from reidmix.matching.grading import POSSIBLE_THRESHOLD
from reidmix.matching.similarity import FloatArray, IndexArray

# The nearest rows among which rivals are sought. The next count is tried while a few people fill all of them.
NEAREST_COUNTS = (32, 256, 2048)


@dataclass(frozen=True)
class MatchScorer:
    index: VectorIndex
    query: Query

    @cached_property
    def nearest(self) -> tuple[IndexArray, FloatArray]:
        """The `NEAREST_COUNTS[0]` nearest rows of the whole gallery, with their vectors."""
        return self.find_nearest(NEAREST_COUNTS[0])

    @cached_property
    def cohort(self) -> Cohort:
        cohort = self._estimate_cohort(*self.nearest)
        for count in NEAREST_COUNTS[1:]:
            if cohort.is_truncated:
                cohort = self._estimate_cohort(*self.find_nearest(count))
        return cohort

    @cached_property
    def is_cannot_link(self) -> Mask:
        """Whether each row is at most possible, because it was seen beside the query's person."""
        mask = np.zeros(self.index.table.row_count, bool)
        mask[find_cannot_link_rows(self.index, self.query.own_rows)] = True
        return mask

    def count_track_sides(self, rows: IndexArray | slice) -> IndexArray:
        """Return, for each row, how many of it and the query are means of several crops: 0, 1 or 2."""
        return (self.index.table["crop_count"][rows] > 1).astype(np.intp) + (self.query.crop_count > 1)

    def compute_probabilities(self, rows: IndexArray | slice, similarities: NDArray[Any]) -> Scores:
        impostors = self.index.get_impostors(self.query.is_calibrated)
        scores = impostors.standardise_similarities(similarities, self.count_track_sides(rows))
        probabilities = self.cohort.compute_probabilities(scores)
        return np.where(self.is_cannot_link[rows], np.minimum(probabilities, POSSIBLE_THRESHOLD), probabilities)

    def find_nearest(self, count: int, allowed: Mask | None = None) -> tuple[IndexArray, FloatArray]:
        """Return `count` or more of the `allowed` rows nearest the query, without its own, and their vectors."""
        query = self.query
        rows, vectors = self.index.find_nearest(query.vector, allowed, count + len(query.own_rows), query.is_calibrated)
        is_other = ~np.isin(rows, query.own_rows)
        return rows[is_other], vectors[is_other]

    def _estimate_cohort(self, nearest_rows: IndexArray, nearest_vectors: FloatArray) -> Cohort:
        index, query = self.index, self.query
        impostors, (sample_rows, sample_vectors) = (
            index.get_impostors(query.is_calibrated),
            index.get_cohort(query.is_calibrated),
        )
        is_added = ~np.isin(sample_rows, [*query.own_rows, *nearest_rows])
        rows = np.concatenate([nearest_rows, sample_rows[is_added]])
        is_track = (index.table["crop_count"][rows] > 1).astype(np.intp)

        def compute_scores(vector: FloatArray, is_mean: bool) -> Scores:
            similarities = np.concatenate([nearest_vectors @ vector, (sample_vectors @ vector)[is_added]])
            return impostors.standardise_similarities(similarities, is_track + is_mean)

        def score_against(item_index: int) -> Scores:
            is_nearest = item_index < len(nearest_rows)
            vector = (
                nearest_vectors[item_index]
                if is_nearest
                else sample_vectors[sample_rows.searchsorted(rows[item_index])]
            )
            return compute_scores(vector, bool(is_track[item_index]))

        items = CohortItems(
            scores=compute_scores(query.vector, query.crop_count > 1),
            is_nearest=np.arange(len(rows)) < len(nearest_rows),
            is_sampled=np.isin(rows, sample_rows),
            is_confirmed=np.isin(rows, query.confirmed_rows),
            gallery_size=index.sighting_count - len(query.own_rows),
        )
        return estimate_cohort(impostors, items, score_against, index.get_same_person_score(query.is_calibrated))


def score_all_rows(scorers: Sequence[MatchScorer]) -> Iterator[Scores]:
    """Yield the probability of every row for each of `scorers`. It reads every vector, once for all of them."""
    similarities = dict[int, FloatArray]()
    for is_calibrated in {scorer.query.is_calibrated for scorer in scorers}:
        numbers = [number for number, scorer in enumerate(scorers) if scorer.query.is_calibrated == is_calibrated]
        vectors = np.stack([scorers[number].query.vector for number in numbers])
        similarities |= dict(zip(numbers, scorers[0].index.compute_similarities(vectors, is_calibrated), strict=True))
    for number, scorer in enumerate(scorers):
        probabilities = scorer.compute_probabilities(slice(None), similarities[number])
        probabilities[scorer.index.table.deleted_rows] = 0
        yield probabilities
