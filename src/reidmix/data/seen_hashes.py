"""Hashes of training images and person labels, for detecting leakage without storing either."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reidmix.data.records import SPLIT_NAMES, Dataset, Sample, list_people
from reidmix.errors import format_truncated_list
from reidmix.media.images import hash_to_int64

Fingerprints = Mapping[Path, int]
_CUSTOM_DATA_SCOPE = "own data"  # part of the hashes stored in model files: do not change


@dataclass(frozen=True)
class SeenHashes:
    images: frozenset[int] = frozenset()  # hashes of the file contents
    people: frozenset[int] = frozenset()  # hashes of (scope, label) pairs

    @classmethod
    def from_samples(cls, dataset: Dataset, samples: Sequence[Sample], fingerprints: Fingerprints) -> SeenHashes:
        labels = _get_scoped_labels(dataset, samples)
        if not dataset.verified_benchmark:
            labels |= {(_CUSTOM_DATA_SCOPE, person) for person in list_people(samples)}
        images = frozenset(fingerprints[sample.path] for sample in samples if sample.path in fingerprints)
        return cls(images, frozenset(_hash_label(*label) for label in labels))

    def __or__(self, other: SeenHashes) -> SeenHashes:
        return SeenHashes(self.images | other.images, self.people | other.people)

    def describe_overlap(self, dataset: Dataset, samples: Sequence[Sample], fingerprints: Fingerprints) -> str:
        """Describe the images or people of `samples` that are in these hashes. Return "" if there are none."""
        if images := [sample.path for sample in samples if fingerprints.get(sample.path) in self.images]:
            return f"{len(images):,} images ({format_truncated_list(images, 2)})"
        people = {
            person
            for scope, person in _get_scoped_labels(dataset, samples)
            if _hash_label(scope, person) in self.people
        }
        return f"{len(people):,} people ({format_truncated_list(sorted(people))})" if people else ""

    def find_label_collisions(self, dataset: Dataset, samples: Sequence[Sample]) -> list[str]:
        """Return the labels of a custom dataset that also occur in another, hashed one. They may be other people."""
        return (
            []
            if dataset.verified_benchmark
            else [person for person in list_people(samples) if _hash_label(_CUSTOM_DATA_SCOPE, person) in self.people]
        )


def _get_scoped_labels(dataset: Dataset, samples: Sequence[Sample]) -> set[tuple[str, str]]:
    """Return (scope, label) pairs, where a scope is a context in which a label identifies one person.

    Scopes are a benchmark, a dataset, an image directory, and the parent of sibling splits such as `train.csv` and
    `test.csv`.
    """
    if dataset.verified_benchmark:
        return {(dataset.verified_benchmark, person) for person in list_people(samples)}
    dataset_scope = dataset.path.parent if dataset.path.stem.lower() in SPLIT_NAMES else dataset.path
    return {
        (str(scope), sample.person)
        for sample in samples
        if sample.person
        for scope in (dataset_scope, sample.path.parent)
    }


def _hash_label(scope: str, person: str) -> int:
    return hash_to_int64(os.fsencode(f"{scope}\0{person}"))
