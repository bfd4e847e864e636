"""Recognising posters and mannequins: motionless sightings with the same box and pixels, an hour or more apart.

A motionless sighting is filed under the grid cell of its box's centre, so a comparison reads only nearby ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reidmix.gallery.cameras.redaction import fill_masks, get_crop_box
from reidmix.media.boxes import Boxes, compute_iou
from reidmix.media.images import read_image
from reidmix.media.regions import Polygon
from reidmix.storage.blobs import Crop, select_thumbnail
from reidmix.storage.database import Transaction
from reidmix.storage.records import FrameSize, Sighting
from reidmix.storage.repositories import fixed_objects, people, regions, sighting_writes, sightings, sources
from reidmix.storage.repositories.fixed_objects import FixedObject

MIN_INTERVAL_SECONDS = 3600  # between the starts of two sightings
MIN_BOX_IOU, MIN_CORRELATION = 0.7, 0.95
MAX_BLOCK_DIFFERENCE = 0.6  # root mean square in any block, in standard deviations of the image; a moved arm exceeds it
MAX_CANDIDATES = 16  # in each cell, before and after the new sighting
_GRID_SIZE = 32  # cells along each side of the frame
_THUMBNAIL_SIZE, _BLOCK_GRID, _BLOCK_PIXELS = (24, 48), (4, 8), 3
_MIN_CONTRAST = 2.0  # standard deviation in grey levels, below which a crop has no pattern to compare


class Appearance(NamedTuple):
    box: Boxes  # corners, as fractions of the frame
    thumbnail: Image.Image

    @classmethod
    def from_crops(cls, crops: Sequence[Crop], frame_size: FrameSize) -> Self:
        image = read_image(select_thumbnail(crops).jpeg)
        return cls(_get_box(crops, frame_size), image.resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR))

    @classmethod
    def from_object(cls, box: Sequence[float], thumbnail: bytes) -> Self:
        return cls(np.array(box), Image.frombytes("RGB", _THUMBNAIL_SIZE, thumbnail))

    def is_same_object(self, other: Appearance) -> bool:
        """Compare the pixels in the intersection of both boxes, so that a detector's jitter shifts nothing."""
        if not has_same_box(self.box, other.box):
            return False
        common_box = np.append(np.maximum(self.box, other.box)[:2], np.minimum(self.box, other.box)[2:])
        first, second = self._normalize_region(common_box), other._normalize_region(common_box)
        blocks = ((first - second) ** 2).reshape(_BLOCK_GRID[1], _BLOCK_PIXELS, _BLOCK_GRID[0], -1).mean((1, 3))
        return bool((first * second).mean() >= MIN_CORRELATION and blocks.max() <= MAX_BLOCK_DIFFERENCE**2)

    def _normalize_region(self, box: Boxes) -> NDArray[np.float64]:
        """Return the pixels in `box` with zero mean and unit variance, which removes brightness and contrast."""
        fractions = ((box.reshape(2, 2) - self.box[:2]) / (self.box[2:] - self.box[:2])).clip(0, 1)
        size = _BLOCK_GRID[0] * _BLOCK_PIXELS, _BLOCK_GRID[1] * _BLOCK_PIXELS
        region = self.thumbnail.resize(size, Image.Resampling.BILINEAR, tuple((fractions * _THUMBNAIL_SIZE).flat))
        pixels = np.asarray(region, np.float64)
        pixels = pixels - pixels.mean((0, 1))
        return pixels / max(pixels.std(), _MIN_CONTRAST)


def has_same_box(first: Boxes | Sequence[float], second: Boxes | Sequence[float]) -> bool:
    return bool(compute_iou(np.asarray(first), np.asarray(second)) >= MIN_BOX_IOU)


def compute_cell(crops: Sequence[Crop], frame_size: FrameSize) -> int:
    """Return the grid cell under which a motionless sighting is filed."""
    return _list_cells(_get_box(crops, frame_size), 0)[0]


def is_fixed_object(transaction: Transaction, camera_id: int | None, appearance: Appearance) -> bool:
    """Return whether `appearance` is that of an object that the camera is known to have."""
    objects = fixed_objects.list_objects(transaction, camera_id)
    return not _is_exempt(objects, appearance) and any(
        item.thumbnail and appearance.is_same_object(Appearance.from_object(item.box, item.thumbnail))
        for item in objects
    )


def remove_fixed_objects(transaction: Transaction, sighting_ids: Iterable[int]) -> list[int]:
    """Delete those of `sighting_ids` that show a fixed object, with its other sightings. Return the deleted ids."""
    deleted_ids = list[int]()
    for sighting, appearance in _read_appearances(transaction, sighting_ids):
        if (camera_id := sighting.source.camera_id) is None:
            continue
        if is_fixed_object(transaction, camera_id, appearance):
            matches = [sighting]
        elif _is_exempt(fixed_objects.list_objects(transaction, camera_id), appearance):
            continue
        elif _has_distant_match(transaction, camera_id, sighting, appearance):
            fixed_objects.insert_object(transaction, camera_id, appearance.box.tolist(), appearance.thumbnail.tobytes())
            if regions.has_pending_redactions(transaction):  # so the crop may not be masked yet
                mask_thumbnails(transaction, camera_id, regions.read_regions(transaction, camera_id).privacy_masks)
            nearby_ids = sightings.list_motionless_ids(transaction, camera_id, _list_cells(appearance.box))
            matches = [
                other for other, seen in _read_appearances(transaction, nearby_ids) if appearance.is_same_object(seen)
            ]
        else:
            continue
        corrected_ids = people.find_corrected_ids(transaction, (match.person for match in matches))
        match_ids = [match.id for match in matches if match.person not in corrected_ids]
        sighting_writes.delete_all_sightings(transaction, match_ids)
        deleted_ids += match_ids
    return list(dict.fromkeys(deleted_ids))


def mask_thumbnails(transaction: Transaction, camera_id: int, masks: Sequence[Polygon]) -> None:
    for object_id, box, thumbnail in fixed_objects.list_objects(transaction, camera_id):
        if thumbnail:
            image = fill_masks(Appearance.from_object(box, thumbnail).thumbnail, masks, box)
            fixed_objects.set_thumbnail(transaction, object_id, image.tobytes())


def _is_exempt(objects: Sequence[FixedObject], appearance: Appearance) -> bool:
    return any(item.thumbnail is None and has_same_box(item.box, appearance.box) for item in objects)


def _has_distant_match(transaction: Transaction, camera_id: int, sighting: Sighting, appearance: Appearance) -> bool:
    if (start := sighting.start) is None:
        return False
    candidate_ids = [
        candidate_id
        for cell in _list_cells(appearance.box)
        for candidate_id in sightings.list_distant_motionless_ids(
            transaction, camera_id, cell, start.timestamp(), MIN_INTERVAL_SECONDS - 1e-3, MAX_CANDIDATES
        )
    ]
    return any(appearance.is_same_object(other) for _, other in _read_appearances(transaction, candidate_ids))


def _read_appearances(transaction: Transaction, sighting_ids: Iterable[int]) -> Iterator[tuple[Sighting, Appearance]]:
    """Yield the motionless ones among `sighting_ids`. One with a damaged blob must not stop indexing."""
    for sighting in sightings.list_sightings(transaction, sighting_ids):
        status = sources.find_status(transaction, sighting.source.id) if sighting.is_motionless else None
        if status and status.frame_size:
            with suppress(sightings.DamagedBlob):
                yield (
                    sighting,
                    Appearance.from_crops(sightings.read_blob(transaction, sighting).crops, status.frame_size),
                )


def _get_box(crops: Sequence[Crop], frame_size: FrameSize) -> Boxes:
    return get_crop_box(select_thumbnail(crops), frame_size) / frame_size.box_scale


def _list_cells(box: Boxes, tolerance: float = (1 / MIN_BOX_IOU - 1) / 2) -> list[int]:
    """Return the cells within `tolerance` × the size of `box` of its centre. By default, those of any same box."""
    centre, margin = (box[:2] + box[2:]) / 2, tolerance * (box[2:] - box[:2])
    corners = (np.array([centre - margin, centre + margin]) * _GRID_SIZE).astype(int).clip(0, _GRID_SIZE - 1)
    (left, top), (right, bottom) = corners.tolist()
    return [row * _GRID_SIZE + column for row in range(top, bottom + 1) for column in range(left, right + 1)]
