"""Fine-tuning of a student on one site, by distillation from precomputed teacher embeddings.

Each crop's target is the normalised mean of its teacher embedding and its person's centroid. A hinge loss separates it
from the centroids of its person's known negatives.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray
from torch.nn import functional as F

from reidmix.data.records import Sample
from reidmix.matching.similarity import FloatArray, IndexArray, l2_normalize
from reidmix.matching.whitening import compute_effective_count, compute_group_means
from reidmix.models.backbones.cnn import BatchNormBase
from reidmix.models.model_file import Model
from reidmix.models.student import Student
from reidmix.runtime.device import Hardware
from reidmix.training import losses
from reidmix.training.augment import MILD_AUGMENTATION, Augment
from reidmix.training.config import AdamSchedule, DataConfig, Recipe
from reidmix.training.dataloader import Batch
from reidmix.training.samplers import TrainSet, sample_random_batches
from reidmix.training.schedule import Phase, Plan
from reidmix.training.stage import Context, Losses, Method, TrainStage, TrainState

BATCH_SIZE = 32
SCHEDULE = AdamSchedule(epochs=20, warmup_epochs=1, rate=2e-4, weight_decay=0.05, beta2=0.99)
SMALL_SITE_PEOPLE_COUNT = 60  # below this count, the learning rate is halved and batch norm statistics are frozen
MAX_STEPS_PER_PERSON = 8  # more steps overfit to these people and degrade accuracy on others
NEGATIVE_MARGIN = 0.5  # the cosine similarity above which a known negative adds to the loss


class SiteRecipe(Recipe):
    method: str = "student"
    base: Literal["default"] = "default"
    augment: Augment = MILD_AUGMENTATION


class SiteDistillation(Method[SiteRecipe]):
    def __init__(
        self,
        initial_model: Model,
        paths: Sequence[Path],
        teacher_embeddings: FloatArray,
        person_ids: IndexArray,
        negative_pairs: IndexArray,
        epochs: int,
        hardware: Hardware,
    ) -> None:
        """`teacher_embeddings` and `person_ids` have one row per path. `negative_pairs` are pairs of `person_ids`."""
        self.initial_student, self.epochs = cast(Student, initial_model.network), epochs
        centroids, group_indices = compute_group_means(teacher_embeddings, person_ids)
        self.targets, self.centroids = (
            l2_normalize(teacher_embeddings + l2_normalize(centroids)[group_indices]),
            l2_normalize(centroids),
        )
        self.labels, unique_ids = group_indices, np.unique(person_ids)
        pairs = unique_ids.searchsorted(negative_pairs[np.isin(negative_pairs, unique_ids).all(1)])
        self.is_negative_pair = np.zeros((len(unique_ids), len(unique_ids)), bool)
        self.is_negative_pair[*pairs.T] = self.is_negative_pair[*pairs.T[::-1]] = True
        self.is_small_site = compute_effective_count(person_ids) < SMALL_SITE_PEOPLE_COUNT
        schedule = SCHEDULE.copy_with_changes({"rate": SCHEDULE.rate / 2}) if self.is_small_site else SCHEDULE
        recipe = SiteRecipe(
            schedule=schedule, data=DataConfig(size=initial_model.header.size), model=initial_model.header.config
        )
        super().__init__(recipe, TrainSet({"site": [Sample(path, "unlabelled") for path in paths]}), hardware, seed=0)

    def _initialize(self) -> None:
        max_steps = MAX_STEPS_PER_PERSON * compute_effective_count(self.labels)
        self.full_steps = math.ceil(min(max_steps, self.epochs * len(self.train_set) / BATCH_SIZE))

    def build_plan(self, steps: int) -> Plan:
        size = self.recipe.data.size
        phases = [Phase(stage=SiteStage.name, steps=steps, size=size)]
        return Plan(steps=steps, phases=phases, size=size, schedule=self.recipe.schedule, changes=[])

    def _build_state(self, context: Context) -> TrainState:
        student = copy.deepcopy(self.initial_student)
        return TrainState(student, student, [SiteStage(context, student, self)])


class SiteStage(TrainStage[Batch]):
    name = "learn the site"
    decoupled_weight_decay = True

    def __init__(self, context: Context, student: Student, method: SiteDistillation) -> None:
        super().__init__(context, student, context.plan.schedule)
        self.student, self.augment = student, method.recipe.augment
        self.frozen_norms = [
            layer for layer in student.modules() if method.is_small_site and isinstance(layer, BatchNormBase)
        ]
        arrays: list[NDArray[Any]] = [method.targets, method.centroids, method.labels, method.is_negative_pair]
        self.targets, self.centroids, self.labels, self.is_negative_pair = map(context.hardware.to_device, arrays)

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        """Yield batches whose labels are the crops' indices."""
        sampler = sample_random_batches(range(len(self.targets)), BATCH_SIZE, self.context.create_rng(self.name))
        for batch in self.context.load_batches(self.name, sampler, self.augment, start_step):
            yield batch._replace(labels=self.context.hardware.to_device(batch.image_indices.numpy()))

    def compute_losses(self, batch: Batch) -> Iterator[Losses]:
        for layer in self.frozen_norms:
            layer.training = False
        embeddings = F.normalize(self.student.head(self.student.extract_features(batch.pixels)))
        negative_similarities = (embeddings @ self.centroids.T).where(
            self.is_negative_pair[self.labels[batch.labels]], -1
        )
        yield {
            "cosine": losses.compute_cosine_loss(embeddings, self.targets[batch.labels]),
            "strangers": F.relu(negative_similarities.amax(1) - NEGATIVE_MARGIN).mean(),
        }
