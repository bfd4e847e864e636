"""An erasure is audited, and repeating it finishes an interrupted one."""

import json
import os
import signal
import subprocess
import sys

import pytest

from reidmix import InputError
from reidmix.gallery.erasure import execution
from reidmix.storage.database import Database
from support.galleries import list_sighting_ids, list_unfinished_erasures, read_audit_entries
from support.synthetic_gallery import add_embeddings
from support.three_cameras import draw_photo

# In `site_gallery`, sightings 1 and 2 are of the door at 08:30, and 3 and 4 of the hall at 08:31. 1 and 4 are person 1.


def test_interrupt_advises_repeating_the_command(command, site_gallery, monkeypatch, request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    monkeypatch.setattr(execution, "_finish_erasures", lambda *_: signal.raise_signal(signal.SIGINT))
    assert "repeat the command" in command("forget", site_gallery.path, "--track", 1, "--yes")[2]


def test_every_interface_is_audited(command, client, site_gallery):
    site_gallery.forget(tracks=1)
    command("forget", site_gallery.path, "--track", 2, "--yes")
    client.post("/api/forget", json={"tracks": [3]})
    assert [(e["client"], e["action"], e.get("sightings")) for e in read_audit_entries(site_gallery)] == [
        entry
        for sighting_id, name in enumerate(["python", "command line", "127.0.0.1"], 1)
        for entry in [(name, "forget", [sighting_id]), (name, "forget finished", None)]
    ]


def test_nothing_is_deleted_without_an_audit_entry(site_gallery):
    (site_gallery.path / "audit.log").mkdir()
    with pytest.raises(InputError, match=r"audit\.log.*nothing was deleted"):
        site_gallery.forget(people=1)
    assert len(site_gallery) == 4


def test_audit_entry_follows_a_truncated_line(site_gallery):
    (site_gallery.path / "audit.log").write_text('{"time": "2026-')
    site_gallery.forget(tracks=1)
    assert json.loads((site_gallery.path / "audit.log").read_text().splitlines()[1])["sightings"] == [1]


KILLED_ERASURE = """
import os, signal, sys, reidmix
from reidmix.storage.database import Database
from reidmix.storage.repositories import state
owner = {"log_changes": state, "truncate_log": Database}[sys.argv[2]]
setattr(owner, sys.argv[2], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
reidmix.Gallery(sys.argv[1]).forget(people=1)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("killing_function", ["log_changes", "truncate_log"], ids=["before commit", "after commit"])
def test_killed_erasure_is_finished_by_repeating_it(command, site_gallery, killing_function):
    site_gallery.split(4)
    assert subprocess.run([sys.executable, "-c", KILLED_ERASURE, site_gallery.path, killing_function]).returncode == (
        -signal.SIGKILL
    )
    assert read_audit_entries(site_gallery)[0]["people"] == [1]
    status, output, _ = command("forget", site_gallery.path, "--person", 1, "--yes")
    assert status == 0
    assert "--track 4" in output
    assert list_sighting_ids(site_gallery) == [2, 3, 4]
    assert list_unfinished_erasures(site_gallery) == []


@pytest.mark.parametrize(
    "request_keywords",
    [
        {"people": 1},
        {"tracks": "door:1"},
        {"tracks": 1},
        {"sources": "door.mp4"},
        {"cameras": "door"},
        {"cameras": "door", "before": "1d"},
        {"before": "1d"},
        {"photos": draw_photo(0)},
    ],
)
def test_failed_erasure_is_finished_by_repeating_it(site_gallery, monkeypatch, request_keywords):
    with monkeypatch.context() as patch:
        patch.setattr(Database, "truncate_log", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            site_gallery.forget(**request_keywords)
    assert site_gallery.forget(**request_keywords).is_resumed
    assert list_unfinished_erasures(site_gallery) == []


def test_resumed_erasure_by_photo_only_offers_new_matches(site_gallery, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_finish_job", lambda *_: None)
        site_gallery.forget(photos=draw_photo(0))
    new_ids = add_embeddings(site_gallery, site_gallery.encoder.embed(draw_photo(0)))
    assert [match.sighting.id for match in site_gallery.forget(photos=draw_photo(0)).remaining] == new_ids
    assert list_sighting_ids(site_gallery) == [2, 3, *new_ids]


def test_interrupted_erasure_does_not_suppress_the_error_for_another_id(site_gallery, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_finish_job", lambda *_: None)
        site_gallery.forget(people=1)
    with pytest.raises(InputError, match="has no person 99"):
        site_gallery.forget(people=99)


@pytest.mark.parametrize("arguments", [["info"], ["people"], ["link"], ["search", "--track", 2]])
def test_other_commands_finish_an_interrupted_erasure(command, site_gallery, monkeypatch, arguments):
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_finish_erasures", lambda *_: None)
        site_gallery.forget(tracks=1)
    assert list_sighting_ids(site_gallery) == [1, 2, 3, 4]
    assert "finishing an erasure that was interrupted" in command(arguments[0], site_gallery.path, *arguments[1:])[2]
    assert list_sighting_ids(site_gallery) == [2, 3, 4]
