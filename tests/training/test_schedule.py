import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reidmix import InputError
from reidmix.distributed import World
from reidmix.methods.moda import ModaMethod, PromptSchedule
from reidmix.methods.recipes import resolve_recipe
from reidmix.runtime.device import select_hardware
from reidmix.training import budget
from reidmix.training.config import StepSchedule
from reidmix.training.samplers import TrainSet
from reidmix.training.schedule import compress_schedule, compute_lr
from support.training_runs import create_samples


@pytest.fixture(scope="module")
def method(tiny_clip):
    """The paper's recipe, on 3 × 400 people with 8 images each."""
    train_set = TrainSet({name: create_samples(name, [8] * 400) for name in "abc"})
    return ModaMethod(
        resolve_recipe("paper", None, {"model.backbone": str(tiny_clip[0])}), train_set, select_hardware("cpu"), 0
    )


def estimate_step_seconds(phase):
    return phase.relative_cost / 3 / 8192 if phase.size else 0.05


def test_full_plan_matches_paper(method):
    plan = method.build_plan(method.full_steps)
    phases = [(phase.stage, phase.steps, phase.size) for phase in plan.phases]
    assert phases == [("encode", 300, (256, 128)), ("tokens", 60 * 150, None), ("adapters", 60 * 150, (256, 128))]
    assert plan.changes == []
    assert plan.size == (256, 128)


@given(steps=st.integers(1, 8999))
def test_shortened_plan_has_increasing_sizes_and_reports_step_count(method, steps):
    plan = method.build_plan(steps)
    sizes = plan.get_sizes("adapters")
    assert len(sizes) == steps
    assert sizes == sorted(sizes)
    assert plan.global_steps < steps
    passes = [phase.passes for phase in plan.get_step_phases("adapters")]
    assert not plan.global_steps or passes == [1] * plan.global_steps + [3] * (steps - plan.global_steps)
    assert f"takes {steps:,} steps, not 9,000" in plan.changes[0]


def test_shortened_plan_limits_identity_count(method):
    assert [method.build_plan(steps).people_per_source for steps in (3, 90, 300)] == [32, 90 * 16 // (3 * 3), None]
    assert "training uses 480 of 1,200 people" in method.build_plan(90).changes


def test_compressed_schedule_converges_to_full_schedule():
    compressed = compress_schedule(StepSchedule(), 1 / 32)
    assert compressed.rate == pytest.approx(6e-4)
    assert compressed.drop_epochs == pytest.approx((47.4375, 55.8125))
    assert compressed.beta2 == pytest.approx(0.968)
    assert compress_schedule(StepSchedule(), 1) == StepSchedule()
    assert compress_schedule(StepSchedule(), 0.9999).drop_epochs == pytest.approx((30, 50), abs=0.01)


def test_stage_2_parameter_count_is_independent_of_identity_count(method):
    states = [method.create_state(method.build_plan(steps)) for steps in (3, 9000)]
    assert len({len(state.stages[1].parameters[0]) for state in states}) == 2
    assert len({sum(parameter.numel() for parameter in state.stages[2].parameters) for state in states}) == 1


@pytest.mark.parametrize("minutes", [2, 20, 90])
def test_fit_plan_returns_longest_plan_within_budget(method, monkeypatch, minutes):
    monkeypatch.setattr(
        budget, "_measure_step_seconds", lambda _method, _state, _plan, phase: estimate_step_seconds(phase)
    )
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    plan, seconds = budget.fit_plan(method, 60 * minutes, 0)
    assert seconds == pytest.approx(sum(phase.steps * estimate_step_seconds(phase) for phase in plan.phases))
    assert 0.9 * 60 * minutes < seconds <= 60 * minutes
    assert plan == method.build_plan(plan.steps)
    with pytest.raises(InputError, match="too short"):
        budget.fit_plan(method, 1, 0)


def test_learning_rates_match_paper():
    rates = [compute_lr(StepSchedule(), epoch / 60) for epoch in (0, 2.5, 5, 29.9, 30, 50)]
    assert rates == pytest.approx([3e-5, 1.65e-4, 3e-4, 3e-4, 3e-5, 3e-6])
    assert [compute_lr(PromptSchedule(), progress) for progress in (0, 0.5, 1)] == pytest.approx([3.5e-5, 1.75e-4, 0])


@pytest.mark.parametrize(("slowdown", "min_steps", "max_steps"), [(0.9, 200, 200), (1.25, 155, 160), (9, 100, 104)])
def test_pacer_drops_steps_evenly_to_meet_deadline(slowdown, min_steps, max_steps, monkeypatch):
    now, executed_steps = [0.0], []
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: now[0]))
    pacer = budget.Pacer(200, World())
    for step in range(200):
        if pacer.should_take_step(200 - step):
            now[0] += slowdown
            pacer.record_step(slowdown, 1)
            executed_steps.append(step)
    assert min_steps <= len(executed_steps) <= max_steps
    assert np.diff(executed_steps).max() <= 2
