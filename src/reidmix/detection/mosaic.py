"""Running a detector network on regions of a frame. Each has its own scale, and they are packed into few inputs."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.detections import Detections
from reidmix.media.boxes import Boxes, compute_areas
from reidmix.media.frames import Frame

_GUTTER_PIXELS, _BACKGROUND_VALUE = 4, 114  # between regions
_TILE_OVERLAP_PIXELS = np.array([48, 96])  # horizontal and vertical, in the network's input
_EDGE_PIXELS = 1.5  # of the input; a box this close to a region's edge is truncated by it


class Network(ABC):
    """A detector network. Implementations are thread-safe."""

    # The sizes that an input may have, in ascending order. Each new size costs a runtime several inputs' time.
    widths: Sequence[int]
    heights: Sequence[int]
    person_height: float  # in pixels of the input, from which a larger scale gains little

    @property
    def max_size(self) -> tuple[int, int]:
        return self.widths[-1], self.heights[-1]

    @abstractmethod
    def detect_images(self, images: Iterable[NDArray[np.uint8]]) -> list[Detections]:
        """Return the people in each RGB image, in its pixels."""


class Region(NamedTuple):
    box: Boxes  # (4,), in pixels of the frame
    scale: float  # input pixels for one pixel of the frame's height

    def compute_size(self, pixel_aspect: float) -> NDArray[np.intp]:
        """Return the width and height in the network's input."""
        size = (self.box[2:] - self.box[:2]) * self.scale * [pixel_aspect, 1]
        return size.round().astype(np.intp).clip(1)


def merge_regions(boxes: Boxes, scales: NDArray[np.float64], max_scale_ratio: float) -> list[Region]:
    """Replace regions by their bounding box, at the larger scale, wherever that takes fewer input pixels.

    No region's scale grows by more than `max_scale_ratio`.
    """
    order = np.argsort(-scales, kind="stable")
    boxes, scales = boxes[order], scales[order]
    min_scales, is_kept = scales.copy(), np.ones(len(boxes), bool)
    for index in range(len(boxes)):
        while is_kept[index]:
            unions = np.hstack([np.minimum(boxes[:, :2], boxes[index, :2]), np.maximum(boxes[:, 2:], boxes[index, 2:])])
            union_scales, costs = np.maximum(scales, scales[index]), compute_areas(boxes) * scales**2
            savings = costs + costs[index] - compute_areas(unions) * union_scales**2
            savings[~is_kept | (union_scales > max_scale_ratio * np.minimum(min_scales, min_scales[index]))] = 0
            savings[index] = 0
            if savings[other := savings.argmax()] <= 0:
                break
            boxes[index], scales[index], is_kept[other] = unions[other], union_scales[other], False
            min_scales[index] = min(min_scales[index], min_scales[other])
    return [Region(box, scale) for box, scale in zip(boxes[is_kept], scales[is_kept].tolist(), strict=True)]


def split_region(region: Region, max_size: tuple[int, int], pixel_aspect: float) -> list[Region]:
    """Return overlapping tiles of `region`, each of which fits into `max_size`."""
    size = region.compute_size(pixel_aspect)
    overlap = np.minimum(_TILE_OVERLAP_PIXELS, np.array(max_size) // 3)
    counts = np.ceil((size - overlap) / (max_size - overlap)).clip(1).astype(int)
    if (counts == 1).all():
        return [region]
    frame_pixels = (region.box[2:] - region.box[:2]) / size
    step = (size - overlap) / counts
    origins = (region.box[:2] + step * index * frame_pixels for index in product(*map(range, counts)))
    return [Region(np.r_[origin, origin + (step + overlap) * frame_pixels], region.scale) for origin in origins]


def pack_rectangles(
    sizes: NDArray[np.intp], widths: Sequence[int], heights: Sequence[int]
) -> tuple[list[tuple[int, int]], NDArray[np.intp]]:
    """Return the sizes of canvases, and the (canvas index, left, top) of each (width, height) of `sizes`.

    The tallest remaining rectangle sets a canvas's height. The others fill it from the left, by the guillotine method.
    """
    positions, canvas_sizes = np.zeros((len(sizes), 3), np.intp), list[tuple[int, int]]()
    remaining = np.argsort(-sizes[:, 1], kind="stable").tolist()
    while remaining:
        canvas_height = heights[bisect_left(heights, sizes[remaining[0], 1])]
        free_areas, used_width = [(0, 0, widths[-1], canvas_height)], 0  # left, top, width, height
        for index in remaining.copy():
            width, height = sizes[index].tolist()
            if fitting_areas := [area for area in free_areas if width <= area[2] and height <= area[3]]:
                free_areas.remove(area := min(fitting_areas))
                left, top, free_width, free_height = area
                right, bottom = left + width + _GUTTER_PIXELS, top + height + _GUTTER_PIXELS
                free_areas.append((left, bottom, width, top + free_height - bottom))
                free_areas.append((right, top, left + free_width - right, free_height))
                positions[index], used_width = (len(canvas_sizes), left, top), max(used_width, left + width)
                remaining.remove(index)
        canvas_sizes.append((widths[bisect_left(widths, used_width)], canvas_height))
    return canvas_sizes, positions


def detect_regions(network: Network, frame: Frame, regions: Sequence[Region]) -> tuple[Detections, NDArray[np.bool_]]:
    """Return the detections in pixels of `frame`, and a mask of those that an edge of their region truncates."""
    tiles = [tile for region in regions for tile in split_region(region, network.max_size, frame.pixel_aspect)]
    sizes = np.array([tile.compute_size(frame.pixel_aspect) for tile in tiles], np.intp).reshape(-1, 2)
    sizes = np.minimum(sizes, network.max_size)
    canvas_sizes, positions = pack_rectangles(sizes, network.widths, network.heights)
    canvas_indices, origins = positions[:, 0], positions[:, 1:]

    def render_canvas(canvas_index: int) -> NDArray[np.uint8]:
        canvas = np.full((*canvas_sizes[canvas_index][::-1], 3), _BACKGROUND_VALUE, np.uint8)
        for index in np.flatnonzero(canvas_indices == canvas_index):
            (left, top), (width, height) = origins[index].tolist(), sizes[index].tolist()
            canvas[top : top + height, left : left + width] = frame.resize_region(
                tiles[index].box.tolist(), width, height
            )
        return canvas

    # Each canvas is rendered while the network runs on the previous ones.
    results, parts, truncations = (
        network.detect_images(map(render_canvas, range(len(canvas_sizes)))),
        [],
        [np.empty(0, bool)],
    )
    for tile, canvas_index, origin, size in zip(tiles, canvas_indices, origins, sizes, strict=True):
        boxes, scores = results[canvas_index]
        boxes = boxes - np.tile(origin, 2)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        is_inside = ((centres >= 0) & (centres < size)).all(1)
        boxes = boxes[is_inside].clip(0, np.tile(size, 2))
        is_inner_edge = np.abs(tile.box - [0, 0, frame.width, frame.height]) > 0.5
        truncations.append(((np.abs(boxes - [0, 0, *size]) < _EDGE_PIXELS) & is_inner_edge).any(1))
        frame_boxes = boxes * np.tile((tile.box[2:] - tile.box[:2]) / size, 2) + np.tile(tile.box[:2], 2)
        parts.append(Detections(frame_boxes, scores[is_inside]))
    return Detections.concatenate(parts), np.concatenate(truncations)
