"""Galleries of earlier formats open whole.

`released/2/gallery` and `released/2/erased-gallery` have format 1. Version 0.5.0 wrote `released/3/gallery`, of format
2, with the answers in `expected.json`. In the last two, door:3, yard.mp4 and crop1.png of `released/3/footage` are
erased.
"""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from safetensors.numpy import load_file
from sqlalchemy import NullPool, create_engine

import reidmix
from reidmix import Gallery, InputError
from reidmix.gallery.analytics.counts import compute_counts, list_hourly_counts
from reidmix.models.header import read_header, resolve_model_path
from reidmix.storage import creation, migrations, schema
from reidmix.storage.migrations import legacy_import, legacy_models
from reidmix.storage.records import SightingFilter
from reidmix.storage.repositories import jobs, owned_files
from support.galleries import query_column
from support.synthetic_video import make_person_crop

RELEASED = Path(__file__).parents[1] / "released"
FOOTAGE = RELEASED / "3/footage"
EXPECTED = json.loads((RELEASED / "3/expected.json").read_text())


@pytest.fixture(autouse=True)
def _backbone(monkeypatch):
    monkeypatch.setenv("REIDMIX_HOME", str(RELEASED / "1"))


@pytest.fixture
def directory(tmp_path):
    """A copy of the gallery of format 2."""
    return shutil.copytree(RELEASED / "3/gallery", tmp_path / "gallery")


def run_sql(directory, script):
    with closing(sqlite3.connect(directory / "gallery.sqlite")) as connection:
        connection.executescript(script)


def assert_contains(actual, expected):
    """Assert that `actual` has every field of `expected`, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == (pytest.approx(expected, abs=1e-3) if isinstance(expected, float) else expected)


def assert_people_are_kept(directory):
    with Gallery(directory, precision="fp32") as gallery:
        assert_contains([person.as_dict() for person in gallery.people()], EXPECTED["people"])


def test_format_2_keeps_people_names_and_corrections(directory):
    assert_people_are_kept(directory)
    with Gallery(directory, precision="fp32") as gallery:
        kept_id, merged_id = EXPECTED["merged"]
        (courier,) = gallery.people([merged_id])
        assert courier.id == kept_id
        assert courier.name == "courier"
        gallery.link(relink=True)
        assert [sighting.id for sighting in gallery.people([kept_id])[0].tracks] == [1, 6]


def test_format_2_keeps_embeddings_crops_and_rejections(directory):
    with Gallery(directory, precision="fp32") as gallery:
        (result,) = gallery.search(make_person_crop(0), top=20)
        fields = ("id", "similarity", "frame", "box", "time", "camera", "path")
        expected = {match["id"]: {key: match[key] for key in fields} for match in EXPECTED["photo"]["matches"]}
        assert_contains({match.id: match.as_dict() for match in result.matches}, expected)
        with closing(sqlite3.connect(f"{RELEASED.as_uri()}/3/gallery/gallery.sqlite?mode=ro", uri=True)) as old:
            for match in result.matches:
                rows = old.execute("SELECT picture FROM crops WHERE item = ? ORDER BY frame", [match.id])
                assert match.pictures == [jpeg for (jpeg,) in rows]
            ((live_id, frame_jpeg),) = old.execute("SELECT * FROM scenes")
        (live,) = (match.sighting for match in result.matches if match.id == live_id)
        assert gallery.create_renderer(blur=False).render_sighting(live).frame == frame_jpeg

        person_id = int(EXPECTED["person"]["query"].removeprefix("person "))
        match_ids = {match.id for match in gallery.search(person=person_id, top=20)[0].matches}
        assert match_ids == {match["id"] for match in EXPECTED["person"]["matches"]}
        assert 7 in expected.keys() - match_ids  # the rejected sighting


def test_format_2_gets_its_derived_totals(directory):
    with Gallery(directory) as gallery, gallery.database.read() as transaction:
        counts = compute_counts(transaction, SightingFilter())
        assert counts["counts"] == list_hourly_counts(s for person in gallery.people() for s in person.tracks)
    assert [row["hour"] for row in counts["counts"] if row["camera"] == "door"] == [
        "2026-03-01T08:00:00+05:30",
        "2026-03-01T09:00:00+05:30",
    ]
    assert counts["stays"] == sorted(person["seconds"] for person in EXPECTED["people"])


def test_ids_of_deleted_rows_are_not_reused(directory):
    run_sql(directory, "UPDATE state SET last_item = 40")
    with Gallery(directory) as gallery:
        assert gallery.split(1) == EXPECTED["last_person"] + 1
        gallery.index(FOOTAGE / "crop1.png", restore=True)
        assert gallery.search(FOOTAGE / "crop1.png", top=1)[0].matches[0].id == 41


@pytest.mark.parametrize("name", ["2/erased-gallery", "3/gallery"])
def test_erased_footage_stays_out(name, tmp_path):
    renumbered = tmp_path / "door.txt"
    rows = (line.split(",") for line in (FOOTAGE / "door.txt").read_text().splitlines(keepends=True))
    renumbered.write_text("".join(",".join([frame, str(4 - int(track)), *rest]) for frame, track, *rest in rows))
    with Gallery(shutil.copytree(RELEASED / name, tmp_path / "gallery")) as gallery:
        sighting_count = len(gallery)
        for boxes in (FOOTAGE / "door.txt", renumbered):
            outcome = gallery.index(FOOTAGE / "door.mp4", boxes=boxes)
            assert outcome.forgotten == 1
            assert outcome.known == 2
        assert gallery.index(FOOTAGE / "yard.mp4", boxes=FOOTAGE / "yard.txt").forgotten == 1
        assert gallery.index(FOOTAGE / "crop1.png").forgotten == 1
        assert len(gallery) == sighting_count
        assert gallery.index(FOOTAGE / "door.mp4", boxes=FOOTAGE / "door.txt", restore=True).added == 1
        assert gallery.index(FOOTAGE / "yard.mp4", boxes=FOOTAGE / "yard.txt", restore=True).added == 1


def test_format_2_keeps_the_paths_of_copies(directory):
    with Gallery(directory) as gallery:
        assert [source.path.name for source in gallery.forget("/tmp/footage/copy0.png").sources] == ["crop0.png"]


def test_format_1_can_be_searched_and_rebuilt(tmp_path):
    with Gallery(shutil.copytree(RELEASED / "2/gallery", tmp_path / "g"), precision="fp32") as gallery:
        matches = gallery.search(make_person_crop(1), since="2026-03-01T08:00Z")[0].matches
        assert [(match.track, match.camera, len(match.pictures)) for match in matches] == [
            (2, "door", 3),
            (1, "door", 3),
        ]
        assert matches[0].threshold < matches[0].similarity
        gallery.rebuild(RELEASED / "1/moda")
        assert [match.track for match in gallery.search(make_person_crop(0))[0].matches] == [1, 2]
    assert len(list(gallery.path.glob("model-*"))) == 1


def test_queued_upload_becomes_a_job_and_unfinished_erasure_stays_unfinished(directory):
    (upload := directory / "uploads/abc").mkdir(parents=True)
    shutil.copy(FOOTAGE / "hall.mp4", upload)
    (upload / ".options.json").write_text('{"camera": "lobby"}')
    run_sql(directory, "INSERT INTO files VALUES ('uploads/abc'); INSERT INTO chores VALUES ('erasure KEY [[5, 0.4]]')")
    (directory / "audit.log").write_text('{"request": "OLD", "probabilities": [[6, 0.3]]}\n{"probabilities": [[')
    with Gallery(directory) as gallery, gallery.database.read() as transaction:
        upload_job, erasure_job = jobs.list_unfinished_jobs(transaction, list(jobs.JobKind))
        assert upload_job.parameters == {"directory": "abc", "name": "hall.mp4", "options": {"camera": "lobby"}}
        assert owned_files.list_names(transaction, "uploads/") == ["uploads/abc"]
        assert erasure_job.parameters["remaining"] == [[5, 0.4]]
        assert jobs.list_jobs_by_key(transaction, "OLD")[0].parameters["remaining"] == [[6, 0.3]]


def assert_schema_is_current(directory):
    assert reidmix.info(directory)["format"] == 4
    with create_engine(f"sqlite:///{directory}/gallery.sqlite", poolclass=NullPool).connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == "4"
        differences = compare_metadata(context, schema.metadata)
        assert [item for item in differences if "alembic_version" not in str(item)] == []
        assert connection.exec_driver_sql("PRAGMA foreign_key_check").all() == []


def test_migrated_schema_equals_the_declared_one(directory):
    assert_schema_is_current(directory)


def test_no_crop_stays_in_the_database(directory):
    assert b"JFIF" in (directory / "gallery.sqlite").read_bytes()
    reidmix.info(directory)
    assert b"JFIF" not in (directory / "gallery.sqlite").read_bytes()


def test_erasure_after_a_migration_leaves_no_path(directory):
    with Gallery(directory) as gallery:
        gallery.forget(cameras="hall")
    content = (directory / "gallery.sqlite").read_bytes()
    assert b"hall" not in content
    assert b"door.mp4" in content


KILLED_MIGRATION = """
import os, signal, sys, reidmix
from pathlib import Path
from reidmix.storage import migrations
from reidmix.storage.migrations.legacy_import import LegacyImporter
owner, name = {"importer": LegacyImporter, "path": Path}[sys.argv[2]], sys.argv[3]
original = getattr(owner, name)
def call_and_die(*arguments):
    if sys.argv[4] == "after":
        original(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)
setattr(owner, name, call_and_die)
reidmix.info(sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("point", ["importer _import_item after", "path replace before", "path replace after"])
def test_killed_migration_leaves_a_complete_gallery(directory, point):
    old_content = (directory / "gallery.sqlite").read_bytes()
    process = subprocess.run([sys.executable, "-c", KILLED_MIGRATION, directory, *point.split()])
    assert process.returncode == -signal.SIGKILL
    assert ((directory / "gallery.sqlite").read_bytes() == old_content) == (point != "path replace after")
    assert_people_are_kept(directory)
    assert len(list(directory.glob("blobs/*/*/*"))) == len(Gallery(directory)) == 8


@pytest.fixture
def format_3_directory(directory, monkeypatch):
    """The gallery of format 2, migrated as far as format 3."""
    with monkeypatch.context() as patch:
        for module in (migrations, creation):
            patch.setattr(module, "FORMAT", 3)
        migrations.migrate_gallery(directory)
    run_sql(directory, "UPDATE sources SET detector = CASE id WHEN 1 THEN 'default' WHEN 2 THEN 'tiny.xml' END")
    return directory


KILLED_UPGRADE = """
import os, signal, sys, reidmix
from alembic import op
op.create_table = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)  # after the columns were added
reidmix.info(sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_format_3_is_migrated_in_one_transaction(format_3_directory):
    directory = format_3_directory
    assert subprocess.run([sys.executable, "-c", KILLED_UPGRADE, directory]).returncode == -signal.SIGKILL
    with closing(sqlite3.connect(directory / "gallery.sqlite")) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (3,)
        assert "frame_width" not in {row[1] for row in connection.execute("PRAGMA table_info(sources)")}
    assert_people_are_kept(directory)
    assert_schema_is_current(directory)
    choices = query_column(Gallery(directory), "SELECT detector_choice FROM sources ORDER BY id LIMIT 3")
    assert choices == ["default", "named", None]


def test_failed_migration_removes_its_output(directory, monkeypatch):
    names, old_content = {path.name for path in directory.iterdir()}, (directory / "gallery.sqlite").read_bytes()
    monkeypatch.setattr(legacy_import.LegacyImporter, "_import_state", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        reidmix.info(directory)
    assert {path.name for path in directory.iterdir()} == names | {".lock"}
    assert (directory / "gallery.sqlite").read_bytes() == old_content


def test_concurrent_migrations_agree(directory):
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(lambda _: reidmix.info(directory)["sightings"], range(3))) == [8] * 3


def test_migration_keeps_a_directory_that_the_user_made(directory):
    (directory / "embeddings").mkdir()
    (directory / "embeddings/mine.npy").write_text("mine")
    with pytest.raises(InputError, match="embeddings: format 4 needs this name"):
        reidmix.info(directory)
    assert (directory / "embeddings/mine.npy").read_text() == "mine"


def test_read_only_gallery_of_an_earlier_format_is_refused_unchanged(directory, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InputError, match="has format 2 and is read-only"):
        reidmix.info(directory)
    assert (directory / "gallery.sqlite").read_bytes() == (RELEASED / "3/gallery/gallery.sqlite").read_bytes()


def test_earlier_bundled_model_gets_its_probes_and_keeps_its_name(directory, monkeypatch):
    (old_file,) = directory.glob("*.safetensors")
    monkeypatch.setitem(legacy_models.BUNDLED_NAMES, old_file.name, "fast")
    with Gallery(directory) as gallery:
        gallery.create("fast")
        gallery.create(RELEASED / "2/tuned")
        with pytest.raises(InputError, match="another model than default"):
            gallery.create("default")
    assert reidmix.info(directory)["model"]["name"] == "fast, of an earlier release"
    (new_file,) = set(directory.glob("*.safetensors")) - {old_file}
    assert read_header(new_file).probes.matrix.shape == read_header(resolve_model_path("fast")).probes.matrix.shape
    assert {k: v.tobytes() for k, v in load_file(new_file).items()} == {
        k: v.tobytes() for k, v in load_file(old_file).items()
    }
