"""A gallery as a dataset. Its stored crops are the images, and its people are the labels."""

from pathlib import Path

from reidmix.data.records import ALL_AGAINST_ALL, Dataset, Sample, Trial
from reidmix.errors import InputError
from reidmix.media.embedded import format_crop_name
from reidmix.storage.database import Database
from reidmix.storage.repositories import sightings

MIN_LABEL_CONFIDENCE = 0.7  # of a link that serves as a label; a verified sighting has 1


def read_gallery(directory: Path) -> Dataset:
    """A sighting that is unlinked, or below `MIN_LABEL_CONFIDENCE`, has no label. Only distillation uses it."""
    with Database(directory) as database, database.read() as transaction:
        crop_sets = sightings.list_crop_sets(transaction, MIN_LABEL_CONFIDENCE)
    samples = [
        Sample(blob_path / format_crop_name(index), f"{directory.name} {person_id}" if person_id else "", camera or "")
        for blob_path, crop_count, camera, person_id in crop_sets
        for index in range(crop_count)
    ]
    if not samples:
        raise InputError(f"{directory}: the gallery is empty")
    labelled = [sample for sample in samples if sample.person]
    rule = f"{ALL_AGAINST_ALL}; labelled by the gallery's own links, which favour its model"
    return Dataset(directory.name, directory, samples, samples, [Trial(labelled, labelled)], rule)
