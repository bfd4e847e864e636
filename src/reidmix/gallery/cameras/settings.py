"""Listing and changing a camera's regions and fixed objects."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from reidmix.errors import InputError, NotFound
from reidmix.gallery.audit import append_audit_entry
from reidmix.gallery.cameras.cleanup import CleanupCounts, count_affected_sightings, finish_cleanup
from reidmix.gallery.cameras.fixed_objects import has_same_box, mask_thumbnails
from reidmix.gallery.cameras.names import validate_new_name
from reidmix.gallery.cameras.polygons import PolygonLike, parse_polygon
from reidmix.gallery.filters import parse_camera_names
from reidmix.gallery.model_cache import ModelCache
from reidmix.media.regions import Polygon
from reidmix.progress import log
from reidmix.storage.database import Database, Transaction
from reidmix.storage.records import RegionKind
from reidmix.storage.repositories import cameras, fixed_objects, owned_files, regions, sources
from reidmix.storage.repositories.regions import Region


class Camera(NamedTuple):
    name: str
    sources: int
    sightings: int
    regions: list[Region]
    fixed_objects: dict[int, list[float]]  # left, top, right, bottom as fractions of the frame, by id

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | {
            "regions": [{"id": r.id, "kind": r.kind.value, "points": list(map(list, r.points))} for r in self.regions],
            "fixed_objects": [{"id": key, "box": box} for key, box in self.fixed_objects.items()],
        }


class RegionEffect(NamedTuple):
    """What new regions do to a camera's stored footage."""

    deleted: int = 0  # sightings
    unverifiable: int = 0  # of the deleted: their position under a privacy mask cannot be checked
    redacted: int = 0  # sightings that are blacked out in part, and embedded again
    uploads: int = 0  # that are replaced by a masked copy
    has_footage: bool = False  # if not, the camera's name may be misspelled


@dataclass(frozen=True)
class CameraUpdate:
    name: str
    added: tuple[tuple[RegionKind, Polygon], ...]
    removed_region_ids: frozenset[int]
    removed_object_ids: frozenset[int]
    is_new: bool  # so `name` is accepted although it resembles another camera's

    @classmethod
    def from_arguments(
        cls,
        name: str,
        ignore_regions: Iterable[PolygonLike],
        privacy_masks: Iterable[PolygonLike],
        removed_region_ids: Collection[int],
        removed_object_ids: Collection[int],
        is_new: bool,
    ) -> Self:
        added = [
            (kind, parse_polygon(value, label))
            for kind, label, values in (
                (RegionKind.IGNORE, "ignored region", ignore_regions),
                (RegionKind.PRIVACY_MASK, "privacy mask", privacy_masks),
            )
            for value in ([values] if isinstance(values, str) else values)
        ]
        if not (added or removed_region_ids or removed_object_ids):
            raise InputError("give a region to add, or the id of a region or fixed object to remove")
        name = parse_camera_names(name)[0].strip()
        return cls(
            name, tuple(dict.fromkeys(added)), frozenset(removed_region_ids), frozenset(removed_object_ids), is_new
        )


def list_cameras(transaction: Transaction, name: str | None = None) -> list[Camera]:
    names = cameras.list_camera_names(transaction)
    camera_ids = sorted(names, key=names.__getitem__) if name is None else [cameras.get_camera_id(transaction, name)]
    return [
        Camera(
            names[camera_id],
            *cameras.count_footage(transaction, camera_id),
            regions.list_regions(transaction, camera_id),
            {
                item.id: [round(value, 4) for value in item.box]
                for item in fixed_objects.list_objects(transaction, camera_id)
                if item.thumbnail
            },
        )
        for camera_id in camera_ids
    ]


def update_camera(
    database: Database,
    model_cache: ModelCache,
    update: CameraUpdate,
    create_gallery: Callable[[], object],
    dry_run: bool,
    confirm: Callable[[RegionEffect], bool] | None,
    client: str,
) -> RegionEffect | None:
    """Return None if `confirm`, which is called only if stored footage would change, returns False."""
    if not database.exists() and update.added and not (update.removed_region_ids or update.removed_object_ids):
        if dry_run:
            return RegionEffect()
        create_gallery()
    if dry_run or confirm:
        effect = _predict_effect(database, update)
        if dry_run:
            return effect
        if confirm and (effect.deleted or effect.redacted or effect.uploads) and not confirm(effect):
            return None
    with database.write() as transaction:
        plan = _write_update(transaction, update, client)
        if update.added and not plan.has_footage:
            names = cameras.list_names_with_footage(transaction)
            advice = f" The cameras with footage are: {', '.join(sorted(names))}." if names else ""
            message = 'camera "%s" has no footage yet. Its regions apply only to footage with exactly that camera.%s'
            log.warning(message, update.name, advice)
    if any(counts := finish_cleanup(database, model_cache)):
        append_audit_entry(database.directory, "regions applied", client, **counts._asdict())
    return RegionEffect(*counts, plan.upload_count, plan.has_footage)


class _Plan(NamedTuple):
    camera_id: int | None  # None if the camera does not exist yet
    kept: list[Region]
    added: list[Region]  # without ids
    upload_count: int
    has_footage: bool


def _plan_update(transaction: Transaction, update: CameraUpdate) -> _Plan:
    """Validate `update`. A region that the camera has already is not added again."""
    if update.removed_region_ids or update.removed_object_ids:
        (camera,) = list_cameras(transaction, update.name)
        for label, unknown_ids in (
            ("region", update.removed_region_ids - {region.id for region in camera.regions}),
            ("fixed object", update.removed_object_ids - camera.fixed_objects.keys()),
        ):
            if unknown_ids:
                raise NotFound(f"camera {camera.name}: has no {label} {min(unknown_ids)}; `reidmix cameras` lists them")
    elif not update.is_new:
        validate_new_name(transaction, update.name)
    stored = regions.list_regions(transaction, camera_id := cameras.find_camera_id(transaction, update.name))
    kept = [region for region in stored if region.id not in update.removed_region_ids]
    added = [Region(0, *pair) for pair in update.added if pair not in [(r.kind, r.points) for r in kept]]
    has_new_mask = regions.group_regions(added).privacy_masks
    upload_count = owned_files.count_uploads(transaction, camera_id) if camera_id and has_new_mask else 0
    has_footage = update.name.casefold() in map(str.casefold, cameras.list_names_with_footage(transaction))
    return _Plan(camera_id, kept, added, upload_count, has_footage)


def _predict_effect(database: Database, update: CameraUpdate) -> RegionEffect:
    with database.read() as transaction:
        camera_id, kept, added, upload_count, has_footage = _plan_update(transaction, update)
    counts = CleanupCounts()
    if camera_id and added:
        new_masks = regions.group_regions(added).privacy_masks
        counts = count_affected_sightings(database, camera_id, regions.group_regions(kept + added), new_masks)
    return RegionEffect(*counts, upload_count, has_footage)


def _write_update(transaction: Transaction, update: CameraUpdate, client: str) -> _Plan:
    """The audit entry is on disk before the commit."""
    plan, camera_id = _plan_update(transaction, update), cameras.get_or_create_camera_id(transaction, update.name)
    regions.delete_regions(transaction, update.removed_region_ids)
    added = [r._replace(id=regions.insert_region(transaction, camera_id, r.kind, r.points)) for r in plan.added]
    mask_thumbnails(transaction, camera_id, regions.group_regions(added).privacy_masks)
    objects = fixed_objects.list_objects(transaction, camera_id)
    removed_boxes = [item.box for item in objects if item.id in update.removed_object_ids]
    for item in objects:  # one object may be stored several times, in different light
        if any(has_same_box(item.box, box) for box in removed_boxes):
            fixed_objects.set_thumbnail(transaction, item.id, None)
    if has_removals := bool(update.removed_region_ids or update.removed_object_ids):
        sources.request_detection(transaction, camera_id)
        cameras.delete_unused_cameras(transaction, [camera_id])
    if added or has_removals:
        append_audit_entry(
            transaction.directory,
            "camera",
            client,
            camera=camera_id,
            added_regions=[region._asdict() for region in added],
            removed_regions=sorted(update.removed_region_ids),
            removed_fixed_objects=sorted(update.removed_object_ids),
        )
    return plan
