"""The only module that converts images to batches of arrays and tensors."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reidmix.media.images import Channels, ImageLike, read_image

if TYPE_CHECKING:
    import torch

Size = tuple[int, int]  # height, width
Pixels = NDArray[np.uint8]  # RGB, (batch, height, width, 3)


def resize_image(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size[::-1], Image.Resampling.BILINEAR)


def load_pixels(images: Iterable[ImageLike], size: Size, channels: Channels = "rgb") -> Pixels:
    """Read `images`, resize them bilinearly to `size`, and stack them into one batch."""
    return np.stack([np.asarray(resize_image(read_image(image, channels), size)) for image in images])


def pixels_to_tensor(pixels: Pixels) -> torch.Tensor:
    """Return `pixels` as a uint8 tensor of shape (batch, 3, height, width)."""
    import torch

    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def load_batch(images: Iterable[ImageLike], size: Size) -> torch.Tensor:
    return pixels_to_tensor(load_pixels(images, size))


def to_unit_range(pixels: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move the uint8 batch `pixels` to `device` and scale it to 0..1, the input range of every network."""
    # On Apple's GPUs, a non-blocking copy can read memory that has already been freed.
    return pixels.to(device, non_blocking=device.type == "cuda").float().div_(255)
