"""Resolving a model's path and reading its header, without importing torch."""

import json
from pathlib import Path
from typing import Any

from pydantic import SerializeAsAny, ValidationError, ValidationInfo, field_validator

from reidmix.errors import InputError
from reidmix.files import StrPath, compute_sha256
from reidmix.matching.probes import Probes
from reidmix.matching.thresholds import Thresholds
from reidmix.media.tensors import Size
from reidmix.models.backbones import hub
from reidmix.models.configs import CONFIGS, NetworkConfig
from reidmix.settings import Settings

FORMAT_VERSION = 4
BUNDLED_MODELS = ("default", "fast", "large")  # the models shipped in the package
BUNDLED_DIRECTORY = Path(__file__).parent.parent / "bundled"
MODEL_FILENAME = "model.safetensors"  # within a run directory
EXPORT_SUFFIXES = (".onnx", ".xml")
HEADER_KEY, SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY = "reidmix", "seen.images", "seen.people"


class Header(Settings):
    format: int = FORMAT_VERSION
    method: str  # a key of CONFIGS
    config: SerializeAsAny[NetworkConfig]
    backbone_sha256: str | None  # of the frozen backbone; None if the file contains a trained backbone
    size: Size
    sources: list[str]  # in the order of the experts
    training: dict[str, Any]  # training provenance
    thresholds: Thresholds | None = None
    probes: Probes | None = None  # for search by clothing

    @field_validator("config", mode="before")
    @classmethod
    def _parse_method_config(cls, config: Any, info: ValidationInfo) -> NetworkConfig:
        if (method := info.data.get("method")) not in CONFIGS:
            raise ValueError(f"unknown method {method!r}")
        return CONFIGS[method].model_validate(config)


def resolve_model_path(location: StrPath | None) -> Path:
    """Return the model file for a bundled model's name, a run directory or a file path. A bundled name passed as `str`
    takes precedence over a path.
    """
    if location is None or (isinstance(location, str) and location in BUNDLED_MODELS):
        return BUNDLED_DIRECTORY / f"{location or BUNDLED_MODELS[0]}.safetensors"
    path = Path(location)
    if path.is_dir():
        path /= MODEL_FILENAME
        if not path.exists():
            raise InputError(
                f"{location}: contains no {MODEL_FILENAME}; if training was interrupted, rerun it to resume"
            )
    if not path.exists():
        raise InputError(f"{path}: no such model file or run directory")
    if is_export(path):
        raise InputError(f"{path}: an export can only embed and be evaluated; pass its source model")
    return path


def is_export(location: StrPath | None) -> bool:
    return location is not None and Path(location).suffix.lower() in EXPORT_SUFFIXES and not Path(location).is_dir()


def find_bundled_name(path: Path) -> str | None:
    """Return the name of the bundled model that is identical to `path`, or None."""
    same_size_names = (
        name for name in BUNDLED_MODELS if resolve_model_path(name).stat().st_size == path.stat().st_size
    )
    return next(
        (name for name in same_size_names if compute_sha256(resolve_model_path(name)) == compute_sha256(path)), None
    )


def read_header(path: Path) -> Header:
    with hub.open_tensors(path, "np") as file:
        return parse_header(path, (file.metadata() or {}).get(HEADER_KEY))


def parse_header(path: Path, text: str | None) -> Header:
    if text is None:
        raise InputError(f"{path}: a safetensors file, but not a reidmix model")
    try:
        fields = json.loads(text)
        if fields["format"] > FORMAT_VERSION:
            raise InputError(f"{path}: has format {fields['format']}, newer than {FORMAT_VERSION}; upgrade reidmix")
        return Header.model_validate(fields)
    except (json.JSONDecodeError, KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{path}: damaged header: {error}") from error
