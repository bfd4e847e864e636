"""Encodes browser-compatible video, and draws and blurs boxes on frames."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from typing import Any, BinaryIO

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reidmix.media.boxes import Boxes, clip_boxes
from reidmix.media.frames import Frame

_TICKS_PER_SECOND = 90_000
MAX_DISPLAY_SIZE = (1280, 960)  # width and height
_COLOURS = ("#e6194b", "#3cb44b", "#ffb000", "#4363d8", "#f58231", "#b05cd6", "#00b5c8", "#f032e6", "#8fb800")


@contextmanager
def open_video_writer(
    file: BinaryIO, size: tuple[float, float], frame_rate: float, pixel_aspect: float = 1
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield `write_frame(image, timestamp)`, which encodes H.264 in MP4 to `file`. `size` is (width, height)."""
    with av.open(file, "w", "mp4") as container:
        stream: Any = container.add_stream(
            "h264", Fraction(frame_rate).limit_denominator(1001), options={"preset": "veryfast"}
        )
        stream.codec_context.width, stream.codec_context.height = (max(2, round(side / 2) * 2) for side in size)
        stream.codec_context.pix_fmt, stream.codec_context.time_base = "yuv420p", Fraction(1, _TICKS_PER_SECOND)
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect).limit_denominator(1000)

        def write_frame(image: Image.Image, timestamp: float) -> None:
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            frame.pts, frame.time_base = round(timestamp * _TICKS_PER_SECOND), Fraction(1, _TICKS_PER_SECOND)
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode())


def draw_box(image: Image.Image, box: Sequence[float], colour_index: int, label: str) -> None:
    """Draw `box` (left, top, right, bottom) and `label` on `image`. `colour_index` wraps around the palette."""
    draw, colour = ImageDraw.Draw(image), _COLOURS[colour_index % len(_COLOURS)]
    font = _load_font(max(11, image.height // 36))
    draw.rectangle(tuple(box), outline=colour, width=max(2, image.height // 300))
    if not label:
        return
    label_origin = (max(0, box[0]) + 2, max(0, box[1]))
    left, _, right, bottom = draw.textbbox(label_origin, label, font)
    draw.rectangle((left - 2, label_origin[1], right + 2, bottom + 2), colour)
    draw.text(label_origin, label, "white", font)


def compute_display_size(width: int, height: int, pixel_aspect: float) -> tuple[int, int]:
    scale = min(1, MAX_DISPLAY_SIZE[0] / (width * pixel_aspect), MAX_DISPLAY_SIZE[1] / height)
    return max(2, 2 * round(width * pixel_aspect * scale / 2)), max(2, 2 * round(height * scale / 2))


def render_redacted_frame(frame: Frame, target_box: Boxes | None, other_boxes: Boxes) -> Image.Image:
    """Render `frame` at display size, with `target_box` outlined and `other_boxes` blurred.

    Where another box overlaps `target_box`, only its head region is blurred, so that the target stays visible.
    """
    size = compute_display_size(frame.width, frame.height, frame.pixel_aspect)
    scale = np.tile(np.divide(size, (frame.width, frame.height)), 2)
    original = Image.fromarray(np.ascontiguousarray(frame.to_scaled_array(*size, "rgb24")))
    image, other_boxes = original.copy(), other_boxes * scale
    margins = 0.1 * (other_boxes[:, 2:] - other_boxes[:, :2])
    _blur_boxes(image, other_boxes + np.concatenate([-margins, margins], 1))
    if target_box is not None:
        (target_pixels,), (is_inside,) = clip_boxes(target_box[None] * scale, *size)
        if is_inside:
            image.paste(original.crop(box := tuple(target_pixels.tolist())), box)
            head_boxes = other_boxes.copy()
            head_boxes[:, 3] = head_boxes[:, 1] + (head_boxes[:, 3] - head_boxes[:, 1]) / 5
            _blur_boxes(image, head_boxes)
            quarter_width = (box[2] - box[0]) // 4
            image.paste(
                original.crop(centre_box := (box[0] + quarter_width, box[1], box[2] - quarter_width, box[3])),
                centre_box,
            )
            _blur_boxes(image, head_boxes[other_boxes[:, 3] > target_pixels[3]])  # people in front of the target
            draw_box(image, box, 2, "")
    return image


def _blur_boxes(image: Image.Image, boxes: Boxes) -> None:
    """Downsample each box to a width of 3 pixels and upsample it again, so that no face can be recovered."""
    pixel_boxes, is_valid = clip_boxes(boxes, *image.size)
    for box in pixel_boxes[is_valid].tolist():
        region = image.crop(box)
        downsampled = region.resize((3, max(1, min(5, round(2 * region.height / region.width)))), Image.Resampling.BOX)
        image.paste(downsampled.resize(region.size, Image.Resampling.BICUBIC), box)


def encode_jpeg(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return buffer.getvalue()


_load_font = cache(ImageFont.load_default)
