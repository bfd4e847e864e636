"""The interface of an encoder's inference backend."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from reidmix.matching.similarity import FloatArray
from reidmix.media.tensors import Pixels, Size
from reidmix.models.header import Header

if TYPE_CHECKING:
    from reidmix.models.model_file import Model
    from reidmix.runtime.device import Hardware


def get_default_batch_size(size: Size, on_cpu: bool) -> int:
    """Return the batch size for images of `size`. On a CPU it is small enough that a block's activations fit in the
    cache.
    """
    return max(1, (8 if on_cpu else 128) * 256 * 128 // (size[0] * size[1]))


class Runner(ABC):
    header: Header
    dim: int
    on_cpu: bool = True
    decoder_count: int = 0  # workers that decode images concurrently with GPU inference

    @abstractmethod
    def __call__(self, pixels: Pixels, mix: bool) -> tuple[FloatArray, FloatArray]:
        """Return the fields of a `NetworkOutput`. If `mix`, the features are the final embeddings."""

    @abstractmethod
    def get_torch_model(self) -> tuple[Model, Hardware]:
        """Return the torch model and its hardware, loading them if necessary."""
