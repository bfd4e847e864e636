"""The plan of a run: each stage's step count, input sizes and learning rates.

A plan is a function of the recipe, the data and the step count of the last stage. It does not depend on timing.
"""

import math

from reidmix.media.tensors import Size
from reidmix.settings import Settings
from reidmix.training.config import AdamSchedule, StepSchedule

# Progressive resizing: pairs of (fraction of the full height and width, maximum step count at that size).
ResizeSchedule = tuple[tuple[float, int], ...]


def build_resize_schedule(*steps: int) -> ResizeSchedule:
    """Return the schedule with the maximum `steps` at 4/8, 5/8, 6/8 and 7/8 of the full size."""
    return tuple((eighths / 8, count) for eighths, count in zip(range(4, 8), steps, strict=True))


RESIZE_SCHEDULE = build_resize_schedule(450, 350, 800, 1000)  # for both papers


class Phase(Settings):
    stage: str
    steps: int
    size: Size | None  # input size; None if the phase reads no images
    passes: int = 1  # backbone passes per image, if that differs between a stage's phases

    @property
    def relative_cost(self) -> int:
        """A value proportional to the duration of one step."""
        return self.passes * math.prod(self.size or ())


class Plan(Settings):
    steps: int
    phases: list[Phase]
    size: Size  # input size at inference
    schedule: AdamSchedule | StepSchedule  # of the last stage
    changes: list[str]  # descriptions of the deviations from the recipe
    people_per_source: int | None = None  # upper limit
    images_per_person: int | None = None  # upper limit, in MoDA's stage 1
    global_steps: int = 0  # the first steps of MoDA's stage 2, which train the global adapter only

    def get_step_phases(self, stage: str) -> list[Phase]:
        return [phase for phase in self.phases if phase.stage == stage for _ in range(phase.steps)]

    def get_sizes(self, stage: str) -> list[Size]:
        """Return the input size of each step of `stage`."""
        return [phase.size for phase in self.get_step_phases(stage) if phase.size]

    def count_steps(self, stage: str) -> int:
        return sum(phase.steps for phase in self.phases if phase.stage == stage)


def build_resize_phases(
    stage: str, steps: int, full_steps: int, size: Size, multiple: int, schedule: ResizeSchedule
) -> list[Phase]:
    """Divide `steps` among increasing input sizes, whose sides are multiples of `multiple`.

    The step counts of the small sizes decrease to 0 as `steps` approaches `full_steps`. So the cost of a plan is
    continuous in `steps`, and any time budget can be fully used.
    """
    steps_by_size: dict[Size, int] = {}
    omitted_fraction = max(0.0, 1 - steps / full_steps)
    for fraction, max_steps in (*schedule, (1, None)):
        remaining_steps = steps - sum(steps_by_size.values())
        current_size = scale_size(size, fraction, multiple)
        steps_by_size[current_size] = steps_by_size.get(current_size, 0) + (
            remaining_steps if max_steps is None else min(remaining_steps, round(max_steps * omitted_fraction))
        )
    return [
        Phase(stage=stage, steps=count, size=current_size) for current_size, count in steps_by_size.items() if count
    ]


def scale_size(size: Size, fraction: float, multiple: int) -> Size:
    height, width = (max(1, round(side * fraction / multiple)) * multiple for side in size)
    return height, width


def compress_schedule(schedule: StepSchedule, fraction: float) -> StepSchedule:
    """Return the schedule for a run with `fraction` of the full step count. At 1, it is unchanged.

    A proportionally scaled schedule underfits: half of it runs at a tenth of the learning rate or less, and Adam's
    second moment retains the large initial gradients for about 1,000 steps.
    """
    if fraction >= 1 or not schedule.hasten:
        return schedule
    averaging_window = 1 / (1 - schedule.beta2)  # in steps
    final_epoch = schedule.epochs
    return schedule.model_copy(
        update={
            "rate": schedule.rate * min(schedule.rate_boost, fraction**-0.2),
            "drop_epochs": tuple(
                final_epoch - (final_epoch - epoch) * (0.4 + 0.6 * fraction) for epoch in schedule.drop_epochs
            ),
            "beta2": 1 - 1 / max(min(10, averaging_window), averaging_window * fraction),
        }
    )


def describe_deviations(phases: list[Phase], full_steps: int, size: Size) -> list[str]:
    """Return descriptions of how `phases` deviate from the recipe's `full_steps` and `size`."""
    steps, final_size, changes = sum(phase.steps for phase in phases), phases[-1].size or size, []
    if steps != full_steps:
        size_summary = ", ".join("{:,} at {}×{}".format(phase.steps, *(phase.size or size)) for phase in phases)
        changes.append(f"training takes {steps:,} steps, not {full_steps:,}: {size_summary}")
    if final_size != size:
        changes.append("the model embeds at {}×{}, not {}×{}".format(*final_size, *size))
    return changes


def build_shortened_plan(
    stage: str, steps: int, full_steps: int, size: Size, multiple: int, schedule: StepSchedule
) -> Plan:
    """Return the plan of only the last stage of a paper's recipe. Image sides are multiples of `multiple`."""
    phases = build_resize_phases(
        stage, steps, full_steps, size, multiple, RESIZE_SCHEDULE if schedule.low_resolution_first else ()
    )
    compressed_schedule = compress_schedule(schedule, steps / full_steps)
    changes = describe_deviations(phases, full_steps, size)
    if compressed_schedule != schedule:
        milestones = (
            " and ".join(f"{epoch / compressed_schedule.epochs:.0%}" for epoch in compressed_schedule.drop_epochs)
            or "no point"
        )
        changes.append(
            f"the learning rate is {compressed_schedule.rate:.2g} and drops at {milestones} of the steps; "
            f"Adam's β₂ is {compressed_schedule.beta2:.3g}"
        )
    return Plan(steps=steps, phases=phases, size=phases[-1].size or size, schedule=compressed_schedule, changes=changes)


def compute_lr(settings: AdamSchedule, progress: float) -> float:
    """Return the learning rate at `progress` (0..1) of a stage, with step decay or cosine decay."""
    if isinstance(settings, StepSchedule):
        return _compute_warmup_lr(settings, progress) * 0.1 ** sum(
            progress * settings.epochs >= milestone for milestone in settings.drop_epochs
        )
    return _compute_warmup_lr(settings, progress) * (1 + math.cos(math.pi * progress)) / 2


def _compute_warmup_lr(settings: AdamSchedule, progress: float) -> float:
    """Return the learning rate before decay, which increases linearly from 0.1 × `settings.rate` during warm-up."""
    epoch = progress * settings.epochs
    return settings.rate * (0.1 + 0.9 * epoch / settings.warmup_epochs if epoch < settings.warmup_epochs else 1)
