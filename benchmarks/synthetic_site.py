"""Filling a gallery with a synthetic site: 16 cameras, one-minute files, and 500,000 sightings a month.

Embeddings are drawn from the between-person and within-person covariances of real ones. A visitor is seen 8 times
within about ten minutes, and one visit in 20 is by one of 50 regulars. Each blob has about the mean size of Terrace's,
with 8 crops and 10 seconds of boxes. Blobs are hard links to a few files, so that a million fit on a small disk.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from common import load_labelled_embeddings
from PIL import Image

from reidmix import Gallery
from reidmix.gallery.indexing.extraction import encode_crop
from reidmix.matching.similarity import l2_normalize
from reidmix.media.box_table import BOX_ROW_DTYPE
from reidmix.storage import blobs
from reidmix.storage.private_files import Permissions
from reidmix.storage.records import Segment, SourceKind
from reidmix.storage.repositories import cameras, sighting_writes, sources

CAMERA_COUNT, SIGHTINGS_PER_VISIT, REGULAR_COUNT, REGULAR_SHARE = 16, 8, 50, 0.05
SIGHTINGS_PER_SECOND = 500_000 / (30 * 86400)
TRACK_SECONDS, FRAME_RATE, FILE_SECONDS = 10, 25, 60
VIEWS_PER_TRACK = 2  # its 8 crops are far from independent
START_TIME = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
_LINKS_PER_FILE = 10_000  # below ext4's limit
_BATCH_SIZE = 4096
_PLAN_DTYPE = np.dtype([("time", "f8"), ("camera", "i8"), ("person", "i8")])


class Population(NamedTuple):
    mean: np.ndarray
    between_root: np.ndarray  # square roots of the covariances
    within_root: np.ndarray

    def draw_centres(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.mean + rng.standard_normal((count, len(self.between_root)), np.float32) @ self.between_root

    def draw_embeddings(self, centres: np.ndarray, rng: np.random.Generator, view_count: int = 1) -> np.ndarray:
        """Return, for each centre, the mean of `view_count` independent views."""
        offsets = rng.standard_normal((len(centres), len(self.within_root)), np.float32) @ self.within_root
        return l2_normalize(centres + offsets / view_count**0.5)


def estimate_population(datasets: list[Path], embedding_file: Path) -> Population:
    means, offsets = [], []
    for samples, vectors in (load_labelled_embeddings(dataset, embedding_file) for dataset in datasets):
        labels = np.array([sample.person for sample in samples])
        for own_vectors in (vectors[labels == person] for person in np.unique(labels)):
            if (count := len(own_vectors)) > 1:
                means.append(own_vectors.mean(0))
                offsets.extend((own_vectors - means[-1]) * (count / (count - 1)) ** 0.5)
    return Population(np.mean(means, 0), _compute_covariance_root(means), _compute_covariance_root(offsets))


def _compute_covariance_root(vectors: list[np.ndarray]) -> np.ndarray:
    values, directions = np.linalg.eigh(np.cov(vectors, rowvar=False))
    return (directions * values.clip(0) ** 0.5).T.astype(np.float32)


def plan_sightings(count: int, start_time: float, rng: np.random.Generator) -> np.ndarray:
    """Return `count` rows of `_PLAN_DTYPE`, in order of time. People below `REGULAR_COUNT` are the regulars."""
    visit_count = -(-count // SIGHTINGS_PER_VISIT)
    arrivals = start_time + rng.uniform(0, count / SIGHTINGS_PER_SECOND, visit_count)
    is_regular = rng.random(visit_count) < REGULAR_SHARE
    people = np.where(is_regular, rng.integers(REGULAR_COUNT, size=visit_count), REGULAR_COUNT + np.arange(visit_count))
    plan = np.empty(count, _PLAN_DTYPE)
    plan["time"] = (arrivals[:, None] + rng.uniform(20, 120, (visit_count, SIGHTINGS_PER_VISIT)).cumsum(1)).ravel()[
        :count
    ]
    plan["camera"], plan["person"] = rng.integers(CAMERA_COUNT, size=count), people.repeat(SIGHTINGS_PER_VISIT)[:count]
    return np.sort(plan, order="time")


def build_blob() -> blobs.Blob:
    noise = np.random.default_rng(0).integers(0, 256, (24, 10, 3), np.uint8)
    jpeg = encode_crop(Image.fromarray(noise).resize((48, 128)))
    rows = np.ones(TRACK_SECONDS * FRAME_RATE, BOX_ROW_DTYPE)
    rows["frame"], rows["box"] = 1 + np.arange(len(rows)), (100, 100, 48, 128)
    return blobs.Blob(
        [blobs.Crop(jpeg, 1 + 30 * index, 1.2 * index, [100, 100, 48, 128]) for index in range(8)], [rows]
    )


def add_sightings(gallery: Gallery, plan: np.ndarray, vectors: np.ndarray, blob: blobs.Blob) -> None:
    """Commit the sightings in one transaction, each in the file of its camera and minute."""
    with gallery.database.write() as transaction:
        camera_ids = [cameras.get_or_create_camera_id(transaction, f"camera{number}") for number in range(CAMERA_COUNT)]
        keys = [(camera, int(time // FILE_SECONDS) * FILE_SECONDS) for time, camera, _ in plan.tolist()]
        hashes = {key: hashlib.sha256(repr(key).encode()).digest() for key in keys}
        statuses = sources.find_statuses_by_content(transaction, list(hashes.values()))
        source_ids = {content_hash: status.id for content_hash, status in statuses.items()}
        for (camera, start_time), content_hash in hashes.items():
            if content_hash not in source_ids:
                start = datetime.fromtimestamp(start_time, UTC)
                path = Path(os.sep, "recorder", f"camera{camera}", f"{start:%Y-%m-%d/%H-%M-%S}.mp4")
                values = sources.build_active_values(path, camera_ids[camera], start)
                source_ids[content_hash] = sources.insert_source(transaction, SourceKind.VIDEO, content_hash, **values)
        source_by_hash = {
            source.content_hash: source for source in sources.list_sources(transaction, source_ids.values())
        }
        drafts = []
        for key, time, vector in zip(keys, plan["time"].tolist(), vectors, strict=True):
            second, sort_key = time - key[1], int.from_bytes(hashlib.sha256(vector).digest()[:8], signed=True)
            frames = 1 + int(second * FRAME_RATE), int((second + TRACK_SECONDS) * FRAME_RATE)
            segment = Segment(source_by_hash[hashes[key]], frames[0], frames, (second, second + TRACK_SECONDS))
            drafts.append(sighting_writes.SightingDraft(sort_key, [segment], blob, vector))
        sighting_writes.store_sightings(transaction, drafts)


@contextmanager
def _share_blobs(blob: blobs.Blob) -> Iterator[None]:
    content, write_blob, paths = blobs.encode_blob(blob), blobs.write_blob, list[Path]()

    def link_blob(path: Path, content: bytes, permissions: Permissions) -> None:
        if not paths or paths[-1].stat().st_nlink > _LINKS_PER_FILE:
            write_blob(path, content, permissions)
            paths.append(path)
        else:
            permissions.create_directory(path.parent)
            path.hardlink_to(paths[-1])

    with (
        patch.object(blobs, "write_blob", link_blob),
        patch.object(blobs, "encode_blob", lambda _: content),
        patch.object(sighting_writes, "sync_paths", lambda _: None),
    ):
        yield


def fill_gallery(gallery: Gallery, population: Population, count: int) -> None:
    """Add `count` unlinked sightings. Row i of the plan with seed 0 is the sighting with id i + 1."""
    rng, blob = np.random.default_rng(0), build_blob()
    plan = plan_sightings(count, START_TIME, rng)
    centres = population.draw_centres(plan["person"].max() + 1, rng)
    with _share_blobs(blob):
        for part in np.array_split(plan, 1 + count // _BATCH_SIZE):
            add_sightings(
                gallery, part, population.draw_embeddings(centres[part["person"]], rng, VIEWS_PER_TRACK), blob
            )
