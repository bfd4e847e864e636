"""Loading of third-party implementations from their checkouts."""

import sys
from contextlib import AbstractContextManager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file

from reidmix.data.seen_hashes import SeenHashes
from reidmix.media.tensors import Size
from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.configs import ModaConfig
from reidmix.models.encoder import Encoder
from reidmix.models.exported import ExportedNetwork, RunFn, open_onnx, open_openvino
from reidmix.models.header import read_header, resolve_model_path
from reidmix.models.model_file import Model
from reidmix.runtime.device import Hardware, select_hardware


def load_clip_reid(
    checkout_directory: Path, size: Size, person_count: int, hardware: Hardware
) -> tuple[torch.nn.Module, Any]:
    """Return CLIP-ReID's ViT-B/16 with reidmix's backbone weights, and its default config. Requires `yacs`."""
    sys.path.insert(0, str(checkout_directory))
    from config import cfg
    from model import make_model_clipreid as model_factory

    default_config = cfg.load_cfg((checkout_directory / "configs" / "person" / "vit_clipreid.yml").read_text("utf-8"))
    del default_config["DATASETS"]  # empty in the default config
    cfg.merge_from_other_cfg(default_config)
    cfg.INPUT.update(SIZE_TRAIN=list(size), SIZE_TEST=list(size))
    weights = load_file(ClipCheckpoint(ModaConfig().backbone).path)
    with (  # prevent its CLIP download
        patch.object(
            model_factory, "load_clip_to_cpu", lambda _, *grid: model_factory.clip.build_model(weights, *grid)
        ),
        patch.object(torch.nn.Module, "to", lambda module, _: module),
        redirect_cuda_calls(torch.device("cpu")),
    ):
        model = model_factory.make_model(cfg, person_count, 0, 0)
    return model.to(hardware.device), cfg


def redirect_cuda_calls(device: torch.device) -> AbstractContextManager[object]:
    """Patch `Tensor.cuda` to move to `device`, for code that assumes a GPU."""
    return patch.object(torch.Tensor, "cuda", lambda tensor: tensor.to(device))


def load_osnet(file: Path, runtime: str = "openvino") -> Encoder:
    """Wrap torchreid's OSNet, given as an ONNX file, in the `Encoder` interface."""
    mean, std = (np.float32(values).reshape(3, 1, 1) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    network = (open_openvino(file, select_hardware("cpu")) if runtime == "openvino" else open_onnx(file))[0]

    def embed_pixels(pixels: np.ndarray) -> np.ndarray:
        rows = network((pixels - mean) / std)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    return wrap_as_encoder(embed_pixels, 512, (256, 128))


def wrap_as_encoder(run: RunFn, dim: int, size: Size) -> Encoder:
    header = read_header(resolve_model_path(None)).model_copy(update={"size": size, "thresholds": None})
    return Encoder.from_model(Model(header, ExportedNetwork(run, dim, ""), SeenHashes()), select_hardware("cpu"))


def import_file(file: Path) -> ModuleType:
    """Import `file` as a module, without its package and that package's dependencies."""
    spec = spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def autocast(hardware: Hardware, precision: str) -> torch.autocast:
    return torch.autocast(hardware.device.type, torch.bfloat16, enabled=precision == "bf16")


def list_peer_precisions(hardware: Hardware) -> list[str]:
    """Return fp32, the peers' default, and the precision of `hardware` if it differs."""
    return list(dict.fromkeys(["fp32", hardware.precision]))


def list_reidmix_precisions(hardware: Hardware) -> list[str]:
    """Return the default precision, and also fp32 if the default is int8, which the peers do not support."""
    return ["int8", "fp32"] if hardware.int8 else [hardware.precision]
