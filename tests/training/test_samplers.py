from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reidmix.training.samplers import TrainSet, oversample_sources, sample_pk_batches
from support.training_runs import create_samples


def test_labels_are_independent_of_source_order():
    samples_a, samples_b = create_samples("a", [2, 1, 3]), create_samples("b", [2, 2])
    train_set = TrainSet({"b": samples_b, "a": samples_a})
    assert train_set.samples == TrainSet({"a": samples_a, "b": samples_b}).samples
    assert train_set.image_labels.tolist() == [0, 0, 1, 1, 1, 2, 2, 3, 3]  # the identity with one image is excluded
    assert train_set.image_sources.tolist() == [0] * 5 + [1] * 4


@given(
    counts=st.lists(st.integers(2, 7), min_size=2, max_size=20),
    people_count=st.integers(2, 24),
    images_per_person=st.integers(2, 5),
)
def test_pk_batches_are_balanced_and_limited_to_available_identities(counts, people_count, images_per_person):
    train_set = TrainSet({"a": create_samples("a", [2, 2]), "b": create_samples("b", counts)})
    for batch in islice(
        sample_pk_batches(
            train_set, train_set.labels_by_source[1], people_count, images_per_person, np.random.default_rng(0)
        ),
        6,
    ):
        assert set(train_set.image_sources[batch]) == {1}
        labels, sizes = np.unique(train_set.image_labels[batch], return_counts=True)
        assert sizes.tolist() == [images_per_person] * min(people_count, len(counts))
        assert len(set(batch)) == sum(min(images_per_person, len(train_set.images_by_label[label])) for label in labels)


@given(seed=st.integers(0, 1000))
def test_sample_across_cameras_covers_all_cameras(seed):
    train_set = TrainSet({"a": create_samples("a", [12])})
    assert {
        train_set.samples[i].camera for i in train_set.sample_across_cameras(0, 3, np.random.default_rng(seed))
    } == {"0", "1", "2"}


def test_small_sources_are_oversampled_according_to_balance():
    train_set = TrainSet({"a": create_samples("a", [2, 2]), "b": create_samples("b", [32, 32])})
    assert oversample_sources(train_set, 0).tolist() == list(range(68))
    for balance, expected_counts in ((0.5, [16, 64]), (1, [64, 64])):
        assert np.bincount(train_set.image_sources[oversample_sources(train_set, balance)]).tolist() == expected_counts
