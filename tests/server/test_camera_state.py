"""A camera's state and `/health` show each failure, and the camera recovers without a restart."""

import shutil
import sqlite3
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from reidmix import InputError
from reidmix.detection.detections import Detections
from reidmix.detection.detectors import Detector
from reidmix.server.workers import camera_state, cameras, scheduler
from reidmix.server.workers.camera_state import CameraMonitor, Condition
from reidmix.storage import health
from reidmix.storage.repositories import sighting_writes
from support.live_stream import LiveStream
from support.polling import wait_until
from support.serving import TOKEN, serve_gallery


def raise_disk_full(*_):
    raise sqlite3.OperationalError("database or disk is full")


class FaultyDetector(Detector):
    """Finds one person in every frame. It raises `error` if that is set, and blocks while `is_running` is clear."""

    sampling_rate = 5

    def __init__(self):
        self.error, self.is_running = None, threading.Event()
        self.is_running.set()

    def __call__(self, frame):
        self.is_running.wait()
        if self.error:
            raise self.error
        return Detections(np.array([[100.0, 20, 180, 220]]), np.array([0.9]))


class ServedCamera:
    def __init__(self, client, stream, detector):
        self.client, self.stream, self.detector = client, stream, detector

    def get_status(self):
        return self.client.get("/api/status").json()["live"][0]

    def wait_for_state(self, state):
        """Wait until `/api/status` and `/api/health` both report `state`. Return the camera's problem."""
        expected_health = (200 if state == "live" else 503, {state: 1})

        def get_matching_status():
            response, status = self.client.get("/api/health"), self.get_status()
            return (
                (response.status_code, response.json()["cameras"]) == expected_health
                and status["state"] == state
                and status
            )

        return wait_until(get_matching_status)["problem"]

    def wait_for_new_sighting(self):
        count = self.client.get("/api/status").json()["sightings"]
        wait_until(lambda: self.client.get("/api/status").json()["sightings"] > count)


@pytest.fixture
def camera(site_gallery, monkeypatch):
    for name, seconds in (("STALL_SECONDS", 1.5), ("RECOVERY_SECONDS", 1), ("WINDOW_SECONDS", 3)):
        monkeypatch.setattr(camera_state, name, seconds)
    monkeypatch.setattr(cameras, "FRAME_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr("reidmix.detection.scanners.MAX_REUSE_SECONDS", 0.5)
    monkeypatch.setattr("reidmix.gallery.indexing.live.COMMIT_INTERVAL_SECONDS", 1)
    site_gallery.model_cache.detectors[None] = detector = FaultyDetector()
    with LiveStream() as stream, serve_gallery(site_gallery, cameras={"gate": stream.url}) as client:
        served = ServedCamera(client, stream, detector)
        served.wait_for_state("live")
        yield served
        detector.is_running.set()


def test_stalled_video_with_live_audio_reconnects(camera):
    camera.stream.stall_video()
    assert "no video frame" in camera.wait_for_state("stalled")
    camera.wait_for_state("live")
    assert camera.stream.connection_count == 2


def test_detector_exception_shows_until_it_recovers(camera):
    camera.detector.error = RuntimeError("out of memory")
    assert camera.wait_for_state("failing") == "RuntimeError: out of memory"
    camera.detector.error = None
    camera.wait_for_state("live")


def test_failed_commit_shows_until_the_gallery_is_writable(camera, monkeypatch):
    probe_calls = threading.Semaphore(0)

    def fail_probe(_):
        probe_calls.release()
        raise InputError("database or disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(sighting_writes, "store_sightings", raise_disk_full)
        patch.setattr(cameras, "check_writable", fail_probe)
        assert "disk is full" in camera.wait_for_state("failing")
        for _ in range(3):
            assert probe_calls.acquire(timeout=60)
            assert camera.get_status()["state"] == "failing"
    camera.wait_for_new_sighting()
    camera.wait_for_state("live")


def test_full_disk_shows_before_any_commit_fails(camera, monkeypatch):
    full_usage = shutil.disk_usage(".")._replace(free=0)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: full_usage)
        assert "disk is full" in camera.wait_for_state("failing")
        assert camera.client.get("/api/health").json()["disk"] == "failing"
    camera.wait_for_state("live")


def test_overload_shows_on_the_cameras_screen(camera, browser):
    camera.detector.is_running.clear()
    camera.wait_for_state("overloaded")
    with browser.new_context() as context:
        (page := context.new_page()).goto(f"{camera.client.base_url}/?token={TOKEN}#/cameras")
        expect(page.locator(".card")).to_contain_text("frames a second are analysed", timeout=30_000)
        camera.detector.is_running.set()
        expect(page.locator(".badge")).to_have_text("live", timeout=30_000)
        context.set_offline(True)
        expect(page.locator(".badge")).to_have_text("unknown", timeout=30_000)


def test_failing_retention_shows_and_is_retried(site_gallery, monkeypatch):
    monkeypatch.setattr(scheduler, "MIN_EXPIRY_INTERVAL_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(sighting_writes, "delete_sightings", raise_disk_full)
        with serve_gallery(site_gallery, keep=timedelta(days=1)) as client:
            wait_until(lambda: client.get("/api/health").status_code == 503)
            assert client.get("/api/health").json()["retention"] == "failing"
            assert len(site_gallery) == 4
            patch.undo()
            wait_until(lambda: client.get("/api/health").status_code == 200)
    assert len(site_gallery) == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_write_check_fails_on_a_full_disk_and_leaves_no_file(site_gallery, monkeypatch):
    health.check_writable(site_gallery.database)
    paths = set(site_gallery.path.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(health, "TemporaryFile", lambda **_: Path("/dev/full").open("wb"))  # noqa: SIM115
        with pytest.raises(OSError, match="No space left"):
            health.check_writable(site_gallery.database)
    health.check_writable(site_gallery.database)
    assert set(site_gallery.path.iterdir()) == paths


def test_failed_detection_is_repeated_in_a_still_scene(site_gallery):
    site_gallery.model_cache.detectors[None] = detector = FaultyDetector()
    tracker, frame, detector.error = site_gallery.tracker(), np.zeros((240, 320, 3), np.uint8), RuntimeError("failed")
    for second in (0, 1):
        with pytest.raises(RuntimeError, match="failed"):
            tracker.update(frame, channels="rgb", time=second)


class SimulatedCamera:
    """Drives a monitor on a simulated clock: 25 frames a second, of which the tracker samples 5."""

    def __init__(self):
        self.frame_count = 0
        self.monitor = CameraMonitor(lambda seconds: seconds >= 0.19, lambda: self.frame_count / 25)

    def advance_clock(self, seconds, analysis_interval=5, decoding_seconds=0.001):
        """Analyse one frame in `analysis_interval`, or none if it is None. Return the final state."""
        for _ in range(25 * seconds):
            self.frame_count += 1
            self.monitor.record_frame(decoding_seconds)
            if analysis_interval and self.frame_count % analysis_interval == 0:
                self.monitor.record_analysis()
        return self.monitor.get_condition().state


@pytest.mark.parametrize(
    ("options", "expected_state"),
    [
        ({}, "live"),
        ({"analysis_interval": 8}, "live"),
        ({"analysis_interval": 15}, "overloaded"),
        ({"analysis_interval": None}, "overloaded"),
        ({"decoding_seconds": 0.039}, "overloaded"),
    ],
)
def test_overload_is_measured_and_ends(options, expected_state):
    simulated = SimulatedCamera()
    assert simulated.advance_clock(20, **options) == expected_state
    assert simulated.advance_clock(10) == "live"


def test_camera_is_not_live_before_its_first_analysis():
    assert SimulatedCamera().advance_clock(1, analysis_interval=None) == "connecting"


def test_arriving_frames_do_not_clear_an_error():
    simulated = SimulatedCamera()
    simulated.monitor.record_error("disk is full")
    assert simulated.advance_clock(60, analysis_interval=None) == "failing"
    assert simulated.advance_clock(2) == "failing"
    assert simulated.advance_clock(4) == "live"


def test_reconnecting_is_not_counted_as_overload():
    simulated = SimulatedCamera()
    simulated.advance_clock(20, analysis_interval=None)
    simulated.monitor.record_stream_failure(Condition("reconnecting", "the stream ended"))
    assert simulated.advance_clock(1) == "live"
