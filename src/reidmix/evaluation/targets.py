"""Evaluation of one dataset under its protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from reidmix.data.audit import has_cross_camera_matches
from reidmix.data.records import Dataset, Sample, Trial
from reidmix.evaluation.metrics import Scores, score
from reidmix.matching.calibration import Calibration
from reidmix.matching.fitting import LabelledSite
from reidmix.matching.similarity import FloatArray
from reidmix.models.encoder import Encoder
from reidmix.models.model_file import Model
from reidmix.models.network import NetworkOutput

METRICS = {"map": "mAP", "rank1": "Rank-1", "rank5": "Rank-5", "rank10": "Rank-10", "minp": "mINP"}
_RELEVANCE_DESCRIPTIONS = {
    "gallery": "the target's gallery images, unlabelled",
    "all": "all the target's images, unlabelled",
    "stored": "a site's unlabelled images, as stored by adapt",
}


@dataclass(frozen=True, eq=False, repr=False)
class TargetScores(Scores):
    """One dataset's scores, averaged over its splits. `queries`, `skipped` and `gallery` are counts per split."""

    name: str
    rule: str  # a description of the splits, the exclusions and any use of target images
    gallery: int
    splits: int
    map_deviation: float  # the standard deviation across splits
    uses_target_images: bool  # for expert weighting, calibration or re-ranking
    seen_in_training: bool

    def summary(self) -> str:
        return f"mAP {self.map:.1f}, Rank-1 {self.rank1:.1f} ({self.rule}; {self.skipped:,} queries skipped)"

    def as_dict(self) -> dict[str, Any]:
        other_fields = {key: value for key, value in vars(self).items() if key != "cmc"}
        return {key: getattr(self, key) for key in ("name", *METRICS)} | other_fields | {"cmc": self.cmc.tolist()}


class LabelledRows(NamedTuple):
    """The embeddings and labels of a trial's query set or gallery set."""

    embeddings: FloatArray
    people: list[str]
    cameras: list[str] | list[int]


class Target:
    """A dataset, and the network output for `dataset.test_samples`, in that order."""

    def __init__(
        self, dataset: Dataset, model: Model, output: NetworkOutput, calibrate: bool = False, rerank: bool = False
    ) -> None:
        self.dataset, self.network, self.output = dataset, model.network, output
        self.thresholds, self.calibrate, self.rerank = model.header.thresholds, calibrate, rerank
        self.camera_rule = has_cross_camera_matches(dataset)
        self._row_by_sample = {sample: row for row, sample in enumerate(dataset.test_samples)}

    @classmethod
    def from_encoder(cls, dataset: Dataset, encoder: Encoder, calibrate: bool = False, rerank: bool = False) -> Target:
        return cls(
            dataset,
            encoder.model,
            encoder.encode_distributed([sample.path for sample in dataset.test_samples]),
            calibrate,
            rerank,
        )

    def get_labelled_embeddings(self) -> LabelledSite:
        return list(self._row_by_sample), self.network.mix_features(self.output.features).numpy()

    def compute_relevance(self, trial: Trial) -> Tensor | None:
        """Return the mean relevance (voters, sources) for `trial`, or None if the network uses no target images."""
        if self.network.relevance_source not in ("gallery", "all"):
            return None
        samples = {*trial.gallery, *(trial.query if self.network.relevance_source == "all" else ())}
        return self.output.relevance[sorted(self._row_by_sample[sample] for sample in samples)].mean(0)

    def embed_trial(self, trial: Trial) -> tuple[LabelledRows, LabelledRows]:
        index_by_sample = {sample: row for row, sample in enumerate(dict.fromkeys([*trial.query, *trial.gallery]))}
        features = self.output.features[[self._row_by_sample[sample] for sample in index_by_sample]]
        embeddings = self.network.mix_features(features, self.compute_relevance(trial)).numpy()
        if self.calibrate:
            camera_codes = np.unique([sample.camera for sample in index_by_sample], return_inverse=True)[1]
            embeddings = Calibration.fit(embeddings.__getitem__, camera_codes, self.thresholds).apply(
                embeddings, camera_codes
            )

        def select_rows(samples: Sequence[Sample]) -> LabelledRows:
            rows = [index_by_sample[sample] for sample in samples]
            # Without the camera rule each image gets a unique camera id, which still excludes self-matches.
            cameras = [sample.camera for sample in samples] if self.camera_rule else rows
            return LabelledRows(embeddings[rows], [sample.person for sample in samples], cameras)

        return select_rows(trial.query), select_rows(trial.gallery)

    def compute_scores(self, seen_in_training: bool = False) -> TargetScores:
        dataset, trial_scores = self.dataset, []
        for query, gallery in map(self.embed_trial, dataset.trials):
            ids = {"query_ids": query.people, "gallery_ids": gallery.people}
            cameras = {"query_cameras": query.cameras, "gallery_cameras": gallery.cameras}
            trial_scores.append(score(query.embeddings, gallery.embeddings, **ids, **cameras, rerank=self.rerank))
        rule_parts = [dataset.rule, "same-camera matches left out" if self.camera_rule else "no camera rule"]
        if relevance_source := self.network.relevance_source:
            rule_parts.append(f"experts weighed on {_RELEVANCE_DESCRIPTIONS[relevance_source]}")
        if self.calibrate:
            rule_parts.append("cameras calibrated on the target's images, unlabelled")
        if self.rerank:
            rule_parts.append("re-ranked among the target's images")
        if seen_in_training:
            rule_parts.append("SEEN IN TRAINING")
        return TargetScores(
            map=float(np.mean([trial.map for trial in trial_scores])),
            minp=float(np.mean([trial.minp for trial in trial_scores])),
            cmc=np.mean([trial.cmc for trial in trial_scores], 0),
            queries=min(trial.queries for trial in trial_scores),
            skipped=max(trial.skipped for trial in trial_scores),
            camera_rule=self.camera_rule,
            name=dataset.name,
            rule="; ".join(rule_parts),
            gallery=len(dataset.trials[0].gallery),
            splits=len(trial_scores),
            map_deviation=float(np.std([trial.map for trial in trial_scores])),
            uses_target_images=bool(relevance_source) or self.calibrate or self.rerank,
            seen_in_training=seen_in_training,
        )
