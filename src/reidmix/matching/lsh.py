"""Approximate search in a large gallery, by SimHash, a locality-sensitive hash (Charikar, 2002).

Two vectors lie on different sides of a random hyperplane with a probability of their angle over π. The index needs no
training and no graph. So insertion, deletion and filtering need no rebuild, and insertion order has no effect.
"""

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.similarity import FloatArray, IndexArray

HASH_BITS = 768
HASH_WORDS = HASH_BITS // 64
# The first pass compares these words of every row, and keeps this fraction for the full comparison.
_COARSE_WORDS, _COARSE_KEEP_FRACTION = 4, 1 / 32
_MIN_COARSE_FACTOR = 16  # the coarse pass keeps at least this many times the requested rows
_BLOCK_ROWS = 2**15  # sized so that temporaries fit in the CPU cache

HashArray = NDArray[np.uint64]


def generate_hyperplanes(dim: int) -> bytes:
    """Return HASH_BITS random hyperplanes as float16 bytes, orthogonal as far as `dim` allows."""
    orthogonal = np.linalg.qr(np.random.default_rng(0).standard_normal((max(HASH_BITS, dim), min(HASH_BITS, dim))))[0]
    return (orthogonal if dim < HASH_BITS else orthogonal.T).astype("<f2").tobytes()


def read_hyperplanes(content: bytes) -> FloatArray:
    return np.frombuffer(content, "<f2").reshape(HASH_BITS, -1).astype(np.float32)


def compute_simhashes(vectors: FloatArray, hyperplanes: FloatArray) -> HashArray:
    """Return the hashes of `vectors`, of shape (rows, HASH_WORDS)."""
    return np.packbits(vectors @ hyperplanes.T > 0, axis=1).view("<u8")


class SimHashIndex:
    def __init__(self, hashes: HashArray, cameras: IndexArray, camera_count: int, hyperplanes: FloatArray) -> None:
        """Sort the rows by camera, so that each camera's distance bias applies to a contiguous range."""
        self.order, self.camera_row_counts = (
            np.argsort(cameras, kind="stable"),
            np.bincount(cameras, minlength=camera_count),
        )
        self.hashes, self.cameras, self.hyperplanes = hashes[self.order], cameras[self.order], hyperplanes
        self.coarse_hashes = np.ascontiguousarray(self.hashes[:, :_COARSE_WORDS].T)

    def find_candidates(
        self, query: FloatArray, offsets: FloatArray, allowed: NDArray[np.bool_] | None, count: int
    ) -> IndexArray:
        """Return about `count` of the `allowed` rows nearest the unit `query`, after subtracting camera `offsets`."""
        (query_hash,) = compute_simhashes(query[None], self.hyperplanes)
        camera_bias = offsets @ query * np.float32(64 / np.pi)  # Hamming distance per 64-bit word
        candidates = None if allowed is None else np.flatnonzero(allowed[self.order])
        if candidates is None or len(candidates) > _MIN_COARSE_FACTOR * count:
            candidates = self._select_coarsely(query_hash, camera_bias, candidates, count)
        hamming_distances = np.bitwise_count(self.hashes.take(candidates, 0) ^ query_hash).astype(np.float32) @ np.ones(
            HASH_WORDS, np.float32
        )
        order = np.argpartition(
            hamming_distances + HASH_WORDS * camera_bias[self.cameras[candidates]], min(count, len(candidates)) - 1
        )
        return np.sort(self.order[candidates[order[:count]]])

    def _select_coarsely(
        self, query_hash: HashArray, camera_bias: FloatArray, allowed_indices: IndexArray | None, count: int
    ) -> IndexArray:
        """Return the indices whose first words are nearest those of `query_hash`."""
        distances = (camera_bias * _COARSE_WORDS).round().astype(np.int16).repeat(self.camera_row_counts)
        for start in range(0, len(distances), _BLOCK_ROWS):
            bit_counts = np.bitwise_count(
                self.coarse_hashes[:, start : start + _BLOCK_ROWS] ^ query_hash[:_COARSE_WORDS, None]
            )
            # uint8 overflows only if all 256 bits differ, and the second pass drops such a row.
            distances[start : start + _BLOCK_ROWS] += bit_counts.sum(0, dtype=np.uint8)
        distances = distances if allowed_indices is None else distances[allowed_indices]
        candidates = _select_lowest(
            distances, max(_MIN_COARSE_FACTOR * count, int(_COARSE_KEEP_FRACTION * len(distances)))
        )
        return candidates if allowed_indices is None else allowed_indices[candidates]


def _select_lowest(distances: NDArray[np.int16], count: int) -> IndexArray:
    """Return the indices of about `count` lowest `distances`. The cut-off is estimated from every 16th row.

    That sample is unbiased, because a camera's rows are in hash order.
    """
    sample = np.sort(distances[::16], kind="stable")  # radix sort
    return np.flatnonzero(distances <= sample[count // 16]) if count // 16 < len(sample) else np.arange(len(distances))
