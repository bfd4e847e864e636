"""CLIP's frozen towers (Radford et al., 2021), reduced to the parts that re-identification uses.

Weights are buffers outside the state dict: they are never trained or saved. `clip.py` fills them.
Shapes: B batch, T tokens, W width, E joint embedding, M learned tokens.
"""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reidmix.errors import InputError
from reidmix.runtime.device import frozen_linear

ALL, FIRST, LAST = slice(None), slice(0, 1), slice(-1, None)


def _make_frozen_buffer(tensor: Tensor) -> Tensor:
    return nn.Buffer(tensor.contiguous(), persistent=False)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = _make_frozen_buffer(weight)
        self.bias = None if bias is None else _make_frozen_buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        return frozen_linear(x, self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = _make_frozen_buffer(weight), _make_frozen_buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias)


class Attention(nn.Module):
    def __init__(self, norm: Norm, query: Linear, key_value: Linear, out: Linear, head_count: int) -> None:
        super().__init__()
        self.norm, self.query, self.key_value, self.out, self.head_count = norm, query, key_value, out, head_count

    def forward(self, x: Tensor, rows: slice = ALL, past: Tensor | None = None) -> Tensor:
        """Compute attention for the query tokens `rows` of `x` (B, T, W).

        `past` (1, P, 2W) holds the keys and values of tokens that precede x; it makes attention causal.
        """
        x = self.norm(x)
        key_value, mask = self.key_value(x), None
        if past is not None:
            key_value = torch.cat([past.expand(len(x), -1, -1), key_value], 1)
            mask = x.new_ones(x.shape[1], key_value.shape[1], dtype=torch.bool).tril(past.shape[1])[rows]
        projections = (self.query(x if rows == ALL else x[:, rows].contiguous()), *key_value.chunk(2, -1))
        query, key, value = (tensor.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for tensor in projections)
        return self.out(_compute_attention(query, key, value, mask).transpose(1, 2).flatten(2))


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attention without its scale, which is folded into the query's weights."""
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=1.0)
    # At these sequence lengths, two bf16 matmuls are several times faster than torch's fused CPU kernel.
    logits = query.contiguous() @ key.contiguous().mT
    return (logits if mask is None else logits.masked_fill(~mask, -torch.inf)).softmax(-1) @ value.contiguous()


class Block(nn.Module):
    def __init__(self, attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.attention, self.mlp = attention, mlp

    def forward(self, x: Tensor, attended: Tensor, rows: slice = ALL) -> Tensor:
        """Apply the residual connections and the MLP, given the attention output `attended` for the tokens `rows`."""
        x = attended + (x if rows == ALL else x[:, rows])
        return self.mlp(x) + x


def _as_module_list(blocks: Sequence[Block]) -> Sequence[Block]:
    return cast(Sequence[Block], nn.ModuleList(blocks))


class Stem(NamedTuple):
    """The activations before the first adapter, which all routes share."""

    tokens: Tensor
    attended: Tensor


class Features(NamedTuple):
    """Unnormalised features, in fp32 or higher precision."""

    token: Tensor  # (B, W): the class token after the last LayerNorm
    projected: Tensor  # (B, E)


AdaptFn = Callable[[int, Tensor], Tensor]  # (block index, attention output) -> adapted attention output


class ImageTower(nn.Module):
    def __init__(
        self,
        patches: Tensor,
        class_embedding: Tensor,
        positions: Tensor,
        norms: Sequence[Norm],
        blocks: Sequence[Block],
        head: Linear,
    ) -> None:
        super().__init__()
        self.patch_size, self.width = patches.shape[-1], len(patches)
        self.depth, self.dim = len(blocks), len(head.weight)
        self.patches = Linear(patches.permute(0, 2, 3, 1).flatten(1))  # the patch convolution, as a matmul
        self.class_embedding = _make_frozen_buffer(class_embedding + positions[0])
        self.positions = _make_frozen_buffer(positions[1:])
        self.norm_in, self.norm_out = norms
        self.blocks, self.head = _as_module_list(blocks), head

    def check_size(self, size: tuple[int, int]) -> None:
        if any(side % self.patch_size for side in size):
            raise InputError(f"data.size = {list(size)}: must be multiples of the patch size, {self.patch_size}")

    def copy_with_layers(self, names: Sequence[str], transform: Callable[..., nn.Module]) -> Self:
        """Return a copy with shared weights, and with `transform` applied to the layers `names` of each block."""
        shared = (*self.buffers(), *(layer for layer in self.modules() if isinstance(layer, Linear)))
        layers = [block.get_submodule(name) for block in self.blocks for name in names]
        return copy.deepcopy(
            self, {id(item): item for item in shared} | {id(layer): transform(layer) for layer in layers}
        )

    def _get_query_rows(self, index: int) -> slice:
        return FIRST if index == self.depth - 1 else ALL  # the last block outputs only the class token

    def _interpolate_positions(self, rows: int, columns: int) -> Tensor:
        side = round(len(self.positions) ** 0.5)
        grid = _promote_to_fp32(self.positions).view(1, side, side, -1).permute(0, 3, 1, 2)
        grid = F.interpolate(grid, (rows, columns), mode="bilinear", align_corners=False)
        return grid.permute(0, 2, 3, 1).flatten(1, 2).to(self.positions.dtype)

    def run_stem(self, pixels: Tensor, mean: Tensor | float = 0.5, std: Tensor | float = 0.5) -> Stem:
        """Compute the `Stem` of RGB `pixels` in 0..1, whose sides are multiples of `patch_size`. The defaults are
        CLIP-ReID's.
        """
        rows, columns = (side // self.patch_size for side in pixels.shape[2:])
        x = ((pixels - mean) / std).to(self.class_embedding.dtype)
        x = x.unflatten(3, (columns, -1)).unflatten(2, (rows, -1)).permute(0, 2, 4, 3, 5, 1)
        x = self.patches(x.flatten(3).flatten(1, 2)) + self._interpolate_positions(rows, columns)
        x = self.norm_in(torch.cat([self.class_embedding.expand(x.shape[0], 1, -1), x], 1))
        return Stem(x, self.blocks[0].attention(x, self._get_query_rows(0)))

    def forward(self, stem: Stem, adapt: AdaptFn | None = None) -> Features:
        x, attended = stem
        for index, block in enumerate(self.blocks):
            if index:
                attended = block.attention(x, self._get_query_rows(index))
            x = block(x, attended if adapt is None else adapt(index, attended), self._get_query_rows(index))
        token = self.norm_out(x[:, 0])
        return Features(_promote_to_fp32(token), _promote_to_fp32(self.head(token)))


class TextTower(nn.Module):
    """Encodes one prompt, in which only some tokens in the middle vary.

    The encoder is causal, so the padding after the prompt is omitted and the prefix is encoded once.
    """

    def __init__(
        self, prefix: Tensor, positions: Tensor, suffix: Tensor, norm: Norm, blocks: Sequence[Block], head: Linear
    ) -> None:
        """`prefix` and `suffix` are the fixed tokens, with positions added; `positions` (M, W) lie between."""
        super().__init__()
        self.positions, self.suffix = _make_frozen_buffer(positions), _make_frozen_buffer(suffix)
        self.norm, self.blocks, self.head = norm, _as_module_list(blocks), head
        x, past = prefix[None], []
        for block in blocks:
            past.append(block.attention.key_value(block.attention.norm(x)))
            x = block(x, block.attention(x, past=past[-1][:, :0]))
        self.past = _make_frozen_buffer(torch.stack(past))

    def forward(self, tokens: Tensor) -> Tensor:
        """Text features (B, E) for learned tokens (B, M, W)."""
        x = (tokens + self.positions).to(self.suffix.dtype)
        x = torch.cat([x, self.suffix.expand(len(x), -1, -1)], 1)
        for index, block in enumerate(self.blocks):
            rows = LAST if index == len(self.blocks) - 1 else ALL
            x = block(x, block.attention(x, rows, self.past[index]), rows)
        return _promote_to_fp32(self.head(self.norm(x[:, 0])))


def _promote_to_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
