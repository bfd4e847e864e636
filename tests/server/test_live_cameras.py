"""`reidmix serve` as a process, with a real RTSP server. The tiny detector detects a person in every red frame."""

import sys
import time
from pathlib import Path

import httpx
import pytest

from reidmix import Gallery, InputError
from reidmix.server.workers.cameras import parse_cameras
from support.detectors import write_openvino_detector
from support.environment import skip_missing_dependency
from support.galleries import query_column
from support.polling import wait_until

RED_PIPELINE = (
    "( videotestsrc is-live=true pattern=red ! video/x-raw,format=I420,width=320,height=240,framerate=10/1"
    " ! jpegenc ! rtpjpegpay name=pay0 )"
)
PASSWORD = "s3cret-pass"


def test_camera_reconnects_and_committed_tracks_survive_a_kill(start, tmp_path):
    def start_rtsp_server(port):
        return start("/usr/bin/python3", Path(__file__).parents[1] / "support/rtsp_server.py", port, RED_PIPELINE)

    camera, port = start_rtsp_server("0") if Path("/usr/bin/python3").exists() else (None, "")
    if not port:
        skip_missing_dependency("no GStreamer RTSP server for /usr/bin/python3")
    options = ["--port", "0", "--model", "fast", "--detector", write_openvino_detector(tmp_path / "tiny.xml")]
    options += ["--camera", f"door=rtsp://me:{PASSWORD}@127.0.0.1:{port}/camera"]
    with (tmp_path / "stderr.log").open("w") as log_file:
        server, address = start(sys.executable, "-m", "reidmix", "serve", tmp_path / "g", *options, stderr=log_file)
    base_url, _, token = address.partition("?token=")
    client = httpx.Client(
        base_url=f"{base_url}api", headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False
    )

    def get_camera_state():
        response = client.get("status")
        assert PASSWORD not in response.text
        return response.json()["live"][0]["state"]

    def get_stored_seconds():
        sightings = client.get("sightings").json()["sightings"]
        return sum(sighting["last_second"] - sighting["first_second"] for sighting in sightings)

    first_commit_seconds = wait_until(get_stored_seconds)
    wait_until(lambda: get_camera_state() == "live")
    assert client.get("cameras/door/frame").headers["content-type"] == "image/jpeg"
    time.sleep(1)  # of video that is tracked but not committed
    camera.kill()
    wait_until(lambda: get_camera_state() == "reconnecting")
    wait_until(lambda: get_stored_seconds() > first_commit_seconds + 0.5)  # although no frame ended the track
    disconnect_seconds = get_stored_seconds()
    start_rtsp_server(port)
    wait_until(lambda: get_camera_state() == "live" and get_stored_seconds() > disconnect_seconds)
    committed_seconds = get_stored_seconds()
    server.kill()
    server.wait()

    for path in (*(tmp_path / "g").rglob("*"), tmp_path / "stderr.log"):
        assert path.is_dir() or PASSWORD.encode() not in path.read_bytes(), path
    gallery = Gallery(tmp_path / "g")
    assert query_column(gallery, "PRAGMA integrity_check") == ["ok"]
    assert sum(person.seconds for person in gallery.people()) >= committed_seconds - 0.01


@pytest.mark.parametrize("option", [f"rtsp://me:{PASSWORD}@host/a?b=c", f"door=file:///{PASSWORD}", "door=env:NOT_SET"])
def test_invalid_address_error_omits_the_password(option):
    with pytest.raises(InputError) as error_info:
        parse_cameras([option])
    assert PASSWORD not in str(error_info.value)
