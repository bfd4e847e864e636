"""Transfer of probes and thresholds from a parent model to a model derived from it, without labels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from reidmix.matching.fitting import transfer_thresholds
from reidmix.matching.similarity import FloatArray, IndexArray, sample_evenly
from reidmix.matching.thresholds import Thresholds
from reidmix.models.encoder import Encoder, load
from reidmix.models.header import Header
from reidmix.models.model_file import Model
from reidmix.training.stage import Method

MAX_COMPARED_IMAGES = 384
MIN_COMPARED_IMAGES = 40  # to transfer thresholds


def inherit_probes(
    header: Header, parent: Header, parent_embeddings: FloatArray, child_embeddings: FloatArray
) -> Header:
    """Return `header` with the probes of `parent`, mapped using both models' embeddings of the same images."""
    return header.model_copy(
        update={"probes": parent.probes and parent.probes.transfer_to_model(parent_embeddings, child_embeddings)}
    )


def inherit_thresholds(
    header: Header,
    parent: Header,
    parent_embeddings: FloatArray,
    child_embeddings: FloatArray,
    paths: Sequence[Path],
    cameras: IndexArray,
) -> Header:
    """Return `header` with the thresholds of `parent` transferred, or those of the bundled `fast` if it has none."""
    if len(paths) < MIN_COMPARED_IMAGES:
        return header.model_copy(update={"thresholds": parent.thresholds})
    if not (thresholds := parent.thresholds):
        fallback_encoder = load("fast")
        thresholds = cast(Thresholds, fallback_encoder.header.thresholds)
        parent_embeddings = fallback_encoder.embed(paths)
    return header.model_copy(
        update={"thresholds": transfer_thresholds(thresholds, parent_embeddings, child_embeddings, cameras)}
    )


def prepare_inheritance(method: Method[Any], parent: Model | None) -> Callable[[Model], Model]:
    """Return a function that adds the probes of `parent` to the trained model, and thresholds to a student with none.

    Supervised fine-tuning inherits no thresholds: it separates its training identities, so their similarities do not
    represent unseen identities.
    """
    if not parent or not (method.teacher or parent.header.probes):
        return lambda model: model
    samples = [method.train_set.samples[index] for index in sample_evenly(len(method.train_set), MAX_COMPARED_IMAGES)]
    paths = [sample.path for sample in samples]
    cameras = np.unique([sample.camera for sample in samples], return_inverse=True)[1]
    parent_embeddings, parent_header = Encoder.from_model(parent, method.hardware).embed(paths), parent.header

    def apply_inheritance(model: Model) -> Model:
        model.network.to(method.hardware.device).eval()
        child_embeddings = Encoder.from_model(model, method.hardware).embed(paths)
        header = inherit_probes(model.header, parent_header, parent_embeddings, child_embeddings)
        if method.teacher and not header.thresholds:
            header = inherit_thresholds(header, parent_header, parent_embeddings, child_embeddings, paths, cameras)
        return replace(model, header=header)

    return apply_inheritance
