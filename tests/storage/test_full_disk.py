"""Erasure and retention on a real file system that is completely full."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pytest

from reidmix import Gallery
from support.synthetic_gallery import add_video_tracks, draw_embeddings

# It runs in its own mount namespace, on a small tmpfs.
PROGRAM = """
import contextlib, json, shutil, subprocess, sys
from pathlib import Path
import numpy, reidmix
original, disk = map(Path, sys.argv[1:3])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", disk], check=True)
directory = shutil.copytree(original, disk / "gallery")
def fill_disk():
    with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert shutil.disk_usage(disk).free == 0
fill_disk()
with reidmix.Gallery(directory) as gallery:
    len(gallery)
    fill_disk()
    try:
        gallery.index(sys.argv[4])
        error = ""
    except (reidmix.InputError, OSError) as caught:
        error = str(caught)
    exec(sys.argv[3])
    for sighting_id in (308, 309, 310):  # the reserve serves more than once
        fill_disk()
        gallery.forget(tracks=sighting_id)
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    stored = [bytes.fromhex(vector) in content for vector in json.load(sys.stdin)]
    audit_log = (directory / "audit.log").read_text()
    print(json.dumps({"error": error, "count": len(gallery), "stored": stored, "audit": audit_log}))
"""


@pytest.mark.parametrize(
    ("statement", "action"),
    [
        ("gallery.forget(people={person_id})", "forget finished"),
        ("gallery.forget(cameras='old')", "forget finished"),
        ("gallery.expire(keep='30d')", "expire"),
    ],
)
def test_deletion_works_on_a_full_disk(fitted, sites, tmp_path, statement, action):
    namespace = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs Linux user namespaces")
    with Gallery(tmp_path / "original") as gallery:
        gallery.create(fitted)
        vectors = draw_embeddings(np.zeros(gallery.encoder.dim), 310, 1)
        old_ids = add_video_tracks(gallery, vectors[:300], camera="old", start=datetime(2020, 1, 1, tzinfo=UTC))
        statement = statement.format(person_id=gallery.split(old_ids))
        add_video_tracks(gallery, vectors[300:], camera="new", start=datetime.now(UTC))
    (tmp_path / "disk").mkdir()
    command = [
        *namespace,
        sys.executable,
        "-c",
        PROGRAM,
        gallery.path,
        tmp_path / "disk",
        statement,
        next(sites[3].rglob("*.jpg")),
    ]
    encoded_vectors = json.dumps([vector.astype("<f2").tobytes().hex() for vector in vectors])
    process = subprocess.run(command, input=encoded_vectors, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert "No space left" in result["error"] or "full" in result["error"]
    assert result["count"] == 7
    assert result["stored"] == [False] * 300 + [True] * 7 + [False] * 3
    assert result["audit"].count(f'"action": "{action}"') == (1 if action == "expire" else 4)
