"""Scheduling the regions in which to look for people who are not tracked yet.

A frame has a pyramid of levels, from the whole frame in a small input up to about its own resolution. A level examines
only the cells that changed since it last did. It does so often where it has recently been needed to see somebody, and
seldom elsewhere.
"""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.changes import Changes, to_slices
from reidmix.detection.mosaic import Network, Region, merge_regions, split_region
from reidmix.media.boxes import Boxes

COARSEST_AREA, COARSEST_MAX_HEIGHT = 512 * 384, 400  # of the whole frame, in input pixels
FINEST_AREA, FINEST_SCALE_RANGE = 1536 * 864, (0.8, 1.5)  # a smaller frame is enlarged towards this area
MAX_FINEST_AREA = 3072 * 1728  # which bounds the cost of a frame larger than 4K
MAX_LEVEL_RATIO = 3.2  # between the scales of adjacent levels
MIN_RELIABLE_HEIGHT = 64  # input pixels; a smaller person needs the next level
# A level is due after its regions' input pixels over a rate, within a range. All are in sampling intervals.
COARSEST_INTERVAL, MIN_INTERVAL = 4, 2
NEEDED_PIXEL_RATE, MAX_NEEDED_INTERVAL = 50_000, 5
UNNEEDED_PIXEL_RATE, MAX_UNNEEDED_INTERVAL = 25_000, 24
# A few cells that change all the time without a person, such as a clock's, are not examined.
ACTIVITY_FRAME_COUNT, MIN_FLICKER_ACTIVITY, MAX_FLICKER_SHARE = 100, 0.25, 0.01
NEEDED_SECONDS = 3600.0  # for which a level is needed where it saw somebody
MAX_PIXELS_PER_INTERVAL = 900_000  # regions past this wait for the next frame
_PADDING_PIXELS = np.array([16, 24])  # of the input, around changed cells
_OWN_MARGINS = np.array([-0.12, -0.03, 0.12, 0.03])  # in box heights; limbs and shadows move outside a box


def compute_level_scales(width: float, height: float) -> list[float]:
    """Return the scales in ascending order."""
    coarsest = min(math.sqrt(COARSEST_AREA / (width * height)), COARSEST_MAX_HEIGHT / height)
    finest = float(np.clip(math.sqrt(FINEST_AREA / (width * height)), *FINEST_SCALE_RANGE))
    finest = min(finest, math.sqrt(MAX_FINEST_AREA / (width * height)))
    return space_levels(coarsest, finest)


def space_levels(coarsest: float, finest: float) -> list[float]:
    if finest < 1.3 * coarsest:
        return [coarsest]
    return np.geomspace(coarsest, finest, 1 + math.ceil(math.log(finest / coarsest, MAX_LEVEL_RATIO))).tolist()


class DiscoverySchedule:
    def __init__(self, network: Network, changes: Changes, pixel_aspect: float, scales: list[float]) -> None:
        """`changes` gives the geometry of the frames, and `scales` the levels in ascending order."""
        self.frame_size, self._network, self._pixel_aspect = changes.frame_size, network, pixel_aspect
        self._scales = scales
        shape = (len(self._scales), *changes.cells.shape)
        self._is_dirty = np.zeros(shape, bool)
        self._activity = np.zeros(shape[1:], np.float32)  # a moving average of each cell's changes
        self._needed_until = np.full(shape, -math.inf)  # in seconds
        self._elapsed = np.full((len(self._scales), 2), math.inf)  # intervals since the needed cells, and all, were due
        self._queue: deque[Region] = deque()

    @property
    def has_queued_regions(self) -> bool:
        return bool(self._queue)

    def record_people(self, boxes: Boxes, timestamp: float) -> None:
        """Mark the level that each of `boxes` needs, around it. No finer level need examine the box itself."""
        heights = boxes[:, 3] - boxes[:, 1]
        levels = (heights[:, None] * self._scales[:-1] < MIN_RELIABLE_HEIGHT).sum(1).tolist()
        surroundings = to_slices(boxes + heights[:, None] * [-2, -0.3, 2, 0.3], self.frame_size, self._is_dirty)
        for level, area, own_area in zip(
            levels,
            surroundings,
            to_slices(boxes + heights[:, None] * _OWN_MARGINS, self.frame_size, self._is_dirty),
            strict=True,
        ):
            self._needed_until[level, *area] = timestamp + NEEDED_SECONDS
            self._is_dirty[level + 1 :, *own_area] = False
            self._activity[area] = 0

    def record_changes(self, changes: Changes) -> None:
        self._activity += (changes.cells - self._activity) / ACTIVITY_FRAME_COUNT
        is_flickering = self._activity >= MIN_FLICKER_ACTIVITY
        self._is_dirty |= changes.cells & ~(is_flickering & (is_flickering.mean() <= MAX_FLICKER_SHARE))

    def select_regions(self, timestamp: float, interval_count: float) -> list[Region]:
        """Return the regions to examine now, `interval_count` sampling intervals after the previous call."""
        self._elapsed += interval_count + 0.05
        regions = []
        if self._elapsed[0, 0] >= COARSEST_INTERVAL:
            regions = self._cover_cells(0, self._is_dirty[0])
            self._elapsed[0], self._is_dirty[0] = 0, False
        for level in () if self._queue else range(1, len(self._scales)):
            self._queue += self._take_due_regions(level, timestamp)
        pixel_budget = MAX_PIXELS_PER_INTERVAL * interval_count
        while self._queue and pixel_budget > 0:
            regions.append(self._queue.popleft())
            pixel_budget -= regions[-1].compute_size(self._pixel_aspect).prod()
        return regions

    def _take_due_regions(self, level: int, timestamp: float) -> list[Region]:
        """Return all of a level's changed regions if they are due, or else the needed ones if those are."""
        is_dirty = self._is_dirty[level]
        for index, cells, pixel_rate, max_interval in (
            (1, is_dirty, UNNEEDED_PIXEL_RATE, MAX_UNNEEDED_INTERVAL),
            (0, is_dirty & (self._needed_until[level] > timestamp), NEEDED_PIXEL_RATE, MAX_NEEDED_INTERVAL),
        ):
            elapsed = self._elapsed[level, index]
            if elapsed >= MIN_INTERVAL and (regions := self._cover_cells(level, cells)):
                pixel_count = sum(region.compute_size(self._pixel_aspect).prod() for region in regions)
                if elapsed >= min(pixel_count / pixel_rate, max_interval):
                    self._elapsed[level, : index + 1], self._is_dirty[level] = 0, is_dirty & ~cells
                    return regions
        return []

    def _cover_cells(self, level: int, cells: NDArray[np.bool_]) -> list[Region]:
        """Return tiles that cover `cells`."""
        if not cells.any():
            return []
        from scipy import ndimage  # slow to import

        areas = ndimage.find_objects(ndimage.label(cells, np.ones((3, 3)))[0])
        boxes = np.array([(columns.start, rows.start, columns.stop, rows.stop) for rows, columns in areas], float)
        scale, frame_box = self._scales[level], np.tile(self.frame_size, 2)
        boxes = boxes * frame_box / np.tile(cells.shape[::-1], 2) + np.r_[-_PADDING_PIXELS, _PADDING_PIXELS] / scale
        regions = merge_regions(boxes.clip(0, frame_box), np.full(len(boxes), scale), 1)
        return [tile for region in regions for tile in split_region(region, self._network.max_size, self._pixel_aspect)]
