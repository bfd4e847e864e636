"""Each optimised CUDA path against its eager reference. Skipped without a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import reidmix
from reidmix.media.listing import expand_image_paths
from reidmix.runtime.device import Hardware
from reidmix.training.stage import to_metrics
from support.training_runs import METHODS, create_train_state

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
STEP_COUNT = 14


@pytest.fixture(autouse=True)
def deterministic_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def collect_losses(state):
    losses = []
    for stage in state.stages:
        step_results = [stage.step(index, batch) for index, batch in enumerate(stage.iter_batches(0))]
        losses += [to_metrics(step_result)["loss"] for step_result in step_results if step_result]
        stage.finish()
    return losses


@pytest.mark.parametrize("method", METHODS)
def test_cuda_graph_steps_on_cached_images_match_eager_steps(request, monkeypatch, method):
    state = create_train_state(request, method, "cuda", "fp32", STEP_COUNT)
    graph_losses = collect_losses(state)
    assert any(state.stages[-1].cuda_graphs.captures.values())
    monkeypatch.setattr(Hardware, "uses_cuda_graphs", False)
    monkeypatch.setattr(Hardware, "can_cache", lambda *_: False)
    assert graph_losses == pytest.approx(
        collect_losses(create_train_state(request, method, "cuda", "fp32", STEP_COUNT)), rel=2e-3
    )


@pytest.mark.parametrize("method", ["moda", "ramoe", "student with Muon"])
def test_compiled_steps_match_eager_steps(request, monkeypatch, method):
    expected = collect_losses(create_train_state(request, method, "cuda", "fp32", STEP_COUNT))
    monkeypatch.setenv("REIDMIX_COMPILE", "1")
    torch.compiler.reset()
    counters.clear()
    assert collect_losses(create_train_state(request, method, "cuda", "fp32", STEP_COUNT)) == pytest.approx(
        expected, rel=2e-2
    )
    assert counters["stats"]["unique_graphs"] > 0


@pytest.mark.parametrize("method", METHODS)
def test_bf16_step_does_not_synchronize(request, method):
    stage = create_train_state(request, method, "cuda", "bf16", 40).stages[-1]
    for index, batch in enumerate(stage.iter_batches(0)):
        torch.cuda.set_sync_debug_mode("error" if index > 30 else "default")
        try:
            step_result = stage.step(index, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert to_metrics(step_result)["gradient"] >= 0


def test_non_finite_replayed_step_leaves_state_unchanged(request):
    state = create_train_state(request, "baseline", "cuda", "bf16", STEP_COUNT)
    collect_losses(state)
    initial_state, (stage,) = (
        {name: tensor.clone() for name, tensor in state.modules.state_dict().items()},
        state.stages,
    )
    batch = next(stage.iter_batches(STEP_COUNT - 1))
    assert to_metrics(stage.step(0, batch._replace(pixels=batch.pixels * torch.nan))) is None
    torch.testing.assert_close(state.modules.state_dict(), initial_state, atol=0, rtol=0)


@pytest.mark.parametrize("fixture", ["run", "tuned_run", "ramoe_run"])
def test_cuda_embeddings_match_cpu_at_any_batch_size_and_thread(request, sites, fixture):
    model, paths = request.getfixturevalue(fixture), expand_image_paths(sites[3:])
    expected = reidmix.load(model, device="cpu", precision="fp32").embed(paths)
    batch_slices = [slice(start, start + count) for count in (1, 5, 6, 13) for start in range(4)]
    for precision, min_cosine in (("fp32", 0.99999), ("bf16", 0.98)):
        encoder = reidmix.load(model, device="cuda", precision=precision)
        with ThreadPoolExecutor(3) as pool:
            embeddings = list(pool.map(encoder.embed, [paths[batch_slice] for batch_slice in batch_slices]))
        assert (
            np.concatenate(embeddings) * np.concatenate([expected[batch_slice] for batch_slice in batch_slices])
        ).sum(1).min() > min_cosine


def test_run_resumes_across_devices(sites, tuned_run, tiny_tuned_settings, tmp_path, monkeypatch, interrupt_at_steps):
    options = {"settings": tiny_tuned_settings, "steps": 90, "precision": "fp32"}

    interrupt_at_steps(20, 30)
    for device in ("cuda", "cpu"):
        with pytest.raises(KeyboardInterrupt):
            reidmix.train(sites[:3], tmp_path / "moved", device=device, **options)
    cross_device_model = reidmix.train(sites[:3], tmp_path / "moved", device="cuda", **options)
    monkeypatch.undo()
    cpu_only_model = reidmix.train(sites[:3], tmp_path / "stayed", device="cpu", **options)
    actual, expected = (
        reidmix.load(model, precision="fp32").embed(expand_image_paths(sites[3:]))
        for model in (cross_device_model, cpu_only_model)
    )
    assert (actual * expected).sum(1).mean() > 0.99
