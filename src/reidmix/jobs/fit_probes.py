"""Fitting and evaluation of a model's linear probes for search by clothing."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reidmix import outputs
from reidmix.data import audit
from reidmix.errors import InputError, format_truncated_list
from reidmix.evaluation.metrics import compute_average_precision
from reidmix.files import Paths, StrPath, as_paths
from reidmix.gallery.search.attributes import ClothingQuery
from reidmix.jobs.clothing_labels import read_clothing_labels
from reidmix.matching import clothing
from reidmix.matching.clothing import Description, Term
from reidmix.matching.probes import MIN_EXAMPLES_PER_CLASS, Probes, fit_probe_weights
from reidmix.matching.similarity import FloatArray, IndexArray
from reidmix.models import model_file
from reidmix.models.encoder import Encoder, as_encoder
from reidmix.models.exported import reject_exported_model

MIN_RELEVANT_IMAGES = 10  # descriptions with fewer relevant images are not scored


class ClothingScores(NamedTuple):
    """mAP in percent, and the number of descriptions averaged. The mAP is NaN if that number is 0."""

    single_term_map: float
    term_count: int
    colour_pair_map: float
    colour_pair_count: int


@dataclass(frozen=True)
class FittedProbes:
    positive_counts: dict[str, int]  # the number of positive images of each attribute with a probe
    scores: dict[str, ClothingScores]  # by validation file


def fit_probes(
    labels: Paths,
    out: StrPath,
    model: Encoder | StrPath | None = None,
    *,
    validate: Paths = (),
    overwrite: bool = False,
) -> FittedProbes:
    """Write a copy of the model with new probes. `labels` and `validate` are CSV files of `path` and `wearing`."""
    outputs.check_replaceable(Path(out), overwrite)
    label_files, validation_sets = as_paths(labels), {path: read_clothing_labels([path]) for path in as_paths(validate)}
    paths, label_matrix = read_clothing_labels(label_files)
    fingerprints, findings = audit.scan_images(
        [*paths, *(path for validation_paths, _ in validation_sets.values() for path in validation_paths)]
    )
    findings.raise_on_errors()
    training_fingerprints = {fingerprints[path] for path in paths}
    for file, (validation_paths, _) in validation_sets.items():
        if leaked_paths := [path for path in validation_paths if fingerprints[path] in training_fingerprints]:
            raise InputError(
                f"{file}: {len(leaked_paths):,} of its images are also among the labels "
                f"({format_truncated_list(leaked_paths, 2)})"
            )
    if not (
        has_enough_examples := np.minimum((label_matrix == 1).sum(0), (label_matrix == 0).sum(0))
        >= MIN_EXAMPLES_PER_CLASS
    ).any():
        raise InputError(
            f"{format_truncated_list(label_files)}: no attribute has {MIN_EXAMPLES_PER_CLASS} positive and "
            f"{MIN_EXAMPLES_PER_CLASS} negative images"
        )
    encoder, names = as_encoder(model), list(compress(clothing.ATTRIBUTES, has_enough_examples))
    reject_exported_model(encoder.model, out)
    probes = Probes.from_matrix(
        names,
        fit_probe_weights(encoder.embed(paths), label_matrix[:, has_enough_examples]),
        [file.stem for file in label_files],
    )
    header = encoder.header.model_copy(update={"probes": probes})
    outputs.write_files(
        {Path(out): model_file.serialize_model(replace(encoder.model, header=header))}, overwrite, private=False
    )
    scores = {
        str(file): score_probes(probes, encoder.embed(validation_paths), validation_labels)
        for file, (validation_paths, validation_labels) in validation_sets.items()
    }
    return FittedProbes(
        dict(zip(names, (label_matrix[:, has_enough_examples] == 1).sum(0).tolist(), strict=True)), scores
    )


def score_probes(probes: Probes, vectors: FloatArray, labels: FloatArray) -> ClothingScores:
    def rank_images(names: Sequence[str]) -> IndexArray:
        return ClothingQuery(Description([Term((name,)) for name in names]), probes).rank(vectors, len(vectors))[0]

    return score_descriptions(rank_images, labels, probes.names)


def score_descriptions(
    rank_images: Callable[[Sequence[str]], IndexArray], labels: FloatArray, names: Sequence[str]
) -> ClothingScores:
    """Score a query for each attribute, and each (top, bottom) colour pair. `rank_images` orders all images."""

    def compute_map_and_count(descriptions: Iterable[Sequence[str]]) -> tuple[float, int]:
        precisions = []
        for attributes in descriptions:
            columns = labels[:, [clothing.ATTRIBUTES.index(name) for name in attributes]]
            is_labelled, is_relevant = np.isfinite(columns.sum(1)), columns.prod(1) == 1
            if is_relevant.sum() >= MIN_RELEVANT_IMAGES:
                ranked_relevance = is_relevant[order := rank_images(attributes)][is_labelled[order]]
                precisions.append(100 * compute_average_precision(np.flatnonzero(ranked_relevance) + 1))
        return float(np.mean(precisions)) if precisions else math.nan, len(precisions)

    colours = ([name for name in group if name in names] for group in (clothing.TOPS, clothing.BOTTOMS))
    return ClothingScores(*compute_map_and_count([name] for name in names), *compute_map_and_count(product(*colours)))
