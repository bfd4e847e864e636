"""A sample of a gallery's crops, with pseudo-labels.

A track's frames are one person, simultaneous tracks of a camera are different people, and verified sightings are fixed.
The other labels come from linking the sample again on a teacher's embeddings. Nothing is written to the gallery.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.data.galleries import MIN_LABEL_CONFIDENCE
from reidmix.errors import InputError
from reidmix.gallery.boxes import BoxReader, create_box_reader
from reidmix.gallery.identities.clustering import cluster_sightings
from reidmix.gallery.identities.spatiotemporal import find_cannot_link_pairs
from reidmix.gallery.search.vector_index import EmptyGallery
from reidmix.matching.calibration import Calibration
from reidmix.matching.grading import ImpostorDistribution
from reidmix.matching.linking import LinkModel
from reidmix.matching.similarity import FloatArray, IndexArray, sample_evenly
from reidmix.matching.whitening import compute_group_means
from reidmix.media.embedded import format_crop_name
from reidmix.media.images import truncate_hash
from reidmix.models.encoder import Encoder
from reidmix.progress import Progress
from reidmix.storage.database import Database
from reidmix.storage.records import Correction
from reidmix.storage.repositories import people as people_repository
from reidmix.storage.repositories import sightings

MAX_CROPS, MAX_CROPS_PER_PERSON = 8192, 64
_BATCH_SIZE = 64  # crops that are embedded between two checks of the deadline


@dataclass(frozen=True)
class SiteSample:
    """One row for each crop."""

    paths: list[Path]
    sighting_ids: IndexArray
    cameras: IndexArray
    vectors: FloatArray  # the teacher's
    people: IndexArray  # from 0, without gaps
    negative_pairs: IndexArray  # (pairs, 2): people who are known to be different
    source_fingerprints: list[int]  # the fingerprints of the files that the crops are from


def sample_site(database: Database, teacher: Encoder, deadline: float) -> SiteSample:
    """Sample people at random, as many as `teacher` can embed before `deadline`, a value of `time.monotonic`."""
    with database.read() as transaction:
        records = sightings.read_index_rows(transaction)
        if not len(records := records[np.argsort(records["sort_key"], kind="stable")]):
            raise EmptyGallery(f"{database.directory}: the gallery is empty")
        members = np.sort(
            people_repository.read_all_memberships(transaction), order=["correction", "confidence"]
        ).tolist()
        rejections = people_repository.list_rejections(transaction)
        crops = _sample_crops(records, {sighting_id: person for sighting_id, person, *_ in members})
        if not crops:
            raise InputError(f"{database.directory}: no sighting is linked yet; try again when linking has finished")
        sampled = {
            s.id: s for s in sightings.list_sightings(transaction, {int(records["id"][row]) for row, _ in crops})
        }
        paths = [
            sightings.get_blob_path(transaction, sampled[records["id"][row]]) / format_crop_name(index)
            for row, index in crops
        ]
        read_boxes = create_box_reader(transaction, sampled)
    parts: list[FloatArray] = []
    with Progress("Embedding the site", len(paths)) as progress:
        for start in range(0, len(paths), _BATCH_SIZE):
            parts.append(teacher.embed(paths[start : start + _BATCH_SIZE]))
            progress.advance(len(parts[-1]))
            if time.monotonic() > deadline:
                break
    vectors = np.concatenate(parts)
    rows, track_indices = np.unique([row for row, _ in crops[: len(vectors)]], return_inverse=True)
    table = records[rows]
    table["crop_count"] = np.bincount(track_indices)
    verified = {
        sighting_id: person for sighting_id, person, _, correction in members if correction == Correction.VERIFIED
    }
    verified_ids = np.array([verified.get(sighting_id, -1) for sighting_id in table["id"].tolist()])

    people = _link_sample(table, compute_group_means(vectors, track_indices)[0], verified_ids, teacher, read_boxes)
    simultaneous_pairs = find_cannot_link_pairs(
        table, lambda row: read_boxes(int(table["id"][row])), np.ones(len(table), bool)
    )
    row_by_id = {sighting_id: row for row, sighting_id in enumerate(table["id"].tolist())}
    # `members` is ordered so that a person's most confident pinned sighting comes last.
    anchor_by_person = {
        person: row_by_id[sighting_id]
        for sighting_id, person, _, correction in members
        if correction and sighting_id in row_by_id
    }
    rejected = [
        (row_by_id[sighting_id], anchor_by_person[person])
        for sighting_id, person in rejections
        if sighting_id in row_by_id and person in anchor_by_person
    ]
    negative_pairs = people[np.array([*simultaneous_pairs, *rejected], np.intp).reshape(-1, 2)]
    negative_pairs = np.unique(negative_pairs[negative_pairs[:, 0] != negative_pairs[:, 1]], axis=0)
    source_fingerprints = [
        truncate_hash(key) for key in {sampled[sighting_id].source.content_hash for sighting_id in table["id"].tolist()}
    ]
    crop_records = table[track_indices]
    return SiteSample(
        paths[: len(vectors)],
        crop_records["id"],
        crop_records["camera_id"],
        vectors,
        people[track_indices],
        negative_pairs,
        source_fingerprints,
    )


def _sample_crops(records: NDArray[Any], person_by_id: Mapping[int, int]) -> list[tuple[int, int]]:
    """Return the row and the index of each sampled crop, person by person, in a random order of people."""
    rows_by_person = defaultdict(list)
    for row, sighting_id in enumerate(records["id"].tolist()):
        if sighting_id in person_by_id:
            rows_by_person[person_by_id[sighting_id]].append(row)
    row_groups, sampled_crops = list(rows_by_person.values()), list[tuple[int, int]]()
    for person in np.random.default_rng(0).permutation(len(row_groups))[:MAX_CROPS]:
        own_crops = [
            (row, crop_index) for row in row_groups[person] for crop_index in range(records["crop_count"][row])
        ]
        sampled_crops += [own_crops[index] for index in sample_evenly(len(own_crops), MAX_CROPS_PER_PERSON)]
    return sampled_crops[:MAX_CROPS]


def _link_sample(
    table: NDArray[Any], vectors: FloatArray, verified_ids: IndexArray, teacher: Encoder, read_boxes: BoxReader
) -> IndexArray:
    """Return each track's person. A track below `MIN_LABEL_CONFIDENCE` becomes a separate person."""
    thresholds, cameras = teacher.header.thresholds, np.unique(table["camera_id"], return_inverse=True)[1]
    calibration = Calibration.fit(vectors.__getitem__, cameras, thresholds)
    vectors, labels = calibration.apply(vectors, cameras), verified_ids
    if (verified_ids < 0).any():
        strength = float(calibration.strengths[cameras].mean())
        model = LinkModel(
            ImpostorDistribution.from_thresholds(thresholds, strength)
            if thresholds
            else ImpostorDistribution.from_vectors(vectors),
            len(table),
        )
        cluster, confidence = cluster_sightings(table, vectors, verified_ids, verified_ids, model, read_boxes)
        for person in np.unique(verified_ids[verified_ids >= 0]):  # clustering skips people without a new neighbour
            cluster[verified_ids == person] = cluster[verified_ids == person][0]
        labels = np.where(confidence >= MIN_LABEL_CONFIDENCE, cluster, len(table) + np.arange(len(table)))
    return np.unique(labels, return_inverse=True)[1]
