"""Building the frozen towers from a checkpoint in open_clip's format."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from reidmix.errors import InputError, format_suggestion
from reidmix.files import compute_sha256
from reidmix.models.backbones import hub
from reidmix.models.backbones.int8 import build_quantized_linear
from reidmix.models.backbones.vit import Attention, Block, ImageTower, Linear, Norm, TextTower

CONFIG_FILE, WEIGHTS_FILE = "open_clip_config.json", "open_clip_model.safetensors"
QUICK_GELU_SCALE = 1.702
# The config keys of a standard CLIP ViT. Any other key selects an unsupported architecture.
_SUPPORTED_CONFIG_KEYS = {
    "vision_cfg": {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio", "patch_dropout"},
    "text_cfg": {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"},
}

TensorReader = Callable[[str], Tensor]


class ClipCheckpoint:
    def __init__(self, name: str) -> None:
        """`name` is a Hub repository, a directory, or one of open_clip's `architecture:weights` pairs."""
        name = _resolve_repository(name) if name.startswith("ViT-") and ":" in name else name
        config_path = hub.resolve_backbone_file(name, CONFIG_FILE, WEIGHTS_FILE)
        try:
            self.config: dict[str, Any] = json.loads(config_path.read_bytes())["model_cfg"]
            unsupported_keys = sorted(
                key
                for tower, supported_keys in _SUPPORTED_CONFIG_KEYS.items()
                for key in self.config[tower].keys() - supported_keys
            )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{config_path}: not an open_clip configuration ({error!r})") from error
        if unsupported_keys or not isinstance(self.config["vision_cfg"].get("layers", 12), int):
            cause = ", ".join(unsupported_keys) or "ResNet layers"
            raise InputError(f"backbone {name}: not a standard CLIP ViT; its config sets {cause}")
        self.path = hub.resolve_backbone_file(name, WEIGHTS_FILE)

    @cached_property
    def checksum(self) -> str:
        return compute_sha256(self.path)

    def build_image_tower(self, dtype: torch.dtype = torch.float32, int8: bool = False) -> ImageTower:
        """With `int8`, the last block is not quantized: it processes only the class token, and so costs little."""
        config = self.config["vision_cfg"]
        linear_factories = [build_quantized_linear if int8 else Linear] * (config.get("layers", 12) - 1) + [Linear]
        head_count = config.get("width", 768) // config.get("head_width", 64)
        with hub.open_tensors(self.path) as file:

            def read_tensor(key: str) -> Tensor:
                return file.get_tensor(f"visual.{key}").float()

            return ImageTower(
                read_tensor("conv1.weight"),
                read_tensor("class_embedding"),
                read_tensor("positional_embedding"),
                [
                    Norm(*_read_weight_and_bias(read_tensor, "ln_pre")),
                    Norm(*_read_weight_and_bias(read_tensor, "ln_post")),
                ],
                [
                    self._build_block(read_tensor, index, head_count, build_linear).to(dtype)
                    for index, build_linear in enumerate(linear_factories)
                ],
                Linear(read_tensor("proj").T),
            ).to(dtype)

    def build_text_tower(self, learned_token_count: int, dtype: torch.dtype = torch.float32) -> TextTower:
        """Build the tower for the prompt "A photo of a X X X X person.", with `learned_token_count` X's."""
        from open_clip.tokenizer import SimpleTokenizer  # slow to import, and only training needs it

        tokenizer = SimpleTokenizer()
        prefix = [tokenizer.sot_token_id, *tokenizer.encode("A photo of a")]
        suffix = [*tokenizer.encode("person."), tokenizer.eot_token_id]
        config = self.config["text_cfg"]
        with hub.open_tensors(self.path) as file:

            def read_tensor(key: str) -> Tensor:
                return file.get_tensor(key).float()

            token_embeddings = read_tensor("token_embedding.weight")
            lengths = [len(prefix), learned_token_count, len(suffix)]
            positions = read_tensor("positional_embedding")[: sum(lengths)]
            prefix_positions, learned_positions, suffix_positions = positions.split(lengths)
            return TextTower(
                token_embeddings[prefix] + prefix_positions,
                learned_positions,
                token_embeddings[suffix] + suffix_positions,
                Norm(*_read_weight_and_bias(read_tensor, "ln_final")),
                [
                    self._build_block(read_tensor, index, config.get("heads", 8))
                    for index in range(config.get("layers", 12))
                ],
                Linear(read_tensor("text_projection").T),
            ).to(dtype)

    def _build_block(
        self, read_tensor: TensorReader, index: int, head_count: int, build_linear: Callable[..., Linear] = Linear
    ) -> Block:
        prefix = f"transformer.resblocks.{index}"
        weight, bias = read_tensor(f"{prefix}.attn.in_proj_weight"), read_tensor(f"{prefix}.attn.in_proj_bias")
        width = weight.shape[1]
        scale = (width // head_count) ** -0.5
        attention = Attention(
            Norm(*_read_weight_and_bias(read_tensor, f"{prefix}.ln_1")),
            build_linear(weight[:width] * scale, bias[:width] * scale),
            build_linear(weight[width:], bias[width:]),
            build_linear(*_read_weight_and_bias(read_tensor, f"{prefix}.attn.out_proj")),
            head_count,
        )
        up, up_bias = _read_weight_and_bias(read_tensor, f"{prefix}.mlp.c_fc")
        down, down_bias = _read_weight_and_bias(read_tensor, f"{prefix}.mlp.c_proj")
        activation: nn.Module = nn.GELU()
        if self.config.get("quick_gelu"):  # x·σ(cx) = SiLU(cx)/c: one kernel, with c folded into the weights
            up, up_bias, down = up * QUICK_GELU_SCALE, up_bias * QUICK_GELU_SCALE, down / QUICK_GELU_SCALE
            activation = nn.SiLU()
        norm = Norm(*_read_weight_and_bias(read_tensor, f"{prefix}.ln_2"))
        return Block(
            attention, nn.Sequential(norm, build_linear(up, up_bias), activation, build_linear(down, down_bias))
        )


def _resolve_repository(name: str) -> str:
    from open_clip import pretrained  # slow to import

    architecture, _, tag = name.partition(":")
    if repository := pretrained.get_pretrained_cfg(architecture, tag).get("hf_hub"):
        return repository.rstrip("/")
    raise InputError(
        f"backbone {name}: unknown to open_clip; {format_suggestion(name, pretrained.list_pretrained(as_str=True))}"
    )


def _read_weight_and_bias(read_tensor: TensorReader, layer_name: str) -> tuple[Tensor, Tensor]:
    return read_tensor(f"{layer_name}.weight"), read_tensor(f"{layer_name}.bias")
