"""Training RaMoE, a relevance-aware mixture of experts for domain generalization, and its baseline.

A batch contains every source. The backbone and the experts are trained on the metric loss (Eq. 1) and the decorrelation
loss (Eq. 2 and 3). The voting network is meta-learned (Algorithm 1): one source is the meta-test domain, and the
relation alignment loss (Eq. 6 and 7) is computed before and after an inner gradient step (Eq. 8-10).

The network is in `models/ramoe.py`. docs/methods.md gives our readings of the paper.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from reidmix.models.backbones.cnn import BatchNormBase
from reidmix.models.configs import RamoeConfig
from reidmix.models.ramoe import Ramoe, Voter, build_backbone, get_expert_names
from reidmix.progress import log
from reidmix.runtime.compilation import compile_if_enabled
from reidmix.settings import Proportion
from reidmix.training import losses
from reidmix.training.augment import Augment
from reidmix.training.config import MetricLosses, PkDataConfig, Recipe, StepSchedule
from reidmix.training.dataloader import Batch
from reidmix.training.samplers import (
    Indices,
    TrainSet,
    count_people_per_batch,
    sample_image_weighted_pk_batches,
    sample_pk_batches,
)
from reidmix.training.schedule import Plan, build_shortened_plan
from reidmix.training.stage import Context, Losses, Method, TrainStage, TrainState

SIZE_MULTIPLE = 16
ALL_ROWS = slice(None)


CENTRE_UPDATE_RATE = 0.5  # α of Wen et al., 2016
INITIAL_LOGIT = 16  # of a feature that is parallel to a newly initialised classifier row


class RamoeData(PkDataConfig):
    people: int = Field(
        16, ge=2, le=4096, description="P of the P×K sampler. RaMoE divides it among the sources, at least 4 each."
    )
    sample_by: Literal["person", "image"] = Field(
        "person", description="Sample each `person` equally often, or each `image`, as in an epoch of pooled datasets."
    )
    separate_passes: bool = Field(False, description="Run the backbone on each source's images separately.")


class RamoeLosses(MetricLosses):
    centre: float = Field(5e-4, ge=0, description="Weight of the center loss: λ of Eq. 1.")
    decorrelation: float = Field(1, ge=0, description="Weight of the decorrelation loss (Eq. 2, Table 4).")
    meta_test_share: Proportion = Field(0.5, description="Weight of the meta-test loss: η of Eq. 10.")
    triplet_on: Literal["expert", "pooled"] = Field(
        "expert", description="Take the triplet loss on the `expert`'s feature, or on the backbone's `pooled` one."
    )
    sum_sources: bool = Field(False, description="Sum the sources' losses, instead of averaging them.")


class RamoeRecipe(Recipe):
    method: str = "ramoe"
    base: Literal["paper"] = "paper"
    data: RamoeData = RamoeData()
    augment: Augment = Augment(auto=0)
    model: RamoeConfig = RamoeConfig()
    schedule: StepSchedule = StepSchedule(
        epochs=120, rate=3.5e-4, warmup_epochs=10, weight_decay=5e-4, drop_epochs=(40, 70), rate_boost=1, visits=10
    )
    loss: RamoeLosses = RamoeLosses()

    def get_domains(self, train_set: TrainSet) -> list[range]:
        """Return the label range of each expert. The baseline has one expert for all labels."""
        return [range(len(train_set.images_by_label))] if self.method == "baseline" else train_set.labels_by_source

    def count_people_per_domain(self, domain_count: int) -> int:
        """Return `data.people` / `domain_count`, but at least 4, because hard examples are mined within a domain."""
        return max(min(4, self.data.people), round(self.data.people / domain_count))


class RamoeMethod(Method[RamoeRecipe]):
    def _initialize(self) -> None:
        recipe, train_set, hardware = self.recipe, self.train_set, self.hardware
        config = recipe.model
        domains = recipe.get_domains(train_set)
        with hardware.fork_seeded_rng(self.seed, 1):
            self.backbone = build_backbone(config, config.pretrained, hardware.dtype)
        people_count = sum(
            count_people_per_batch(
                get_expert_names(recipe.method, train_set.source_names),
                domains,
                recipe.count_people_per_domain(len(domains)),
            )
        )
        self.full_steps = recipe.schedule.epochs * math.ceil(
            len(train_set) / (people_count * recipe.data.images_per_person)
        )
        if recipe.method == "ramoe" and len(domains) == 1:
            log.warning("With one source there is no mixture of experts: training the baseline")
        elif len(domains) == 2:
            log.warning("With two sources an episode mixes one expert, so voting cannot be trained: weights are equal")

    def build_plan(self, steps: int) -> Plan:
        data, schedule = self.recipe.data, self.recipe.schedule
        plan = build_shortened_plan(ExpertStage.name, steps, self.full_steps, data.size, SIZE_MULTIPLE, schedule)
        return self.limit_identities(plan, data.people, schedule.visits)

    def _build_state(self, context: Context) -> TrainState:
        recipe = self.recipe
        model = Ramoe(
            recipe.model, copy.deepcopy(self.backbone), get_expert_names(recipe.method, context.train_set.source_names)
        )
        classes = ClassState(len(context.train_set.images_by_label), recipe.model.width)
        modules = nn.ModuleDict({"model": model, "classes": classes}).to(self.hardware.device)
        return TrainState(model, modules, [ExpertStage(context, model, classes, recipe)])


class ExpertStage(TrainStage[Batch]):
    """Algorithm 1."""

    name = "experts"

    def __init__(self, context: Context, model: Ramoe, classes: ClassState, recipe: RamoeRecipe) -> None:
        super().__init__(context, model, context.plan.schedule)
        # A row gets a gradient once in hundreds of steps. With a lower β₂, weight decay would drive it to zero.
        self.optimizer.add_param_group({"params": [classes.classifier], "betas": (0.9, recipe.schedule.beta2)})
        self.model, self.classes, self.recipe = model, classes, recipe
        self.domains = recipe.get_domains(context.train_set)
        self.pending_update: ClassUpdate | None = None
        self.run_backbone = compile_if_enabled(model.backbone.forward)

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        return self.context.load_batches(self.name, self._sample_episodes(), self.recipe.augment, start_step)

    def _sample_episodes(self) -> Iterator[Indices]:
        """Yield batches of all domains. The meta-test domain is first, and the others follow in cyclic order."""
        train_set, rng = self.context.train_set, self.context.create_rng(self.name)
        people_count = self.recipe.count_people_per_domain(len(self.domains))
        images_per_person = self.recipe.data.images_per_person
        sample_batches = (
            sample_image_weighted_pk_batches if self.recipe.data.sample_by == "image" else sample_pk_batches
        )
        samplers = [sample_batches(train_set, labels, people_count, images_per_person, rng) for labels in self.domains]
        while True:
            order = np.roll(range(len(samplers)), -rng.integers(len(samplers)))
            yield np.concatenate([next(samplers[domain_index]) for domain_index in order])

    def graph_key(self, batch: Batch) -> tuple[int, ...]:
        """Return the domain index of each image."""
        labels = self.context.train_set.image_labels[batch.image_indices.numpy()]
        return tuple(np.searchsorted([domain.stop for domain in self.domains], labels, "right").tolist())

    def update_buffers(self, is_finite: Tensor) -> None:
        if self.pending_update:
            self.classes.apply_update(self.pending_update, is_finite)
            if self.model.voter:
                self.model.voter.prototypes.copy_(
                    torch.stack([self.classes.compute_prototype(domain) for domain in self.domains])
                )

    def compute_losses(self, batch: Batch) -> Iterator[Losses]:
        model, settings = self.model, self.recipe.loss
        labels = batch.labels
        image_domains = self.graph_key(batch)
        for layer in model.backbone.modules():
            layer.training = not (model.config.freeze_norms and isinstance(layer, BatchNormBase))
        rows = [
            slice(
                image_domains.index(domain_index), image_domains.index(domain_index) + image_domains.count(domain_index)
            )
            for domain_index in range(len(self.domains))
        ]
        pooled = self._compute_pooled_features(batch, rows)
        raw = model.experts(pooled)
        normalised = model.experts.normalize_features(
            raw, rows if model.config.norm_statistics == "own" else [ALL_ROWS] * len(rows)
        )

        shape = (-1, self.recipe.data.images_per_person, raw.shape[2])
        order = dict.fromkeys(image_domains)
        own_raw, own_normalised = (
            torch.cat([x[rows[domain_index], domain_index] for domain_index in order]).view(shape)
            for x in (raw, normalised)
        )
        centres, self.pending_update = self.classes.prepare_update(labels[:: shape[1]], own_raw, own_normalised)
        classifier = self.classes.classifier.index_add(0, self.pending_update.labels, self.pending_update.initial_rows)
        terms = [
            self._compute_domain_losses(
                domain_index, pooled[row_slice], raw[row_slice], normalised[row_slice], classifier, labels[row_slice]
            )
            for domain_index, row_slice in enumerate(rows)
        ]
        means = {name: torch.stack([term[name] for term in terms]).mean() for name in terms[0]}
        means["centre"] = settings.centre * losses.compute_center_loss(own_raw, centres[:, None])
        yield {name: loss * len(rows) for name, loss in means.items()} if settings.sum_sources else means  # Eq. 3

        if model.voter:
            episode = Episode(pooled.detach(), F.normalize(normalised.detach(), dim=2), labels, rows, image_domains[0])
            meta_train_loss, meta_test_loss = compute_meta_losses(model, model.voter, episode, self.lr)
            yield {  # Eq. 10
                "meta_train": (1 - settings.meta_test_share) * meta_train_loss,
                "meta_test": settings.meta_test_share * meta_test_loss,
            }

    def _compute_pooled_features(self, batch: Batch, rows: Sequence[slice]) -> Tensor:
        """Return the backbone's pooled features. With `data.separate_passes`, batch norm runs per source."""
        world, backbone = self.context.world, self.run_backbone
        if not self.recipe.data.separate_passes:
            return world.all_gather(backbone(batch.pixels), len(batch.labels))
        shard_indices = np.arange(len(batch.labels))[world.shard(len(batch.labels))]
        parts = batch.pixels.tensor_split(
            shard_indices.searchsorted(sorted(row_slice.start for row_slice in rows)[1:]).tolist()
        )
        return world.all_gather(torch.cat([backbone(part) for part in parts if len(part)]), len(batch.labels))

    def _compute_domain_losses(
        self, domain: int, pooled: Tensor, raw: Tensor, normalised: Tensor, classifier: Tensor, labels: Tensor
    ) -> Losses:
        """Return the ID and triplet losses of Eq. 1, and Eq. 2, for one domain. Expert features are (B, K, D)."""
        settings, label_range = self.recipe.loss, self.domains[domain]
        class_vectors = classifier[label_range.start : label_range.stop]
        triplet_features = pooled if settings.triplet_on == "pooled" else raw[:, domain]
        terms = {
            "identity": losses.compute_id_loss(
                normalised[:, domain], class_vectors, labels - label_range.start, settings.smoothing
            ),
            "triplet": losses.compute_triplet_loss(triplet_features, labels, settings.triplet_margin),
        }
        if settings.decorrelation and len(self.domains) > 1:
            unit_features = F.normalize(normalised, dim=2)
            other_features = _exclude_expert(unit_features, domain).detach()
            terms["decorrelation"] = settings.decorrelation * losses.compute_decorrelation_loss(
                unit_features[:, domain], other_features
            )
        return terms


class Episode(NamedTuple):
    """The detached expert outputs for a batch. The relation loss trains only the voting network."""

    pooled: Tensor  # (B, C)
    features: Tensor  # (B, K, D), L2-normalised
    labels: Tensor
    rows: Sequence[slice]  # of each domain
    meta_test_domain: int


def _exclude_expert(expert_values: Tensor, expert: int) -> Tensor:
    """Remove index `expert` from dimension 1: (B, K, ...) -> (B, K − 1, ...)."""
    return torch.cat([expert_values[:, :expert], expert_values[:, expert + 1 :]], 1)


def compute_meta_losses(
    model: Ramoe, voter: Voter, episode: Episode, inner_lr: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Return Eq. 7 on the meta-train domains at θ, and on the meta-test domain at θ' = θ − α∇, as functions of θ."""

    def compute_relation_loss(relevance: Tensor, domain: int) -> Tensor:
        rows = episode.rows[domain]
        mixed = model.aggregate_features(
            _exclude_expert(episode.features[rows], domain), _exclude_expert(relevance[rows], domain)
        )
        return losses.compute_relation_alignment_loss(mixed, episode.features[rows, domain], episode.labels[rows])

    relevance, theta = voter(episode.pooled, "update"), dict(voter.named_parameters())
    meta_train_loss = torch.stack(
        [
            compute_relation_loss(relevance, domain_index)
            for domain_index in range(len(episode.rows))
            if domain_index != episode.meta_test_domain
        ]
    ).mean()
    gradients = torch.autograd.grad(meta_train_loss, list(theta.values()), create_graph=True)
    updated_parameters = {
        name: value - inner_lr * gradient for (name, value), gradient in zip(theta.items(), gradients, strict=True)
    }
    return meta_train_loss, compute_relation_loss(
        functional_call(voter, updated_parameters, (episode.pooled, "batch")), episode.meta_test_domain
    )


class ClassUpdate(NamedTuple):
    """The update for a batch's P identities, applied after the optimizer step."""

    labels: Tensor  # (P)
    centres: Tensor  # (P, D)
    initial_rows: Tensor  # (P, D), added to the classifier; zero for identities that were sampled before


class ClassState(nn.Module):
    """For each identity, a row of its expert's classifier and a class centre.

    Both are initialised from the identity's first batch. A random classifier gives no useful gradient until each
    identity has been sampled several times, and by then the triplet loss alone has collapsed the features.
    """

    def __init__(self, identity_count: int, width: int) -> None:
        super().__init__()
        self.classifier = nn.Parameter(torch.zeros(identity_count, width))
        self.centres = nn.Buffer(torch.zeros(identity_count, width))  # zero until the identity is first sampled

    @torch.no_grad()
    def prepare_update(self, labels: Tensor, raw: Tensor, normalised: Tensor) -> tuple[Tensor, ClassUpdate]:
        """Return the batch's centres and its update. Features are (P, images, D), before and after batch norm."""
        image_count, width = raw.shape[1:]
        means, is_initialised = raw.mean(1), self.centres[labels].any(1, keepdim=True)
        centres = torch.where(is_initialised, self.centres[labels], means)
        updated_centres = centres + CENTRE_UPDATE_RATE * image_count / (1 + image_count) * (means - centres)
        # Initialised from one image, so that the identity's other images have a non-zero loss in the first step.
        rows = F.normalize(normalised[:, 0]) * INITIAL_LOGIT / width**0.5 - self.classifier[labels]
        return centres, ClassUpdate(labels, updated_centres, rows.masked_fill(is_initialised, 0))

    @torch.no_grad()
    def apply_update(self, update: ClassUpdate, is_finite: Tensor) -> None:
        """Apply `update` if `is_finite`."""
        self.centres[update.labels] = update.centres.where(is_finite, self.centres[update.labels])
        self.classifier[update.labels] += update.initial_rows.where(is_finite, 0)

    def compute_prototype(self, label_range: range) -> Tensor:
        """Return the mean of the L2-normalised centres in `label_range`, ignoring uninitialised ones."""
        unit_features = F.normalize(self.centres[label_range.start : label_range.stop])
        return unit_features.sum(0) / unit_features.any(1).sum().clamp(min=1)
