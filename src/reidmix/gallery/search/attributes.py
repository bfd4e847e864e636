"""Finding and describing a gallery's people by their clothes, from the stored embeddings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from reidmix.errors import InputError
from reidmix.gallery.search.row_table import Mask
from reidmix.gallery.search.vector_index import SHORTLIST_SIZE, VectorIndex
from reidmix.matching import clothing
from reidmix.matching.clothing import Description
from reidmix.matching.grading import sigmoid
from reidmix.matching.probes import Probes
from reidmix.matching.similarity import FloatArray, IndexArray, l2_normalize
from reidmix.progress import log

POOL_SIZE, MAX_POOL_SIZE = 256, 2048  # the best sightings, which are scored again together with their neighbours
NEIGHBOUR_COUNT, NEIGHBOUR_POWER = 4, 3


@dataclass(frozen=True)
class ClothingQuery:
    """A description, with the probes that can check it."""

    description: Description
    probes: Probes

    @classmethod
    def parse(cls, text: str, probes: Probes | None) -> Self:
        if probes is None:
            raise InputError(
                "the gallery's model has no probes for clothing. `reidmix fit-probes` adds them, and "
                "`reidmix index --rebuild` gives the gallery the result"
            )
        description, terms = clothing.parse_description(text), []
        for term in description.terms:
            if available := tuple(name for name in term.attributes if name in probes.names):
                terms.append(term._replace(attributes=available))
            if missing := tuple(name for name in term.attributes if name not in available):
                description.unrecognized_words.append(
                    f"{term._replace(attributes=missing)} (the model has no probe for it)"
                )
        unknown = ", ".join(description.unrecognized_words)
        if not terms:
            cause = f"not understood: {unknown}" if unknown else "the description is empty"
            raise InputError(
                f"{cause}. It can name {clothing.SUPPORTED_ATTRIBUTES_TEXT}, as in 'red jacket, blue jeans, no hat'"
            )
        if unknown:
            log.warning("Not understood, and so not used: %s", unknown)
        return cls(replace(description, terms=terms), probes)

    def compute_log_probabilities(self, vectors: FloatArray) -> FloatArray:
        """Return the log-probability that each raw unit vector fits the description, with independent attributes."""
        return self._combine_logits(self.probes.compute_logits(vectors))

    def _combine_logits(self, logits: FloatArray) -> FloatArray:
        total = np.zeros(len(logits), np.float32)
        for term in self.description.terms:
            log_probability_of_none = -np.logaddexp(
                0, logits[:, list(map(self.probes.names.index, term.attributes))]
            ).sum(1)
            total += (
                log_probability_of_none
                if term.is_negated
                else np.log(-np.expm1(np.minimum(log_probability_of_none, -1e-12)))
            )
        return total

    def find_best(self, index: VectorIndex, allowed: Mask | None, count: int) -> tuple[IndexArray, FloatArray]:
        """Return the allowed rows that fit best, the best first, with their log-probabilities.

        The pool that is scored again comes from the whole gallery, so `allowed` and `count` change no probability.
        """
        if index.is_exact:
            rows, logits = np.arange(index.table.row_count), index.compute_logits(self.probes)
            scores = self._rescore_pool(
                self._combine_logits(logits), partial(index.read_vectors, calibrate=False), POOL_SIZE
            )
        else:
            direction, pool_size = self._compute_direction(), SHORTLIST_SIZE // 4
            rows, vectors = index.find_nearest(direction, None, pool_size, False)
            scores = self._rescore_pool(self.compute_log_probabilities(vectors), vectors.__getitem__, pool_size)
            if allowed is not None or 4 * count > pool_size:  # the direction only approximates the description
                more_rows, more_vectors = index.find_nearest(direction, allowed, max(pool_size, 4 * count), False)
                is_new = ~np.isin(more_rows, rows)
                rows = np.append(rows, more_rows[is_new])
                scores = np.append(scores, self.compute_log_probabilities(more_vectors[is_new]))
        if allowed is not None:
            rows, scores = rows[allowed[rows]], scores[allowed[rows]]
        order = np.argsort(-scores, kind="stable")[:count]
        return rows[order], scores[order]

    def rank(self, vectors: FloatArray, count: int) -> tuple[IndexArray, FloatArray]:
        """As `find_best`, for raw unit vectors in memory."""
        pool_size = min(max(POOL_SIZE, count), MAX_POOL_SIZE)
        scores = self._rescore_pool(self.compute_log_probabilities(vectors), vectors.__getitem__, pool_size)
        order = np.argsort(-scores, kind="stable")[:count]
        return order, scores[order]

    def _rescore_pool(
        self, scores: FloatArray, read_vectors: Callable[[IndexArray], FloatArray], pool_size: int
    ) -> FloatArray:
        """One view can hide a bag or mistake a colour. So each of the `pool_size` best is averaged with its nearest
        neighbours among them, which are mostly the same person (database-side augmentation).
        """
        rows = np.argsort(-scores, kind="stable")[:pool_size]
        if len(rows) > NEIGHBOUR_COUNT:
            pool = read_vectors(rows)
            similarities = pool @ pool.T
            neighbours = np.argpartition(similarities, -NEIGHBOUR_COUNT - 1)[:, -NEIGHBOUR_COUNT - 1 :]
            weights = np.take_along_axis(similarities, neighbours, 1).clip(0) ** NEIGHBOUR_POWER
            scores[rows] = self.compute_log_probabilities(l2_normalize((weights[:, None] @ pool[neighbours])[:, 0]))
        return scores

    def _compute_direction(self) -> FloatArray:
        """Return the direction in which the log-probability rises fastest from the origin."""
        weights, biases = self.probes.matrix[:, :-1], self.probes.matrix[:, -1]
        steps = 0.01 * np.eye(len(biases), dtype=np.float32)
        return l2_normalize((self._combine_logits(biases + steps) - self._combine_logits(biases[None])) @ weights)


def describe_clothing(probes: Probes | None, vectors: FloatArray) -> list[str]:
    """Return a few words for each raw vector. They are empty if the model has no probes."""
    if probes is None:
        return [""] * len(vectors)
    rows = sigmoid(probes.compute_logits(l2_normalize(vectors))).tolist()
    return [clothing.format_description(dict(zip(probes.names, row, strict=True))) for row in rows]
