"""Validating, previewing and confirming an erasure request."""

import io
import sys

import pytest

from reidmix import InputError
from support.galleries import list_sighting_ids
from support.three_cameras import draw_photo

# In `site_gallery`, sightings 1 and 2 are of the door at 08:30, and 3 and 4 of the hall at 08:31. 1 and 4 are person 1.


@pytest.mark.parametrize(
    ("camera", "before", "expected_ids"),
    [
        ("hall", "2026-03-01T08:30:30Z", [1, 2, 3, 4]),
        ("hall", "2026-03-02", [1, 2]),
        ("door", "2026-03-01T08:30:30Z", [3, 4]),
    ],
)
def test_camera_and_before_intersect(command, site_gallery, camera, before, expected_ids):
    assert command("forget", site_gallery.path, "--camera", camera, "--before", before, "--yes")[0] == 0
    assert list_sighting_ids(site_gallery) == expected_ids


@pytest.mark.parametrize("filters", [{"cameras": "door"}, {"before": "30d"}])
@pytest.mark.parametrize("target", [{"people": 1}, {"tracks": 3}, {"sources": "hall.mp4"}, {"photos": draw_photo(0)}])
def test_filter_with_target_is_refused(site_gallery, filters, target):
    with pytest.raises(InputError, match="cannot be combined"):
        site_gallery.forget(**filters, **target)
    assert len(site_gallery) == 4


@pytest.mark.parametrize(
    ("keywords", "error"), [({"until": "2020-01-01"}, TypeError), ({"box": [0, 0, 9, 9]}, InputError)]
)
def test_unused_keyword_is_an_error(site_gallery, keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        site_gallery.forget(cameras="door", **keywords)
    assert len(site_gallery) == 4


@pytest.mark.parametrize(
    ("method", "path", "options", "name"),
    [
        ("POST", "/api/forget?dry_run=true", {"json": {"people": [1]}}, "dry_run"),
        ("POST", "/api/forget", {"json": {"cameras": ["door"], "until": "2020-01-01"}}, "until"),
        ("POST", "/api/handover", {"data": {"person": 1, "cameras": "door"}}, "cameras"),
        ("POST", "/api/search", {"data": {"person": 1}, "files": {"photo": b"x"}}, "photo"),
        ("POST", "/api/videos?name=a.mp4&time=2026-01-01", {"content": b"x"}, "time"),
        ("GET", "/api/counts?cam=door", {}, "cam"),
    ],
)
def test_unknown_api_field_is_an_error(client, site_gallery, method, path, options, name):
    response = client.request(method, path, **options)
    assert response.status_code == 422
    assert response.json()["detail"].startswith(f"{name}: ")
    assert len(site_gallery) == 4


def test_dry_run_lists_and_deletes_nothing(command, site_gallery):
    status, output, _ = command("forget", site_gallery.path, "--person", 1, "--dry-run", "--yes")
    assert status == 0
    assert "hall.mp4" in output
    assert len(site_gallery) == 4
    assert not (site_gallery.path / "audit.log").exists()


def test_api_dry_run_lists_and_deletes_nothing(client, site_gallery):
    response = client.post("/api/forget", json={"people": [1], "dry_run": True}).json()
    assert response["sightings"] == [1, 4]
    assert len(site_gallery) == 4


def test_merged_person_id_is_a_conflict(client, site_gallery):
    site_gallery.merge(3, 2)
    assert client.post("/api/forget", json={"people": [2]}).status_code == 409
    assert len(site_gallery) == 4


@pytest.mark.parametrize("name", ["cameras", "people", "tracks"])
def test_empty_list_does_not_widen_an_erasure(client, site_gallery, name):
    assert "is empty" in client.post("/api/forget", json={name: [], "before": "1d"}).text
    assert len(site_gallery) == 4


@pytest.mark.parametrize("people", ["12", True])
def test_person_id_must_be_an_integer(site_gallery, people):
    with pytest.raises(InputError, match="integer"):
        site_gallery.forget(people=people)


@pytest.mark.parametrize(("answer", "expected_count"), [("", 32), ("n\n", 32), ("y\n", 28)])
def test_command_asks_for_confirmation(command, crop_gallery, crop_directory, monkeypatch, answer, expected_count):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    status, _, errors = command("forget", crop_gallery.path, crop_directory / "station-001")
    assert "removes 4 pictures" in errors
    assert bool(status) == (expected_count == 32)
    assert len(crop_gallery) == expected_count


def test_unknown_or_ambiguous_name_erases_nothing(crop_gallery, crop_directory):
    for options, message in [
        ({}, "name the sources"),
        ({"sources": ""}, "is empty"),
        ({"sources": [crop_directory, crop_directory / "station"]}, "has no source"),
        ({"sources": "1.jpg"}, "give more of its path"),
        ({"cameras": ""}, "name is empty"),
        ({"sources": "/"}, "the whole disk"),
        ({"cameras": "hal"}, "did you mean Hall"),
    ]:
        with pytest.raises(InputError, match=message):
            crop_gallery.forget(**options)
    assert len(crop_gallery) == 32
