"""The overwrite policy for user-specified output paths: without `overwrite`, replace only unmodified reidmix outputs.

Each output has a record in the XDG state directory. Its name is the hash of the path, and it contains the hash of the
content.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from reidmix.errors import InputError
from reidmix.files import PRIVATE_DIRECTORY_MODE, compute_sha256, open_atomic, write_text_atomically
from reidmix.text import to_valid_text


def check_replaceable(path: Path, overwrite: bool) -> None:
    """Raise InputError if `path` may not be replaced. Also call this before a long job, so that it fails early."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the output path is a directory or a device, not a regular file")
    if overwrite or not path.exists() or not path.stat().st_size:
        return
    if not _is_unmodified_output(path):
        cause = (
            "was changed since reidmix wrote it"
            if _get_record_path(path).is_file()
            else "exists, and is not an output of reidmix"
        )
        raise InputError(f"{path}: {cause}; choose another path, or pass --overwrite")


@contextmanager
def open_output(path: Path, overwrite: bool, private: bool = True) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write, and record its checksum afterwards."""
    check_replaceable(path, overwrite)
    with open_atomic(path, private) as file:
        yield file
        check_replaceable(path, overwrite)  # another process may have created the file during the write
    with suppress(OSError):  # without a record, replacing the file requires `overwrite`
        write_text_atomically(_get_record_path(path), compute_sha256(path))


def write_files(contents: Mapping[Path, str | bytes], overwrite: bool, private: bool = True) -> None:
    """Write every file in `contents`, or none if any path may not be replaced."""
    for path in contents:
        check_replaceable(path, overwrite)
    for path, content in contents.items():
        with open_output(path, overwrite, private) as file:
            file.write(to_valid_text(content).encode() if isinstance(content, str) else content)


def _get_record_path(path: Path) -> Path:
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state_directory / "reidmix" / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def write_directory(
    directory: Path, filenames: Collection[str], files: Iterable[tuple[str, str | bytes]], overwrite: bool
) -> None:
    """Write `files` one at a time, or none if any of `filenames`, a superset of their names, may not be replaced.

    Unmodified files of a previous export are deleted first, so that they do not leak into this one.
    """
    for name in filenames:
        check_replaceable(directory / name, overwrite)
    directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    for path in list(directory.iterdir()):
        is_export_file = path.name in filenames or re.fullmatch(r"\d\d+-.*\.(jpg|mp4)", path.name)
        if is_export_file and _is_unmodified_output(path):
            path.unlink()
    for name, content in files:
        write_files({directory / name: content}, overwrite)


def _is_unmodified_output(path: Path) -> bool:
    record_path = _get_record_path(path)
    return record_path.is_file() and path.is_file() and record_path.read_text() == compute_sha256(path)
