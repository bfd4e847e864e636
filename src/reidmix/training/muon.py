"""Muon (Jordan et al., 2024): momentum whose step for each weight matrix is orthogonalised.

`torch.optim.Muon` rejects convolution weights and reads the learning rate on the host, which a CUDA graph cannot do.
"""

from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.7750, 2.0315), 5
UPDATE_RMS = 0.2  # the RMS of an update divided by the learning rate, typical of AdamW (Liu et al., 2025)


class Muon(torch.optim.AdamW):
    """Muon for weight matrices, and fused AdamW for other parameters. Both skip the step if `found_inf` is set."""

    def __init__(self, network: nn.Module, learning_rate: float, beta2: float, weight_decay: float) -> None:
        super().__init__(network.parameters(), learning_rate, (0.9, beta2), weight_decay=weight_decay, fused=True)
        self.matrices = [
            parameter
            for name, parameter in network.named_parameters()
            if parameter.ndim > 1 and parameter.shape[1] > 3 and not name.endswith("bias")
        ]  # excludes depthwise convolutions and the stem, which have too few input channels

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        is_skipped = getattr(self, "found_inf", torch.zeros((), device=self.matrices[0].device)) > 0
        for weight in self.matrices:
            gradient, weight.grad = weight.grad, None  # so that AdamW skips this parameter
            if gradient is None:
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
                state["step"] = weight.new_zeros(())  # required by AdamW's load_state_dict
            momentum = state["momentum"].lerp(gradient, 1 - MOMENTUM)
            direction = gradient.lerp(momentum, MOMENTUM)  # Nesterov
            update = _orthogonalise(direction.flatten(1) if weight.ndim == 4 else direction).view(weight.shape)
            updated_weight = weight - group["lr"] * update.add(weight, alpha=group["weight_decay"])
            torch.where(is_skipped, state["momentum"], momentum, out=state["momentum"])
            torch.where(is_skipped, weight, updated_weight, out=weight)
        return super().step(closure)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Return `matrices` with unchanged singular vectors and about equal singular values, scaled to `UPDATE_RMS`."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return _orthogonalise(matrices.mT).mT.contiguous()
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = x.reshape(-1, *x.shape[-2:])
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(matrices.shape).to(matrices.dtype) * (UPDATE_RMS * matrices.shape[-1] ** 0.5)
