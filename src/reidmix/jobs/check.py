"""`reidmix check`: dataset counts, errors and warnings."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

from reidmix.data.audit import (
    check_dataset_overlap,
    check_split_overlap,
    check_test_samples,
    check_training_samples,
    scan_images,
)
from reidmix.data.reading import read_datasets
from reidmix.data.records import Dataset, list_people
from reidmix.files import Paths


@dataclass(frozen=True)
class CheckResult:
    datasets: list[dict[str, Any]]  # name, path, rule and the counts of each split
    errors: list[str]
    warnings: list[str]


def check(data: Paths) -> CheckResult:
    """Count each dataset's images, people and cameras, and list the errors and warnings for training and scoring."""
    datasets = read_datasets(data)
    fingerprints, findings = scan_images(sample.path for dataset in datasets for sample in dataset.samples)
    for dataset in datasets:
        if dataset.train:
            findings += check_training_samples(dataset, dataset.train)
        if dataset.trials:
            findings += check_test_samples(dataset, fingerprints)
        findings += check_split_overlap(dataset, fingerprints)
    for first, second in combinations(datasets, 2):
        findings += check_dataset_overlap(first, first.samples, second, second.samples, fingerprints)
    return CheckResult([_describe_dataset(dataset) for dataset in datasets], findings.errors, findings.warnings)


def _describe_dataset(dataset: Dataset) -> dict[str, Any]:
    splits = {"all": dataset.samples, "train": dataset.train, "val": dataset.validation_samples}
    for trial in dataset.trials[:1]:
        splits |= {"query": trial.query, "gallery": trial.gallery}
    counts = {
        split: {
            "images": len(samples),
            "people": len(list_people(samples)),
            "cameras": len({sample.camera for sample in samples} - {""}),
            "distractors": sum(not sample.person for sample in samples),
        }
        for split, samples in splits.items()
        if samples
    }
    return {"name": dataset.name, "path": str(dataset.path), "rule": dataset.rule, "counts": counts}
