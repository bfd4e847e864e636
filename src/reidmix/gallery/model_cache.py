"""The encoders and detectors that a gallery has loaded. Threads share them."""

import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from reidmix.detection.detectors import Detector
from reidmix.detection.loading import FALLBACK_MODEL_NAME, load_detector
from reidmix.detection.ssd import INTEL_MODEL_NAME
from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.models.encoder import Encoder, load
from reidmix.models.header import resolve_model_path
from reidmix.runtime.device_config import DeviceConfig
from reidmix.storage.repositories.models import StoredModel, format_file_name
from reidmix.tracking.tracker import Tracker


class ModelCache:
    def __init__(self, device_config: DeviceConfig) -> None:
        self.detectors: dict[StrPath | None, Detector] = {}
        self._device_config = device_config
        self.encoders: dict[str, Encoder] = {}  # by the name that a gallery gives the model's file
        self._lock = threading.RLock()

    def get_detector(self, name: StrPath | None) -> Detector:
        with self._lock:
            if name not in self.detectors:
                self.detectors[name] = load_detector(name, self._device_config)
            return self.detectors[name]

    def upgrade_default_detector(self) -> bool:
        """Make Intel's detector the default if it can be loaded. Return whether the default is not the fallback.

        Unlike `get_detector`, this never loads the fallback.
        """
        with self._lock:
            if None not in self.detectors or self.detectors[None].name == FALLBACK_MODEL_NAME:
                with suppress(InputError):
                    self.detectors[None] = self.get_detector(INTEL_MODEL_NAME)
            return None in self.detectors and self.detectors[None].name != FALLBACK_MODEL_NAME

    def create_tracker(self, detector_name: StrPath | None) -> Tracker:
        return Tracker(self.get_detector(detector_name), self.get_encoder("fast"))

    def get_encoder(self, location: StrPath | None) -> Encoder:
        file = resolve_model_path(location)
        return self._load_encoder(file, format_file_name(file))

    def get_stored_encoder(self, model: StoredModel) -> Encoder:
        return self._load_encoder(model.require_file(), model.file_name)

    def _load_encoder(self, file: Path, name: str) -> Encoder:
        if encoder := self.encoders.get(name):
            return encoder
        with self._lock:
            if name not in self.encoders:
                self.encoders[name] = load(file, **asdict(self._device_config))
            return self.encoders[name]
