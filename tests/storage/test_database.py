"""Transactions keep rows, blobs and embeddings consistent, and only `storage` contains SQL."""

import ast
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from sqlalchemy import event

import reidmix
from reidmix import Gallery, InputError
from reidmix.gallery.analytics.counts import compute_counts
from reidmix.gallery.filters import resolve_filter
from reidmix.gallery.identities.people import read_people
from reidmix.storage.records import ConcurrentDeletion
from reidmix.storage.repositories import embeddings, models, people, sighting_writes, sightings, sources
from reidmix.storage.repositories.sighting_writes import SightingDraft
from support.synthetic_gallery import add_embeddings, add_video_tracks, draw_embeddings

SOURCE_ROOT = Path(reidmix.__file__).parent
SQL = re.compile(r"^\s*(SELECT|INSERT|UPDATE|DELETE|REPLACE|PRAGMA|CREATE|VACUUM|BEGIN) ")


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def draw_vectors(gallery, count, seed=0):
    return draw_embeddings(np.zeros(gallery.encoder.dim), count, 1, seed)


@pytest.fixture
def gallery(fitted, tmp_path):
    with Gallery(tmp_path / "gallery") as gallery:
        gallery.create(fitted)
        add_video_tracks(gallery, draw_vectors(gallery, 3))
        yield gallery


def test_only_storage_contains_sql():
    offenders = []
    for path in set(SOURCE_ROOT.rglob("*.py")) - set(SOURCE_ROOT.glob("storage/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            modules = (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [a.name for a in node.names]
                if isinstance(node, ast.Import)
                else []
            )
            if any(re.match(r"sqlite3|sqlalchemy|alembic|reidmix\.storage\.schema", module) for module in modules) or (
                isinstance(node, ast.Constant) and isinstance(node.value, str) and SQL.match(node.value)
            ):
                offenders.append(f"{path}:{node.lineno}")
    assert offenders == []


def test_rollback_removes_new_files_and_keeps_old_ones(gallery):
    (vector,) = draw_vectors(gallery, 1, seed=1)
    with gallery.database.read() as transaction:
        first = sightings.get_sighting(transaction, 1)
        old_blob = sightings.read_blob(transaction, first)
    blob = old_blob._replace(frame_jpeg=b"uncommitted frame")
    with pytest.raises(ZeroDivisionError), gallery.database.write() as transaction:  # noqa: PT012
        old_vector = embeddings.read_vectors(transaction, models.get_active_model(transaction), [1])[0]
        drafts = [
            SightingDraft(9, first.segments, blob, vector),
            SightingDraft(0, first.segments, blob, old_vector, first),
        ]
        sighting_writes.store_sightings(transaction, drafts)
        sighting_writes.delete_sightings(transaction, [2])
        assert vector.astype("<f2").tobytes() in read_all_bytes(gallery.path)
        raise ZeroDivisionError
    content = read_all_bytes(gallery.path)
    assert vector.astype("<f2").tobytes() not in content
    assert b"uncommitted frame" not in content
    assert sorted(path.name for path in gallery.path.glob("blobs/*/*/*")) == ["1.zip", "2.zip", "3.zip"]


KILLED_WRITER = """
import os, signal, sys, numpy, reidmix
from reidmix.storage import database
from reidmix.storage.repositories import sighting_writes, sightings
gallery, kill = reidmix.Gallery(sys.argv[1]), lambda *_: os.kill(os.getpid(), signal.SIGKILL)
with gallery.database.write() as transaction:
    first, vector = sightings.get_sighting(transaction, 1), numpy.ones(int(sys.argv[3]), numpy.float32)
    blob = sightings.read_blob(transaction, first)._replace(frame_jpeg=b"new frame")
    drafts = [sighting_writes.SightingDraft(9, first.segments, blob, vector, old) for old in (None, first)]
    sighting_writes.store_sightings(transaction, drafts)
    sighting_writes.delete_sightings(transaction, [2])
    if sys.argv[2] == "before":
        kill()
    database.reconcile_files = kill
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("point", "expected_ids", "new_frame_count"), [("before", [1, 2, 3], 0), ("after", [1, 3, 4], 2)]
)
def test_next_writer_reconciles_a_kill_around_the_commit(gallery, point, expected_ids, new_frame_count):
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, gallery.path, point, str(gallery.encoder.dim)])
    assert process.returncode == -signal.SIGKILL
    with gallery.database.write() as transaction:
        assert [sighting.id for sighting in sightings.list_after_id(transaction, 0, 9)] == expected_ids
        vectors = embeddings.read_vectors(transaction, models.get_active_model(transaction), [1, 2, 3, 4])
    assert (np.flatnonzero(vectors.any(1)) + 1).tolist() == expected_ids
    assert sorted(path.name for path in gallery.path.glob("blobs/*/*/*")) == [f"{key}.zip" for key in expected_ids]
    assert read_all_bytes(gallery.path).count(b"new frame") == new_frame_count


def test_ids_are_never_reused(gallery):
    with gallery.database.read() as transaction:
        source = sightings.get_sighting(transaction, 3).source
    last_person_id = max(person.id for person in gallery.people())
    gallery.expire(keep=timedelta(microseconds=1))
    assert add_video_tracks(gallery, draw_vectors(gallery, 1)) == [4]
    ((new_sighting,),) = (person.tracks for person in gallery.people())
    assert new_sighting.person > last_person_id
    assert new_sighting.source.id > source.id
    assert new_sighting.source.camera_id > source.camera_id


def test_reader_tells_a_concurrent_deletion_from_damage(gallery):
    with gallery.database.read() as transaction:
        first, second, _ = sightings.list_after_id(transaction, 0, 9)
        with gallery.database.write() as writer:
            sighting_writes.delete_sightings(writer, [first.id])
        with pytest.raises(ConcurrentDeletion):
            sightings.read_blob(transaction, first)
        os.truncate(sightings.get_blob_path(transaction, second), 100)
        with pytest.raises(InputError, match=r"2\.zip: is missing or damaged.*forget --track 2"):
            sightings.read_blob(transaction, second)
    gallery.forget(tracks=2)
    assert len(gallery) == 1


def test_missing_embeddings_are_named_and_can_be_rebuilt(gallery, fitted):
    shutil.rmtree(gallery.path / "embeddings")
    with pytest.raises(InputError, match=r"0\.vectors: is missing or truncated.*--rebuild"):
        gallery.search(track=1)
    gallery.rebuild(fitted)
    assert len(gallery.search(track=1)[0].matches) == 2


def test_erased_names_leave_no_copy_in_the_database(gallery):
    """Enough rows are added and changed for SQLite to rebalance its pages, which is what leaves copies."""
    sighting_ids, rng = add_embeddings(gallery, draw_vectors(gallery, 300)), np.random.default_rng(0)
    with gallery.database.write() as transaction:
        person_ids = [people.insert_person(transaction) for _ in sighting_ids]
        people.set_memberships(
            transaction, [people.Membership(*pair, 1) for pair in zip(sighting_ids, person_ids, strict=True)]
        )
        for person_id in rng.permutation(person_ids * 3).tolist():
            people.set_notes(transaction, person_id, people.Notes(f"name-{person_id}-", "n" * rng.integers(300)))
    gallery.forget(tracks=sighting_ids[::2])
    names = set(re.findall(rb"name-(\d+)-", read_all_bytes(gallery.path)))
    assert sorted(map(int, names)) == person_ids[1::2]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize(("mode", "directory_mode"), [(0o600, 0o700), (0o660, 0o770)])
def test_new_files_get_the_permissions_of_the_database(gallery, mode, directory_mode):
    gallery.database.file.chmod(mode)
    add_embeddings(gallery, draw_vectors(gallery, 1), camera="new")
    (blob_path,) = gallery.path.glob("blobs/2/*/*")
    assert stat.S_IMODE(blob_path.stat().st_mode) == mode
    assert stat.S_IMODE(blob_path.parent.stat().st_mode) == directory_mode


def test_frequent_queries_scan_no_large_table(gallery, sites, tmp_path):
    """Their cost must not grow with the gallery. SQLite's plans do not depend on the number of rows here."""
    start, statements = datetime.fromisoformat("2026-03-01T08:00Z"), []
    add_video_tracks(gallery, draw_vectors(gallery, 3), camera="door", start=start)
    gallery.link()
    gallery.search(track=1)
    event.listen(gallery.database._engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2:]))
    for _ in range(2):
        gallery.index(next(sites[3].rglob("*.jpg")), camera="hall", start=start)
    gallery.annotate(gallery.merge(*(person.id for person in gallery.people([1, 2]))), name="courier")
    gallery.reject(gallery.search(person=1, cameras="door", since=start)[0].matches[-1].id, gallery.split(3))
    with gallery.database.read() as transaction:
        sighting_filter = resolve_filter(transaction, "door", "2026-03-01", "2026-03-01")
        _, key = sightings.list_page(transaction, sighting_filter, None, 1)
        sightings.list_page(transaction, resolve_filter(transaction), key, 1)
        sightings.count_sightings(transaction, sighting_filter)
        compute_counts(transaction, sighting_filter)
        read_people(transaction, people.list_person_ids(transaction, 100, 10))
        sightings.summarize_sources(transaction, [video.id for video in sources.list_video_page(transaction, None, 10)])
    gallery.forget(tracks=4)
    gallery.expire(keep="1d")

    large_tables, scans = "sightings|segments|sources|people|tombstones|file_signatures|hourly_counts|rejections", set()
    with gallery.database._engine.connect() as connection:
        for statement, parameters, _, is_many in list(statements):
            plan = connection.exec_driver_sql(
                f"EXPLAIN QUERY PLAN {statement}", parameters[0] if is_many else parameters
            )
            if any(re.match(rf"SCAN ({large_tables})\b", row[-1]) for row in plan):
                scans.add(" ".join(statement.split()))
    assert len(statements) > 200
    # What is left loads the index, which a gallery this small does after any change, or stops at its LIMIT.
    assert [text for text in scans if not re.search("sightings.sort_key|(retention_time|id DESC) LIMIT", text)] == []
