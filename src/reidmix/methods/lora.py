"""The default recipe: parameter-efficient fine-tuning of CLIP, with LoRA and a mixture of adapters.

It has one stage. The losses are a supervised contrastive loss (Khosla et al., 2020) and a cross-entropy against a
memory bank (Xiao et al., 2017). Batches come from hard-negative sampling. The network is in `models/lora.py`.
"""

import math
from collections.abc import Iterator
from typing import Literal, cast

import torch
from pydantic import Field
from torch import nn
from torch.nn import functional as F

from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.configs import LoraConfig
from reidmix.models.lora import LoraAdapterNet
from reidmix.models.model_file import Model
from reidmix.settings import Settings
from reidmix.training import losses
from reidmix.training.augment import DEGRADED_CAMERA_AUGMENTATION, Augment
from reidmix.training.config import AdamSchedule, PkDataConfig, Recipe, ResizingSchedule
from reidmix.training.dataloader import Batch
from reidmix.training.samplers import count_people_per_batch, sample_domains, sample_hard_negative_batches
from reidmix.training.schedule import Plan, build_resize_phases, build_resize_schedule, describe_deviations
from reidmix.training.stage import Context, Losses, Method, TrainStage, TrainState

LORA_RESIZE_SCHEDULE = build_resize_schedule(500, 400, 400, 1500)
MIN_EPOCH_STEPS = 40  # each sampler epoch restarts the data loader


class HardNegativeData(PkDataConfig):
    people: int = Field(24, ge=2, le=4096)
    images_per_person: int = Field(2, ge=2, le=64)
    look_alikes: int = Field(
        4, ge=1, le=4096, description="Hard-negative sampling: the size of a group of similar identities. 1 is random."
    )


class LoraSchedule(ResizingSchedule):
    epochs: int = Field(20, ge=1)
    rate: float = Field(
        2.5e-4, gt=0, description="Peak learning rate for 1,000 steps. N steps multiply it by (N/1,000)^−¼, up to 1.6."
    )
    warmup_epochs: float = Field(1.6, ge=0)
    weight_decay: float = Field(0.01, ge=0)
    beta2: float = Field(0.98, ge=0, lt=1)
    full_augmentation_from: int = Field(
        0,
        ge=0,
        description="A run that samples fewer images than this weakens noise, shading, shear, grey, occlusion and "
        "truncation in proportion.",
    )


class ContrastiveLosses(Settings):
    temperature: float = Field(0.07, gt=0, description="Softmax temperature of both losses.")
    memory: float = Field(
        0, ge=0, description="Weight of the memory-bank loss. The bank holds a moving average of each identity."
    )


class LoraRecipe(Recipe):
    method: str = "moda"
    base: Literal["default"] = "default"
    data: HardNegativeData = HardNegativeData()
    augment: Augment = DEGRADED_CAMERA_AUGMENTATION
    model: LoraConfig = LoraConfig(experts=True, bottleneck=48)
    schedule: LoraSchedule = LoraSchedule(full_augmentation_from=100_000)
    loss: ContrastiveLosses = ContrastiveLosses(memory=1)

    def get_augmentation(self, steps: int) -> Augment:
        image_count = steps * self.data.people * self.data.images_per_person
        threshold = self.schedule.full_augmentation_from
        return self.augment.scale_degradations(image_count / threshold) if image_count < threshold else self.augment


class LoraMethod(Method[LoraRecipe]):
    def _initialize(self) -> None:
        recipe, train_set = self.recipe, self.train_set
        self.tower = self._load_image_tower(ClipCheckpoint(recipe.model.backbone))
        batch_size = (
            max(count_people_per_batch(train_set.source_names, train_set.labels_by_source, recipe.data.people))
            * recipe.data.images_per_person
        )
        self.full_steps = recipe.schedule.epochs * math.ceil(len(train_set) / batch_size)

    def build_plan(self, steps: int) -> Plan:
        schedule, size = self.recipe.schedule, self.recipe.data.size
        resizing = LORA_RESIZE_SCHEDULE if schedule.low_resolution_first else ()
        phases = build_resize_phases(
            ContrastiveStage.name, steps, self.full_steps, size, self.tower.patch_size, resizing
        )
        learning_rate = schedule.rate * min(1.6, (steps / 1000) ** -0.25)
        scaled_schedule = AdamSchedule(
            **schedule.model_dump(include={*AdamSchedule.model_fields}) | {"rate": learning_rate}
        )
        changes = describe_deviations(phases, self.full_steps, size)
        if steps < self.full_steps and self.recipe.get_augmentation(steps) != self.recipe.augment:
            changes.append("the augmentation strength is reduced")
        return Plan(steps=steps, phases=phases, size=phases[-1].size or size, schedule=scaled_schedule, changes=changes)

    def _build_state(self, context: Context) -> TrainState:
        model = LoraAdapterNet(self.recipe.model, self.tower, len(context.train_set.source_names))
        memory = MemoryBank(len(context.train_set.images_by_label), model.dim)
        modules = nn.ModuleDict({"model": model, "looks": memory}).to(self.hardware.device)
        return TrainState(model, modules, [ContrastiveStage(context, model, memory, self.recipe)])

    def finalize_model(self, model: Model) -> Model:
        network = cast(LoraAdapterNet, model.network).merge_experts()
        return Model(model.header.model_copy(update={"config": network.config}), network, model.seen)


class MemoryBank(nn.Module):
    """A moving average of each identity's embedding, as a unit vector. It is zero until the identity is sampled."""

    def __init__(self, identity_count: int, width: int) -> None:
        super().__init__()
        self.latest = nn.Buffer(torch.zeros(identity_count, width))
        self.at_round_start = nn.Buffer(torch.zeros(identity_count, width))  # the sampler's only input during an epoch

    def update(self, labels: torch.Tensor, embeddings: torch.Tensor) -> None:
        updated = F.normalize(self.latest[labels] + 2 * F.normalize(embeddings))
        self.latest[labels] = updated.where(updated.isfinite(), self.latest[labels])


class ContrastiveStage(TrainStage[Batch]):
    name = "pairs"
    max_grad_norm, decoupled_weight_decay = 1.0, True

    def __init__(self, context: Context, model: LoraAdapterNet, memory: MemoryBank, recipe: LoraRecipe) -> None:
        self.model, self.memory, self.recipe = model, memory, recipe
        super().__init__(context, model, context.plan.schedule)

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        """Yield batches in sampler epochs. Every identity is sampled about once per epoch."""
        train_set, data = self.context.train_set, self.recipe.data
        augment = self.recipe.get_augmentation(self.steps)
        epoch_steps = max(MIN_EPOCH_STEPS, len(train_set.images_by_label) // data.people)
        for epoch_start in range(start_step - start_step % epoch_steps, self.steps, epoch_steps):
            if epoch_start >= start_step:
                self.memory.at_round_start.copy_(self.memory.latest)
            memory, rng = self.memory.at_round_start.cpu(), self.context.create_rng(f"{self.name} {epoch_start}")
            sampler_arguments = (data.people, data.images_per_person, data.look_alikes)
            samplers = [
                sample_hard_negative_batches(train_set, labels, memory, *sampler_arguments, rng)
                for labels in train_set.labels_by_source
            ]
            batches = [
                next(samplers[source])
                for source in sample_domains(train_set, min(epoch_steps, self.steps - epoch_start), rng)
            ]
            yield from self.context.load_batches(self.name, batches, augment, max(start_step, epoch_start), epoch_start)

    def graph_key(self, batch: Batch) -> int:
        return self.context.get_source_index(batch)

    def compute_losses(self, batch: Batch) -> Iterator[Losses]:
        settings = self.recipe.loss
        labels = batch.labels
        source = self.context.get_source_index(batch)
        label_range = self.context.train_set.labels_by_source[source]
        tokens = self.context.world.all_gather(self.model.extract_features(batch.pixels, source), len(labels))
        features = F.normalize(self.model.head(tokens, momentum=min(0.05, 10 / self.steps)))
        terms = {"pairs": losses.compute_supcon_loss(features, labels, settings.temperature)}
        if settings.memory:
            class_vectors = self.memory.latest[label_range.start : label_range.stop] / settings.temperature
            terms["memory"] = settings.memory * losses.compute_id_loss(
                features, class_vectors, labels - label_range.start, smoothing=0
            )
        images_per_person = self.recipe.data.images_per_person
        self.memory.update(labels[::images_per_person], features.detach().unflatten(0, (-1, images_per_person)).mean(1))
        yield terms
