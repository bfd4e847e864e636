"""Path helpers, atomic writes and directory locks."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from reidmix.errors import InputError, format_truncated_list
from reidmix.locks import LockWaitAborted, is_aborted
from reidmix.text import to_valid_text

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath]
LOCK_NAME = ".lock"
PARTIAL_SUFFIX = ".partial"
PRIVATE_FILE_MODE, PRIVATE_DIRECTORY_MODE = 0o600, 0o700  # for images, embeddings and trajectories of people


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def make_absolute(path: StrPath) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (symlinks must not be resolved)


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name[-200:]}.reidmix{PARTIAL_SUFFIX}")


@contextmanager
def open_atomic(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` once it is complete and synced to disk.

    A replaced file keeps its permissions. If `private`, a new file is readable only by its owner.
    """
    path = path.resolve()  # replace the target of a symlink, not the symlink
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = get_partial_path(path)
    existing_mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    mode = PRIVATE_FILE_MODE if private or existing_mode is not None else 0o666
    try:
        partial_path.unlink(missing_ok=True)
        with (
            attach_path_to_errors(path),
            open(partial_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
        ):
            yield file
            file.flush()
            os.fsync(file.fileno())
        if existing_mode is not None:
            partial_path.chmod(existing_mode)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an OSError, such as ENOSPC, that names no file or only the temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, str(get_partial_path(path))):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def write_text_atomically(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(to_valid_text(text).encode())


def validate_output_directory(
    directory: Path, marker: str, kind: str, file_hint: str, is_managed: Callable[[Path], bool] | None = None
) -> None:
    """Raise InputError unless `directory` is missing, empty or contains `marker`. Hidden files, and those that satisfy
    `is_managed`, are ignored.
    """
    if not directory.exists() or (directory / marker).exists():
        return
    if not directory.is_dir():
        raise InputError(f"{directory}: is a file; {file_hint}")
    entries = [path for path in directory.iterdir() if not path.name.startswith((".", marker + PARTIAL_SUFFIX))]
    if names := sorted(path.name for path in entries if not (is_managed and is_managed(path))):
        raise InputError(
            f"{directory}: is not {kind}, and contains {format_truncated_list(names)}; choose a new or empty directory"
        )


@contextmanager
def lock_directory(
    directory: Path, on_timeout: Callable[[], None], timeout_seconds: float = 0, name: str = LOCK_NAME
) -> Iterator[None]:
    """Hold the exclusive write lock of `directory`. After `timeout_seconds`, call `on_timeout` and, unless it raises,
    keep waiting. Each `name` is a separate lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / name)
    try:
        lock.acquire(timeout_seconds, poll_interval=0.01, cancel_check=lambda: is_aborted(directory))
    except Timeout:
        on_timeout()
        with suppress(Timeout):
            lock.acquire(cancel_check=lambda: is_aborted(directory))
        if not lock.is_locked:
            raise LockWaitAborted(directory) from None
    try:
        yield
    finally:
        lock.release()
