"""Sources: videos, images and live segments. A source is identified by the hash of its content."""

import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam, exists, func, select, union

from reidmix.errors import NotFound
from reidmix.storage.database import MAX_BOUND_IDS, Transaction, split_ids
from reidmix.storage.records import DetectorChoice, FrameSize, Source, SourceKind, SourceState, SourceStatus
from reidmix.storage.repositories import cameras as camera_repository
from reidmix.storage.schema import cameras, segments, source_copies, sources, tombstones

SOURCE_COLUMNS = (
    *sources.c["id", "kind", "content_hash", "path", "camera_id"],
    cameras.c.name,
    *sources.c["start_time", "utc_offset"],
)
# This tests the path, since a test of `state` would tempt SQLite to scan that column's index.
_ACTIVE = select(*SOURCE_COLUMNS).select_from(sources.outerjoin(cameras)).where(func.length(sources.c.path) > 0)
_STATUS = select(*sources.c[SourceStatus._fields])
_IS_VIDEO_FILE = (sources.c.state == SourceState.ACTIVE) & (sources.c.kind == SourceKind.VIDEO)
_UPDATE = sources.update().where(sources.c.id == bindparam("source_id"))
_CLEARED = dict.fromkeys(("path", "file_stem", "camera_id", "start_time", "utc_offset", "retention_time"))


def hash_path(path: Path) -> bytes:
    return hashlib.sha256(os.fsencode(path)).digest()


def build_source(values: Sequence[Any]) -> Source:
    """`values` are those of `SOURCE_COLUMNS`."""
    source_id, kind, content_hash, path, *other_values = values
    return Source(source_id, SourceKind(kind), content_hash, Path(os.fsdecode(path)), *other_values)


def _fetch_sources(transaction: Transaction, statement: Select[*tuple[Any, ...]]) -> list[Source]:
    return list(map(build_source, transaction.execute(statement)))


def list_sources(transaction: Transaction, source_ids: Iterable[int]) -> list[Source]:
    """Return those of `source_ids` that are active."""
    statements = (_ACTIVE.where(sources.c.id.in_(ids)) for ids in split_ids(source_ids))
    return [source for statement in statements for source in _fetch_sources(transaction, statement)]


def find_source(transaction: Transaction, source_id: int) -> Source | None:
    return next(iter(list_sources(transaction, [source_id])), None)


def find_by_content(transaction: Transaction, content_hash: bytes) -> Source | None:
    return next(iter(_fetch_sources(transaction, _ACTIVE.where(sources.c.content_hash == content_hash))), None)


def get_video(transaction: Transaction, source_id: int) -> Source:
    if not ((source := find_source(transaction, source_id)) and source.is_video):
        raise NotFound(f"there is no video {source_id}")
    return source


def list_by_path(transaction: Transaction, path: Path) -> list[Source]:
    """Return the sources that were indexed at `path`, or below it."""
    name, separator = os.fsencode(path), ord(os.sep)

    def match_path(column: ColumnElement[bytes]) -> ColumnElement[bool]:
        return (column == name) | ((column > name + bytes([separator])) & (column < name + bytes([separator + 1])))

    source_ids = union(
        select(sources.c.id).where(match_path(sources.c.path)),
        select(source_copies.c.source_id).where(match_path(source_copies.c.path)),
    )
    return list_sources(transaction, sorted(transaction.fetch_column(source_ids)))


def list_by_stem(transaction: Transaction, stems: Iterable[str]) -> list[Source]:
    return _fetch_sources(transaction, _ACTIVE.where(sources.c.file_stem.in_(list(map(os.fsencode, stems)))))


def list_by_camera(
    transaction: Transaction, camera_ids: Sequence[int] | None, ended_before: float | None = None
) -> list[Source]:
    """None disables a filter. With `ended_before`, undated sources are omitted."""
    statement = _ACTIVE if camera_ids is None else _ACTIVE.where(sources.c.camera_id.in_(camera_ids))
    if ended_before is not None:
        statement = statement.where(sources.c.start_time.is_not(None), sources.c.retention_time < ended_before)
    return sorted(_fetch_sources(transaction, statement))


def list_videos_starting_at(transaction: Transaction, start_time: float) -> list[Source]:
    in_any_camera = sources.c.camera_id.in_(select(cameras.c.id))  # so that the index of cameras and starts is used
    statement = _ACTIVE.where(in_any_camera, sources.c.start_time == start_time)
    return [source for source in _fetch_sources(transaction, statement) if source.is_video]


def list_video_page(transaction: Transaction, before_id: int | None, limit: int, offset: int = 0) -> list[Source]:
    """Return video files, the highest id first."""
    statement = _ACTIVE.where(_IS_VIDEO_FILE).order_by(sources.c.id.desc()).limit(limit).offset(offset)
    return _fetch_sources(transaction, statement if before_id is None else statement.where(sources.c.id < before_id))


def count_sources(transaction: Transaction, *kinds: SourceKind, state: SourceState = SourceState.ACTIVE) -> int:
    conditions = sources.c.state == state, sources.c.kind.in_(kinds or list(SourceKind))
    return transaction.fetch_scalar(select(func.count()).where(*conditions))


def count_read_by_fallback(transaction: Transaction) -> int:
    has_state = sources.c.state.in_([SourceState.ACTIVE, SourceState.EMPTY])
    return transaction.fetch_scalar(
        select(func.count()).where(has_state, sources.c.detector_choice == DetectorChoice.FALLBACK)
    )


def count_undated(transaction: Transaction, camera_ids: Sequence[int] | None) -> int:
    statement = select(func.count()).where(sources.c.state == SourceState.ACTIVE, sources.c.start_time.is_(None))
    return transaction.fetch_scalar(statement.where(sources.c.camera_id.in_(camera_ids)) if camera_ids else statement)


def list_copies(transaction: Transaction, source_id: int) -> list[Path]:
    statement = select(source_copies.c.path).where(source_copies.c.source_id == source_id)
    return [Path(os.fsdecode(path)) for path in transaction.fetch_column(statement)]


def add_copy(transaction: Transaction, source_id: int, path: Path) -> None:
    if path not in list_copies(transaction, source_id):
        transaction.execute(source_copies.insert().values(source_id=source_id, path=os.fsencode(path)))


def _fetch_statuses(transaction: Transaction, condition: ColumnElement[bool]) -> list[SourceStatus]:
    return [SourceStatus(*row) for row in transaction.execute(_STATUS.where(condition))]


def list_statuses(transaction: Transaction, source_ids: Iterable[int]) -> list[SourceStatus]:
    return [status for ids in split_ids(source_ids) for status in _fetch_statuses(transaction, sources.c.id.in_(ids))]


def find_status(transaction: Transaction, source_id: int) -> SourceStatus | None:
    return next(iter(list_statuses(transaction, [source_id])), None)


def find_statuses_by_content(transaction: Transaction, content_hashes: Sequence[bytes]) -> dict[bytes, SourceStatus]:
    """`content_hashes` must fit one IN clause."""
    assert len(content_hashes) <= MAX_BOUND_IDS
    statuses = _fetch_statuses(transaction, sources.c.content_hash.in_(content_hashes))
    return {status.content_hash: status for status in statuses}


def find_status_by_content(transaction: Transaction, content_hash: bytes) -> SourceStatus | None:
    return find_statuses_by_content(transaction, [content_hash]).get(content_hash)


def list_version_candidates(transaction: Transaction, path: Path, first_packet_hash: bytes) -> list[SourceStatus]:
    """Return the videos that were at `path`, or that begin with the same packet."""
    condition = (sources.c.path_hash == hash_path(path)) | (sources.c.first_packet_hash == first_packet_hash)
    return _fetch_statuses(transaction, condition)


def insert_source(transaction: Transaction, kind: SourceKind, content_hash: bytes, **values: Any) -> int:
    """Insert a pending source, and return its id. `values` are other columns."""
    values = {"kind": kind, "state": SourceState.PENDING, "content_hash": content_hash} | values
    return transaction.execute(sources.insert(), values).lastrowid


def update_source(transaction: Transaction, source_id: int, **values: Any) -> None:
    """Set columns that no sighting repeats. `sightings.update_source_metadata` sets the camera and the start."""
    transaction.execute(_UPDATE, {"source_id": source_id} | values)


def build_path_values(path: Path) -> dict[str, Any]:
    return {"path": os.fsencode(path), "file_stem": os.fsencode(path.stem)}


def build_size_values(size: FrameSize) -> dict[str, Any]:
    return {"frame_width": size.width, "frame_height": size.height}


def request_detection(transaction: Transaction, camera_id: int) -> None:
    """Make indexing read the camera's files again."""
    conditions = sources.c.camera_id == camera_id, sources.c.kind != SourceKind.LIVE
    transaction.execute(sources.update().where(*conditions).values(needs_detection=True))


def build_start_values(start: datetime) -> dict[str, Any]:
    return {"start_time": start.timestamp(), "utc_offset": int((start.utcoffset() or timedelta()).total_seconds())}


def build_active_values(path: Path, camera_id: int | None, start: datetime | None) -> dict[str, Any]:
    """Return the columns that make a source active."""
    now = time.time()
    values = _CLEARED | build_path_values(path) | (build_start_values(start) if start else {})
    retention_time = start.timestamp() if start else now
    return values | {
        "state": SourceState.ACTIVE,
        "camera_id": camera_id,
        "indexed_time": now,
        "retention_time": retention_time,
    }


def list_expired(transaction: Transaction, cutoff: float, limit: int) -> list[Source]:
    """Return the oldest sources that have no sightings, and whose retention time is before `cutoff`."""
    conditions = sources.c.retention_time < cutoff, ~exists().where(segments.c.source_id == sources.c.id)
    return _fetch_sources(transaction, _ACTIVE.where(*conditions).order_by(sources.c.retention_time).limit(limit))


def mark_erased(transaction: Transaction, erased_sources: Sequence[Source]) -> None:
    """Keep only what indexing needs to leave them out. They must have no sightings."""
    ids_by_kind = {kind: [source.id for source in erased_sources if source.kind == kind] for kind in SourceKind}
    transaction.execute(tombstones.delete().where(tombstones.c.source_id.in_(ids_by_kind[SourceKind.IMAGE])))
    transaction.execute(sources.delete().where(sources.c.id.in_(ids_by_kind[SourceKind.LIVE])))
    _clear_sources(transaction, erased_sources, state=SourceState.ERASED, erased_frame_count=sources.c.frame_count)


def mark_expired(transaction: Transaction, expired_sources: Sequence[Source], unrecoverable_ids: Sequence[int]) -> None:
    """They must have no sightings. A row is kept if it records an erasure, or if its file could be indexed again."""
    has_no_erasures = (
        ~exists().where(tombstones.c.source_id == sources.c.id)
        & (sources.c.erased_frame_count == 0)
        & ~sources.c.is_sealed
    )
    is_live = sources.c.kind == SourceKind.LIVE
    transaction.execute(sources.delete().where(sources.c.id.in_(unrecoverable_ids), has_no_erasures | is_live))
    statement = sources.update().where(sources.c.id.in_([source.id for source in expired_sources]), has_no_erasures)
    transaction.execute(statement.values(path_hash=None, first_packet_hash=None, frame_fingerprints=None))
    _clear_sources(transaction, expired_sources, state=SourceState.EXPIRED)


def _clear_sources(transaction: Transaction, cleared_sources: Sequence[Source], **values: Any) -> None:
    source_ids = [source.id for source in cleared_sources]
    transaction.execute(source_copies.delete().where(source_copies.c.source_id.in_(source_ids)))
    transaction.execute(sources.update().where(sources.c.id.in_(source_ids)).values(_CLEARED | values))
    camera_repository.delete_unused_cameras(transaction, (source.camera_id for source in cleared_sources))
