"""Applying regions to the boxes, crops and frame of a sighting that was extracted without them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reidmix.media.box_table import BoxRows
from reidmix.media.boxes import Boxes, clip_boxes, xywh_to_xyxy
from reidmix.media.clips import encode_jpeg
from reidmix.media.images import read_image
from reidmix.media.regions import CameraRegions, Polygon, compute_coverage, fill_polygons
from reidmix.storage.blobs import Blob, Crop, encode_crop
from reidmix.storage.records import FrameSize

_MAX_MASKED_FRACTION = 0.5  # of a track's boxes, above which the whole sighting is deleted


@dataclass(frozen=True)
class Redactor:
    regions: CameraRegions  # all of the camera's
    new_masks: tuple[Polygon, ...]  # those that are not black in the pixels yet
    frame_size: FrameSize

    def is_excluded(self, blob: Blob) -> bool:
        """Return whether the sighting lies wholly in the regions, or mostly under the privacy masks."""
        crop_boxes = self._get_crop_boxes(blob.crops)
        boxes = xywh_to_xyxy(np.concatenate(blob.segment_boxes)["box"]) if blob.segment_boxes else crop_boxes
        return bool(
            self.regions.find_excluded_boxes(boxes, *self.frame_size).all()
            or self._find_masked(boxes).mean() > _MAX_MASKED_FRACTION
            or self._find_masked(crop_boxes).all()
            or any(self._find_masked(xywh_to_xyxy(rows["box"])).all() for rows in blob.segment_boxes)
        )

    def needs_redaction(self, blob: Blob) -> bool:
        return bool(self.new_masks) and bool(
            blob.frame_jpeg
            or self._find_overlapping(blob.crops).any()
            or any(self._find_masked(xywh_to_xyxy(rows["box"])).any() for rows in blob.segment_boxes)
        )

    def redact_blob(self, blob: Blob) -> Blob:
        """Drop the boxes and crops that are mostly masked, and fill the masks in the other images with black."""
        boxes, overlaps = self._get_crop_boxes(blob.crops), self._find_overlapping(blob.crops)
        crops = [
            crop._replace(jpeg=encode_crop(self._fill_crop(crop, box))) if overlaps_mask else crop
            for crop, box, overlaps_mask, is_masked in zip(
                blob.crops, boxes, overlaps, self._find_masked(boxes), strict=True
            )
            if not is_masked
        ]
        segment_boxes = [rows[~self._find_masked(xywh_to_xyxy(rows["box"]))] for rows in blob.segment_boxes]
        frame_jpeg = blob.frame_jpeg and encode_jpeg(fill_masks(read_image(blob.frame_jpeg), self.new_masks))
        return Blob(crops, segment_boxes, frame_jpeg)

    def _fill_crop(self, crop: Crop, box: Boxes) -> Image.Image:
        return fill_masks(read_image(crop.jpeg), self.new_masks, box / self.frame_size.box_scale)

    def _get_crop_boxes(self, crops: Sequence[Crop]) -> Boxes:
        return np.array([get_crop_box(crop, self.frame_size) for crop in crops])

    def _find_masked(self, boxes: Boxes) -> NDArray[np.bool_]:
        return CameraRegions(privacy_masks=self.regions.privacy_masks).find_excluded_boxes(boxes, *self.frame_size)

    def _find_overlapping(self, crops: Sequence[Crop]) -> NDArray[np.bool_]:
        return compute_coverage(self.new_masks, self._get_crop_boxes(crops) / self.frame_size.box_scale) > 0


def get_crop_box(crop: Crop, frame_size: FrameSize) -> Boxes:
    """Return the corners of the pixels that `crop` shows. A crop without a box is the whole frame."""
    box = xywh_to_xyxy(np.array([crop.box or (0, 0, *frame_size)]))
    return clip_boxes(box, *frame_size)[0][0].astype(np.float64)


def fill_masks(
    image: Image.Image, masks: Sequence[Polygon], box: Boxes | Sequence[float] = (0, 0, 1, 1)
) -> Image.Image:
    """Return `image` with `masks` in black. It shows the corners `box` of the frame, given as fractions."""
    if not masks:
        return image
    left, top, right, bottom = map(float, box)
    width, height = max(right - left, 1e-4), max(bottom - top, 1e-4)
    polygons = [tuple(((x - left) / width, (y - top) / height) for x, y in mask) for mask in masks]
    return Image.fromarray(fill_polygons(np.asarray(image), polygons))


def trim_time_span(time_span: tuple[float, float], rows: BoxRows, kept_rows: BoxRows) -> tuple[float, float]:
    """Return the time span of `kept_rows`, a subset of `rows`, assuming a constant frame rate."""
    first, last = np.interp(kept_rows["frame"][[0, -1]], rows["frame"][[0, -1]], time_span).tolist()
    return first, last
