"""Training with REIDMIX_COMPILE=1. `test_cuda.py` compares compiled steps with eager ones on a GPU."""

from functools import partial

import pytest
import torch

from reidmix.training.stage import to_metrics
from support.training_runs import create_train_state


def compute_last_loss(state):
    stage = state.stages[-1]
    return to_metrics(stage.step(stage.steps - 1, next(stage.iter_batches(stage.steps - 1))))["loss"]


@pytest.mark.parametrize("method", ["moda", "ramoe", "student with Muon", "CLIP student"])
def test_compilation_is_opt_in_has_no_graph_break_and_preserves_loss(request, monkeypatch, method):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend=record_graph))
    monkeypatch.delenv("REIDMIX_COMPILE", raising=False)
    torch.compiler.reset()
    expected = compute_last_loss(create_train_state(request, method, "cpu", "fp32", 3))
    assert not graphs
    monkeypatch.setenv("REIDMIX_COMPILE", "1")
    assert compute_last_loss(create_train_state(request, method, "cpu", "fp32", 3)) == pytest.approx(expected, rel=1e-4)
    assert graphs
