"""Resolving pretrained files: in a local directory, in the caches, or on the Hugging Face Hub."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from reidmix.errors import InputError
from reidmix.progress import log

# Pinned revisions: the bundled models require exactly these backbones, and the detector was measured with its own.
REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "timm/vit_base_patch16_clip_224.openai": "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "timm/vit_large_patch14_clip_224.openai": "18d0535469bb561bf468d76c1d73aa35156c922b",
}


def disable_telemetry() -> None:
    """Call this before anything that may use the Hub. Its client reads the variable once, when it is imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if constants := sys.modules.get("huggingface_hub.constants"):
        vars(constants)["HF_HUB_DISABLE_TELEMETRY"] = True


def get_cache_directory() -> Path:
    return Path(os.environ.get("REIDMIX_HOME", Path.home() / ".cache" / "reidmix"))


def is_cached(name: str, filename: str) -> bool:
    disable_telemetry()
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a valid repository id
        return isinstance(try_to_load_from_cache(name, filename, revision=REVISIONS.get(name)), str)
    return False


def resolve_backbone_file(name: str, filename: str, *other_filenames: str) -> Path:
    """Return the path of `filename` in the directory or Hub repository `name`. Download it if it is not cached.

    A download error also lists `other_filenames`, so that an offline user can copy all files at once.
    """
    manual_path = get_cache_directory() / "backbones" / Path(name).name / filename
    for path in (Path(name) / filename, manual_path):
        if path.is_file():
            return path
    if Path(name).is_absolute() or Path(name).is_dir():
        raise InputError(f"{Path(name) / filename}: this backbone file is missing; copy it there or to {manual_path}")

    disable_telemetry()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = REVISIONS.get(name, "main")
    try:
        if isinstance(cached_path := try_to_load_from_cache(name, filename, revision=revision), str):
            return Path(cached_path)
        log.info("Downloading %s of %s", filename, name)
        return Path(hf_hub_download(name, filename, revision=revision))
    except Exception as error:  # the Hub's errors share no base with those of its HTTP client
        raise InputError(
            f"backbone {name}: cannot download {filename} ({str(error).splitlines()[0]}). "
            f"Without a connection, copy https://huggingface.co/{name}/resolve/{revision}/{filename} to {manual_path}"
            + "".join(f", and {other_filename} to the same directory" for other_filename in other_filenames)
        ) from error


@contextmanager
def open_tensors(path: Path, framework: str = "pt") -> Iterator[Any]:
    """Open a safetensors file for reading."""
    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path}: truncated, damaged or not a safetensors file ({error})") from error
