"""Footage that the fallback detector read is read again by a better one, whose tracks replace the stored ones."""

import pytest

import reidmix
from reidmix import Gallery, InputError
from reidmix.detection.loading import FALLBACK_MODEL_NAME
from reidmix.detection.ssd import INTEL_MODEL_NAME
from reidmix.gallery import model_cache
from reidmix.gallery.indexing.writer import TrackletWriter
from support.camera_scenes import (
    LEFT_WALKER,
    RIGHT_WALKER,
    Figure,
    index_with_boxes,
    install_detector,
    list_sightings,
    write_scene_photo,
    write_scene_video,
)
from support.galleries import query_column, read_blobs
from support.synthetic_video import make_person_crop

MISSED, FALSE_POSITIVE = Figure(make_person_crop(2), 260), Figure(make_person_crop(2), 100)
FIGURES = [LEFT_WALKER, RIGHT_WALKER, MISSED]
# The fallback's boxes are displaced to an IoU of 0.6.
FALLBACK_FIGURES = [LEFT_WALKER._replace(left=28), RIGHT_WALKER._replace(left=208), FALSE_POSITIVE]


@pytest.fixture(autouse=True)
def loaded_names(monkeypatch):
    """The detectors that were loaded, other than those that a test installed. Loading one fails."""

    def load_detector(name, _):
        names.append(name)
        raise InputError("no detector is available")

    names = []
    monkeypatch.setattr(model_cache, "load_detector", load_detector)
    return names


@pytest.fixture(params=["video", "photo"])
def source(request, gallery, tmp_path):
    """A file that the fallback has read."""
    if request.param == "video":
        path = write_scene_video(tmp_path / "door.mp4", FIGURES)
    else:
        path = write_scene_photo(tmp_path / "scene.png", FIGURES)
    install_detector(gallery, FALLBACK_FIGURES, FALLBACK_MODEL_NAME)
    assert gallery.index(path, model="fast").added == 3
    return path


def find_ids_by_left(gallery):
    """Return each sighting's id by the left edge of its first box."""
    return {
        round(float(blob.segment_boxes[0]["box"][0, 0] if blob.segment_boxes else blob.crops[0].box[0])): key
        for key, blob in read_blobs(gallery).items()
    }


@pytest.mark.parametrize("option", [None, "better"])
def test_better_detector_replaces_the_fallbacks_tracks(gallery, source, option, caplog):
    caplog.set_level("INFO", "reidmix")
    old_ids = find_ids_by_left(gallery)
    person_id = gallery.split(old_ids[28], to=gallery.split(old_ids[28]))
    gallery.annotate(person_id, name="courier")
    gallery.forget(tracks=old_ids[208])
    query_column(gallery, f"UPDATE sightings SET correction = 0 WHERE id = {old_ids[100]}")
    assert reidmix.info(gallery.path)["read_by_fallback_detector"] == 1
    detector = install_detector(gallery, FIGURES, INTEL_MODEL_NAME, option or INTEL_MODEL_NAME)
    outcome = gallery.index(source, detector=option)
    assert (outcome.read_again, outcome.replaced, outcome.added, outcome.removed, outcome.forgotten) == (1,) * 5
    assert f"reading it again, because {INTEL_MODEL_NAME} replaces the fallback" in caplog.text
    assert find_ids_by_left(gallery) == {20: old_ids[28], 260: 4}
    (courier,) = gallery.people([person_id])
    assert (courier.name, [(s.id, s.is_verified) for s in courier.tracks]) == ("courier", [(old_ids[28], True)])
    assert query_column(gallery, "SELECT detector FROM sources") == [INTEL_MODEL_NAME]
    assert reidmix.info(gallery.path)["read_by_fallback_detector"] == 0
    detector.call_count = 0
    assert gallery.index(source, detector=option).read_again == detector.call_count == 0


def test_nothing_is_read_or_loaded_without_a_better_detector(gallery, source, loaded_names):
    assert Gallery(gallery.path).index(source).read_again == 0
    assert loaded_names == [INTEL_MODEL_NAME]  # and not the fallback
    install_detector(gallery, FIGURES, FALLBACK_MODEL_NAME, "named")
    assert gallery.index(source, detector="named").read_again == 0


def test_fallback_that_was_named_is_not_replaced(gallery, video, loaded_names):
    install_detector(gallery, FIGURES[:2], FALLBACK_MODEL_NAME, "named")
    gallery.index(video, detector="named", model="fast")
    assert Gallery(gallery.path).index(video).known == 2
    assert loaded_names == []


def test_empty_photo_is_read_again(gallery, tmp_path):
    path = write_scene_photo(tmp_path / "scene.png", FIGURES)
    install_detector(gallery, [], FALLBACK_MODEL_NAME)
    assert gallery.index(path, model="fast").empty == [str(path)]
    install_detector(gallery, FIGURES, INTEL_MODEL_NAME, INTEL_MODEL_NAME)
    assert gallery.index(path).added == 3


@pytest.mark.parametrize("source", ["video"], indirect=True)
def test_interruption_keeps_the_old_tracks(gallery, source, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    old_ids = find_ids_by_left(gallery)
    install_detector(gallery, FIGURES, INTEL_MODEL_NAME, INTEL_MODEL_NAME)
    with monkeypatch.context() as patch:
        patch.setattr(TrackletWriter, "finish", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            gallery.index(source)
    assert find_ids_by_left(gallery) == old_ids
    assert gallery.index(source).replaced == 2


def test_named_sighting_stays_although_it_is_not_detected_again(gallery, source):
    old_ids = find_ids_by_left(gallery)
    gallery.annotate(gallery.split(old_ids[100]), name="child")
    install_detector(gallery, FIGURES, INTEL_MODEL_NAME, INTEL_MODEL_NAME)
    gallery.index(source)
    assert sorted(find_ids_by_left(gallery)) == [20, 100, 200, 260]


@pytest.mark.parametrize(
    ("corrected_ids", "expected_frames"), [([], {2: (1, 20)}), ([1], {1: (1, 20)}), ([1, 2], {1: (1, 8), 2: (9, 20)})]
)
def test_detect_again_joins_fragments_unless_a_user_separated_them(gallery, tmp_path, corrected_ids, expected_frames):
    fragments = [LEFT_WALKER._replace(frames=(1, 8)), LEFT_WALKER._replace(frames=(9, 20))]
    index_with_boxes(gallery, path := write_scene_video(tmp_path / "door.mp4", fragments))
    query_column(gallery, "UPDATE sources SET has_imported_boxes = 0")  # as in a migrated gallery
    gallery.split(2)
    query_column(gallery, "UPDATE sightings SET correction = 0")
    for sighting_id in corrected_ids:
        gallery.split(sighting_id)
    install_detector(gallery, [LEFT_WALKER])
    assert gallery.index(path).read_again == 0
    assert gallery.index(path, detect_again=True).read_again == 1
    assert {s.id: s.segments[0].frames for s in list_sightings(gallery)} == expected_frames
    assert [s.track for s in list_sightings(gallery)] == list(expected_frames)


def test_detect_again_leaves_box_files_alone(gallery, video):
    index_with_boxes(gallery, video)
    assert gallery.index(video, detect_again=True).known == 2
    with pytest.raises(InputError, match="cannot be combined with --boxes"):
        index_with_boxes(gallery, video, detect_again=True)


def test_fallback_deletes_no_track_of_a_better_detector(gallery, video):
    install_detector(gallery, FIGURES[:2])
    gallery.index(video, model="fast")
    install_detector(gallery, FIGURES[:1], FALLBACK_MODEL_NAME)
    assert gallery.index(video, detect_again=True).replaced == 1
    assert len(gallery) == 2


def test_truncated_copy_replaces_nothing(gallery, tmp_path):
    figures = [LEFT_WALKER, RIGHT_WALKER._replace(frames=(13, 20))]
    install_detector(gallery, figures)
    gallery.index(write_scene_video(tmp_path / "door.mp4", figures), model="fast")
    assert gallery.index(write_scene_video(tmp_path / "door.mp4", figures, 12), detect_again=True).known == 2


def test_new_frame_rate_applies_only_when_detecting_again(gallery, tmp_path, caplog):
    path = write_scene_video(tmp_path / "door.mp4", [LEFT_WALKER])
    install_detector(gallery, [LEFT_WALKER], INTEL_MODEL_NAME)
    gallery.index(path, model="fast")
    frame_rate = reidmix.Video(path).frame_rate / 2
    gallery.index(path, fps=frame_rate)
    assert "add --detect-again to apply --fps" in caplog.text
    gallery.index(path, fps=frame_rate, detect_again=True)
    assert query_column(gallery, "SELECT (last_frame - 1) / last_second FROM segments") == [pytest.approx(frame_rate)]
    assert query_column(gallery, "SELECT fps FROM sources") == [frame_rate]
