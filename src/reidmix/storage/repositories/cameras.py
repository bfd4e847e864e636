"""Cameras. Names that differ only in case are one camera."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import exists, func, select

from reidmix.errors import NotFound, format_suggestion
from reidmix.storage.database import Transaction, split_ids
from reidmix.storage.records import RegionKind, SourceState
from reidmix.storage.schema import camera_regions, cameras, sightings, sources


class CameraStatistics(NamedTuple):
    name: str | None
    source_count: int
    sighting_count: int
    first_time: float | None
    last_time: float | None


def list_camera_names(transaction: Transaction) -> dict[int, str]:
    return {row.id: row.name for row in transaction.execute(select(cameras.c.id, cameras.c.name))}


def list_names_without_regions(transaction: Transaction) -> list[str]:
    has_regions = exists().where(camera_regions.c.camera_id == cameras.c.id)
    return transaction.fetch_column(select(cameras.c.name).where(~has_regions))


def list_names_with_footage(transaction: Transaction) -> list[str]:
    return transaction.fetch_column(select(cameras.c.name).where(exists().where(sources.c.camera_id == cameras.c.id)))


def list_masked_names(transaction: Transaction) -> list[str]:
    camera_ids = select(camera_regions.c.camera_id).where(camera_regions.c.kind == RegionKind.PRIVACY_MASK)
    return transaction.fetch_column(select(cameras.c.name).where(cameras.c.id.in_(camera_ids)))


def find_camera_id(transaction: Transaction, name: str) -> int | None:
    return transaction.fetch_scalar(select(cameras.c.id).where(cameras.c.name_key == _decode_name(name).casefold()))


def get_camera_id(transaction: Transaction, name: str) -> int:
    if (camera_id := find_camera_id(transaction, name)) is None:
        names = list(list_camera_names(transaction).values())
        advice = format_suggestion(name, names) if names else "index with --camera to name them"
        raise NotFound(f"{transaction.directory}: has no camera {name!r}; {advice}")
    return camera_id


def get_or_create_camera_id(transaction: Transaction, name: str) -> int:
    name = _decode_name(name)
    statement = cameras.insert().values(name=name, name_key=name.casefold())
    return find_camera_id(transaction, name) or transaction.execute(statement).lastrowid


def delete_unused_cameras(transaction: Transaction, camera_ids: Iterable[int | None]) -> None:
    """Delete those of `camera_ids` that have neither sources nor settings, so that their names go too."""
    is_unused = (
        ~exists().where(sources.c.camera_id == cameras.c.id)
        & ~exists().where(camera_regions.c.camera_id == cameras.c.id)
        & cameras.c.timezone.is_(None)
        & (cameras.c.clock_offset_seconds == 0)
    )
    for ids in split_ids(filter(None, set(camera_ids))):
        transaction.execute(cameras.delete().where(cameras.c.id.in_(ids), is_unused))


def count_footage(transaction: Transaction, camera_id: int) -> tuple[int, int]:
    """Return the camera's numbers of sources and sightings."""
    source_count, sighting_count = (
        transaction.fetch_scalar(select(func.count()).where(table.c.camera_id == camera_id))
        for table in (sources, sightings)
    )
    return source_count, sighting_count


def compute_statistics(transaction: Transaction) -> list[CameraStatistics]:
    names = list_camera_names(transaction)
    source_counts = select(sources.c.camera_id, func.count()).where(sources.c.state == SourceState.ACTIVE)
    columns = sightings.c.camera_id, func.count(), func.min(sightings.c.start_time), func.max(sightings.c.end_time)
    totals = {row[0]: row[1:] for row in transaction.execute(select(*columns).group_by(sightings.c.camera_id))}
    statistics = [
        CameraStatistics(names.get(camera_id), source_count, *totals.get(camera_id, (0, None, None)))
        for camera_id, source_count in transaction.execute(source_counts.group_by(sources.c.camera_id))
    ]
    return sorted(statistics, key=lambda camera: camera.name or "")


def _decode_name(name: str) -> str:
    """A name that was taken from a path may hold bytes that are not UTF-8. Galleries store those as U+FFFD."""
    return os.fsencode(name).decode(errors="replace")
