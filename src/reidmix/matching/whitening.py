"""Closed-form adaptation of an embedding to a site, from possibly incomplete labels.

It shrinks the directions that carry no identity information: within-person variation (within-class covariance
normalisation), between-camera variation (nuisance attribute projection), and the site mean. Unlike calibration, the
result needs no camera id, so it also applies to query images from other sources.
"""

import numpy as np

from reidmix.matching.calibration import MEAN_SHRINKAGE_MIDPOINT, compute_shrinkage_weight
from reidmix.matching.similarity import FloatArray, IndexArray

WITHIN_CLASS_WEIGHT, CAMERA_WEIGHT, MEAN_WEIGHT = 1.0, 3.0, 0.1  # relative to the identity matrix
WHITENING_SHRINKAGE_MIDPOINT = 30  # person count; with few people, these directions also discriminate others


def compute_group_means(vectors: FloatArray, groups: IndexArray) -> tuple[FloatArray, IndexArray]:
    """Return the mean vector of each group, and each row's index into those means."""
    _, group_indices, counts = np.unique(groups, return_inverse=True, return_counts=True)
    np.add.at(sums := np.zeros((len(counts), vectors.shape[1]), np.float32), group_indices, vectors)
    return (sums / counts[:, None]).astype(np.float32), group_indices


def compute_effective_count(people: IndexArray) -> float:
    """Return the effective number of distinct `people` (the inverse Simpson index)."""
    return len(people) ** 2 / float(np.square(np.unique(people, return_counts=True)[1]).sum())


def fit_whitening(vectors: FloatArray, people: IndexArray, cameras: IndexArray) -> FloatArray:
    """Return a symmetric (dim, dim) matrix for unit `vectors`. Its outputs must be L2-normalised again."""
    (row_count, dim), (person_means, people) = vectors.shape, compute_group_means(vectors, people)
    camera_means, cameras = compute_group_means(vectors, cameras)
    mean = person_means.mean(0)
    people_per_camera = np.bincount(np.unique(np.stack([cameras, people]), axis=1)[0])
    camera_weights = (
        np.bincount(cameras) / row_count * compute_shrinkage_weight(people_per_camera, MEAN_SHRINKAGE_MIDPOINT) ** 2
    )
    nuisance = np.concatenate(
        [
            (vectors - person_means[people]) * (WITHIN_CLASS_WEIGHT / row_count) ** 0.5,
            (camera_means - mean) * (CAMERA_WEIGHT * camera_weights[:, None]) ** 0.5,
            mean[None] * MEAN_WEIGHT**0.5,
        ]
    )
    strength = dim * compute_shrinkage_weight(compute_effective_count(people), WHITENING_SHRINKAGE_MIDPOINT) ** 2
    variances, eigenvectors = np.linalg.eigh(strength * nuisance.T @ nuisance)
    return (eigenvectors / np.sqrt(1 + variances.clip(0)) @ eigenvectors.T).astype(np.float32)
