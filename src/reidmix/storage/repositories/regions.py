"""The ignored regions and privacy masks of cameras, and the queue of stored sightings to apply them to."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, exists, func, literal, select

from reidmix.media.regions import CameraRegions, Polygon
from reidmix.storage.database import Transaction
from reidmix.storage.records import RegionKind, Source
from reidmix.storage.repositories import cameras, fixed_objects
from reidmix.storage.schema import camera_regions, owned_files, pending_redactions, segments, sightings, sources

_BY_CAMERA = (
    select(*camera_regions.c["id", "kind", "points"])
    .where(camera_regions.c.camera_id == bindparam("camera_id"))
    .order_by(camera_regions.c.id)
)
_QUEUE_COLUMNS = ("sighting_id", "region_id")


class Region(NamedTuple):
    id: int
    kind: RegionKind
    points: Polygon


def list_regions(transaction: Transaction, camera_id: int | None) -> list[Region]:
    rows = transaction.execute(_BY_CAMERA, {"camera_id": camera_id}) if camera_id else ()
    return [Region(row.id, RegionKind(row.kind), tuple((x, y) for x, y in row.points)) for row in rows]


def group_regions(regions: Sequence[Region]) -> CameraRegions:
    return CameraRegions(
        ignored=tuple(region.points for region in regions if region.kind == RegionKind.IGNORE),
        privacy_masks=tuple(region.points for region in regions if region.kind == RegionKind.PRIVACY_MASK),
    )


def read_regions(transaction: Transaction, camera: int | str | None) -> CameraRegions:
    """`camera` is an id or a name. An unknown camera has no regions."""
    camera_id = cameras.find_camera_id(transaction, camera) if isinstance(camera, str) else camera
    return group_regions(list_regions(transaction, camera_id))


def insert_region(transaction: Transaction, camera_id: int, kind: RegionKind, points: Polygon) -> int:
    """Also queue the camera's stored sightings for it."""
    statement = camera_regions.insert().values(camera_id=camera_id, kind=kind, name="", points=points)
    region_id = transaction.execute(statement).lastrowid
    pairs = select(sightings.c.id, literal(region_id)).where(sightings.c.camera_id == camera_id)
    transaction.execute(pending_redactions.insert().from_select(_QUEUE_COLUMNS, pairs))
    return region_id


def delete_regions(transaction: Transaction, region_ids: Collection[int]) -> None:
    transaction.execute(camera_regions.delete().where(camera_regions.c.id.in_(region_ids)))


def record_camera_change(transaction: Transaction, source: Source, camera_id: int) -> None:
    """Queue `source` for the regions of `camera_id`. What its previous camera excluded must be detected again."""
    sighting_ids = select(segments.c.sighting_id).where(segments.c.source_id == source.id)
    transaction.execute(pending_redactions.delete().where(pending_redactions.c.sighting_id.in_(sighting_ids)))
    for region in list_regions(transaction, camera_id):
        pairs = sighting_ids.add_columns(literal(region.id)).distinct()
        transaction.execute(pending_redactions.insert().from_select(_QUEUE_COLUMNS, pairs))
    transaction.execute(owned_files.update().where(owned_files.c.source_id == source.id).values(masked_region_id=0))
    if list_regions(transaction, source.camera_id) or fixed_objects.list_objects(transaction, source.camera_id):
        transaction.execute(sources.update().where(sources.c.id == source.id).values(needs_detection=True))


def has_pending_redactions(transaction: Transaction) -> bool:
    return transaction.fetch_scalar(select(exists(pending_redactions.select())))


def count_pending_sightings(transaction: Transaction) -> int:
    return transaction.fetch_scalar(select(func.count(pending_redactions.c.sighting_id.distinct())))


def list_pending_redactions(transaction: Transaction, limit: int) -> dict[int, list[int]]:
    """Return the unapplied region ids of at most `limit` sightings, by sighting id."""
    sighting_id, region_ids = pending_redactions.c.sighting_id, defaultdict(list)
    sighting_ids = transaction.fetch_column(select(sighting_id).distinct().order_by(sighting_id).limit(limit))
    for row in transaction.execute(select(pending_redactions).where(sighting_id.in_(sighting_ids))):
        region_ids[row.sighting_id].append(row.region_id)
    return region_ids


def delete_pending_redactions(transaction: Transaction, region_ids: Mapping[int, Iterable[int]]) -> None:
    """`region_ids` is by sighting id."""
    statement = pending_redactions.delete().where(*(pending_redactions.c[n] == bindparam(n) for n in _QUEUE_COLUMNS))
    rows = [{"sighting_id": key, "region_id": region_id} for key, ids in region_ids.items() for region_id in ids]
    transaction.execute_many(statement, rows)
