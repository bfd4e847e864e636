"""Linking a stored gallery: exactly, in batches, and from the command line."""

import csv
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from reidmix import Gallery, Video
from reidmix.gallery.identities import candidates, linking
from reidmix.gallery.search import vector_index
from reidmix.matching.similarity import l2_normalize
from reidmix.media.box_files import read_boxes
from reidmix.storage.repositories import people
from support.door_and_yard import FORMULA, create_door_and_yard_gallery
from support.synthetic_gallery import add_video_tracks, draw_embeddings

BATCH_SIZE, WINDOW_SIZE = 16, 24
START = datetime(2026, 3, 1, tzinfo=UTC)
# The people of each hourly video. Each is in three consecutive videos, and person 0 is also in the last one.
PEOPLE_BY_VIDEO = [list(range(2 * video, 2 * video + 6)) for video in range(20)] + [[0]]


@pytest.fixture(scope="module")
def door_and_yard(fitted, tmp_path_factory):
    with create_door_and_yard_gallery(tmp_path_factory.mktemp("linking"), fitted) as gallery:
        yield gallery


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "gallery") as gallery:
        gallery.create("fast")
        yield gallery


@pytest.fixture
def ids_by_person(gallery):
    """Add the videos of `PEOPLE_BY_VIDEO`, and return each true person's sighting ids in order of time."""
    common = l2_normalize(np.random.default_rng(0).normal(size=gallery.encoder.dim))
    centres, sighting_ids = draw_embeddings(common, 44, noise=1.5, seed=1), defaultdict(list)
    for video, persons in enumerate(PEOPLE_BY_VIDEO):
        vectors = [draw_embeddings(centres[person], 1, 0.2, seed=100 * video + person + 2)[0] for person in persons]
        spans = [(20 * n, 20 * n + 5) for n in range(len(persons))]
        new_ids = add_video_tracks(gallery, vectors, start=START + timedelta(hours=video), spans=spans)
        for person, sighting_id in zip(persons, new_ids, strict=True):
            sighting_ids[person].append(sighting_id)
    return dict(sighting_ids)


@pytest.fixture
def clustered_row_counts(monkeypatch):
    """Enable batched linking. The list receives the number of rows of each clustering."""
    row_counts, cluster_sightings = [], linking.cluster_sightings

    def record_row_count(table, *arguments):
        row_counts.append(len(table))
        return cluster_sightings(table, *arguments)

    monkeypatch.setattr(vector_index, "MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(linking, "LINK_BATCH_SIZE", BATCH_SIZE)
    monkeypatch.setattr(candidates, "WINDOW_SIZE", WINDOW_SIZE)
    monkeypatch.setattr(linking, "cluster_sightings", record_row_count)
    return row_counts


def read_person_ids(gallery):
    """Return the person id of each linked sighting, by sighting id, without linking."""
    with gallery.database.read() as transaction:
        return dict(people.read_all_memberships(transaction)[["sighting_id", "person_id"]].tolist())


def read_groups(gallery):
    groups = defaultdict(list)
    for sighting_id, person_id in sorted(read_person_ids(gallery).items()):
        groups[person_id].append(sighting_id)
    return sorted(groups.values())


def test_exact_linking_recovers_well_separated_people(gallery, ids_by_person):
    gallery.link()
    assert read_groups(gallery) == sorted(ids_by_person.values())


@pytest.mark.parametrize("threshold", [None, 0.8])
def test_batched_linking_recovers_the_same_people(gallery, ids_by_person, clustered_row_counts, threshold):
    gallery.link(threshold=threshold)
    assert read_groups(gallery) == sorted(ids_by_person.values())
    assert len(clustered_row_counts) == 8
    assert max(clustered_row_counts) < len(gallery) / 2


@pytest.mark.parametrize(("history_size", "is_linked"), [(1000, True), (WINDOW_SIZE + 10, False)])
def test_person_outside_the_window_is_found_in_the_history(
    gallery, ids_by_person, clustered_row_counts, monkeypatch, history_size, is_linked
):
    monkeypatch.setattr(candidates, "HISTORY_SIZE", history_size)
    gallery.link()
    first_id, last_id = ids_by_person[0]
    person_ids = read_person_ids(gallery)
    assert (person_ids[first_id] == person_ids[last_id]) == is_linked


def test_batched_relink_keeps_person_ids_and_corrections(gallery, ids_by_person, clustered_row_counts):
    gallery.link()
    person_ids = read_person_ids(gallery)
    gallery.split(ids_by_person[10][1])
    gallery.merge(person_ids[ids_by_person[20][0]], person_ids[ids_by_person[30][0]])
    gallery.annotate(named_id := person_ids[ids_by_person[15][0]], name="courier")
    expected = read_person_ids(gallery)
    assert expected != person_ids
    clustered_row_counts.clear()
    gallery.link(relink=True)
    assert len(clustered_row_counts) > 1
    assert read_person_ids(gallery) == expected
    assert gallery.people([named_id])[0].name == "courier"


def test_interrupted_link_resumes_after_its_committed_batches(
    gallery, ids_by_person, clustered_row_counts, monkeypatch
):
    cluster_sightings = linking.cluster_sightings

    def interrupt_fourth_batch(*arguments):
        if len(clustered_row_counts) == 3:
            raise KeyboardInterrupt
        return cluster_sightings(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(linking, "cluster_sightings", interrupt_fourth_batch)
        with pytest.raises(KeyboardInterrupt):
            gallery.link()
    committed = read_person_ids(gallery)
    assert sorted(committed) == list(range(1, 3 * BATCH_SIZE + 1))
    with Gallery(gallery.path) as reopened:
        reopened.link()
    assert len(clustered_row_counts) == 8
    assert committed.items() <= read_person_ids(gallery).items()
    assert read_groups(gallery) == sorted(ids_by_person.values())


def test_simultaneous_tracks_are_not_linked(door_and_yard):
    tracks_by_person = defaultdict(list)
    for sighting in door_and_yard.link(threshold=0.9).sightings:
        tracks_by_person[sighting.person].append((sighting.source.camera, sighting.track))
    assert tracks_by_person[1][:2] == [("door", 1), ("door", 3)]
    assert len(tracks_by_person[1]) == 3
    assert tracks_by_person[2] == [("door", 2)]
    assert len(tracks_by_person) == 4
    assert door_and_yard.link(threshold=-1).people == 3  # the yard has three simultaneous tracks


def test_link_command_writes_a_table_and_box_files(command, door_and_yard, tmp_path):
    table_path = tmp_path / "people.csv"
    for _ in range(2):
        assert command("link", door_and_yard.path, "--out", table_path, "--threshold", 0.9)[0] == 0
    rows = list(csv.DictReader(table_path.read_text("utf-8-sig").splitlines()))
    assert rows[1].items() >= {"person": "1", "track": "3", "first_frame": "21", "last_frame": "30"}.items()
    assert {row["camera"] for row in rows} == {"door", f"'{FORMULA}"}
    video = Video(door_and_yard.path.parent / "door.mp4")
    input_boxes = read_boxes(video.path.with_suffix(".txt"), video)
    output_boxes = read_boxes(tmp_path / "people-mot/door.txt", video)
    assert sorted(map(tuple, output_boxes["box"])) == sorted(map(tuple, input_boxes["box"]))
    assert np.bincount(output_boxes["track"]).tolist() == [0, 20, 26]

    table_path.write_text("my,work\n")
    assert "was changed since" in command("link", door_and_yard.path, "--out", table_path)[0]
