"""Expiry by age and by size."""

import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import reidmix
from reidmix import Gallery
from reidmix.gallery import uploads
from reidmix.storage.embedding_files import SHARD_RECORDS
from reidmix.storage.repositories import sightings, state, tombstones
from support.synthetic_gallery import add_embeddings, add_video_tracks, draw_embeddings
from support.synthetic_video import make_person_crop, write_video_with_boxes

TRACKS = [(1, 0, 1, 12, 10), (2, 1, 5, 30, 120)]
DAY_SECONDS = 86400


@pytest.fixture
def gallery(fitted, tmp_path):
    with Gallery(tmp_path / "gallery") as gallery:
        gallery.create(fitted)
        yield gallery


def subtract_days(days):
    return datetime.now(UTC) - timedelta(days=days)


def draw_vectors(gallery, count, seed=0):
    return draw_embeddings(np.zeros(gallery.encoder.dim), count, 1, seed)


def list_ids(gallery):
    with gallery.database.read() as transaction:
        return [sighting.id for sighting in sightings.list_after_id(transaction, 0, 10_000)]


def measure_size(gallery):
    with gallery.database.read() as transaction:
        return state.compute_size_bytes(transaction)


def test_age_expires_what_ended_before_the_cutoff(gallery):
    vectors = draw_vectors(gallery, 304)
    add_video_tracks(gallery, vectors[:300], camera="old", start=subtract_days(40))
    spans = [(0, 10), (0, 2 * DAY_SECONDS), (3 * DAY_SECONDS, 3 * DAY_SECONDS + 10)]
    _, *kept_ids = add_video_tracks(gallery, vectors[300:303], start=subtract_days(31), spans=spans)
    kept_ids += add_video_tracks(gallery, vectors[303:], start=subtract_days(1))
    gallery.link()
    assert gallery.expire(keep="30d") == (301, 1)
    assert list_ids(gallery) == kept_ids
    assert sorted(sighting.id for person in gallery.people() for sighting in person.tracks) == kept_ids
    assert [camera["name"] for camera in reidmix.info(gallery.path)["cameras"]] == ["synthetic"]
    assert len(list(gallery.path.glob("blobs/*/*/*"))) == 3
    content = b"".join(path.read_bytes() for path in gallery.path.glob("embeddings/*/*"))
    assert [vector.astype("<f2").tobytes() in content for vector in vectors] == [False] * 301 + [True] * 3
    with gallery.database.read() as transaction:
        assert tombstones.count_tombstones(transaction) == 0
    assert gallery.expire(keep="30d") == (0, 0)


def test_undated_source_expires_by_its_time_of_indexing(gallery, monkeypatch):
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - 31 * DAY_SECONDS)
        add_embeddings(gallery, draw_vectors(gallery, 2))
    kept_ids = add_embeddings(gallery, draw_vectors(gallery, 1))
    assert gallery.expire(keep="30d") == (2, 2)
    assert list_ids(gallery) == kept_ids


def test_dating_a_source_changes_its_expiry(gallery, tmp_path):
    video, boxes = write_video_with_boxes(tmp_path, "door", TRACKS)
    gallery.index(video, boxes=boxes, start=subtract_days(40))
    gallery.index(video, boxes=boxes, start=subtract_days(10))
    assert gallery.expire(keep="30d") == (0, 0)
    assert gallery.expire(keep="9d") == (2, 1)


def test_expired_file_stays_out_until_restored_and_its_erased_people_stay_erased(gallery, tmp_path):
    video, boxes = write_video_with_boxes(tmp_path, "door", TRACKS)
    gallery.index(video, boxes=boxes, start=subtract_days(40))
    gallery.forget(tracks="door:2")
    gallery.expire(keep="30d")
    assert video.exists()
    assert gallery.index(video, boxes=boxes).forgotten == 2
    assert gallery.index(video).forgotten == 1
    assert gallery.index(video, boxes=boxes, restore=True).added == 1
    assert [match.track for match in gallery.search(make_person_crop(0))[0].matches] == [1]


def test_erased_person_stays_out_of_a_file_that_was_missing_when_it_expired(gallery, tmp_path):
    video, boxes = write_video_with_boxes(tmp_path, "door", TRACKS)
    gallery.index(video, boxes=boxes, start=subtract_days(40))
    gallery.forget(tracks="door:2")
    moved = video.rename(tmp_path / "moved.mp4")
    gallery.expire(keep="30d")
    assert gallery.index(moved, boxes=boxes, restore=True).forgotten == 1


def test_size_limit_expires_only_the_oldest(gallery):
    ids_by_age = [
        add_video_tracks(gallery, draw_vectors(gallery, 100, days), start=subtract_days(days)) for days in (1, 3, 2)
    ]
    max_bytes = measure_size(gallery) - 130 * 4096
    gallery.expire(max_size=max_bytes)
    assert max_bytes - 20 * 4096 < measure_size(gallery) <= max_bytes
    kept_counts = [len(set(ids) & set(list_ids(gallery))) for ids in ids_by_age]
    assert kept_counts[:2] == [100, 0]
    assert 60 < kept_counts[2] < 100


def test_size_limit_counts_uploads_and_stops_after_the_one_that_suffices(gallery, tmp_path):
    paths = []
    for days in (3, 2, 1):
        video, boxes = write_video_with_boxes(tmp_path, "door", TRACKS, 30 + 10 * days, rotation=90 * days)
        paths.append(path := uploads.create_upload(gallery.database, "door.mp4"))
        path.write_bytes(video.read_bytes() + (2_000_000).to_bytes(4) + b"free" + bytes(2_000_000 - 8))
        gallery.index(path, boxes=boxes, start=subtract_days(days))
        with gallery.database.write() as transaction:
            uploads.finish_upload(transaction, path.parent.name)
    assert gallery.expire(max_size=measure_size(gallery) - 1_500_000) == (2, 1)
    assert [path.parent.exists() for path in paths] == [False, True, True]


def test_empty_shard_is_deleted(gallery):
    add_video_tracks(gallery, draw_vectors(gallery, 2), start=subtract_days(40))
    with gallery.database.write() as transaction:
        state.set_counters(transaction, state.get_counters(transaction)._replace(last_sighting_id=SHARD_RECORDS))
    add_video_tracks(gallery, draw_vectors(gallery, 2), start=subtract_days(1))
    gallery.expire(keep="30d")
    assert sorted(path.name for path in gallery.path.glob("embeddings/*/*")) == ["1.sketches", "1.vectors"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "give --keep, --max-size or both"),
        (["--keep", "30"], "--keep takes a time"),
        (["--keep", "0d"], "--keep takes a time"),
        (["--max-size", "500"], "--max-size takes a size"),
        (["--max-size", "1.500GB"], "--max-size takes a size"),
        (["--max-size", "5MB", "--keep", "1d"], "without any footage; nothing was deleted"),
    ],
)
def test_unclear_policy_deletes_nothing(command, gallery, options, cause):
    add_video_tracks(gallery, draw_vectors(gallery, 2), start=subtract_days(40))
    assert cause in command("expire", gallery.path, *options)[0]
    assert len(gallery) == 2


def test_command_reports_and_audits(command, gallery):
    add_video_tracks(gallery, draw_vectors(gallery, 2), start=subtract_days(40))
    assert (
        command("expire", gallery.path, "--keep", "4w", "--max-size", "1.5 TB")[1]
        == "Deleted 2 sightings and 1 sources.\n"
    )
    assert '"action": "expire", "sightings": 2' in (gallery.path / "audit.log").read_text()
