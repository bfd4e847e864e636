"""The files of an export, and the redaction of other people in its clips."""

import csv

import numpy as np
import pytest

from reidmix import Video
from reidmix.media.box_files import read_boxes
from support.galleries import measure_sharpness
from support.three_cameras import draw_photo


@pytest.fixture
def gallery(site_gallery):
    return site_gallery


def test_export_blurs_other_people(gallery, scenes, browser, tmp_path):
    gallery.search(track="door:1", clips=(directory := tmp_path / "clips"))
    names = ["01-door.jpg", "01-door.mp4", "02-hall.jpg", "02-hall.mp4", "index.html", "sightings.csv"]
    assert sorted(path.name for path in directory.iterdir()) == names
    assert [row["clip"] for row in csv.DictReader((directory / "sightings.csv").open())] == names[1:4:2]
    original = Video(scenes / "door.mp4")
    boxes = read_boxes(scenes / "door.txt", original)
    for before, after in zip(original, Video(directory / "01-door.mp4"), strict=True):
        own, other = (
            measure_sharpness(after.rgb(), box) / measure_sharpness(before.rgb(), box)
            for box in boxes[boxes["frame"] == before.number]["box"]
        )
        assert own > 0.7 > 0.55 > other

    (page := browser.new_page()).goto((directory / "index.html").as_uri())
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(video => video.duration > 2)")
    assert page.evaluate("[...document.querySelectorAll('.media img')].map(image => image.naturalWidth)") == [640] * 2
    gallery.search(track="door:1", cameras="door", top=1, clips=directory, blur=False)
    assert sorted(path.name for path in directory.iterdir()) == names[:2] + names[4:]


def test_frame_range_equals_the_frames_of_a_full_decode(scenes):
    video = Video(scenes / "door.mp4")
    expected_frames = [frame for frame in video if 1.15 <= frame.second <= 2.05]
    for anchor in ((5, 0.4), (5, 9.9)):  # the second anchor contradicts the timestamps
        for actual, expected in zip(video.read_frames_between(1.15, 2.05, anchor), expected_frames, strict=True):
            assert actual.number == expected.number
            np.testing.assert_array_equal(actual.rgb(), expected.rgb())


def test_export_of_a_live_track_without_crops_in_the_time_filter_has_no_frame(gallery, tmp_path):
    photo = draw_photo(3)
    for time in (1.8e9, 1.8e9 + 0.5):
        gallery.add(photo, [[0, 0, *photo.size]], [1], channels="rgb", camera="gate", time=time)
    gallery.flush()
    gallery.search(track=5, since="2027-01-15T08:00:00.2Z", until="2027-01-15T08:00:00.3Z", clips=tmp_path / "clips")
    assert sorted(path.name for path in (tmp_path / "clips").iterdir()) == ["index.html", "sightings.csv"]
