"""Bounding boxes: format conversion, overlap and cropping."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reidmix.errors import InputError

Boxes = NDArray[np.float64]  # (n, 4): left, top, right, bottom


def to_numpy(values: Any) -> Any:
    """Convert a torch tensor on any device to a NumPy array. Return any other value unchanged."""
    if not hasattr(values, "detach"):
        return values
    return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).detach().cpu().numpy()


def validate_boxes(xyxy: ArrayLike) -> Boxes:
    try:
        boxes = np.asarray(to_numpy(xyxy), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"boxes must be numbers in the shape (n, 4): {error}") from error
    if boxes.size and (boxes.ndim > 2 or boxes.shape[-1:] != (4,)):
        raise InputError(f"boxes must have the shape (n, 4), as left, top, right, bottom, not {boxes.shape}")
    return boxes.reshape(-1, 4)


def validate_pixel_boxes(xyxy: ArrayLike) -> Boxes:
    boxes = validate_boxes(xyxy)
    if np.abs(boxes).max(initial=0) <= 1.1 and compute_areas(boxes).any():
        raise InputError("boxes must be in pixels, not in 0..1; multiply them by the frame's width and height")
    return boxes


def xywh_to_xyxy(boxes: NDArray[Any]) -> Boxes:
    """Convert (left, top, width, height) to (left, top, right, bottom)."""
    origins, sizes = np.split(boxes.astype(np.float64), 2, axis=-1)
    return np.concatenate([origins, origins + sizes], axis=-1)


def compute_areas(boxes: NDArray[Any]) -> NDArray[np.float64]:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def clip_boxes(boxes: Boxes, width: int, height: int) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return `boxes` clipped to `width` × `height` and rounded to integers, and a mask of the non-empty ones."""
    pixel_boxes = (
        np.where(np.isfinite(boxes).all(1, keepdims=True), boxes, 0)
        .clip(0, [width, height] * 2)
        .round()
        .astype(np.intp)
    )
    return pixel_boxes, compute_areas(pixel_boxes) > 0


def crop_boxes(frame: NDArray[Any], pixel_boxes: NDArray[np.intp]) -> list[NDArray[Any]]:
    return [frame[top:bottom, left:right] for left, top, right, bottom in pixel_boxes]


def compute_iou(boxes_a: NDArray[Any], boxes_b: NDArray[Any]) -> NDArray[np.float64]:
    """Return the intersection over union of `boxes_a` and `boxes_b`, whose shapes must broadcast."""
    intersection_areas = compute_intersection_areas(boxes_a, boxes_b)
    return intersection_areas / np.maximum(compute_areas(boxes_a) + compute_areas(boxes_b) - intersection_areas, 1e-9)


def compute_intersection_areas(boxes_a: NDArray[Any], boxes_b: NDArray[Any]) -> NDArray[np.float64]:
    return (
        (np.minimum(boxes_a[..., 2:], boxes_b[..., 2:]) - np.maximum(boxes_a[..., :2], boxes_b[..., :2]))
        .clip(0)
        .prod(-1)
    )


def xyxy_to_xywh(boxes: NDArray[Any]) -> NDArray[np.float64]:
    return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)


def parse_box(text: str) -> list[float]:
    try:
        left, top, width, height = map(float, text.replace(",", " ").split())
    except ValueError as error:
        raise InputError(f"a box is LEFT,TOP,WIDTH,HEIGHT in pixels, not {text!r}") from error
    return [left, top, width, height]
