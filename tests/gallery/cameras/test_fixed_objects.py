"""Motionless sightings with the same box and pixels, an hour apart, are a fixed object."""

import itertools

import numpy as np
import pytest

from reidmix.gallery.indexing.extraction import TrackletEmbedder
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.storage.repositories import sightings
from support.camera_scenes import (
    LEFT_WALKER,
    TOP_MASK,
    Figure,
    draw_frames,
    index_with_boxes,
    install_detector,
    list_sides,
    list_sightings,
    write_scene_video,
)
from support.galleries import query_column
from support.synthetic_video import make_person_crop

POSTER = Figure(make_person_crop(1), 200, speed=0)
RAISED_ARM = make_person_crop(1)
RAISED_ARM[:10, :8] = 140  # the correlation with the poster is still 0.98


@pytest.fixture(autouse=True)
def _flag_motionless_tracks(monkeypatch):
    """Flag each track whose box stays within 2 pixels, as the tracker would."""

    def flag_and_embed(embedder, chunk, *arguments):
        tracklets = [t._replace(is_motionless=bool(np.ptp(t.rows["box"][:, 0]) < 2)) for t in chunk.tracklets]
        return embed_chunk(embedder, chunk._replace(tracklets=tracklets), *arguments)

    embed_chunk = TrackletEmbedder.embed_chunk
    monkeypatch.setattr(TrackletEmbedder, "embed_chunk", flag_and_embed)


@pytest.fixture
def index_at(gallery, tmp_path):
    """A function that indexes a recording of `figures` that starts at `time`. `shift` displaces its boxes."""

    def index_at(time, figures=(POSTER,), gain=1.0, shift=0, **options):
        seed = int(time.replace(":", ""))
        path = write_scene_video(tmp_path / f"{seed}.mp4", figures, 10, gain, seed)
        rows = np.loadtxt(path.with_suffix(".txt"), delimiter=",") + np.array([0, 0, shift, shift, 0, 0])
        np.savetxt(path.with_suffix(".txt"), rows, "%g", ",")
        return index_with_boxes(gallery, path, **{"start": f"2026-03-01T{time}Z"} | options)

    return index_at


def count_objects(gallery):
    return sum(len(camera.fixed_objects) for camera in gallery.list_cameras())


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_poster_is_removed_in_any_order(gallery, index_at, order):
    recordings = [("08:00", [LEFT_WALKER, POSTER], 1, 0), ("08:30", [POSTER], 0.5, 2), ("09:00", [POSTER], 0.8, -1)]
    motionless_count = 0
    for index in order:
        motionless_count += index_at(*recordings[index]).motionless
        gallery.link()
    assert list_sides(gallery) == ["left"]
    assert motionless_count == 3
    assert count_objects(gallery) == len(gallery.people()) == 1
    assert query_column(gallery, "SELECT person_count FROM hourly_counts") == [1]


@pytest.mark.parametrize(
    ("time", "figure", "camera"),
    [
        ("08:59", POSTER, "door"),
        ("13:00", POSTER, "yard"),
        ("13:00", POSTER._replace(left=215), "door"),
        ("13:00", POSTER._replace(pixels=make_person_crop(2)), "door"),
        ("13:00", POSTER._replace(pixels=RAISED_ARM), "door"),
        ("13:00", POSTER._replace(left=196, speed=1), "door"),
    ],
    ids=["within an hour", "other camera", "other box", "other person", "other pose", "moving"],
)
def test_other_sightings_are_kept(gallery, index_at, time, figure, camera):
    index_at("08:00")
    index_at(time, [figure], camera=camera)
    assert (len(gallery), count_objects(gallery)) == (2, 0)


def test_known_object_is_not_stored_but_people_at_its_box_are(gallery, index_at):
    index_at("08:00")
    index_at("13:00")
    outcome = index_at("13:01")
    assert (outcome.added, outcome.motionless) == (0, 1)
    assert query_column(gallery, "SELECT last_sighting_id FROM state") == [2]
    index_at("13:02", [POSTER._replace(left=196, speed=1)])
    index_at("13:03", [POSTER._replace(pixels=make_person_crop(2))])
    assert len(gallery) == 2


def test_named_person_is_kept(gallery, index_at):
    index_at("08:00")
    gallery.annotate(gallery.people()[0].id, name="guard")
    index_at("13:00")
    assert [(person.name, len(person.tracks)) for person in gallery.people()] == [("guard", 1)]


def test_changed_start_reveals_the_object(gallery, index_at):
    index_at("08:00")
    index_at("08:10")
    assert index_at("08:10", start="2026-03-01T20:00Z").motionless >= 2
    assert len(gallery) == 0


def test_removed_object_is_kept_from_then_on(gallery, tmp_path):
    paths = [write_scene_video(tmp_path / f"door_20260301_{hour}0000.mp4", [POSTER], seed=hour) for hour in (10, 15)]
    install_detector(gallery, [POSTER])
    assert gallery.index(paths, model="fast").motionless == 2
    ((object_id, box),) = gallery.list_cameras()[0].fixed_objects.items()
    assert box == pytest.approx([200 / 320, 20 / 120, 232 / 320, 100 / 120], abs=0.01)
    gallery.update_camera("door", remove_fixed_objects=[object_id])
    assert gallery.index(paths).added == 2
    assert (len(gallery), count_objects(gallery)) == (2, 0)


def test_live_track_at_an_object_is_stored_once_it_moves(gallery, index_at):
    index_at("08:00")
    index_at("13:00")
    frames = [*draw_frames([POSTER], 30), *draw_frames([POSTER._replace(speed=2)], 10)]
    for number, (pixels, rows) in enumerate(frames, 1):
        gallery.add(pixels, xywh_to_xyxy(rows["box"]), [1], channels="rgb", camera="door", time=1.8e9 + number / 10)
        if number == 30:
            assert len(gallery) == 0
    gallery.flush()
    assert [(s.segments[0].frames, s.is_motionless) for s in list_sightings(gallery)] == [((1, 40), False)]


@pytest.mark.parametrize("is_moved", [False, True])
def test_new_mask_covers_the_thumbnail_of_an_object(gallery, index_at, tmp_path, is_moved):
    index_at("08:00", camera="yard" if is_moved else "door")
    index_at("13:00")
    gallery.update_camera("hall" if is_moved else "door", privacy_masks=[TOP_MASK])
    if is_moved:  # the object is recognised before the moved sightings are masked
        gallery.index(sorted(tmp_path.glob("*.mp4")), camera="hall")
    (thumbnail,) = query_column(gallery, "SELECT thumbnail FROM fixed_objects")
    pixels = np.frombuffer(thumbnail, np.uint8).reshape(48, -1)
    assert pixels[:12].max() == 0 < pixels[16:].min()


def test_comparisons_are_bounded(gallery, index_at, monkeypatch):
    monkeypatch.setattr("reidmix.gallery.cameras.fixed_objects.MAX_CANDIDATES", 2)
    for minute in range(5):
        index_at(f"08:0{minute}", [POSTER, POSTER._replace(left=20)])
    read_ids, read_blob = [], sightings.read_blob
    monkeypatch.setattr(
        sightings, "read_blob", lambda t, sighting: read_ids.append(sighting.id) or read_blob(t, sighting)
    )
    index_at("13:00", [POSTER._replace(pixels=make_person_crop(2))])
    assert len(read_ids) == 3  # its own, and two at its box


def test_index_and_cameras_report_the_object(gallery, tmp_path, command):
    for hour in (10, 15):
        path = write_scene_video(tmp_path / f"door_20260301_{hour}0000.mp4", [POSTER], seed=hour)
        _, stdout, _ = command("index", gallery.path, path, "--boxes", path.with_suffix(".txt"), "--model", "fast")
    assert "2 motionless sightings" in stdout
    assert "fixed object" in command("cameras", gallery.path)[1]
    assert "fixed object" not in command("cameras", gallery.path, "door", "--remove-fixed-object", 1)[1]
