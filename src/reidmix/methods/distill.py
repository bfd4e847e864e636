"""Knowledge distillation: a student is trained to reproduce a teacher's embeddings from augmented images.

The student is a small CNN, or CLIP at a small input size. There are three modes:
- By image: the teacher embeds each image once, and the student matches that embedding. It needs no labels.
- By identity: the target of an identity's images is the mean embedding of two of them. The teacher embeds fewer images.
- Online: the teacher embeds every augmented view, so views may mix two people. It needs a GPU.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Literal, Self, cast

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.configs import LoraConfig, StudentConfig
from reidmix.models.lora import LoraAdapterNet
from reidmix.models.model_file import Model
from reidmix.models.student import Student
from reidmix.runtime.compilation import compile_if_enabled
from reidmix.settings import Proportion
from reidmix.training import losses
from reidmix.training.augment import (
    DEGRADED_CAMERA_AUGMENTATION,
    MILD_AUGMENTATION,
    Augment,
    apply_mixup,
    apply_vertical_cutmix,
)
from reidmix.training.config import AdamSchedule, DataConfig, Recipe
from reidmix.training.dataloader import Batch
from reidmix.training.muon import Muon
from reidmix.training.samplers import Indices, oversample_sources, sample_pk_batches, sample_random_batches
from reidmix.training.schedule import Phase, Plan, describe_deviations
from reidmix.training.stage import EMBED_BATCH_SIZE, CacheFeatures, Context, Losses, Method, TrainStage, TrainState

AnyStudent = Student | LoraAdapterNet
CACHED_IMAGES_PER_PERSON = 2  # from different cameras if possible
IDENTITY_LOSS_WEIGHT, TEMPERATURE = 0.3, 0.07


class StudentData(DataConfig):
    size: tuple[int, int] = (160, 80)
    batch: int = Field(64, ge=2, le=16384, description="Batch size.")
    by_person: bool = Field(False, description="Distil by identity: its mean embedding is the target. Needs labels.")
    live: bool = Field(False, description="Distil online: the teacher embeds every augmented view.")
    spliced: Proportion = Field(0.5, description="Online only: the fraction of a batch that gets vertical CutMix.")
    mixup: Proportion = Field(0, description="Online only: the fraction of a batch that is blended with another image.")
    balance: Proportion = Field(
        0, description="Online only: a source's share is its size to the power of 1 − this. At 1, all are equal."
    )

    @model_validator(mode="after")
    def _validate_mode(self) -> Self:
        if self.by_person and self.live:
            raise ValueError("by_person and live cannot both be true")
        return self

    @property
    def needs_labels(self) -> bool:
        return self.by_person


class StudentSchedule(AdamSchedule):
    rate: float = Field(8e-4, gt=0)
    warmup_epochs: float = Field(2, ge=0)
    weight_decay: float = Field(0.05, ge=0)
    beta2: float = Field(0.99, ge=0, lt=1)
    visits: int = Field(
        16, ge=1, description="A shortened run keeps only as many images, or identities, as it can sample this often."
    )
    optimizer: Literal["adamw", "muon"] = Field("adamw", description="`adamw`, or `muon` for the weight matrices.")


class DistillRecipe(Recipe):
    method: str = "student"
    base: Literal["default"] = "default"
    data: StudentData = StudentData()
    augment: Augment = MILD_AUGMENTATION
    schedule: StudentSchedule = StudentSchedule()


class StudentRecipe(DistillRecipe):
    model: StudentConfig = StudentConfig()


class ClipStudentRecipe(DistillRecipe):
    method: str = "clip-student"
    data: StudentData = StudentData(size=(192, 96), live=True)
    augment: Augment = DEGRADED_CAMERA_AUGMENTATION
    model: LoraConfig = LoraConfig(rank=64)
    schedule: StudentSchedule = StudentSchedule(rate=4e-4, weight_decay=0.01, beta2=0.98)

    @model_validator(mode="after")
    def _validate_no_experts(self) -> Self:
        if self.model.experts:
            raise ValueError("a student's batches mix the sources, so model.experts must be false")
        return self


class Distillation(Method[DistillRecipe]):
    needs_teacher = True
    teacher: Model

    def _initialize(self) -> None:
        recipe = self.recipe
        self.full_steps = recipe.schedule.epochs * math.ceil(len(self.train_set) / recipe.data.batch)

    def build_plan(self, steps: int) -> Plan:
        data, schedule = self.recipe.data, self.recipe.schedule
        cached_image_count = len(self.train_set)
        phases = [Phase(stage=DistillStage.name, steps=steps, size=data.size)]
        changes = describe_deviations(phases, self.full_steps, data.size)
        if data.live:  # the images are read at the teacher's size
            phases = [Phase(stage=DistillStage.name, steps=steps, size=self.teacher.header.size)]
            return Plan(steps=steps, phases=phases, size=data.size, schedule=schedule, changes=changes)
        if steps < self.full_steps and not data.by_person:
            cached_image_count = min(
                cached_image_count,
                EMBED_BATCH_SIZE * math.ceil(max(1, steps / schedule.visits) * data.batch / EMBED_BATCH_SIZE),
            )
            if cached_image_count < len(self.train_set):
                changes.append(f"training uses {cached_image_count:,} of {len(self.train_set):,} images")
        plan = Plan(steps=steps, phases=phases, size=data.size, schedule=schedule, changes=changes)
        if data.by_person:
            plan = self.limit_identities(plan, data.batch, schedule.visits)
            cached_image_count = CACHED_IMAGES_PER_PERSON * len(
                self.select_subset(plan.people_per_source).images_by_label
            )
        cache_phase = Phase(
            stage=CacheTeacher.name,
            steps=math.ceil(cached_image_count / EMBED_BATCH_SIZE),
            size=self.teacher.header.size,
        )
        return plan.model_copy(update={"phases": [cache_phase, *phases]})

    def _create_student(self) -> AnyStudent:
        config = cast(StudentConfig, self.recipe.model)
        return Student(config, config.pretrained and self.initial_weights is None, self.hardware.dtype)

    def _build_state(self, context: Context) -> TrainState:
        by_person = self.recipe.data.by_person
        student = self._create_student()
        if self.recipe.data.live:
            student.to(self.hardware.device)
            return TrainState(student, student, [DistillOnline(context, self.teacher, student, self.recipe)])
        cache = TeacherCache(context, student.dim, by_person)
        modules = nn.ModuleDict({"model": student, "lessons": cache}).to(self.hardware.device)
        distill_stage = (DistillIdentities if by_person else DistillImages)(context, cache, student, self.recipe)
        return TrainState(student, modules, [CacheTeacher(context, cache, self.teacher), distill_stage])


class ClipDistillation(Distillation):
    def _initialize(self) -> None:
        super()._initialize()
        self.tower = self._load_image_tower(ClipCheckpoint(self.recipe.model.backbone))

    def _create_student(self) -> AnyStudent:
        return LoraAdapterNet(cast(LoraConfig, self.recipe.model), self.tower, source_count=1)


class TeacherCache(nn.Module):
    """The indices of the images that the teacher embeds, and their embeddings."""

    def __init__(self, context: Context, dim: int, by_person: bool) -> None:
        super().__init__()
        train_set, rng = context.train_set, context.create_rng("lessons")
        self.image_indices: Indices
        if by_person:
            self.image_indices = np.concatenate(
                [
                    train_set.sample_across_cameras(label, CACHED_IMAGES_PER_PERSON, rng)
                    for label in range(len(train_set.images_by_label))
                ]
            )
        else:  # round-robin over the sources, so that a small source is fully used beside a large one
            source_ranks = np.concatenate(
                [rng.permutation(image_count) for image_count in np.bincount(train_set.image_sources)]
            )
            self.image_indices = np.sort(
                np.argsort(source_ranks, kind="stable")[
                    : context.plan.count_steps(CacheTeacher.name) * EMBED_BATCH_SIZE
                ]
            )
        # The teacher's embeddings. The attribute name is a checkpoint key.
        self.answers = nn.Buffer(torch.zeros(len(self.image_indices), dim, dtype=torch.float16))


class CacheTeacher(CacheFeatures):
    name = "teach"

    def __init__(self, context: Context, cache: TeacherCache, teacher: Model) -> None:
        super().__init__(context, cache.image_indices, teacher.build_embed_fn(context.hardware), cache.answers)


def _compute_distillation_losses(embeddings: Tensor, targets: Tensor, class_vectors: Tensor, labels: Tensor) -> Losses:
    """Return the cosine loss to `targets` and a cross-entropy over `class_vectors`, for hard or soft `labels`."""
    return {
        "cosine": losses.compute_cosine_loss(embeddings, targets),
        "identity": IDENTITY_LOSS_WEIGHT
        * losses.compute_id_loss(embeddings / TEMPERATURE, class_vectors, labels, smoothing=0),
    }


class DistillStage(TrainStage[Batch]):
    name = "imitate"
    decoupled_weight_decay = True

    def __init__(self, context: Context, student: AnyStudent, recipe: DistillRecipe) -> None:
        self.student, self.recipe, self.augment = student, recipe, recipe.augment
        super().__init__(context, student, context.plan.schedule)
        self.compute_features = compile_if_enabled(student.extract_features)

    def _create_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if self.recipe.schedule.optimizer == "adamw":
            return super()._create_optimizer(parameters)
        settings = self.settings
        return Muon(self.student, settings.rate, settings.beta2, settings.weight_decay)

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        sampler = self._create_sampler(self.recipe.data.batch, self.context.create_rng(self.name))
        return self.context.load_batches(self.name, islice(sampler, self.steps), self.augment, start_step)

    @abstractmethod
    def _create_sampler(self, batch_size: int, rng: np.random.Generator) -> Iterator[Indices]: ...

    def _embed_batch(self, batch: Batch) -> Tensor:
        pooled = self.compute_features(batch.pixels)
        return F.normalize(self.student.head(self.context.world.all_gather(pooled, len(batch.labels))))


class DistillOnline(DistillStage):
    def __init__(self, context: Context, teacher: Model, student: AnyStudent, recipe: DistillRecipe) -> None:
        super().__init__(context, student, recipe)
        self.embed_with_teacher = compile_if_enabled(teacher.build_embed_fn(context.hardware))

    def _create_sampler(self, batch_size: int, rng: np.random.Generator) -> Iterator[Indices]:
        return sample_random_batches(
            oversample_sources(self.context.train_set, self.recipe.data.balance), batch_size, rng
        )

    def compute_losses(self, batch: Batch) -> Iterator[Losses]:
        pixels = apply_vertical_cutmix(apply_mixup(batch.pixels, self.recipe.data.mixup), self.recipe.data.spliced)
        with torch.no_grad():
            targets = self.context.world.all_gather(self.embed_with_teacher(pixels), len(batch.labels))
        pixels = F.interpolate(pixels, self.recipe.data.size, mode="bilinear")
        soft_labels = (targets @ targets.T / TEMPERATURE).softmax(1)
        embeddings = self._embed_batch(batch._replace(pixels=pixels))
        yield _compute_distillation_losses(embeddings, targets, targets, soft_labels)


class DistillFromCache(DistillStage):
    def __init__(self, context: Context, cache: TeacherCache, student: AnyStudent, recipe: DistillRecipe) -> None:
        super().__init__(context, student, recipe)
        self.cache = cache


class DistillImages(DistillFromCache):
    def _create_sampler(self, batch_size: int, rng: np.random.Generator) -> Iterator[Indices]:
        return sample_random_batches(self.cache.image_indices, batch_size, rng)

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        """Yield batches whose labels are indices into the teacher cache."""
        for batch in super().iter_batches(start_step):
            cache_indices = self.cache.image_indices.searchsorted(batch.image_indices.numpy())
            yield batch._replace(labels=self.context.hardware.to_device(cache_indices))

    def compute_losses(self, batch: Batch) -> Iterator[Losses]:
        yield {"cosine": losses.compute_cosine_loss(self._embed_batch(batch), self.cache.answers[batch.labels].float())}


class DistillIdentities(DistillFromCache):
    """Samples identities uniformly, and also classifies each image among the mean embeddings of all identities."""

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        self.identity_means = F.normalize(
            self.cache.answers.unflatten(0, (-1, CACHED_IMAGES_PER_PERSON)).float().sum(1)
        )
        return super().iter_batches(start_step)

    def _create_sampler(self, batch_size: int, rng: np.random.Generator) -> Iterator[Indices]:
        train_set = self.context.train_set
        return sample_pk_batches(train_set, range(len(train_set.images_by_label)), batch_size, 1, rng)

    def compute_losses(self, batch: Batch) -> Iterator[Losses]:
        yield _compute_distillation_losses(
            self._embed_batch(batch), self.identity_means[batch.labels], self.identity_means, batch.labels
        )
