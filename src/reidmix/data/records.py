"""The records that every reader returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from reidmix.errors import InputError

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "query": "query",
    "probe": "query",
    "gallery": "gallery",
    "bounding_box_train": "train",
    "bounding_box_test": "gallery",
}
# The person count of each benchmark: in total, and in its test split.
_PUBLISHED_PERSON_COUNTS = {"Market-1501": (1501, 750), "CUHK03": (1467, 700), "CUHK01": (971,), "CUHK02": (1816,)}
_PUBLISHED_PERSON_COUNTS |= {
    "MSMT17": (4101, 3060),
    "DukeMTMC-reID": (1812, 1110),
    "CUHK-SYSU": (11934,),
    "VIPeR": (632,),
}
_PUBLISHED_PERSON_COUNTS |= {"PRID": (934,), "GRID": (250,), "i-LIDS": (119,)}
ALL_AGAINST_ALL = "each image queries all the others"


@dataclass(frozen=True, slots=True)
class Sample:
    """One image of one person."""

    path: Path
    person: str  # unique within a dataset; empty for a distractor, which matches no query
    camera: str = ""  # empty when unknown
    time: str = field(default="", repr=False, compare=False)  # the unparsed CSV cell


@dataclass(frozen=True)
class Trial:
    """One query set and gallery set. They may share images; an image is never matched with itself."""

    query: Sequence[Sample]
    gallery: Sequence[Sample]


@dataclass(frozen=True)
class Dataset:
    name: str
    path: Path
    samples: Sequence[Sample]  # every image
    train: Sequence[Sample]  # the training samples, unless `data.images=all`
    trials: Sequence[Trial]  # scores are means over these
    rule: str  # a description of how the trials were built
    benchmark: str = ""  # the benchmark inferred from the layout or name, if any
    has_splits: bool = False  # whether the dataset defines separate splits for `train` and `trials`
    has_filename_cameras: bool = False  # whether camera labels were parsed from file names
    validation_samples: Sequence[Sample] = field(default=())  # empty without a validation split

    @cached_property
    def verified_benchmark(self) -> str:
        """`benchmark` if the person count equals a published one, else empty. A directory name alone is unreliable."""
        return (
            self.benchmark if len(list_people(self.samples)) in _PUBLISHED_PERSON_COUNTS.get(self.benchmark, ()) else ""
        )

    @property
    def test_samples(self) -> list[Sample]:
        """The unique samples of all trials."""
        return list(
            dict.fromkeys(sample for trial in self.trials for side in (trial.query, trial.gallery) for sample in side)
        )

    def to_validation_dataset(self) -> Self:
        """Return a copy whose trial is the validation split, or this dataset if it has none."""
        if not self.validation_samples:
            return self
        return replace(
            self, trials=[Trial(self.validation_samples, self.validation_samples)], rule=f"val split, {ALL_AGAINST_ALL}"
        )


def list_people(samples: Iterable[Sample]) -> list[str]:
    return sorted({sample.person for sample in samples} - {""})


def group_by_person(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    """Group images by person, in sorted order, without distractors."""
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.person, []).append(sample)
    return {person: groups[person] for person in sorted(groups) if person}


def build_dataset(name: str, path: Path, splits: Mapping[str, Sequence[Sample]], benchmark: str = "") -> Dataset:
    """Build a dataset from `splits`. The key "" contains the samples of a dataset without splits."""
    samples = list(dict.fromkeys(sample for split in sorted(splits) for sample in splits[split]))
    if "" in splits:
        return Dataset(name, path, samples, samples, [Trial(samples, samples)], ALL_AGAINST_ALL, benchmark)
    train, val, test, query, gallery = (splits.get(split, []) for split in ("train", "val", "test", "query", "gallery"))
    if gallery and test:
        raise InputError(f"{path}: has both a gallery and a test split; keep one")
    if (gallery and not query) or (query and not (gallery or test)):
        raise InputError(f"{path}: a query split needs a gallery split, and a gallery needs queries")
    if query:
        trials, rule = [Trial(query, gallery or test)], "query split against gallery split"
    else:
        trials, rule = [Trial(test, test)] if test else [], f"test split, {ALL_AGAINST_ALL}"
    dataset = Dataset(name, path, samples, train, trials, rule, benchmark, has_splits=True, validation_samples=val)
    return dataset if trials else replace(dataset, rule="training images only").to_validation_dataset()
