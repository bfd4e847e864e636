"""An export holds a person's own, confirmed and likely sightings, and only a user verifies a sighting."""

import csv
import io
import zipfile
from datetime import datetime, timedelta

import numpy as np
import pytest

from reidmix import InputError
from reidmix.data.reading import read_dataset
from reidmix.gallery.identities import pseudo_labels
from reidmix.storage import schema
from support.serving import serve_gallery
from support.synthetic_gallery import add_embeddings, add_possible_match, add_video_tracks, draw_embeddings
from support.three_cameras import draw_photo

# In `site_gallery`, person 1 has sightings 1 and 4, person 2 has sighting 2, and person 3 has sighting 3.


def read_export_rows(directory):
    return list(csv.DictReader(io.StringIO((directory / "sightings.csv").read_text("utf-8-sig"))))


def get_verified_ids(gallery):
    return sorted(sighting.id for person in gallery.people() for sighting in person.tracks if sighting.is_verified)


def set_confidence(gallery, sighting_ids, confidence):
    with gallery.database.write() as transaction:
        statement = schema.sightings.update().where(schema.sightings.c.id.in_(sighting_ids))
        transaction.execute(statement.values(confidence=confidence))


@pytest.fixture
def frequent_visitor_gallery(site_gallery):
    """`draw_photo(3)` matches 150 sightings."""
    add_embeddings(site_gallery, draw_embeddings(site_gallery.encoder.embed(draw_photo(3))[0], 150, noise=0.2))
    return site_gallery


def test_export_holds_every_likely_match_whatever_top_is(frequent_visitor_gallery, tmp_path):
    (result,) = frequent_visitor_gallery.search(draw_photo(3), top=2, clips=tmp_path / "clips")
    assert len(read_export_rows(tmp_path / "clips")) == 150
    assert len(result.matches) == 2


def test_api_export_holds_every_likely_match(frequent_visitor_gallery):
    with serve_gallery(frequent_visitor_gallery) as client:
        archive = zipfile.ZipFile(io.BytesIO(client.post("/api/handover", data={"track": 5, "top": 2}).content))
    assert len(archive.read("journey/sightings.csv").splitlines()) == 1 + 150


def test_export_holds_a_possible_match_only_if_it_is_confirmed(site_gallery, tmp_path):
    likely_id, possible_id = add_possible_match(site_gallery, draw_photo(3), draw_photo(2))
    site_gallery.search(draw_photo(3), clips=tmp_path / "default")
    site_gallery.search(draw_photo(3), confirmed=[possible_id], clips=tmp_path / "confirmed")
    assert [row["path"] for row in read_export_rows(tmp_path / "default")] == [f"{likely_id}.jpg"]
    assert {row["path"]: row["confirmed"] for row in read_export_rows(tmp_path / "confirmed")}[
        f"{possible_id}.jpg"
    ] == "True"


def test_export_holds_own_sightings_of_any_confidence(site_gallery, tmp_path):
    site_gallery.link()
    set_confidence(site_gallery, [4], 0.1)
    site_gallery.search(person=1, clips=tmp_path / "clips")
    assert [row["camera"] for row in read_export_rows(tmp_path / "clips")] == ["door", "hall"]


def test_simultaneous_lookalike_is_likely_only_if_confirmed(site_gallery):
    add_video_tracks(site_gallery, site_gallery.encoder.embed([draw_photo(3)] * 2))
    assert 6 not in [match.id for match in site_gallery.search(track=5, top=None)[0].matches]
    assert 6 in [match.id for match in site_gallery.search(track=5, top=None, confirmed=[6])[0].matches]


def test_duplicate_track_on_the_querys_box_stays_likely(site_gallery):
    add_video_tracks(site_gallery, site_gallery.encoder.embed([draw_photo(3)] * 2), spacing=1)
    assert 6 in [match.id for match in site_gallery.search(track=5, top=None)[0].matches]


def test_exported_clip_is_inside_the_time_filter(site_gallery, tmp_path):
    since = site_gallery.people()[0].tracks[0].start + timedelta(seconds=0.2)
    until = since + timedelta(seconds=0.5)
    site_gallery.search(person=1, since=since, until=until, clips=tmp_path / "clips")
    (row,) = read_export_rows(tmp_path / "clips")
    assert since <= datetime.fromisoformat(row["clip_start"]) < datetime.fromisoformat(row["clip_end"]) <= until


def test_python_export_is_audited(site_gallery, tmp_path):
    site_gallery.search(person=1, clips=tmp_path / "clips")
    assert '"action": "export", "sightings": [1, 4]' in (site_gallery.path / "audit.log").read_text()


def test_export_of_several_people_is_refused(site_gallery):
    draw_photo(0).save(content := io.BytesIO(), "PNG")
    with serve_gallery(site_gallery) as client:
        response = client.post("/api/handover", files=[("image", content.getvalue())] * 2)
    assert "same_person" in response.json()["detail"]


def test_failed_export_leaves_no_page_that_lists_other_clips(site_gallery, tmp_path, monkeypatch):
    site_gallery.search(person=1, clips=(directory := tmp_path / "clips"))

    def raise_input_error(*_):
        raise InputError("unreadable")

    monkeypatch.setattr("reidmix.gallery.export.clips.ClipRenderer.render_sighting", raise_input_error)
    with pytest.raises(InputError, match="unreadable"):
        site_gallery.search(person=2, clips=directory)
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("query", [{"track": 1}, {"person": 1}], ids=str)
def test_confirmed_match_is_confirmed_in_later_searches(site_gallery, query):
    site_gallery.split(3, to=1)
    (result,) = site_gallery.search(**query, top=1)
    assert [(match.id, match.probability) for match in result.matches if match.confirmed] == [(3, 1)]


def test_confirmed_match_is_labelled_in_the_table_and_the_export(command, site_gallery, open_page, tmp_path):
    site_gallery.split(3, to=1)
    table = command("search", site_gallery.path, "--track", 1, "--report", tmp_path / "report.html")[1]
    assert [line.split()[0] for line in table.splitlines() if "hall.mp4" in line] == ["confirmed", "likely"]
    assert open_page(tmp_path / "report.html").locator(".grade").first.inner_text() == "confirmed"
    site_gallery.search(track=1, clips=tmp_path / "clips")
    page = (tmp_path / "clips/index.html").read_text()
    assert [page.count(f">{label}") for label in ("searched for<", "confirmed<", "likely,")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("correct", "expected_ids"),
    [
        pytest.param(lambda gallery: gallery.annotate(1, name="courier"), [], id="name"),
        pytest.param(lambda gallery: gallery.split(4), [], id="split"),
        pytest.param(lambda gallery: gallery.reject(4, 1), [], id="reject own"),
        pytest.param(lambda gallery: gallery.reject(3, 1), [], id="reject other"),
        pytest.param(lambda gallery: gallery.split(3, to=1), [3], id="confirm"),
        pytest.param(lambda gallery: gallery.merge(1, 3), [3], id="merge"),
        pytest.param(lambda gallery: (gallery.split(4, to=1), gallery.split(1)), [4], id="confirm, split another"),
        pytest.param(lambda gallery: (gallery.split(4, to=1), gallery.split(4)), [], id="confirm, split it"),
        pytest.param(lambda gallery: (gallery.split(4, to=1), gallery.annotate(1, note="a")), [4], id="confirm, note"),
    ],
)
def test_only_a_users_confirmation_verifies_a_sighting(site_gallery, correct, expected_ids):
    correct(site_gallery)
    site_gallery.link(relink=True)
    assert get_verified_ids(site_gallery) == expected_ids


def test_pinned_sighting_keeps_its_confidence_and_is_no_label(site_gallery):
    site_gallery.link()
    set_confidence(site_gallery, [1, 2, 3, 4], 0.6)
    site_gallery.merge(1, 2)
    site_gallery.annotate(3, name="courier")
    labelled_crops = [sample.path for sample in read_dataset(site_gallery.path).samples if sample.person]
    assert {path.parent.stem for path in labelled_crops} == {"2"}


def test_adapting_fixes_only_verified_sightings(site_gallery, monkeypatch):
    site_gallery.annotate(1, name="courier")
    site_gallery.split(2, to=3)
    fixed_ids, link = [], pseudo_labels._link_sample
    monkeypatch.setattr(
        pseudo_labels,
        "_link_sample",
        lambda table, vectors, known, *rest: (
            fixed_ids.extend(table["id"][known >= 0]) or link(table, vectors, known, *rest)
        ),
    )
    pseudo_labels.sample_site(site_gallery.database, site_gallery.encoder, deadline=np.inf)
    assert fixed_ids == [2]
