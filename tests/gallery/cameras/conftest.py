import pytest

from reidmix import Gallery
from support.camera_scenes import LEFT_WALKER, RIGHT_WALKER, write_scene_video


@pytest.fixture(scope="session")
def shared_encoders():
    return {}


@pytest.fixture
def gallery(tmp_path, shared_encoders):
    """A gallery that does not exist yet. Tests share its loaded models."""
    with Gallery(tmp_path / "gallery") as opened:
        opened.model_cache.encoders = shared_encoders
        yield opened


@pytest.fixture
def video(tmp_path):
    return write_scene_video(tmp_path / "door.mp4", [LEFT_WALKER, RIGHT_WALKER])
