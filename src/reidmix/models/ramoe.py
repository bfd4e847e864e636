"""RaMoE: Generalizable Person Re-identification with Relevance-aware Mixture of Experts (Dai et al., CVPR 2021).

One CNN is shared by K linear experts, one for each source. A voting network measures how relevant each source is
to a site, and the experts are weighted by that. The paper's baseline is this network with a single expert.
docs/methods.md lists our readings of the paper.

Shapes: B batch, C backbone width, K experts, D expert width.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reidmix.models.backbones.cnn import Cnn, GemPooling
from reidmix.models.configs import RamoeConfig
from reidmix.models.network import InferenceFn, Network, NetworkOutput, find_expert_index

MOMENTUM, EPSILON = 0.1, 1e-5  # torch's batch-norm defaults


def get_expert_names(method: str, sources: Sequence[str]) -> Sequence[str]:
    return ["pooled"] if method == "baseline" else sources


def build_backbone(config: RamoeConfig, pretrained: bool, dtype: torch.dtype) -> Cnn:
    backbone = Cnn(config.backbone, config.last_stride, pretrained, dtype)
    backbone.insert_instance_norms(config.instance_norm)
    if config.pooling == "gem":
        backbone.pooling = GemPooling()
    return backbone


class Ramoe(Network):
    def __init__(self, config: RamoeConfig, backbone: Cnn, sources: Sequence[str]) -> None:
        """One expert for each name in `sources`."""
        super().__init__()
        self.config, self.backbone, expert_count = config, backbone, len(sources)
        self.expert_index = find_expert_index(config.expert, sources)
        self.experts = Experts(backbone.width, config.width, expert_count)
        # With two sources, an image has one other-domain expert, whose weight cancels in the L2 normalisation.
        self.voter = Voter(backbone.width, config.width, expert_count) if expert_count > 2 else None
        self.stored_relevance = nn.Buffer(torch.zeros(1, expert_count))  # uniform until `adapt` sets it
        self.voter_names = ["weight"] if self.voter and config.voting and self.expert_index is None else []
        self.relevance_source = config.relevance if self.voter_names else ""
        self.dim = config.width * (expert_count if config.mixing == "concat" and self.expert_index is None else 1)

    def build_inference_fn(self) -> InferenceFn:
        backbone = self.backbone.copy_for_inference()

        def infer(pixels: Tensor) -> NetworkOutput:
            pooled = backbone(pixels)
            features = F.normalize(self.experts.normalize_features(self.experts(pooled)), dim=2)
            relevance = self.voter(pooled)[:, None] if self.voter and self.voter_names else features[:, :, :0].mT
            return NetworkOutput(features, relevance)

        return infer

    def get_site_relevance(self, output: NetworkOutput) -> Tensor:
        return self.stored_relevance[: len(self.voter_names)]

    def compute_weights(self, relevance: Tensor) -> Tensor:
        """σ of Eq. 5."""
        return relevance.softmax(-1) if self.config.weighting == "softmax" else relevance.sigmoid()

    def aggregate_features(self, features: Tensor, relevance: Tensor) -> Tensor:
        """Eq. 5 and 11: unit features (B, K, D), weighted by relevance (B or 1, K), and normalised."""
        weighted = features * self.compute_weights(relevance)[..., None]
        return F.normalize(weighted.flatten(1) if self.config.mixing == "concat" else weighted.sum(1))

    def _combine_experts(self, features: Tensor, relevance: Tensor | None) -> Tensor:
        if self.expert_index is not None:
            return features[:, self.expert_index]
        relevance = (self.stored_relevance if relevance is None else relevance).to(features.device)
        return self.aggregate_features(features, relevance if self.voter_names else torch.zeros_like(relevance))


class Experts(nn.Module):
    """K pairs of a linear embedding and a batch norm, as one matmul. Each expert has its own running statistics."""

    def __init__(self, channels: int, width: int, expert_count: int) -> None:
        super().__init__()
        self.embed = nn.Linear(channels, expert_count * width, bias=False)
        self.scale = nn.Parameter(torch.ones(expert_count, width))  # and no shift, as in BNNeck
        self.running_mean = nn.Buffer(torch.zeros(expert_count, width))
        self.running_var = nn.Buffer(torch.ones(expert_count, width))

    def forward(self, pooled: Tensor) -> Tensor:
        """Return every expert's feature (B, K, D), before its batch norm."""
        return self.embed(pooled).unflatten(1, self.scale.shape)

    def normalize_features(self, features: Tensor, source_rows: Sequence[slice] | None = None) -> Tensor:
        """Apply each expert's batch norm. In training, the batch rows `source_rows[k]` provide and update expert k's
        statistics.
        """
        mean: Tensor = self.running_mean
        variance: Tensor = self.running_var
        if source_rows is not None:
            source_features = [features[rows, k] for k, rows in enumerate(source_rows)]
            mean = torch.stack([part.mean(0) for part in source_features])
            variance = torch.stack([part.var(0, correction=0) for part in source_features])
            with torch.no_grad():
                self.running_mean.lerp_(mean, MOMENTUM)
                self.running_var.lerp_(torch.stack([part.var(0) for part in source_features]), MOMENTUM)
        return (features - mean) * (variance + EPSILON).rsqrt() * self.scale


class Voter(nn.Module):
    """FC, ReLU, batch norm; then Eq. 4."""

    def __init__(self, channels: int, width: int, expert_count: int) -> None:
        super().__init__()
        self.project = nn.Linear(channels, width)
        self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.running_mean, self.running_var = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        # The mean of each domain's unit class centres, not normalised again: Eq. 4's mean moves inside the product.
        self.prototypes = nn.Buffer(torch.zeros(expert_count, width))

    def forward(self, pooled: Tensor, statistics: Literal["running", "batch", "update"] = "running") -> Tensor:
        """Return each image's relevance to each source, (B, K). "update" is "batch" that also updates the running
        statistics.
        """
        mean, variance = (None, None) if statistics == "batch" else (self.running_mean, self.running_var)
        hidden = self.project(pooled).relu()
        query = F.batch_norm(hidden, mean, variance, self.scale, self.shift, statistics != "running", MOMENTUM, EPSILON)
        return F.normalize(query) @ self.prototypes.T
