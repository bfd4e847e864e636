"""Classifying the inputs of `index` as images or videos, and guessing each video's camera and start."""

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from reidmix.data.reading import is_benchmark, is_image_list, list_samples
from reidmix.data.records import Sample
from reidmix.errors import InputError
from reidmix.files import make_absolute
from reidmix.media.images import read_image
from reidmix.media.listing import (
    SEQUENCE_INFO_FILENAME,
    is_image,
    is_video,
    list_image_files,
    list_subdirectories,
    log_unused_files,
    read_frame_sequence,
    walk_files,
)
from reidmix.media.times import parse_filename_time, parse_time
from reidmix.media.video import Video
from reidmix.progress import log
from reidmix.storage.records import FrameSize, SourceKind

MAX_CROP_ASPECT = 1.2  # width over height
_MIN_SCENE_WIDTH, _MIN_UPRIGHT_SCENE_WIDTH = 320, 480  # pixels
_DATE = re.compile(r"(?<!\d)20\d\d[-_.]?\d\d[-_.]?\d\d.*")  # with all that follows it
_CAMERA = re.compile(r"(c|cam|camera|ch|channel)[ _-]?\d+", re.I)
_GENERIC = re.compile(
    r"(videos?|vid|clips?|rec|recordings?|footage|raw|exports?|img|images|frames|mov|mvi|pxl|part|seg|segment|out|output"
    r"|data|dcim|day|(mon|tues|wednes|thurs|fri|satur|sun)day)?[\d\W_]*",
    re.I,
)


type FindIndexedKind = Callable[[Path], SourceKind | None]  # of the source that was indexed at a path


class VideoInput(NamedTuple):
    path: Path  # a video file, or a directory of frames
    root: Path  # the input in which it was found


class Inputs(NamedTuple):
    images: list[Sample]
    videos: list[VideoInput]


def classify_inputs(paths: Sequence[Path], find_indexed_kind: FindIndexedKind) -> Inputs:
    inputs = Inputs([], [])
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
        if is_image_list(path) or is_benchmark(path):
            inputs.images.extend(list_samples(path))
        elif is_video(path) and not path.is_dir():
            inputs.videos.append(VideoInput(path, path))
        elif not path.is_dir():
            inputs.images.append(Sample(path, ""))
        else:
            files = list(walk_files(path, is_leaf=partial(is_frame_directory, find_indexed_kind=find_indexed_kind)))
            images = [Sample(file, "") for file in files if is_image(file)]
            videos = [
                VideoInput(file, path) for file in files if is_video(file) or (not is_image(file) and file.is_dir())
            ]
            if not (images or videos):
                raise InputError(f"{path}: holds no images or videos")
            video_paths = {video.path for video in videos}
            log_unused_files(
                path, [f for f in files if not is_image(f) and f not in video_paths], "are not images or videos"
            )
            inputs.images.extend(images)
            inputs.videos.extend(videos)
    if not any(inputs):
        raise InputError("no images or videos were given")
    return inputs


def is_scene(image: Image.Image | FrameSize) -> bool:
    """Return True if `image` is too wide to be a crop of one person."""
    return image.width > MAX_CROP_ASPECT * image.height and image.width >= _MIN_SCENE_WIDTH


def may_be_scene(image: Image.Image | FrameSize) -> bool:
    """An upright photo from a phone may show one person, or many."""
    return is_scene(image) or (image.width >= 0.7 * image.height and image.width >= _MIN_UPRIGHT_SCENE_WIDTH)


def is_frame_directory(directory: Path, find_indexed_kind: FindIndexedKind = lambda _: None) -> bool:
    """Return True for a MOTChallenge sequence, or numbered scenes of one size that follow from one another."""
    images = list_image_files(directory)
    if (directory / SEQUENCE_INFO_FILENAME).is_file() or (
        images and (directory.parent / SEQUENCE_INFO_FILENAME).is_file()
    ):
        return True
    if (
        len(images) < 3
        or len({re.sub(r"\d+", "0", image.name) for image in images}) > 1
        or list_subdirectories(directory)
    ):
        return False
    if kind := find_indexed_kind(directory) or find_indexed_kind(images[0]):  # so that no image is read again
        return kind == SourceKind.VIDEO
    try:
        if not is_scene(first := read_image(images[0])):
            return False
        others = [read_image(image) for image in read_frame_sequence(directory)[0][1:3]]
    except InputError:
        return False
    thumbnails = np.array([image.resize((32, 18), Image.Resampling.BOX) for image in (first, *others)], int)
    is_steady = np.median(np.abs(np.diff(thumbnails, axis=0))) < 8
    return (
        is_steady and all(image.size == first.size for image in others) and not any(map(is_video, directory.iterdir()))
    )


def _strip_date(path: Path) -> str:
    """Return the name without its date and time, and what follows them."""
    return _DATE.sub("", path.name if path.is_dir() else path.stem).strip(" _-.")


def guess_camera(video_input: VideoInput, used_names: Collection[str], is_upload: bool = False) -> str:
    """Return a camera from the name of the file or of a directory. If none names one, return a new name."""
    path, root = make_absolute(video_input.path), make_absolute(video_input.root)
    stem = path.name if path.is_dir() else path.stem
    undated = _strip_date(path)
    if undated != stem and not _GENERIC.fullmatch(undated):  # door_20260301_0830.mp4
        return undated
    if not (is_upload or _CAMERA.match(stem)):
        directory_names = [
            directory.name for directory in path.parents if directory != root and directory.is_relative_to(root)
        ]
        if undated != stem or (_GENERIC.fullmatch(stem) and (path.is_dir() or path != root)):
            directory_names.append(root.name if path != root else path.parent.name)
        if named := [name for name in directory_names if not _GENERIC.fullmatch(name)]:
            return named[0]
    names = chain(
        [stem] if is_upload else [stem, f"{path.parent.name}/{stem}"], (f"{stem} ({n})" for n in itertools.count(2))
    )
    return next(name for name in names if name.casefold() not in {other.casefold() for other in used_names})


def guess_start(video: Video) -> tuple[datetime, str] | None:
    """Return the start and its origin. The name has priority: a recorder tags an export with the export time."""
    if start_in_name := parse_filename_time(video.path.name) or parse_filename_time(
        f"{make_absolute(video.path).parent.name}_{video.path.name}"
    ):
        try:
            return parse_time(start_in_name), "its name"
        except InputError as error:
            log.warning("%s: %s with --start", video.path, error)
    return (video.creation_time.astimezone(), "its tags") if video.creation_time else None
