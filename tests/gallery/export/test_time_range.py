"""With a time filter, an export holds only frames inside it, and states the time of each clip."""

import csv
import io
import zipfile
from datetime import datetime

import pytest

from reidmix import Video
from support.serving import serve_gallery

SINCE, UNTIL = "2026-03-01T08:30:02.2Z", "2026-03-01T08:30:02.8Z"  # the door's tracks last from 0 to 3 seconds


def assert_clip_is_in_range(directory):
    (row,) = csv.DictReader(io.StringIO((directory / "sightings.csv").read_text("utf-8-sig")))
    assert datetime.fromisoformat(row["clip_start"]) == datetime.fromisoformat(SINCE)
    assert datetime.fromisoformat(row["clip_end"]) == datetime.fromisoformat(UNTIL)
    assert max(frame.second for frame in Video(directory / row["clip"])) == pytest.approx(0.6, abs=0.15)
    assert (directory / row["frame"]).exists()


def test_clip_is_cut_to_the_time_filter(site_gallery, tmp_path):
    site_gallery.search(person=1, since=SINCE, until=UNTIL, clips=tmp_path / "clips")
    assert_clip_is_in_range(tmp_path / "clips")


def test_api_clip_is_cut_to_the_time_filter(site_gallery, tmp_path):
    with serve_gallery(site_gallery) as client:
        response = client.post("/api/handover", data={"person": 1, "since": SINCE, "until": UNTIL})
    zipfile.ZipFile(io.BytesIO(response.content)).extractall(tmp_path)
    assert_clip_is_in_range(tmp_path / "journey")
