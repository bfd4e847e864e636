"""Carrying out an erasure. It is stored as a job first, and then deletes in batches, so any later run can finish it.

Blobs are unlinked and embeddings are overwritten in place, so nothing is copied. Input files are not modified.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import batched

import numpy as np
from filelock import FileLock, Timeout

from reidmix.errors import InputError
from reidmix.files import lock_directory
from reidmix.gallery import uploads
from reidmix.gallery.audit import append_audit_entry
from reidmix.gallery.erasure.request import ErasureRequest
from reidmix.gallery.erasure.selection import Selection
from reidmix.media.box_table import BOX_ROW_DTYPE, UNTRACKED
from reidmix.progress import log
from reidmix.storage.database import Database, Transaction
from reidmix.storage.records import Sighting
from reidmix.storage.repositories import jobs, sighting_writes, sightings, sources, tombstones
from reidmix.storage.repositories.jobs import Job, JobKind, JobState
from reidmix.storage.repositories.sighting_writes import DELETION_BATCH_SIZE

_LOCK_NAME = ".erasure.lock"  # held while an erasure runs, so that an interrupted one can be told from it


def erase_selection(database: Database, request: ErasureRequest, selection: Selection, client: str) -> None:
    """Write the audit entry, store the job, and finish every unfinished erasure."""
    with lock_directory(database.directory, lambda: None, name=_LOCK_NAME):
        if not selection.is_empty:
            with database.read() as transaction:
                upload_ids = uploads.find_unattached_ids(
                    transaction, [source for source in selection.sources if source.is_video]
                )
                if request.cameras and not request.cutoff:
                    upload_ids += uploads.list_queued_ids(transaction, request.cameras)
            parameters = {
                "source_ids": [source.id for source in selection.sources],
                "sighting_ids": [sighting.id for sighting in selection.sightings],
                "upload_ids": upload_ids,
                "remaining": [(match.sighting.id, match.probability) for match in selection.remaining],
            }

            def insert_job() -> None:
                with database.write() as transaction:
                    jobs.insert_job(transaction, JobKind.ERASURE, parameters, request.compute_key())

            with database.lock():
                _audit_erasure(database, request, selection, client)
                database.run_with_reserve(insert_job)
        _finish_erasures(database, client)


def resume_erasures(database: Database) -> None:
    """Finish the erasures whose process was killed. One that is running, or a read-only gallery, is left alone."""
    if not database.exists():
        return
    with database.read() as transaction:
        if not jobs.list_unfinished_jobs(transaction, [JobKind.ERASURE]):
            return
    if not database.is_writable():
        log.warning("%s: an erasure is unfinished, and the gallery is read-only", database.directory)
        return
    with suppress(Timeout), FileLock(database.directory / _LOCK_NAME, timeout=0):
        log.warning("%s: finishing an erasure that was interrupted", database.directory)
        _finish_erasures(database, "resumed")


def _finish_erasures(database: Database, client: str) -> None:
    with database.read() as transaction:
        unfinished_jobs = jobs.list_unfinished_jobs(transaction, [JobKind.ERASURE])
    for job in unfinished_jobs:
        for source_ids in batched(job.parameters["source_ids"], DELETION_BATCH_SIZE, strict=False):
            while not database.run_with_reserve(partial(_erase_sources, database, source_ids)):
                database.yield_lock()
            database.yield_lock()
        for sighting_ids in batched(job.parameters["sighting_ids"], DELETION_BATCH_SIZE, strict=False):
            database.run_with_reserve(partial(_erase_sightings, database, sighting_ids))
            database.yield_lock()
        database.run_with_reserve(partial(_delete_queued_uploads, database, job))
        database.run_with_reserve(database.truncate_log)
        database.run_with_reserve(partial(append_audit_entry, database.directory, "forget finished", client))
        database.run_with_reserve(partial(_finish_job, database, job))


def _erase_sources(database: Database, source_ids: Sequence[int]) -> bool:
    """Delete one batch of their sightings. Once none is left, erase the sources too, and return True."""
    with database.write() as transaction:
        sighting_ids = sightings.list_ids_by_sources(transaction, source_ids, DELETION_BATCH_SIZE + 1)
        for sighting in sightings.list_sightings(transaction, sighting_ids[:DELETION_BATCH_SIZE]):
            _insert_tombstones(transaction, sighting, source_ids)
        sighting_writes.delete_sightings(transaction, sighting_ids[:DELETION_BATCH_SIZE])
        if len(sighting_ids) > DELETION_BATCH_SIZE:
            return False
        erased_sources = sources.list_sources(transaction, source_ids)
        uploads.delete_uploads(transaction, uploads.list_attached_ids(transaction, erased_sources))
        sources.mark_erased(transaction, erased_sources)
    return True


def _erase_sightings(database: Database, sighting_ids: Sequence[int]) -> None:
    with database.write() as transaction:
        for sighting in sightings.list_sightings(transaction, sighting_ids):
            _insert_tombstones(transaction, sighting, ())
        sighting_writes.delete_sightings(transaction, sighting_ids)


def _insert_tombstones(transaction: Transaction, sighting: Sighting, erased_source_ids: Sequence[int]) -> None:
    """Keep the boxes of each segment whose source stays. A photo counts as frame 1."""
    if all(segment.source.id in erased_source_ids for segment in sighting.segments):
        return
    with suppress(sightings.DamagedBlob):  # it must still be possible to delete
        blob = sightings.read_blob(transaction, sighting)
        photo_boxes = [np.array([(1, UNTRACKED, crop.box, 1, 1)], BOX_ROW_DTYPE) for crop in blob.crops[:1] if crop.box]
        for segment, rows in zip(sighting.segments, blob.segment_boxes or photo_boxes, strict=False):
            if segment.source.id not in erased_source_ids:
                tombstones.insert_tombstone(transaction, segment, rows)


def _delete_queued_uploads(database: Database, job: Job) -> None:
    """This transaction also removes the files that a killed run left behind."""
    with database.write() as transaction:
        uploads.delete_uploads(transaction, job.parameters.get("upload_ids", ()))


def _finish_job(database: Database, job: Job) -> None:
    """The request's key is kept only if a repeat must list the remaining matches again."""
    parameters = {"source_ids": [], "sighting_ids": [], "remaining": job.parameters["remaining"]}
    with database.write() as transaction:
        request_key = job.request_key if parameters["remaining"] else None
        jobs.update_job(transaction, job.id, JobState.DONE, parameters=parameters, request_key=request_key)


def _audit_erasure(database: Database, request: ErasureRequest, selection: Selection, client: str) -> None:
    fields = {
        "people": list(request.people),
        "tracks": [track for track in request.tracks if isinstance(track, int)],
        "cameras": list(request.cameras),
        "before": None if request.before is None else str(request.before),
        "videos": [source.id for source in selection.sources if source.is_video],
        "images": [source.id for source in selection.sources if not source.is_video],
        "sightings": [sighting.id for sighting in selection.sightings],
        "remaining": [match.sighting.id for match in selection.remaining],
    }
    given_fields = {name: value for name, value in fields.items() if value}
    try:
        database.run_with_reserve(
            partial(
                append_audit_entry, database.directory, "forget", client, **given_fields, pictures=selection.pictures
            )
        )
    except OSError as error:
        raise InputError(
            f"{error.filename}: {error.strerror}; an erasure is audited first, so nothing was deleted"
        ) from error
