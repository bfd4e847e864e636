"""The requested device and precision. On a machine without a GPU, validating them does not import torch."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reidmix.runtime.device import Hardware

# Device nodes of the NVIDIA, AMD, WSL and Jetson drivers.
_GPU_DEVICE_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")


@dataclass(frozen=True)
class DeviceConfig:
    device: str = "auto"
    precision: str = "auto"

    def __post_init__(self) -> None:
        if self.device not in ("auto", "cpu") or self.precision not in ("auto", "bf16", "fp32"):
            self.resolve_hardware()  # raises InputError for an invalid device or precision

    def resolve_hardware(self) -> Hardware:
        from reidmix.runtime.device import select_hardware

        return select_hardware(self.device, self.precision)

    def is_cpu(self) -> bool:
        has_no_gpu = sys.platform == "linux" and not any(Path(node).exists() for node in _GPU_DEVICE_NODES)
        return (
            self.device == "cpu"
            or (self.device == "auto" and has_no_gpu)
            or self.resolve_hardware().device.type == "cpu"
        )
