"""Choosing a detector by name, and downloading Intel's."""

import hashlib
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from reidmix.detection.detectors import Detector
from reidmix.detection.ssd import INTEL_MODEL_NAME, load_ssd_detector
from reidmix.errors import InputError
from reidmix.files import StrPath, open_atomic
from reidmix.models.backbones import hub
from reidmix.progress import log
from reidmix.runtime.device_config import DeviceConfig

FALLBACK_MODEL_NAME = "facebook/detr-resnet-50"
_ZOO_URL = "https://storage.openvinotoolkit.org/repositories/open_model_zoo"
# Each release's directory, with the hash algorithm and the checksums of its model.yml. They are tried in this order.
INTEL_RELEASES = {
    f"{_ZOO_URL}/2021.2/models_bin/3/{INTEL_MODEL_NAME}/FP16": (
        "sha256",
        {
            ".bin": "c82526a14d4c3c2d4c04e06e1173f573374fb5a2a97393b926f96adbff7b345b",
            ".xml": "649213976ea433d338752235944c96ce67809d175860b6814778847192497501",
        },
    ),
    f"{_ZOO_URL}/2023.0/models_bin/1/{INTEL_MODEL_NAME}/FP16": (
        "sha384",
        {
            ".bin": "2a149bc8c2f02965c59a998d7ca7868e4ba537c223ae492a8a177386f98997d8c15204f1c7fe847a51c660d9d4116d10",
            ".xml": "7746ed6534bb59c9d16e7af4dbcbc768772288d48aca7e081c059eb1924ea956c67f23381a860a0bf0e187d66b7f1955",
        },
    ),
}
_MAX_DOWNLOAD_BYTES = 2**24


def load_detector(name: StrPath | None, device_config: DeviceConfig) -> Detector:
    """Load the detector `name`: a directory, an .xml file or a Hub name. None selects Intel's, downloaded once."""
    path = Path(name or INTEL_MODEL_NAME)
    if name is None or (name == INTEL_MODEL_NAME and not path.exists()):
        path = hub.get_cache_directory() / "detectors"
        try:
            _download_intel_model(path)
        except (OSError, HTTPException) as error:
            xml_url = f"{list(INTEL_RELEASES)[-1]}/{INTEL_MODEL_NAME}.xml"
            message = f"Cannot download {INTEL_MODEL_NAME} ({error}). Copy {xml_url}, and the matching .bin, to {path}"
            if name is not None:
                raise InputError(message) from error
            detector = _load_transformer(FALLBACK_MODEL_NAME, device_config)
            message = f"{message}. Falling back to {FALLBACK_MODEL_NAME}, which is slower"
            log.warning("%s, at %g frames per second", message, detector.sampling_rate)
            return detector
    if path.is_dir() and not (path / "config.json").is_file():
        path /= f"{INTEL_MODEL_NAME}.xml"
    if path.suffix.lower() != ".xml":
        if path.is_absolute() and not path.is_dir():
            raise InputError(f"{path}: not a detector directory or .xml file")
        return _load_transformer(str(name), device_config)
    for file in (path, path.with_suffix(".bin")):
        if not file.is_file():
            raise InputError(f"{file}: this file of the detector is missing")
    return load_ssd_detector(path, device_config.precision)


def _load_transformer(name: str, device_config: DeviceConfig) -> Detector:
    from reidmix.detection.transformer import load_transformer_detector  # imports torch

    return load_transformer_detector(name, device_config)


def _download_intel_model(directory: Path) -> None:
    """Download both files from one release, unless both exist. A file that exists is never replaced."""
    paths = {suffix: directory / f"{INTEL_MODEL_NAME}{suffix}" for suffix in (".bin", ".xml")}
    if all(path.exists() for path in paths.values()):
        return
    errors: list[Exception] = []
    for url, (algorithm, checksums) in INTEL_RELEASES.items():
        try:
            contents = {path: _read_verified(url, path, algorithm, checksums[key]) for key, path in paths.items()}
        except (OSError, HTTPException) as error:
            errors.append(error)
            continue
        for path, content in contents.items():
            if not path.exists():
                with open_atomic(path) as file:
                    file.write(content)
        log.info("Downloaded %s from Intel", INTEL_MODEL_NAME)
        return
    raise errors[-1]


def _read_verified(directory_url: str, path: Path, algorithm: str, checksum: str) -> bytes:
    if path.exists():  # it must be of the same release as the other file
        content = path.read_bytes()
    else:
        with urlopen(f"{directory_url}/{path.name}", timeout=10) as response:
            content = response.read(_MAX_DOWNLOAD_BYTES)
    if hashlib.new(algorithm, content).hexdigest() != checksum:
        raise OSError(f"the {algorithm} checksum of {path.name} differs")
    return content
