"""Indexing files: deduplication, unreadable inputs, interruption and concurrent writers."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from reidmix import Gallery, InputError
from reidmix.media.listing import expand_image_paths
from support.crop_gallery import DOOR_TRACKS
from support.galleries import get_counts, query_column
from support.synthetic_video import write_video_with_boxes


def test_sources_are_identified_by_content(crop_gallery, crop_directory, tmp_path):
    assert get_counts(crop_gallery.index(crop_directory)) == (0, 32, 0)
    original = expand_image_paths([crop_directory])[0]
    copy = shutil.copy(original, tmp_path / "copy.jpg")
    assert get_counts(crop_gallery.index(copy, camera="other")) == (0, 1, 0)
    (match,) = crop_gallery.search(original, top=1)[0].matches
    assert match.path == str(original)
    assert match.camera == "Hall"
    assert match.similarity == pytest.approx(1, abs=0.01)

    moved_directory = crop_directory.rename(tmp_path / "moved")
    assert get_counts(crop_gallery.index(moved_directory)) == (0, 32, 0)
    shutil.rmtree(moved_directory)
    (match,) = crop_gallery.search(copy, top=1)[0].matches
    assert match.path == str(moved_directory / original.relative_to(crop_directory))
    assert match.camera == "Hall"
    assert len(crop_gallery) == 32


def test_tracks_are_identified_by_their_boxes(crop_gallery, door_arguments):
    def index_boxes(text):
        door_arguments["boxes"].write_text(text)
        return get_counts(crop_gallery.index(**door_arguments))

    all_boxes = door_arguments["boxes"].read_text()
    assert index_boxes("".join(all_boxes.splitlines(keepends=True)[:20])) == (4, 0, 0)
    assert index_boxes(all_boxes) == (2, 2, 0)  # both tracks are extended
    assert index_boxes(all_boxes) == (0, 4, 0)
    assert len(crop_gallery) == 36
    assert index_boxes("6,1,126,20,32,80") == (0, 1, 0)  # a box of track 2
    assert index_boxes("20,1,250,20,32,80") == (1, 0, 0)  # another person, with an id that is in use
    assert query_column(crop_gallery, "SELECT track_id FROM segments WHERE track_id > 0 ORDER BY 1") == [1, 2, 3]


def test_videos_with_one_name_get_different_cameras(crop_gallery, door_arguments, tmp_path):
    video, boxes = write_video_with_boxes(tmp_path / "north", "door", DOOR_TRACKS[:1])
    crop_gallery.index(**door_arguments)
    crop_gallery.index(video, boxes=boxes)
    assert query_column(crop_gallery, "SELECT name FROM cameras ORDER BY id") == ["Hall", "door", "north/door"]
    with pytest.raises(InputError, match="give more of its path"):
        crop_gallery.search(track="door:1")
    assert crop_gallery.search(track="north/door.mp4:1")[0].query == f"{video}:1"


def test_unreadable_file_is_reported_and_skipped(command, fitted, crop_directory, tmp_path):
    (crop_directory / "broken.jpg").write_bytes(expand_image_paths([crop_directory])[0].read_bytes()[:700])
    status, output, errors = command("index", tmp_path / "g", crop_directory, "--model", fitted)
    assert status == 1
    assert len(Gallery(tmp_path / "g")) == 32
    assert "1 unreadable" in output
    assert "broken.jpg: unreadable image" in errors


KILL_IN_THIRD_BATCH = """
import os, signal, sys, reidmix
from sqlalchemy import text
from reidmix.gallery.indexing import images
from reidmix.storage.repositories import sighting_writes
images.CROP_BATCH_SIZE, store_sightings, batches = 10, sighting_writes.store_sightings, []
def store_and_kill(transaction, drafts):
    transaction.execute(text("PRAGMA cache_size = 1"))  # so that the uncommitted pages reach the log
    batches.append(store_sightings(transaction, drafts))
    if len(batches) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
sighting_writes.store_sightings = store_and_kill
reidmix.Gallery(sys.argv[1]).index(sys.argv[2], model=sys.argv[3])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_sigkill_keeps_the_committed_batches(fitted, crop_directory, tmp_path):
    process = subprocess.run([sys.executable, "-c", KILL_IN_THIRD_BATCH, tmp_path / "g", crop_directory, fitted])
    assert process.returncode == -signal.SIGKILL
    assert get_counts(Gallery(tmp_path / "g").index(crop_directory)) == (12, 20, 0)
    assert len(list(tmp_path.glob("g/blobs/*/*/*"))) == 32


def test_concurrent_writers_add_each_image_once(fitted, crop_directory, crowd, tmp_path):
    def index_inputs(inputs):
        return Gallery(tmp_path / "g").index(inputs, model=fitted)

    with ThreadPoolExecutor() as executor:
        outcomes = executor.map(index_inputs, [crop_directory, [crowd, crop_directory]])
    assert sum(outcome.added for outcome in outcomes) == 128
    assert len(Gallery(tmp_path / "g")) == 128
