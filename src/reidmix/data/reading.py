"""Dataset layout detection and reading."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from reidmix.data import benchmarks
from reidmix.data.directories import read_directory_dataset
from reidmix.data.galleries import read_gallery
from reidmix.data.manifest import read_image_list, read_manifest
from reidmix.data.records import SPLIT_NAMES, Dataset, Sample
from reidmix.errors import InputError, format_truncated_list
from reidmix.files import Paths, StrPath, as_paths, make_absolute
from reidmix.media.listing import expand_image_paths, list_image_files, list_subdirectories
from reidmix.storage.layout import is_gallery

Reader = Callable[[Path], Dataset]
_MAX_WRAPPER_SUBDIRECTORIES = 12  # a directory with more subdirectories is not searched for benchmarks


def _first_image_matches(directory: Path, pattern: str) -> bool:
    """Return True if the first image directly in `directory` matches the glob `pattern`."""
    return directory.is_dir() and any(image.match(pattern) for image in list_image_files(directory)[:1])


def _detect_benchmark_reader(directory: Path) -> Reader | None:
    if (directory / "bounding_box_train").is_dir() or (directory / "bounding_box_test").is_dir():
        return benchmarks.read_market_layout
    if (directory / "list_gallery.txt").is_file():
        return benchmarks.read_msmt17
    if (directory / "cuhk03_release" / "cuhk-03.mat").is_file() or (directory / "cuhk-03.mat").is_file():
        return benchmarks.read_cuhk03
    if _first_image_matches(directory / "P5" / "cam2", "[0-9][0-9][0-9]_*.png") and not (directory / "P6").exists():
        return benchmarks.read_cuhk02  # with a P6, these are the person directories of a custom dataset
    if any(_first_image_matches(directory / name, "p[0-9]*_[sn][0-9]*_*") for name in benchmarks.SYSU_CROP_DIRECTORIES):
        return benchmarks.read_sysu_crops
    if (directory / "annotation" / "Person.mat").is_file():
        return benchmarks.read_sysu_scenes
    if (directory / "single_shot" / "cam_a").is_dir():
        return benchmarks.read_prid
    if _first_image_matches(directory / "cam_a", "[0-9][0-9][0-9]_*.bmp"):
        return benchmarks.read_viper
    if _first_image_matches(directory / "probe", "[0-9][0-9][0-9][0-9]_[0-9]_*"):
        return benchmarks.read_grid
    if _first_image_matches(directory / "campus", "[0-9]" * 7 + ".*"):
        return benchmarks.read_cuhk01
    if any(_first_image_matches(directory / name, "[0-9]" * 7 + ".*") for name in ("Persons", "images")):
        return benchmarks.read_ilids
    return None


def find_benchmarks(directory: Path, max_depth: int = 2) -> dict[Path, Reader]:
    """Return the root and reader of each benchmark in `directory`, or up to `max_depth` levels below it."""
    if reader := _detect_benchmark_reader(directory):
        return {directory: reader}
    subdirectories = list_subdirectories(directory)
    if directory / "labeled" in subdirectories and _detect_benchmark_reader(directory / "labeled"):
        subdirectories = [directory / "labeled"]  # the CUHK03 variant that both papers use
    if max_depth == 0 or len(subdirectories) > _MAX_WRAPPER_SUBDIRECTORIES:
        return {}
    return {
        root: reader
        for subdirectory in subdirectories
        for root, reader in find_benchmarks(subdirectory, max_depth - 1).items()
    }


def read_dataset(path: StrPath) -> Dataset:
    """Read a benchmark, a directory of person directories, a CSV manifest, or a gallery."""
    path = make_absolute(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if path.match(benchmarks.CUHK03_SPLIT_FILE.format("*")):
        return benchmarks.read_cuhk03(path)
    if path.name in benchmarks.SYSU_CROP_DIRECTORIES and _detect_benchmark_reader(path.parent):
        path = path.parent
    if not path.is_dir():
        return read_manifest(path)
    if is_gallery(path):
        return read_gallery(path)
    readers = find_benchmarks(path)
    if len(readers) > 1:
        raise InputError(
            f"{path}: contains several datasets ({format_truncated_list(list(readers))}); pass each path separately"
        )
    for root, reader in readers.items():
        return reader(root)
    return read_directory_dataset(path)


def read_unlabelled(path: Path) -> Dataset:
    """Read `path` as a dataset, so that its test split is excluded, or else as a directory of unlabelled images."""
    try:
        return read_dataset(path)
    except InputError:
        if (
            not path.is_dir()
            or is_gallery(path)
            or find_benchmarks(path)
            or {subdirectory.name.lower() for subdirectory in list_subdirectories(path)} & {*SPLIT_NAMES}
        ):
            raise
    samples = list_samples(path)
    path = make_absolute(path)
    return Dataset(path.name, path, samples, samples, [], "no labels")


def read_datasets(paths: Paths, reader: Reader = read_dataset) -> list[Dataset]:
    """Read each path. Duplicate dataset names are disambiguated with their parent directories."""
    datasets = [reader(path) for path in as_paths(paths)]
    if repeated_paths := [path for path, count in Counter(dataset.path for dataset in datasets).items() if count > 1]:
        raise InputError(f"{repeated_paths[0]}: passed twice")
    depth = 1
    while duplicate_names := {
        name for name, count in Counter(dataset.name for dataset in datasets).items() if count > 1
    }:
        depth += 1
        datasets = [
            replace(dataset, name="/".join(dataset.path.parts[-depth:])) if dataset.name in duplicate_names else dataset
            for dataset in datasets
        ]
    return datasets


def is_image_list(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not path.is_dir()


def is_benchmark(path: Path) -> bool:
    return path.suffix.lower() == ".mat" or (path.is_dir() and bool(find_benchmarks(path, 0)))


def list_samples(inputs: Paths) -> list[Sample]:
    """List the images in files, directories, CSV manifests and benchmarks. Only the last two provide labels."""
    samples: list[Sample] = []
    for source in as_paths(inputs):
        if is_image_list(source):
            samples += read_image_list(make_absolute(source))
        elif is_benchmark(source):
            samples += read_dataset(source).samples
        else:
            samples += [Sample(path, "") for path in expand_image_paths([source])]
    if not samples:
        raise InputError("inputs contains no images")
    return samples
