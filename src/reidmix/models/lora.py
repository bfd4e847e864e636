"""The default recipe's network: frozen CLIP with LoRA, MoDA's adapters and a BNNeck.

A distilled model also has a linear head, which projects into its teacher's embedding space.

Shapes: B batch, W width, R rank.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reidmix.models.backbones.int8 import Int8Linear, Int8Matmul
from reidmix.models.backbones.vit import ImageTower, Linear
from reidmix.models.configs import MAX_BOTTLENECK, LoraConfig, ModaConfig
from reidmix.models.moda import Moda, Route, append_global_weight
from reidmix.models.network import InferenceFn, Network, NetworkOutput
from reidmix.runtime.device import frozen_linear

# In each block. The adapter already follows the attention's output projection.
LORA_TARGETS = ("attention.key_value", "mlp.1", "mlp.3")
EPSILON = 1e-5
HEAD_INIT_STD = 0.004  # of the initial weights; small, so that the first updates dominate them
# The mean and standard deviation of each channel, as CLIP was trained.
CLIP_PIXEL_STATS = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


class LoraAdapterNet(Network):
    def __init__(self, config: LoraConfig, tower: ImageTower, source_count: int) -> None:
        super().__init__()
        self.config, self.dim = config, config.dim or tower.width
        if config.rank:
            tower = tower.copy_with_layers(LORA_TARGETS, lambda layer: LoRALinear(layer, config.rank))
        adapter_config = ModaConfig(**config.model_dump(include={"backbone", "bottleneck", "experts"}), voting=False)
        self.moda, self.neck = Moda(adapter_config, tower, source_count), BNNeck(tower.width)
        self.pixel_stats = nn.Buffer(torch.tensor(CLIP_PIXEL_STATS).view(2, 3, 1, 1), persistent=False)
        self.projection: nn.Module = nn.Identity()
        if config.dim:
            self.projection = nn.Linear(tower.width, config.dim, bias=False)
            nn.init.normal_(self.projection.weight, std=HEAD_INIT_STD)

    def extract_features(self, pixels: Tensor, source: int = 0) -> Tensor:
        """Return the class tokens (B, W) of one source's images, using the global adapter and that source's expert."""
        route = Route(self.moda, [source] if self.moda.experts else [], shared=True)
        return self.moda(self.moda.tower.run_stem(pixels, *self.pixel_stats), route).token

    def head(self, tokens: Tensor, momentum: float = 0.05) -> Tensor:
        """Return the unnormalised embeddings of a training batch's class `tokens`, like `Student.head`."""
        return self.projection(self.neck(tokens, momentum))

    @torch.no_grad()
    def merge_experts(self) -> LoraAdapterNet:
        """Merge the equally weighted experts and the global adapter into one wide adapter, which can be fine-tuned on
        any sources.
        """
        expert_count, width = len(self.moda.experts), self.config.bottleneck * (len(self.moda.experts) + 1)
        if not expert_count or width > MAX_BOTTLENECK:
            return self
        config = self.config.copy_with_changes({"experts": False, "bottleneck": width})
        tower = (
            self.moda.tower.copy_with_layers(LORA_TARGETS, lambda layer: layer.frozen)
            if config.rank
            else self.moda.tower
        )
        with torch.random.fork_rng(devices=[]):
            merged = LoraAdapterNet(config, tower, 1)
        adapters: list[Any] = [*self.moda.experts, self.moda.shared]
        weights = append_global_weight(torch.ones(expert_count, dtype=torch.float64) / expert_count).tolist()
        state = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("moda.experts.")}
        for name in ("down", "down_bias"):
            state[f"moda.shared.{name}"] = torch.cat([getattr(adapter, name) for adapter in adapters], 1)
        state["moda.shared.up"] = torch.cat(
            [weight * adapter.up for weight, adapter in zip(weights, adapters, strict=True)], 2
        )
        state["moda.shared.up_bias"] = sum(
            weight * adapter.up_bias for weight, adapter in zip(weights, adapters, strict=True)
        )
        merged.load_state_dict(state)
        return merged

    @torch.no_grad()
    def build_inference_fn(self) -> InferenceFn:
        tower, route = self.moda.tower, self.moda.build_mixed_route()
        if self.config.rank:
            tower = tower.copy_with_layers(LORA_TARGETS, LoRALinear.merge_weights)
        mean, std = self.neck.running_mean.clone(), (self.neck.running_var + EPSILON).sqrt()
        projection = copy.deepcopy(self.projection)

        def infer(pixels: Tensor) -> NetworkOutput:
            stem = tower.run_stem(pixels, *self.pixel_stats)
            token = tower(stem, lambda block, attended: route.adapt([], block, attended)).token
            return NetworkOutput(F.normalize(projection((token - mean) / std)), token[:, :0, None])

        return infer


class LoRALinear(nn.Module):
    """A frozen layer plus a trained update of low rank (LoRA; Hu et al., 2021), which starts at zero."""

    def __init__(self, frozen: Linear, rank: int) -> None:
        super().__init__()
        out_features, in_features = frozen.weight.shape
        self.frozen = frozen
        self.down = nn.Parameter(torch.empty(rank, in_features).uniform_(-(in_features**-0.5), in_features**-0.5))
        self.up = nn.Parameter(torch.zeros(out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.frozen, Int8Linear):  # quantising new weights in every step would cost more than it saves
            return F.linear(F.linear(x, self.down), self.up).add_(self.frozen(x))
        weight, up, down = self._compute_merged_weight(), self.up.to(x.dtype), self.down.to(x.dtype)
        return _MergedLinear.apply(x, weight, self.frozen.bias, up, down)

    def merge_weights(self) -> nn.Module:
        """Return a single linear layer with the update merged in, so that LoRA adds no inference time."""
        layer_type = Int8Matmul if isinstance(self.frozen, Int8Linear) else Linear
        return layer_type(self._compute_merged_weight(), self.frozen.bias)

    @torch.no_grad()
    def _compute_merged_weight(self) -> Tensor:
        weight = self.frozen.weight
        return (self.up @ self.down).add_(weight).to(weight.dtype)


class _MergedLinear(torch.autograd.Function):
    """A matmul with `weight`, which already includes `up @ down`. Adding the update to the activations needs far more
    memory traffic.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, up: Tensor, down: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, up, down)
        return frozen_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, Tensor, Tensor]:
        x, weight, up, down = ctx.saved_tensors
        rows, grads = x.flatten(0, -2), grad.flatten(0, -2)
        input_grad = frozen_linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        return input_grad, None, None, grads.T @ (rows @ down.T), (grads @ up).T @ rows


class BNNeck(nn.Module):
    """BNNeck (Luo et al., 2019) without scale or shift. Its running statistics are valid from the first step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.running_mean, self.running_var = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        self.batches = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def forward(self, tokens: Tensor, momentum: float) -> Tensor:
        """Standardise a training batch, and update the running statistics."""
        standardized = F.batch_norm(tokens, None, None, training=True, eps=EPSILON)
        with torch.no_grad():
            update_rate = (1 / self.batches.add_(1)).clamp(min=momentum)  # a cumulative average over the first batches
            self.running_mean.lerp_(tokens.mean(0), update_rate)
            self.running_var.lerp_(tokens.var(0), update_rate)
        return standardized
