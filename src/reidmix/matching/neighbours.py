"""Chunked inner products and exact nearest neighbours of unit vectors, on torch kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from reidmix.matching.similarity import FloatArray, IndexArray
from reidmix.runtime.device import frozen_linear

_CHUNK_ELEMENTS = 2**23  # maximum number of similarities in memory
_MIN_CHUNK_ROWS = 128  # smaller chunks are limited by memory bandwidth
_TILE_ROWS, _GROUP_SIZE = 2048, 16


def iterate_similarities(query: FloatArray, gallery: FloatArray) -> Iterator[FloatArray]:
    """Yield one writable row of inner products with `gallery` for each row of `query`."""
    targets = torch.from_numpy(gallery)
    for chunk in torch.from_numpy(query).split(max(_MIN_CHUNK_ROWS, _CHUNK_ELEMENTS // len(gallery))):
        yield from frozen_linear(chunk, targets).numpy()


class Neighbours(NamedTuple):
    rows: IndexArray  # (n, neighbour_count), nearest first; column 0 is the row itself, even with duplicates
    similarities: FloatArray
    min_similarities: FloatArray  # (n,): each row's minimum similarity to any row


def find_nearest_neighbours(vectors: FloatArray, neighbour_count: int) -> Neighbours:
    """Return the exact nearest neighbours of each of `vectors`. Each tile pair is multiplied once, by symmetry."""
    neighbour_count, tiles = min(neighbour_count, len(vectors)), torch.from_numpy(vectors).split(_TILE_ROWS)
    values = [torch.full((len(tile), neighbour_count), -torch.inf) for tile in tiles]
    indices = [torch.zeros(len(tile), neighbour_count, dtype=torch.int64) for tile in tiles]
    min_similarities = [torch.ones(len(tile)) for tile in tiles]

    def merge_tile(tile_index: int, other_index: int, products: Tensor, axis: int) -> None:
        min_similarities[tile_index] = min_similarities[tile_index].minimum(products.amin(axis))
        if tile_index == other_index:
            products.fill_diagonal_(2)
        top_values, columns = _select_top_k(products, neighbour_count, axis, values[tile_index][:, -1:])
        values[tile_index], top_indices = torch.cat([values[tile_index], top_values], 1).topk(neighbour_count)
        indices[tile_index] = torch.cat([indices[tile_index], columns + other_index * _TILE_ROWS], 1).gather(
            1, top_indices
        )

    for index_a, tile in enumerate(tiles):
        for index_b in range(index_a + 1):
            products = frozen_linear(tile, tiles[index_b])
            merge_tile(index_a, index_b, products, 1)
            if index_b < index_a:
                merge_tile(index_b, index_a, products, 0)
    return Neighbours(
        torch.cat(indices).numpy(), torch.cat(values).clamp(max=1).numpy(), torch.cat(min_similarities).numpy()
    )


def _select_top_k(products: Tensor, count: int, axis: int, lower_bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Return `topk` along `axis`, as rows. Only values above each row's `lower_bounds` are guaranteed.

    The highest values are in the groups with the highest maxima, so only those groups are sorted.
    """
    length, rows = products.shape[axis], products if axis else products.T
    if length % _GROUP_SIZE or length < 2 * count * _GROUP_SIZE:
        return rows.topk(min(count, length), sorted=False)
    maxima = products.unflatten(axis, (_GROUP_SIZE, -1)).amax(axis)  # a group's members are strided
    maxima = maxima if axis else maxima.T
    groups = maxima.topk(max(1, min(count, int((maxima > lower_bounds).sum(1).max()))), sorted=False).indices
    columns = (groups[:, :, None] + torch.arange(0, length, length // _GROUP_SIZE)).flatten(1)
    top_values, top_indices = rows.gather(1, columns).topk(min(count, columns.shape[1]), sorted=False)
    return top_values, columns.gather(1, top_indices)
