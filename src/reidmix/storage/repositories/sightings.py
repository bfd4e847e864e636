"""Reading sightings and their blobs. `sighting_writes.py` changes them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Select, bindparam, func, select, tuple_

from reidmix.errors import InputError, NotFound
from reidmix.storage import blobs
from reidmix.storage.blobs import Blob
from reidmix.storage.database import Transaction, split_ids
from reidmix.storage.records import ConcurrentDeletion, Segment, Sighting, SightingFilter, SightingKind
from reidmix.storage.repositories import sources, state
from reidmix.storage.schema import cameras, segments, sightings

# Where `is_dated` is False, `first` and `last` count from the source's start. `camera_id` is 0 if unknown.
INDEX_ROW = np.dtype(
    [(name, "i8") for name in ("id", "sort_key", "source_id", "track_id")]
    + [("camera_id", "i4"), ("kind", "i1"), ("crop_count", "i2"), ("is_dated", "?"), ("first", "f8"), ("last", "f8")]
)
WITH_FIRST_SEGMENT = sightings.join(segments, (segments.c.sighting_id == sightings.c.id) & (segments.c.position == 0))
FIRST_TIME = func.coalesce(sightings.c.start_time, segments.c.first_second)
LAST_TIME = func.coalesce(sightings.c.end_time, segments.c.last_second)
_INDEX_ROWS = select(
    *sightings.c["id", "sort_key"],
    segments.c.source_id,
    func.coalesce(segments.c.track_id, -1),
    func.coalesce(sightings.c.camera_id, 0),
    *sightings.c["kind", "crop_count"],
    sightings.c.start_time.is_not(None),
    FIRST_TIME,
    LAST_TIME,
).select_from(WITH_FIRST_SEGMENT)
_BY_ID = (
    select(
        *sightings.c["id", "person_id", "confidence", "correction", "blob_directory", "revision"],
        sightings.c.motionless_cell.is_not(None),
        *segments.c["source_id", "track_id", "first_frame", "last_frame", "first_second", "last_second"],
    )
    .join_from(sightings, segments)
    .where(sightings.c.id.in_(bindparam("ids")))
    .order_by(sightings.c.id, segments.c.position)
)


class DamagedBlob(InputError):
    """The blob of a stored sighting is missing or cannot be read."""


class PageKey(NamedTuple):
    """The last sighting of a page."""

    start_time: float | None
    id: int


class SourceSummary(NamedTuple):
    sighting_count: int
    first_sighting_id: int | None
    last_second: float


def list_sightings(transaction: Transaction, sighting_ids: Iterable[int]) -> list[Sighting]:
    """Return those of `sighting_ids` that exist, in order of time. Undated ones come last."""
    rows = [row for ids in split_ids(set(sighting_ids)) for row in transaction.execute(_BY_ID, {"ids": ids}).all()]
    source_by_id = {source.id: source for source in sources.list_sources(transaction, {row.source_id for row in rows})}
    segments_by_fields = defaultdict(list)
    for *fields, source_id, track, first_frame, last_frame, first_second, last_second in rows:
        segment = Segment(source_by_id[source_id], track, (first_frame, last_frame), (first_second, last_second))
        segments_by_fields[tuple(fields)].append(segment)
    records = [Sighting(fields[0], tuple(own), *fields[1:]) for fields, own in segments_by_fields.items()]
    return sorted(records, key=_get_time_order)


def _get_time_order(sighting: Sighting) -> tuple[Any, ...]:
    source, track, _, (first_second, _) = sighting.segments[0]
    start_time = 0 if source.start is None else source.start + first_second
    return source.start is None, start_time, str(source.path), first_second, track or 0, sighting.id


def _fetch_sightings(transaction: Transaction, id_statement: Select[*tuple[Any, ...]]) -> list[Sighting]:
    return list_sightings(transaction, transaction.fetch_column(id_statement))


def get_sighting(transaction: Transaction, sighting_id: int) -> Sighting:
    if not (0 < sighting_id < 2**63 and (records := list_sightings(transaction, [sighting_id]))):
        raise NotFound(f"{transaction.directory}: has no sighting {sighting_id}")
    return records[0]


def list_after_id(transaction: Transaction, sighting_id: int, limit: int) -> list[Sighting]:
    statement = select(sightings.c.id).where(sightings.c.id > sighting_id).order_by(sightings.c.id).limit(limit)
    return sorted(_fetch_sightings(transaction, statement), key=lambda sighting: sighting.id)


def list_by_seconds(
    transaction: Transaction, source_id: int, first_second: float, last_second: float
) -> list[Sighting]:
    """Return the sightings that overlap this part of a source."""
    overlaps = (segments.c.first_second <= last_second) & (segments.c.last_second >= first_second)
    return _fetch_sightings(transaction, _select_source_ids(source_id).where(overlaps))


def list_ids_by_frames(transaction: Transaction, source_id: int, first_frame: int, last_frame: int) -> list[int]:
    overlaps = (segments.c.first_frame <= last_frame) & (segments.c.last_frame >= first_frame)
    return transaction.fetch_column(_select_source_ids(source_id).where(overlaps))


def list_ids_by_track(transaction: Transaction, source_id: int, track_id: int | None) -> list[int]:
    """A `track_id` of None selects the untracked boxes."""
    return transaction.fetch_column(_select_source_ids(source_id).where(segments.c.track_id == track_id))


def list_ids_by_camera(transaction: Transaction, camera_id: int) -> list[int]:
    statement = select(sightings.c.id).where(sightings.c.camera_id == camera_id)
    return transaction.fetch_column(statement.order_by(sightings.c.id))


def list_motionless_ids(transaction: Transaction, camera_id: int, cells: Sequence[int]) -> list[int]:
    conditions = sightings.c.camera_id == camera_id, sightings.c.motionless_cell.in_(cells)
    return transaction.fetch_column(select(sightings.c.id).where(*conditions, sightings.c.motionless_cell.is_not(None)))


def list_distant_motionless_ids(
    transaction: Transaction, camera_id: int, cell: int, start_time: float, min_seconds: float, limit: int
) -> list[int]:
    """Return the `limit` nearest that start at least `min_seconds` before `start_time`, and as many after it."""
    conditions = sightings.c.camera_id == camera_id, sightings.c.motionless_cell == cell
    statement, time = select(sightings.c.id).where(*conditions).limit(limit), sightings.c.start_time
    earlier_ids = transaction.fetch_column(statement.where(time <= start_time - min_seconds).order_by(time.desc()))
    return earlier_ids + transaction.fetch_column(statement.where(time >= start_time + min_seconds).order_by(time))


def list_ids_by_sources(transaction: Transaction, source_ids: Iterable[int], limit: int | None = None) -> list[int]:
    statements = (select(segments.c.sighting_id).where(segments.c.source_id.in_(ids)) for ids in split_ids(source_ids))
    ids = (sighting_id for statement in statements for sighting_id in transaction.fetch_column(statement.limit(limit)))
    return list(dict.fromkeys(ids))[:limit]


def _select_source_ids(source_id: int) -> Select[*tuple[Any, ...]]:
    return select(segments.c.sighting_id).where(segments.c.source_id == source_id)


def list_track_ids(transaction: Transaction, source_id: int) -> list[int]:
    conditions = segments.c.source_id == source_id, segments.c.track_id.is_not(None)
    return sorted(transaction.fetch_column(select(segments.c.track_id).where(*conditions)))


def get_max_track_id(transaction: Transaction, source_id: int) -> int:
    return transaction.fetch_scalar(select(func.max(segments.c.track_id)).where(segments.c.source_id == source_id)) or 0


def summarize_sources(transaction: Transaction, source_ids: Iterable[int]) -> dict[int, SourceSummary]:
    """A source without sightings has a count of 0."""
    summaries = defaultdict[int, SourceSummary](lambda: SourceSummary(0, None, 0))
    columns = segments.c.source_id, func.count(), func.min(segments.c.sighting_id), func.max(segments.c.last_second)
    for ids in split_ids(source_ids):
        rows = transaction.execute(select(*columns).where(segments.c.source_id.in_(ids)).group_by(segments.c.source_id))
        summaries |= {source_id: SourceSummary(*values) for source_id, *values in rows}
    return summaries


def find_frame_anchor(transaction: Transaction, source_id: int, second: float) -> tuple[int, float]:
    """Return the number and the second of a frame near `second`, or else of the first frame."""
    statement = select(*segments.c["first_frame", "first_second"]).where(segments.c.source_id == source_id)
    row = transaction.execute(statement.order_by(func.abs(segments.c.first_second - second)).limit(1)).first()
    return (row[0], row[1]) if row else (1, 0)


def count_crops(transaction: Transaction, sighting_ids: Iterable[int]) -> int:
    total = select(func.sum(sightings.c.crop_count))
    return sum(transaction.fetch_scalar(total.where(sightings.c.id.in_(ids))) or 0 for ids in split_ids(sighting_ids))


def count_tracks(transaction: Transaction) -> int:
    return transaction.fetch_scalar(select(func.count()).where(sightings.c.kind == SightingKind.TRACK))


def build_conditions(transaction: Transaction, sighting_filter: SightingFilter) -> list[ColumnElement[bool]]:
    camera_ids, since, until = sighting_filter
    conditions: list[ColumnElement[bool]] = [] if camera_ids is None else [sightings.c.camera_id.in_(camera_ids)]
    if since is not None:
        earliest_start = since - state.get_counters(transaction).max_duration - 1
        conditions += [sightings.c.end_time >= since, sightings.c.start_time >= earliest_start]
    return conditions if until is None else [*conditions, sightings.c.start_time <= until]


def count_sightings(transaction: Transaction, sighting_filter: SightingFilter) -> int:
    if sighting_filter.is_unrestricted:
        return state.get_counters(transaction).sighting_count
    return transaction.fetch_scalar(select(func.count()).where(*build_conditions(transaction, sighting_filter)))


def list_page(
    transaction: Transaction, sighting_filter: SightingFilter, after: PageKey | None, limit: int, offset: int = 0
) -> tuple[list[Sighting], PageKey | None]:
    """Return the sightings after the key `after`, the latest first and the undated last, and the next page's key."""
    start_time, sighting_id = sightings.c.start_time, sightings.c.id
    statement = select(start_time, sighting_id).where(*build_conditions(transaction, sighting_filter))
    statement = statement.order_by(start_time.desc().nulls_last(), sighting_id.desc())
    if after is None:
        parts = [statement]
    elif after.start_time is None:
        parts = [statement.where(start_time.is_(None), sighting_id < after.id)]
    else:
        parts = [statement.where(tuple_(start_time, sighting_id) < after), statement.where(start_time.is_(None))]
    keys = list[PageKey]()
    for part in parts:
        if missing_count := offset + limit + 1 - len(keys):
            keys += [PageKey(*row) for row in transaction.execute(part.limit(missing_count))]
    page_keys = keys[offset : offset + limit]
    sighting_by_id = {record.id: record for record in list_sightings(transaction, (key.id for key in page_keys))}
    return [sighting_by_id[key.id] for key in page_keys], page_keys[-1] if len(keys) > offset + limit else None


def list_ids_ended_before(transaction: Transaction, camera_ids: Sequence[int] | None, cutoff: float) -> list[int]:
    conditions = build_conditions(transaction, SightingFilter(camera_ids, None, cutoff))
    return transaction.fetch_column(select(sightings.c.id).where(*conditions, sightings.c.end_time < cutoff))


def count_expired(transaction: Transaction, cutoff: float) -> int:
    return transaction.fetch_scalar(select(func.count()).where(sightings.c.retention_time < cutoff))


def list_oldest(transaction: Transaction, limit: int) -> NDArray[Any]:
    """Return the `id`, `retention_time` and `size_bytes` of the sightings that expire first."""
    dtype = np.dtype([("id", "i8"), ("retention_time", "f8"), ("size_bytes", "i8")])
    statement = select(*sightings.c["id", "retention_time", "size_bytes"]).order_by(sightings.c.retention_time)
    return transaction.fetch_array(statement.limit(limit), dtype)


def list_undated_paths(transaction: Transaction, camera_ids: Sequence[int] | None, limit: int) -> list[Path]:
    """Return the paths of some sources whose sightings are undated."""
    statement = select(sightings.c.id).where(sightings.c.start_time.is_(None)).limit(limit)
    records = _fetch_sightings(
        transaction, statement.where(sightings.c.camera_id.in_(camera_ids)) if camera_ids else statement
    )
    return list(dict.fromkeys(record.source.path for record in records))


def read_index_rows(transaction: Transaction, sighting_ids: Sequence[int] | None = None) -> NDArray[Any]:
    """Return rows of `INDEX_ROW` in ascending order of id: of all sightings, or of the sorted `sighting_ids`."""
    statement = _INDEX_ROWS.order_by(sightings.c.id)
    if sighting_ids is None:
        return transaction.fetch_array(statement, INDEX_ROW)
    parts = [
        transaction.fetch_array(statement.where(sightings.c.id.in_(ids)), INDEX_ROW) for ids in split_ids(sighting_ids)
    ]
    return np.concatenate([np.empty(0, INDEX_ROW), *parts])


def list_crop_sets(transaction: Transaction, min_confidence: float) -> list[tuple[Path, int, str | None, int | None]]:
    """Return each sighting's blob path, crop count and camera, and its person if the link has `min_confidence`."""
    columns = *sightings.c["id", "blob_directory", "crop_count", "person_id", "confidence"], cameras.c.name
    return [
        (
            blobs.get_blob_path(transaction.directory, row.blob_directory, row.id),
            row.crop_count,
            row.name,
            row.person_id if (row.confidence or 0) >= min_confidence else None,
        )
        for row in transaction.execute(
            select(*columns).select_from(sightings.outerjoin(cameras)).order_by(sightings.c.id)
        )
    ]


def list_blob_directories(transaction: Transaction, sighting_ids: Iterable[int]) -> dict[int, str]:
    """Return the `blob_directory` of each of `sighting_ids` that exists."""
    statements = (
        select(*sightings.c["id", "blob_directory"]).where(sightings.c.id.in_(ids)) for ids in split_ids(sighting_ids)
    )
    return {row[0]: row[1] for statement in statements for row in transaction.execute(statement)}


def get_blob_path(transaction: Transaction, sighting: Sighting) -> Path:
    return blobs.get_blob_path(transaction.directory, sighting.blob_directory, sighting.id)


def read_blob(transaction: Transaction, sighting: Sighting) -> Blob:
    path = get_blob_path(transaction, sighting)
    try:
        return blobs.read_blob(path)
    except (FileNotFoundError, BadZipFile, KeyError, ValueError) as error:
        with transaction.database.read() as latest:
            if not list_sightings(latest, [sighting.id]):
                raise ConcurrentDeletion(f"sighting {sighting.id} was deleted while it was read") from error
        raise DamagedBlob(
            f"{path}: is missing or damaged. Restore it, or remove its sighting with forget --track {sighting.id}"
        ) from error
