"""Fixtures: a gallery of 32 crops, and a video with a box file to add to it."""

import shutil

import pytest

from reidmix import Gallery
from support.synthetic_video import write_video_with_boxes

DOOR_TRACKS = [(1, 0, 1, 12, 10), (2, 1, 5, 30, 120), (-1, 2, 7, 8, 220)]


@pytest.fixture
def door_arguments(tmp_path):
    """The arguments of `Gallery.index` for door.mp4, which has two tracks and two untracked boxes."""
    video, boxes = write_video_with_boxes(tmp_path, "door", DOOR_TRACKS)
    return {"inputs": video, "boxes": boxes}


@pytest.fixture
def crop_directory(sites, tmp_path):
    return shutil.copytree(sites[3], tmp_path / "crops")


@pytest.fixture
def crop_gallery(fitted, crop_directory, tmp_path):
    with Gallery(tmp_path / "gallery") as gallery:
        gallery.index(crop_directory, model=fitted, camera="Hall")
        yield gallery
