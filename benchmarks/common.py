"""Shared benchmark helpers. This module does not import torch, which would inflate a child process's peak memory."""

import argparse
import hashlib
import resource
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import reidmix
from reidmix.data.reading import read_dataset
from reidmix.data.records import Sample


def create_parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def get_peak_gigabytes(usage: resource.struct_rusage | None = None) -> float:
    """Return the peak resident memory in `usage`, by default that of this process."""
    return (
        (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def load_embeddings_by_path(file: Path) -> dict[Path, np.ndarray]:
    """Load the output file of `reidmix embed`."""
    with np.load(file) as archive:
        return dict(zip((Path(path).absolute() for path in archive["paths"]), archive["embeddings"], strict=True))


def load_labelled_embeddings(dataset: Path, file: Path) -> tuple[list[Sample], np.ndarray]:
    """Return the labelled test samples of `dataset`, and their embeddings from the `reidmix embed` output `file`."""
    samples, embeddings_by_path = (
        [sample for sample in read_dataset(dataset).test_samples if sample.person],
        load_embeddings_by_path(file),
    )
    return samples, np.stack([embeddings_by_path[sample.path] for sample in samples])


@contextmanager
def create_temporary_gallery(
    vectors: np.ndarray, cameras: Iterable[object], crop_count: int, model: str | None
) -> Iterator[reidmix.Gallery]:
    """Yield a temporary gallery of `vectors`. Row i is the sighting with id i + 1."""
    with TemporaryDirectory() as directory, reidmix.Gallery(directory) as gallery:
        gallery.create(model)
        populate_gallery(gallery, vectors, cameras, crop_count)
        yield gallery


def populate_gallery(gallery: reidmix.Gallery, vectors: np.ndarray, cameras: Iterable[object], crop_count: int) -> None:
    """Add each row of `vectors` as an undated image with `crop_count` empty crops. Ids follow the row order."""
    from reidmix.media.images import hash_to_int64
    from reidmix.storage.blobs import Blob, Crop
    from reidmix.storage.records import Segment, SourceKind
    from reidmix.storage.repositories import sighting_writes, sources, state
    from reidmix.storage.repositories.cameras import get_or_create_camera_id

    blob = Blob([Crop(b"")] * crop_count)
    for batch in batched(zip(vectors, cameras, strict=True), 1000, strict=False):
        with gallery.database.write() as transaction:
            drafts = []
            for row, (vector, camera) in enumerate(batch, state.get_counters(transaction).last_sighting_id):
                content_hash = hashlib.sha256(vector.tobytes() + str(row).encode()).digest()
                camera_id = get_or_create_camera_id(transaction, str(camera))
                values = sources.build_active_values(Path("/", content_hash.hex()), camera_id, None)
                source_id = sources.insert_source(transaction, SourceKind.IMAGE, content_hash, **values)
                segment = Segment(sources.list_sources(transaction, [source_id])[0], None, (0, 0), (0, 0))
                sort_key = hash_to_int64(content_hash)
                drafts.append(sighting_writes.SightingDraft(sort_key, [segment], blob, vector))
            sighting_writes.store_sightings(transaction, drafts)


def read_sighting_boxes(gallery: reidmix.Gallery, sighting_id: int) -> np.ndarray:
    """Return the box rows of a sighting that lies in one video."""
    from reidmix.storage.repositories import sightings

    with gallery.database.read() as transaction:
        (rows,) = sightings.read_blob(transaction, sightings.get_sighting(transaction, sighting_id)).segment_boxes
    return rows
