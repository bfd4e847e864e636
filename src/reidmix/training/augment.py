"""Batched data augmentation, on the device of the input tensor."""

import math
from functools import cache
from typing import Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from reidmix.runtime.device import average_pool
from reidmix.settings import Proportion, Settings
from reidmix.training.repaint import UNIFORM_COUNT, repaint_regions

# Sizes of the blocks of uniform samples per image. Appending a block does not change the earlier blocks' values.
UNIFORM_BLOCK_SIZES = (18, 13, UNIFORM_COUNT)
NUM_UNIFORMS = sum(UNIFORM_BLOCK_SIZES)
_MAX_NOISE_AMPLITUDE = 0.15
_LUMA_WEIGHTS = (0.2989, 0.587, 0.114)


class Augment(Settings):
    """Augmentation settings. The defaults are fast-reid's. Neither paper uses random erasing."""

    flip: Proportion = Field(0.5, description="Probability of a horizontal flip.")
    shift: Proportion = Field(10 / 256, description="Padding before the random crop, as a fraction of the height.")
    zoom: float = Field(0, ge=0, le=0.5, description="Largest random change of scale along each axis.")
    jitter: Proportion = Field(0.5, description="Probability of colour jitter, whose strengths are the next six.")
    brightness: Proportion = Field(0.15, description="Largest change of brightness.")
    contrast: Proportion = Field(0.15, description="Largest change of contrast.")
    saturation: Proportion = Field(0.1, description="Largest change of saturation.")
    hue: float = Field(0.1, ge=0, le=0.5, description="Largest hue rotation, in full turns.")
    cast: Proportion = Field(0, description="Colour cast: the largest change of each channel's gain.")
    gamma: Proportion = Field(0, description="Largest change of the logarithm of the gamma.")
    auto: Proportion = Field(0.1, description="Probability of AutoAugment's ImageNet policy.")
    blur: Proportion = Field(0, description="Probability of blur, by downsampling and upsampling.")
    recolour: Proportion = Field(
        0, description="Probability of any hue rotation. It changes the identity, so use it with `data.live` only."
    )
    repaint: Proportion = Field(
        0, description="Probability that the top, the bottom or the background, each, is repainted. `data.live` only."
    )
    noise: Proportion = Field(0, description="Probability of colour noise, as from a sensor in dim light.")
    shading: Proportion = Field(0, description="Largest gradient of light across the image.")
    shear: float = Field(0, ge=0, le=0.5, description="Largest horizontal shear.")
    grey: Proportion = Field(0, description="Probability of fading towards grey.")
    occlusion: Proportion = Field(0, description="Probability that part of another image covers the legs or a side.")
    truncation: Proportion = Field(0, description="Probability that the legs are cropped off.")

    def apply(self, pixels: Tensor, uniforms: Tensor) -> Tensor:
        """Augment RGB (B, 3, H, W) in 0..1. All randomness comes from `uniforms` (B, NUM_UNIFORMS), in 0..1."""
        uniform_groups = uniforms.T[:, :, None, None, None].split([5, 9, 2, 2, 3, 3, 2, 2, 3, UNIFORM_COUNT])
        geometry, colour, blur, recolour, skew, occlusion, noise, grey, shading, repaint = uniform_groups
        if self.repaint:
            pixels = repaint_regions(pixels, repaint, self.repaint)
        if self.recolour:
            pixels = _rotate_hue(pixels, recolour[1] * (recolour[0] < self.recolour))
        if self.occlusion:
            pixels = _apply_occlusion(pixels, occlusion[0] < self.occlusion, occlusion[1], occlusion[2])
        if self.blur:
            pixels = _apply_blur(pixels, blur[1] * (blur[0] < self.blur))
        pixels = self._apply_affine(pixels, geometry, skew)
        if self.jitter:
            pixels = self._apply_color_jitter(pixels, (2 * colour[1:] - 1) * (colour[0] < self.jitter))
        if self.grey:
            pixels = pixels.lerp_(_to_greyscale(pixels), (0.5 + grey[1] / 2) * (grey[0] < self.grey))
        if self.shading:
            y, x = _build_coordinates(pixels)
            gradient = (2 * shading[0] - 1) * y + (2 * shading[1] - 1) * x
            pixels = pixels.mul_(1 + self.shading * shading[2] * gradient / 2).clamp_(0, 1)
        if self.noise:
            pixels = _add_noise(pixels, _MAX_NOISE_AMPLITUDE * noise[1] * (noise[0] < self.noise), noise[0])
        return pixels

    def scale_degradations(self, fraction: float) -> Self:
        """Return a copy in which the degradations that need a long schedule are multiplied by `fraction`."""
        degradations = ("noise", "shading", "shear", "grey", "occlusion", "truncation")
        return self.copy_with_changes({name: fraction * getattr(self, name) for name in degradations})

    def _apply_affine(self, pixels: Tensor, uniforms: Tensor, skew: Tensor) -> Tensor:
        """Apply a random flip, scale, shear and crop, with zero padding."""
        height, width = pixels.shape[2:]
        max_shift = round(self.shift * height)

        def compute_source_coordinates(length: int, shift: Tensor, zoom: Tensor) -> Tensor:
            centres = torch.arange(1 - length, length, 2, device=pixels.device) / length
            return (
                centres * (1 + self.zoom * (2 * zoom - 1))
                + ((shift * (2 * max_shift + 1)).floor() - max_shift) * 2 / length
            )

        x = compute_source_coordinates(width, uniforms[1], uniforms[2]) * torch.where(uniforms[0] < self.flip, -1, 1)
        y = compute_source_coordinates(height, uniforms[3], uniforms[4]).mT
        if self.shear:
            x = x + self.shear * (2 * skew[0] - 1) * y * height / width
        if self.truncation:  # the upper 55% to 85% is stretched to the full height
            y = y - (y + 1) * (0.15 + 0.3 * skew[2]) * (skew[1] < self.truncation)
        grid = torch.stack(torch.broadcast_tensors(x, y), -1)
        return F.grid_sample(pixels, grid[:, 0], align_corners=False)

    def _apply_color_jitter(self, pixels: Tensor, amounts: Tensor) -> Tensor:
        """Apply colour jitter. `amounts` are in −1..1."""
        pixels = pixels.mul_(1 + self.brightness * amounts[0]).clamp_(0, 1)
        pixels = pixels.lerp_(_to_greyscale(pixels).mean((2, 3), keepdim=True), -self.contrast * amounts[1]).clamp_(
            0, 1
        )
        pixels = pixels.lerp_(_to_greyscale(pixels), -self.saturation * amounts[2]).clamp_(0, 1)
        if self.hue:
            pixels = _rotate_hue(pixels, self.hue * amounts[3])
        if self.gamma:
            pixels = pixels.pow_((self.gamma * amounts[4]).exp())
        return pixels.mul_(1 + self.cast * torch.cat([*amounts[5:]], 1)).clamp_(0, 1) if self.cast else pixels


MILD_AUGMENTATION = Augment(jitter=0.6, brightness=0.3, contrast=0.3, saturation=0.3, hue=0, auto=0, cast=0.06)
STRONG_JITTER = Augment(jitter=0.8, brightness=0.5, contrast=0.4, saturation=0.4, hue=0, cast=0.15, gamma=0.4)
DEGRADED_CAMERA_AUGMENTATION = STRONG_JITTER.copy_with_changes(
    {"zoom": 0.15, "shear": 0.15, "auto": 0}
    | {"blur": 0.6, "noise": 0.4, "shading": 0.6, "grey": 0.1}
    | {"occlusion": 0.2, "truncation": 0.15}
)


def apply_vertical_cutmix(pixels: Tensor, fraction: float) -> Tensor:
    """Apply CutMix along the height: `fraction` of the images take their lower rows from the batch's next image."""
    count, height = round(fraction * len(pixels)), pixels.shape[2]
    cuts = F.pad(torch.linspace(0.3, 0.7, count, device=pixels.device), (0, len(pixels) - count), value=1)
    upper = torch.arange(height, device=pixels.device) < cuts[:, None] * height
    return pixels.where(upper[:, None, :, None], pixels.roll(-1, 0))


def apply_mixup(pixels: Tensor, fraction: float) -> Tensor:
    """Blend each image `i` in the last `fraction` of the batch with image `i − 2`, at weights from 0 to 0.5."""
    if not (count := round(fraction * len(pixels))):
        return pixels
    weights = F.pad(torch.linspace(0, 0.5, count, device=pixels.device), (len(pixels) - count, 0))
    return pixels.lerp(pixels.roll(2, 0), weights[:, None, None, None])


def _build_coordinates(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normalised y (H, 1) and x (W) coordinates, from −1 to 1."""
    y, x = (torch.linspace(-1, 1, side, device=pixels.device) for side in pixels.shape[2:])
    return y[:, None], x


def _apply_occlusion(pixels: Tensor, is_selected: Tensor, side: Tensor, size: Tensor) -> Tensor:
    """Cover 20% to 45% of each selected image, from the bottom, left or right, with the next image flipped."""
    y, x = _build_coordinates(pixels)
    edge_coordinate = torch.where(side < 0.5, y, torch.where(side < 0.75, -x, x))
    return pixels.where(~(is_selected & (edge_coordinate > 0.6 - 0.5 * size)), pixels.roll(-1, 0).flip(2))


def _add_noise(pixels: Tensor, amplitudes: Tensor, seeds: Tensor) -> Tensor:
    """Add uniform noise at half resolution. Each image reads one fixed table at an offset derived from `seeds`."""
    size = (3, pixels.shape[2] // 2, pixels.shape[3] // 2)
    table = _get_noise_table(pixels.device)
    indices = (seeds * 2**24).long() + torch.arange(math.prod(size), device=pixels.device).view(size)
    return pixels.addcmul_(F.interpolate(table[indices % len(table)], pixels.shape[2:]), amplitudes).clamp_(0, 1)


@cache
def _get_noise_table(device: torch.device) -> Tensor:
    return (2 * torch.rand(2**20, generator=torch.Generator().manual_seed(0)) - 1).to(device)


def _to_greyscale(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, 1)
    return (red * _LUMA_WEIGHTS[0]).add_(green, alpha=_LUMA_WEIGHTS[1]).add_(blue, alpha=_LUMA_WEIGHTS[2])


def _rotate_hue(pixels: Tensor, turns: Tensor) -> Tensor:
    """Rotate the colours about the grey axis by `turns`. A third of a turn maps red to green."""
    diagonal_weight, previous_channel_weight, next_channel_weight = (
        (1 + 2 * (2 * math.pi * (turns - offset / 3)).cos()) / 3 for offset in range(3)
    )
    return (
        (pixels * diagonal_weight)
        .addcmul_(pixels.roll(1, 1), previous_channel_weight)
        .addcmul_(pixels.roll(2, 1), next_channel_weight)
        .clamp_(0, 1)
    )


def _apply_blur(pixels: Tensor, strengths: Tensor) -> Tensor:
    """Blur by resampling. A strength of 0.5 gives an effective height of 64 rows, and 1 gives 32 rows."""
    size, result = pixels.shape[2:], pixels
    for level, row_count in enumerate((64, 32)):
        downsampled = average_pool(pixels, (min(row_count, size[0]), min(row_count // 2, size[1])))
        result = result.lerp(F.interpolate(downsampled, size, mode="bilinear"), (2 * strengths - level).clamp(0, 1))
    return result
