"""Data parallelism under `torchrun`. In a single process, every collective is a no-op and torch is not imported.

Each process runs the backbone on its shard of one global batch. The features are then gathered, so every process
computes the same losses on the whole batch, and hard examples are mined across all processes.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class World:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """True for rank 0, the only process that writes files."""
        return self.rank == 0

    def shard(self, row_count: int) -> slice:
        """Return this process's interleaved slice of `row_count` rows. If it would be empty, return row 0."""
        return slice(self.rank, row_count, self.world_size) if self.rank < row_count else slice(0, min(row_count, 1))

    def all_gather(self, rows: Tensor, row_count: int) -> Tensor:
        """Concatenate the shards in row order. With `all_reduce_mean`, the gradients equal those of one process."""
        return rows

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the processes."""

    def all_reduce_max(self, value: float) -> float:
        """Return the maximum of `value` over the processes, so that all agree on a time or a signal flag."""
        return value

    def barrier(self) -> None:
        """Block until every process has called this method."""
        self.all_reduce_max(0)

    def broadcast[S](self, value: S) -> S:
        """Return the main process's `value`: tensors and primitive types, deserialised with `weights_only`."""
        return value


_world = World()


def get_world() -> World:
    return _world


def join() -> World:
    """Join the process group that `torchrun` started. All processes must then make the same calls to reidmix's jobs."""
    global _world
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from reidmix.distributed.process_group import ProcessGroup

        _world = ProcessGroup.join()
    return _world
