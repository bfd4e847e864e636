"""Regions apply on every path into a gallery, and to what is stored already."""

from pathlib import Path

import numpy as np
import pytest

import reidmix
from reidmix import Gallery, InputError
from reidmix.gallery.cameras import cleanup
from reidmix.gallery.indexing.extraction import TrackletEmbedder
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.media.frames import Frame
from reidmix.media.images import read_image
from reidmix.storage.repositories import sighting_writes
from support.camera_scenes import (
    LEFT_HALF,
    LEFT_WALKER,
    RIGHT_HALF,
    RIGHT_WALKER,
    TOP_MASK,
    Figure,
    assert_top_is_masked,
    decode_frames,
    draw_frames,
    has_top_mask,
    index_with_boxes,
    install_detector,
    list_sides,
    list_sightings,
    write_scene_photo,
    write_scene_video,
)
from support.galleries import query_column, read_audit_entries, read_blobs
from support.synthetic_video import make_person_crop

WALKERS = [LEFT_WALKER, RIGHT_WALKER]
RELEASED = Path(__file__).parents[2] / "released"
FILE_PATHS = ["tracker", "box file", "photo"]


def add_frames(gallery, frames, first_second=0):
    for number, (pixels, rows) in enumerate(frames):
        time = 1.8e9 + first_second + number / 10
        gallery.add(pixels, xywh_to_xyxy(rows["box"]), rows["track"], channels="rgb", camera="door", time=time)


@pytest.fixture
def add_footage(gallery, video, tmp_path):
    """A function that adds both walkers to camera `door`, by one of the paths into a gallery."""
    install_detector(gallery, WALKERS)
    photo = write_scene_photo(tmp_path / "scene.png", WALKERS)

    def add_footage(path, camera="door"):
        gallery.create("fast")
        if path == "live":
            add_frames(gallery, draw_frames(WALKERS))
            return gallery.flush()
        if path == "box file":
            return index_with_boxes(gallery, video, camera=camera)
        return gallery.index(video if path == "tracker" else photo, camera=camera)

    return add_footage


@pytest.mark.parametrize("path", [*FILE_PATHS, "live"])
@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_regions_apply_whenever_they_are_set(gallery, add_footage, path, moment, monkeypatch):
    def set_regions():
        return gallery.update_camera("door", ignore_regions=[LEFT_HALF], privacy_masks=[TOP_MASK])

    def set_regions_and_embed(*arguments):
        set_regions()
        return add_vectors(*arguments)

    add_vectors = TrackletEmbedder._add_vectors
    if moment == "before":
        set_regions()
    elif moment == "during":  # after the crops were cut, and before their commit
        monkeypatch.setattr(TrackletEmbedder, "_add_vectors", set_regions_and_embed)
    add_footage(path)
    if moment == "after":
        assert set_regions()[:3] == (1, 0, 1)
    assert list_sides(gallery) == ["right"]
    assert_top_is_masked(gallery, 1)


@pytest.mark.parametrize("path", FILE_PATHS)
def test_moved_source_gets_the_regions_of_its_new_camera(gallery, add_footage, path):
    gallery.update_camera("door", ignore_regions=[LEFT_HALF], privacy_masks=[TOP_MASK])
    add_footage(path, camera="yard")
    assert len(gallery) == 2
    add_footage(path)
    assert list_sides(gallery) == ["right"]
    assert_top_is_masked(gallery, 1)
    add_footage(path, camera="yard")
    assert sorted(list_sides(gallery)) == ["left", "right"]


@pytest.mark.parametrize("path", FILE_PATHS)
def test_removed_region_restores_people_but_not_erased_ones(gallery, add_footage, video, tmp_path, path):
    figures = [*WALKERS, Figure(make_person_crop(2), 260)]
    write_scene_video(video, figures)
    write_scene_photo(tmp_path / "scene.png", figures)
    detector = install_detector(gallery, figures)
    add_footage(path)
    id_by_left = {round(blob.crops[0].box[0] / 100): key for key, blob in read_blobs(gallery).items()}
    gallery.forget(tracks=id_by_left[3])
    gallery.update_camera("door", privacy_masks=[LEFT_HALF, TOP_MASK])
    assert list_sides(gallery) == ["right"]
    gallery.update_camera("door", remove_regions=[1, 2])
    outcome = add_footage(path)
    assert (outcome.added, outcome.replaced, outcome.forgotten) == (1, 1, 1)
    assert not has_top_mask(read_blobs(gallery)[id_by_left[2]].crops[0].jpeg, 1 / 4)
    assert sorted(list_sides(gallery)) == ["left", "right"]
    detector.call_count = 0
    assert add_footage(path).read_again == detector.call_count == 0


@pytest.mark.parametrize("path", FILE_PATHS)
def test_source_whose_people_were_all_excluded_is_read_again(gallery, add_footage, path):
    gallery.update_camera("door", ignore_regions=["0,0,1,1"])
    assert add_footage(path).added == 0
    gallery.update_camera("door", remove_regions=[1])
    assert add_footage(path).added == 2


def test_region_removed_during_indexing_requests_detection(gallery, add_footage, monkeypatch):
    def remove_region_and_embed(*arguments):
        monkeypatch.undo()
        gallery.update_camera("door", remove_regions=[1])
        return TrackletEmbedder.embed_chunk(*arguments)

    gallery.update_camera("door", ignore_regions=[LEFT_HALF])
    monkeypatch.setattr(TrackletEmbedder, "embed_chunk", remove_region_and_embed)
    assert add_footage("tracker").added == 1
    assert add_footage("tracker").added == 1


def test_mask_set_between_live_frames_covers_earlier_and_later_ones(gallery):
    gallery.create("fast")
    add_frames(gallery, draw_frames([RIGHT_WALKER], 30))
    Gallery(gallery.path).update_camera("door", privacy_masks=[TOP_MASK])
    add_frames(gallery, draw_frames([RIGHT_WALKER]), 3)
    gallery.flush()
    assert_top_is_masked(gallery, 2)


def test_frame_shared_by_two_cameras_keeps_each_cameras_masks(gallery):
    gallery.update_camera("door", privacy_masks=[TOP_MASK])
    gallery.create("fast")
    frame = Frame.from_array(next(draw_frames(WALKERS))[0])
    for camera in ("door", "yard"):
        gallery.add(frame, [[20, 20, 52, 100]], [1], channels="rgb", camera=camera)
    gallery.flush()
    assert [has_top_mask(blob.frame_jpeg, 1 / 3) for blob in read_blobs(gallery).values()] == [True, False]


@pytest.mark.parametrize("path", ["box file", "photo"])
def test_renderings_of_original_files_are_masked(gallery, add_footage, path):
    add_footage(path)
    renderer, sighting = gallery.create_renderer(blur=False), list_sightings(gallery)[0]
    assert not has_top_mask(renderer.render_sighting(sighting).frame, 1 / 3)  # this caches the open video
    gallery.update_camera("door", privacy_masks=[TOP_MASK])
    rendering = renderer.render_sighting(sighting)
    images = [rendering.frame]
    if path == "box file":
        images += decode_frames(rendering.clip) + decode_frames(renderer.render_excerpt(sighting.source, 0, 1))
    assert all(has_top_mask(image, 1 / 3) for image in images)


@pytest.mark.parametrize(
    ("option", "left", "expected_frames"),
    [
        ("ignore_regions", 0.2, [(1, 20)]),
        ("ignore_regions", 0.05, []),
        ("privacy_masks", 0.5, [(1, 13)]),
        ("privacy_masks", 0.3, []),
    ],
)
def test_track_that_enters_a_new_region(gallery, tmp_path, option, left, expected_frames):
    index_with_boxes(gallery, write_scene_video(tmp_path / "door.mp4", [LEFT_WALKER._replace(speed=10)]))
    gallery.update_camera("door", **{option: [(left, 0, 1, 1)]})
    assert [sighting.segments[0].frames for sighting in list_sightings(gallery)] == expected_frames
    for sighting, blob in zip(list_sightings(gallery), read_blobs(gallery).values(), strict=True):
        last_frame = sighting.segments[0].frames[1]
        assert sighting.seconds == pytest.approx((0, (last_frame - 1) / 10))
        assert max(crop.frame for crop in blob.crops) <= blob.segment_boxes[0]["frame"][-1] == last_frame


def test_trimmed_track_leaves_the_hour_that_it_no_longer_reaches(gallery, tmp_path):
    path = write_scene_video(tmp_path / "door.mp4", [LEFT_WALKER._replace(speed=10)])
    index_with_boxes(gallery, path, start="2026-03-01T08:59:58.5Z")
    gallery.link()
    assert query_column(gallery, "SELECT person_count FROM hourly_counts") == [1, 1]
    gallery.update_camera("door", privacy_masks=[RIGHT_HALF])
    assert query_column(gallery, "SELECT person_count FROM hourly_counts") == [1]


@pytest.mark.parametrize("resume", [lambda gallery: gallery.people(), lambda gallery: reidmix.info(gallery.path)])
def test_interrupted_cleanup_is_finished_by_another_command(gallery, add_footage, monkeypatch, resume):
    def replace_once(*arguments):
        monkeypatch.setattr(sighting_writes, "replace_sightings", raise_interrupt)
        return replace_sightings(*arguments)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    add_footage("box file")
    replace_sightings = sighting_writes.replace_sightings
    monkeypatch.setattr(cleanup, "BATCH_SIZE", 1)
    monkeypatch.setattr(sighting_writes, "replace_sightings", replace_once)
    with pytest.raises(KeyboardInterrupt):
        gallery.update_camera("door", privacy_masks=[TOP_MASK])
    monkeypatch.undo()
    assert [has_top_mask(blob.crops[0].jpeg, 1 / 4) for blob in read_blobs(gallery).values()] == [True, False]
    resume(gallery)
    assert_top_is_masked(gallery, 2)


@pytest.mark.parametrize("path", ["box file", "photo"])
@pytest.mark.parametrize("has_file", [True, False])
def test_source_without_a_stored_frame_size(gallery, add_footage, path, has_file):
    add_footage(path)
    query_column(gallery, "UPDATE sources SET frame_width = NULL, frame_height = NULL")
    if not has_file:
        list_sightings(gallery)[0].source.path.unlink()
        assert gallery.update_camera("door", ignore_regions=[LEFT_HALF]).deleted == 0
    effect = gallery.update_camera("door", privacy_masks=[TOP_MASK])
    assert effect[:3] == ((0, 0, 2) if has_file else (2, 2, 0))
    assert_top_is_masked(gallery, 2 if has_file else 0)


def test_crop_of_one_person_is_not_masked(gallery, tmp_path):
    read_image(make_person_crop(0)).save(path := tmp_path / "crop.png")
    gallery.update_camera("door", privacy_masks=["0,0,1,1"])
    assert gallery.index(path, camera="door", model="fast").added == 1
    assert gallery.update_camera("door", privacy_masks=[TOP_MASK])[:3] == (0, 0, 0)


def test_dry_run_and_refusal_change_nothing(gallery, add_footage):
    assert gallery.update_camera("door", privacy_masks=[TOP_MASK], dry_run=True).deleted == 0
    assert not gallery.path.exists()
    add_footage("box file")
    blobs, effects, options = read_blobs(gallery), [], {"privacy_masks": [LEFT_HALF, TOP_MASK]}
    assert gallery.update_camera("door", **options, confirm=effects.append) is None
    assert effects == [gallery.update_camera("door", **options, dry_run=True)]
    assert [blob.crops for blob in read_blobs(gallery).values()] == [blob.crops for blob in blobs.values()]
    assert gallery.list_cameras()[0].regions == []
    assert effects == [gallery.update_camera("door", **options)] == [(1, 0, 1, 0, True)]
    assert gallery.update_camera("DOOR", **options)[:3] == (0, 0, 0)
    change, result = read_audit_entries(gallery)
    assert [region["kind"] for region in change["added_regions"]] == ["privacy_mask"] * 2
    assert (result["action"], result["deleted"]) == ("regions applied", 1)


def test_first_index_chooses_the_model_of_a_gallery_made_for_regions(gallery, video, monkeypatch):
    monkeypatch.setenv("REIDMIX_HOME", str(RELEASED / "1"))
    tuned_run = RELEASED / "2/tuned"
    gallery.update_camera("door", ignore_regions=[LEFT_HALF])
    assert index_with_boxes(gallery, video, model=tuned_run, camera=None).added == 1  # the guessed camera is door
    assert gallery.encoder.dim == reidmix.load(tuned_run).dim
    assert len(list(gallery.path.glob("model-*"))) == 1
    with pytest.raises(InputError, match="another model than fast"):
        gallery.create("fast")


def test_misspelled_camera_is_refused_or_reported(gallery, video, caplog):
    gallery.update_camera("dor", privacy_masks=[TOP_MASK])
    assert 'camera "dor" has no footage yet' in caplog.text
    index_with_boxes(gallery, video)
    assert 'camera "dor" has privacy masks but no footage; check that its name is right. No mask applies to: door' in (
        caplog.text
    )
    gallery.get_stream("gate")
    assert "No mask applies to: gate" in caplog.text
    with pytest.raises(InputError, match="has no camera 'dorr'; did you mean door"):
        gallery.update_camera("dorr", privacy_masks=[TOP_MASK])
    assert not gallery.update_camera("dorr", privacy_masks=[TOP_MASK], new=True).has_footage
    gallery.update_camera("door2", privacy_masks=[TOP_MASK])
    gallery.update_camera("dor", remove_regions=[1])
    assert [camera.name for camera in gallery.list_cameras()] == ["door", "door2", "dorr"]
    with pytest.raises(InputError, match="camera door: has no region 2"):
        gallery.update_camera("door", remove_regions=[2])


@pytest.mark.parametrize(
    ("polygon", "message"),
    [
        ("10,20,300,400", "fractions from 0 to 1, not pixels"),
        ("-0.1,0,1,1", "fractions from 0 to 1"),
        ("0,0,1", "odd count of 3"),
        ("0,0", "needs 2 corners"),
        ("", "needs 2 corners"),
        ("0,0,nan,1", "finite"),
        ("0,0,left,1", "expected the numbers"),
        (0.5, "expected the numbers"),
        (np.zeros((2, 3)), "expected the numbers"),
        ("0.5,0,0.5,1", "zero area"),
        ("0,0,0.5,0.5,1,1", "zero area"),
    ],
)
def test_invalid_polygon_is_refused(gallery, polygon, message):
    with pytest.raises(InputError, match=message):
        gallery.update_camera("door", privacy_masks=[polygon])
    assert not gallery.path.exists()
