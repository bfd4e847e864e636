"""Scoring of the variants of one run."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from reidmix.data.records import Dataset
from reidmix.distributed import get_world
from reidmix.evaluation.targets import Target
from reidmix.files import compute_sha256, write_text_atomically
from reidmix.media.images import hash_to_int64
from reidmix.models.configs import RamoeConfig
from reidmix.models.encoder import Encoder, load
from reidmix.models.network import NetworkOutput
from reidmix.protocols.tasks import Task

TargetScores = list[dict[str, Any]]  # for each target, as `evaluate --json`, with the run's steps and changes


@dataclass
class RunScorer:
    """Scores tasks with one model. RaMoE variants differ only in mixing, so they share each target's network output."""

    model: Path
    device: str
    precision: str
    _outputs: dict[Path, NetworkOutput] = field(default_factory=dict)

    def __call__(self, task: Task) -> TargetScores:
        """Score `task`, or return the cached scores for the same model checksum, variant, precision and data."""
        cache_path = _get_cache_path(self.model, task, self.precision) if get_world().is_main else None
        if cached_scores := get_world().broadcast(
            json.loads(cache_path.read_bytes()) if cache_path and cache_path.exists() else None
        ):
            return cached_scores
        encoder = load(self.model, device=self.device, precision=self.precision, settings=task.variant.scoring_settings)
        plan_summary = {key: encoder.header.training["plan"][key] for key in ("steps", "changes")}
        scores = [
            self._load_target(dataset, encoder).compute_scores().as_dict() | plan_summary
            for dataset in task.targets.values()
        ]
        if cache_path:
            write_text_atomically(cache_path, json.dumps(scores))
        return scores

    def _load_target(self, dataset: Dataset, encoder: Encoder) -> Target:
        if not isinstance(encoder.header.config, RamoeConfig):
            return Target.from_encoder(dataset, encoder)
        if dataset.path not in self._outputs:
            self._outputs[dataset.path] = Target.from_encoder(dataset, self._full_mixture_encoder).output
        return Target(dataset, encoder.model, self._outputs[dataset.path])

    @cached_property
    def _full_mixture_encoder(self) -> Encoder:
        settings = {"model.voting": True, "model.expert": ""}  # so that the output has the relevance
        return load(self.model, device=self.device, precision=self.precision, settings=settings)


def _get_cache_path(model: Path, task: Task, precision: str) -> Path:
    def get_mtime_ns(path: Path) -> int:
        return (path if path.exists() else path.parent).stat().st_mtime_ns  # the image may be inside a container file

    data_signature = [
        (
            [(sample, get_mtime_ns(sample.path)) for sample in target.test_samples],
            [len(trial.query) for trial in target.trials],
        )
        for target in task.targets.values()
    ]
    key = (
        hash_to_int64(
            ascii((compute_sha256(model), dict(task.variant.scoring_settings), precision, data_signature)).encode()
        )
        % 2**64
    )
    return model.with_name(f"scores-{key:016x}.json")
