"""An erasure selects the likely matches, and reports the sightings that may show the same person."""

import io
import sys

import pytest

from reidmix.gallery.erasure import planning
from support.galleries import list_sighting_ids
from support.synthetic_gallery import add_embeddings, add_possible_match, add_video_tracks, draw_embeddings
from support.three_cameras import draw_photo

# In `site_gallery`, sightings 1 and 2 are of the door at 08:30, and 3 and 4 of the hall at 08:31. 1 and 4 are person 1.


def test_photo_erases_every_likely_match(site_gallery, monkeypatch):
    monkeypatch.setattr(
        "reidmix.gallery.search.vector_index.MAX_EXACT_ROWS", 1000
    )  # a shortlist must not bound the erasure
    add_embeddings(site_gallery, draw_embeddings(site_gallery.encoder.embed(draw_photo(0))[0], 1494, noise=0.3))
    site_gallery.forget(photos=draw_photo(0))
    assert list_sighting_ids(site_gallery) == [2, 3]


@pytest.fixture
def possible_id(site_gallery):
    return add_possible_match(site_gallery, draw_photo(3), draw_photo(2))[1]


def test_photo_keeps_and_names_a_possible_match(site_gallery, possible_id):
    selection = site_gallery.forget(photos=draw_photo(3))
    assert list_sighting_ids(site_gallery) == [1, 2, 3, 4, possible_id]
    assert possible_id in [match.sighting.id for match in selection.remaining]


def test_photo_erases_a_possible_match_that_the_user_selects(site_gallery, possible_id):
    site_gallery.forget(photos=draw_photo(3), tracks=possible_id)
    assert list_sighting_ids(site_gallery) == [1, 2, 3, 4]


def test_command_names_the_remaining_sightings_of_a_split_person(command, site_gallery):
    site_gallery.split(4)
    _, output, _ = command("forget", site_gallery.path, "--person", 1, "--yes")
    assert [line.split()[1] for line in output.splitlines() if line.startswith("  --track")] == ["4"]
    assert list_sighting_ids(site_gallery) == [2, 3, 4]


@pytest.mark.parametrize(
    ("answers", "expected_ids"),
    [("4\ny\n", [2, 3]), ("likely\ny\n", [2, 3]), ("\ny\n", [2, 3, 4]), ("3\n\ny\n", [2, 3, 4]), ("", [1, 2, 3, 4])],
)
def test_command_offers_the_remaining_sightings(command, site_gallery, monkeypatch, answers, expected_ids):
    site_gallery.split(4)
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO(answers))
    terminal.isatty = lambda: True
    command("forget", site_gallery.path, "--person", 1)
    assert list_sighting_ids(site_gallery) == expected_ids


def test_lookalike_in_the_same_frames_is_offered_only_as_possible(site_gallery):
    (vector,) = site_gallery.encoder.embed(draw_photo(3))
    add_video_tracks(site_gallery, [vector, vector])
    add_video_tracks(site_gallery, [vector])
    person_id = site_gallery.split(5)
    grades = {match.sighting.id: match.grade for match in site_gallery.forget(people=person_id).remaining}
    assert grades == {6: "possible", 7: "likely"}


def test_repeated_erasure_names_what_still_remains(command, site_gallery):
    site_gallery.split(4)
    site_gallery.forget(people=1)
    output = command("forget", site_gallery.path, "--person", 1, "--yes")[1]
    assert "Nothing was erased" in output
    assert f"reidmix forget {site_gallery.path} --track 4" in output


def test_photo_names_the_stored_person_of_a_possible_match(site_gallery, possible_id):
    site_gallery.split([possible_id, 3])
    assert 3 in [match.sighting.id for match in site_gallery.forget(photos=draw_photo(3), dry_run=True).remaining]


def test_rejected_sighting_is_not_offered(site_gallery):
    site_gallery.reject(4, 1)
    assert site_gallery.forget(people=1).remaining == []


def list_remaining_ids(selection):
    return [match.sighting.id for match in selection.remaining]


def test_repeated_erasure_by_photo_names_what_the_first_one_kept(site_gallery, monkeypatch):
    add_embeddings(site_gallery, site_gallery.encoder.embed(draw_photo(3)))
    with monkeypatch.context() as patch:  # sighting 2 matches the erased sighting, and not the photo
        patch.setattr(planning, "_search_same_person", lambda *_: {2: 0.9})
        assert list_remaining_ids(site_gallery.forget(photos=draw_photo(3))) == [2]
    for _ in range(2):
        repeated = site_gallery.forget(photos=draw_photo(3))
        assert list_remaining_ids(repeated) == [2]
        assert not repeated.is_resumed
    site_gallery.forget(tracks=2)
    assert list_remaining_ids(site_gallery.forget(photos=draw_photo(3))) == []


def test_photo_without_a_likely_match_names_the_person_of_its_best_possible_match(site_gallery, monkeypatch):
    likely_id, possible_id = add_possible_match(site_gallery, draw_photo(3), draw_photo(2))
    site_gallery.forget(tracks=likely_id)
    monkeypatch.setattr(planning, "_find_possible_matches", lambda *_: [{possible_id: 0.3}])
    site_gallery.link()
    site_gallery.split([possible_id, 2])
    selection = site_gallery.forget(photos=draw_photo(3))
    assert selection.is_empty
    assert {match.sighting.id: match.probability for match in selection.remaining} == {possible_id: 0.3, 2: 0.3}
