"""Estimating a camera's pan and zoom between two frames, by phase correlation of blocks (Kuglin and Hines, 1975)."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from reidmix.media.boxes import Boxes

_BLOCK_PIXELS = 32
_BLOCK_GRID = (5, 8)  # rows and columns
_MIN_PEAK = 0.25  # of a block's correlation, below which it has no texture or no match
_MIN_BLOCK_COUNT = 6
_FIXED_SHIFT_PIXELS, _MIN_FIXED_SHARE = 0.2, 0.35  # the camera is fixed if this share of the blocks shifts by less


class CameraMotion(NamedTuple):
    """Maps a point of the background from one frame to a later one: `scale` × point + (`x`, `y`)."""

    scale: float = 1
    x: float = 0
    y: float = 0

    def transform_boxes(self, boxes: Boxes) -> Boxes:
        return boxes * self.scale + [self.x, self.y, self.x, self.y]

    def compose_with(self, later: CameraMotion) -> CameraMotion:
        return CameraMotion(self.scale * later.scale, self.x * later.scale + later.x, self.y * later.scale + later.y)

    def to_inverse(self) -> CameraMotion:
        return CameraMotion(1 / self.scale, -self.x / self.scale, -self.y / self.scale)


NO_MOTION = CameraMotion()


def estimate_camera_motion(previous: NDArray[np.int16], current: NDArray[np.int16], frame_width: int) -> CameraMotion:
    """Compare two greyscale thumbnails. The result is in pixels of their frames, which are `frame_width` wide."""
    shape = np.array(current.shape)
    if shape.min() < 1.5 * _BLOCK_PIXELS:
        return NO_MOTION
    (global_shift,), _ = _correlate_phases(previous[None], current[None])
    max_origins = shape - _BLOCK_PIXELS
    axes = (np.linspace(0, max_origin, count) for max_origin, count in zip(max_origins, _BLOCK_GRID, strict=True))
    origins = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2).round().astype(int)
    shifted_origins = (origins + global_shift.round().astype(int)).clip(0, max_origins)
    shifts, peaks = _correlate_phases(_get_blocks(previous, origins), _get_blocks(current, shifted_origins))
    is_matched = peaks >= _MIN_PEAK
    points, shifts = (origins + _BLOCK_PIXELS / 2)[is_matched], (shifts + shifted_origins - origins)[is_matched]
    if len(points) < _MIN_BLOCK_COUNT or (np.abs(shifts).max(1) < _FIXED_SHIFT_PIXELS).mean() >= _MIN_FIXED_SHARE:
        return NO_MOTION
    zoom, offset = 0.0, np.median(shifts, 0)
    for tolerance in (3, 1.5, 1, 0.5, 0.5):  # iteratively reweighted least squares, so that people are outliers
        weights = 1 / (1 + (((shifts - zoom * points - offset) / tolerance) ** 2).sum(1, keepdims=True)) ** 2
        mean_point, mean_shift = (weights * points).sum(0) / weights.sum(), (weights * shifts).sum(0) / weights.sum()
        centred = points - mean_point
        zoom = (weights * centred * (shifts - mean_shift)).sum() / ((weights * centred**2).sum() + _BLOCK_PIXELS)
        offset = mean_shift - zoom * mean_point
    if np.abs(zoom * points + offset).max() < _FIXED_SHIFT_PIXELS:
        return NO_MOTION
    y, x = (offset * frame_width / shape[1]).tolist()
    return CameraMotion(1 + float(zoom), x, y)


def _get_blocks(image: NDArray[np.int16], origins: NDArray[np.intp]) -> NDArray[np.int16]:
    return sliding_window_view(image, (_BLOCK_PIXELS, _BLOCK_PIXELS))[origins[:, 0], origins[:, 1]]


def _correlate_phases(
    previous: NDArray[np.int16], current: NDArray[np.int16]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the subpixel (row, column) shift of each image of `current`, and its correlation peak in 0..1."""
    count, height, width = previous.shape
    images = np.array([previous, current], np.float32)
    window = np.outer(np.hanning(height), np.hanning(width)).astype(np.float32)
    previous_spectra, spectra = np.fft.rfft2((images - images.mean((2, 3), keepdims=True)) * window)
    cross_power = spectra * previous_spectra.conj()
    surfaces = np.fft.irfft2(cross_power / (np.abs(cross_power) + 1), (height, width))
    rows, columns = np.divmod(surfaces.reshape(count, -1).argmax(1), width)
    offsets = np.arange(-1, 2)
    neighbourhoods = surfaces[
        np.arange(count)[:, None, None],
        (rows[:, None, None] + offsets[:, None]) % height,
        (columns[:, None, None] + offsets) % width,
    ].clip(1e-6)
    centroids = np.stack([neighbourhoods.sum(2) @ offsets, neighbourhoods.sum(1) @ offsets], 1)
    size = np.array([height, width])
    peak_positions = (np.stack([rows, columns], 1) + size // 2) % size - size // 2
    return peak_positions + centroids / neighbourhoods.sum((1, 2))[:, None], neighbourhoods[:, 1, 1].astype(float)
