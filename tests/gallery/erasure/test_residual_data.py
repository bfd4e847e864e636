"""After an erasure, no file below the gallery contains the erased crops, frames, vectors, sketches or names."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from reidmix.media.listing import expand_image_paths
from reidmix.storage.embedding_files import EmbeddingFiles
from reidmix.storage.repositories import models
from support.galleries import (
    get_counts,
    list_sighting_ids,
    list_unfinished_erasures,
    query_column,
    read_audit_entries,
    read_blobs,
)

SAMPLE_BYTES = 32


def read_samples(gallery):
    """Return a (kind, bytes) sample of every stored crop and frame, and of each model's vectors and sketches."""
    samples, sighting_ids = set(), np.array(list_sighting_ids(gallery), np.int64)
    for blob in read_blobs(gallery).values():
        samples |= {("crop", crop.jpeg[-SAMPLE_BYTES:]) for crop in blob.crops}
        samples |= {("frame", blob.frame_jpeg[-SAMPLE_BYTES:])} if blob.frame_jpeg else set()
    for model_id in query_column(gallery, "SELECT id FROM models"):
        (dimension,) = query_column(gallery, f"SELECT dimension FROM models WHERE id = {model_id}")
        (state,) = query_column(gallery, f"SELECT state FROM models WHERE id = {model_id}")
        files = EmbeddingFiles.locate(gallery.path, model_id, dimension)
        for kind, record_files in {"vector": files.vectors, "sketch": files.sketches}.items():
            for record in record_files.read(sighting_ids):
                content = record.tobytes()
                samples |= {(f"{state} {kind}", part) for part in (content[:SAMPLE_BYTES], content[-SAMPLE_BYTES:])}
    return samples


def read_all_files(gallery):
    """Return the bytes of every file below the gallery, including the write-ahead log and hidden files."""
    assert (gallery.path / "gallery.sqlite-wal").exists()  # closing the last connection would delete it
    # A child process reads them: closing a descriptor of the database would release this process's POSIX locks on it.
    script = "import pathlib, sys\nfor p in pathlib.Path(sys.argv[1]).rglob('*'):\n"
    script += "    p.is_file() and sys.stdout.buffer.write(p.read_bytes())"
    return subprocess.run([sys.executable, "-c", script, gallery.path], capture_output=True, check=True).stdout


def find_kinds_on_disk(gallery, samples):
    content = read_all_files(gallery)
    return {kind for kind, sample in samples if sample in content}


def get_kinds(samples):
    return {kind for kind, _ in samples}


IMAGE_KINDS = {"crop", "active vector", "active sketch"}


def test_erasure_leaves_no_byte_of_sources_and_tracks(crop_gallery, crop_directory, door_arguments):
    crop_gallery.index(**door_arguments)
    samples, input_paths = read_samples(crop_gallery), expand_image_paths([crop_directory])
    assert find_kinds_on_disk(crop_gallery, samples) == IMAGE_KINDS
    selection = crop_gallery.forget(crop_directory / "station-002", tracks="door:2")
    assert len(selection.sources) == 4
    assert selection.pictures == 12
    assert len(crop_gallery) == 31
    assert expand_image_paths([crop_directory]) == input_paths

    erased_samples = samples - read_samples(crop_gallery)
    assert len(erased_samples) >= 15
    assert get_kinds(erased_samples) == IMAGE_KINDS
    assert find_kinds_on_disk(crop_gallery, erased_samples) == set()
    assert b"station-002" not in read_all_files(crop_gallery)
    assert b"station-003" in read_all_files(crop_gallery)


def test_erased_data_is_indexed_again_only_with_restore(crop_gallery, crop_directory, door_arguments):
    crop_gallery.index(**door_arguments)
    crop_gallery.forget(crop_directory / "station-002", tracks="door:2")
    assert get_counts(crop_gallery.index(crop_directory)) == (0, 28, 4)
    assert get_counts(crop_gallery.index(**door_arguments)) == (0, 3, 1)
    assert get_counts(crop_gallery.index(crop_directory, restore=True)) == (4, 28, 0)
    assert get_counts(crop_gallery.index(**door_arguments, restore=True)) == (1, 3, 0)
    assert get_counts(crop_gallery.index(**door_arguments)) == (0, 4, 0)


def test_erasing_a_camera_leaves_no_byte_of_its_name(crop_gallery, crop_directory, door_arguments):
    crop_gallery.index(**door_arguments)
    assert b"Hall" in read_all_files(crop_gallery)
    crop_gallery.forget(cameras="hall")
    matches = crop_gallery.search(expand_image_paths([crop_directory])[0])[0].matches
    assert {match.camera for match in matches} == {"door"}
    assert b"Hall" not in read_all_files(crop_gallery)


def test_erasure_leaves_no_byte_of_any_revision_of_a_live_track(crop_gallery):
    kept_samples, samples, rng = read_samples(crop_gallery), set(), np.random.default_rng(0)
    for index in range(16):  # a larger box has a higher quality, so it replaces the stored frame and crops
        frame = rng.integers(0, 256, (240, 320, 3), np.uint8)
        box = [20, 20, 36 + 4 * index, 60 + 10 * index]
        crop_gallery.add(frame, [box], [1], channels="rgb", camera="gate", time=1.77e9 + index / 2)
        crop_gallery.flush()
        samples |= read_samples(crop_gallery) - kept_samples
    assert query_column(crop_gallery, "SELECT revision FROM sightings WHERE id = 33") == [15]
    assert get_kinds(samples - read_samples(crop_gallery)) == IMAGE_KINDS | {"frame"}  # of superseded revisions
    assert find_kinds_on_disk(crop_gallery, samples) == IMAGE_KINDS | {"frame"}
    crop_gallery.forget(tracks=33)
    assert find_kinds_on_disk(crop_gallery, samples) == set()


def test_erasure_leaves_no_byte_of_staged_embeddings(crop_gallery, crop_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(models, "activate_model", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            crop_gallery.rebuild("fast")
    samples = read_samples(crop_gallery)
    crop_gallery.forget(crop_directory / "station-002")
    erased_samples = samples - read_samples(crop_gallery)
    assert get_kinds(erased_samples) == IMAGE_KINDS | {"staged vector", "staged sketch"}
    assert find_kinds_on_disk(crop_gallery, erased_samples) == set()
    crop_gallery.rebuild("fast")
    assert len(crop_gallery) == 28
    assert find_kinds_on_disk(crop_gallery, erased_samples) == set()


KILL_ERASURE = """
import json, os, signal, sys, reidmix
from reidmix.gallery.erasure import execution
from reidmix.storage import database, file_journal
def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)
def kill_if_journal_exists(directory, _):
    if (directory / file_journal.JOURNAL_NAME).exists():
        kill_process()
if sys.argv[2] == "between batches":
    execution.DELETION_BATCH_SIZE, database.Database.yield_lock = 1, kill_process
else:
    database.reconcile_files = kill_if_journal_exists
reidmix.Gallery(sys.argv[1]).forget(**json.loads(sys.argv[3]))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("kill_point", ["between batches", "before file deletion"])
@pytest.mark.parametrize("keywords", [{"sources": "door.mp4"}, {"tracks": [1, 2]}], ids=["source", "tracks"])
def test_repeating_a_killed_erasure_leaves_no_byte(site_gallery, kill_point, keywords):
    samples = read_samples(site_gallery)
    arguments = [site_gallery.path, kill_point, json.dumps(keywords)]
    assert subprocess.run([sys.executable, "-c", KILL_ERASURE, *arguments]).returncode == -signal.SIGKILL
    assert list_sighting_ids(site_gallery) == ([2, 3, 4] if kill_point == "between batches" else [3, 4])
    assert find_kinds_on_disk(site_gallery, samples - read_samples(site_gallery)) == (
        set() if kill_point == "between batches" else IMAGE_KINDS
    )

    assert site_gallery.forget(**keywords).is_resumed
    assert list_sighting_ids(site_gallery) == [3, 4]
    erased_samples = samples - read_samples(site_gallery)
    assert get_kinds(erased_samples) == IMAGE_KINDS
    assert find_kinds_on_disk(site_gallery, erased_samples) == set()
    assert list_unfinished_erasures(site_gallery) == []
    assert read_audit_entries(site_gallery)[-1]["action"] == "forget finished"
