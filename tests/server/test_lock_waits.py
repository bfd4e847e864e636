"""While another process holds a gallery's lock, the server answers and Ctrl-C stops a command."""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest
from filelock import FileLock

from reidmix import Gallery, locks
from reidmix.storage import database
from support.polling import wait_until
from support.serving import TOKEN, serve_gallery

needs_signals = pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")


@contextmanager
def hold_lock(gallery, kind):
    """`kind` is "directory" for the write lock, "EXCLUSIVE" for a SQLite writer, or "DEFERRED" for a reader."""
    if kind == "directory":
        with FileLock(gallery.path / ".lock"):
            yield
        return
    with closing(sqlite3.connect(gallery.path / "gallery.sqlite", isolation_level=None, timeout=60)) as connection:
        connection.execute(f"BEGIN {kind}")
        connection.execute("SELECT count(*) FROM sightings").fetchall()
        yield


def test_dropped_upload_does_not_block_the_server(site_gallery):
    with serve_gallery(site_gallery) as client:
        connection = socket.create_connection((client.base_url.host, client.base_url.port))
        headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 1000000"
        connection.sendall(f"POST /api/videos?name=a.mp4 HTTP/1.1\r\n{headers}\r\n\r\npartial".encode())
        wait_until(lambda: list(site_gallery.path.glob("uploads/*/*.partial")))
        with hold_lock(site_gallery, "directory"):
            connection.close()
            wait_until(lambda: not list(site_gallery.path.glob("uploads/*/*.partial")))
            assert client.get("/api/status", timeout=20).status_code == 200
        wait_until(lambda: not list(site_gallery.path.glob("uploads/*")))


# Prints a line when it first finds the lock taken.
WAITING_PROGRAM = """
import signal, sys, reidmix
from reidmix import files, locks
from reidmix.storage import database
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell job inherits SIG_IGN
files.is_aborted = locks.is_aborted = database.is_aborted = lambda _: print("waiting", flush=True)
reidmix.Gallery(sys.argv[1]).forget(tracks=1)
"""


@needs_signals
@pytest.mark.parametrize(("kind", "expected_count"), [("EXCLUSIVE", 4), ("directory", 4), ("DEFERRED", 3)])
def test_ctrl_c_ends_a_lock_wait(start, site_gallery, kind, expected_count):
    """An erasure waits for a reader only after its commit, to truncate the write-ahead log."""
    with hold_lock(site_gallery, kind):
        process, line = start(sys.executable, "-c", WAITING_PROGRAM, site_gallery.path)
        assert line == "waiting"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert len(site_gallery) == expected_count


@pytest.mark.parametrize("kind", ["directory", "EXCLUSIVE"])
def test_readers_do_not_wait_for_a_writer(client, site_gallery, kind):
    with hold_lock(site_gallery, kind):
        assert len(Gallery(site_gallery.path)) == 4
        for path in ("status", "sightings", "sightings/1/picture", "people", "counts", "videos", "jobs"):
            assert client.get(f"/api/{path}").is_success
        assert client.post("/api/search", data={"track": 1}).is_success


@pytest.mark.parametrize("kind", ["EXCLUSIVE", "DEFERRED"])
def test_waiting_writer_succeeds_once_the_lock_is_free(site_gallery, monkeypatch, kind):
    is_waiting = threading.Event()
    for module in (locks, database):
        monkeypatch.setattr(module, "is_aborted", lambda _: is_waiting.set())
    with ThreadPoolExecutor(1) as executor:
        with hold_lock(site_gallery, kind):
            erasure = executor.submit(site_gallery.forget, tracks=1)
            assert is_waiting.wait(60)
        erasure.result(60)
    assert len(site_gallery) == 3


@needs_signals
@pytest.mark.parametrize("kind", ["directory", "EXCLUSIVE"])
def test_ctrl_c_stops_a_server_that_waits_for_a_lock(start, site_gallery, kind):
    arguments = ("-m", "reidmix", "serve", site_gallery.path, "--port", "0")
    process, address = start(sys.executable, *arguments, stderr=subprocess.DEVNULL)
    base_url, _, token = address.partition("?token=")
    with httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as client:
        client.get("api/status", timeout=60)
        with hold_lock(site_gallery, kind):
            with pytest.raises(httpx.ReadTimeout):
                client.post("api/forget", json={"tracks": [1]}, timeout=1)
            assert client.get("api/health").status_code == 200
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
    assert len(site_gallery) == 4
