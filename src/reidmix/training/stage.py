"""The interface between a method and the trainer: a plan, and stages that execute one step at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reidmix.distributed import World
from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.backbones.vit import ImageTower
from reidmix.models.model_file import Model
from reidmix.models.network import Network
from reidmix.runtime.cuda_graph import CudaGraphRunner
from reidmix.runtime.device import Hardware
from reidmix.training.augment import Augment
from reidmix.training.config import AdamSchedule, Recipe
from reidmix.training.dataloader import Batch, BatchSpec, Loader
from reidmix.training.initial_weights import InitialWeights
from reidmix.training.samplers import Indices, TrainSet
from reidmix.training.schedule import Plan, compute_lr

Metrics = dict[str, float]
StepOutput = dict[str, Tensor]  # a step's metrics, still on the device

EMBED_BATCH_SIZE = 32
FOUND_INF_DEVICE_TYPES = ("cpu", "cuda")  # device types whose fused Adam supports `found_inf`; MPS does not


@dataclass(frozen=True)
class Context:
    """The state shared by all stages of a run."""

    train_set: TrainSet
    plan: Plan
    hardware: Hardware
    seed: int

    @property
    def world(self) -> World:
        return self.hardware.world

    @cached_property
    def loader(self) -> Loader:
        return Loader(self.train_set, self.seed, self.hardware)

    def get_source_index(self, batch: Batch) -> int:
        """Return the source index of a single-source `batch`."""
        return int(self.train_set.image_sources[batch.image_indices[0]])

    def create_rng(self, stream_name: str) -> np.random.Generator:
        """Return a random generator derived from the run's seed and `stream_name`."""
        return np.random.default_rng([self.seed, *stream_name.encode()])

    def load_batches(
        self, stage: str, sampler: Iterable[Indices], augment: Augment | None, start_step: int, first_step: int = 0
    ) -> Iterator[Batch]:
        """Load the batches of `stage` from `start_step`, at their planned sizes. `sampler` begins at `first_step`."""
        specs = map(BatchSpec, count(first_step), sampler, self.plan.get_sizes(stage)[first_step:])
        return self.loader.iter_batches(islice(specs, start_step - first_step, None), augment)


class Stage[B](ABC):
    name: ClassVar[str]
    optimizer: torch.optim.Optimizer | None = None

    def __init__(self, context: Context) -> None:
        self.context, self.steps = context, context.plan.count_steps(self.name)

    @abstractmethod
    def iter_batches(self, start_step: int) -> Iterator[B]:
        """Yield the batches from `start_step` onwards. They do not depend on where a run was interrupted."""

    @abstractmethod
    def step(self, index: int, batch: B) -> StepOutput:
        """Execute step `index`, without device-to-host transfers, so that the GPU is never synchronised."""

    def finish(self) -> None:  # noqa: B027 (an optional hook)
        """Store the results that the next stage needs."""


def to_metrics(output: StepOutput) -> Metrics | None:
    """Return the metrics of `output` as floats, or None if the step was skipped."""
    metrics = {name: value.item() for name, value in output.items()}
    return metrics if metrics.pop("is_finite", True) else None


class CacheFeatures(Stage[Batch]):
    """A stage that runs a frozen network once on `image_indices`, without augmentation, and stores its outputs."""

    def __init__(
        self, context: Context, image_indices: Indices, embed: Callable[[Tensor], Tensor], cache: Tensor
    ) -> None:
        super().__init__(context)
        self.image_indices, self.embed, self.cache = image_indices, embed, cache

    def iter_batches(self, start_step: int) -> Iterator[Batch]:
        index_batches = np.split(self.image_indices, range(EMBED_BATCH_SIZE, len(self.image_indices), EMBED_BATCH_SIZE))
        return self.context.load_batches(self.name, index_batches, None, start_step)

    @torch.no_grad()
    def step(self, index: int, batch: Batch) -> StepOutput:
        features = self.context.world.all_gather(self.embed(batch.pixels), len(batch.image_indices))
        self.cache[index * EMBED_BATCH_SIZE :][: len(features)] = features
        return {}


@dataclass(frozen=True)
class TrainState:
    """A method's network and stages, ready to train."""

    network: Network
    modules: nn.Module  # the network and all other state that a checkpoint must contain
    stages: Sequence[Stage[Any]]


class Method[R: Recipe](ABC):
    """A training method. It caches slow-loading resources, because `--minutes` also creates states for timing."""

    needs_teacher: ClassVar[bool] = False
    full_steps: int  # of the unshortened recipe
    backbone_sha256: str | None = None  # of a frozen backbone, which is not stored in the model file
    initial_weights: InitialWeights | None = None  # for fine-tuning

    def __init__(
        self, recipe: R, train_set: TrainSet, hardware: Hardware, seed: int, teacher: Model | None = None
    ) -> None:
        self.recipe, self.train_set, self.hardware, self.seed, self.teacher = recipe, train_set, hardware, seed, teacher
        self._initialize()

    @abstractmethod
    def _initialize(self) -> None:
        """Load the backbone, and set `full_steps`."""

    def _load_image_tower(self, backbone: ClipCheckpoint) -> ImageTower:
        """Load CLIP's frozen image tower onto the device, and record its checksum for the model file."""
        tower = backbone.build_image_tower(self.hardware.dtype, self.hardware.int8).to(self.hardware.device)
        tower.check_size(self.recipe.data.size)
        self.backbone_sha256 = backbone.checksum
        return tower

    @abstractmethod
    def build_plan(self, steps: int) -> Plan: ...

    @abstractmethod
    def _build_state(self, context: Context) -> TrainState: ...

    def finalize_model(self, model: Model) -> Model:
        """Return `model` in the form in which it is saved."""
        return model

    def limit_identities(self, plan: Plan, people_per_batch: int, samples_per_identity: int) -> Plan:
        """Limit a shortened `plan` to the number of identities that it can sample `samples_per_identity` times."""
        if plan.steps >= self.full_steps or not samples_per_identity:
            return plan
        max_people = max(
            2 * people_per_batch,
            plan.steps * people_per_batch // (samples_per_identity * len(self.train_set.source_names)),
        )
        kept_count = sum(min(max_people, len(labels)) for labels in self.train_set.labels_by_source)
        total_count = len(self.train_set.images_by_label)
        if kept_count == total_count:
            return plan
        changes = [*plan.changes, f"training uses {kept_count:,} of {total_count:,} people"]
        return plan.model_copy(update={"people_per_source": max_people, "changes": changes})

    def select_subset(self, people_per_source: int | None) -> TrainSet:
        if people_per_source is None:
            return self.train_set
        return self.train_set.sample_people(people_per_source, np.random.default_rng(self.seed))

    def create_state(self, plan: Plan) -> TrainState:
        with self.hardware.fork_seeded_rng(self.seed):
            state = self._build_state(
                Context(self.select_subset(plan.people_per_source), plan, self.hardware, self.seed)
            )
        if self.initial_weights:
            self.initial_weights.load_into(state.network, self.train_set.source_names, self.backbone_sha256)
        return state


Losses = dict[str, Tensor]


class TrainStage[B](Stage[B]):
    """A stage that minimises named losses with Adam. It skips a step whose loss or gradient is not finite."""

    optimizer: torch.optim.Optimizer
    lr: Tensor  # of the current step
    max_grad_norm: ClassVar[float | None] = None  # for gradient clipping
    decoupled_weight_decay: ClassVar[bool] = False  # AdamW; the papers use Adam

    def __init__(self, context: Context, module: nn.Module, settings: AdamSchedule) -> None:
        super().__init__(context)
        self.settings = settings
        self.optimizer = self._create_optimizer(
            [parameter for parameter in module.parameters() if parameter.requires_grad]
        )
        # A forward pass updates these running statistics, so a skipped step must restore them.
        self.running_statistics = [
            buffer
            for layer in module.modules()
            if hasattr(layer, "running_mean")
            for buffer in layer.buffers(recurse=False)
        ]
        self.extra_metrics: dict[str, Tensor] = {}  # metrics that `compute_losses` logs beside the losses
        self.cuda_graphs = (
            CudaGraphRunner[StepOutput](context.hardware.device) if context.hardware.uses_cuda_graphs else None
        )

    def _create_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        settings = self.settings
        optimizer_class = torch.optim.AdamW if self.decoupled_weight_decay else torch.optim.Adam
        return optimizer_class(
            parameters, settings.rate, (0.9, settings.beta2), weight_decay=settings.weight_decay, fused=True
        )

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @abstractmethod
    def compute_losses(self, batch: B) -> Iterator[Losses]:
        """Yield weighted losses, one branch at a time. Each is back-propagated and freed before the next."""

    def graph_key(self, batch: B) -> Hashable:
        """Return every CPU value of `batch` that `compute_losses` uses. One CUDA graph is captured per key."""
        return None

    def update_buffers(self, is_finite: Tensor) -> None:
        """Update buffers after the optimizer's step. They must not change unless `is_finite`."""

    def step(self, index: int, batch: B) -> StepOutput:
        hardware = self.context.hardware
        lr = compute_lr(self.settings, index / self.steps)
        arguments = batch, hardware.to_device(np.array(lr, np.float32))
        with hardware.fork_seeded_rng(self.context.seed, index, self.context.world.rank):  # for dropout
            if self.cuda_graphs:
                output = self.cuda_graphs(self.train_step, *arguments, graph_key=self.graph_key(batch))
            else:
                output = self.train_step(*arguments)
        return output | {"rate": torch.tensor(lr, dtype=torch.float64)}

    def train_step(self, batch: B, lr: Tensor) -> StepOutput:
        """Run the forward pass, backward pass, clipping and update. The metric "gradient" is the gradient norm."""
        self.lr = lr
        self.optimizer.zero_grad()
        previous_statistics = [statistic.clone() for statistic in self.running_statistics]
        losses: Losses = {}
        for branch in self.compute_losses(batch):
            torch.stack(list(branch.values())).sum().backward()
            losses |= {name: loss.detach() for name, loss in branch.items()}

        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        statistics = [statistic for statistic in self.running_statistics if statistic.is_floating_point()]
        self.context.world.all_reduce_mean(gradients + statistics)
        grad_norm = nn.utils.get_total_norm(gradients)
        total_loss = torch.stack(list(losses.values())).sum()
        # Batch norm gives finite outputs for huge inputs, so its running variance alone may overflow.
        is_finite = (total_loss + nn.utils.get_total_norm([grad_norm, *statistics])).isfinite()
        for statistic, previous in zip(self.running_statistics, previous_statistics, strict=True):
            torch.where(is_finite, statistic, previous, out=statistic)

        if self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self.max_grad_norm, grad_norm)
        self._step_optimizer(lr, is_finite)
        self.update_buffers(is_finite)
        return {"loss": total_loss, **losses, "gradient": grad_norm, **self.extra_metrics, "is_finite": is_finite}

    def _step_optimizer(self, lr: Tensor, is_finite: Tensor) -> None:
        """Update the parameters if `is_finite`. Fused Adam reads the flag on the device, as under GradScaler."""
        skips_on_device = lr.device.type in FOUND_INF_DEVICE_TYPES
        is_capturing = lr.is_cuda and torch.cuda.is_current_stream_capturing()
        for group in self.optimizer.param_groups:
            group.update(lr=lr if skips_on_device else lr.item(), capturable=is_capturing)
        if skips_on_device:
            self.optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        if skips_on_device or is_finite:
            self.optimizer.step()
