"""Convert a time budget into a plan by timing steps on a temporary model, and enforce the deadline in training."""

import math
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from reidmix.distributed import World
from reidmix.errors import InputError
from reidmix.models.runner import get_default_batch_size
from reidmix.progress import format_duration
from reidmix.runtime.device import Hardware
from reidmix.training.schedule import Phase, Plan
from reidmix.training.stage import Method, TrainState

RESERVE_FRACTION = 0.04  # reserved for checkpoints and stage transitions
_BENCHMARK_SECONDS, _BENCHMARK_STEPS = 1.0, 12
_MIN_TIMED_STEPS = 5  # before the pacer may drop a step
_MIN_KEEP_FRACTION = 0.5  # of the planned steps
_EMBED_STAGE = "embed"  # a pseudo-stage for validation, with one step per image

StepDurations = dict[tuple[str, int], float]  # (stage, Phase.relative_cost) -> seconds per step


class BudgetTooShortError(InputError):
    """The time budget is less than the duration of the shortest plan."""


def validate_minutes(minutes: float) -> float:
    if not 0 < minutes < math.inf:
        raise InputError(f"minutes must be above 0, not {minutes}")
    return minutes


def fit_plan(method: Method[Any], deadline: float, validation_image_count: int) -> tuple[Plan, float]:
    """Return the longest plan that ends by `deadline` (in `time.monotonic` seconds), and its estimated duration.

    Only the input sizes that the plan needs are timed. Other sizes are extrapolated in proportion to their pixel count.
    """

    def list_phases(plan: Plan) -> list[Phase]:
        return plan.phases + (
            [Phase(stage=_EMBED_STAGE, steps=validation_image_count, size=plan.size)] if validation_image_count else []
        )

    def estimate_seconds(steps: int) -> float:
        return sum(
            phase.steps * _estimate_step_seconds(step_durations, phase)
            for phase in list_phases(method.build_plan(steps))
        )

    step_durations: StepDurations = {}
    min_steps = min(len(method.train_set.source_names), method.full_steps)  # one episode of each source
    steps = min_steps
    while True:
        plan = method.build_plan(steps)
        untimed_phases = [
            phase for phase in list_phases(plan) if (phase.stage, phase.relative_cost) not in step_durations
        ]
        if not untimed_phases:
            return plan, estimate_seconds(steps)
        state = method.create_state(plan)
        step_durations |= {
            (phase.stage, phase.relative_cost): _measure_step_seconds(method, state, plan, phase)
            for phase in untimed_phases
        }
        remaining_seconds = -method.hardware.world.all_reduce_max(time.monotonic() - deadline) * (1 - RESERVE_FRACTION)
        steps = bisect_right(range(1, method.full_steps + 1), remaining_seconds, key=estimate_seconds)
        if steps < min_steps:
            missing_seconds = estimate_seconds(min_steps) - remaining_seconds
            raise BudgetTooShortError(
                f"--minutes is too short: the shortest plan needs {format_duration(missing_seconds)} more"
            )


def _estimate_step_seconds(step_durations: StepDurations, phase: Phase) -> float:
    nearest_cost = min(
        (cost for stage, cost in step_durations if stage == phase.stage),
        key=lambda cost: abs(cost - phase.relative_cost),
    )
    return step_durations[phase.stage, nearest_cost] * phase.relative_cost / nearest_cost


def _measure_step_seconds(method: Method[Any], state: TrainState, plan: Plan, phase: Phase) -> float:
    hardware = method.hardware
    if phase.stage == _EMBED_STAGE:
        pixels = torch.rand(
            get_default_batch_size(plan.size, hardware.device.type == "cpu"), 3, *plan.size, device=hardware.device
        )
        with torch.inference_mode():
            embed = state.network.build_embed_fn()
            batch_seconds = _time_steps(lambda _: embed(pixels), _BENCHMARK_STEPS, hardware)
            return batch_seconds / len(pixels) / hardware.world.world_size
    stage = next(stage for stage in state.stages if stage.name == phase.stage)
    start_step = plan.get_step_phases(phase.stage).index(phase)
    batches = stage.iter_batches(start_step)
    return _time_steps(lambda index: stage.step(start_step + index, next(batches)), phase.steps, hardware)


def _time_steps(run_step: Callable[[int], object], max_steps: int, hardware: Hardware) -> float:
    """Return the median seconds per step, excluding the first of several: it allocates memory and selects kernels."""
    durations: list[float] = []
    limit_factor = 5 if hardware.uses_cuda_graphs else 1  # each CUDA graph costs two slow steps: warm-up and capture
    while (
        len(durations) < min(max_steps, limit_factor * _BENCHMARK_STEPS)
        and sum(durations[1:]) < limit_factor * _BENCHMARK_SECONDS
    ):
        start_time = time.monotonic()
        run_step(len(durations))
        if hardware.device.type != "cpu":
            torch.accelerator.synchronize(hardware.device)
        durations.append(hardware.world.all_reduce_max(time.monotonic() - start_time))
    return median(durations[1:] or durations)


class Pacer:
    """Drops steps evenly so that a stage meets `deadline` when steps are slower than estimated.

    The learning rate still follows its complete schedule.
    """

    def __init__(self, deadline: float, world: World) -> None:
        self.deadline, self.world = deadline, world
        self.reserved_seconds = 0.0  # for the remaining validations
        self._timings: deque[tuple[float, int]] = deque(maxlen=200)  # (seconds, relative cost) of recent steps
        self._credit = 1.0

    def record_step(self, seconds: float, relative_cost: int) -> None:
        self._timings.append((seconds, relative_cost))

    def should_take_step(self, remaining_cost: int) -> bool:
        """Return True if the next step should run, given the `remaining_cost` of the stage."""
        keep_fraction = 1.0
        if len(self._timings) >= _MIN_TIMED_STEPS:
            required_seconds = (
                remaining_cost * sum(seconds for seconds, _ in self._timings) / sum(cost for _, cost in self._timings)
            )
            keep_fraction = (self.deadline - self.reserved_seconds - time.monotonic()) / max(required_seconds, 1e-9)
        self._credit += min(1, max(_MIN_KEEP_FRACTION, -self.world.all_reduce_max(-keep_fraction)))
        if is_allowed := self._credit >= 1:
            self._credit -= 1
        return is_allowed
