"""A decoded frame, with lazy conversion to arrays."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from reidmix.media.images import Channels, ImageLike, check_channels, read_image
from reidmix.media.regions import Polygon, fill_polygons

_MIN_SPARSE_INTERVAL_SECONDS = 0.45
_MAX_CACHED_REFORMATTERS = 12
_thread_state = threading.local()


class Frame:
    """A decoded frame. Pixel format conversion is lazy."""

    def __init__(self, number: int, second: float, av_frame: av.VideoFrame, pixel_aspect: float = 1) -> None:
        self.number = number
        self.second = second  # seconds since the first frame
        self.interval: float | None = None  # seconds between the frames of its source, if known
        self.pixel_aspect = pixel_aspect  # displayed width over height of one pixel
        self._av_frame = av_frame
        self._lock = threading.Lock()
        self.privacy_masks: tuple[Polygon, ...] = ()  # black in every image, but not in `fingerprint`
        self._pyramid: dict[tuple[int, tuple[Polygon, ...]], NDArray[np.uint8]] = {}  # by reduction factor and masks
        display_matrix: Any = av_frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(display_matrix, np.int32)[:5].tolist() if display_matrix else (1, 0, 0, 0, 1)
        self._transposed = abs(b) > abs(a)
        self._flip_steps = [-1 if sign < 0 else 1 for sign in ((b, c) if self._transposed else (d, a))]
        self.width, self.height = (av_frame.width, av_frame.height)[:: -1 if self._transposed else 1]
        if self._transposed:
            self.pixel_aspect = 1 / pixel_aspect

    @classmethod
    def from_array(cls, pixels: Any, channels: str = "rgb", second: float = 0, number: int = 1) -> Self:
        return cls(number, second, av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), f"{channels}24"))

    @property
    def is_sparse(self) -> bool:
        """Whether its source's frames are so far apart that a person may be in only one."""
        return (self.interval or 0) >= _MIN_SPARSE_INTERVAL_SECONDS

    @cached_property
    def fingerprint(self) -> bytes:
        """32×18 greyscale values: enough to identify the frame, and too few to identify a person."""
        thumbnail = self._convert_pixels(128, 72, "gray")
        return thumbnail.reshape(18, 4, 32, 4).mean((1, 3)).round().astype(np.uint8).tobytes()

    def rgb(self) -> NDArray[np.uint8]:
        """Return the pixels as an RGB array of shape (height, width, 3)."""
        return self._get_reduced_rgb(1)

    def resize_region(self, xyxy: Sequence[float], width: int, height: int) -> NDArray[np.uint8]:
        """Return the region `xyxy`, which must be inside the frame, as an RGB array of `width` × `height`."""
        left, top, right, bottom = xyxy
        if (left, top, right, bottom) == (0, 0, self.width, self.height):
            return self.to_scaled_array(width, height, "rgb24")
        reduction = min((right - left) / width, (bottom - top) / height)
        pixels = self._get_reduced_rgb(2 ** max(0, math.floor(math.log2(reduction))))
        box = np.multiply(xyxy, [pixels.shape[1] / self.width, pixels.shape[0] / self.height] * 2)
        box = box.clip(0, pixels.shape[1::-1] * 2)
        (x0, y0), (x1, y1) = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
        image = Image.fromarray(pixels[y0:y1, x0:x1])
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, tuple(box - [x0, y0] * 2)))

    def clear_cache(self) -> None:
        """Free the converted images, which take twice the memory of a decoded frame."""
        self._pyramid = {}

    def _get_reduced_rgb(self, factor: int) -> NDArray[np.uint8]:
        if (pixels := self._pyramid.get(key := (factor, self.privacy_masks))) is None:
            size = max(1, self.width // factor), max(1, self.height // factor)
            pixels = self._pyramid[key] = self.to_scaled_array(*size, "rgb24")
        return pixels

    def to_scaled_array(self, width: int, height: int, pixel_format: str) -> NDArray[np.uint8]:
        """Return the display-rotated pixels at `width` × `height`, in the FFmpeg format `pixel_format`."""
        pixels = self._convert_pixels(width, height, pixel_format)
        return fill_polygons(pixels, self.privacy_masks) if self.privacy_masks else pixels

    def _convert_pixels(self, width: int, height: int, pixel_format: str) -> NDArray[np.uint8]:
        size = (height, width) if self._transposed else (width, height)
        # Creating a reformatter costs more than a conversion, so each thread caches the most recently used ones.
        get_reformatter = vars(_thread_state).get("get_reformatter") or vars(_thread_state).setdefault(
            "get_reformatter", lru_cache(_MAX_CACHED_REFORMATTERS)(lambda *_: VideoReformatter())
        )
        reformatter = get_reformatter(self.width, self.height, size, pixel_format)
        with self._lock:  # PyAV changes the frame's colour tags while it converts
            pixels = reformatter.reformat(
                self._av_frame, *size, pixel_format, interpolation="AREA", threads=1
            ).to_ndarray()
        return (pixels.swapaxes(0, 1) if self._transposed else pixels)[:: self._flip_steps[0], :: self._flip_steps[1]]

    def crop(self, xyxy: NDArray[np.intp]) -> Image.Image:
        """Return the region `xyxy` (left, top, right, bottom), resized to a pixel aspect ratio of 1."""
        left, top, right, bottom = xyxy
        image = read_image(self.rgb()[top:bottom, left:right])
        return image.resize((max(1, round(image.width * self.pixel_aspect)), image.height))


def to_frame(image: ImageLike | Frame, channels: Channels) -> Frame:
    check_channels(channels)
    if isinstance(image, Frame):
        return image
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size:
        return Frame.from_array(image, channels)
    return Frame.from_array(read_image(image, channels))
