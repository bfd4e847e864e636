"""CUDA graphs. A GPU finishes a small kernel before Python can launch the next, so the launches are captured once."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_LOCK = threading.RLock()  # CUDA allows a process one capture at a time, and a capture has one set of inputs


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


def _find_cuda_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_cuda]


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Freeing an old graph during a capture would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphRunner[R]:
    """Runs a function eagerly the first time, captures it the second time, and replays the graph from then on.

    A replay runs no Python, so every value that varies between calls must be in the arguments' GPU tensors, in tensors
    that are updated in place, or in `graph_key`. Each combination of key and shapes has its own graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.memory_pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.captures: dict[Hashable, _Capture] = {}
        self.warmed_up = threading.local()  # cuBLAS and cuDNN initialise per thread

    def __call__(self, function: Callable[..., R], *args: Any, graph_key: Hashable = None) -> R:
        inputs = _find_cuda_tensors(args)
        key = (graph_key, *(tensor.shape for tensor in inputs))
        with _LOCK, torch.cuda.device(self.device):
            if key not in self.captures:
                if key not in (warmed_up := vars(self.warmed_up).setdefault("keys", set())):
                    result = self._warm_up(function, args)
                    warmed_up.add(key)
                    return result
                self.captures[key] = self._capture_graph(function, args)
            capture = self.captures[key]
            for static_input, new_input in zip(capture.inputs, inputs, strict=True):
                static_input.copy_(new_input)
            capture.graph.replay()
            return tree_map_only(Tensor, Tensor.clone, capture.outputs)  # the graphs share one memory pool

    def _warm_up(self, function: Callable[..., R], args: tuple[Any, ...]) -> R:
        """Run `function` eagerly on the side stream, so that lazy initialisation (optimiser state) is not captured."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = function(*args)
        torch.cuda.current_stream().wait_stream(self.stream)
        return result

    def _capture_graph(self, function: Callable[..., R], args: tuple[Any, ...]) -> _Capture:
        graph, grad_enabled = torch.cuda.CUDAGraph(), torch.is_grad_enabled()
        # Tensors created in inference mode could be updated in place only by callers in that mode.
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled), _disable_gc():
            static_args = tree_map_only(Tensor, Tensor.clone, args)
            # Other threads, such as the data loader's, keep using the GPU during the capture.
            with torch.cuda.graph(graph, self.memory_pool, self.stream, capture_error_mode="thread_local"):
                outputs = function(*static_args)
        return _Capture(graph, _find_cuda_tensors(static_args), outputs)
