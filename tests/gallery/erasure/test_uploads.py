"""Erasing a video deletes the uploaded files of it."""

import io
import shutil

import av
import numpy as np
import pytest

from reidmix.gallery import uploads
from reidmix.media.box_table import BOX_ROW_DTYPE
from reidmix.storage.repositories import jobs
from support.detectors import GroundTruthDetector
from support.polling import wait_until


@pytest.fixture
def truncated_versions():
    """The bytes of a video without people, truncated within a packet, and of the whole file."""
    with av.open(content := io.BytesIO(), "w", "mpegts") as container:
        stream = container.add_stream("mpeg2video", 10, width=320, height=240)
        for pixels in np.random.default_rng(0).integers(0, 256, (20, 240, 320, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return content.getvalue()[: len(content.getvalue()) // 2], content.getvalue()


@pytest.mark.parametrize("step", [1, -1], ids=["shorter first", "longer first"])
@pytest.mark.parametrize("fixture_name", ["versions", "truncated_versions"])
def test_erasing_a_video_removes_every_upload_of_it(client, site_gallery, request, fixture_name, step):
    if fixture_name == "truncated_versions":
        site_gallery.model_cache.detectors[None] = GroundTruthDetector(np.empty(0, BOX_ROW_DTYPE))
    for content in request.getfixturevalue(fixture_name)[::step]:
        client.post("/api/videos?name=gate.mp4", content=content)
    wait_until(lambda: [job["state"] for job in client.get("/api/status").json()["uploads"]] == ["done"] * 2)
    assert client.post("/api/forget", json={"videos": [3]}).is_success
    assert list(site_gallery.path.glob("uploads/*")) == []


def test_erasing_a_video_removes_only_its_own_queued_uploads(site_gallery, scenes):
    for name in ("door.mp4", "yard.mp4"):
        shutil.copy(scenes / name, uploads.create_upload(site_gallery.database, name))
    site_gallery.forget(scenes / "door.mp4")
    assert [path.name for path in site_gallery.path.glob("uploads/*/*.mp4")] == ["yard.mp4"]


def test_erasing_a_camera_removes_its_queued_uploads(site_gallery):
    for name, options in (("a.mp4", {"camera": "Door"}), ("door_20260301_0900.mp4", {}), ("b.mp4", {"camera": "hall"})):
        (path := uploads.create_upload(site_gallery.database, name)).write_bytes(b"not yet read")
        with site_gallery.database.write() as transaction:
            jobs.insert_job(
                transaction, jobs.JobKind.UPLOAD, {"directory": path.parent.name, "name": name, "options": options}
            )
    site_gallery.forget(cameras="door")
    assert [path.name for path in site_gallery.path.glob("uploads/*/*.mp4")] == ["b.mp4"]
