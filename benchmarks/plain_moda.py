"""Reference implementation of MoDA's stage 2: three forward passes, one module per adapter, one backward pass."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from reidmix.training import losses


class PlainModa(nn.Module):
    def __init__(self, visual: nn.Module, source_count: int, person_count: int) -> None:
        """`visual` is CLIP-ReID's image encoder. Each source has `person_count` random text features."""
        super().__init__()
        self.visual, blocks, (width, dim) = (
            visual.requires_grad_(False),
            visual.transformer.resblocks,
            visual.proj.shape,
        )

        def create_adapter() -> nn.Module:
            return nn.Sequential(nn.Linear(width, 192), nn.GELU(), nn.Linear(192, width))

        self.adapters = nn.ModuleList(nn.ModuleList(create_adapter() for _ in range(source_count + 1)) for _ in blocks)
        self.voter = nn.Sequential(nn.Linear(width, 1024), nn.GELU(), nn.LayerNorm(1024), nn.Linear(1024, dim))
        self.texts = nn.Buffer(torch.randn(source_count, person_count, dim))
        self.route: int | None = None  # adapter index (-1 is global); None mixes the experts except source 0
        for index, block in enumerate(blocks):
            block.attention = partial(self._apply_adapters, index, block.attention)

    def _apply_adapters(self, block_index: int, attention: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        x, adapters = attention(tokens), self.adapters[block_index]  # (tokens, batch, width)
        if self.route is not None:
            return x + adapters[self.route](x)
        votes = (self.voter(x[0]) @ self.texts[1:].mT).mean(2).softmax(0) if block_index >= 3 else None
        outputs = torch.stack([x + expert(x) for expert in adapters[1:-1]])
        mixed = outputs.mean(0) if votes is None else (outputs * votes[:, None, :, None]).sum(0)
        return (mixed + x + adapters[-1](x)) / 2

    def _compute_features(self, pixels: Tensor, route: int | None) -> tuple[Tensor, Tensor]:
        self.route = route
        _, tokens, projected = self.visual(pixels)
        return tokens[:, 0].float(), projected[:, 0].float()

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of an episode of source 0."""
        expert, global_features, (_, mixed) = (self._compute_features(pixels, route) for route in (0, -1, None))
        loss_terms = [losses.compute_triplet_loss(feature, labels, 0.3) for feature in (*expert, *global_features)]
        for feature, texts in (
            (expert[1], self.texts[0]),
            (global_features[1], self.texts.flatten(0, 1)),
            (mixed, self.texts[0]),
        ):
            loss_terms.append(losses.compute_id_loss(feature, texts, labels, 0.1))
        target = expert[1].detach()
        return (
            sum(loss_terms)
            + losses.compute_consistency_loss(mixed, target, labels, 0.1)
            + losses.compute_half_mse(mixed, target) / 10
        )
