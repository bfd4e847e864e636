"""Initialisation of a new run from the weights of a trained model, for fine-tuning."""

from collections.abc import Sequence

from reidmix.errors import InputError
from reidmix.files import StrPath, compute_sha256
from reidmix.models import model_file
from reidmix.models.header import resolve_model_path
from reidmix.models.network import Network
from reidmix.progress import log

_PER_SOURCE_MODULES = {"experts", "voter"}  # submodules that are specific to the training sources
_PER_SITE_KEYS = ("stored_relevance", "whitening")  # fitted by `adapt`; invalid once the weights change
_HEAD_KEYS = ("projection.weight", "head.1.weight", "head.1.bias")  # project into a teacher's embedding space


class InitialWeights:
    def __init__(self, location: StrPath) -> None:
        self.path = resolve_model_path(location)
        self.header, self.state, self.seen = model_file.read_model_contents(self.path)
        self.checksum = compute_sha256(self.path)

    def load_into(self, network: Network, sources: Sequence[str], backbone_sha256: str | None) -> None:
        """Load the weights into a new `network`. If `sources` differ, the experts and the voter are reinitialised.

        A student's linear head is also reinitialised if the new teacher has a different embedding dimension.
        """
        if backbone_sha256 != self.header.backbone_sha256:
            raise InputError(f"{self.path}: was trained on a different backbone than this run's (SHA-256 mismatch)")
        initial_state = network.state_dict()
        has_same_sources = list(sources) == self.header.sources or self.header.method == "baseline"

        has_new_head_shape = any(
            getattr(initial_state.get(key), "shape", 0) != getattr(self.state.get(key), "shape", 0)
            for key in _HEAD_KEYS
        )
        excluded_keys = _PER_SITE_KEYS + (_HEAD_KEYS if has_new_head_shape else ())

        def is_transferable(name: str) -> bool:
            return name not in excluded_keys and (has_same_sources or not _PER_SOURCE_MODULES & {*name.split(".")})

        transferred_state = {name: tensor for name, tensor in self.state.items() if is_transferable(name)}
        shapes = (
            {name: tensor.shape for name, tensor in state.items() if is_transferable(name)}
            for state in (transferred_state, initial_state)
        )
        if next(shapes) != next(shapes):
            raise InputError(
                f"{self.path}: its weight shapes do not match this run's model.* settings; do not override them"
            )
        if not transferred_state:
            raise InputError(f"{self.path}: contains only experts of other sources, so no weights can be loaded")
        if not has_same_sources and any(_PER_SOURCE_MODULES & {*name.split(".")} for name in initial_state):
            log.info("The sources differ from those of %s, so the experts are reinitialised", self.path)
        network.load_state_dict(initial_state | transferred_state)
