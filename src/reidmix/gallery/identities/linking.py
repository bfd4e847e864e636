"""Giving unlinked sightings to people. It holds the write lock only to commit, and one process links at a time.

Up to `MAX_EXACT_ROWS` sightings are all compared with one another. In a larger gallery, new sightings are linked in
batches in order of time, each against a bounded set of candidates, so the work for each is bounded too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from reidmix.errors import InputError
from reidmix.gallery.boxes import BoxReader, create_box_reader
from reidmix.gallery.identities.candidates import compute_time_keys, select_candidates
from reidmix.gallery.identities.clustering import MIN_CONFIDENT_LINK, cluster_sightings
from reidmix.gallery.search.index_cache import IndexCache
from reidmix.gallery.search.row_table import Mask
from reidmix.gallery.search.vector_index import READ_BATCH_SIZE, EmptyGallery, VectorIndex
from reidmix.locks import LockWaitAborted, is_aborted
from reidmix.matching.linking import LinkModel
from reidmix.matching.similarity import FloatArray
from reidmix.progress import Progress, log
from reidmix.storage.database import Database
from reidmix.storage.embedding_files import Ids
from reidmix.storage.records import Correction, SightingFilter, SightingKind
from reidmix.storage.repositories import people, state
from reidmix.storage.repositories.people import Membership

LINK_BATCH_SIZE = 4096
_COMMIT_SIZE = 1024  # sightings, so that other writers wait briefly
_LOCK_NAME = ".link.lock"
_LOCK_TIMEOUT_SECONDS = 5.0
type ListIds = Callable[[], Collection[int]]


class _Batch(NamedTuple):
    """New sightings and their candidates. The arrays have one row for each."""

    records: NDArray[Any]
    vectors: FloatArray
    members: NDArray[Any]
    is_new: Mask
    model: LinkModel
    read_boxes: BoxReader


class _Group(NamedTuple):
    person_id: int | None  # of the stored person whom it joins
    confidences: dict[int, float]  # by sighting id


def link_sightings(index_cache: IndexCache, threshold: float | None, calibrate: bool, relink: bool) -> None:
    """Link the unlinked sightings. With `relink`, or with other options than last time, link all again."""
    if threshold is not None and not -1 <= threshold <= 1:
        raise InputError(f"the threshold is a cosine similarity, from -1 to 1, not {threshold}")
    with index_cache.database.read() as transaction:
        if not state.get_counters(transaction).sighting_count:
            raise EmptyGallery(f"{transaction.directory}: the gallery is empty")
    with _hold_link_lock(index_cache.database, may_skip=False):
        _Linker(index_cache, threshold, calibrate, relink).run(tuple)


def link_new_sightings(index_cache: IndexCache, list_skipped_ids: ListIds = tuple, may_skip: bool = True) -> None:
    """Link the unlinked sightings, apart from those of `list_skipped_ids`, with the options of the last link.

    With `may_skip`, return without linking if another thread or process is in the middle of a long link.
    """
    with index_cache.database.read() as transaction:
        if not people.list_unlinked_ids(transaction, 1):
            return
    with _hold_link_lock(index_cache.database, may_skip) as has_lock, suppress(EmptyGallery):
        if has_lock:
            with index_cache.database.read() as transaction:
                threshold, calibrate = state.get_link_options(transaction) or (None, True)
            _Linker(index_cache, threshold, calibrate, relink=False).run(list_skipped_ids)


@contextmanager
def _hold_link_lock(database: Database, may_skip: bool) -> Iterator[bool]:
    lock, should_abort = FileLock(database.directory / _LOCK_NAME), partial(is_aborted, database.directory)
    with suppress(Timeout):
        lock.acquire(_LOCK_TIMEOUT_SECONDS, cancel_check=should_abort)
    if not lock.is_locked:
        log.info("%s: another process is linking it; %s", database.directory, "going on" if may_skip else "waiting")
        try:
            if not may_skip:
                lock.acquire(cancel_check=should_abort)
        except Timeout:
            raise LockWaitAborted(database.directory) from None
    try:
        yield lock.is_locked
    finally:
        lock.release()


@dataclass
class _Linker:
    index_cache: IndexCache
    threshold: float | None
    calibrate: bool
    relink: bool
    used_person_ids: set[int] = field(default_factory=set)  # that a relink may not give to another group

    def run(self, list_skipped_ids: ListIds) -> None:
        database, options = self.index_cache.database, (self.threshold, self.calibrate)
        with database.read() as transaction:
            stored_options = state.get_link_options(transaction)
        self.relink |= stored_options not in (None, options)
        if stored_options is None:  # so that an interrupted first link is resumed with the same options
            self._store_options()
        pending_ids, batch_size = self.index_cache.run_with_index(partial(self._list_pending_ids, list_skipped_ids))
        with Progress("Linking", len(pending_ids)) as progress:
            for start in range(0, len(pending_ids), batch_size):
                if batch := self.index_cache.run_with_index(partial(self._read_batch, pending_ids[start:], batch_size)):
                    self._commit_groups(self._cluster_batch(batch))
                progress.advance(min(batch_size, len(pending_ids) - start))
        if stored_options not in (None, options):
            self._store_options()

    def _store_options(self) -> None:
        database = self.index_cache.database

        def write_options() -> None:
            with database.write() as transaction:
                state.set_link_options(transaction, self.threshold, self.calibrate)

        database.run_with_reserve(write_options)

    def _list_pending_ids(self, list_skipped_ids: ListIds, index: VectorIndex) -> tuple[Ids, int]:
        """Return the ids to link in order of time, and the size of a batch."""
        table = index.table
        if self.relink:
            members = people.read_all_memberships(index.transaction)
            pinned = members[members["correction"] != Correction.NONE]
            self.used_person_ids = set(pinned["person_id"].tolist())
            rows = np.setdiff1d(np.flatnonzero(_compute_linkable_mask(index)), table.find_rows(pinned["sighting_id"]))
        else:
            rows = table.find_rows(
                list(set(people.list_unlinked_ids(index.transaction)).difference(list_skipped_ids()))
            )
        rows = rows[np.argsort(compute_time_keys(table)[rows], kind="stable")]
        return table["id"][rows], max(1, len(rows)) if index.is_exact else LINK_BATCH_SIZE

    def _read_batch(self, pending_ids: Ids, batch_size: int, index: VectorIndex) -> _Batch | None:
        """Read the first `batch_size` of `pending_ids`, and their candidates. None if they have all been deleted."""
        table, transaction = index.table, index.transaction
        if not len(new_rows := table.find_rows(pending_ids[:batch_size])):
            return None
        is_linked = _compute_linkable_mask(index)
        linkable_count = int(is_linked.sum())
        is_linked[table.find_rows(pending_ids)] = False
        rows = np.union1d(new_rows, select_candidates(index, new_rows, is_linked, self.calibrate, self.threshold))
        rows = rows[np.argsort(table["sort_key"][rows], kind="stable")]
        members = np.sort(people.read_memberships(transaction, table["id"][rows].tolist()), order="sighting_id")
        members, is_new = members[members["sighting_id"].searchsorted(table["id"][rows])], np.isin(rows, new_rows)
        is_included = is_new | (members["person_id"] >= 0)  # not skipped, and not added after linking began
        rows, members, is_new = rows[is_included], members[is_included], is_new[is_included]

        records = table.get_records(rows)
        vectors = np.empty((len(rows), index.model.dimension), np.float32)
        for part in np.array_split(np.argsort(records["id"]), 1 + len(rows) // READ_BATCH_SIZE):
            vectors[part] = index.read_vectors(rows[part], self.calibrate)
        model = LinkModel(index.get_impostors(self.calibrate), linkable_count)
        return _Batch(records, vectors, members, is_new, model, create_box_reader(transaction, records["id"].tolist()))

    def _cluster_batch(self, batch: _Batch) -> list[_Group]:
        """Return the groups in order of their first sighting. No transaction is open meanwhile."""
        records, vectors, members, is_new, model, read_boxes = batch
        person_ids = np.where(is_new, -1, members["person_id"])
        confident_ids = np.where(members["confidence"] >= MIN_CONFIDENT_LINK, members["person_id"], -1)
        clusters, confidences = cluster_sightings(
            records, vectors, person_ids, confident_ids, model, read_boxes, self.threshold
        )
        owner_by_cluster = dict(zip(clusters[~is_new].tolist(), person_ids[~is_new].tolist(), strict=True))
        start_times = np.where(records["is_dated"], records["first"], -np.inf)
        order = np.lexsort((records["track_id"], records["first"], records["source_id"], start_times))
        confidences_by_cluster: dict[int, dict[int, float]] = defaultdict(dict)
        for row in order[is_new[order]].tolist():
            confidences_by_cluster[clusters[row]][int(records["id"][row])] = float(confidences[row])
        groups = [_Group(owner_by_cluster.get(key), values) for key, values in confidences_by_cluster.items()]
        return self._reuse_person_ids(members[is_new], groups) if self.relink else groups

    def _reuse_person_ids(self, members: NDArray[Any], groups: list[_Group]) -> list[_Group]:
        """After a relink, a group takes the id that most of its sightings had."""
        previous = dict(members[members["person_id"] >= 0][["sighting_id", "person_id"]].tolist())
        votes = Counter(
            (number, previous[key])
            for number, group in enumerate(groups)
            for key in group.confidences
            if key in previous
        )
        for (number, person_id), _ in votes.most_common():
            if groups[number].person_id is None and person_id not in self.used_person_ids:
                groups[number] = groups[number]._replace(person_id=person_id)
                self.used_person_ids.add(person_id)
        return groups

    def _commit_groups(self, groups: Sequence[_Group]) -> None:
        database, part, sighting_count = self.index_cache.database, list[_Group](), 0
        for group in groups:
            if sighting_count >= _COMMIT_SIZE:
                database.run_with_reserve(partial(self._write_groups, part))
                database.yield_lock()
                part, sighting_count = [], 0
            part.append(group)
            sighting_count += len(group.confidences)
        database.run_with_reserve(partial(self._write_groups, part))

    def _write_groups(self, groups: Sequence[_Group]) -> None:
        """Sightings that were deleted or corrected while the groups were computed are left as they are."""
        with self.index_cache.database.write() as transaction:
            members = people.read_memberships(transaction, (key for group in groups for key in group.confidences))
            is_open = members["correction"] == Correction.NONE if self.relink else members["person_id"] < 0
            open_ids, memberships = set(members["sighting_id"][is_open].tolist()), []
            current_ids = people.find_current_ids(transaction, filter(None, (group.person_id for group in groups)))
            groups = [group for group in groups if not open_ids.isdisjoint(group.confidences)]
            new_ids = iter(people.insert_people(transaction, sum(g.person_id not in current_ids for g in groups)))
            for stored_id, confidences in groups:
                self.used_person_ids.add(person_id := current_ids.get(stored_id or 0) or next(new_ids))
                memberships += [Membership(key, person_id, confidences[key]) for key in confidences if key in open_ids]
            people.set_memberships(transaction, memberships)


def _compute_linkable_mask(index: VectorIndex) -> Mask:
    """Untracked boxes are linked only in a gallery without tracks."""
    kinds, is_stored = index.table["kind"], index.table.compute_mask(SightingFilter())
    return is_stored & (kinds != SightingKind.BOX) if (is_stored & (kinds == SightingKind.TRACK)).any() else is_stored
