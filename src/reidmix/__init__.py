"""Person re-identification on cameras the model was never trained on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reidmix.errors import InputError

if TYPE_CHECKING:
    from reidmix.evaluation.metrics import Scores, score
    from reidmix.gallery.gallery import Gallery
    from reidmix.gallery.info import info
    from reidmix.jobs.adapt import adapt
    from reidmix.jobs.check import check
    from reidmix.jobs.evaluate import evaluate
    from reidmix.jobs.export import export
    from reidmix.jobs.fit_probes import fit_probes
    from reidmix.jobs.track import track
    from reidmix.jobs.train import train
    from reidmix.media.video import Video
    from reidmix.models.encoder import Encoder, load
    from reidmix.protocols.job import protocol
    from reidmix.server.app import serve
    from reidmix.tracking.tracker import Tracker

__version__ = "0.6.0"
__all__ = [
    "Encoder",
    "Gallery",
    "InputError",
    "Scores",
    "Tracker",
    "Video",
    "adapt",
    "check",
    "evaluate",
    "export",
    "fit_probes",
    "info",
    "load",
    "protocol",
    "score",
    "serve",
    "track",
    "train",
]

# Public name -> module. Imported lazily, so that `reidmix --help` does not import torch.
_LAZY_MODULES = {
    "Encoder": "models.encoder",
    "Gallery": "gallery.gallery",
    "Scores": "evaluation.metrics",
    "Tracker": "tracking.tracker",
    "Video": "media.video",
    "adapt": "jobs.adapt",
    "check": "jobs.check",
    "evaluate": "jobs.evaluate",
    "export": "jobs.export",
    "fit_probes": "jobs.fit_probes",
    "info": "gallery.info",
    "load": "models.encoder",
    "protocol": "protocols.job",
    "score": "evaluation.metrics",
    "serve": "server.app",
    "track": "jobs.track",
    "train": "jobs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'reidmix' has no attribute {name!r}")
    return getattr(import_module(f"reidmix.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
