"""Stored jobs: background linking, restarts, cancellation, retention and unfinished erasures."""

import json
import sys
import threading
import time
from datetime import UTC, datetime

import httpx
import numpy as np
import pytest

from reidmix.gallery.erasure import execution
from reidmix.progress import Progress
from reidmix.server import service
from reidmix.server.workers import job_handlers
from reidmix.storage.repositories import jobs, state
from reidmix.storage.repositories.jobs import JobKind
from support.polling import wait_until
from support.serving import serve_gallery
from support.three_cameras import draw_photo, index_camera


def list_job_states(client, kind):
    """Return the oldest first."""
    return [job["state"] for job in client.get("/api/jobs", params={"kind": kind}).json()["jobs"][::-1]]


def list_sighting_ids(client):
    return sorted(sighting["id"] for sighting in client.get("/api/sightings").json()["sightings"])


def upload_video(client, path, **parameters):
    """Return the id of its job."""
    return client.post("/api/videos", params={"name": path.name, **parameters}, content=path.read_bytes()).json()["id"]


def read_audit_entries(gallery):
    return [json.loads(line) for line in (gallery.path / "audit.log").read_text().splitlines()]


@pytest.fixture
def indexing_gate(monkeypatch):
    """An event. Until it is set, an upload's job only reports progress, which is where a job can be interrupted."""
    gate, index_files = threading.Event(), job_handlers.index_files

    def index_files_after_gate(*arguments):
        with Progress("Gated", 2, completed=1) as progress:
            while not gate.wait(0.02):
                progress.advance(0)
        return index_files(*arguments)

    monkeypatch.setattr(job_handlers, "index_files", index_files_after_gate)
    return gate


@pytest.fixture
def unfinished_erasure(site_gallery, monkeypatch):
    """Store the job that erases sighting 1, as a process that is killed before its first batch does."""
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_finish_erasures", lambda *_: None)
        site_gallery.forget(tracks=1)
    assert len(site_gallery) == 4


def test_new_sightings_are_linked_in_the_background(client, site_gallery, scenes):
    index_camera(site_gallery, scenes, "yard")
    wait_until(lambda: list_job_states(client, "link") == ["done"])
    page = client.get("/api/people").json()
    assert page["unlinked"] == 0
    assert sorted(person["cameras"] for person in page["people"]) == [
        ["door", "hall"],
        ["door", "yard"],
        ["hall"],
        ["yard"],
    ]


def test_background_linking_skips_open_live_tracks(client, site_gallery, scenes):
    photo, start_time = draw_photo(3), time.time()
    for index in range(6):
        site_gallery.add(photo, [[0, 0, *photo.size]], [1], channels="rgb", camera="gate", time=start_time + index / 2)
    assert site_gallery.list_open_sighting_ids() == [5]
    index_camera(site_gallery, scenes, "yard")
    wait_until(lambda: list_job_states(client, "link") == ["done"])
    assert client.get("/api/sightings/6").json()["person"] is not None
    assert client.get("/api/sightings/5").json()["person"] is None
    site_gallery.add(photo, np.empty((0, 4)), [], channels="rgb", camera="gate", time=start_time + 10)
    wait_until(lambda: client.get("/api/sightings/5").json()["person"])


def test_running_and_waiting_jobs_survive_a_restart(site_gallery, scenes, indexing_gate):
    with serve_gallery(site_gallery) as client:
        job_ids = [upload_video(client, scenes / "yard.mp4", camera="gate", start="2026-03-02T09:00Z")]
        job_ids.append(upload_video(client, scenes / "door.mp4"))
        wait_until(lambda: list_job_states(client, "upload") == ["running", "waiting"])
    indexing_gate.set()
    with serve_gallery(site_gallery) as client:
        wait_until(lambda: list_job_states(client, "upload") == ["done", "done"])
        assert [job["id"] for job in client.get("/api/status").json()["uploads"]] == job_ids
        video = client.get("/api/videos").json()["videos"][0]
        assert video["camera"] == "gate"
        assert video["start"] == "2026-03-02T09:00:00.000+00:00"
        assert video["tracks"] == 2


def test_waiting_and_running_jobs_can_be_cancelled(site_gallery, scenes, indexing_gate, client):
    running_id, waiting_id = (upload_video(client, scenes / "yard.mp4") for _ in range(2))
    wait_until(lambda: client.get(f"/api/jobs/{running_id}").json()["progress"] == 0.5)
    assert client.post(f"/api/jobs/{waiting_id}/cancel").json()["state"] == "cancelled"
    assert list_job_states(client, "upload") == ["running", "cancelled"]
    assert len(list(site_gallery.path.glob("uploads/*"))) == 1
    assert client.post(f"/api/jobs/{running_id}/cancel").json()["state"] == "cancelled"
    wait_until(lambda: not list(site_gallery.path.glob("uploads/*")))
    assert list_sighting_ids(client) == [1, 2, 3, 4]
    assert client.post(f"/api/jobs/{running_id}/cancel").status_code == 409
    assert client.post("/api/jobs/99/cancel").status_code == 404
    assert [entry["job"] for entry in read_audit_entries(site_gallery)[2:]] == [waiting_id, running_id]
    indexing_gate.set()
    upload_video(client, scenes / "yard.mp4")
    wait_until(lambda: list_job_states(client, "upload") == ["cancelled", "cancelled", "done"])


@pytest.mark.usefixtures("unfinished_erasure")
def test_erasure_cannot_be_cancelled(site_gallery, monkeypatch):
    monkeypatch.setattr(service, "resume_erasures", lambda *_: None)
    with serve_gallery(site_gallery) as client:
        response = client.post("/api/jobs/1/cancel")
        assert response.status_code == 409
        assert "is an erasure" in response.json()["detail"]
        assert list_job_states(client, "erasure") == ["waiting"]


@pytest.mark.usefixtures("unfinished_erasure")
def test_unfinished_erasure_is_finished_at_start(site_gallery):
    with serve_gallery(site_gallery) as client:
        wait_until(lambda: list_job_states(client, "erasure") == ["done"])
        assert list_sighting_ids(client) == [2, 3, 4]
    assert [entry["action"] for entry in read_audit_entries(site_gallery)] == ["forget", "forget finished"]


def test_keep_expires_old_footage_and_keeps_recent_footage(site_gallery, scenes):
    site_gallery.index(scenes / "yard.mp4", boxes=scenes / "yard.txt", start=datetime.now(UTC))
    with serve_gallery(site_gallery, keep="1d") as client:
        wait_until(lambda: list_job_states(client, "retention") == ["done"])
        assert list_sighting_ids(client) == [5, 6]
        assert client.get("/api/sightings/5/picture").is_success
    (entry,) = read_audit_entries(site_gallery)
    assert entry["action"] == "expire"
    assert entry["client"] == "retention"
    assert entry["sightings"] == 4


@pytest.mark.parametrize("keep", [None, "36500d"])
def test_stored_retention_job_does_not_apply_a_withdrawn_policy(site_gallery, keep):
    with site_gallery.database.write() as transaction:
        job = jobs.insert_job(transaction, JobKind.RETENTION, {"max_age_seconds": 1.0, "max_bytes": None})
    with serve_gallery(site_gallery, keep=keep) as client:
        wait_until(lambda: client.get(f"/api/jobs/{job.id}").json()["state"] == "done")
        assert list_sighting_ids(client) == [1, 2, 3, 4]


def test_max_size_expires_the_oldest_footage(site_gallery, start):
    for index in range(4):  # noise, so that the blobs outweigh the 10 kB resolution of --max-size
        pixels = np.random.default_rng(index).integers(0, 256, (480, 640, 3), np.uint8)
        site_gallery.add(pixels, [[0, 0, 640, 480]], [1], channels="rgb", camera=f"gate{index}")
    site_gallery.link()
    with site_gallery.database.read() as transaction:
        max_bytes = (state.compute_size_bytes(transaction) - 1) // 10**4 * 10**4
    arguments = ("serve", site_gallery.path, "--port", "0", "--max-size", f"{max_bytes / 1e6:.2f}MB")
    base_url, _, token = start(sys.executable, "-m", "reidmix", *arguments)[1].partition("?token=")
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=base_url, headers=headers, timeout=60, trust_env=False) as client:
        wait_until(lambda: list_job_states(client, "retention") == ["done"])
        sighting_ids = list_sighting_ids(client)
    assert len(sighting_ids) < 8
    assert sighting_ids[-4:] == [5, 6, 7, 8]
    with site_gallery.database.read() as transaction:
        assert state.compute_size_bytes(transaction) <= max_bytes


def test_max_size_without_room_for_footage_is_refused(site_gallery, command):
    assert "nothing was deleted" in command("serve", site_gallery.path, "--port", "0", "--max-size", "1MB")[0]
    assert len(site_gallery) == 4
