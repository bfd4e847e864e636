import json

import open_clip
import torch
from safetensors.torch import save_file

from support.three_cameras import scenes, site_gallery  # noqa: F401 (fixtures)

TINY_CLIP = {
    "embed_dim": 24,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 64, "layers": 5, "width": 32, "head_width": 16, "patch_size": 16},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}


def write_clip(directory, config):
    """Save a random CLIP to `directory` in open_clip's format, and return it. Biases and norm scales are perturbed from
    their initial values.
    """
    torch.manual_seed(0)
    clip = open_clip.CLIP(**config).eval()
    with torch.no_grad():
        for parameter in clip.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(clip.state_dict(), directory / "open_clip_model.safetensors")
    return clip
