"""Synthetic identities for online distillation: give a person's top, bottom or background another colour and texture.

A student memorises the few thousand outfits of its training images. A repainted crop has an outfit that it has not
seen, and the teacher supplies its target.

Coordinates run from −1 (top, left) to 1. Shapes: B batch, H height, W width.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Region(NamedTuple):
    top: float
    bottom: float
    seed_column: float  # the x coordinate of the patch from which the region's colour is sampled


REGIONS = (Region(-0.7, 0.1, 0.0), Region(0.0, 0.85, 0.0), Region(-1.2, 1.2, 0.9))  # top, bottom, background
UNIFORMS_PER_REGION = 8
UNIFORM_COUNT = len(REGIONS) * UNIFORMS_PER_REGION
_MASK_SOFTNESS = 0.03  # in RGB distance
_DONOR_COLOUR_PROBABILITY = 0.3


def repaint_regions(pixels: Tensor, uniforms: Tensor, probability: float) -> Tensor:
    """Repaint each of `REGIONS` of `pixels` (B, 3, H, W) with `probability`. `uniforms` is (UNIFORM_COUNT, B, 1, 1, 1).

    The texture comes from another image of the batch. The original's shading is kept.
    """
    result = pixels
    for index, (region, values) in enumerate(zip(REGIONS, uniforms.split(UNIFORMS_PER_REGION), strict=True)):
        selection, seed_row, tolerance, luminance, hue, chroma, texture, colour_source = values
        seed_colour = _sample_seed_colour(pixels, region, seed_row)
        mask = _compute_mask(pixels, region, seed_colour, 0.15 + 0.4 * tolerance) * (selection < probability)
        donor = _crop_donor(pixels.roll(index + 2, 0), region)
        donor_colour = donor.mean((2, 3), keepdim=True)
        keeps_donor = colour_source < _DONOR_COLOUR_PROBABILITY
        colour = torch.where(keeps_donor, donor_colour, _sample_colour(luminance, hue, chroma))
        texture_gain = torch.where(keeps_donor, 1, texture.square())
        shading_gain = ((colour.mean(1, keepdim=True) + 0.1) / (seed_colour.mean(1, keepdim=True) + 0.1)).clamp(max=1.5)
        offset = colour - texture_gain * donor_colour - shading_gain * seed_colour
        result = result.lerp(donor.mul_(texture_gain).addcmul_(pixels, shading_gain).add_(offset), mask)
    return result.clamp_(0, 1)


def _sample_seed_colour(pixels: Tensor, region: Region, seed_row: Tensor) -> Tensor:
    """Return the mean colour (B, 3, 1, 1) of a small patch in the middle part of `region`."""
    row = region.top + (region.bottom - region.top) * (0.25 + 0.35 * seed_row[:, 0])
    offsets = torch.linspace(-0.08, 0.08, 4, device=pixels.device)
    grid = torch.stack(torch.broadcast_tensors(region.seed_column + 2 * offsets, row + offsets[:, None]), -1)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False).mean((2, 3), keepdim=True)


def _compute_mask(pixels: Tensor, region: Region, seed_colour: Tensor, tolerance: Tensor) -> Tensor:
    """Return (B, 1, H, W) in 0..1: near 1 inside `region` where the RGB distance to `seed_colour` is below `tolerance`.

    A pixel of a garment must also be nearer to `seed_colour` than to the borders of its row, and a pixel of the
    background nearer than to the centre of its row.
    """
    height, width = pixels.shape[2:]
    rows, columns = (torch.linspace(-1, 1, side, device=pixels.device) for side in (height, width))
    is_background = bool(region.seed_column)
    if is_background:
        outside_colour = pixels[..., 3 * width // 8 : 5 * width // 8].mean(3, keepdim=True)
    else:
        outside_colour = (pixels[..., :1] + pixels[..., -1:]) / 2
    distance, outside_distance = ((pixels - c).norm(dim=1, keepdim=True) for c in (seed_colour, outside_colour))
    centrality = 0.4 * (columns.abs() - 0.6) * (1 if is_background else -1)
    row_weight = (30 * torch.minimum(rows - region.top, region.bottom - rows)).sigmoid()[:, None]
    margin = torch.minimum(outside_distance + centrality, tolerance) - distance
    return (F.avg_pool2d(margin, 3, 1, 1, count_include_pad=False) / _MASK_SOFTNESS).sigmoid() * row_weight


def _crop_donor(pixels: Tensor, region: Region) -> Tensor:
    """Return a new tensor with the texture for `region`: a garment's central columns, or the background's border."""
    width = pixels.shape[3]
    columns = slice(0, width // 4) if region.seed_column else slice(width // 3, 2 * width // 3)
    return F.interpolate(pixels[..., columns], pixels.shape[2:], mode="bilinear")


def _sample_colour(luminance: Tensor, hue: Tensor, chroma: Tensor) -> Tensor:
    """Map uniforms to RGB (B, 3, 1, 1). As in real clothes, dark and unsaturated colours are the most frequent."""
    phases = torch.arange(3, device=hue.device).view(3, 1, 1) / 3
    grey = 0.06 + 0.8 * luminance.square()
    return (grey + 0.45 * chroma**3 * grey.sqrt() * (2 * math.pi * (hue - phases)).cos()).clamp(0, 1)
