"""Creating and opening a gallery."""

import os
import sqlite3
from contextlib import closing

import pytest

from reidmix import Gallery, InputError
from reidmix.media.listing import expand_image_paths


def test_invalid_arguments_create_no_gallery(fitted, crop_directory, door_arguments, tmp_path):
    video, boxes = door_arguments["inputs"], door_arguments["boxes"]
    for options, message in [
        ({"inputs": video, "detector": tmp_path}, "file of the detector is missing"),
        ({"inputs": [video] * 2, "boxes": boxes}, "belong to one video"),
        ({"inputs": crop_directory, "start": "03/04/2026"}, "not a date and time"),
        ({"inputs": crop_directory, "model": boxes}, "not a safetensors file"),
    ]:
        with pytest.raises(InputError, match=message):
            Gallery(tmp_path / "g").index(**{"model": fitted} | options)
    with pytest.raises(InputError, match="is not a gallery"):
        Gallery(tmp_path / "g").forget(crop_directory)
    assert not (tmp_path / "g").exists()


def test_gallery_is_not_created_in_a_directory_with_other_files(fitted, crop_directory):
    with pytest.raises(InputError, match="is not a gallery, and contains"):
        Gallery(crop_directory).index(crop_directory, model=fitted)


def set_newer_format(file):
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (set_newer_format, "upgrade reidmix"),
        (lambda file: file.write_bytes(b""), "not a gallery's database"),
        (lambda file: os.truncate(file, 20_000), "malformed"),
    ],
)
def test_unusable_database_is_named_in_the_error(crop_gallery, crop_directory, corrupt_file, message):
    crop_gallery.close()
    corrupt_file(crop_gallery.path / "gallery.sqlite")
    with pytest.raises(InputError, match=rf"gallery\.sqlite: .*{message}"):
        Gallery(crop_gallery.path).search(expand_image_paths([crop_directory])[0])
