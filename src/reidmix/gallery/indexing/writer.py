"""Committing the embedded tracklets of one video or live segment. Stored tracks are extended, and erased ones stay out.

Every decision is taken inside the write transaction, so a concurrent erasure or a second writer cannot be missed.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from reidmix.errors import InputError
from reidmix.gallery.boxes import read_source_boxes
from reidmix.gallery.cameras import fixed_objects
from reidmix.gallery.indexing.deduplication import KnownTrack, TrackDeduplicator, TrackMatch
from reidmix.gallery.indexing.drafts import build_draft, build_extension, build_replacement
from reidmix.gallery.indexing.extraction import EmbeddedChunk, EmbeddedTracklet
from reidmix.gallery.indexing.job import Indexed
from reidmix.gallery.indexing.replacement import plan_replacement
from reidmix.gallery.indexing.versions import merge_fingerprints
from reidmix.matching.similarity import FloatArray
from reidmix.media.box_table import UNTRACKED, BoxRows
from reidmix.media.interpolation import join_rows
from reidmix.media.tracklets import TrackBoxes
from reidmix.progress import log
from reidmix.storage.database import Database, Transaction
from reidmix.storage.records import (
    ConcurrentDeletion,
    FrameSize,
    Sighting,
    Source,
    SourceKind,
    SourceState,
    SourceStatus,
)
from reidmix.storage.repositories import embeddings, models, sighting_writes, sightings, sources, tombstones
from reidmix.storage.repositories.sighting_writes import SightingDraft


class SourceDeleted(InputError):
    """The source was erased, expired or replaced by a longer version while it was being indexed."""


def count_barred_frames(status: SourceStatus) -> float:
    """Return how many of a source's first frames may begin no track, unless it is restored."""
    if status.state == SourceState.EXPIRED or (status.state == SourceState.ERASED and not status.erased_frame_count):
        return math.inf
    return status.erased_frame_count


class TrackletWriter:
    """`build_source_values` returns the columns that make the source active. It is called at the first commit.

    `origin_values` are the columns that say where the boxes come from. They are set with every commit.
    """

    def __init__(
        self,
        status: SourceStatus,
        build_source_values: Callable[[Transaction], dict[str, Any]],
        frame_rate: float,
        outcome: Indexed,
        restore: bool = False,
        origin_values: dict[str, Any] | None = None,
    ) -> None:
        self._origin_values = origin_values or {}
        self._status, self._build_source_values = status, build_source_values
        self._frame_rate, self._outcome, self._restore = frame_rate, outcome, restore
        # Restoring a video that was deleted as a whole leaves out the tracks that were erased one by one.
        self._was_deleted = bool(count_barred_frames(status))
        self._restores_tracks = restore and not self._was_deleted
        self._barred_frame_count = 0 if restore else count_barred_frames(status)
        self._source: Source | None = None
        self._max_user_track_id: int | None = None  # None if the ids are a tracker's own
        self._had_tracks: bool | None = None  # before the first commit
        self._sighting_ids: dict[int, int] = {}  # by a track's id in this run
        self._created_ids: set[int] = set()
        self._counted_track_ids: set[int] = set()
        self._fixed_track_ids: set[int] = set()  # left out as fixed objects, unless they move later
        self._earlier_vectors: dict[tuple[int, int, str], FloatArray] = {}
        self._box_cache: dict[tuple[int, int], BoxRows] = {}  # by sighting id and revision
        self._extended_tombstones: dict[int, BoxRows] = {}

    def keep_track_ids(self, tracks: Sequence[TrackBoxes]) -> None:
        """Store `tracks`, which are those of a box file, under their own ids where those are free."""
        self._max_user_track_id = max((int(track.rows["track"][0]) for track in tracks), default=0)

    def select_new_tracks(self, database: Database, tracks: Sequence[TrackBoxes]) -> list[TrackBoxes]:
        """Return the tracks of a box file that add something, so that only those are decoded. Their ids are kept."""
        self.keep_track_ids(tracks)
        with database.read() as transaction:
            deduplicator = self._build_deduplicator(transaction, [track.rows for track in tracks])
        return [track for track in tracks if self._is_accepted(track.rows, deduplicator.match_track(track.rows))]

    def write_chunk(self, transaction: Transaction, chunk: EmbeddedChunk) -> None:
        status = self._validate_source(transaction)
        deduplicator = self._build_deduplicator(transaction, [cast(BoxRows, t.rows) for t in chunk.tracklets])
        accepted = [pair for tracklet in chunk.tracklets if (pair := self._accept_tracklet(tracklet, deduplicator))]
        if source := self._update_source(transaction, status, chunk, [tracklet for tracklet, _ in accepted]):
            self._store_tracklets(transaction, source, accepted, chunk)
        self._extend_tombstones(transaction)

    def replace_tracks(self, transaction: Transaction, chunk: EmbeddedChunk, deletes_unmatched: bool) -> None:
        """Replace the tracks of an active source. `chunk` holds all of its new tracks, and no untracked boxes."""
        status = self._validate_source(transaction)
        tracks = [cast(BoxRows, tracklet.rows) for tracklet in chunk.tracklets]
        deduplicator = self._build_deduplicator(transaction, tracks)
        accepted = {
            index: visible
            for index, (tracklet, rows) in enumerate(zip(chunk.tracklets, tracks, strict=True))
            if not self._is_forgotten(rows, match := deduplicator.match_track(rows))
            and (visible := self._drop_erased_crops(tracklet, match))
        }
        source = cast(Source, self._update_source(transaction, status, chunk, list(accepted.values())))
        stored = [
            (sighting, read_source_boxes(transaction, sighting, source.id))
            for sighting in sightings.list_sightings(
                transaction, sightings.list_ids_by_sources(transaction, [source.id])
            )
            if sighting.track is not None
        ]
        rejected_indices = set(range(len(tracks))) - accepted.keys()
        plan = plan_replacement(transaction, stored, tracks, rejected_indices, deletes_unmatched, self._frame_rate)
        drafts = [
            _mark_motionless(build_replacement(old, accepted[index]), accepted[index].is_motionless, chunk)
            for index, old in plan.replaced.items()
        ]
        replaced_ids = sighting_writes.replace_sightings(transaction, drafts)
        self._outcome.replaced += len(replaced_ids)
        self._outcome.added += sum(self._count_once(accepted[index].track_id) for index in plan.added)
        self._store_tracklets(transaction, source, [(accepted[index], None) for index in plan.added], chunk)
        self._outcome.removed += sighting_writes.delete_all_sightings(transaction, plan.deleted_ids)
        self._outcome.motionless += len(fixed_objects.remove_fixed_objects(transaction, replaced_ids))
        self._extend_tombstones(transaction)

    def _validate_source(self, transaction: Transaction) -> SourceStatus:
        status = sources.find_status(transaction, self._status.id)
        was_active = self._source or self._status.state == SourceState.ACTIVE
        if (
            not status
            or status.content_hash != self._status.content_hash
            or (status.is_deleted and (was_active or not self._status.is_deleted))
        ):
            name = self._source.path if self._source else "the source"
            raise SourceDeleted(f"{name}: was forgotten, has expired, or has grown, while it was indexed")
        if self._had_tracks is None:
            self._had_tracks = bool(sightings.list_ids_by_sources(transaction, [status.id], 1))
        return status

    def _update_source(
        self, transaction: Transaction, status: SourceStatus, chunk: EmbeddedChunk, accepted: Sequence[EmbeddedTracklet]
    ) -> Source | None:
        """Return the source if it is active afterwards."""
        values = self._origin_values | ({"resume_frame": chunk.resume_frame} if chunk.resume_frame else {})
        if chunk.frame_size and chunk.frame_size != status.frame_size:
            values |= sources.build_size_values(chunk.frame_size)
        if status.state != SourceState.ACTIVE and (accepted or not self._was_deleted):
            values |= self._build_source_values(transaction)
        if accepted and status.kind != SourceKind.LIVE:
            ends = [(t.crops[index].frame or 0, t.frame_fingerprints[index]) for t in accepted for index in (0, -1)]
            values["frame_fingerprints"] = merge_fingerprints(status.frame_fingerprints, ends)
        if values:
            sources.update_source(transaction, status.id, **values)
        self._source = sources.find_source(transaction, status.id)
        return self._source

    def finish(self, transaction: Transaction) -> None:
        """Mark the source as completely indexed."""
        values: dict[str, Any] = {"resume_frame": None}
        self._extend_tombstones(transaction)
        if self._restores_tracks:
            tombstones.delete_tombstones(transaction, self._status.id)
            values["is_sealed"] = False
        elif self._restore:
            values["erased_frame_count"] = 0
            if (status := sources.find_status(transaction, self._status.id)) and status.is_deleted and not self._source:
                values |= self._build_source_values(transaction)
        sources.update_source(transaction, self._status.id, **values)

    @property
    def is_empty(self) -> bool:
        """Whether the source has no track, neither new nor stored nor erased."""
        return not (self._counted_track_ids or self._had_tracks)

    def get_sighting_id(self, track_id: int) -> int | None:
        return self._sighting_ids.get(track_id)

    def _build_deduplicator(self, transaction: Transaction, tracks: Sequence[BoxRows]) -> TrackDeduplicator:
        """It knows the erased tracks, and the stored ones that this writer did not create."""
        if not tracks:
            return TrackDeduplicator([], self._frame_rate)
        source_id = self._status.id
        frames = min(int(rows["frame"][0]) for rows in tracks), max(int(rows["frame"][-1]) for rows in tracks)
        erased = {} if self._restores_tracks else tombstones.read_tombstones(transaction, source_id, frames)
        known_tracks = [KnownTrack(tombstone_id, rows, True) for tombstone_id, rows in erased.items()]
        stored_ids = set(sightings.list_ids_by_frames(transaction, source_id, *frames)) - self._created_ids
        previous_boxes, self._box_cache = self._box_cache, {}
        for sighting in sightings.list_sightings(transaction, stored_ids):
            key = sighting.id, sighting.revision
            with suppress(ConcurrentDeletion):
                rows = (
                    previous_boxes[key]
                    if key in previous_boxes
                    else read_source_boxes(transaction, sighting, source_id)
                )
                self._box_cache[key] = rows
                known_tracks.append(KnownTrack(sighting.id, rows, False))
        return TrackDeduplicator(known_tracks, self._frame_rate)

    def _is_accepted(self, rows: BoxRows, match: TrackMatch) -> bool:
        """Return whether a track is new, or longer than it was. One that is neither is counted."""
        if self._is_forgotten(rows, match):
            return False
        track_id, stored = int(rows["track"][0]), match.stored
        if stored and (track_id == UNTRACKED or rows["frame"][-1] <= stored.rows["frame"][-1]):
            self._outcome.known += self._count_once(track_id)
            return False
        return True

    def _is_forgotten(self, rows: BoxRows, match: TrackMatch) -> bool:
        """Return whether a track was erased or has expired. It is then counted, and its tombstone is extended."""
        track_id, (erased, stored, _) = int(rows["track"][0]), match
        is_sealed_out = self._status.is_sealed and not (stored or self._restores_tracks)
        if erased or is_sealed_out or rows["frame"][0] <= self._barred_frame_count:
            self._outcome.forgotten += self._count_once(track_id)
            if erased and rows["frame"][-1] > self._extended_tombstones.get(erased.id, erased.rows)["frame"][-1]:
                self._extended_tombstones[erased.id] = join_rows(erased.rows, rows)
            return True
        return False

    def _count_once(self, track_id: int) -> int:
        """Return 1 the first time that a track is counted, and 0 after that."""
        is_first = track_id == UNTRACKED or track_id not in self._counted_track_ids
        self._counted_track_ids.add(track_id)
        return int(is_first)

    def _extend_tombstones(self, transaction: Transaction) -> None:
        while self._extended_tombstones:
            tombstones.extend_tombstone(transaction, *self._extended_tombstones.popitem())

    def _accept_tracklet(
        self, tracklet: EmbeddedTracklet, deduplicator: TrackDeduplicator
    ) -> tuple[EmbeddedTracklet, int | None] | None:
        """Return it without crops of an erased person, and the sighting that it extends. None if it adds nothing."""
        rows, track_id = cast(BoxRows, tracklet.rows), tracklet.track_id
        if not self._is_accepted(rows, match := deduplicator.match_track(rows)):
            return None
        if not (visible := self._drop_erased_crops(tracklet, match)):
            return None
        self._outcome.added += self._count_once(track_id)
        if match.stored and track_id not in self._sighting_ids and match.stored.id not in self._sighting_ids.values():
            self._sighting_ids[track_id] = match.stored.id
        return visible, self._sighting_ids.get(track_id)

    def _drop_erased_crops(self, tracklet: EmbeddedTracklet, match: TrackMatch) -> EmbeddedTracklet | None:
        """Return None, and count the track as forgotten, if every crop shows an erased person."""
        if not (kept := [index for index, crop in enumerate(tracklet.crops) if crop.frame not in match.erased_frames]):
            self._outcome.forgotten += self._count_once(tracklet.track_id)
            return None
        crops, fingerprints = [tracklet.crops[i] for i in kept], [tracklet.frame_fingerprints[i] for i in kept]
        return tracklet._replace(crops=crops, vectors=tracklet.vectors[kept], frame_fingerprints=fingerprints)

    def _count_fixed_object(self, track_id: int, is_fixed: bool) -> None:
        """Move a track between the outcome's `added` and `motionless`."""
        change = is_fixed - (track_id in self._fixed_track_ids)
        self._outcome.motionless += change
        self._outcome.added -= change
        (self._fixed_track_ids.add if is_fixed else self._fixed_track_ids.discard)(track_id)

    def _store_tracklets(
        self,
        transaction: Transaction,
        source: Source,
        accepted: Sequence[tuple[EmbeddedTracklet, int | None]],
        chunk: EmbeddedChunk,
    ) -> None:
        stored = {s.id: s for s in sightings.list_sightings(transaction, filter(None, (pair[1] for pair in accepted)))}
        drafts, run_track_ids, new_track_ids = [], [], set[int]()
        for tracklet, sighting_id in accepted:
            if old := stored.get(sighting_id or 0):
                if cast(BoxRows, tracklet.rows)["frame"][-1] < old.segments[-1].frames[1]:  # another writer is ahead
                    continue
                get_earlier_vector = partial(self._get_earlier_vector, transaction, old, tracklet, chunk.model_name)
                draft = build_extension(old, sightings.read_blob(transaction, old), tracklet, get_earlier_vector)
            elif tracklet.is_motionless and fixed_objects.is_fixed_object(
                transaction,
                source.camera_id,
                fixed_objects.Appearance.from_crops(tracklet.crops, cast(FrameSize, chunk.frame_size)),
            ):
                self._count_fixed_object(tracklet.track_id, True)
                continue
            else:
                self._count_fixed_object(tracklet.track_id, False)
                track_id = self._assign_track_id(transaction, source, tracklet.track_id, new_track_ids)
                draft = build_draft(source, tracklet, track_id)
            # A resumed tracker has not seen the stored part, which may have moved.
            has_moved = old and not old.is_motionless and old.seconds[0] < tracklet.time_span[0]
            drafts.append(_mark_motionless(draft, tracklet.is_motionless and not has_moved, chunk))
            run_track_ids.append(tracklet.track_id)
        sighting_ids = sighting_writes.store_sightings(transaction, drafts)
        for track_id, sighting_id, draft in zip(run_track_ids, sighting_ids, drafts, strict=True):
            if not draft.replaces:
                self._created_ids.add(sighting_id)
            if track_id != UNTRACKED:
                self._sighting_ids[track_id] = sighting_id
        track_by_sighting = dict(zip(sighting_ids, run_track_ids, strict=True))
        new_motionless_ids = [
            sighting_id
            for sighting_id, draft in zip(sighting_ids, drafts, strict=True)
            if draft.motionless_cell is not None and not (draft.replaces and draft.replaces.is_motionless)
        ]
        for sighting_id in fixed_objects.remove_fixed_objects(transaction, new_motionless_ids):
            if sighting_id in track_by_sighting:
                self._count_fixed_object(track_by_sighting[sighting_id], True)
            else:
                self._outcome.motionless += 1

    def _assign_track_id(self, transaction: Transaction, source: Source, track_id: int, new_track_ids: set[int]) -> int:
        """Return the id of a new track in the gallery, and add it to `new_track_ids`."""
        if track_id == UNTRACKED:
            return track_id
        stored_id, has_user_ids = track_id, self._max_user_track_id is not None
        is_taken = track_id in new_track_ids or sightings.list_ids_by_track(transaction, source.id, track_id)
        if is_taken or (self._had_tracks and not has_user_ids):
            stored_id = 1 + max(
                sightings.get_max_track_id(transaction, source.id), self._max_user_track_id or 0, *new_track_ids
            )
            if has_user_ids:
                message = "%s: the gallery already has a different track %d of it, so the new one gets the id %d"
                log.warning(message, source.path, track_id, stored_id)
        new_track_ids.add(stored_id)
        return stored_id

    def _get_earlier_vector(
        self, transaction: Transaction, old: Sighting, tracklet: EmbeddedTracklet, model_name: str
    ) -> FloatArray:
        """Return the embedding that `old` had before this tracklet first extended it."""
        key = old.id, int(cast(BoxRows, tracklet.rows)["frame"][0]), model_name
        if key not in self._earlier_vectors:
            (self._earlier_vectors[key],) = embeddings.read_vectors(
                transaction, models.get_active_model(transaction), [old.id]
            )
        return self._earlier_vectors[key]


def _mark_motionless(draft: SightingDraft, is_motionless: bool, chunk: EmbeddedChunk) -> SightingDraft:
    if not is_motionless:
        return draft
    return draft._replace(
        motionless_cell=fixed_objects.compute_cell(draft.blob.crops, cast(FrameSize, chunk.frame_size))
    )
