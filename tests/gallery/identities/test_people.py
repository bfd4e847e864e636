"""People and corrections, on synthetic videos and the bundled `fast` model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reidmix import InputError
from reidmix.gallery.identities import linking
from reidmix.models.header import resolve_model_path
from support.injection_payload import INJECTION_PAYLOAD
from support.three_cameras import draw_photo, index_camera, list_journeys


@pytest.fixture
def gallery(site_gallery):
    return site_gallery


def test_person_ids_are_stable_across_indexing_relink_and_erasure(gallery, scenes):
    assert list_journeys(gallery) == {1: ["door:1", "hall:2"], 2: ["door:2"], 3: ["hall:1"]}
    index_camera(gallery, scenes, "yard")
    expected = {1: ["door:1", "hall:2"], 2: ["door:2", "yard:1"], 3: ["hall:1"], 4: ["yard:2"]}
    assert list_journeys(gallery) == expected
    gallery.annotate(1, name="the courier")
    assert len(gallery.forget(people=1).tracks) == 2
    gallery.link(relink=True)
    assert list_journeys(gallery) == {key: expected[key] for key in (2, 3, 4)}
    assert not [path for path in gallery.path.glob("gallery.sqlite*") if b"courier" in path.read_bytes()]
    assert index_camera(gallery, scenes, "door").forgotten == 1


def test_corrections_persist_across_relink_and_rebuild(gallery, scenes):
    assert gallery.split("hall:2") == 4
    assert gallery.merge(3, 2) == 3
    gallery.annotate(2, note="by the old id")
    index_camera(gallery, scenes, "yard")
    gallery.link(relink=True)
    gallery.rebuild(resolve_model_path("fast"))
    journeys = list_journeys(gallery)
    assert journeys[1] == ["door:1"]
    assert journeys[4] == ["hall:2"]
    assert journeys[3][:2] == ["door:2", "hall:1"]
    assert 2 not in journeys
    assert gallery.people([2])[0].note == "by the old id"
    assert gallery.split("hall:2", to=1) == 1
    with pytest.raises(InputError, match="has no person 4"):
        gallery.people([4])


def test_linking_holds_no_write_lock_and_skips_concurrently_erased_sightings(gallery, monkeypatch):
    cluster = linking.cluster_sightings

    def erase_then_cluster(*arguments):
        with ThreadPoolExecutor(1) as executor:
            executor.submit(gallery.forget, tracks="door:2").result(30)
            assert executor.submit(gallery.search, track="door:1").result(30)
        return cluster(*arguments)

    monkeypatch.setattr(linking, "cluster_sightings", erase_then_cluster)
    assert list(list_journeys(gallery).values()) == [["door:1", "hall:2"], ["hall:1"]]


def test_matches_are_graded(gallery):
    (result,) = gallery.search(draw_photo(0))
    assert [match.grade for match in result.matches] == ["likely"] * 2 + ["unlikely"] * 2
    assert result.verdict == "2 likely among 4"
    assert gallery.search(draw_photo(3))[0].verdict == "nothing likely or possible among 4"


def test_several_photos_match_better_than_their_average_in_any_order(gallery):
    def compute_similarity(photos):
        return next(match.similarity for match in gallery.search(photos, same_person=True)[0].matches if match.id == 1)

    def draw_occluded_photo(top, bottom):
        photo = draw_photo(0)
        photo.paste("grey", (0, int(top * photo.height), photo.width, int(bottom * photo.height)))
        return photo

    photos = [draw_occluded_photo(0, 0.4), draw_occluded_photo(0.6, 1)]
    assert compute_similarity(photos) > np.mean([compute_similarity([photo]) for photo in photos]) + 0.02
    assert compute_similarity(photos[::-1]) == pytest.approx(compute_similarity(photos), abs=1e-3)


def test_search_by_time_and_by_person(gallery):
    with pytest.raises(InputError, match=r"2 people are in view.*\n  --track .*door.mp4:1 .*\n  --track .*door.mp4:2"):
        gallery.search(at="door.mp4@08:30:01")
    for time in ("hall@08:31:01", "hall.mp4@0:01", "hall@2026-03-01T09:31:01+01:00"):
        best = gallery.search(at=time, choose=lambda _, boxes: 1)[0].matches[0]
        assert best.camera == "door"
        assert best.track == 1
    with pytest.raises(InputError, match="nobody is in view"):
        gallery.search(at="door@08:30:20")
    assert [match.person for match in gallery.search(person=1, top=1)[0].matches[:2]] == [1, 1]


def test_erasure_by_photo_and_by_age(gallery):
    selections = []
    assert gallery.forget(photos=draw_photo(0), confirm=selections.append) is None
    assert sorted(selections[0].grades.values()) == ["likely", "likely"]
    assert len(gallery) == 4
    assert [source.camera for source in gallery.forget(before="2026-03-01T08:31Z").sources] == ["door"]
    assert gallery.forget(before="9999d").pictures == 0
    assert len(gallery) == 2
    gallery.forget(before="1d")
    assert len(gallery) == 0


def test_people_command_lists_corrects_and_reports(command, gallery, open_page, tmp_path):
    assert (
        command("people", gallery.path, "--person", 1, "--name", INJECTION_PAYLOAD, "--note", INJECTION_PAYLOAD)[0] == 0
    )
    listing = json.loads(command("people", gallery.path, "--json", "--report", tmp_path / "p.html")[1])
    first = listing["people"][0]
    assert first["cameras"] == ["door", "hall"]
    assert first["seconds"] == pytest.approx(5.8)
    assert first["first"] == "2026-03-01T08:30:00.000+00:00"
    assert [(row["camera"], row["people"]) for row in listing["counts"]] == [("door", 2), ("hall", 2)]
    page = open_page(tmp_path / "p.html")
    assert page.locator("#person-1 h3").inner_text() == f"Person 1: {INJECTION_PAYLOAD}"
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 4
    command("people", gallery.path, "--merge", "2,3")
    assert "2 people" in command("people", gallery.path)[1]
    assert re.search(r"Tracks: 4\nPeople: 2.*Name: fast", command("info", gallery.path)[1], re.S)
    assert json.loads(command("info", "default", "--json")[1])["input"] == "192×96"
