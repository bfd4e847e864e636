"""An erased track is not indexed again, whichever version of its video and whichever boxes are given."""

import shutil

import pytest

from reidmix import Gallery
from reidmix.storage.database import Database
from support.galleries import get_counts, list_unfinished_erasures, query_column, read_blobs
from support.synthetic_video import write_video_with_boxes

TRACKS = [(1, 0, 1, 60, 10), (2, 1, 5, 60, 120)]
RENUMBERED_TRACKS = [(2, *TRACKS[0][1:]), (1, *TRACKS[1][1:])]
LATE_TRACK = (3, 2, 40, 60, 200)


def index_door(gallery, tracks=TRACKS, frame_count=30, **options):
    """Overwrite door.mp4, index it, and return the counts."""
    video, boxes = write_video_with_boxes(gallery.path.parent, "door", tracks, frame_count)
    return get_counts(gallery.index(video, boxes=boxes, **options))


def list_first_lefts(gallery):
    """Return the left coordinate of each stored track's first box."""
    return sorted(int(blob.segment_boxes[0]["box"][0, 0]) for blob in read_blobs(gallery).values())


@pytest.fixture
def gallery(fitted, tmp_path):
    with Gallery(tmp_path / "gallery") as opened:
        assert index_door(opened, model=fitted) == (2, 0, 0)
        assert list_first_lefts(opened) == [11, 125]
        yield opened


def test_index_skips_erased_tracks_with_new_ids(gallery):
    gallery.forget(tracks="door:2")
    assert index_door(gallery, RENUMBERED_TRACKS) == (0, 1, 1)
    assert list_first_lefts(gallery) == [11]


def test_index_skips_fragments_of_an_erased_track(gallery):
    gallery.forget(tracks="door:2")
    assert index_door(gallery, [(7, 0, 1, 60, 10), (8, 1, 5, 12, 120), (9, 1, 13, 60, 120)]) == (0, 1, 2)
    assert list_first_lefts(gallery) == [11]


def test_index_skips_an_erased_track_in_a_longer_version(gallery):
    gallery.forget(tracks="door:2")
    assert index_door(gallery, [*RENUMBERED_TRACKS, LATE_TRACK], 60) == (2, 0, 1)
    assert list_first_lefts(gallery) == [11, 240]
    assert query_column(gallery, "SELECT last_second FROM segments") == [5.9, 5.9]
    assert index_door(gallery) == (0, 1, 1)  # the shorter version
    assert list_first_lefts(gallery) == [11, 240]
    assert query_column(gallery, "SELECT count(*) FROM sources") == [1]


def test_longer_version_of_an_erased_video_adds_only_later_tracks(gallery):
    gallery.forget("door")
    assert index_door(gallery, [*TRACKS, LATE_TRACK], 60) == (1, 0, 2)
    assert list_first_lefts(gallery) == [240]


def test_tombstones_do_not_apply_to_another_video_at_the_same_path(gallery):
    gallery.forget(tracks="door:2")
    assert index_door(gallery, [(1, 2, 1, 60, 10), (2, 0, 5, 60, 120)], 40) == (2, 0, 0)


def test_restoring_a_video_does_not_restore_its_erased_tracks(gallery):
    gallery.forget(tracks="door:2")
    gallery.forget("door")
    assert index_door(gallery, RENUMBERED_TRACKS) == (0, 0, 2)
    assert list_first_lefts(gallery) == []
    assert index_door(gallery, RENUMBERED_TRACKS, restore=True) == (1, 0, 1)
    assert index_door(gallery, RENUMBERED_TRACKS) == (0, 1, 1)
    assert list_first_lefts(gallery) == [11]


@pytest.mark.parametrize("copies_exist", [True, False])
def test_erasing_a_directory_erases_images_first_indexed_elsewhere(fitted, sites, tmp_path, copies_exist):
    copy_directory = shutil.copytree(sites[3] / "station-002", tmp_path / "copies")
    (gallery := Gallery(tmp_path / "g")).index(sites[3], model=fitted)
    if not copies_exist:
        gallery.index(copy_directory)
        shutil.rmtree(copy_directory)
    assert gallery.forget(copy_directory).pictures == 4
    assert len(gallery) == 28


def test_unfinished_erasure_does_not_block_indexing(gallery, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Database, "truncate_log", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            gallery.forget(tracks="door:2")
    assert index_door(gallery, [*TRACKS, LATE_TRACK], 60) == (2, 0, 1)
    gallery.forget(tracks="door:1")  # any later erasure finishes it
    assert list_unfinished_erasures(gallery) == []
