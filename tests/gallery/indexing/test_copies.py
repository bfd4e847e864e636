"""Indexing a copy of a video."""

import shutil

from support.galleries import query_column


def test_copy_with_another_camera_names_its_original(command, site_gallery, scenes, tmp_path):
    copy = shutil.copy(scenes / "door.mp4", tmp_path / "copy.mp4")
    assert "keeps its camera" not in command("index", site_gallery.path, copy, "--camera", "DOOR")[2]
    messages = command("index", site_gallery.path, copy, "--camera", "gate")[2]
    assert f"is the same recording as {scenes / 'door.mp4'}, which keeps its camera" in messages
    assert query_column(site_gallery, "SELECT name FROM cameras ORDER BY id") == ["door", "hall"]
