"""Erased people are blurred in everything that is rendered from their source."""

import numpy as np
import pytest

from reidmix import Video
from reidmix.data.synthetic import SITES
from reidmix.data.synthetic_video import draw_frames
from reidmix.media.box_files import read_boxes
from reidmix.media.images import read_image
from reidmix.storage.blobs import encode_blob, get_blob_path, read_blob
from reidmix.storage.repositories import sightings
from support.detectors import GroundTruthDetector
from support.galleries import measure_sharpness
from support.serving import serve_gallery
from support.three_cameras import build_trajectories

MAX_BLURRED_RATIO, MIN_SHARP_RATIO = 0.55, 0.9  # of the sharpness before the erasure
MAX_BLURRED_CLIP_RATIO = 0.7  # compression noise is measured too: a blurred box has 0.39 to 0.58, a sharp one 0.98


def render_frames(gallery, sighting_id, kind, directory):
    """Return the RGB frames of a rendering. `blur=False` disables the detector, so only tombstones cause blurring."""
    with gallery.database.read() as transaction:
        sighting = sightings.get_sighting(transaction, sighting_id)
    renderer = gallery.create_renderer(blur=False)
    if kind == "frame":
        return [np.asarray(read_image(renderer.render_sighting(sighting, with_clip=False).frame))]
    clip = (
        renderer.render_excerpt(sighting.source, 0, 10)
        if kind == "excerpt"
        else renderer.render_sighting(sighting).clip
    )
    (path := directory / "clip.mp4").write_bytes(clip)
    return [frame.rgb() for frame in Video(path)]


@pytest.mark.parametrize("kind", ["excerpt", "clip"])
def test_erased_person_is_blurred_in_every_frame(site_gallery, scenes, tmp_path, kind):
    rows = read_boxes(scenes / "door.txt", Video(scenes / "door.mp4"))
    frames_before = render_frames(site_gallery, 2, kind, tmp_path)
    site_gallery.forget(tracks="door:1")
    frames_after = render_frames(site_gallery, 2, kind, tmp_path)
    assert len(frames_after) == 30
    for number, (before, after) in enumerate(zip(frames_before, frames_after, strict=True), 1):
        erased_box, kept_box = rows[rows["frame"] == number]["box"]
        assert measure_sharpness(after, erased_box) < MAX_BLURRED_CLIP_RATIO * measure_sharpness(before, erased_box)
        assert measure_sharpness(after, kept_box) > MIN_SHARP_RATIO * measure_sharpness(before, kept_box)


def test_track_that_runs_on_to_an_erased_person_does_not_reveal_them(site_gallery, scenes, tmp_path):
    rows = read_boxes(scenes / "door.txt", Video(scenes / "door.mp4"))
    frames_before = render_frames(site_gallery, 2, "clip", tmp_path)
    site_gallery.forget(tracks="door:1")
    is_late = rows["frame"] > 20
    switching_rows = rows[np.where(is_late, rows["track"] == 1, rows["track"] == 2)]
    with site_gallery.database.read() as transaction:
        sighting = sightings.get_sighting(transaction, 2)
        path = get_blob_path(site_gallery.path, sighting.blob_directory, 2)
    path.write_bytes(encode_blob(read_blob(path)._replace(segment_boxes=[switching_rows])))
    after, erased_box = render_frames(site_gallery, 2, "clip", tmp_path)[24], switching_rows["box"][24]
    assert measure_sharpness(after, erased_box) < MAX_BLURRED_CLIP_RATIO * measure_sharpness(
        frames_before[24], erased_box
    )


def test_erased_person_is_blurred_in_a_photo_without_a_detector(site_gallery, tmp_path):
    image, rows = next(draw_frames(SITES[0], build_trajectories([2, 3]), 1, seed=9))
    image.save(path := tmp_path / "group.png")
    site_gallery.model_cache.detectors[None] = GroundTruthDetector(rows, noise=0)
    site_gallery.index(path)
    (before,) = render_frames(site_gallery, 6, "frame", tmp_path)
    site_gallery.forget(tracks=5)
    (after,) = render_frames(site_gallery, 6, "frame", tmp_path)
    erased_box, kept_box = rows["box"]
    assert measure_sharpness(after, erased_box) < MAX_BLURRED_RATIO * measure_sharpness(before, erased_box)
    assert measure_sharpness(after, kept_box) > MIN_SHARP_RATIO * measure_sharpness(before, kept_box)


def test_erased_span_is_blurred_in_a_longer_version(site_gallery, versions, tmp_path):
    (path := tmp_path / "gate.mp4").write_bytes(versions[0])
    site_gallery.index(path)
    site_gallery.forget(path)
    path.write_bytes(versions[1])
    (boxes := tmp_path / "gate.txt").write_text("".join(f"{frame},1,10,10,40,90\n" for frame in range(30, 40)))
    site_gallery.index(path, boxes=boxes)
    with serve_gallery(site_gallery) as client:
        (excerpt := tmp_path / "excerpt.mp4").write_bytes(client.get("/api/videos/3/excerpt").content)
    box = next(draw_frames(SITES[0], build_trajectories([0]), 1, seed=7))[1]["box"][0]
    assert measure_sharpness(next(iter(Video(excerpt))).rgb(), box) < MAX_BLURRED_RATIO * measure_sharpness(
        next(iter(Video(path))).rgb(), box
    )


def test_erased_person_is_blurred_in_a_group_photo(site_gallery, tmp_path):
    image, rows = next(draw_frames(SITES[0], build_trajectories([2, 3]), 1, seed=9))
    image.save(path := tmp_path / "group.png")
    site_gallery.model_cache.detectors[None] = GroundTruthDetector(rows, noise=0)
    site_gallery.index(path)
    with serve_gallery(site_gallery) as client:
        before = np.asarray(read_image(client.get("/api/sightings/6/frame").content))
        site_gallery.forget(tracks=5)
        after = np.asarray(read_image(client.get("/api/sightings/6/frame").content))
    erased_sharpness_ratio, kept_sharpness_ratio = (
        measure_sharpness(after, box) / measure_sharpness(before, box) for box in rows["box"]
    )
    assert erased_sharpness_ratio < MAX_BLURRED_RATIO
    assert kept_sharpness_ratio > 0.95
