"""An unchanged input file is not opened again, and a changed one is."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidmix import Gallery, Video
from reidmix.media.box_files import read_boxes
from support.detectors import GroundTruthDetector
from support.galleries import get_counts
from support.synthetic_video import make_person_crop, write_video_with_boxes


@pytest.fixture(scope="module")
def record_opened_files():
    """A context manager that yields the set of files that this process opens below a directory."""
    recorders = {}

    def record_open(event, arguments):
        if recorders and event == "open" and not isinstance(arguments[0], int):
            path = Path(os.fsdecode(arguments[0]))
            for directory, paths in list(recorders.items()):
                if path.is_relative_to(directory):
                    paths.add(path)

    @contextmanager
    def record_opened_files(directory):
        try:
            yield recorders.setdefault(directory, set())
        finally:
            del recorders[directory]

    sys.addaudithook(record_open)  # it cannot be removed, and does nothing while `recorders` is empty
    return record_opened_files


def write_video(path, person_index):
    """Write a video of 100,000 bytes, and return its ground-truth boxes."""
    _, boxes = write_video_with_boxes(path.parent, path.stem, [(1, person_index, 11, 30, 10)])
    rows = read_boxes(boxes, Video(path))
    boxes.unlink()
    padding_size = 100_000 - path.stat().st_size
    path.write_bytes(path.read_bytes() + padding_size.to_bytes(4) + b"free" + bytes(padding_size - 8))
    return rows


def write_crop(path, person_index):
    Image.fromarray(make_person_crop(person_index)).save(path)


def write_empty_scene(path, brightness):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.full((120, 320, 3), brightness, np.uint8)).save(path)


@pytest.fixture
def input_directory(tmp_path):
    return tmp_path / "inputs"


@pytest.fixture
def gallery(input_directory, tmp_path):
    """A gallery that has indexed every kind of input in `input_directory`, and erased three of them."""
    ground_truth = write_video(input_directory / "door.mp4", 0)
    write_video(input_directory / "erased.mp4", 1)
    for person_index, name in enumerate(["crop.bmp", "erased.bmp"]):
        write_crop(input_directory / name, person_index)
    write_empty_scene(input_directory / "empty.bmp", 10)
    for number in range(1, 4):
        write_empty_scene(input_directory / f"frames/{number}.bmp", 100 + number)
        write_empty_scene(input_directory / f"erased_frames/{number}.bmp", 200 + number)
        write_empty_scene(input_directory / f"scenes/{number}.bmp", 60 * number)  # too different to be frames
    for name in ("door.mp4", "erased.mp4", "crop.bmp", "erased.bmp", "empty.bmp"):
        shutil.copy(input_directory / name, input_directory / f"second_{name}")
    with Gallery(tmp_path / "gallery") as opened:
        opened.model_cache.detectors[None] = GroundTruthDetector(ground_truth)
        assert opened.index(input_directory, model="fast").added == 4
        opened.forget([input_directory / name for name in ("erased.mp4", "erased.bmp", "erased_frames")])
        yield opened


def test_index_opens_no_unchanged_file(gallery, input_directory, record_opened_files):
    with record_opened_files(input_directory) as opened_paths:
        outcome = Gallery(gallery.path).index(input_directory)
        Gallery(gallery.path).index(input_directory, start="2026-03-01T08:00Z")
        Gallery(gallery.path).index(input_directory / "door.mp4")
    assert opened_paths == set()
    assert get_counts(outcome) == (0, 4, 5)


@pytest.mark.parametrize(
    ("name", "write_file", "expected_added"),
    [("crop.bmp", write_crop, 1), ("door.mp4", write_video, 1), ("frames/2.bmp", write_empty_scene, 0)],
)
def test_index_reads_a_changed_file_with_the_same_size_and_mtime(
    gallery, input_directory, record_opened_files, name, write_file, expected_added
):
    old_stat = (path := input_directory / name).stat()
    write_file(path, 2)
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    assert path.stat().st_size == old_stat.st_size
    with record_opened_files(input_directory) as opened_paths:
        assert gallery.index(input_directory).added == expected_added
    assert path in opened_paths
