"""The optimised towers against open_clip's, with tiny random weights and with pretrained weights."""

import json

import open_clip
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import reidmix
from reidmix import InputError
from reidmix.media.listing import expand_image_paths
from reidmix.media.tensors import load_batch
from reidmix.models.backbones import clip as clip_module
from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.configs import ModaConfig
from reidmix.models.moda import Moda
from support.tiny_clip import TINY_CLIP, write_clip


def encode_reference_image(clip, pixels):
    """Run open_clip's image tower, with its positional embeddings resized as in CLIP-ReID."""
    visual = clip.visual
    grid = visual.positional_embedding[1:].unflatten(0, visual.grid_size).permute(2, 0, 1)[None]
    grid = F.interpolate(grid, [side // visual.patch_size[0] for side in pixels.shape[2:]], mode="bilinear")
    positions = torch.cat([visual.positional_embedding[:1], grid[0].flatten(1).T])
    return torch.func.functional_call(visual, {"positional_embedding": positions}, (pixels - 0.5) / 0.5)


def encode_reference_text(clip, tokens):
    """Run all 77 tokens through open_clip's text tower, with the X placeholders replaced by `tokens`."""
    prompt = open_clip.tokenize("A photo of a " + "X " * tokens.shape[1] + "person.").expand(len(tokens), -1)

    def replace_placeholders(_module, _inputs, token_embeddings):
        return torch.cat([token_embeddings[:, :5], tokens, token_embeddings[:, 5 + tokens.shape[1] :]], 1)

    with clip.token_embedding.register_forward_hook(replace_placeholders):
        return clip.encode_text(prompt)


@pytest.mark.parametrize("quick_gelu", [True, False])
@pytest.mark.parametrize("size", [(64, 64), (96, 32)])
def test_image_tower_matches_open_clip(tmp_path, quick_gelu, size):
    clip = write_clip(tmp_path, TINY_CLIP | {"quick_gelu": quick_gelu})
    tower, pixels = ClipCheckpoint(str(tmp_path)).build_image_tower(), torch.rand(3, 3, *size)
    torch.testing.assert_close(
        tower(tower.run_stem(pixels)).projected, encode_reference_image(clip, pixels), atol=1e-5, rtol=1e-4
    )


def test_second_architecture_matches_open_clip_and_trains(tmp_path, sites):
    config = open_clip.get_model_config("ViT-S-32-alt")
    clip = write_clip(tmp_path / "clip", config)
    tower, pixels = ClipCheckpoint(str(tmp_path / "clip")).build_image_tower(), torch.rand(2, 3, 128, 64)
    torch.testing.assert_close(
        tower(tower.run_stem(pixels)).projected, encode_reference_image(clip, pixels), atol=1e-4, rtol=1e-4
    )
    settings = {"model.backbone": str(tmp_path / "clip"), "data.people": 2, "tokens.epochs": 1}
    encoder = reidmix.load(reidmix.train(sites[:3], tmp_path / "run", recipe="paper", settings=settings, steps=1))
    assert encoder.size == (128, 64)
    assert encoder.dim == config["vision_cfg"]["width"] + config["embed_dim"]


def test_open_clip_name_resolves_to_hub_repository():
    assert clip_module._resolve_repository("ViT-B-16:openai") == ModaConfig().backbone
    with pytest.raises(InputError, match="did you mean ViT-B-32:openai"):
        ClipCheckpoint("ViT-B-32:opnai")


@pytest.mark.parametrize("token_count", [1, 4])
def test_text_tower_matches_77_token_outputs_and_gradients(tiny_clip, token_count):
    directory, clip = tiny_clip
    tokens = (0.02 * torch.randn(3, token_count, 16)).requires_grad_()
    actual, expected = (
        ClipCheckpoint(str(directory)).build_text_tower(token_count)(tokens),
        encode_reference_text(clip, tokens),
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(features.sin().sum(), tokens)[0] for features in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_non_standard_vit_backbone_is_rejected(tmp_path):
    config = TINY_CLIP | {"vision_cfg": {"timm_model_name": "convnext_base"}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with pytest.raises(InputError, match="not a standard CLIP ViT; its config sets timm_model_name"):
        ClipCheckpoint(str(tmp_path))


@pytest.mark.pretrained
class TestPretrainedWeights:
    @pytest.fixture(scope="class")
    @classmethod
    def pretrained_clip(cls):
        checkpoint = ClipCheckpoint(ModaConfig().backbone)
        clip = open_clip.CLIP(**open_clip.get_model_config("ViT-B-16-quickgelu")).eval()
        clip.load_state_dict(load_file(checkpoint.path))
        return checkpoint, clip.requires_grad_(False)

    @pytest.mark.parametrize(("dtype", "min_cosine"), [(torch.float32, 0.9999), (torch.bfloat16, 0.998)])
    def test_untrained_adapters_preserve_clip_output(self, pretrained_clip, sites, dtype, min_cosine):
        checkpoint, clip = pretrained_clip
        embed = Moda(ModaConfig(), checkpoint.build_image_tower(dtype), 3).build_embed_fn()
        for size in ((224, 224), (256, 128)):
            pixels = load_batch(expand_image_paths(sites[:1])[::16], size) / 255
            assert F.cosine_similarity(embed(pixels)[:, 768:], encode_reference_image(clip, pixels)).min() >= min_cosine

    @pytest.mark.parametrize(("dtype", "min_cosine"), [(torch.float32, 0.99999), (torch.bfloat16, 0.998)])
    def test_text_tower_matches_77_token_output(self, pretrained_clip, dtype, min_cosine):
        checkpoint, clip = pretrained_clip
        tokens = 0.02 * torch.randn(3, 4, 512, generator=torch.Generator().manual_seed(0))
        assert (
            F.cosine_similarity(
                checkpoint.build_text_tower(4, dtype)(tokens), encode_reference_text(clip, tokens)
            ).min()
            >= min_cosine
        )

    @pytest.mark.parametrize(("source_count", "millions"), [(3, 15.5), (4, 19.1)])
    def test_stage_2_parameter_count_matches_paper(self, pretrained_clip, source_count, millions):
        model = Moda(ModaConfig(), pretrained_clip[0].build_image_tower(), source_count)
        assert round(sum(p.numel() for p in model.parameters() if p.requires_grad) / 1e6, 1) == millions
