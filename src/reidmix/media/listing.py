"""Lists images and videos in an order that is independent of the file system."""

import configparser
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from reidmix.errors import InputError, format_truncated_list
from reidmix.files import StrPath
from reidmix.progress import log

IMAGE_SUFFIXES: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".avif",
    ".heic",
    ".heif",
    ".tif",
    ".tiff",
    ".gif",
)
IMAGE_SUFFIXES += (".ppm", ".pgm")
VIDEO_SUFFIXES: tuple[str, ...] = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".m2ts",
    ".wmv",
)
VIDEO_SUFFIXES += (".flv", ".3gp", ".asf", ".ogv", ".dav", ".mxf", ".h264", ".h265", ".264", ".265", ".hevc", ".mjpeg")
SEQUENCE_INFO_FILENAME = "seqinfo.ini"
_SYSTEM_FILES = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"}


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible_entries = (
            entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_FILES
        )
        return sorted(visible_entries, key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in _list_visible_entries(directory) if entry.is_dir()]


def list_image_files(directory: Path) -> list[Path]:
    """Return the image files in `directory`, non-recursively."""
    return [
        directory / entry.name
        for entry in _list_visible_entries(directory)
        if entry.name.lower().endswith(IMAGE_SUFFIXES) and not entry.is_dir()
    ]


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES)


def is_video(path: Path) -> bool:
    return path.name.lower().endswith(VIDEO_SUFFIXES)


def walk_files(
    directory: Path, is_leaf: Callable[[Path], bool] = lambda _: False, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Recursively yield the files in `directory`. A directory for which `is_leaf` is True is yielded, not entered.

    Symbolic links are followed unless they resolve to one of `ancestors`.
    """
    resolved = directory.resolve()
    if is_leaf(directory):
        yield directory
    elif resolved not in ancestors:
        entries = _list_visible_entries(directory)
        yield from (directory / entry.name for entry in entries if not entry.is_dir())
        for subdirectory in (directory / entry.name for entry in entries if entry.is_dir()):
            yield from walk_files(subdirectory, is_leaf, ancestors | {resolved})


def walk_images(directory: Path) -> Iterator[Path]:
    return filter(is_image, walk_files(directory))


def log_unused_files(directory: Path, files: Sequence[Path], reason: str) -> None:
    if files:
        names = format_truncated_list([file.relative_to(directory) for file in files], 5)
        log.warning("%s: did not use %s of its files, which %s: %s", directory, f"{len(files):,}", reason, names)


def expand_image_paths(inputs: Iterable[StrPath]) -> list[Path]:
    """Return the files in `inputs`, with each directory replaced by the images under it, recursively."""
    paths: list[Path] = []
    for path in map(Path, inputs):
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
        if not path.is_dir():
            paths.append(path)
            continue
        files = list(walk_files(path))
        if not (images := [file for file in files if is_image(file)]):
            raise InputError(f"{path}: contains no images ({' '.join(IMAGE_SUFFIXES)})")
        log_unused_files(path, [file for file in files if not is_image(file)], "are not images")
        paths += images
    return paths


def read_frame_sequence(directory: Path) -> tuple[list[Path], float | None]:
    """Return the frame images of `directory` in numeric order, and the frame rate if a seqinfo.ini specifies it."""
    sequence_info, frame_rate = configparser.ConfigParser(interpolation=None), None
    if info_path := next(
        filter(Path.is_file, (directory / SEQUENCE_INFO_FILENAME, directory.parent / SEQUENCE_INFO_FILENAME)), None
    ):
        try:
            sequence_info.read(info_path, "utf-8-sig")
            frame_rate = float(sequence_info["Sequence"]["frameRate"])
            if not 0 < frame_rate < math.inf:
                raise ValueError(frame_rate)
        except (configparser.Error, KeyError, ValueError) as error:
            raise InputError(f"{info_path}: expected [Sequence], with a frameRate above 0 ({error!r})") from error
        if info_path.parent == directory and not list_image_files(directory):
            directory /= Path(sequence_info["Sequence"].get("imDir", "img1")).name
    if not (image_paths := list_image_files(directory)):
        raise InputError(f"{directory}: contains no frames")
    return sorted(
        image_paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)
    ), frame_rate
