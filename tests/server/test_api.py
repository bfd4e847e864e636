"""The HTTP API and its middleware, over a real socket."""

import io
import json
import os
import re
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from reidmix import Gallery
from reidmix.server import middleware
from reidmix.storage.repositories import jobs
from reidmix.storage.repositories.jobs import JobKind
from support.polling import wait_until
from support.serving import TOKEN, serve_gallery
from support.three_cameras import draw_photo, index_camera, list_journeys

BINARY_MEDIA_TYPES = {"image/jpeg", "video/mp4", "application/zip", "text/event-stream"}


def build_image_field(person_index):
    draw_photo(person_index).save(content := io.BytesIO(), "PNG")
    return {"image": ("photo.png", content.getvalue())}


def list_operations(client):
    """Return (method, path with 1 for each parameter, OpenAPI operation) for each route."""
    return [
        (method, re.sub(r"{\w+}", "1", path), operation)
        for path, operations in client.get("/openapi.json").json()["paths"].items()
        for method, operation in operations.items()
    ]


def list_upload_states(client):
    return [job["state"] for job in client.get("/api/status").json()["uploads"]]


def read_file_versions(directory):
    """Return each file's size and modification time. SQLite's readers write to its shared-memory file."""
    paths = (path for path in directory.rglob("*") if not path.name.endswith("-shm"))
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def test_every_route_but_health_requires_the_token(client):
    for method, path, _ in list_operations(client):
        for authorization in ("", "Bearer wrong"):
            response = client.request(method, path, headers={"Authorization": authorization})
            assert response.status_code == (200 if path == "/api/health" else 401), path


def test_every_route_declares_a_response_model_or_a_binary_media_type(client):
    schemas, operations = client.get("/openapi.json").json()["components"]["schemas"], list_operations(client)
    assert len(operations) > 25
    for _, path, operation in operations:
        (response,) = (response for code, response in operation["responses"].items() if code.startswith("2"))
        ((media_type, content),) = response["content"].items()
        if media_type not in BINARY_MEDIA_TYPES:
            assert media_type == "application/json", path
            assert "$ref" in content["schema"], path
            assert schemas[content["schema"]["$ref"].rpartition("/")[2]]["properties"], path


@pytest.mark.usefixtures("no_background_linking")
def test_get_routes_neither_write_nor_link(site_gallery, scenes):
    site_gallery.link()
    index_camera(site_gallery, scenes, "yard")
    with site_gallery.database.write() as transaction:
        jobs.update_job(transaction, jobs.insert_job(transaction, JobKind.ADAPT, {}).id, jobs.JobState.DONE)
    with serve_gallery(site_gallery) as client:
        file_versions = read_file_versions(site_gallery.path)
        paths = [path for method, path, _ in list_operations(client) if method == "get"]
        for path in (*paths, "/api/videos/3", "/api/sightings/5", "/api/sightings/5/clip"):
            with client.stream("GET", path, headers={"Last-Event-ID": "0"}) as response:
                assert response.status_code == (404 if path == "/api/cameras/1/frame" else 200), path
                assert next(response.iter_bytes())
            assert read_file_versions(site_gallery.path) == file_versions, path
        assert client.get("/api/people").json()["unlinked"] == 2
        assert client.get("/api/counts").json()["unlinked"] == 2
        client.post("/api/people/link")
        assert client.get("/api/people").json()["unlinked"] == 0
        assert read_file_versions(site_gallery.path) != file_versions


def test_other_hosts_and_origins_are_refused(client):
    for header, value, expected_status in (
        ("Host", "evil.example", 400),
        ("Origin", "http://evil.example", 403),
        ("Origin", "null", 403),
        ("Host", "proxy.example", 200),
        ("Origin", str(client.base_url), 200),
    ):
        assert client.get("/api/status", headers={header: value}).status_code == expected_status
    with httpx.Client(base_url=client.base_url, trust_env=False) as cookie_client:
        assert cookie_client.get(f"/?token={TOKEN}").status_code == 303
        assert cookie_client.get("/api/status").status_code == 200
        assert cookie_client.get("/api/status", headers={"Sec-Fetch-Site": "same-site"}).status_code == 401


def test_search_response_equals_cli_output_and_is_audited(client, command, site_gallery, tmp_path):
    draw_photo(0).save(tmp_path / "a.png")
    (result,) = client.post("/api/search", files=build_image_field(0)).json()["results"]
    (cli_result,) = json.loads(command("search", site_gallery.path, tmp_path / "a.png", "--json")[1])["results"]
    assert result | {"query": ""} == cli_result | {"query": ""}
    audit_entry = json.loads((site_gallery.path / "audit.log").read_text())
    assert audit_entry["hits"] == [match["id"] for match in result["matches"][:2]]


def test_embed_response_equals_encoder_output(client, site_gallery):
    embeddings = client.post("/api/embed", files=build_image_field(0)).json()["embeddings"]
    np.testing.assert_allclose(embeddings, site_gallery.encoder.embed(draw_photo(0)))


def test_invalid_requests_report_their_cause(client, monkeypatch):
    assert "not an image" in client.post("/api/search", files={"image": b"words"}).json()["detail"]
    assert client.get("/api/sightings/99/picture").status_code == 404
    assert "persons: Extra inputs" in client.post("/api/forget", json={"persons": [1]}).json()["detail"]
    assert "not a video" in client.post("/api/videos?name=../../a.txt", content=b"x").json()["detail"]
    monkeypatch.setattr(middleware, "MAX_REQUEST_BYTES", 1000)
    assert client.post("/api/search", files=build_image_field(0)).status_code == 413
    assert client.post("/api/forget", content=iter([b" " * 999] * 2)).status_code == 413


def test_lists_filter_by_time_and_camera(client):
    assert client.get("/api/sightings", params={"until": "2026-03-01T08:30:30Z"}).json()["total"] == 2
    assert client.get("/api/counts", params={"camera": "hall"}).json()["people"] == 2


def test_added_crop_is_streamed_as_an_event(client):
    with client.stream("GET", "/api/events") as events:
        assert client.post("/api/add", files=build_image_field(3), data={"camera": "desk"}).status_code == 200
        data_line = next(line for line in events.iter_lines() if line.startswith("data:"))
    (result,) = client.post("/api/search", files=build_image_field(3)).json()["results"]
    assert result["matches"][0]["id"] == json.loads(data_line.removeprefix("data:"))["id"]


def test_tracks_of_an_idle_client_are_committed(client):
    fields = {"camera": "gate", "boxes": "[[0, 0, 30, 99]]", "ids": "[7]"}
    assert client.post("/api/add", files=build_image_field(2), data=fields).json() == {"boxes": 1}
    wait_until(lambda: client.get("/api/status").json()["sightings"] == 5)


def test_rejection_survives_a_relink(client, site_gallery):
    client.post("/api/people/1/reject", json={"track": 4})
    site_gallery.link(relink=True)
    assert list_journeys(site_gallery)[1] == ["door:1"]
    assert 4 not in [match.id for match in site_gallery.search(track=1)[0].matches]


def test_erasing_videos_deletes_uploads_and_keeps_user_files(client, site_gallery, scenes):
    for name, content in (("yard.mp4", (scenes / "yard.mp4").read_bytes()), ("bad.mp4", b"words")):
        assert client.post("/api/videos", params={"name": name}, content=content).status_code == 202
    wait_until(lambda: list_upload_states(client) == ["done", "failed"])
    assert [path.name for path in site_gallery.path.glob("uploads/*/*")] == ["yard.mp4"]
    assert client.post("/api/forget", json={"videos": [1, 3]}).json()["pictures"] > 0
    assert list(site_gallery.path.glob("uploads/*")) == []
    assert (scenes / "door.mp4").exists()


@pytest.mark.parametrize(
    ("names", "expected_cameras"),
    [
        (["video.mp4", "video.mp4"], ["video", "video (2)"]),
        (["door_20260301_083000.mp4", "door_20260301_093000.mp4"], ["door", "door"]),
    ],
)
def test_upload_camera_is_derived_from_its_name(site_gallery, scenes, tmp_path, names, expected_cameras):
    (gallery := Gallery(tmp_path / "new")).create("fast")
    gallery.model_cache.detectors.update(site_gallery.model_cache.detectors)
    with serve_gallery(gallery) as client:
        for name, file_name in zip(names, ("door.mp4", "hall.mp4"), strict=True):
            client.post("/api/videos", params={"name": name}, content=(scenes / file_name).read_bytes())
        wait_until(lambda: list_upload_states(client) == ["done", "done"])
        assert [video["camera"] for video in client.get("/api/videos").json()["videos"][::-1]] == expected_cameras


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require valid Unicode in file names")
def test_source_with_non_utf8_name_is_listed_searched_and_exported(site_gallery, scenes, tmp_path):
    video_path = shutil.copy(scenes / "yard.mp4", tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    site_gallery.index(video_path, boxes=scenes / "yard.txt")
    with serve_gallery(site_gallery) as client:
        assert client.get("/api/videos").json()["videos"][0]["name"] == "caf?.mp4"
        assert client.get("/api/videos/3").json()["is_available"]
        for path in ("sightings", "sightings/5", "people"):
            assert "caf?.mp4" in client.get(f"/api/{path}").text
        assert client.get("/api/counts").is_success
        (camera,) = set(client.get("/api/status").json()["cameras"]) - {"door", "hall"}
        assert client.get("/api/sightings", params={"camera": camera}).json()["total"] == 2
        (result,) = client.post("/api/search", files=build_image_field(3)).json()["results"]
        assert result["matches"][0]["path"].endswith("caf?.mp4")
        assert "caf?.mp4" in client.post("/api/search", data={"track": 5}).json()["results"][0]["query"]
        assert client.post("/api/handover", data={"track": 5}).is_success
        assert "caf?.mp4" in client.get("/api/sightings", params={"since": "2026-01-01"}).json()["detail"]


def test_export_is_a_zip_file(client):
    archive = zipfile.ZipFile(io.BytesIO(client.post("/api/handover", data={"person": 1}).content))
    assert {"journey/index.html", "journey/02-hall.mp4"} <= set(archive.namelist())


def test_eight_clients_search_while_another_gallery_indexes(client, site_gallery, crowd):
    files = build_image_field(0)
    with ThreadPoolExecutor(9) as executor:
        indexing = executor.submit(Gallery(site_gallery.path).index, crowd)
        status_codes = set(executor.map(lambda _: client.post("/api/search", files=files).status_code, range(32)))
    assert status_codes == {200}
    assert indexing.result().added == 96
    assert client.post("/api/search", files=files).json()["results"][0]["candidates"] == 100
