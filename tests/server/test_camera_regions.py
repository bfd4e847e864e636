"""The routes of camera regions, and privacy masks on uploads and live cameras."""

import numpy as np
import pytest

from reidmix import Gallery
from reidmix.detection.detections import Detections
from reidmix.detection.detectors import Detector
from support.camera_scenes import (
    LEFT_HALF,
    LEFT_WALKER,
    RIGHT_WALKER,
    TOP_MASK,
    assert_top_is_masked,
    decode_frames,
    has_top_mask,
    install_detector,
    write_scene_video,
)
from support.galleries import query_column
from support.live_stream import LiveStream
from support.polling import wait_until
from support.serving import serve_gallery


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "gallery") as opened:
        opened.create("fast")
        install_detector(opened, [LEFT_WALKER, RIGHT_WALKER])
        yield opened


def test_routes_change_and_list_regions(gallery):
    with serve_gallery(gallery) as client:
        response = client.patch("/api/cameras/site/door", json={"ignore_regions": [[[0, 0], [0.5, 1]]]})
        assert response.json() == {"deleted": 0, "unverifiable": 0, "redacted": 0, "uploads": 0, "has_footage": False}
        (camera,) = client.get("/api/cameras").json()["cameras"]
        assert (camera["name"], camera["regions"][0]["points"][2]) == ("site/door", [0.5, 1])
        assert "not pixels" in client.patch("/api/cameras/a", json={"privacy_masks": [[0, 0, 64, 48]]}).json()["detail"]
        assert client.patch("/api/cameras/site/door", json={"remove_regions": [7]}).status_code == 404
        assert client.patch("/api/cameras/site/door", json={"remove_regions": [1]}).status_code == 200
        assert client.get("/api/cameras").json() == {"cameras": []}


@pytest.mark.parametrize("is_masked_first", [True, False])
def test_upload_is_stored_and_played_with_its_mask(gallery, tmp_path, is_masked_first):
    content = write_scene_video(tmp_path / "door.mp4", [LEFT_WALKER, RIGHT_WALKER]).read_bytes()
    body = {"privacy_masks": [TOP_MASK], "ignore_regions": [LEFT_HALF]}
    with serve_gallery(gallery) as client:
        if is_masked_first:
            client.patch("/api/cameras/door", json=body)
        job_id = client.post("/api/videos?name=door.mp4", content=content).json()["id"]
        wait_until(lambda: client.get(f"/api/jobs/{job_id}").json()["state"] == "done")
        if not is_masked_first:
            assert client.patch("/api/cameras/door", json=body).json()["uploads"] == 1
        wait_until(lambda: any(query_column(gallery, "SELECT masked_region_id FROM owned_files")))
        (upload,) = gallery.path.glob("uploads/*/*")
        for clip in (upload.read_bytes(), client.get("/api/videos/1/excerpt").content):
            assert [has_top_mask(frame, 1 / 3) for frame in decode_frames(clip)] == [True] * 20
    assert_top_is_masked(gallery, 1)


class FixedBoxDetector(Detector):
    sampling_rate = 10

    def __call__(self, frame):
        return Detections(np.array([[20.0, 60, 60, 200]]), np.array([0.9]))


def test_live_camera_gets_the_regions_that_another_process_sets(gallery, monkeypatch):
    def get_status():
        return client.get("/api/status").json()["live"][0]

    def is_preview_masked():
        return has_top_mask(client.get("/api/cameras/gate/frame").content, 1 / 3)

    monkeypatch.setattr("reidmix.detection.scanners.MAX_REUSE_SECONDS", 0.2)
    monkeypatch.setattr("reidmix.server.workers.camera_state.STALL_SECONDS", 1)
    gallery.model_cache.detectors[None] = FixedBoxDetector()
    with LiveStream() as stream, serve_gallery(gallery, cameras={"gate": stream.url}) as client:
        wait_until(lambda: get_status()["people"] == 1)
        Gallery(gallery.path).update_camera("gate", ignore_regions=[LEFT_HALF])
        wait_until(lambda: (status := get_status())["state"] == "live" and status["people"] == 0)
        stream.stall_video()
        wait_until(lambda: get_status()["state"] == "stalled")
        assert not is_preview_masked()
        Gallery(gallery.path).update_camera("gate", privacy_masks=[TOP_MASK])
        assert is_preview_masked()
    assert len(gallery) == 0
