"""Collective operations over several processes, implemented with `torch.distributed`."""

import atexit
import io
import os
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch import distributed as dist

from reidmix.distributed import World


class ProcessGroup(World):
    @classmethod
    def join(cls) -> Self:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size())

    def all_gather(self, rows: Tensor, row_count: int) -> Tensor:
        return _AllGather.apply(rows, self, row_count)

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        if tensors:
            flattened = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flattened)
            parts = flattened.div_(self.world_size).split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def all_reduce_max(self, value: float) -> float:
        dist.all_reduce(tensor := torch.tensor(float(value), dtype=torch.float64), dist.ReduceOp.MAX)
        return tensor.item()

    def broadcast[S](self, value: S) -> S:
        buffer = io.BytesIO()
        if self.is_main:
            torch.save(value, buffer)
        payload = bytearray(int(self.all_reduce_max(buffer.tell())))
        payload[: buffer.tell()] = buffer.getbuffer()
        dist.broadcast(torch.frombuffer(payload, dtype=torch.uint8), 0)
        return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, world: World, row_count: int) -> Tensor:
        ctx.shard, ctx.gradient_scale = world.shard(row_count), world.world_size if world.rank < row_count else 0
        gathered = rows.new_zeros(row_count, *rows.shape[1:])
        if ctx.gradient_scale:
            gathered[ctx.shard] = rows
        dist.all_reduce(gathered)
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Earlier layers process only a shard. Scaling by world_size makes all_reduce_mean correct for all layers.
        return grad[ctx.shard] * ctx.gradient_scale, None, None
