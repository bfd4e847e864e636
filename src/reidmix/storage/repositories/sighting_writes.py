"""Inserting, extending and deleting sightings, together with their blobs, embeddings and derived totals."""

import time
from collections.abc import Sequence
from datetime import datetime
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import bindparam, func, select

from reidmix.matching.similarity import FloatArray
from reidmix.storage import blobs
from reidmix.storage.blobs import Blob
from reidmix.storage.database import Transaction
from reidmix.storage.file_journal import JournalEntry, append_entries
from reidmix.storage.private_files import sync_paths
from reidmix.storage.records import Segment, Sighting, SightingKind, Source
from reidmix.storage.repositories import cameras, embeddings, models, regions, state, summaries
from reidmix.storage.repositories import sightings as sighting_reads
from reidmix.storage.repositories import sources as source_repository
from reidmix.storage.reserve import restore_reserve
from reidmix.storage.schema import segments, sightings, sources

DELETION_BATCH_SIZE = 128  # sightings or sources in one transaction; its log must fit the reserve


class SightingDraft(NamedTuple):
    sort_key: int
    segments: Sequence[Segment]  # of one camera, in order of time; several must all be dated
    blob: Blob
    vector: FloatArray  # the mean of its crops' unit vectors
    replaces: Sighting | None = None  # the stored sighting that this extends
    motionless_cell: int | None = None  # the grid cell of its box, if it is motionless


def store_sightings(transaction: Transaction, drafts: Sequence[SightingDraft]) -> list[int]:
    """Insert or replace each of `drafts`, and return their ids."""
    if not drafts:
        return []
    restore_reserve(transaction.directory, transaction.permissions)
    model, counters, now = models.get_active_model(transaction), state.get_counters(transaction), time.time()
    last_id, rows, contents = counters.last_sighting_id, [], []
    for draft in drafts:
        contents.append(content := blobs.encode_blob(draft.blob))
        row = _build_row(draft, now)
        row["size_bytes"] = blobs.round_to_blocks(len(content)) + model.embedding_files.record_bytes
        if old := draft.replaces:
            row |= {"id": old.id, "revision": old.revision + 1, "blob_directory": old.blob_directory}
        else:
            directory = blobs.format_blob_directory(row["camera_id"], row["start_time"] or now)
            row |= {
                "id": (last_id := last_id + 1),
                "revision": 0,
                "blob_directory": directory,
                "sort_key": draft.sort_key,
            }
        rows.append(row)
    sighting_ids = [row["id"] for row in rows]

    entries = [JournalEntry(row["id"], row["blob_directory"], row["revision"]) for row in rows]
    append_entries(transaction.directory, entries, transaction.permissions)
    paths = embeddings.write_vectors(transaction, model, sighting_ids, np.stack([draft.vector for draft in drafts]))
    sync_paths([*paths, *_write_blobs(transaction, entries, contents)])

    replaced_bytes = _replace_rows(transaction, [row for row in rows if row["revision"]])
    transaction.execute_many(sightings.insert(), [row for row in rows if not row["revision"]])
    _insert_segments(transaction, rows, drafts)
    state.log_changes(transaction, sighting_ids)
    durations = [row["end_time"] - row["start_time"] for row in rows if row["start_time"] is not None]
    counters = state.Counters(
        last_sighting_id=last_id,
        sighting_count=counters.sighting_count + last_id - counters.last_sighting_id,
        sighting_bytes=counters.sighting_bytes + sum(row["size_bytes"] for row in rows) - replaced_bytes,
        max_duration=max([counters.max_duration, *durations]),
    )
    state.set_counters(transaction, counters)
    summaries.refresh_extended(transaction, [draft.replaces for draft in drafts if draft.replaces])
    return sighting_ids


def replace_sightings(transaction: Transaction, drafts: Sequence[SightingDraft]) -> list[int]:
    """As `store_sightings`, for any number of `drafts`, which may be shorter than the sightings that they replace."""
    sighting_ids = []
    for batch in batched(drafts, DELETION_BATCH_SIZE, strict=False):
        with summaries.track_changes(transaction, [draft.replaces.id for draft in batch if draft.replaces]):
            sighting_ids += store_sightings(transaction, batch)
    return sighting_ids


def _build_row(draft: SightingDraft, now: float) -> dict[str, Any]:
    first, last = draft.segments[0], draft.segments[-1]
    kind = SightingKind.IMAGE
    if first.source.is_video:
        kind = SightingKind.BOX if first.track is None else SightingKind.TRACK
    end_time = None if last.source.start is None else last.source.start + last.seconds[1]
    return {
        "kind": kind,
        "camera_id": first.source.camera_id,
        "start_time": None if first.source.start is None else first.source.start + first.seconds[0],
        "end_time": end_time,
        "retention_time": now if end_time is None else end_time,
        "crop_count": len(draft.blob.crops),
        "motionless_cell": draft.motionless_cell,
    }


def _write_blobs(transaction: Transaction, entries: Sequence[JournalEntry], contents: Sequence[bytes]) -> list[Path]:
    paths = []
    for entry, content in zip(entries, contents, strict=True):
        path = blobs.get_blob_path(transaction.directory, entry.blob_directory, entry.sighting_id)
        path = blobs.get_replacement_path(path) if entry.revision else path
        blobs.write_blob(path, content, transaction.permissions)
        paths += [path, path.parent]
    return paths


def _replace_rows(transaction: Transaction, rows: list[dict[str, Any]]) -> int:
    """Update the sightings of `rows`, delete their segments, and return their previous size in bytes."""
    if not (ids := [row["id"] for row in rows]):
        return 0
    previous_bytes = transaction.fetch_scalar(select(func.sum(sightings.c.size_bytes)).where(sightings.c.id.in_(ids)))
    values = [{"sighting_id" if name == "id" else name: value for name, value in row.items()} for row in rows]
    transaction.execute_many(sightings.update().where(sightings.c.id == bindparam("sighting_id")), values)
    transaction.execute(segments.delete().where(segments.c.sighting_id.in_(ids)))
    embeddings.unstage_vectors(transaction, ids)
    return previous_bytes


def _insert_segments(transaction: Transaction, rows: list[dict[str, Any]], drafts: Sequence[SightingDraft]) -> None:
    """Also postpone each source's expiry until that of its sightings."""
    segment_rows, retention_times = [], dict[int, float]()
    for row, draft in zip(rows, drafts, strict=True):
        for position, (source, track, frames, seconds) in enumerate(draft.segments):
            values = (row["id"], position, source.id, track, *frames, *seconds)
            segment_rows.append(dict(zip(segments.c.keys(), values, strict=True)))
            retention_times[source.id] = max(row["retention_time"], retention_times.get(source.id, -np.inf))
    transaction.execute_many(segments.insert(), segment_rows)
    is_earlier = (sources.c.id == bindparam("source_id")) & (sources.c.retention_time < bindparam("time"))
    transaction.execute_many(
        sources.update().where(is_earlier).values(retention_time=bindparam("time")),
        [{"source_id": source_id, "time": value} for source_id, value in retention_times.items()],
    )


def delete_sightings(transaction: Transaction, sighting_ids: Sequence[int]) -> int:
    """Delete at most `DELETION_BATCH_SIZE` sightings, and return how many existed. Their files go after the commit."""
    is_selected = sightings.c.id.in_(sighting_ids)
    if not (
        rows := transaction.fetch_rows(select(*sightings.c["id", "blob_directory", "size_bytes"]).where(is_selected))
    ):
        return 0
    entries = [JournalEntry(row.id, row.blob_directory, None) for row in rows]
    append_entries(transaction.directory, entries, transaction.permissions)
    with summaries.track_changes(transaction, sighting_ids):
        transaction.execute(sightings.delete().where(is_selected))
    state.log_changes(transaction, [row.id for row in rows])
    counters = state.get_counters(transaction)
    count, size = counters.sighting_count - len(rows), counters.sighting_bytes - sum(row.size_bytes for row in rows)
    state.set_counters(transaction, counters._replace(sighting_count=count, sighting_bytes=size))
    return len(rows)


def delete_all_sightings(transaction: Transaction, sighting_ids: Sequence[int]) -> int:
    """As `delete_sightings`, for any number of them. It may fail on a full disk."""
    batches = batched(sighting_ids, DELETION_BATCH_SIZE, strict=False)
    return sum(delete_sightings(transaction, batch) for batch in batches)


def update_source_metadata(
    transaction: Transaction, source: Source, camera: str | None, start: datetime | None
) -> None:
    """Set the camera and the start of `source` and of its sightings. None keeps a value."""
    values = source_repository.build_start_values(start) if start else {}
    values["camera_id"] = cameras.get_or_create_camera_id(transaction, camera) if camera else source.camera_id
    if (
        values.items()
        <= {"start_time": source.start, "utc_offset": source.utc_offset, "camera_id": source.camera_id}.items()
    ):
        return
    sighting_ids = sighting_reads.list_ids_by_sources(transaction, [source.id])
    with summaries.track_changes(transaction, sighting_ids):
        source_repository.update_source(transaction, source.id, **values)
        rows = []
        for sighting in sighting_reads.list_sightings(transaction, sighting_ids):
            row = _build_row(SightingDraft(0, sighting.segments, Blob(()), np.empty(0, np.float32)), 0)
            names = ["camera_id", "start_time", "end_time", "retention_time"] if start else ["camera_id"]
            rows.append({"sighting_id": sighting.id} | {name: row[name] for name in names})
        transaction.execute_many(sightings.update().where(sightings.c.id == bindparam("sighting_id")), rows)
        if start:
            retention_time = max([start.timestamp(), *(row["retention_time"] for row in rows)])
            source_repository.update_source(transaction, source.id, retention_time=retention_time)
            counters, durations = state.get_counters(transaction), (row["end_time"] - row["start_time"] for row in rows)
            state.set_counters(transaction, counters._replace(max_duration=max([counters.max_duration, *durations])))
    if values["camera_id"] != source.camera_id:
        regions.record_camera_change(transaction, source, values["camera_id"])
    cameras.delete_unused_cameras(transaction, [source.camera_id])
    state.increment_epoch(transaction)
