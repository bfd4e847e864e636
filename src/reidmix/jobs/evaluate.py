"""Evaluation of a model on datasets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reidmix import outputs
from reidmix.data import audit
from reidmix.data.reading import read_datasets
from reidmix.distributed import get_world
from reidmix.errors import InputError
from reidmix.evaluation.details import compute_details
from reidmix.evaluation.targets import METRICS, Target, TargetScores
from reidmix.files import Paths, StrPath
from reidmix.jobs.galleries import link_galleries
from reidmix.models.encoder import Encoder, as_encoder
from reidmix.reports.pages import validate_report_path


@dataclass(frozen=True)
class Evaluation:
    targets: list[TargetScores]

    @property
    def mean(self) -> dict[str, float]:
        """The unweighted mean of each metric over the targets."""
        return {key: float(np.mean([getattr(target, key) for target in self.targets])) for key in METRICS}

    def as_dict(self) -> dict[str, Any]:
        return {"targets": [target.as_dict() for target in self.targets], "mean": self.mean}


def evaluate(
    data: Paths,
    model: Encoder | StrPath | None = None,
    *,
    rerank: bool = False,
    calibrate: bool = False,
    allow_seen: bool = False,
    report: StrPath | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score a model on each dataset, and optionally write an HTML report.

    Images or people from the model's training data raise InputError unless `allow_seen` is set. `rerank` and
    `calibrate` both use the target's images, without their labels.
    """
    validate_report_path(report if get_world().is_main else None, overwrite)
    if not (datasets := read_datasets(link_galleries(data))):
        raise InputError("data contains no dataset path")
    encoder = as_encoder(model)
    fingerprints, findings = audit.scan_images(sample.path for dataset in datasets for sample in dataset.test_samples)
    seen_flags = []
    for dataset in datasets:
        leak_findings = audit.check_leakage(
            encoder.model.seen, "the model's training data", dataset, dataset.test_samples, fingerprints
        )
        seen_flags.append(bool(leak_findings.errors))
        leak_errors = (
            []
            if allow_seen
            else [f"{leak}. --allow-seen scores it anyway, with a label" for leak in leak_findings.errors]
        )
        findings += audit.Findings(leak_errors, leak_findings.warnings)
        findings += audit.check_test_samples(dataset, fingerprints)
    findings.raise_on_errors()

    scores, details = [], []
    for dataset, is_seen in zip(datasets, seen_flags, strict=True):
        target = Target.from_encoder(dataset, encoder, calibrate, rerank)
        scores.append(target.compute_scores(seen_in_training=is_seen))
        if report is not None and encoder.hardware.world.is_main:
            details.append(compute_details(target))
    evaluation = Evaluation(scores)
    if report is not None and details:
        from reidmix.evaluation.report import render_report  # matplotlib is slow to import

        outputs.write_files({Path(report): render_report(encoder.header, scores, evaluation.mean, details)}, overwrite)
    return evaluation
