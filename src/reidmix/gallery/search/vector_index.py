"""Nearest-neighbour search among a gallery's embeddings, with the statistics that grade its results."""

import copy
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from reidmix.errors import InputError
from reidmix.gallery.search.row_table import MAX_APPENDED_ROWS, Mask, RowTable
from reidmix.matching.calibration import Calibration
from reidmix.matching.cohort import estimate_same_person_score
from reidmix.matching.grading import ImpostorDistribution
from reidmix.matching.lsh import SimHashIndex
from reidmix.matching.probes import Probes
from reidmix.matching.similarity import FloatArray, IndexArray, compute_pairwise_similarities, sample_evenly
from reidmix.models.header import read_header
from reidmix.storage.database import Transaction
from reidmix.storage.records import SightingFilter, SightingKind
from reidmix.storage.repositories import embeddings, models, sightings, state

UNKNOWN_CAMERA = -1  # of a photo from elsewhere
MAX_EXACT_ROWS = 50_000  # in a larger gallery, sketches select a shortlist first
SHORTLIST_SIZE = 300
READ_BATCH_SIZE = 8192  # vectors
COHORT_SAMPLE_SIZE = 2048
_PAIR_SAMPLE_SIZE = 256  # rows, whose pairs estimate how many people the site has
_MIN_INCREMENTAL_ROWS = 1000  # a smaller index is loaded again after any change
_COMPACTION_ROWS = 4000  # fresh rows, from which loading again in the background pays
_MAX_CHANGED_SHARE = 0.1


class EmptyGallery(InputError):
    """It holds nothing to search or link."""


class _Cache:
    """Values that are computed once, by the first thread that needs them."""

    def __init__(self) -> None:
        self.values: dict[object, Any] = {}
        self._lock = threading.RLock()

    def get[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        if key not in self.values:
            with self._lock:
                if key not in self.values:
                    self.values[key] = compute()
        return self.values[key]


class VectorIndex:
    """A row is an index into `table`. An instance belongs to one transaction; `advance` derives one for another.

    Rows that were added or extended after loading are fresh. They are searched exactly, outside the shared indexes.
    """

    def __init__(self, transaction: Transaction) -> None:
        if not len(records := sightings.read_index_rows(transaction)):
            raise EmptyGallery(f"{transaction.directory}: the gallery is empty")
        self.transaction, self.position, self.table = transaction, state.get_position(transaction), RowTable(records)
        self.model = models.get_active_model(transaction)
        header = read_header(self.model.require_file())
        self.thresholds, self.probes = header.thresholds, header.probes
        self.camera_ids = np.unique(records["camera_id"])
        self._fresh_rows = np.empty(0, np.intp)
        self._fresh_vectors = np.empty((0, self.model.dimension), np.float32)
        self._shared_cache, self._version_cache = _Cache(), _Cache()

    def advance(self, transaction: Transaction) -> Self | None:
        """Return the index as the later `transaction` sees it. None if it must be loaded again instead."""
        index, table = copy.copy(self), self.table
        index.transaction, index.position = transaction, state.get_position(transaction)
        if index.position == self.position:
            return index
        change_count = index.position.change_id - self.position.change_id
        if index.position.epoch != self.position.epoch or table.loaded_count < _MIN_INCREMENTAL_ROWS:
            return None
        if not 0 < change_count <= min(state.MAX_LOGGED_CHANGES, _MAX_CHANGED_SHARE * table.loaded_count):
            return None
        changed_ids = state.list_changed_ids(transaction, self.position.change_id)
        records = sightings.read_index_rows(transaction, changed_ids)
        fresh_count = len(records) + max(len(self._fresh_rows), table.row_count - table.loaded_count)
        if fresh_count > min(MAX_APPENDED_ROWS, _MAX_CHANGED_SHARE * table.loaded_count):
            return None
        # What is computed from all loaded rows must exist before some of them are deleted.
        can_delete = not self.is_exact and {"calibration", "sketches"} <= self._shared_cache.values.keys()
        if not np.isin(records["camera_id"], self.camera_ids).all() or (
            len(records) < len(changed_ids) and not can_delete
        ):
            return None
        new_vectors = embeddings.read_vectors(transaction, self.model, records["id"])
        index.table, rows = table.apply_changes(changed_ids, records)
        is_kept = ~np.isin(self._fresh_rows, np.append(rows, index.table.deleted_rows))
        index._fresh_rows = np.concatenate([self._fresh_rows[is_kept], rows])
        index._fresh_vectors = np.concatenate([self._fresh_vectors[is_kept], new_vectors])
        index._version_cache = _Cache()
        for calibrate in (False, True):  # so that only the new rows are calibrated
            if (vectors := self._version_cache.values.get(("fresh", calibrate))) is not None:
                added = index.get_calibration(calibrate).apply(new_vectors, index.get_cameras(rows))
                index._version_cache.values["fresh", calibrate] = np.concatenate([vectors[is_kept], added])
        return index if 2 * len(index.table.deleted_rows) < table.loaded_count else None

    def warm_up(self) -> None:
        """Compute what the first search would."""
        self.get_same_person_score(True)
        if not self.is_exact:
            self._get_sketch_index()

    @property
    def needs_compaction(self) -> bool:
        deleted_share = len(self.table.deleted_rows) / self.table.loaded_count
        return len(self._fresh_rows) > _COMPACTION_ROWS or deleted_share > _MAX_CHANGED_SHARE

    @property
    def is_exact(self) -> bool:
        return self.table.loaded_count <= MAX_EXACT_ROWS

    @property
    def sighting_count(self) -> int:
        return self.table.row_count - len(self.table.deleted_rows)

    def compute_mask(self, sighting_filter: SightingFilter) -> Mask | None:
        """Return None if there is no filter."""
        return None if sighting_filter.is_unrestricted else self.table.compute_mask(sighting_filter)

    def get_cameras(self, rows: IndexArray | slice) -> IndexArray:
        """Return each row's camera, as an index into `camera_ids`."""
        return self.camera_ids.searchsorted(self.table["camera_id"][rows])

    def find_camera(self, camera_id: int | None) -> int:
        """Return `UNKNOWN_CAMERA` for a camera without sightings. None is the camera of crops that have none."""
        return next(iter(np.flatnonzero(self.camera_ids == (camera_id or 0)).tolist()), UNKNOWN_CAMERA)

    def read_raw_vectors(self, rows: IndexArray) -> FloatArray:
        return embeddings.read_vectors(self.transaction, self.model, self.table["id"][rows])

    def read_vectors(self, rows: IndexArray, calibrate: bool) -> FloatArray:
        """Return unit vectors."""
        return self.get_calibration(calibrate).apply(self.read_raw_vectors(rows), self.get_cameras(rows))

    def get_calibration(self, calibrate: bool) -> Calibration:
        if not calibrate:
            return Calibration.create_identity(len(self.camera_ids), self.model.dimension)
        loaded_rows = slice(self.table.loaded_count)
        return self._shared_cache.get(
            "calibration",
            lambda: Calibration.fit(self.read_raw_vectors, self.get_cameras(loaded_rows), self.thresholds),
        )

    def can_calibrate(self, cameras: IndexArray) -> bool:
        """Return whether a query from `cameras` should be calibrated."""
        return UNKNOWN_CAMERA not in cameras and bool(self.get_calibration(True).is_reliable(cameras).all())

    def get_cohort(self, calibrate: bool) -> tuple[IndexArray, FloatArray]:
        """Return an even sample of the rows, with their unit vectors."""

        def read_sample() -> tuple[IndexArray, FloatArray]:
            rows = np.setdiff1d(sample_evenly(self.table.loaded_count, COHORT_SAMPLE_SIZE), self.table.deleted_rows)
            return rows, self.read_vectors(rows, calibrate)

        def drop_deleted() -> tuple[IndexArray, FloatArray]:
            rows, vectors = self._shared_cache.get(("cohort", calibrate), read_sample)
            is_kept = ~np.isin(rows, self.table.deleted_rows)
            return (rows, vectors) if is_kept.all() else (rows[is_kept], vectors[is_kept])

        return self._version_cache.get(("cohort", calibrate), drop_deleted)

    def get_impostors(self, calibrate: bool) -> ImpostorDistribution:
        """Return the model's distribution of strangers, shifted to fit the tracks that one camera saw at once."""

        def fit_impostors() -> ImpostorDistribution:
            if not self.thresholds:
                return ImpostorDistribution.from_vectors(vectors)
            strength = float(self.get_calibration(calibrate).strengths[self.get_cameras(rows)].mean())
            impostors = ImpostorDistribution.from_thresholds(self.thresholds, strength)
            if not len(pairs := self._sample_simultaneous_tracks()):
                return impostors
            first, second = (self.read_vectors(side, calibrate) for side in pairs.T)
            return impostors.fit_site_offset((first * second).sum(1))

        rows, vectors = self.get_cohort(calibrate)
        return self._shared_cache.get(("impostors", calibrate), fit_impostors)

    def _sample_simultaneous_tracks(self) -> IndexArray:
        source_ids, first, last = (self.table[name] for name in ("source_id", "first", "last"))
        tracks = np.flatnonzero((self.table["kind"] == SightingKind.TRACK) & self.table.compute_mask(SightingFilter()))
        tracks = tracks[np.lexsort((first[tracks], source_ids[tracks]))]
        parts = []
        for step in (1, 2, 3):
            earlier, later = tracks[:-step], tracks[step:]
            overlaps = np.minimum(last[earlier], last[later]) - first[later] >= 0.5
            parts.append(np.stack([earlier, later], 1)[overlaps & (source_ids[earlier] == source_ids[later])])
        pairs = np.concatenate(parts)
        return pairs[sample_evenly(len(pairs), 512)]

    def get_same_person_score(self, calibrate: bool) -> float:
        """Return the standardised similarity above which a search groups two rows as one person."""

        def estimate_score() -> float:
            indices = sample_evenly(len(rows), _PAIR_SAMPLE_SIZE)
            track_sides = 2 * (self.table["crop_count"][rows[indices]] > 1).mean()
            pair_scores = impostors.standardise_similarities(
                compute_pairwise_similarities(vectors[indices]), track_sides
            )
            return estimate_same_person_score(pair_scores, impostors.site_offset)

        (rows, vectors), impostors = self.get_cohort(calibrate), self.get_impostors(calibrate)
        return self._shared_cache.get(("same person score", calibrate), estimate_score)

    def compute_logits(self, probes: Probes) -> FloatArray:
        """Return the logits of every row for the model's probes. The index must be exact."""
        vectors = self._get_loaded_vectors(False)
        logits = self._shared_cache.get("logits", lambda: probes.compute_logits(vectors))
        if len(self._fresh_rows):
            logits = np.pad(logits, ((0, self.table.row_count - len(logits)), (0, 0)))
            logits[self._fresh_rows] = probes.compute_logits(self._get_fresh_vectors(False))
        return logits

    def _get_loaded_vectors(self, calibrate: bool) -> FloatArray:
        rows = np.arange(self.table.loaded_count)
        return self._shared_cache.get(("vectors", calibrate), lambda: self.read_vectors(rows, calibrate))

    def _get_fresh_vectors(self, calibrate: bool) -> FloatArray:
        calibration, cameras = self.get_calibration(calibrate), self.get_cameras(self._fresh_rows)
        return self._version_cache.get(("fresh", calibrate), lambda: calibration.apply(self._fresh_vectors, cameras))

    def _get_sketch_index(self) -> SimHashIndex:
        return self._shared_cache.get("sketches", lambda: self.build_sketch_index(np.arange(self.table.loaded_count)))

    def build_sketch_index(self, rows: IndexArray) -> SimHashIndex:
        """Return an index whose results are indices into `rows`."""
        sketches = embeddings.read_sketches(self.transaction, self.model, self.table["id"][rows])
        hyperplanes = models.read_hyperplanes(self.transaction, self.model.id)
        return SimHashIndex(sketches, self.get_cameras(rows), len(self.camera_ids), hyperplanes)

    def compute_similarities(self, queries: FloatArray, calibrate: bool) -> FloatArray:
        """Return the exact similarity of each unit vector of `queries` to every row. It is -1 for a deleted row."""
        if self.is_exact and not len(self._fresh_rows):
            return queries @ self._get_loaded_vectors(calibrate).T
        similarities, rows = np.full((len(queries), self.table.row_count), -1, np.float32), self.table.list_rows_by_id()
        for batch_rows in np.array_split(rows, 1 + len(rows) // READ_BATCH_SIZE):
            similarities[:, batch_rows] = queries @ self.read_vectors(batch_rows, calibrate).T
        return similarities

    def find_nearest(
        self, query: FloatArray, allowed: Mask | None, count: int, calibrate: bool
    ) -> tuple[IndexArray, FloatArray]:
        """Return the `count` allowed rows nearest the unit vector `query`, nearest first, and their unit vectors."""
        rows, vectors = self._find_nearest_loaded(query, allowed, count, calibrate)
        if len(self._fresh_rows):
            fresh_vectors = self._get_fresh_vectors(calibrate)
            indices = np.argsort(-(fresh_vectors @ query), kind="stable")
            indices = (indices if allowed is None else indices[allowed[self._fresh_rows[indices]]])[:count]
            rows, vectors = (
                np.append(rows, self._fresh_rows[indices]),
                np.concatenate([vectors, fresh_vectors[indices]]),
            )
        order = np.argsort(-(vectors @ query), kind="stable")[:count]
        return rows[order], vectors[order]

    def _find_nearest_loaded(
        self, query: FloatArray, allowed: Mask | None, count: int, calibrate: bool
    ) -> tuple[IndexArray, FloatArray]:
        """Return at least `count` candidates that are neither fresh nor deleted, if there are as many."""
        stale_rows = np.append(self._fresh_rows, self.table.deleted_rows)
        shortlist_size, calibration = max(SHORTLIST_SIZE, 4 * count), self.get_calibration(calibrate)

        def select_shortlist(mask: Mask | None) -> IndexArray:
            return self._get_sketch_index().find_candidates(
                calibration.transform_query(query), calibration.offsets, mask, shortlist_size
            )

        if allowed is None and not self.is_exact:  # a mask doubles the time, and stale rows are few
            shortlist = select_shortlist(None)
            if len(rows := np.setdiff1d(shortlist, stale_rows)) >= 0.75 * len(shortlist):
                return rows, self.read_vectors(rows, calibrate)
        mask = np.ones(self.table.row_count, bool) if allowed is None else allowed.copy()
        mask[stale_rows] = False
        rows = np.flatnonzero(mask := mask[: self.table.loaded_count])
        if self.is_exact:
            vectors = self._get_loaded_vectors(calibrate)
            rows = rows[np.argsort(-(vectors @ query)[rows], kind="stable")[:count]]
            return rows, vectors[rows]
        rows = rows if len(rows) <= shortlist_size else select_shortlist(mask)
        return rows, self.read_vectors(rows, calibrate)
