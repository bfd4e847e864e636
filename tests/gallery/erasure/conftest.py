import io

import pytest

from reidmix.data.synthetic import SITES
from reidmix.data.synthetic_video import write_video
from support.serving import serve_gallery
from support.three_cameras import build_trajectories


@pytest.fixture
def client(site_gallery):
    with serve_gallery(site_gallery) as opened:
        yield opened


@pytest.fixture
def versions(tmp_path):
    """The bytes of the first half of one video, and of all of it."""
    contents = []
    for seconds in (2, 4):
        write_video(content := io.BytesIO(), SITES[0], build_trajectories([0, 1]), seconds, seed=7)
        contents.append(content.getvalue())
    return contents
