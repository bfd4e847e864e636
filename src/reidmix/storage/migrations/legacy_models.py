"""The bundled models of earlier releases, of which galleries hold copies."""

import hashlib
import json
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import load_file, save

from reidmix.files import open_atomic

# By the name of a gallery's copy, which holds the start of the file's SHA-256.
BUNDLED_NAMES = {
    "model-04f1b3ce8e3807a4.safetensors": "default",  # 0.3.0 and 0.4.0
    "model-9d712518f24c0931.safetensors": "fast",
    "model-522dc3751f88ea09.safetensors": "default",  # 0.5.0
    "model-effca69a64d8a979.safetensors": "fast",
    "model-d5f4d64d87e8d411.safetensors": "large",
}
_FORMAT_WITHOUT_PROBES = 2


def add_missing_probes(model_file: Path) -> Path:
    """If `model_file` is a bundled model without probes, write a copy that has them beside it, and return that."""
    if model_file.name not in BUNDLED_NAMES or not model_file.is_file():
        return model_file
    with safe_open(model_file, "np") as file:
        header = json.loads(file.metadata()["reidmix"])
    if header["format"] != _FORMAT_WITHOUT_PROBES:
        return model_file
    probes = json.loads(Path(__file__).with_name(f"{BUNDLED_NAMES[model_file.name]}-0.4.0-probes.json").read_bytes())
    content = save(load_file(model_file), {"reidmix": json.dumps(header | {"format": 3, "probes": probes})})
    new_file = model_file.with_name(f"model-{hashlib.sha256(content).hexdigest()[:16]}.safetensors")
    with open_atomic(new_file) as output:
        output.write(content)
    return new_file
