"""Synthetic videos of four people on three cameras, and a gallery of them with the bundled `fast` model."""

import shutil

import numpy as np
import pytest

from reidmix import Gallery, Video
from reidmix.data.synthetic import SITES, generate_person
from reidmix.data.synthetic_video import Trajectory, draw_frames, write_video
from reidmix.media.box_files import format_boxes, read_boxes
from reidmix.media.boxes import xywh_to_xyxy
from support.detectors import GroundTruthDetector

FIGURES = [generate_person(np.random.default_rng(seed)) for seed in (1, 2, 5, 7)]
PEOPLE_BY_CAMERA = {"door": (0, 1), "hall": (2, 0), "yard": (1, 3)}


def build_trajectories(person_indices):
    return [Trajectory(FIGURES[person], 0, (100 + 300 * n, 300), (30, 0)) for n, person in enumerate(person_indices)]


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A directory of videos with tracks 1 and 2 each, and a gallery of the cameras `door` and `hall`."""
    root = tmp_path_factory.mktemp("people")
    for minute, (camera, person_indices) in enumerate(PEOPLE_BY_CAMERA.items()):
        with (root / f"{camera}.mp4").open("wb") as file:
            boxes = write_video(file, SITES[0], build_trajectories(person_indices), 3, seed=minute)
        (root / f"{camera}.txt").write_text(format_boxes(boxes))
    with Gallery(root / "gallery") as gallery:
        for camera in ("door", "hall"):
            index_camera(gallery, root, camera)
    return root


def index_camera(gallery, root, camera):
    start = f"2026-03-01T08:3{list(PEOPLE_BY_CAMERA).index(camera)}Z"
    return gallery.index(root / f"{camera}.mp4", boxes=root / f"{camera}.txt", start=start, model="fast")


@pytest.fixture
def site_gallery(scenes, tmp_path):
    with Gallery(shutil.copytree(scenes / "gallery", tmp_path / "gallery")) as gallery:
        gallery.model_cache.detectors[None] = GroundTruthDetector(
            read_boxes(scenes / "door.txt", Video(scenes / "door.mp4"))
        )
        yield gallery


def list_journeys(gallery):
    return {
        person.id: [f"{sighting.source.camera}:{sighting.track}" for sighting in person.tracks]
        for person in gallery.people()
    }


def draw_photo(person_index):
    image, rows = next(draw_frames(SITES[0], build_trajectories([person_index]), 1, seed=9))
    return image.crop(tuple(xywh_to_xyxy(rows["box"][0]).tolist()))
