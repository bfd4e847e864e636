"""Training MoDA, a mixture of domain adapters on frozen CLIP for domain generalization.

Stage 1 is prompt learning, as in CLIP-ReID: each identity gets a few text tokens (Eq. 1 and 2).
Stage 2 is episodic (Algorithm 1). A batch from one source goes through three branches: the global adapter (Eq. 7),
the source's own expert (Eq. 6), and the voted mixture of the other experts (Eq. 8-13).

The network is in `models/moda.py`. docs/methods.md gives our readings of the paper.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from reidmix.errors import InputError
from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.backbones.vit import Features, ImageTower, TextTower
from reidmix.models.configs import ModaConfig
from reidmix.models.moda import Moda, Route
from reidmix.progress import log
from reidmix.runtime.compilation import compile_if_enabled
from reidmix.training import losses
from reidmix.training.augment import STRONG_JITTER, Augment
from reidmix.training.config import AdamSchedule, MetricLosses, PkDataConfig, Recipe, StepSchedule
from reidmix.training.dataloader import Batch
from reidmix.training.samplers import Indices, count_people_per_batch, sample_pk_batches, sample_random_batches
from reidmix.training.schedule import Phase, Plan, build_shortened_plan
from reidmix.training.stage import (
    EMBED_BATCH_SIZE,
    CacheFeatures,
    Context,
    Losses,
    Method,
    StepOutput,
    TrainStage,
    TrainState,
)

# Limits per step of stage 2. They keep stage 1 to about a fifth of a shortened run's duration.
TOKEN_STEPS_PER_STEP = 4
ENCODED_BATCH_FRACTION = 0.25
_TEXT_BATCH_SIZE = 256
BRANCH_COUNT = 3  # the global adapter, an expert and the mixture
MIN_ENCODED_IMAGES_PER_PERSON = 4  # in stage 1


class PromptSchedule(AdamSchedule):
    """Stage 1."""

    rate: float = Field(3.5e-4, gt=0)
    count: int = Field(4, ge=1, le=64, description="Learned prompt tokens for each identity.")
    batch: int = Field(64, ge=2, le=4096, description="Batch size of stage 1.")


class AdapterSchedule(StepSchedule):
    """Stage 2."""

    upcycle: float = Field(
        0,
        ge=0,
        lt=1,
        description="A shortened run trains the global adapter alone for this share; the experts start as its copies.",
    )


class ModaLosses(MetricLosses):
    """Loss weights. 0 turns a loss off (Table 8)."""

    i2tce: float = Field(1, ge=0, description="Weight of image-to-text cross-entropy (Eq. 4) in Eq. 6 and 7.")
    triplet: float = Field(1, ge=0, description="Weight of the triplet loss (Eq. 5) in Eq. 6 and 7.")
    identity: float = Field(0, ge=0, description="Weight of an ID loss in Eq. 6 and 7 (Table 8).")
    identity_head: Literal["tuned", "frozen"] = Field("tuned", description="Its classifier is `tuned` or `frozen`.")
    mixed_i2tce: float = Field(1, ge=0, description="Weight of image-to-text cross-entropy on the mixture (Eq. 13).")
    mixed_triplet: float = Field(0, ge=0, description="Weight of a triplet loss on the mixture (Table 8).")
    consistency: float = Field(1, ge=0, description="Weight of the consistency loss (Eq. 11).")
    mse: float = Field(0.1, ge=0, description="Weight of Eq. 12, taken as a mean over the dimensions.")
    mixed_trains_adapters: bool = Field(False, description="Eq. 13 trains the adapters too, and not only the votes.")
    consistency_margin: float = Field(0.1, ge=0, description="α₁ and α₂ of Eq. 11.")

    @model_validator(mode="after")
    def _validate_adapter_losses(self) -> Self:
        if not (self.i2tce or self.triplet or self.identity):
            raise ValueError("i2tce, triplet and identity are all 0, so the adapters would have no loss")
        return self


class ModaRecipe(Recipe):
    method: str = "moda"
    base: Literal["paper"] = "paper"
    data: PkDataConfig = PkDataConfig()
    augment: Augment = STRONG_JITTER
    model: ModaConfig = ModaConfig(voting_temperature=100)
    tokens: PromptSchedule = PromptSchedule()
    schedule: AdapterSchedule = AdapterSchedule(upcycle=0.6)
    loss: ModaLosses = ModaLosses()


class ModaMethod(Method[ModaRecipe]):
    def _initialize(self) -> None:
        recipe, train_set, hardware = self.recipe, self.train_set, self.hardware
        for name in recipe.model.load_time_settings:
            if getattr(recipe.model, name) != ModaConfig.model_fields[name].default:
                raise InputError(f"model.{name} applies after training; pass it to evaluate or load")
        backbone = ClipCheckpoint(recipe.model.backbone)
        self.tower = self._load_image_tower(backbone)
        if recipe.model.voting and recipe.model.voting_start > self.tower.depth:
            raise InputError(
                f"model.voting_start = {recipe.model.voting_start}: the backbone has {self.tower.depth} blocks"
            )
        self.text_tower = backbone.build_text_tower(recipe.tokens.count, hardware.dtype).to(hardware.device)
        people_counts = count_people_per_batch(train_set.source_names, train_set.labels_by_source, recipe.data.people)
        self.batch_size = max(people_counts) * recipe.data.images_per_person
        self.full_steps = recipe.schedule.epochs * math.ceil(len(train_set) / self.batch_size)
        if len(train_set.source_names) == 1:
            log.warning("With one source there is no mixture of experts: training only the global adapter")
        elif len(train_set.source_names) == 2 and recipe.model.experts and recipe.model.voting:
            log.warning("With two sources an episode mixes one expert, so voting cannot be trained: weights are equal")

    def build_plan(self, steps: int) -> Plan:
        recipe = self.recipe
        schedule = StepSchedule(**recipe.schedule.model_dump(exclude={"upcycle"}))
        plan = build_shortened_plan(
            AdapterStage.name, steps, self.full_steps, recipe.data.size, self.tower.patch_size, schedule
        )
        plan = self._add_upcycling(self.limit_identities(plan, recipe.data.people, schedule.visits))
        train_set = self.select_subset(plan.people_per_source)
        encoded_image_count = len(train_set)
        token_steps = self._count_token_steps(encoded_image_count)
        changes = list(plan.changes)
        images_per_person = None
        if steps < self.full_steps:
            images_per_person = max(
                MIN_ENCODED_IMAGES_PER_PERSON,
                round(steps * self.batch_size * ENCODED_BATCH_FRACTION / len(train_set.images_by_label)),
            )
            encoded_image_count = sum(
                min(images_per_person, len(image_range)) for image_range in train_set.images_by_label
            )
            full_token_steps = token_steps
            token_steps = min(self._count_token_steps(encoded_image_count), TOKEN_STEPS_PER_STEP * steps)
            changes.append(
                f"stage 1 takes {token_steps:,} steps, not {full_token_steps:,}, on {encoded_image_count:,} of "
                f"{len(self.train_set):,} images (at most {images_per_person} per person)"
            )
        median_size = plan.get_sizes(AdapterStage.name)[steps // 2]
        phases = [
            Phase(stage=EncodeStage.name, steps=math.ceil(encoded_image_count / EMBED_BATCH_SIZE), size=median_size),
            Phase(stage=PromptStage.name, steps=token_steps, size=None),
            *plan.phases,
        ]
        return plan.model_copy(update={"phases": phases, "images_per_person": images_per_person, "changes": changes})

    def _add_upcycling(self, plan: Plan) -> Plan:
        """Add initial global-only steps to a shortened `plan`.

        In a short run, an expert initialised from pretrained CLIP may collapse and degrade the mixture.
        """
        config, omitted_fraction = self.recipe.model, max(0, 1 - plan.steps / self.full_steps)
        global_steps = int(self.recipe.schedule.upcycle * omitted_fraction * plan.steps)
        if not (global_steps and config.global_adapter and config.experts and len(self.train_set.source_names) > 1):
            return plan
        phases, remaining_steps = [], global_steps
        for phase in plan.phases:
            phase_global_steps = min(remaining_steps, phase.steps)
            remaining_steps -= phase_global_steps
            parts = ((phase_global_steps, 1), (phase.steps - phase_global_steps, BRANCH_COUNT))
            phases += [phase.model_copy(update={"steps": steps, "passes": passes}) for steps, passes in parts if steps]
        change = f"the first {global_steps:,} steps train only the global adapter, and the experts start as its copies"
        return plan.model_copy(
            update={"phases": phases, "global_steps": global_steps, "changes": [*plan.changes, change]}
        )

    def _count_token_steps(self, image_count: int) -> int:
        return self.recipe.tokens.epochs * math.ceil(image_count / self.recipe.tokens.batch)

    def _build_state(self, context: Context) -> TrainState:
        recipe, train_set = self.recipe, context.train_set
        model = Moda(recipe.model, self.tower, len(train_set.source_names))
        prompts = Prompts(context, recipe.tokens.count, self.text_tower.positions.shape[1], self.tower.dim)
        modules = nn.ModuleDict({"model": model, "prompts": prompts})
        head = None
        if recipe.loss.identity:
            modules["head"] = head = IdentityHead(
                self.tower, len(train_set.images_by_label), recipe.loss.identity_head == "tuned"
            )
        modules.to(self.hardware.device)
        stages = (
            EncodeStage(context, prompts, self.tower),
            PromptStage(context, prompts, self.text_tower, recipe.tokens),
            AdapterStage(context, model, head, prompts.text_features, recipe),
        )
        return TrainState(model, modules, stages)


class Prompts(nn.Module):
    """Stage 1's state: the selected images' features, each identity's tokens, and the resulting text features."""

    def __init__(self, context: Context, token_count: int, width: int, dim: int) -> None:
        super().__init__()
        train_set, rng = context.train_set, context.create_rng("stage 1 images")
        max_images = context.plan.images_per_person or len(train_set)
        self.image_indices: Indices = np.concatenate(
            [train_set.sample_across_cameras(label, max_images, rng) for label in range(len(train_set.images_by_label))]
        )
        self.image_features = nn.Buffer(torch.zeros(len(self.image_indices), dim))
        self.tokens = nn.Parameter(0.02 * torch.randn(len(train_set.images_by_label), token_count, width))
        self.text_features = nn.Buffer(torch.zeros(len(train_set.images_by_label), dim))


class EncodeStage(CacheFeatures):
    """The image tower is frozen and nothing is augmented, so each image is encoded once."""

    name = "encode"

    def __init__(self, context: Context, prompts: Prompts, tower: ImageTower) -> None:
        super().__init__(
            context, prompts.image_indices, lambda x: tower(tower.run_stem(x)).projected, prompts.image_features
        )


class PromptBatch(NamedTuple):
    """A batch of stage 1, on the device."""

    image_indices: Tensor  # into the cached image features
    unique_labels: Tensor
    labels: Tensor  # for each image, an index into `unique_labels`


class PromptStage(TrainStage[PromptBatch]):
    """Stage 1: learn each identity's tokens by Eq. 1 and 2, with both towers frozen."""

    name = "tokens"

    def __init__(self, context: Context, prompts: Prompts, tower: TextTower, settings: PromptSchedule) -> None:
        super().__init__(context, prompts, settings)
        self.prompts, self.tower, self.batch_size = prompts, tower, settings.batch

    def iter_batches(self, start_step: int) -> Iterator[PromptBatch]:
        sampler = sample_random_batches(
            range(len(self.prompts.image_indices)), self.batch_size, self.context.create_rng(self.name)
        )
        for image_indices in islice(sampler, start_step, self.steps):
            unique_and_inverse = np.unique(
                self.context.train_set.image_labels[self.prompts.image_indices[image_indices]], return_inverse=True
            )
            yield PromptBatch(*map(self.context.hardware.to_device, (image_indices, *unique_and_inverse)))

    def compute_losses(self, batch: PromptBatch) -> Iterator[Losses]:
        image_indices, unique_labels, labels = batch
        world = self.context.world
        text_features = self.tower(self.prompts.tokens.index_select(0, unique_labels[world.shard(len(unique_labels))]))
        text_features = world.all_gather(text_features, len(unique_labels)).index_select(0, labels)
        to_text, to_image = losses.compute_image_text_losses(
            self.prompts.image_features[image_indices], text_features, labels
        )
        yield {"i2t": to_text, "t2i": to_image}

    @torch.no_grad()
    def finish(self) -> None:
        text_features = [self.tower(tokens) for tokens in self.prompts.tokens.split(_TEXT_BATCH_SIZE)]
        self.prompts.text_features.copy_(torch.cat(text_features))


class IdentityHead(nn.Module):
    """Table 8's optional classifiers, as in CLIP-ReID: batch norm and a bias-free linear layer per feature."""

    def __init__(self, tower: ImageTower, identity_count: int, is_trainable: bool) -> None:
        super().__init__()
        widths = (tower.width, tower.dim)
        self.necks = nn.ModuleList(nn.BatchNorm1d(width, affine=False, track_running_stats=False) for width in widths)
        self.classes = nn.ParameterList(0.001 * torch.randn(identity_count, width) for width in widths)
        self.requires_grad_(is_trainable)

    def forward(self, features: Features, label_range: slice, labels: Tensor, smoothing: float) -> Tensor:
        parts = zip(features, self.necks, self.classes, strict=True)
        return torch.stack(
            [
                losses.compute_id_loss(neck(feature), class_vectors[label_range], labels, smoothing)
                for feature, neck, class_vectors in parts
            ]
        ).sum()


class AdapterStage(TrainStage[Batch]):
    """Stage 2: train the adapters and the voting network (Algorithm 1)."""

    name = "adapters"

    def __init__(
        self, context: Context, model: Moda, head: IdentityHead | None, text_features: Tensor, recipe: ModaRecipe
    ) -> None:
        super().__init__(context, nn.ModuleList([model, head] if head else [model]), context.plan.schedule)
        self.model, self.head, self.text_features, self.recipe = model, head, text_features, recipe
        self.is_global_only = False  # in the current step
        self.run_route = compile_if_enabled(model.forward)

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        if self.model.voter:
            means = [
                self.text_features[label_range.start : label_range.stop].mean(0)
                for label_range in self.context.train_set.labels_by_source
            ]
            self.model.voter.prototypes.copy_(torch.stack(means))
        return self.context.load_batches(self.name, self._sample_episodes(), self.recipe.augment, start_step)

    def _sample_episodes(self) -> Iterator[Indices]:
        """Yield single-source P×K batches, in shuffled round-robin order so that a short run trains every source."""
        train_set, data, rng = self.context.train_set, self.recipe.data, self.context.create_rng(self.name)
        samplers = [
            sample_pk_batches(train_set, labels, data.people, data.images_per_person, rng)
            for labels in train_set.labels_by_source
        ]
        while True:
            yield from (next(samplers[source]) for source in rng.permutation(len(samplers)))

    def step(self, index: int, batch: Batch) -> StepOutput:
        self.is_global_only = index < self.context.plan.global_steps
        return super().step(index, batch)

    def graph_key(self, batch: Batch) -> tuple[int, bool]:
        return self.context.get_source_index(batch), self.is_global_only

    def update_buffers(self, is_finite: Tensor) -> None:
        """Copy the global adapter to the experts after each global-only step, so the model is always consistent."""
        if self.is_global_only:
            self.model.copy_global_to_experts()

    def compute_losses(self, batch: Batch) -> Iterator[Losses]:
        model, train_set, weights = self.model, self.context.train_set, self.recipe.loss
        source = self.context.get_source_index(batch)
        labels = batch.labels
        source_labels = slice(train_set.labels_by_source[source].start, train_set.labels_by_source[source].stop)
        stem = model.tower.run_stem(batch.pixels)
        votes: list[Tensor] = []

        def compute_features(route: Route) -> Features:
            features = self.run_route(stem, route, votes)
            return Features(*(self.context.world.all_gather(part, len(labels)) for part in features))

        if model.shared:  # Eq. 7
            yield self._compute_branch_losses(
                "global", compute_features(model.build_global_route()), slice(None), labels
            )
        if self.is_global_only or not model.experts:
            return
        expert = compute_features(model.build_expert_route(source))  # Eq. 3 and 6
        yield self._compute_branch_losses("expert", expert, source_labels, labels - source_labels.start)

        has_losses = weights.mixed_i2tce or weights.mixed_triplet or weights.consistency or weights.mse
        if has_losses and (model.voter or weights.mixed_trains_adapters):
            mixed = compute_features(model.build_mixed_route(source, weights.mixed_trains_adapters))  # Eq. 8-10
            yield self._compute_mixture_losses(
                mixed, expert.projected.detach(), source_labels, labels - source_labels.start
            )
            if votes:  # the entropy is in nats; near 0, the votes are saturated
                self.extra_metrics["vote_entropy"] = torch.special.entr(torch.cat(votes)).sum(-1).mean()

    def _compute_branch_losses(self, name: str, features: Features, label_range: slice, labels: Tensor) -> Losses:
        """Return the losses of Eq. 6 and 7."""
        weights = self.recipe.loss
        terms = self._compute_retrieval_losses(features, label_range, labels, weights.i2tce, weights.triplet)
        if self.head:
            terms["identity"] = weights.identity * self.head(features, label_range, labels, weights.smoothing)
        return {f"{name}_{term}": loss for term, loss in terms.items()}

    def _compute_mixture_losses(self, features: Features, expert: Tensor, label_range: slice, labels: Tensor) -> Losses:
        """Return the losses of Eq. 13."""
        weights = self.recipe.loss
        mixed = features.projected
        terms = self._compute_retrieval_losses(
            features, label_range, labels, weights.mixed_i2tce, weights.mixed_triplet
        )
        if weights.consistency:  # Eq. 11
            margin = weights.consistency_margin
            terms["consistency"] = weights.consistency * losses.compute_consistency_loss(mixed, expert, labels, margin)
        if weights.mse:  # Eq. 12
            terms["mse"] = weights.mse * losses.compute_half_mse(mixed, expert)
        return {f"mixed_{term}": loss for term, loss in terms.items()}

    def _compute_retrieval_losses(
        self, features: Features, label_range: slice, labels: Tensor, i2tce_weight: float, triplet_weight: float
    ) -> Losses:
        settings = self.recipe.loss
        terms = {}
        if i2tce_weight:  # Eq. 4
            terms["i2tce"] = i2tce_weight * losses.compute_id_loss(
                features.projected, self.text_features[label_range], labels, settings.smoothing
            )
        if triplet_weight:  # Eq. 5
            triplet_losses = [
                losses.compute_triplet_loss(feature, labels, settings.triplet_margin) for feature in features
            ]
            terms["triplet"] = triplet_weight * (triplet_losses[0] + triplet_losses[1])
        return terms
