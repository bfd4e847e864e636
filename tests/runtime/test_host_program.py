"""The library must not alter the state of its host process."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import reidmix
from reidmix.runtime import device
from reidmix.training import dataloader, stage
from support.stored_losses import STORED_LOSSES_DIRECTORY, assert_logs_agree, train_seeded_run
from support.synthetic_video import make_person_crop


def test_concurrent_loading_preserves_other_modules_and_global_rng(ramoe_run):
    host_module, samples = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), []
    torch.manual_seed(0)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(reidmix.load, model) for model in ("fast", ramoe_run)]
        while not all(future.done() for future in futures):
            samples.append(torch.rand(2))
            assert isinstance(host_module(samples[-1]), Tensor)
            time.sleep(0.001)
    assert [future.result().dim for future in futures] == [768, 36]
    torch.manual_seed(0)
    assert all(torch.equal(sample, torch.rand(2)) for sample in samples)


def test_encoder_is_thread_safe(fitted):
    encoder, images = reidmix.load(fitted), [make_person_crop(person % 3) for person in range(24)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(encoder.embed, images)), list(map(encoder.embed, images)))


def test_loading_cnn_disables_hub_telemetry():
    script = "import reidmix; reidmix.load('fast').model; import huggingface_hub.constants as c;"
    script += "print(c.HF_HUB_DISABLE_TELEMETRY)"
    environment = {key: value for key, value in os.environ.items() if key != "HF_HUB_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=environment).strip() == "True"


def test_failing_private_operators_fall_back_to_fp32(fitted, monkeypatch):
    def raise_attribute_error():
        raise AttributeError

    for probe in ("_probe_int8_linear", "_probe_onednn_linear"):
        monkeypatch.setattr(device, probe, raise_attribute_error)
    monkeypatch.setattr(device, "_OneDnnLinear", None)
    monkeypatch.setattr(device, "_has_fast_bf16", lambda _: False)
    encoder = reidmix.load(fitted, device="cpu")
    assert encoder.hardware.precision == "fp32"
    assert not encoder.hardware.int8
    assert len(encoder.embed(make_person_crop(0))) == 1


def test_training_matches_stored_losses_without_fork_or_on_device_skipping(tmp_path, monkeypatch):
    """Simulates macOS with MPS. No process is spawned, so a script needs no `__main__` guard."""
    monkeypatch.setattr(stage, "FOUND_INF_DEVICE_TYPES", ())
    monkeypatch.setattr(dataloader, "CAN_FORK", False)
    monkeypatch.setattr(dataloader, "DataLoader", None)
    monkeypatch.setattr(device.Hardware, "num_workers", 2)
    assert_logs_agree(train_seeded_run("baseline", tmp_path), (STORED_LOSSES_DIRECTORY / "baseline.jsonl").read_text())


def test_embed_accepts_batch_tensor_and_embed_boxes_rejects_normalized_boxes(fitted):
    encoder, images = reidmix.load(fitted), np.stack([make_person_crop(0), make_person_crop(1)])
    np.testing.assert_array_equal(
        encoder.embed(torch.from_numpy(images).permute(0, 3, 1, 2) / 255), encoder.embed(images)
    )
    with pytest.raises(reidmix.InputError, match="must be in pixels"):
        encoder.embed_boxes(images[0], [[0.1, 0.1, 0.9, 0.9]], channels="rgb")
