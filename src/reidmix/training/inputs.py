"""Reading and validation of a run's input datasets."""

from dataclasses import dataclass, replace
from itertools import combinations, product

from reidmix.data import audit
from reidmix.data.reading import read_dataset, read_datasets, read_unlabelled
from reidmix.data.records import Dataset, Sample
from reidmix.data.seen_hashes import SeenHashes
from reidmix.errors import InputError
from reidmix.files import Paths
from reidmix.media.images import hash_to_int64
from reidmix.training.config import DataConfig
from reidmix.training.samplers import TrainSet

MAX_SOURCES = 64
_EMPTY_HASHES = SeenHashes()


@dataclass(frozen=True)
class TrainingInputs:
    train_set: TrainSet
    validation: list[Dataset]
    seen: SeenHashes
    summaries: dict[str, str]  # source name -> counts, and a hash of the images and labels


def read_inputs(
    source_paths: Paths, validation_paths: Paths, settings: DataConfig, inherited_hashes: SeenHashes = _EMPTY_HASHES
) -> TrainingInputs:
    """Read and audit the datasets. `inherited_hashes` covers the teacher's and the initial model's training data."""
    needs_labels = settings.needs_labels
    sources = read_datasets(source_paths, read_dataset if needs_labels else read_unlabelled)
    validation = [dataset.to_validation_dataset() for dataset in read_datasets(validation_paths)]
    if not 1 <= len(sources) <= MAX_SOURCES:
        raise InputError(f"training requires 1 to {MAX_SOURCES} sources, not {len(sources)}")

    def select_samples(source: Dataset) -> list[Sample]:
        return [
            sample
            for sample in (source.samples if settings.images == "all" else source.train)
            if sample.person or not needs_labels
        ]

    findings = audit.Findings()
    for source in sources:
        if needs_labels:
            findings += audit.check_training_samples(source, select_samples(source))
        elif len(select_samples(source)) < 2:
            findings.errors.append(f"{source.path}: has fewer than two training images")
    if findings.errors:  # fail before any image is decoded
        findings.raise_on_errors()
    test_samples = [sample for dataset in validation for sample in dataset.test_samples]
    fingerprints, read_findings = audit.scan_images(
        sample.path for samples in (*map(select_samples, sources), test_samples) for sample in samples
    )
    findings += read_findings
    for first, second in combinations(sources, 2):
        findings.errors += audit.check_dataset_overlap(
            first, select_samples(first), second, select_samples(second), fingerprints
        ).errors
    for source in sources if settings.images == "train" else ():
        findings += audit.check_split_overlap(source, fingerprints)
    for dataset in validation:
        findings += audit.check_test_samples(dataset, fingerprints)
        findings += audit.check_leakage(
            inherited_hashes, "the initial model's training data", dataset, dataset.test_samples, fingerprints
        )
    for source, dataset in product(sources, validation):
        findings += audit.check_dataset_overlap(
            source, select_samples(source), dataset, dataset.test_samples, fingerprints
        )
    findings.raise_on_errors()

    train_set = TrainSet(
        {
            source.name: [
                sample if needs_labels else replace(sample, person="unlabelled") for sample in select_samples(source)
            ]
            for source in sources
        }
    )
    seen = inherited_hashes
    for source in sources:
        seen |= SeenHashes.from_samples(source, select_samples(source), fingerprints)
    summaries = {}
    # Cameras derived from file names are excluded from the hash, as in 0.4.0, so that runs of 0.4.0 can resume.
    filename_camera_sources = {source.name for source in sources if source.has_filename_cameras}
    for name, source_labels in zip(train_set.source_names, train_set.labels_by_source, strict=True):
        samples = [[train_set.samples[i] for i in train_set.images_by_label[label]] for label in source_labels]
        image_keys = [
            [
                (fingerprints[sample.path], "" if name in filename_camera_sources else sample.camera)
                for sample in person_samples
            ]
            for person_samples in samples
        ]
        content_hash = hash_to_int64(repr(image_keys).encode()) % 2**64
        people_suffix = f" of {len(source_labels):,} people" if needs_labels else ""
        summaries[name] = f"{sum(map(len, image_keys)):,} images{people_suffix} ({content_hash:016x})"
    return TrainingInputs(train_set, validation, seen, summaries)
