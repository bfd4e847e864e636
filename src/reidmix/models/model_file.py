"""The model file: safetensors with the trained weights, and a JSON header with the configuration."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save as save_safetensors
from torch import Tensor

from reidmix.data.seen_hashes import SeenHashes
from reidmix.errors import InputError
from reidmix.files import StrPath, open_atomic
from reidmix.models.backbones import hub
from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.backbones.vit import ImageTower
from reidmix.models.configs import LoraConfig, ModaConfig, RamoeConfig, StudentConfig
from reidmix.models.header import (
    FORMAT_VERSION,
    HEADER_KEY,
    SEEN_IMAGES_KEY,
    SEEN_PEOPLE_KEY,
    Header,
    read_header,
    resolve_model_path,
)
from reidmix.models.lora import LoraAdapterNet
from reidmix.models.moda import Moda
from reidmix.models.network import Network, find_expert_index
from reidmix.models.ramoe import Ramoe, build_backbone, get_expert_names
from reidmix.models.student import Student
from reidmix.runtime.device import Hardware, PrivateGenerator
from reidmix.settings import flatten_settings


@dataclass(frozen=True)
class Model:
    header: Header
    network: Network
    seen: SeenHashes  # hashes of the training data, so that evaluation can reject it

    def build_embed_fn(self, hardware: Hardware) -> Callable[[Tensor], Tensor]:
        """Return a function from pixels to unit embeddings, on the fastest runtime for `hardware`."""
        return self.network.build_embed_fn(self.network.build_fastest_inference_fn(self.header.size, hardware))


def serialize_model(model: Model, overrides: Mapping[str, Tensor] | None = None, half: bool = False) -> bytes:
    """Return the model file's bytes. With `half`, weight matrices are stored in fp16; biases and statistics, which may
    exceed its range, are not.
    """
    state = {**model.network.state_dict(), **(overrides or {})}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    if half:
        matrix_names = (name for name, tensor in tensors.items() if tensor.ndim > 1 and "running_" not in name)
        tensors |= {name: tensors[name].half() for name in matrix_names}
    tensors[SEEN_IMAGES_KEY] = torch.tensor(sorted(model.seen.images), dtype=torch.int64)
    tensors[SEEN_PEOPLE_KEY] = torch.tensor(sorted(model.seen.people), dtype=torch.int64)
    return save_safetensors(
        tensors, {HEADER_KEY: model.header.model_copy(update={"format": FORMAT_VERSION}).model_dump_json()}
    )


def save_model(model: Model, path: Path) -> None:
    with open_atomic(path) as file:
        file.write(serialize_model(model))


class ModelContents(NamedTuple):
    """The contents of a model file, without the frozen backbone."""

    header: Header
    state: dict[str, Tensor]
    seen: SeenHashes


def read_model_contents(path: Path) -> ModelContents:
    header = read_header(path)
    with hub.open_tensors(path) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path}: damaged: some weights are not finite")
    if missing := {SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY} - tensors.keys():
        raise InputError(f"{path}: damaged: the tensor {min(missing)} is missing")
    seen = SeenHashes(*(frozenset(tensors.pop(name).tolist()) for name in (SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY)))
    return ModelContents(header, tensors, seen)


def read_model(location: StrPath | None, hardware: Hardware, settings: Mapping[str, Any]) -> Model:
    path = resolve_model_path(location)
    header, state, seen = read_model_contents(path)
    header = _apply_settings(header, settings)
    with PrivateGenerator():
        network = NETWORKS[header.method](header.config, header, hardware, path)
    network.whitening = state.get("whitening")
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"{path}: damaged: its weights do not match its config ({error})") from error
    return Model(header, network.to(hardware.device).eval(), seen)


def _apply_settings(header: Header, settings: Mapping[str, Any]) -> Header:
    """Return `header` with `settings` applied. Raise InputError for a setting that requires retraining."""
    changes = dict(flatten_settings(settings))
    allowed_keys = [f"model.{name}" for name in header.config.load_time_settings]
    if rejected_keys := [key for key in changes if key not in allowed_keys]:
        hint = f"only {', '.join(allowed_keys)} can" if allowed_keys else "nothing can"
        raise InputError(f"{rejected_keys[0]} cannot be set: in a trained {header.method} model, {hint}")
    config = header.config.copy_with_changes({key.removeprefix("model."): value for key, value in changes.items()})
    return header.model_copy(update={"config": config})


def _load_frozen_tower(header: Header, hardware: Hardware, path: Path) -> ImageTower:
    backbone = ClipCheckpoint(header.config.backbone)
    with ThreadPoolExecutor(1) as executor:  # hashing takes as long as building
        checksum_future = executor.submit(lambda: backbone.checksum)
        tower = backbone.build_image_tower(hardware.dtype, hardware.int8)
    if checksum_future.result() != header.backbone_sha256:
        raise InputError(f"{backbone.path}: not the backbone that {path} was trained on (its SHA-256 differs)")
    return tower


def _build_moda(config: ModaConfig, header: Header, hardware: Hardware, path: Path) -> Network:
    expert_index = find_expert_index(config.expert, header.sources)
    return Moda(config, _load_frozen_tower(header, hardware, path), len(header.sources), expert_index)


def _build_lora(config: LoraConfig, header: Header, hardware: Hardware, path: Path) -> Network:
    return LoraAdapterNet(config, _load_frozen_tower(header, hardware, path), len(header.sources))


def _build_ramoe(config: RamoeConfig, header: Header, hardware: Hardware, path: Path) -> Network:
    cnn = build_backbone(config, False, hardware.dtype)
    return Ramoe(config, cnn, get_expert_names(header.method, header.sources))


def _build_student(config: StudentConfig, header: Header, hardware: Hardware, path: Path) -> Network:
    return Student(config, False, hardware.dtype)


# Keyed by the header's `method`. Each function builds a network with untrained weights.
NETWORKS: dict[str, Callable[[Any, Header, Hardware, Path], Network]] = {
    "moda": _build_moda,
    "tuned": _build_lora,
    "ramoe": _build_ramoe,
    "baseline": _build_ramoe,
    "student": _build_student,
}
