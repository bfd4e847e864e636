"""Dataset checks that run before training or evaluation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from reidmix.data.records import Dataset, Sample, group_by_person, list_people
from reidmix.data.seen_hashes import Fingerprints, SeenHashes
from reidmix.errors import InputError, format_truncated_list
from reidmix.media.images import compute_image_fingerprint
from reidmix.progress import Progress, log


@dataclass
class Findings:
    """The results of dataset checks. Errors abort a job; warnings are only logged."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __iadd__(self, other: Findings) -> Self:
        self.errors += other.errors
        self.warnings += other.warnings
        return self

    def raise_on_errors(self) -> None:
        if self.errors:
            raise InputError(format_truncated_list(self.errors, 10, "\n"))
        for warning in self.warnings:
            log.warning("%s", warning)


def scan_images(paths: Iterable[Path]) -> tuple[dict[Path, int], Findings]:
    """Decode each image once. Return the fingerprints of readable images, and one error per unreadable image."""
    unique_paths = list(dict.fromkeys(paths))
    fingerprints, findings = {}, Findings()
    with Progress("Checking images", len(unique_paths)) as progress:
        for start in range(0, len(unique_paths), 500):
            for path in (chunk := unique_paths[start : start + 500]):
                try:
                    fingerprints[path] = compute_image_fingerprint(path)
                except InputError as error:
                    findings.errors.append(str(error))
            progress.advance(len(chunk))
    return fingerprints, findings


def check_training_samples(dataset: Dataset, samples: Sequence[Sample]) -> Findings:
    image_counts = Counter(sample.person for sample in samples if sample.person)
    single_image_people = sorted(person for person, count in image_counts.items() if count == 1)
    if not image_counts:
        return Findings([f"{dataset.path}: has no training split"])
    if len(single_image_people) == len(image_counts):
        return Findings([f"{dataset.path}: every person has one image; training needs two or more of each"])
    if len(image_counts) - len(single_image_people) < 2:
        return Findings([f"{dataset.path}: only one person has two or more images; training needs two such people"])
    if single_image_people:
        return Findings(
            warnings=[
                f"{dataset.name}: training excludes people with one image: {format_truncated_list(single_image_people)}"
            ]
        )
    return Findings()


def has_cross_camera_matches(dataset: Dataset) -> bool:
    """Return True if any person appears in two cameras. Otherwise the same-camera rule excludes every match."""
    return any(
        len({sample.camera for sample in person_samples}) > 1
        for person_samples in group_by_person(dataset.test_samples).values()
    )


def check_test_samples(dataset: Dataset, fingerprints: Fingerprints) -> Findings:
    findings, test_samples = Findings(), dataset.test_samples
    if not test_samples:
        return Findings([f"{dataset.path}: has no query, test or val split to score"])
    gallery = group_by_person(dataset.trials[0].gallery)
    if not any(match != query for query in dataset.trials[0].query for match in gallery.get(query.person, [])[:2]):
        cause = "no query's person has another image in the gallery (is there only one image per person?)"
        return Findings([f"{dataset.path}: nothing to score: {cause}"])
    if len(list_people(test_samples)) < 2:
        return Findings([f"{dataset.path}: the test images have one person only, so any model would score 100"])
    if not dataset.benchmark:
        if not has_cross_camera_matches(dataset):
            findings.warnings.append(
                f"{dataset.name}: no person is labelled in two cameras, so it is scored without the same-camera rule; "
                "such scores are higher than cross-camera scores"
            )
        fingerprint_counts = Counter(
            fingerprints[sample.path] for sample in test_samples if sample.path in fingerprints
        )
        if duplicate_paths := [
            sample.path for sample in test_samples if fingerprint_counts[fingerprints.get(sample.path, 0)] > 1
        ]:
            findings.warnings.append(
                f"{dataset.name}: {len(duplicate_paths):,} images are duplicates: "
                f"{format_truncated_list(duplicate_paths)}"
            )
    return findings


def check_split_overlap(dataset: Dataset, fingerprints: Fingerprints) -> Findings:
    """Report an error if the training split shares images or people with the test or validation split."""
    if dataset.has_splits:
        test_samples = [*dataset.test_samples, *dataset.validation_samples]
        if overlap := SeenHashes.from_samples(dataset, dataset.train, fingerprints).describe_overlap(
            dataset, test_samples, fingerprints
        ):
            return Findings(
                [f"{dataset.path}: the training and test splits share {overlap}; a label must identify one person"]
            )
    return Findings()


def check_dataset_overlap(
    first: Dataset,
    first_samples: Sequence[Sample],
    second: Dataset,
    second_samples: Sequence[Sample],
    fingerprints: Fingerprints,
) -> Findings:
    """Report images or people that `first_samples` and `second_samples` share."""
    if {first.benchmark, second.benchmark} == {"CUHK01", "CUHK02"}:
        return Findings([f"{first.path} and {second.path}: CUHK01's people are those of CUHK02's P1; use one of them"])
    return check_leakage(
        SeenHashes.from_samples(first, first_samples, fingerprints),
        str(first.path),
        second,
        second_samples,
        fingerprints,
    )


def check_leakage(
    seen_hashes: SeenHashes,
    seen_description: str,
    dataset: Dataset,
    samples: Sequence[Sample],
    fingerprints: Fingerprints,
) -> Findings:
    if overlap := seen_hashes.describe_overlap(dataset, samples, fingerprints):
        return Findings([f"{dataset.path}: {overlap} are also in {seen_description}"])
    if labels := seen_hashes.find_label_collisions(dataset, samples):
        consequence = "They are treated as different people; if they are the same, scores will be too high"
        return Findings(
            warnings=[
                f"{dataset.name}: the labels {format_truncated_list(labels)} are also in {seen_description}. "
                f"{consequence}"
            ]
        )
    return Findings()
