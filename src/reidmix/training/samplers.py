"""The training set, and seeded batch samplers: random, P×K and hard-negative."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reidmix.data.records import Sample, group_by_person
from reidmix.progress import log

Indices = NDArray[np.int64]


class TrainSet:
    """The images of all sources, ordered by source name and person, with consecutive integer labels.

    Identities with a single image are excluded, because they have no positive pair.
    """

    def __init__(self, sources: Mapping[str, Sequence[Sample]]) -> None:
        self.source_names = sorted(sources)
        groups_by_source = [
            [group for group in group_by_person(sources[name]).values() if len(group) > 1] for name in self.source_names
        ]
        groups = [group for source in groups_by_source for group in source]
        self.samples = [sample for group in groups for sample in group]
        people_counts, image_counts = [len(source) for source in groups_by_source], [len(group) for group in groups]
        self.labels_by_source = _build_consecutive_ranges(people_counts)  # source index -> range of labels
        self.images_by_label = _build_consecutive_ranges(image_counts)  # label -> range of image indices
        self.image_labels: Indices = np.repeat(np.arange(len(groups)), image_counts)
        self.image_sources: Indices = np.repeat(np.arange(len(groups_by_source)), people_counts)[self.image_labels]

    def __len__(self) -> int:
        return len(self.samples)

    def sample_people(self, max_count: int, rng: np.random.Generator) -> TrainSet:
        """Return a training set with at most `max_count` randomly selected identities per source."""
        selected_labels = [np.sort(rng.permutation(labels)[:max_count]) for labels in self.labels_by_source]
        selected_samples = [
            [self.samples[i] for label in labels for i in self.images_by_label[label]] for labels in selected_labels
        ]
        return TrainSet(dict(zip(self.source_names, selected_samples, strict=True)))

    def sample_across_cameras(self, label: int, max_count: int, rng: np.random.Generator) -> Indices:
        """Return up to `max_count` image indices of the identity `label`, from as many cameras as possible."""
        image_indices = rng.permutation(self.images_by_label[label])
        counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        camera_ranks = [next(counters[self.samples[i].camera]) for i in image_indices]
        return image_indices[np.argsort(camera_ranks, kind="stable")[:max_count]]


def _build_consecutive_ranges(lengths: Sequence[int]) -> list[range]:
    return [range(*bounds) for bounds in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def count_people_per_batch(
    source_names: Sequence[str], label_ranges: Sequence[range], requested_count: int
) -> list[int]:
    """Return each source's identity count per batch, with a warning if it is below `requested_count`."""
    for name, labels in zip(source_names, label_ranges, strict=True):
        if len(labels) < requested_count:
            log.warning(
                "%s: has only %d people, fewer than the %d requested per batch", name, len(labels), requested_count
            )
    return [min(requested_count, len(labels)) for labels in label_ranges]


def oversample_sources(train_set: TrainSet, balance: float) -> Indices:
    """Return all image indices, repeated so that a source's share is proportional to size ** (1 − `balance`)."""
    sizes = np.bincount(train_set.image_sources)
    repeats = np.rint((sizes.max() / sizes) ** balance).astype(int)
    return np.arange(len(train_set)).repeat(repeats[train_set.image_sources])


def sample_random_batches(
    items: Sequence[int] | Indices, batch_size: int, rng: np.random.Generator
) -> Iterator[Indices]:
    """Yield an infinite sequence of batches of up to `batch_size` distinct `items`, reshuffled after each epoch."""
    batch_size = min(batch_size, len(items))
    while True:
        order = rng.permutation(items)
        for start in range(0, len(order) - batch_size + 1, batch_size):
            yield order[start : start + batch_size]


def sample_pk_batches(
    train_set: TrainSet, labels: range, people_count: int, images_per_person: int, rng: np.random.Generator
) -> Iterator[Indices]:
    """Yield an infinite sequence of batches of `people_count` × `images_per_person` (Hermans et al., 2017).

    The images of an identity with fewer than `images_per_person` are repeated.
    """
    for selected_labels in sample_random_batches(labels, people_count, rng):
        yield _sample_images(train_set, selected_labels, images_per_person, rng)


def sample_image_weighted_pk_batches(
    train_set: TrainSet, labels: range, people_count: int, images_per_person: int, rng: np.random.Generator
) -> Iterator[Indices]:
    """Yield P×K batches with identities sampled in proportion to their image counts, as in pooled datasets."""
    counts = np.array([len(train_set.images_by_label[label]) for label in labels])
    while True:
        selected_labels = rng.choice(labels, min(people_count, len(labels)), replace=False, p=counts / counts.sum())
        yield _sample_images(train_set, selected_labels, images_per_person, rng)


def _sample_images(train_set: TrainSet, labels: Indices, images_per_person: int, rng: np.random.Generator) -> Indices:
    return np.concatenate(
        [np.resize(rng.permutation(train_set.images_by_label[label]), images_per_person) for label in labels]
    )


_SIMILARITY_CHUNK_SIZE = 4096  # identities per similarity matrix, which keeps the time linear in the identity count
_CANDIDATES_PER_MEMBER = 4  # nearest neighbours considered for each member of a group


def group_similar_identities(memory: Tensor, group_size: int, rng: np.random.Generator) -> Indices:
    """Order identities so that each consecutive `group_size` of them are similar in `memory` (identities, dim).

    Identities without an entry in the memory bank are ordered randomly.
    """
    shuffled, groups = rng.permutation(len(memory)), []
    for chunk in np.array_split(shuffled, -(-len(memory) // _SIMILARITY_CHUNK_SIZE)):
        embeddings = memory[torch.from_numpy(chunk)]
        similarities, is_unassigned = (embeddings @ embeddings.T).numpy(), np.ones(len(chunk), bool)
        for anchor in range(len(chunk)):
            if is_unassigned[anchor]:
                is_unassigned[anchor] = False
                candidates = np.flatnonzero(is_unassigned)
                ranking = np.argsort(-similarities[anchor, candidates], kind="stable")
                nearest = candidates[ranking[: _CANDIDATES_PER_MEMBER * (group_size - 1)]]
                members = rng.permutation(nearest)[: group_size - 1]
                is_unassigned[members] = False
                groups.append(chunk[[anchor, *members]])
    # The last groups had few candidates. Shuffling distributes them over the batches.
    full_groups = [group for group in groups if len(group) == group_size]
    return np.concatenate(
        [
            *(full_groups[index] for index in rng.permutation(len(full_groups))),
            *(group for group in groups if len(group) < group_size),
        ]
    )


def sample_hard_negative_batches(
    train_set: TrainSet,
    labels: range,
    memory: Tensor,
    people_count: int,
    images_per_person: int,
    group_size: int,
    rng: np.random.Generator,
) -> Iterator[Indices]:
    """Yield P×K batches of one source, built from groups of `group_size` identities that are similar in `memory`.

    Each identity is sampled about once before any is repeated.
    """
    people_count = min(people_count, len(labels))
    while True:
        order = labels.start + group_similar_identities(
            memory[labels.start : labels.stop], min(group_size, people_count), rng
        )
        for start in range(0, len(order) - people_count + 1, people_count):
            selected_labels = order[start : start + people_count]
            yield np.concatenate(
                [
                    np.resize(train_set.sample_across_cameras(label, images_per_person, rng), images_per_person)
                    for label in selected_labels
                ]
            )


def sample_domains(train_set: TrainSet, steps: int, rng: np.random.Generator) -> Indices:
    """Return the source index of each step. A source's weight is identities × (images per identity) ** 0.25."""
    people_counts = np.array([len(labels) for labels in train_set.labels_by_source])
    weights = people_counts * (np.bincount(train_set.image_sources) / people_counts) ** 0.25
    quantiles = (np.arange(steps) + rng.random()) / steps
    return rng.permutation(np.searchsorted(weights.cumsum()[:-1] / weights.sum(), quantiles))
