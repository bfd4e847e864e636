"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), with sparse matrices: a row has a few dozen neighbours.

With D the squared distance, divided by its row's largest, and V(i) the weights exp(−D) over i's k-reciprocal
neighbours:  J = 1 − Σ min(V(q), V(g)) / Σ max(V(q), V(g)),  and the new distance is (1 − λ) J + λ D.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from reidmix.errors import InputError
from reidmix.matching.neighbours import find_nearest_neighbours, iterate_similarities
from reidmix.matching.similarity import FloatArray, IndexArray

K1, K2, ORIGINAL_DISTANCE_WEIGHT = 20, 6, 0.3
MAX_ROWS = 600_000  # run time is quadratic in the row count


def rerank_similarities(query: FloatArray, gallery: FloatArray) -> Iterator[FloatArray]:
    """For each unit vector in `query`, yield a writable row of 1 − the re-ranked distance to `gallery`.

    `query` and `gallery` are pooled. If they are equal, each row is pooled once.
    """
    if len(query) + len(gallery) > MAX_ROWS:
        raise InputError(f"re-ranking takes at most {MAX_ROWS:,} images, not {len(query) + len(gallery):,}")
    pool = gallery if np.array_equal(query, gallery) else np.concatenate([query, gallery])
    neighbours = find_nearest_neighbours(pool, K1 + 1)
    max_distances = np.maximum(1 - neighbours.min_similarities, 1e-6)  # D = (1 − similarity) / max_distances
    weights = _compute_neighbour_weights(pool, neighbours.rows, max_distances)
    # Maps a neighbour to the gallery rows that have it.
    inverted_index = weights[len(pool) - len(gallery) :].T.tocsr()
    for index, row in enumerate(iterate_similarities(query, gallery)):
        row_slice = slice(*weights.indptr[index : index + 2])
        gallery_rows, shared_weights = _find_shared_weights(
            inverted_index, weights.indices[row_slice], weights.data[row_slice]
        )
        row -= 1
        row *= ORIGINAL_DISTANCE_WEIGHT / max_distances[index]
        row += ORIGINAL_DISTANCE_WEIGHT
        overlap = np.bincount(gallery_rows, shared_weights, len(gallery))[gallery_rows]
        # A repeated index is updated only once.
        row[gallery_rows] += (1 - ORIGINAL_DISTANCE_WEIGHT) * overlap / (2 - overlap)
        yield row


def _compute_neighbour_weights(pool: FloatArray, neighbours: IndexArray, max_distances: FloatArray) -> sparse.csr_array:
    """Return V, with each row replaced by the mean of its K2 nearest rows."""
    reciprocal, half_reciprocal = (_build_reciprocal_adjacency(neighbours[:, : k + 1]) for k in (K1, round(K1 / 2)))
    # Expand the set by a neighbour's K1/2-reciprocal set if more than two thirds of that set is already included.
    expansion = (reciprocal @ half_reciprocal).multiply(reciprocal).tocsr()
    expansion.data = (3 * expansion.data > 2 * half_reciprocal.sum(1)[expansion.indices]).astype(np.float32)
    expansion.eliminate_zeros()
    weights = (reciprocal + expansion @ half_reciprocal).tocsr()
    for row, (start, end) in enumerate(zip(weights.indptr, weights.indptr[1:], strict=False)):
        weights.data[start:end] = pool[weights.indices[start:end]] @ pool[row]
    lengths = np.diff(weights.indptr)
    weights.data = np.exp((weights.data - 1) / max_distances.repeat(lengths))
    weights.data /= weights.sum(1).repeat(lengths)
    closest = neighbours[:, :K2]
    return (_build_adjacency(closest) @ weights / np.float32(closest.shape[1])).tocsr()


def _build_adjacency(neighbours: IndexArray) -> sparse.csr_array:
    starts = np.arange(len(neighbours) + 1) * neighbours.shape[1]
    return sparse.csr_array((np.ones(neighbours.size, np.float32), neighbours.flatten(), starts), [len(neighbours)] * 2)


def _build_reciprocal_adjacency(neighbours: IndexArray) -> sparse.csr_array:
    adjacency = _build_adjacency(neighbours)
    return adjacency.multiply(adjacency.T).tocsr()


def _find_shared_weights(
    inverted_index: sparse.csr_array, neighbours: IndexArray, weights: FloatArray
) -> tuple[IndexArray, FloatArray]:
    """Return each gallery row that has one of `neighbours`, and the minimum of its weight and `weights`."""
    starts, ends = inverted_index.indptr[neighbours], inverted_index.indptr[neighbours + 1]
    lengths = ends - starts
    indices = np.arange(lengths.sum()) + (ends - lengths.cumsum()).repeat(lengths)
    return inverted_index.indices[indices], np.minimum(inverted_index.data[indices], weights.repeat(lengths))
