"""MoDA: Mixture of Domain Adapters for Parameter-Efficient Generalizable Person Re-Identification.

Each block of a frozen CLIP ViT gets one adapter per source domain and a global one. A voting network, shared
by all blocks, weighs the experts for each image and block. docs/methods.md lists our readings of the paper.

Shapes: B batch, T tokens, W width, R bottleneck, L blocks, K sources, A adapters on a route, E joint embedding.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reidmix.errors import InputError
from reidmix.models.backbones.vit import Features, ImageTower, Stem
from reidmix.models.configs import ModaConfig
from reidmix.models.network import InferenceFn, Network, NetworkOutput

GLOBAL_ADAPTER_WEIGHT = 0.5


class Moda(Network):
    def __init__(
        self, config: ModaConfig, tower: ImageTower, source_count: int, expert_index: int | None = None
    ) -> None:
        """With an `expert_index`, inference uses that expert alone."""
        super().__init__()
        self.config, self.tower, self.expert_index = config, tower, expert_index
        # A single source needs no experts. With two, an episode leaves one expert, whose vote is always 1.
        expert_count = source_count if config.experts and source_count > 1 else 0
        if expert_index is not None and not expert_count:
            raise InputError(f"model.expert = {config.expert!r}: this model has only a global adapter")
        self.experts = nn.ModuleList(Adapter(tower, config.bottleneck) for _ in range(expert_count))
        self.shared = Adapter(tower, config.bottleneck) if config.global_adapter or not expert_count else None
        self.voter = Voter(tower, config.voting_width, expert_count) if config.voting and expert_count > 2 else None
        if self.voter and config.inference == "voted" and expert_index is None:
            self.voter_names = [f"block {n}" for n in range(config.voting_start, tower.depth + 1)]
        uses_global_and_experts = (
            self.shared is not None and expert_count > 0 and config.inference != "global" and expert_index is None
        )
        self.concatenates = config.mixing == "concat" and uses_global_and_experts
        self.dim = (tower.width + tower.dim) * (2 if self.concatenates else 1)

    def forward(self, stem: Stem, route: Route, votes: list[Tensor] | None = None) -> Features:
        """Run the tower on `route`. Each voting block appends its weights (B, 1, experts) to `votes`."""
        return self.tower(stem, partial(route.adapt, [] if votes is None else votes))

    @torch.no_grad()
    def copy_global_to_experts(self) -> None:
        """Upcycling (Komatsuzaki et al., 2023)."""
        assert self.shared
        for expert in self.experts:
            for parameter, shared in zip(expert.parameters(), self.shared.parameters(), strict=True):
                parameter.copy_(shared)

    def build_expert_route(self, source: int) -> Route:
        """Eq. 3, with one source's own adapter."""
        return Route(self, [source], shared=False)

    def build_global_route(self) -> Route:
        return Route(self, [], shared=True)

    def build_mixed_route(self, held_out_source: int | None = None, train_adapters: bool = False) -> Route:
        """Eq. 8-10, over every expert except `held_out_source`, which an episode treats as unseen."""
        experts = [k for k in range(len(self.experts)) if k != held_out_source]
        return Route(self, experts, self.shared is not None and not self.concatenates, train_adapters)

    @torch.no_grad()
    def build_inference_fn(self) -> InferenceFn:
        routes = (
            [self.build_global_route(), self.build_mixed_route()] if self.concatenates else [self.build_mixed_route()]
        )
        if self.expert_index is not None:
            routes = [self.build_expert_route(self.expert_index)]
        elif self.config.inference == "global":
            routes = [self.build_global_route()]

        def infer(pixels: Tensor) -> NetworkOutput:
            stem = self.tower.run_stem(pixels)
            votes = [pixels.new_zeros(len(pixels), 0, len(self.experts))]
            features = [F.normalize(torch.cat(self(stem, route, votes), 1)) for route in routes]
            return NetworkOutput(torch.cat(features, 1) / len(features) ** 0.5, torch.cat(votes, 1))

        return infer


class Adapter(nn.Module):
    """`a + up(GELU(down(a)))` for every block, stacked. `up` starts at zero, so training starts from plain CLIP."""

    def __init__(self, tower: ImageTower, bottleneck: int) -> None:
        super().__init__()
        depth, width = tower.depth, tower.width
        self.down = nn.Parameter(torch.empty(depth, bottleneck, width).uniform_(-(width**-0.5), width**-0.5))
        self.down_bias = nn.Parameter(torch.zeros(depth, bottleneck))
        self.up = nn.Parameter(torch.zeros(depth, width, bottleneck))
        self.up_bias = nn.Parameter(torch.zeros(depth, width))


class Voter(nn.Module):
    """The block-aware voting network. Its initial votes are uniform, and it always computes in fp32."""

    def __init__(self, tower: ImageTower, hidden_width: int, source_count: int) -> None:
        super().__init__()
        output_layer = nn.Linear(hidden_width, tower.dim)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.query = nn.Sequential(
            nn.Linear(tower.width, hidden_width), nn.GELU(), nn.LayerNorm(hidden_width), output_layer
        )
        # Eq. 8's mean of inner products is the inner product with the mean, so K vectors stand for all identities.
        self.prototypes = nn.Buffer(torch.zeros(source_count, tower.dim))

    def forward(self, class_token: Tensor, prototypes: Tensor) -> Tensor:
        """Eq. 8 and 9's weights (B, experts), for the prototypes of the experts on a route."""
        return (self.query(class_token.to(prototypes.dtype)) @ prototypes.T).softmax(1)


class Route:
    """One path through the tower: a subset of the adapters, fused into two matmuls per block.

    Adapters off the route get no gradient at all, so Adam's momentum does not move them.
    """

    def __init__(self, model: Moda, expert_indices: Sequence[int], shared: bool, train_adapters: bool = True) -> None:
        adapters = [model.experts[k] for k in expert_indices] + ([model.shared] if shared and model.shared else [])

        def concatenate_per_block(name: str, axis: int) -> tuple[Tensor, ...]:
            tensors = [adapter.get_parameter(name).to(model.tower.class_embedding.dtype) for adapter in adapters]
            return torch.cat(tensors if train_adapters else [tensor.detach() for tensor in tensors], axis).unbind()

        self.down = concatenate_per_block("down", 1)  # (A·R, W)
        self.down_bias = concatenate_per_block("down_bias", 1)  # (A·R)
        self.up = concatenate_per_block("up", 2)  # (W, A·R)
        self.up_bias = concatenate_per_block("up_bias", 1)  # (A·W)
        self.adapter_count, self.shared = len(adapters), shared
        self.voter = model.voter if len(expert_indices) > 1 and model.voter_names else None
        if self.voter:
            self.prototypes = (
                torch.stack([self.voter.prototypes[k] for k in expert_indices]) / model.config.voting_temperature
            )
        self.first_voting_block = model.config.voting_start - 1
        vote_dtype = adapters[0].get_parameter("up").dtype
        self.uniform_votes = self.down[0].new_ones(1, len(expert_indices), dtype=vote_dtype) / len(expert_indices)

    def adapt(self, vote_log: list[Tensor], block: int, attended: Tensor) -> Tensor:
        hidden = F.gelu(F.linear(attended, self.down[block], self.down_bias[block]))  # (B, T, A·R)
        if self.adapter_count == 1:
            return F.linear(hidden, self.up[block], self.up_bias[block]) + attended
        weights = self._compute_adapter_weights(vote_log, block, attended[:, 0]).to(hidden.dtype)  # (B, A)
        hidden = (hidden.unflatten(2, (self.adapter_count, -1)) * weights[:, None, :, None]).flatten(2)
        bias = weights @ self.up_bias[block].view(self.adapter_count, -1)
        return F.linear(hidden, self.up[block]).add_(bias[:, None]).add_(attended)

    def _compute_adapter_weights(self, vote_log: list[Tensor], block: int, class_token: Tensor) -> Tensor:
        """Return the adapters' weights in `block`. Each row sums to 1."""
        votes = self.uniform_votes
        if self.voter and block >= self.first_voting_block:
            votes = self.voter(class_token, self.prototypes)
            vote_log.append(votes.detach()[:, None])
        return append_global_weight(votes) if self.shared else votes


def append_global_weight(votes: Tensor) -> Tensor:
    """Eq. 10: scale the experts' `votes`, and append the weight of the global adapter."""
    return F.pad(votes * (1 - GLOBAL_ADAPTER_WEIGHT), (0, 1), value=GLOBAL_ADAPTER_WEIGHT)
