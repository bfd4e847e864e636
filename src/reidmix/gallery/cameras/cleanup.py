"""Applying new regions to stored sightings and uploads. The work is queued, so any later run can finish it."""

from collections import Counter
from contextlib import suppress
from enum import Enum, auto
from itertools import batched
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from reidmix.errors import InputError
from reidmix.files import lock_directory
from reidmix.gallery.cameras.fixed_objects import compute_cell
from reidmix.gallery.cameras.redaction import Redactor, trim_time_span
from reidmix.gallery.cameras.upload_masking import mask_uploads
from reidmix.gallery.export.clips import ClipRenderer
from reidmix.gallery.indexing.discovery import may_be_scene
from reidmix.gallery.indexing.signatures import find_content_hash
from reidmix.gallery.model_cache import ModelCache
from reidmix.locks import LockWaitAborted, is_aborted
from reidmix.media.images import read_image
from reidmix.media.regions import CameraRegions, Polygon
from reidmix.progress import Progress, log
from reidmix.storage.blobs import Blob
from reidmix.storage.database import Database, Transaction
from reidmix.storage.records import ConcurrentDeletion, FrameSize, Sighting, Source
from reidmix.storage.repositories import models, owned_files, regions, sighting_writes, sightings, sources
from reidmix.storage.repositories.sighting_writes import SightingDraft

BATCH_SIZE = 32  # sightings in one transaction
_LOCK_NAME = ".redaction.lock"  # held while the queue is processed


class CleanupCounts(NamedTuple):
    """Counts of stored sightings."""

    deleted: int = 0
    unverifiable: int = 0  # of the deleted: their frame size is unknown, or their blob is damaged
    redacted: int = 0


class _Action(Enum):
    KEEP = auto()
    REDACT = auto()
    DELETE = auto()
    DELETE_UNVERIFIABLE = auto()


def count_affected_sightings(
    database: Database, camera_id: int, camera_regions: CameraRegions, new_masks: tuple[Polygon, ...]
) -> CleanupCounts:
    """Return what the regions would do to the camera's stored sightings. Nothing is written."""
    with database.read() as transaction:
        sighting_ids = sightings.list_ids_by_camera(transaction, camera_id)
    planner, actions = _Planner(database), Counter[_Action]()
    with Progress("Checking sightings", len(sighting_ids)) as progress:
        for batch_ids in batched(sighting_ids, BATCH_SIZE, strict=False):
            with database.read() as transaction:
                for sighting in sightings.list_sightings(transaction, batch_ids):
                    with suppress(ConcurrentDeletion):
                        blob = _read_blob(transaction, sighting)
                        actions[planner.choose_action(sighting.source, blob, camera_regions, new_masks)[0]] += 1
            progress.advance(len(batch_ids))
    return _summarize_actions(actions)


def finish_cleanup(database: Database, model_cache: ModelCache) -> CleanupCounts:
    """Process the queue until it is empty. This waits for another process that is doing so."""
    if not _has_pending_work(database):
        return CleanupCounts()
    with lock_directory(database.directory, lambda: None, name=_LOCK_NAME):
        return _process_queue(database, model_cache)


def resume_cleanup(database: Database, model_cache: ModelCache) -> None:
    """Finish what a killed process left. A running cleanup, or a read-only gallery, is left alone."""
    if not (database.exists() and _has_pending_work(database)):
        return
    if not database.is_writable():
        log.warning("%s: a camera's regions are not fully applied, and the gallery is read-only", database.directory)
        return
    with suppress(Timeout), FileLock(database.directory / _LOCK_NAME, timeout=0):
        log.info("%s: applying camera regions to stored footage", database.directory)
        _process_queue(database, model_cache)


def _has_pending_work(database: Database) -> bool:
    with database.read() as transaction:
        return regions.has_pending_redactions(transaction) or bool(owned_files.find_unmasked_upload(transaction))


def _process_queue(database: Database, model_cache: ModelCache) -> CleanupCounts:
    with database.read() as transaction:
        total = regions.count_pending_sightings(transaction)
    planner, actions = _Planner(database), Counter[_Action]()
    with Progress("Applying regions", total) as progress:
        while (batch_actions := _process_batch(database, model_cache, planner)) is not None:
            actions.update(batch_actions)
            if amount := min(len(batch_actions), total - progress.completed):
                progress.advance(amount)
            if is_aborted(database.directory):
                raise LockWaitAborted(database.directory)
            database.yield_lock()
    mask_uploads(database)
    return _summarize_actions(actions)


def _summarize_actions(actions: Counter[_Action]) -> CleanupCounts:
    unverifiable_count = actions[_Action.DELETE_UNVERIFIABLE]
    return CleanupCounts(actions[_Action.DELETE] + unverifiable_count, unverifiable_count, actions[_Action.REDACT])


def _process_batch(database: Database, model_cache: ModelCache, planner: _Planner) -> list[_Action] | None:
    """Return None if the queue is empty. A sighting that changes meanwhile stays in the queue."""
    with database.write() as transaction:  # under the lock, each blob has the revision of its row
        if not (pending := regions.list_pending_redactions(transaction, BATCH_SIZE)):
            return None
        model, stored = models.get_active_model(transaction), sightings.list_sightings(transaction, pending)
        blobs = [_read_blob(transaction, sighting) for sighting in stored]
        regions_by_camera = {
            key: regions.list_regions(transaction, key) for key in {s.source.camera_id for s in stored}
        }
    actions, drafts = dict[int, _Action](), dict[int, SightingDraft]()
    for sighting, blob in zip(stored, blobs, strict=True):
        own_regions = regions_by_camera[sighting.source.camera_id]
        new_masks = regions.group_regions([r for r in own_regions if r.id in pending[sighting.id]]).privacy_masks
        action, redactor = planner.choose_action(sighting.source, blob, regions.group_regions(own_regions), new_masks)
        actions[sighting.id] = action
        if action is _Action.REDACT and redactor and blob:
            draft = _build_redacted_draft(sighting, blob, redactor)
            vectors = model_cache.get_stored_encoder(model).embed([crop.jpeg for crop in draft.blob.crops])
            drafts[sighting.id] = draft._replace(vector=vectors.mean(0))

    with database.write() as transaction:
        if models.get_active_model(transaction).id != model.id or any(
            regions.list_regions(transaction, key) != value for key, value in regions_by_camera.items()
        ):
            return []
        versions = {(sighting.id, sighting.revision, sighting.source) for sighting in stored}
        current = sightings.list_sightings(transaction, pending)
        actions = {s.id: actions[s.id] for s in current if (s.id, s.revision, s.source) in versions}
        sighting_writes.replace_sightings(transaction, [draft for key, draft in drafts.items() if key in actions])
        deleted_ids = [key for key, action in actions.items() if action not in (_Action.KEEP, _Action.REDACT)]
        sighting_writes.delete_sightings(transaction, deleted_ids)
    # A new blob replaces the old one after the commit. So a kill before that must leave the sighting in the queue.
    with database.write() as transaction:
        regions.delete_pending_redactions(transaction, {key: pending[key] for key in actions})
        planner.store_frame_sizes(transaction)
    return list(actions.values())


def _read_blob(transaction: Transaction, sighting: Sighting) -> Blob | None:
    with suppress(sightings.DamagedBlob):
        return sightings.read_blob(transaction, sighting)
    return None


def _build_redacted_draft(sighting: Sighting, blob: Blob, redactor: Redactor) -> SightingDraft:
    """The caller sets its vector."""
    redacted = redactor.redact_blob(blob)
    segments = [
        segment._replace(
            frames=(int(kept_rows["frame"][0]), int(kept_rows["frame"][-1])),
            seconds=trim_time_span(segment.seconds, rows, kept_rows),
        )
        for segment, rows, kept_rows in zip(sighting.segments, blob.segment_boxes, redacted.segment_boxes, strict=False)
    ]
    cell = compute_cell(redacted.crops, redactor.frame_size) if sighting.is_motionless else None
    return SightingDraft(0, segments or sighting.segments, redacted, np.empty(0, np.float32), sighting, cell)


class _Planner:
    """Decides what regions do to a sighting. A frame size that is not stored is read from the source's file."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._frame_sizes: dict[int, FrameSize | None] = {}  # by source id
        self._unstored_sizes: dict[int, FrameSize] = {}

    def choose_action(
        self, source: Source, blob: Blob | None, camera_regions: CameraRegions, new_masks: tuple[Polygon, ...]
    ) -> tuple[_Action, Redactor | None]:
        if source.id not in self._frame_sizes:
            self._frame_sizes[source.id] = self._find_frame_size(source)
        size = self._frame_sizes[source.id]
        if blob and not source.is_video and blob.crops[0].box is None and not (size and may_be_scene(size)):
            return _Action.KEEP, None  # a crop of one person has no position in the frame
        if not (blob and size):
            return _Action.DELETE_UNVERIFIABLE if new_masks else _Action.KEEP, None
        if (redactor := Redactor(camera_regions, new_masks, size)).is_excluded(blob):
            return _Action.DELETE, None
        return _Action.REDACT if redactor.needs_redaction(blob) else _Action.KEEP, redactor

    def store_frame_sizes(self, transaction: Transaction) -> None:
        while self._unstored_sizes:
            source_id, size = self._unstored_sizes.popitem()
            sources.update_source(transaction, source_id, **sources.build_size_values(size))

    def _find_frame_size(self, source: Source) -> FrameSize | None:
        with self._database.read() as transaction:
            if (status := sources.find_status(transaction, source.id)) and status.frame_size:
                return status.frame_size
            if not source.is_video and find_content_hash(transaction, source.path) == source.content_hash:
                with suppress(InputError):
                    self._unstored_sizes[source.id] = FrameSize(*read_image(source.path).size)
        if source.is_video and (video := ClipRenderer(self._database, None).open_video(source)):
            self._unstored_sizes[source.id] = FrameSize(video.width, video.height)
        return self._unstored_sizes.get(source.id)
