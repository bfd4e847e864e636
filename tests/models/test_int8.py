import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reidmix
from reidmix import InputError
from reidmix.media.listing import expand_image_paths
from reidmix.models.backbones.int8 import _HADAMARD, Int8Linear
from reidmix.models.backbones.vit import Linear
from reidmix.runtime import device as device_module
from support.tiny_clip import TINY_CLIP, write_clip

pytestmark = pytest.mark.skipif(not device_module._has_int8(torch.device("cpu")), reason="needs x86 with AVX2")


def compute_relative_errors(layer, x):
    """Return the maximum relative error per token of the forward pass and of the backward pass."""
    results, gradient = [], torch.randn(*x.shape[:-1], len(layer.weight)) * x[..., :1]
    for layer_type in (Int8Linear, Linear):
        y = layer_type(layer.weight, layer.bias)(x.requires_grad_())
        results.append((y, *torch.autograd.grad(y, x, gradient)))
    return [
        ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
        for actual, expected in zip(*results, strict=True)
    ]


@given(st.integers(0, 999), st.integers(1, 40), st.sampled_from([1, 300]))
def test_int8_matmul_error_is_bounded_with_outlier_channel_and_any_token_scale(seed, token_count, outlier_scale):
    torch.manual_seed(seed)
    x = torch.randn(2, token_count, 256) * 10 ** torch.randn(2, token_count, 1)
    x[..., 7] *= outlier_scale
    assert max(compute_relative_errors(Linear(torch.randn(96, 256), torch.randn(96)), x)) < 0.03


@pytest.mark.parametrize("sign", [1, -1])
def test_maximum_inputs_and_weights_do_not_saturate(sign):
    # after the Hadamard rotation, every value is at the maximum
    saturating_row = (torch.ones(8, 32) @ _HADAMARD).view(1, 256)
    assert (
        compute_relative_errors(
            Linear(sign * saturating_row.repeat(64, 1), torch.zeros(64)), saturating_row.repeat(20, 1)
        )[0]
        < 0.01
    )


def test_zero_input_gives_bias_and_non_finite_input_propagates():
    weight, bias = torch.randn(8, 256).index_fill_(0, torch.tensor(3), 0), torch.randn(8)
    assert torch.equal(Int8Linear(weight, bias)(torch.zeros(2, 256)), bias.expand(2, -1))
    for non_finite in (torch.nan, torch.inf):
        assert (
            not Int8Linear(weight, bias)(torch.ones(256).index_fill_(0, torch.tensor(9), non_finite)[None])
            .isfinite()
            .any()
        )


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_int8_training_and_embedding_approximate_fp32_at_any_batch_size(recipe, sites, tmp_path):
    write_clip(tmp_path / "clip", TINY_CLIP | {"vision_cfg": TINY_CLIP["vision_cfg"] | {"width": 256}})
    settings = {"model.backbone": str(tmp_path / "clip"), "data.size": [64, 32], "data.people": 4}
    runs = [
        reidmix.train(sites[:3], tmp_path / name, recipe=recipe, settings=settings, steps=3, precision=name)
        for name in ("fp32", "int8")
    ]
    paths, encoder = expand_image_paths(sites[3:])[:7], reidmix.load(runs[0], device="cpu", precision="int8")
    expected, int8_trained_embeddings = (reidmix.load(run, precision="fp32").embed(paths) for run in runs)
    embeddings, pair_embeddings = encoder.embed(paths), encoder.embed(paths[:2])
    for actual in (embeddings, int8_trained_embeddings):
        assert not np.array_equal(actual, expected)
        assert (actual * expected).sum(1).min() > 0.98
    with torch.autocast("cpu"):
        assert np.array_equal(encoder.embed(paths[:2]), pair_embeddings)
    assert (embeddings * encoder.embed(paths, batch_size=1)).sum(1).min() > 0.99
    copy.deepcopy(encoder.model.network)  # as `adapt` does, after the layers have packed their weights


@pytest.mark.parametrize(("has_fast_bf16", "expected"), [(True, "bf16"), (False, "int8")])
def test_auto_precision_selects_int8_without_fast_bf16(monkeypatch, has_fast_bf16, expected):
    monkeypatch.setattr(device_module, "has_fast_cpu_bf16", lambda: has_fast_bf16)
    hardware = device_module.select_hardware("cpu")
    assert ("int8" if hardware.int8 else hardware.precision) == expected


def test_int8_is_rejected_without_cpu_support(monkeypatch):
    assert not device_module.select_hardware("cpu", "fp32").int8
    monkeypatch.setattr(device_module, "_has_int8", lambda _: False)
    assert not device_module.select_hardware("cpu").int8
    with pytest.raises(InputError, match="AVX2"):
        device_module.select_hardware("cpu", "int8")
