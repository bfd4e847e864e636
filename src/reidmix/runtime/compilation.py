"""Optional `torch.compile` for training. It fuses the normalisations and activations between matrix products."""

import os
from collections.abc import Callable

import torch


def compile_if_enabled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """If REIDMIX_COMPILE is 1, return a wrapper that compiles `function` on its first call with each input shape."""
    return torch.compile(function, dynamic=False) if os.environ.get("REIDMIX_COMPILE") == "1" else function
