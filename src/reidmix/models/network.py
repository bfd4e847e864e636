"""The interface of a network, as the encoder, the model file and the trainer use it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from reidmix.errors import InputError, format_suggestion
from reidmix.runtime.device import Hardware


class NetworkOutput(NamedTuple):
    """A network's output for a batch, one row per image, in fp32."""

    features: Tensor  # input of `Network.mix_features`
    relevance: Tensor  # (images, voters, sources); 0 voters if the network has no voting


InferenceFn = Callable[[Tensor], NetworkOutput]


def find_expert_index(name: str, sources: Sequence[str]) -> int | None:
    """Return the index in `sources` of the setting `model.expert`, or None if it is empty."""
    if name and name not in sources:
        raise InputError(f"model.expert: no source is named {name!r}; {format_suggestion(name, sources)}")
    return sources.index(name) if name else None


class Network(nn.Module, ABC):
    """The state dict contains only trained tensors."""

    dim: int  # embedding dimension
    voter_names: Sequence[str] = ()  # a name for each row of `NetworkOutput.relevance`
    # For experts that are weighted per site: the target's "gallery", "all" target images, or the "stored" relevance.
    relevance_source = ""

    def __init__(self) -> None:
        super().__init__()
        self.whitening: Tensor | None  # (dim, dim), fitted to a site
        self.register_buffer("whitening", None)

    @abstractmethod
    def build_inference_fn(self) -> InferenceFn:
        """Return an inference function with the current weights, for RGB in 0..1, (B, 3, H, W)."""

    def build_fastest_inference_fn(self, size: tuple[int, int], hardware: Hardware) -> InferenceFn:
        """Like `build_inference_fn`, on the fastest runtime for `size` and `hardware`."""
        return self.build_inference_fn()

    def mix_features(self, features: Tensor, relevance: Tensor | None = None) -> Tensor:
        """Return unit embeddings (B, dim). `relevance` is the site's mean, for a network that weights its experts per
        site.
        """
        mixed = self._combine_experts(features, relevance)
        return mixed if self.whitening is None else F.normalize(F.linear(mixed, self.whitening.to(mixed.device)))

    def _combine_experts(self, features: Tensor, relevance: Tensor | None) -> Tensor:
        return features

    def apply_whitening(self, matrix: Tensor) -> None:
        """Make `mix_features` multiply each embedding by `matrix` and renormalise it."""
        self.whitening = matrix if self.whitening is None else matrix @ self.whitening.cpu()

    def get_site_relevance(self, output: NetworkOutput) -> Tensor:
        """Return the relevance (voters, sources) that applies when `mix_features` is called without `relevance`."""
        return output.relevance.mean(0)

    def compute_weights(self, relevance: Tensor) -> Tensor:
        """Convert a mean `relevance` to expert weights (voters, sources)."""
        return relevance

    def build_embed_fn(self, infer: InferenceFn | None = None) -> Callable[[Tensor], Tensor]:
        """Return a function from pixels to unit embeddings. `infer` defaults to `build_inference_fn()`."""
        infer = infer or self.build_inference_fn()
        return lambda pixels: self.mix_features(infer(pixels).features)
