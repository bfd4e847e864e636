"""Finding the parts of a camera's picture that change from one analysed frame to the next."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.camera_motion import NO_MOTION, CameraMotion, estimate_camera_motion
from reidmix.media.boxes import Boxes
from reidmix.media.frames import Frame

CELL_SIZE = 4  # thumbnail pixels; a thumbnail's sides are multiples of it
_MAX_REDUCTION, _MIN_THUMBNAIL_AREA = 8, 160 * 120
_CHANGE_THRESHOLD = 9  # grey levels, after a thumbnail has averaged the sensor's noise
_MIN_MOVING_CAMERA_SHARE = 0.25  # of the cells; if fewer change, the camera is fixed


class Changes(NamedTuple):
    pixels: NDArray[np.bool_]  # of the thumbnail
    cells: NDArray[np.bool_]
    frame_size: tuple[int, int]  # width and height
    camera_motion: CameraMotion

    def compute_changed_shares(self, boxes: Boxes) -> NDArray[np.float64]:
        """Return the share of each box's pixels that changed. It is 1 if the camera moved."""
        if self.camera_motion != NO_MOTION:
            return np.ones(len(boxes))
        areas = (self.pixels[area] for area in to_slices(boxes, self.frame_size, self.pixels))
        return np.array([np.count_nonzero(pixels) / max(1, pixels.size) for pixels in areas])


def to_slices(boxes: Boxes, frame_size: tuple[int, int], grid: NDArray[np.generic]) -> list[tuple[slice, slice]]:
    """Return the rows and columns of `grid`, which spans the frame, that each of `boxes` touches."""
    scaled = (boxes * np.tile(np.divide(grid.shape[:-3:-1], frame_size), 2)).clip(0)
    corners = np.hstack([np.floor(scaled[:, :2]), np.ceil(scaled[:, 2:])]).astype(int)
    return [(slice(top, bottom), slice(left, right)) for left, top, right, bottom in corners.tolist()]


class ChangeDetector:
    """Compares each pixel of a thumbnail with its value at its last change, so that slow changes add up."""

    def __init__(self) -> None:
        self._frame_size = (0, 0)
        self._reference = self._previous = np.empty((0, 0), np.int16)

    def detect_changes(self, frame: Frame) -> Changes:
        """Everything has changed in the first frame, and in a frame of another size."""
        size = frame.width, frame.height
        reduction = min(_MAX_REDUCTION, max(1, math.sqrt(math.prod(size) / _MIN_THUMBNAIL_AREA)))
        column_count, row_count = (math.ceil(side / reduction / CELL_SIZE) for side in size)
        thumbnail = frame.to_scaled_array(CELL_SIZE * column_count, CELL_SIZE * row_count, "gray").astype(np.int16)
        if is_first := size != self._frame_size:
            self._frame_size, self._reference = size, np.full_like(thumbnail, -256)
        pixels = np.abs(thumbnail - self._reference) > _CHANGE_THRESHOLD
        np.copyto(self._reference, thumbnail, where=pixels)
        cells = pixels.reshape(row_count, CELL_SIZE, -1).any(1).reshape(row_count, -1, CELL_SIZE).any(2)
        may_have_moved = not is_first and cells.mean() >= _MIN_MOVING_CAMERA_SHARE
        motion = estimate_camera_motion(self._previous, thumbnail, frame.width) if may_have_moved else NO_MOTION
        self._previous = thumbnail
        return Changes(pixels, cells, size, motion)
