"""Array types, L2 normalisation, pairwise similarities and evenly spaced sampling."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
IndexArray = NDArray[np.intp]


def l2_normalize(vectors: FloatArray) -> FloatArray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def compute_pairwise_similarities(vectors: FloatArray) -> FloatArray:
    """Return the inner product of each unordered pair of distinct rows of `vectors`."""
    return (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]


def sample_evenly(population_size: int, max_count: int) -> IndexArray:
    """Return up to `max_count` evenly spaced indices in range(`population_size`)."""
    return np.linspace(0, population_size - 1, min(max_count, population_size)).astype(np.intp)
