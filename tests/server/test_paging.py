"""A cursor returns each row once, even while rows are added. An offset selects the same rows in a static gallery."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from reidmix.matching.similarity import l2_normalize
from reidmix.storage.repositories import jobs
from reidmix.storage.repositories.jobs import JobKind, JobState
from support.synthetic_gallery import add_video_tracks

pytestmark = pytest.mark.usefixtures("no_background_linking")
START = datetime(2026, 3, 2, 8, 0, 0, 123456, UTC)


def add_rows(gallery, start):
    """Add a finished job, and a video with three people who share the start time `start`."""
    vectors = np.random.default_rng(len(gallery)).normal(size=(3, gallery.encoder.dim))
    add_video_tracks(gallery, l2_normalize(vectors).astype(np.float32), start=start)
    gallery.link()
    with gallery.database.write() as transaction:
        jobs.update_job(transaction, jobs.insert_job(transaction, JobKind.LINK, {}).id, JobState.DONE)


def list_ids(client, resource, **parameters):
    return [row["id"] for row in client.get(f"/api/{resource}", params=parameters).json()[resource]]


@pytest.fixture
def site_gallery(site_gallery):
    """Sightings 5 to 7 and 11 to 13 have one start time, 14 to 16 precede 1970, and the others after 4 are undated."""
    for start in (START, None, START, datetime(1969, 1, 1, tzinfo=UTC), None):
        add_rows(site_gallery, start)
    return site_gallery


def test_sightings_are_listed_latest_first_and_undated_last(client):
    assert list_ids(client, "sightings") == [13, 12, 11, 7, 6, 5, 4, 3, 2, 1, 16, 15, 14, 19, 18, 17, 10, 9, 8]


@pytest.mark.parametrize("resource", ["sightings", "videos", "people", "jobs"])
def test_cursor_returns_each_row_once_while_rows_are_added(client, site_gallery, resource):
    expected_ids, listed_ids, cursor_parameter = list_ids(client, resource), [], {}
    assert len(expected_ids) >= 5
    for page_index in range(len(expected_ids)):
        page = client.get(f"/api/{resource}", params={"limit": 2, **cursor_parameter}).json()
        assert page[resource]
        listed_ids += [row["id"] for row in page[resource]]
        if not page["next_cursor"]:
            break
        cursor_parameter = {"cursor": page["next_cursor"]}
        add_rows(site_gallery, START + timedelta(hours=page_index))
    assert listed_ids == expected_ids


@pytest.mark.parametrize("resource", ["sightings", "videos", "people"])
def test_offset_skips_rows(client, resource):
    expected_ids = list_ids(client, resource)
    for offset in range(0, len(expected_ids) + 3, 3):
        assert list_ids(client, resource, limit=3, offset=offset) == expected_ids[offset : offset + 3]
    assert client.get(f"/api/{resource}", params={"limit": len(expected_ids)}).json()["next_cursor"] is None


def test_invalid_cursor_is_refused(client):
    for resource in ("sightings", "videos", "people", "jobs"):
        for cursor in ("nan_1", "_", "9" * 30):
            response = client.get(f"/api/{resource}", params={"cursor": cursor})
            assert response.status_code == 422
            assert response.json()["detail"].startswith("cursor:")
