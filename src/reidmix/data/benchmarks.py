"""Readers for the public benchmarks in their distributed layouts."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reidmix.data.records import Dataset, Sample, Trial, build_dataset, group_by_person, list_people
from reidmix.errors import InputError
from reidmix.media.embedded import make_box_path, make_cell_path
from reidmix.media.listing import list_image_files

CUHK03_SPLIT_FILE = "cuhk03_new_protocol_config_{}.mat"
SYSU_CROP_DIRECTORIES = ("cropped_images", "cropped_image")
_MARKET_SPLIT_DIRECTORIES = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
# A substring of the directory name -> the benchmark in Market-1501's layout.
_BENCHMARK_BY_KEYWORD = {"market-1501": "Market-1501", "market1501": "Market-1501", "duke": "DukeMTMC-reID"}
_BENCHMARK_BY_KEYWORD |= {"msmt": "MSMT17", "sysu": "CUHK-SYSU"}
# The image count of bounding_box_train or query -> the benchmark, regardless of the directory name.
_BENCHMARK_BY_IMAGE_COUNT = {
    12936: "Market-1501",
    3368: "Market-1501",
    16522: "DukeMTMC-reID",
    7368: "CUHK03",
    7365: "CUHK03",
}


def read_market_layout(root: Path) -> Dataset:
    """Read Market-1501, or a dataset with the same three directories and file name format."""
    name, benchmark = _identify_benchmark(root)
    splits = {}
    for split, directory in _MARKET_SPLIT_DIRECTORIES.items():
        if not (root / directory).is_dir() or (benchmark == "CUHK-SYSU" and split != "train"):
            continue
        samples = [
            sample for sample in parse_sample_filenames(root / directory, r"(-?\d+)_c(\d+)") if sample.person != "-1"
        ]  # -1 is junk
        if benchmark == "MSMT17":
            samples = [replace(sample, person=_format_msmt_label(split, sample.person)) for sample in samples]
        splits[split] = samples
    # If no query has the label 0, it marks the gallery's distractors.
    if "query" in splits and "gallery" in splits and "0" not in list_people(splits["query"]):
        splits["gallery"] = [
            replace(sample, person="") if sample.person == "0" else sample for sample in splits["gallery"]
        ]
    return build_dataset(name, root, splits, benchmark)


def _identify_benchmark(root: Path) -> tuple[str, str]:
    """Return the dataset name and the benchmark name. The latter is empty for a custom dataset in this layout."""
    if root.name in ("detected", "labeled"):
        return f"CUHK03-NP {root.name}", "CUHK03"
    for keyword, benchmark in _BENCHMARK_BY_KEYWORD.items():
        if keyword in root.name.lower():
            return benchmark, benchmark
    for directory in (root / "bounding_box_train", root / "query"):
        if directory.is_dir() and (benchmark := _BENCHMARK_BY_IMAGE_COUNT.get(len(list_image_files(directory)), "")):
            return benchmark, benchmark
    return root.name, ""


def _format_msmt_label(split: str, label: str) -> str:
    """Prefix `label` with its partition: training and test labels both start at 0, but are different people."""
    return f"{'train' if split in ('train', 'val') else 'test'}-{int(label)}"


def read_msmt17(root: Path) -> Dataset:
    is_version_2 = (root / "mask_train_v2").is_dir()
    splits: dict[str, list[Sample]] = {}
    for split in ("train", "val", "query", "gallery"):
        partition = "train" if split in ("train", "val") else "test"
        directory, list_file = (
            root / (f"mask_{partition}_v2" if is_version_2 else partition),
            root / f"list_{split}.txt",
        )
        if not list_file.is_file():
            raise InputError(f"{list_file}: the benchmark's list file is missing")
        splits[split] = []
        for line_number, line in enumerate(list_file.read_text(errors="replace").splitlines(), 1):
            if match := re.fullmatch(r"(\S*?\d+_\d+_(\d+)_\S+)\s+(\d+)", line.strip()):
                splits[split].append(
                    Sample(directory / match[1], _format_msmt_label(split, match[3]), str(int(match[2])))
                )
            elif line.strip():
                raise InputError(f"{list_file}, line {line_number}: expected an image's path and a label")
    extra_training_samples = splits.pop("val")  # training identities: used only with `data.images=all`
    dataset = build_dataset(f"MSMT17 {'V2' if is_version_2 else 'V1'}", root, splits, "MSMT17")
    return replace(dataset, samples=[*dataset.samples, *extra_training_samples])


def read_cuhk03(path: Path) -> Dataset:
    """Read the `.mat` release. `path` is a split file, or its directory (the labeled variant is then preferred)."""
    candidate_files = (
        [path] if path.is_file() else [path / CUHK03_SPLIT_FILE.format(v) for v in ("labeled", "detected")]
    )
    split_file = next((file for file in candidate_files if file.is_file()), None)
    if split_file is None:
        raise InputError(f"{candidate_files[0]}: missing; CUHK03's 767/700 split is a separate download")
    variant, root = split_file.stem.rpartition("_")[2], split_file.parent
    image_file = root / "cuhk-03.mat" if (root / "cuhk-03.mat").is_file() else root / "cuhk03_release" / "cuhk-03.mat"
    if not image_file.is_file():
        raise InputError(f"{image_file}: missing")
    variable_names = ("filelist", "labels", "camId", "train_idx", "query_idx", "gallery_idx")
    with _load_matlab_variables(split_file, *variable_names) as (files, labels, cameras, *indices):
        samples = [
            Sample(make_cell_path(image_file, variant, str(file)), str(int(label)), str(int(camera)))
            for file, label, camera in zip(files, labels, cameras, strict=True)
        ]
        splits = {
            split: [samples[int(row) - 1] for row in rows]
            for split, rows in zip(_MARKET_SPLIT_DIRECTORIES, indices, strict=True)
        }
    return build_dataset(f"CUHK03 {variant}", split_file, splits, "CUHK03")


def read_cuhk02(root: Path) -> Dataset:
    samples = [
        replace(sample, person=f"{pair}-{sample.person}")  # numbering restarts in each pair of cameras
        for pair in ("P1", "P2", "P3", "P4", "P5")
        for camera in ("cam1", "cam2")
        for sample in parse_sample_filenames(root / pair / camera, r"(\d+)_", f"{pair}-{camera}")
    ]
    return build_dataset("CUHK02", root, {"train": samples}, "CUHK02")


def read_sysu_crops(root: Path) -> Dataset:
    directory = next(root / name for name in SYSU_CROP_DIRECTORIES if (root / name).is_dir())
    return build_dataset("CUHK-SYSU", root, {"train": parse_sample_filenames(directory, r"p(\d+)_")}, "CUHK-SYSU")


def read_sysu_scenes(root: Path) -> Dataset:
    with _load_matlab_variables(root / "annotation" / "Person.mat", "Person") as (people,):
        samples = [
            Sample(
                make_box_path(root / "Image" / "SSM" / scene.imname, *map(int, scene.idlocate)),
                str(int(person.idname[1:])),
            )
            for person in np.atleast_1d(people)
            for scene in np.atleast_1d(person.scene)
        ]
    return build_dataset("CUHK-SYSU", root, {"train": samples}, "CUHK-SYSU")


SPLIT_COUNT = 10


def _sample_test_halves(people: Sequence[str]) -> Iterator[tuple[set[str], np.random.RandomState]]:
    """Yield each split's test people and its generator. NumPy guarantees that RandomState's stream is stable."""
    for split in range(SPLIT_COUNT):
        rng = np.random.RandomState(split)
        yield {people[index] for index in rng.permutation(len(people))[len(people) // 2 :]}, rng


def _filter_by_people(samples: Sequence[Sample], people: set[str]) -> list[Sample]:
    return [sample for sample in samples if sample.person in people]


def _build_multi_trial_dataset(name: str, root: Path, samples: list[Sample], trials: list[Trial], rule: str) -> Dataset:
    return Dataset(name, root, samples, samples, trials, f"mean of {len(trials)} {rule}", benchmark=name)


def _build_two_camera_dataset(name: str, root: Path, samples_a: list[Sample], samples_b: list[Sample]) -> Dataset:
    """Query camera B with half of the people in both cameras. People only in camera B are distractors."""
    people_only_in_b = set(list_people(samples_b)) - set(list_people(samples_a))
    shared_people = sorted(set(list_people(samples_b)) - people_only_in_b)
    trials = [
        Trial(_filter_by_people(samples_a, test_people), _filter_by_people(samples_b, test_people | people_only_in_b))
        for test_people, _ in _sample_test_halves(shared_people)
    ]
    return _build_multi_trial_dataset(
        name, root, samples_a + samples_b, trials, "seeded splits of half the people, camera A against B"
    )


def read_viper(root: Path) -> Dataset:
    samples_a, samples_b = (parse_sample_filenames(root / f"cam_{camera}", r"(\d+)_", camera) for camera in "ab")
    return _build_two_camera_dataset("VIPeR", root, samples_a, samples_b)


def read_prid(root: Path) -> Dataset:
    def read_camera(camera: str) -> list[Sample]:  # numbers above 200 are different people in the two cameras
        samples = parse_sample_filenames(root / "single_shot" / f"cam_{camera}", r"person_(\d+)", camera)
        return [
            sample if int(sample.person) <= 200 else replace(sample, person=camera + sample.person)
            for sample in samples
        ]

    return _build_two_camera_dataset("PRID", root, read_camera("a"), read_camera("b"))


def read_cuhk01(root: Path) -> Dataset:
    samples = parse_sample_filenames(root / "campus", r"(\d{4})(\d{3})\.")
    samples_a = [replace(sample, camera="a") for sample in samples if int(sample.camera) <= 2]
    samples_b = [replace(sample, camera="b") for sample in samples if int(sample.camera) > 2]
    return _build_two_camera_dataset("CUHK01", root, samples_a, samples_b)


def read_grid(root: Path) -> Dataset:
    probe, gallery = (parse_sample_filenames(root / name, r"(\d+)_(\d+)_") for name in ("probe", "gallery"))
    gallery = [replace(sample, person="") if sample.person == "0" else sample for sample in gallery]
    with _load_matlab_variables(root / "features_and_partitions.mat", "trainIdxAll") as (cells,):
        train_people_by_split = [{str(int(person)) for person in getattr(cell, cell._fieldnames[2])} for cell in cells]
    test_people_by_split = [set(list_people(probe)) - people for people in train_people_by_split]
    trials = [
        Trial(_filter_by_people(probe, test_people), _filter_by_people(gallery, test_people | {""}))
        for test_people in test_people_by_split
    ]
    return _build_multi_trial_dataset(
        "GRID", root, probe + gallery, trials, "official splits, probe against gallery and distractors"
    )


def read_ilids(root: Path) -> Dataset:
    samples = parse_sample_filenames(root / ("Persons" if (root / "Persons").is_dir() else "images"), r"(\d{4})")
    samples_by_person = {
        person: person_samples for person, person_samples in group_by_person(samples).items() if len(person_samples) > 1
    }
    trials = []
    for test_people, rng in _sample_test_halves(list(samples_by_person)):
        pairs = [
            [samples_by_person[person][index] for index in rng.permutation(len(samples_by_person[person]))[:2]]
            for person in sorted(test_people)
        ]
        trials.append(Trial([pair[0] for pair in pairs], [pair[1] for pair in pairs]))
    return _build_multi_trial_dataset(
        "i-LIDS", root, samples, trials, "seeded splits of half the people, one image against another"
    )


def parse_sample_filenames(directory: Path, pattern: str, camera: str = "") -> list[Sample]:
    """Return a sample per image in `directory`. The groups of `pattern` are the person id and optional camera id."""
    if not directory.is_dir():
        raise InputError(f"{directory}: the benchmark's directory is missing")
    samples, regex = [], re.compile(pattern)
    for path in list_image_files(directory):
        match = regex.match(path.name)
        if not match:
            raise InputError(f"{path}: the file name does not match the benchmark's pattern {pattern}")
        person, *camera_numbers = (str(int(number)) for number in match.groups())
        samples.append(Sample(path, person, camera_numbers[0] if camera_numbers else camera))
    if not samples:
        raise InputError(f"{directory}: contains no images")
    return samples


@contextmanager
def _load_matlab_variables(path: Path, *names: str) -> Iterator[list[Any]]:
    """Yield the variables `names`, squeezed, with structs as objects. Exceptions in the block become InputError."""
    from scipy.io import loadmat  # slow to import

    try:
        variables = loadmat(str(path), variable_names=names, squeeze_me=True, struct_as_record=False)
        yield [variables[name] for name in names]
    except Exception as error:  # scipy raises many exception types for a corrupt file
        raise InputError(f"{path}: cannot be read as this benchmark's annotations: {error!r}") from error
