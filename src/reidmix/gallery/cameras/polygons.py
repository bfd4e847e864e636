"""Parsing, validating and comparing the polygons that users give."""

from collections.abc import Sequence

import numpy as np

from reidmix.errors import InputError
from reidmix.media.regions import CameraRegions, Polygon, compute_coverage

MAX_VERTEX_COUNT = 256
_MIN_AREA = 1e-8  # as a fraction of the frame
type PolygonLike = str | Sequence[float] | Sequence[Sequence[float]]  # "X,Y,X,Y", those numbers, or (x, y) pairs


def parse_polygon(value: PolygonLike, label: str) -> Polygon:
    """Two points are the opposite corners of a rectangle. `label` names the polygon in error messages."""
    subject = f"{label} {value!r}"
    try:
        numbers = np.array(value.replace(",", " ").split() if isinstance(value, str) else value, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject}: expected the numbers X,Y,X,Y,...") from error
    if numbers.ndim != 1 and numbers.shape[1:] != (2,):
        raise InputError(f"{subject}: expected the numbers X,Y,X,Y,... or (x, y) pairs; give a list of such polygons")
    if numbers.size % 2:
        raise InputError(f"{subject}: has an odd count of {numbers.size} numbers; each point needs an X and a Y")
    if not 2 <= len(points := numbers.reshape(-1, 2)) <= MAX_VERTEX_COUNT:
        raise InputError(f"{subject}: needs 2 corners of a rectangle, or 3 to {MAX_VERTEX_COUNT} vertices")
    if not np.isfinite(points).all():
        raise InputError(f"{subject}: coordinates must be finite numbers, not NaN or infinity")
    if points.min() < 0 or points.max() > 1:
        raise InputError(
            f"{subject}: coordinates must be fractions from 0 to 1, not pixels; "
            "divide X by the frame's width and Y by its height"
        )
    if len(points) == 2:
        (left, top), (right, bottom) = points.min(0), points.max(0)
        points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    polygon = tuple((x, y) for x, y in points.tolist())
    if compute_coverage([polygon], np.array([[0.0, 0, 1, 1]]))[0] < _MIN_AREA:
        raise InputError(f"{subject}: has zero area; two points are LEFT,TOP,RIGHT,BOTTOM")
    return polygon


def includes_regions(regions: CameraRegions, others: CameraRegions) -> bool:
    """Return whether `regions` has every polygon of `others`."""
    return all(set(own) >= set(other) for own, other in zip(regions, others, strict=True))
