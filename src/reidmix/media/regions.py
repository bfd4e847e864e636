"""Polygons on a camera's picture. Coordinates are fractions of the frame's width and height."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from reidmix.media.boxes import Boxes, compute_areas

type Polygon = tuple[tuple[float, float], ...]  # at least three (x, y) vertices

MIN_IGNORED_COVERAGE = 0.8  # of a box, above which it is ignored even if its bottom centre is outside the region
MIN_MASKED_COVERAGE = 0.5  # of a box, above which too little of the person is visible to be stored


class CameraRegions(NamedTuple):
    ignored: tuple[Polygon, ...] = ()
    privacy_masks: tuple[Polygon, ...] = ()

    def find_excluded_boxes(self, boxes: Boxes, width: float, height: float) -> NDArray[np.bool_]:
        """Return a mask of the `boxes`, in pixels of a `width` × `height` frame, that are ignored or mostly masked."""
        is_excluded = np.zeros(len(boxes), bool)
        boxes = (boxes / [width, height, width, height]).clip(0, 1)
        if self.ignored:
            import shapely

            feet = (boxes[:, 0] + boxes[:, 2]) / 2, boxes[:, 3]
            is_excluded |= shapely.intersects_xy(_build_geometry(self.ignored), *feet)
            is_excluded |= compute_coverage(self.ignored, boxes) >= MIN_IGNORED_COVERAGE
        if self.privacy_masks:
            is_excluded |= compute_coverage(self.privacy_masks, boxes) >= MIN_MASKED_COVERAGE
        return is_excluded


NO_REGIONS = CameraRegions()


def compute_coverage(polygons: Sequence[Polygon], boxes: Boxes) -> NDArray[np.float64]:
    """Return the fraction of each of `boxes` that lies inside `polygons`."""
    import shapely

    intersections = shapely.intersection(shapely.box(*boxes.T), _build_geometry(tuple(polygons)))
    return shapely.area(intersections) / np.maximum(compute_areas(boxes), 1e-12)


@lru_cache(64)
def _build_geometry(polygons: tuple[Polygon, ...]) -> object:
    import shapely

    return shapely.union_all([shapely.make_valid(shapely.Polygon(polygon)) for polygon in polygons])


def fill_polygons(pixels: NDArray[np.uint8], polygons: Sequence[Polygon]) -> NDArray[np.uint8]:
    """Return a copy of `pixels` that is black inside `polygons`, and within one pixel of their edges."""
    height, width = pixels.shape[:2]
    keep = _rasterize_complement(tuple(polygons), width, height, pixels.size // (width * height))
    return pixels & keep.reshape(pixels.shape)


@lru_cache(32)
def _rasterize_complement(
    polygons: tuple[Polygon, ...], width: int, height: int, channel_count: int
) -> NDArray[np.uint8]:
    draw = ImageDraw.Draw(image := Image.new("L", (width, height), 255))
    for polygon in polygons:
        vertices = [(x * width, y * height) for x, y in polygon]
        draw.polygon(vertices, 0)
        draw.line([*vertices, vertices[0]], 0, 3)  # resampling mixes the pixels on both sides of an edge
    return np.asarray(image).repeat(channel_count, 1)
