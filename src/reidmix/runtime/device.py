"""Device and precision selection, and the fastest matrix multiplication for each."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from reidmix.distributed import World, get_world
from reidmix.errors import InputError
from reidmix.runtime.engines import has_fast_cpu_bf16

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# For fp32, torch calls MKL. On AMD processors with AVX-512 it runs at half of oneDNN's speed; with AVX2 it is faster.
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Literal["bf16", "fp32"]
    world: World
    int8: bool = False  # whether CLIP's frozen image tower runs in int8; all other layers then run in fp32

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def num_workers(self) -> int:
        """The number of image decoding workers. 0 without CUDA, where they would compete with the network for cores."""
        core_count = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(1, min(8, core_count)) if self.device.type == "cuda" else 0

    @property
    def max_queued_steps(self) -> int:
        """The number of training steps queued before their metrics are read, which synchronises with the device."""
        return 1 if self.device.type == "cpu" else 20

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether steps are captured as CUDA graphs. False in distributed runs."""
        return self.device.type == "cuda" and self.world.world_size == 1

    def can_cache(self, byte_count: int) -> bool:
        """Return True if `byte_count` bytes of images fit in a quarter of the free CUDA memory."""
        return self.device.type == "cuda" and byte_count <= torch.cuda.mem_get_info(self.device)[0] // 4

    def to_device(self, values: NDArray[Any]) -> Tensor:
        """Copy `values` to the device without synchronising."""
        tensor = torch.from_numpy(values)
        return (
            tensor.pin_memory().to(self.device, non_blocking=True)
            if self.device.type == "cuda"
            else tensor.to(self.device)
        )

    @contextmanager
    def fork_seeded_rng(self, seed: int, *stream_ids: int) -> Iterator[None]:
        """Seed torch's generators from `seed` and `stream_ids` inside this block, and restore them on exit."""
        if stream_ids:
            seed = int(np.random.SeedSequence([seed, *stream_ids]).generate_state(1)[0])
        gpu_indices = [self.device.index] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpu_indices, device_type="cuda"):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpu_indices)):
                generator.manual_seed(seed)
            yield

    def __str__(self) -> str:
        name = str(self.device)
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        elif self.device.type == "cpu":
            name = f"cpu ({torch.get_num_threads()} threads)"
        prefix = f"{self.world.world_size} × " if self.world.world_size > 1 else ""
        return f"{prefix}{name}, {self.precision}{' or int8' if self.int8 else ''}"


def select_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    """Resolve "auto": a GPU if available, and bf16 where it is fast. Other x86 processors run CLIP in int8."""
    if device == "auto":
        use_mps = torch.backends.mps.is_available() and get_world().world_size == 1  # MPS has no collectives
        device = "cuda" if torch.cuda.is_available() else "mps" if use_mps else "cpu"
    try:
        torch_device = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
    if precision == "auto":
        precision = "bf16" if _has_fast_bf16(torch_device) else "int8" if _has_int8(torch_device) else "fp32"
    if precision not in (*_DTYPES, "int8"):
        raise InputError(f"precision must be auto, bf16, int8 or fp32, not {precision!r}")
    if precision == "int8" and not _has_int8(torch_device):
        raise InputError(f"precision int8 needs an x86 processor with AVX2, which {torch_device} is not")
    return Hardware(torch_device, "bf16" if precision == "bf16" else "fp32", get_world(), precision == "int8")


def _has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and (_AVX2 or _AVX512) and _is_operator_usable(_probe_int8_linear, 4)


@cache
def _is_operator_usable(probe: Callable[[], Any], expected: float) -> bool:
    """Return True if `probe`, which calls a private torch operator, returns `expected`. Callers otherwise fall back to
    fp32.
    """
    try:
        with torch.autocast("cpu", enabled=False):
            return float(probe()) == expected
    except AttributeError, RuntimeError, TypeError:
        return False


def pack_int8(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def int8_linear(
    x: Tensor, zero_point: int, packed_weight: Tensor, scales: Tensor, weight_zero_points: Tensor
) -> Tensor:
    """`(x - zero_point) @ weight.T * scales` in fp32, for uint8 inputs and an int8 weight from `pack_int8`."""
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, zero_point, packed_weight, scales, weight_zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _probe_int8_linear() -> Tensor:
    ones = torch.ones(1, 4, dtype=torch.uint8, device="cpu")
    return int8_linear(ones, 0, pack_int8(ones.to(torch.int8)), ones[0, :1].float(), 0 * ones[0, :1].long())


def _probe_onednn_linear() -> Tensor:
    ones = torch.ones(1, 4, dtype=torch.float32, device="cpu")
    return _OneDnnLinear.apply(ones, ones, None)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and has_fast_cpu_bf16()


def should_use_matmul(x: Tensor) -> bool:
    """Return True if a 1×1 convolution of `x` is faster as a matrix multiplication, as it is in fp32 with AVX2."""
    is_tracing = torch.compiler.is_compiling() or torch.overrides.has_torch_function((x,))
    return _AVX2 and x.is_cpu and not torch.is_autocast_enabled("cpu") and not is_tracing


def average_pool(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Adaptive average pooling. Falls back to the CPU on MPS, which requires `size` to divide the input size."""
    if x.is_mps and any(side % output_side for side, output_side in zip(x.shape[2:], size, strict=True)):
        return F.adaptive_avg_pool2d(x.cpu(), size).to(x.device)
    return F.adaptive_avg_pool2d(x, size)


class PrivateGenerator(TorchFunctionMode):
    """Inside this block, weight initialisation in this thread uses a private generator instead of the global one.

    `fork_rng` would restore the global state afterwards, and so repeat the numbers that other threads had drawn.
    """

    _RANDOM_FUNCTIONS = ("uniform_", "normal_", "kaiming_uniform_", "randn", "rand")

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._RANDOM_FUNCTIONS:
            kwargs = {**(kwargs or {}), "generator": self.generator}
        return func(*args, **(kwargs or {}))


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight and bias that need no gradient."""
    is_eager_cpu_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    if _AVX512 and is_eager_cpu_fp32 and _is_operator_usable(_probe_onednn_linear, 4):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return frozen_linear(grad, ctx.weight.T), None, None
