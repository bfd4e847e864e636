"""Embedding files into a NumPy archive."""

import io
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from reidmix import outputs
from reidmix.data import audit
from reidmix.data.reading import list_samples
from reidmix.distributed import get_world
from reidmix.errors import InputError
from reidmix.files import Paths
from reidmix.models.encoder import Encoder


def list_decodable_images(inputs: Paths) -> list[Path]:
    """Return the image paths in `inputs`. Raise InputError if any fails to decode."""
    paths = [sample.path for sample in list_samples(inputs)]
    audit.scan_images(paths)[1].raise_on_errors()
    return paths


def embed_files(inputs: Paths, output_path: Path, encoder: Encoder, overwrite: bool = False) -> None:
    """Write the arrays `embeddings` and `paths` to the .npz file `output_path`."""
    if output_path.suffix.lower() != ".npz" or output_path.is_dir():
        raise InputError(f"{output_path}: --out must name a .npz file")
    if is_main := get_world().is_main:
        outputs.check_replaceable(output_path, overwrite)
    paths = list_decodable_images(inputs)
    # Open the output first, so that an unwritable path fails before embedding.
    with outputs.open_output(output_path, overwrite) if is_main else nullcontext(io.BytesIO()) as file:
        if get_world().world_size == 1:
            embeddings = encoder.embed(paths)
        else:
            embeddings = encoder.model.network.mix_features(encoder.encode_distributed(paths).features).numpy()
        if is_main:
            np.savez(file, embeddings=embeddings, paths=np.array([str(path) for path in paths]))
