"""Frozen layers in 8-bit integers, which a processor without bf16 multiplies twice as fast as floats.

Quantization is dynamic and per token, so an embedding does not depend on the rest of its batch. CLIP has a few outlier
channels that would dominate the scale. Rotating inputs and weights by a Hadamard matrix spreads them across channels
and preserves the product (QuaRot; Ashkboos et al., 2024).
"""

from functools import cached_property, reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

from reidmix.models.backbones.vit import Linear
from reidmix.runtime.device import int8_linear, pack_int8

GROUP_SIZE = 32  # channels that are rotated together
MIN_DIMENSION = 256  # int8 does not speed up a layer with a smaller dimension
_INT8_MAX, _ZERO_POINT = 127, 128
_HADAMARD_2X2 = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device="cpu")
_HADAMARD = reduce(torch.kron, [_HADAMARD_2X2] * (GROUP_SIZE.bit_length() - 1)) / GROUP_SIZE**0.5


def build_quantized_linear(weight: Tensor, bias: Tensor) -> Linear:
    """Return an `Int8Linear` if both dimensions of `weight` are large multiples of `GROUP_SIZE`, or else a `Linear`."""
    is_quantizable = all(dimension >= MIN_DIMENSION and dimension % GROUP_SIZE == 0 for dimension in weight.shape)
    return (Int8Linear if is_quantizable else Linear)(weight, bias)


class Int8Linear(Linear):
    """The weights of the forward and backward passes are quantized lazily."""

    @cached_property
    def forward_matmul(self) -> Int8Matmul:
        return Int8Matmul(self.weight, self.bias)

    @cached_property
    def backward_matmul(self) -> Int8Matmul:
        return Int8Matmul(self.weight.T, None)

    def forward(self, x: Tensor) -> Tensor:
        return _StraightThrough.apply(x, self) if x.requires_grad else self.forward_matmul(x)


class _StraightThrough(torch.autograd.Function):
    """The straight-through estimator: gradients pass as if nothing had been rounded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Int8Linear) -> Tensor:
        ctx.layer = layer
        return layer.forward_matmul(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.backward_matmul(grad), None


class Int8Matmul(nn.Module):
    """`x @ weight.T + bias`, without gradients. It stores only the quantized weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        weight = _apply_hadamard(weight)
        # AVX2 sums adjacent products in 16 bits. Inputs reach 255, so each adjacent weight pair's sum is bounded too.
        scales = torch.maximum(_compute_scales(weight), _compute_scales(weight[:, ::2] + weight[:, 1::2]))
        self.packed_weight = pack_int8(weight.div_(scales).round_().to(torch.int8))
        self.scales, self.zero_points, self.bias = scales[:, 0], scales.new_zeros(len(scales), dtype=torch.int64), bias

    def __deepcopy__(self, _: object) -> Self:
        return self  # immutable, and torch cannot copy packed weights

    def forward(self, x: Tensor) -> Tensor:
        rows = _apply_hadamard(x)
        scales = _compute_scales(rows)
        # torch casts to int8 five times as fast as to uint8; flipping the top bit then adds 128.
        quantized = rows.mul_(1 / scales).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(_ZERO_POINT)
        product = int8_linear(quantized, _ZERO_POINT, self.packed_weight, self.scales, self.zero_points)
        return product.mul_(scales) if self.bias is None else torch.addcmul(self.bias, product, scales, out=product)


def _apply_hadamard(x: Tensor) -> Tensor:
    # Under the caller's bf16 autocast, a value could round to 128 and overflow.
    with torch.autocast("cpu", enabled=False):
        return (x.float().reshape(-1, GROUP_SIZE) @ _HADAMARD).view(x.shape)


def _compute_scales(rows: Tensor) -> Tensor:
    """Return the quantization scale of each row."""
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_(min=1e-30).div_(_INT8_MAX)
