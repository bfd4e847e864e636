"""Opening a gallery while its model loads. OpenVINO compiles without the GIL, so importing SQLAlchemy overlaps it."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import reidmix
from reidmix.errors import InputError
from reidmix.models.encoder import load
from reidmix.models.header import read_header
from reidmix.runtime.engines import get_openvino_core

_SWITCH_INTERVAL_SECONDS = 2e-4  # by default, the loading thread would wait 5 ms for the GIL after each read


def open_gallery_with_model(directory: Path, device: str, precision: str) -> reidmix.Gallery:
    """Return the gallery, with its model loaded if that is a student. The gallery itself reports any problem."""
    model_files = list(directory.glob("model-*.safetensors"))
    with suppress(InputError, OSError):
        if len(model_files) == 1 and read_header(model_files[0]).method == "student":
            get_openvino_core()
            sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
            with ThreadPoolExecutor(1) as executor:
                future = executor.submit(load, model_files[0], device=device, precision=precision)
                gallery = reidmix.Gallery(directory, device=device, precision=precision)
            gallery.model_cache.encoders[model_files[0].name] = future.result()
            return gallery
    return reidmix.Gallery(directory, device=device, precision=precision)
