"""Ranking the sightings nearest a query, and grading each as a match."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from reidmix.gallery.search.attributes import ClothingQuery, describe_clothing
from reidmix.gallery.search.queries import Query
from reidmix.gallery.search.results import Interval, Match, Result
from reidmix.gallery.search.row_table import Mask
from reidmix.gallery.search.scoring import NEAREST_COUNTS, MatchScorer, score_all_rows
from reidmix.gallery.search.vector_index import VectorIndex
from reidmix.matching.grading import LIKELY_THRESHOLD, compute_min_score, grade_probability
from reidmix.matching.similarity import IndexArray
from reidmix.matching.thresholds import DEFAULT_FALSE_MATCH_RATE
from reidmix.storage.blobs import select_thumbnail
from reidmix.storage.repositories import sightings

RERANKED_COUNT = 500  # of the nearest sightings


class _Score(NamedTuple):
    probability: float
    similarity: float | None = None
    threshold: float | None = None


@dataclass(frozen=True)
class Ranker:
    index: VectorIndex
    allowed: Mask | None
    top: int | None  # None for every likely match
    rerank: bool
    false_matches: float | None
    clothing: ClothingQuery | None = None
    interval: Interval = (None, None)

    def _count_allowed(self) -> int:
        return self.index.sighting_count if self.allowed is None else int(np.count_nonzero(self.allowed))

    def rank_by_clothing(self, clothing: ClothingQuery) -> Result:
        rows, scores = clothing.find_best(self.index, self.allowed, self.top or self.index.sighting_count)
        if self.top is None:
            rows, scores = rows[scores >= math.log(LIKELY_THRESHOLD)], scores[scores >= math.log(LIKELY_THRESHOLD)]
        matches = self._read_matches(rows, [_Score(math.exp(score)) for score in scores.tolist()])
        return Result(
            str(clothing.description),
            matches,
            self._count_allowed(),
            False,
            [],
            [],
            clothing.description,
            self.top is None,
        )

    def rank(self, query: Query) -> Result:
        """List the `top` best matches, or else all that are likely. Confirmed sightings come first."""
        scorer = MatchScorer(self.index, query)
        rows = self._rank_likely(scorer) if self.top is None else self._rank_nearest(scorer, self.top)
        confirmed_rows = np.setdiff1d(self._filter_rows(query.confirmed_rows), query.own_rows)
        return self._build_result(scorer, np.append(confirmed_rows, rows[~np.isin(rows, confirmed_rows)])[: self.top])

    def _rank_likely(self, scorer: MatchScorer) -> IndexArray:
        """Return every allowed row that is a likely match, without the query's own. The best come first."""
        probabilities = next(score_all_rows([scorer]))
        rows = np.setdiff1d(
            self._filter_rows(np.flatnonzero(probabilities >= LIKELY_THRESHOLD).tolist()), scorer.query.own_rows
        )
        return rows[np.argsort(-probabilities[rows], kind="stable")]

    def _filter_rows(self, rows: Sequence[int]) -> IndexArray:
        indices = np.array(rows, np.intp)
        return indices if self.allowed is None else indices[self.allowed[indices]]

    def _rank_nearest(self, scorer: MatchScorer, top: int) -> IndexArray:
        """Return at least `top` allowed rows, if there are as many, without the query's own. The best come first."""
        index, query = self.index, scorer.query
        count = max(top, RERANKED_COUNT if self.rerank or self.clothing else 0)
        if self.allowed is None and count <= NEAREST_COUNTS[0]:
            rows, vectors = scorer.nearest
        else:
            rows, vectors = scorer.find_nearest(count, self.allowed)
        if self.rerank and len(rows):
            from reidmix.matching.reranking import rerank_similarities  # scipy is slow to import

            return rows[np.argsort(-next(rerank_similarities(query.vector[None], vectors)), kind="stable")]
        if self.clothing and len(rows):  # by the probability of both: that it is the person, and in these clothes
            person_scores = np.log(scorer.compute_probabilities(rows, vectors @ query.vector) + 1e-30)
            clothing_scores = self.clothing.compute_log_probabilities(index.read_vectors(rows, False))
            return rows[np.argsort(-person_scores - clothing_scores, kind="stable")]
        return rows

    def _build_result(self, scorer: MatchScorer, rows: IndexArray) -> Result:
        query = scorer.query
        own_rows = self._filter_rows(query.own_rows)
        candidates = self._count_allowed() - (0 if query.lists_own_rows else len(own_rows))
        matches, origin = (self._build_matches(scorer, part, candidates) for part in (rows, own_rows))
        origin.sort(key=lambda match: (not match.confirmed, -match.probability, -(match.similarity or 0)))
        if query.lists_own_rows:
            matches, origin = origin + matches, []
        description = self.clothing.description if self.clothing else None
        name = f"{query.name}, wearing {description}" if description else query.name
        return Result(
            name,
            matches,
            candidates,
            query.is_calibrated,
            query.thumbnails,
            origin,
            description,
            self.top is None,
            self.interval,
        )

    def _build_matches(self, scorer: MatchScorer, rows: IndexArray, candidates: int) -> list[Match]:
        if not len(rows):
            return []
        query, matches = scorer.query, self._read_matches(rows, self._score_rows(scorer, rows, candidates))
        own_rows, confirmed_rows = set(query.own_rows), set(query.confirmed_rows)
        for position, (row, match) in enumerate(zip(rows.tolist(), matches, strict=True)):
            if row in confirmed_rows:
                matches[position] = replace(match, probability=1.0, grade="likely", confirmed=True)
            elif row in own_rows:  # its similarity to the query says nothing
                probability = (query.lists_own_rows and match.sighting.confidence) or 1.0
                matches[position] = replace(match, probability=probability, grade=grade_probability(probability))
        return matches

    def _score_rows(self, scorer: MatchScorer, rows: IndexArray, candidates: int) -> list[_Score]:
        query = scorer.query
        thresholds, impostors = self.index.thresholds, self.index.get_impostors(query.is_calibrated)
        rate = self.false_matches or (thresholds.false_matches if thresholds else DEFAULT_FALSE_MATCH_RATE)
        min_score = compute_min_score(candidates, rate) + scorer.cohort.offset
        similarities = (self.index.read_vectors(rows, query.is_calibrated) @ query.vector).clip(-1, 1).astype(float)
        probabilities = scorer.compute_probabilities(rows, similarities)
        track_sides = scorer.count_track_sides(rows).tolist()
        thresholds_by_row = [
            impostors.score_to_similarity(min_score, sides) if thresholds else None for sides in track_sides
        ]
        return list(map(_Score, probabilities.tolist(), similarities.tolist(), thresholds_by_row, strict=True))

    def _read_matches(self, rows: IndexArray, scores: list[_Score]) -> list[Match]:
        if not len(rows):
            return []
        transaction, ids, matches = self.index.transaction, self.index.table["id"][rows].tolist(), []
        sighting_by_id = {sighting.id: sighting for sighting in sightings.list_sightings(transaction, ids)}
        descriptions = describe_clothing(self.index.probes, self.index.read_raw_vectors(rows))
        for sighting_id, (probability, similarity, threshold), wearing in zip(ids, scores, descriptions, strict=True):
            crops = sightings.read_blob(transaction, sighting := sighting_by_id[sighting_id]).crops
            source, thumbnail = sighting.source, select_thumbnail(crops)
            match = Match(
                id=sighting_id,
                person=sighting.person,
                probability=probability,
                grade=grade_probability(probability),
                path=str(source.path),
                similarity=similarity,
                match=None if threshold is None or similarity is None else similarity >= threshold,
                threshold=threshold,
                camera=source.camera,
                track=sighting.track,
                frame=thumbnail.frame,
                box=thumbnail.box,
                time=source.get_time(thumbnail.second),
                first_second=sighting.seconds[0] if source.is_video else None,
                last_second=sighting.seconds[1] if source.is_video else None,
                start=sighting.start,
                end=sighting.end,
                wearing=wearing,
                pictures=[crop.jpeg for crop in crops],
                sighting=sighting,
            )
            matches.append(match)
        return matches
