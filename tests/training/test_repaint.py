"""Repainting of garments and backgrounds, on a synthetic figure with uniform colours."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reidmix.training.repaint import UNIFORM_COUNT, UNIFORMS_PER_REGION, repaint_regions

SAMPLE_POSITIONS = {"top": (20, 16), "bottom": (46, 16), "background": (30, 1), "head": (3, 16)}  # row, column


def draw_figures(count):
    pixels = torch.tensor([0.3, 0.9, 0.3]).view(1, 3, 1, 1).repeat(count, 1, 64, 32)
    for rows, colour in ((slice(0, 9), [1, 0.7, 0.9]), (slice(9, 33), [1, 0, 0]), (slice(33, 60), [0, 0, 1])):
        pixels[:, :, rows, 8:24] = torch.tensor(colour).view(3, 1, 1)
    return pixels


@pytest.mark.parametrize(("index", "region"), list(enumerate(["top", "bottom", "background"])))
def test_only_selected_region_changes(index, region):
    pixels, uniforms = draw_figures(4), torch.full((UNIFORM_COUNT, 4, 1, 1, 1), 0.6)
    uniforms[index * UNIFORMS_PER_REGION, 0] = 0
    difference = (repaint_regions(pixels, uniforms, 0.5) - pixels).abs().amax(1)
    assert [name for name, position in SAMPLE_POSITIONS.items() if difference[0][position] > 0.05] == [region]
    assert difference[1:].max() == 0


@given(seed=st.integers(0, 999), height=st.integers(16, 40), width=st.integers(16, 24))
def test_result_is_in_range_and_input_is_unchanged(seed, height, width):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.rand(3, 3, height, width, generator=generator)
    original = pixels.clone()
    result = repaint_regions(pixels, torch.rand(UNIFORM_COUNT, 3, 1, 1, 1, generator=generator), 1)
    assert 0 <= result.min() <= result.max() <= 1
    assert torch.equal(pixels, original)
