"""Device-independent requirements on the training step of every method."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from reidmix.training.stage import to_metrics
from support.training_runs import METHODS, create_train_state

SYNCHRONISING_METHODS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__float__", "__array__"}


class SyncRecorder(TorchFunctionMode):
    """Records the calls that would synchronise a GPU. int64 tensors are batch indices, which stay on the CPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in SYNCHRONISING_METHODS and args[0].dtype != torch.int64:
            self.calls.append(name)
        if name in ("__getitem__", "__setitem__"):
            for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
                if isinstance(index, list | np.ndarray) or getattr(index, "dtype", None) == torch.bool:
                    self.calls.append(f"indexing by {index}")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", METHODS)
def test_step_makes_no_device_to_host_transfer(request, method):
    for stage in create_train_state(request, method, "cpu", "fp32", 3).stages:
        batch = next(stage.iter_batches(0))
        with SyncRecorder() as recorder:
            output = stage.step(0, batch)
        assert recorder.calls == []
    with SyncRecorder() as recorder:
        assert to_metrics(output)["loss"] > 0
    assert "item" in recorder.calls
