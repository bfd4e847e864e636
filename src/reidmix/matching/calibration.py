"""Unsupervised camera calibration: per-camera mean subtraction and partial whitening.

A camera adds a bias to every embedding, and extra variance along a few directions, such as lighting and background.
Both estimates require many distinct people. So each crop is weighted by the inverse of its number of similar crops, and
each estimate is shrunk according to the sum of the weights, which approximates the person count.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.similarity import FloatArray, IndexArray, l2_normalize, sample_evenly
from reidmix.matching.thresholds import Thresholds

MAX_SAMPLE_SIZE = 768  # vectors per camera, evenly spaced
MEAN_SHRINKAGE_MIDPOINT, COVARIANCE_SHRINKAGE_MIDPOINT = 12, 60  # person counts
MAX_COMPONENTS, WHITENING_STRENGTH = 64, 0.2
_MIN_PEOPLE_FOR_WHITENING = 10
# The impostor quantile above which two crops count as one person, and the fallback for models without thresholds.
_SAME_PERSON_FALSE_MATCH_RATE, _DEFAULT_SAME_PERSON_SIMILARITY = 1e-3, 0.6


@dataclass(frozen=True)
class Calibration:
    offsets: FloatArray  # (cameras, dim)
    strengths: FloatArray  # (cameras,), from 0 to 1
    whitening: Mapping[int, FloatArray]  # by camera, D (components, dim): a centred x becomes x − Dᵀ D x

    @classmethod
    def fit(
        cls, fetch_vectors: Callable[[IndexArray], FloatArray], cameras: IndexArray, thresholds: Thresholds | None
    ) -> Self:
        """`cameras` has each row's camera index, contiguous from 0. `fetch_vectors(rows)` returns raw embeddings."""
        same_person_similarity = (
            thresholds.raw["images"].compute_upper_quantile(_SAME_PERSON_FALSE_MATCH_RATE)
            if thresholds
            else _DEFAULT_SAME_PERSON_SIMILARITY
        )
        site_sample = _WeightedSample(fetch_vectors, np.arange(len(cameras)), same_person_similarity)
        site_mean, offsets, strengths, whitening = (
            compute_shrinkage_weight(site_sample.person_count, MEAN_SHRINKAGE_MIDPOINT) * site_sample.mean,
            [],
            [],
            {},
        )
        for camera, rows in enumerate(np.split(np.argsort(cameras, kind="stable"), np.bincount(cameras).cumsum()[:-1])):
            sample = _WeightedSample(fetch_vectors, rows, same_person_similarity)
            strengths.append(strength := compute_shrinkage_weight(sample.person_count, MEAN_SHRINKAGE_MIDPOINT))
            offsets.append(site_mean + strength * (sample.mean - site_mean))
            if sample.person_count >= _MIN_PEOPLE_FOR_WHITENING:
                whitening[camera] = sample.fit_whitening()
        return cls(np.stack(offsets), np.array(strengths, np.float32), whitening)

    @classmethod
    def create_identity(cls, camera_count: int, dim: int) -> Self:
        return cls(np.zeros((camera_count, dim), np.float32), np.zeros(camera_count, np.float32), {})

    def is_reliable(self, cameras: IndexArray) -> NDArray[np.bool_]:
        """Return a mask of the `cameras` whose strength is at least 0.5. Queries from others are more accurate raw."""
        return self.strengths[cameras] >= 0.5

    def transform_query(self, query: FloatArray) -> FloatArray:
        """Return a unit vector whose products with centred vectors approximate those of `query` with whitened ones."""
        correction = sum((matrix @ query @ matrix for matrix in self.whitening.values()), np.zeros_like(query))
        return l2_normalize((query - correction / len(self.offsets)).astype(np.float32))

    def apply(self, vectors: FloatArray, cameras: IndexArray) -> FloatArray:
        """Return `vectors` calibrated and L2-normalised. `cameras` must be indices of fitted cameras."""
        centred = vectors - self.offsets[cameras]
        for camera in self.whitening.keys() & set(cameras.tolist()):
            is_camera, matrix = cameras == camera, self.whitening[camera]
            centred[is_camera] -= centred[is_camera] @ matrix.T @ matrix
        return l2_normalize(centred)


def compute_shrinkage_weight(person_count: Any, midpoint: float) -> Any:
    """Return a weight in 0..1 for an estimate from `person_count` people. It is 0.5 at `midpoint`."""
    return person_count**2 / (person_count**2 + midpoint**2)


class _WeightedSample:
    """A sample of embeddings, weighted so that each person has a total weight of about 1."""

    def __init__(
        self, fetch_vectors: Callable[[IndexArray], FloatArray], rows: IndexArray, same_person_similarity: float
    ) -> None:
        self.vectors = fetch_vectors(rows[sample_evenly(len(rows), MAX_SAMPLE_SIZE)])
        unit_vectors = l2_normalize(self.vectors)
        self.weights = 1 / np.maximum(1, (unit_vectors @ unit_vectors.T >= same_person_similarity).sum(1)).astype(
            np.float32
        )
        self.person_count = float(self.weights.sum())
        self.mean = self.weights @ self.vectors / self.person_count

    def fit_whitening(self) -> FloatArray:
        """Return D, which divides a principal component by √(1 + WHITENING_STRENGTH · w · v).

        v is its variance relative to the mean variance, and w is the shrinkage weight.
        """
        deviations = ((self.vectors - self.mean) * self.weights[:, None] ** 0.5).astype(np.float32, copy=False)
        variances, eigenvectors = np.linalg.eigh(deviations @ deviations.T)
        top_components = slice(-min(MAX_COMPONENTS, deviations.shape[1]), None)
        relative_variances = variances[top_components].clip(0) * deviations.shape[1] / max(1e-12, variances.sum())
        attenuation = (
            1
            - (
                1
                + WHITENING_STRENGTH
                * compute_shrinkage_weight(self.person_count, COVARIANCE_SHRINKAGE_MIDPOINT)
                * relative_variances
            )
            ** -0.5
        )
        return l2_normalize(eigenvectors[:, top_components].T @ deviations) * attenuation[:, None] ** 0.5
