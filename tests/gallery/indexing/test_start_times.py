"""A source's start and camera change only when an option names them."""

import shutil

import pytest

from reidmix import Gallery, InputError
from reidmix.server.workers.job_queue import JobQueue
from reidmix.storage.repositories import sources
from support.polling import wait_until
from support.serving import serve_gallery
from support.synthetic_video import write_video_with_boxes
from support.three_cameras import draw_photo

START = "2026-04-01T12:00:00+02:00"


def get_metadata(gallery):
    """Return the camera and start of each source that `site_gallery` did not begin with, by file name."""
    with gallery.database.read() as transaction:
        added = [source for source in sources.list_by_camera(transaction, None) if source.id > 2]
    return {source.path.name: (source.camera, source.start and source.get_time(0).isoformat()) for source in added}


@pytest.fixture
def write_videos(tmp_path):
    """Write different videos under these names, and return their directory."""

    def write_videos(*names):
        for name in names:
            person_index = len(list(tmp_path.glob("videos/*.mp4")))
            write_video_with_boxes(tmp_path / "videos", name, [(1, person_index, 1, 30, 10 + 50 * person_index)])[
                1
            ].unlink()
        return tmp_path / "videos"

    return write_videos


def test_start_dates_only_the_undated_videos_of_a_directory(site_gallery, write_videos, caplog):
    site_gallery.index(write_videos("gate_20260301_083000Z", "cam1", "cam2"), start=START)
    assert get_metadata(site_gallery) == {
        "gate_20260301_083000Z.mp4": ("gate", "2026-03-01T08:30:00+00:00"),
        "cam1.mp4": ("cam1", START),
        "cam2.mp4": ("cam2", START),
    }
    assert "1 of the inputs keep their own date" in caplog.text


def test_start_keeps_stored_dates_when_a_directory_is_indexed_again(site_gallery, write_videos):
    directory = write_videos("cam1", "cam2")
    site_gallery.index(directory / "cam1.mp4", start="2026-03-05T00:00Z")
    site_gallery.index(directory)
    site_gallery.index(directory, start=START)
    assert [start for _, start in get_metadata(site_gallery).values()] == ["2026-03-05T00:00:00+00:00", START]


def test_start_replaces_the_date_of_a_single_video(site_gallery, write_videos):
    (video,) = write_videos("gate_20260301_083000Z").iterdir()
    for start in (None, START):
        site_gallery.index(video, start=start)
    assert get_metadata(site_gallery) == {video.name: ("gate", START)}


def test_one_start_for_two_videos_of_a_camera_is_refused(write_videos, tmp_path):
    with pytest.raises(InputError, match=r"one\.mp4 and .*two\.mp4.*camera \"gate\""):
        Gallery(tmp_path / "new").index(write_videos("one", "two"), camera="gate", start=START)
    assert not (tmp_path / "new").exists()


def test_start_of_a_stored_video_is_refused_for_another_of_its_camera(site_gallery, write_videos):
    site_gallery.index(write_videos("one") / "one.mp4", camera="gate", start=START)
    with pytest.raises(InputError, match="same start"):
        site_gallery.index(write_videos("two"), camera="gate", start=START)


@pytest.mark.parametrize("new_name", ["one.mp4", "renamed.mp4"])
def test_erased_video_does_not_conflict_with_the_start_of_another(site_gallery, write_videos, new_name):
    site_gallery.index(erased_path := write_videos("one") / "one.mp4")
    site_gallery.forget(erased_path)
    if new_name != erased_path.name:
        erased_path.rename(erased_path.with_name(new_name))
    site_gallery.index(write_videos("two"), camera="gate", start=START)
    assert get_metadata(site_gallery) == {"two.mp4": ("gate", START)}


def test_repeating_a_command_with_start_is_accepted(site_gallery, write_videos):
    directory = write_videos("cam1", "cam2")
    site_gallery.index(directory, start=START)
    assert site_gallery.index(directory, start=START).added == 0


def test_start_keeps_the_stored_dates_of_images(site_gallery, tmp_path):
    (directory := tmp_path / "crops").mkdir()
    for person_index, name in enumerate(("dated.png", "undated.png")):
        draw_photo(person_index).save(directory / name)
    site_gallery.index(directory / "dated.png", start="2026-03-05T00:00Z")
    site_gallery.index(directory)
    site_gallery.index(directory, start=START)
    assert [start for _, start in get_metadata(site_gallery).values()] == ["2026-03-05T00:00:00+00:00", START]


def upload_video(client, path, **parameters):
    assert client.post("/api/videos", params={"name": path.name, **parameters}, content=path.read_bytes()).is_success


def wait_for_uploads(client):
    """Return the uploads' jobs once all have ended."""

    def get_ended_jobs():
        jobs = client.get("/api/status").json()["uploads"]
        return all(job["message"] for job in jobs) and sorted(jobs, key=lambda job: job["id"])

    return wait_until(get_ended_jobs)


def test_restart_keeps_an_uploads_camera_and_start(site_gallery, scenes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(JobQueue, "_run_lane", lambda *_: None)  # the server stops while the job is waiting
        with serve_gallery(site_gallery) as client:
            upload_video(client, scenes / "yard.mp4", camera="north gate", start=START)
    with serve_gallery(site_gallery) as client:
        wait_for_uploads(client)
    assert get_metadata(site_gallery) == {"yard.mp4": ("north gate", START)}


def test_upload_without_a_camera_keeps_the_stored_one(site_gallery, scenes, tmp_path):
    site_gallery.index(original := shutil.copy(scenes / "yard.mp4", tmp_path), camera="north gate", start=START)
    shutil.move(original, moved := tmp_path / "export.mp4")
    with serve_gallery(site_gallery) as client:
        upload_video(client, moved)
        wait_for_uploads(client)
    assert get_metadata(site_gallery) == {"export.mp4": ("north gate", START)}


def test_default_start_of_uploads_follows_the_rule_of_a_directory(site_gallery, write_videos):
    with serve_gallery(site_gallery) as client:
        for video in sorted(write_videos("a_20260301_083000Z", "b", "c").iterdir()):
            upload_video(client, video, camera="gate", default_start=START)
        jobs = wait_for_uploads(client)
    assert [start for _, start in get_metadata(site_gallery).values()] == ["2026-03-01T08:30:00+00:00", START]
    assert "same start" in jobs[-1]["message"]
