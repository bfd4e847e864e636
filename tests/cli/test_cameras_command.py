import io
import json

import pytest

from support.camera_scenes import LEFT_WALKER, RIGHT_WALKER, write_scene_video


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def index_video(command, tmp_path):
    path = write_scene_video(tmp_path / "door.mp4", [LEFT_WALKER, RIGHT_WALKER])
    return lambda: command("index", tmp_path / "g", path, "--boxes", path.with_suffix(".txt"), "--model", "fast")


def test_regions_are_set_before_the_gallery_exists(command, index_video, tmp_path):
    options = ("--ignore-region", "0.5,1,0,0", "--privacy-mask", "0,0,1,0,1,0.1", "--privacy-mask", "0,0.9,1,1")
    status, stdout, stderr = command("cameras", tmp_path / "g", "door", *options)
    assert status == 0
    assert "0,0 0.5,0 0.5,1 0,1" in stdout
    assert "has no footage yet" in stderr
    assert "Added 1." in index_video()[1]
    (camera,) = json.loads(command("cameras", tmp_path / "g", "--json")[1])["cameras"]
    assert (camera["name"], camera["sources"], camera["sightings"]) == ("door", 1, 1)
    assert camera["regions"][1] == {"id": 2, "kind": "privacy_mask", "points": [[0, 0], [1, 0], [1, 0.1]]}
    assert "ignored region" not in command("cameras", tmp_path / "g", "door", "--remove-region", 1)[1]
    assert "Read 1 videos and photos again" in index_video()[1]
    assert "give the camera's NAME" in command("cameras", tmp_path / "g", *options)[0]


@pytest.mark.parametrize(
    ("stdin", "options", "expected_count", "expected_text"),
    [
        (Terminal("n\n"), [], 2, "1 stored sightings would be deleted"),
        (Terminal("y\n"), [], 1, "Go on?"),
        (Terminal(""), ["--yes"], 1, "1 stored sightings were deleted"),
        (io.StringIO(""), [], 1, "1 stored sightings were deleted"),
        (io.StringIO(""), ["--dry-run"], 2, "1 stored sightings would be deleted"),
    ],
)
def test_deletion_is_confirmed_on_a_terminal(
    command, index_video, tmp_path, monkeypatch, stdin, options, expected_count, expected_text
):
    index_video()
    monkeypatch.setattr("sys.stdin", stdin)
    _, stdout, stderr = command("cameras", tmp_path / "g", "door", "--ignore-region", "0,0,0.5,1", *options)
    assert expected_text in stdout + stderr
    assert json.loads(command("info", tmp_path / "g", "--json")[1])["sightings"] == expected_count
