"""Inferring a video's camera from its path."""

from pathlib import Path

import pytest

from reidmix.gallery.indexing.discovery import VideoInput, guess_camera


@pytest.mark.parametrize(
    ("name", "camera"),
    [
        ("door.mp4", "door"),
        ("door_2026-03-01_08-30.mp4", "door"),
        ("door/20260301_0830.mp4", "door"),
        ("door/2026-03-01/0830.mp4", "door"),
        ("door/morning.mp4", "door"),
        ("monday/door.mp4", "door"),
        ("north/c0.mp4", "c0"),
        ("videos/hall.mp4", "videos/hall"),
        ("clip1.mp4", "site"),
    ],
)
def test_camera_is_inferred_from_file_or_directory_name(name, camera):
    assert guess_camera(VideoInput(Path("/site") / name, Path("/site")), ["Hall"]) == camera
