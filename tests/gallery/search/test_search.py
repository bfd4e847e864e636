"""Search by photo, track and box: results, filters, calibration and reports."""

import json
from datetime import UTC, datetime

import pytest
from PIL import Image

from reidmix import Gallery, InputError
from reidmix.media.video import Video
from support.door_and_yard import FORMULA, create_door_and_yard_gallery
from support.injection_payload import INJECTION_PAYLOAD
from support.synthetic_video import make_person_crop


@pytest.fixture(scope="module")
def gallery(fitted, tmp_path_factory):
    with create_door_and_yard_gallery(tmp_path_factory.mktemp("search"), fitted) as gallery:
        yield gallery


def list_tracks(result):
    return [(match.camera, match.track) for match in result.matches]


def test_photo_matches_each_track_once_with_box_and_time(gallery):
    (result,) = gallery.search(make_person_crop(1))
    assert len(list_tracks(result)) == len(set(list_tracks(result))) == result.candidates == 6
    best = result.matches[0]
    assert best.camera == "door"
    assert best.track == 2
    assert best.box == [120 + best.frame, 20, 32, 80]
    video_start = datetime(2026, 3, 1, 8, tzinfo=UTC)
    seconds = [(time - video_start).total_seconds() for time in (best.start, best.time, best.end)]
    assert seconds == pytest.approx([0.4, (best.frame - 1) / 10, 2.9])


def test_track_query_excludes_its_own_sighting(gallery):
    for rerank in (False, True):
        (result,) = gallery.search(track="door.mp4:1", top=3, rerank=rerank)
        assert set(list_tracks(result)) == {("door", 3), (FORMULA, 7), (FORMULA, 8)}
        assert result.candidates == 5


def test_wide_image_requires_a_box(gallery):
    frame = list(Video(gallery.path.parent / "door.mp4"))[8].rgb()
    with pytest.raises(InputError, match=r"150×120 is too wide.*--box"):
        gallery.search(frame[:, :150])
    assert list_tracks(gallery.search(frame[..., ::-1], box=[129, 20, 32, 80], channels="bgr", top=1)[0]) == [
        ("door", 2)
    ]


def test_photos_are_separate_queries_unless_same_person_is_set(gallery):
    photos = [make_person_crop(1), make_person_crop(2)]
    assert [list_tracks(result) for result in gallery.search(photos, top=1)] == [[("door", 2)], [(FORMULA, 1)]]
    assert [result.query for result in gallery.search(photos, same_person=True)] == ["image 1 + image 2"]


def test_camera_and_time_filters_select_sightings(gallery):
    def search_tracks(**filters):
        return set(list_tracks(gallery.search(make_person_crop(0), **filters)[0]))

    assert search_tracks(cameras="DOOR") == {("door", 1), ("door", 2), ("door", 3)}
    assert search_tracks(since="2026-03-01T08:00:01.5Z", until="2026-03-01T10:00:00.5+01:00") == {
        ("door", 2),
        ("door", 3),
        (FORMULA, 1),
    }
    assert search_tracks(since="2027-01-01") == set()


def test_time_filter_rejects_undated_sources(fitted, sites, tmp_path):
    gallery = Gallery(tmp_path / "g")
    gallery.index(sites[3], model=fitted)
    with pytest.raises(InputError, match="needs dated sources, and some are not"):
        gallery.search(make_person_crop(0), since="2026-01-01")
    gallery.index(sites[3], start="2026-02-02")
    assert gallery.search(make_person_crop(0), since="2026-01-01")[0].candidates == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give one of them"),
        ({"track": "door"}, "SOURCE:ID"),
        ({"track": "door:9"}, "has no track 9 .* only 1, 2, 3"),
        ({"images": make_person_crop(0), "top": 0}, "top must lie"),
        ({"images": make_person_crop(0), "box": [50, 0, 9, 9]}, "empty or outside"),
        ({"images": make_person_crop(0)[:40]}, "one plain colour"),
        ({"images": make_person_crop(0), "cameras": ["dor"]}, "did you mean door"),
        ({"images": make_person_crop(0), "since": "2026-02-02", "until": "2026-01-01"}, "ends before it begins"),
    ],
)
def test_invalid_query_raises_input_error(gallery, options, message):
    with pytest.raises(InputError, match=message):
        gallery.search(**options)


def test_false_match_rate_decides_whether_a_match_is_found(gallery):
    strict, lenient = (
        gallery.search(make_person_crop(1), cameras=FORMULA, false_matches=rate)[0] for rate in (1e-9, 1 - 1e-9)
    )
    assert strict.found is False
    assert strict.verdict == "nothing likely or possible among 3"
    assert lenient.found is True


@pytest.fixture
def weak_shrinkage(monkeypatch):
    """Lower the shrinkage midpoints. The tiny model separates too few people for any camera to be calibrated."""
    for name in ("MEAN_SHRINKAGE_MIDPOINT", "COVARIANCE_SHRINKAGE_MIDPOINT", "_MIN_PEOPLE_FOR_WHITENING"):
        monkeypatch.setattr(f"reidmix.matching.calibration.{name}", 0.5)


def test_query_is_calibrated_only_if_its_camera_is_known(weak_shrinkage, gallery):
    with Gallery(gallery.path) as reopened:
        variants = ({"calibrate": False, "taken_by": "door"}, {}, {"taken_by": "door"})
        raw, unknown, known = (reopened.search(make_person_crop(1), **options)[0] for options in variants)
        assert reopened.search(track="door.mp4:1")[0].calibrated
    assert not raw.calibrated
    assert unknown == raw
    assert known.calibrated
    assert known.matches[0].track == raw.matches[0].track
    assert known.matches[-1].similarity != raw.matches[-1].similarity


def test_indexing_order_changes_no_similarity(weak_shrinkage, fitted, crowd, tmp_path):
    def compute_similarities(name, cameras):
        gallery = Gallery(tmp_path / name, precision="fp32")
        for camera in cameras:
            gallery.index(sorted(crowd.glob(f"*/{camera}")), model=fitted, camera=camera)
        return {
            match.path: match.similarity
            for match in gallery.search(make_person_crop(0), top=96, taken_by="cam1")[0].matches
        }

    assert compute_similarities("a", ["cam1", "cam2"]) == pytest.approx(
        compute_similarities("b", ["cam2", "cam1"]), abs=1e-6
    )


def test_search_command_writes_table_json_and_report(command, gallery, open_page, tmp_path):
    Image.fromarray(make_person_crop(0)).save(photo := tmp_path / f"{INJECTION_PAYLOAD}.png")
    assert "among 6" in command("search", gallery.path, photo)[1]
    (result,) = json.loads(command("search", gallery.path, photo, "--json", "--report", tmp_path / "r.html")[1])[
        "results"
    ]
    assert result["matches"][0].keys() >= {"path", "similarity", "match", "camera", "track", "frame", "time", "box"}

    page = open_page(tmp_path / "r.html")
    assert page.locator("h2").inner_text() == str(photo)
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 1 + 6 * 4
    x_by_rank = {int(mark.inner_text()): mark.bounding_box()["x"] for mark in page.locator(".lane a").all()}
    door, yard = (
        [x for rank, x in x_by_rank.items() if result["matches"][rank - 1]["camera"] == c] for c in ("door", FORMULA)
    )
    assert max(door) < min(yard)
    page.locator(".lane a", has_text="2").click()
    assert page.locator("figure:target figcaption").inner_text().startswith("2.")
