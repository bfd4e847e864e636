"""Reader for custom datasets: one directory per person, or any layout with Market-1501 file names."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from reidmix.data.records import SPLIT_NAMES, Dataset, Sample, build_dataset
from reidmix.errors import InputError, format_truncated_list
from reidmix.media.listing import expand_image_paths

_MARKET_FILENAME_PATTERN = re.compile(r"(-?\d+)_c(\d+)(s\d+)?[_.]", re.IGNORECASE)
_CAMERA_NAME_PATTERN = re.compile(r"cam(era)?[ _-]?(\d+|[a-z])|cam(era)?[ _-]\w+", re.IGNORECASE)
_LAYOUT_HINT = "expected person/image or person/camera/image, optionally below train, val, test, query and gallery"


def read_directory_dataset(root: Path) -> Dataset:
    root_depth = len(root.parts)
    parents_by_path = {path: path.parts[root_depth:-1] for path in expand_image_paths([root])}
    if all(_MARKET_FILENAME_PATTERN.match(path.name) for path in parents_by_path):
        return _read_market_filenames(root, parents_by_path)
    top_directories = sorted({parents[0] for parents in parents_by_path.values() if parents})
    non_split_directories = [name for name in top_directories if name.lower() not in SPLIT_NAMES]
    has_splits = len(non_split_directories) < len(top_directories)
    if has_splits and non_split_directories:
        raise InputError(
            f"{root}: split directories are mixed with {format_truncated_list(non_split_directories)}; {_LAYOUT_HINT}"
        )

    depth = Counter(len(parents) for parents in parents_by_path.values()).most_common(1)[0][0]
    if depth - has_splits not in (1, 2):
        raise InputError(
            f"{root}: not a known benchmark, and its images are at directory depth {depth}; {_LAYOUT_HINT}"
        )
    splits = defaultdict(list)
    for path, parents in parents_by_path.items():
        if len(parents) != depth:
            raise InputError(
                f"{path}: is at depth {len(parents)} below {root}, but most images are at depth {depth}; {_LAYOUT_HINT}"
            )
        splits[SPLIT_NAMES[parents[0].lower()] if has_splits else ""].append(Sample(path, *parents[has_splits:]))

    people = sorted({parents[has_splits] for parents in parents_by_path.values()})
    if all(_CAMERA_NAME_PATTERN.fullmatch(person) for person in people):
        raise InputError(
            f"{root}: {format_truncated_list(people)} look like cameras, not person labels; {_LAYOUT_HINT}, or "
            "use a CSV"
        )
    return build_dataset(root.name, root, splits)


def _read_market_filenames(root: Path, parents_by_path: Mapping[Path, tuple[str, ...]]) -> Dataset:
    """Parse person and camera from names like 0005_c1s1_000001_00.jpg. Any parent directory may name the split."""
    labels_by_path = {
        path: tuple(str(int(number)) for number in cast(Any, _MARKET_FILENAME_PATTERN.match(path.name)).groups()[:2])
        for path in parents_by_path
    }
    split_by_path, directories_by_path = {}, {}
    for path, parents in parents_by_path.items():
        split_by_path[path] = next((SPLIT_NAMES[name.lower()] for name in parents if name.lower() in SPLIT_NAMES), "")
        directories_by_path[path] = [name for name in parents if name.lower() not in SPLIT_NAMES]
    if any(split_by_path.values()) and (
        paths_without_split := [path for path, split in split_by_path.items() if not split]
    ):
        raise InputError(
            f"{paths_without_split[0]}: is not in a split directory, unlike the other images; {_LAYOUT_HINT}"
        )
    # If each person has one directory, its name is the person label, and a subdirectory's name the camera label.
    directory_person_pairs = {
        (directories[0] if directories else "", labels_by_path[path][0])
        for path, directories in directories_by_path.items()
    }
    has_person_directories = (
        len(directory_person_pairs)
        == len(dict(directory_person_pairs))
        == len({person for _, person in directory_person_pairs})
        > 1
    )
    has_camera_directories = has_person_directories and all(
        len(directories) == 2 for directories in directories_by_path.values()
    )
    query_people = {labels_by_path[path][0] for path, split in split_by_path.items() if split == "query"}
    splits = defaultdict(list)
    for path, (person, camera) in labels_by_path.items():
        if person == "-1":  # junk
            continue
        if person == "0" and split_by_path[path] == "gallery" and "0" not in query_people:  # a distractor
            person = ""
        elif has_person_directories and directories_by_path[path]:
            person = directories_by_path[path][0]
        splits[split_by_path[path]].append(
            Sample(path, person, directories_by_path[path][1] if has_camera_directories else camera)
        )
    return replace(build_dataset(root.name, root, splits), has_filename_cameras=not has_camera_directories)
