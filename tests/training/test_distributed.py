"""Two CPU processes under torchrun, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import reidmix
from reidmix.distributed import World
from reidmix.media.listing import expand_image_paths
from reidmix.training.run_directory import RunDirectory
from support import distributed_worker
from support.training_runs import assert_same_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the name of Linux's loopback interface")


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def run_workers(**job):
    return run_torchrun(distributed_worker.__file__, json.dumps(job, default=str))


@pytest.mark.parametrize(("row_count", "world_size"), [(7, 3), (2, 4), (0, 2)])
def test_shards_cover_all_rows_and_are_not_empty(row_count, world_size):
    shards = [list(range(row_count))[World(rank, world_size).shard(row_count)] for rank in range(world_size)]
    assert sorted(row for shard in shards[:row_count] for row in shard) == list(range(row_count))
    assert all(shards) or not row_count


def test_two_process_gradients_match_single_process(sites, tiny, tiny_tuned_settings, tiny_cnn_settings, tmp_path):
    cnn_settings = tiny_cnn_settings | {
        "model.freeze_norms": True,
        "data.people": 5,
        "data.images_per_person": 3,
    }  # an odd batch size
    methods = {
        "moda": tiny | {"loss.identity": 1},
        "tuned": tiny_tuned_settings,
        "ramoe": cnn_settings,
        "baseline": cnn_settings,
    }
    job = {"sources": sites[:3], "methods": methods}
    result = run_workers(gradients=job, out=tmp_path)
    assert result.returncode == 0, result.stderr
    single_process_result = distributed_worker.compute_gradients(**job)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for method, expected in single_process_result.items():
        assert first[method].keys() == expected.keys()
        for name, gradient in expected.items():
            assert (first[method][name] - gradient).norm() <= 2e-3 * gradient.norm() + 1e-7, (method, name)


def test_run_resumes_from_checkpoint_after_worker_is_killed(sites, tiny_cnn_settings, tmp_path):
    options = {"sources": sites[:3], "method": "ramoe", "settings": tiny_cnn_settings, "validate": sites[3]}
    timed = options | {"out": tmp_path / "timed", "minutes": 9, "settings": tiny_cnn_settings | {"schedule.epochs": 1}}
    uninterrupted, interrupted = (
        options | {"out": tmp_path / name, "steps": 5, "checkpoint_seconds": 0} for name in "ab"
    )
    killed = run_workers(train=[timed, uninterrupted, interrupted | {"kill_at_step": 3}])
    assert killed.returncode != 0
    assert (tmp_path / "timed" / "model.safetensors").exists(), killed.stderr
    assert RunDirectory(tmp_path / "b", World()).load_checkpoint()["position"]["step"] == 3
    resumed = run_workers(train=[interrupted])
    assert resumed.returncode == 0, resumed.stderr
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_evaluate_and_embed_under_torchrun_match_single_process(ramoe_run, run, sites, tmp_path):
    result = run_torchrun("-m", "reidmix", "evaluate", sites[3], "--model", ramoe_run, "--json", "--precision", "fp32")
    assert result.returncode == 0, result.stderr
    single_process_result = reidmix.evaluate(sites[3], reidmix.load(ramoe_run, precision="fp32"))
    assert json.loads(result.stdout)["mean"] == pytest.approx(single_process_result.mean, abs=0.01)

    paths = expand_image_paths(sites[3:])[:3]
    result = run_torchrun(
        "-m", "reidmix", "embed", *paths, "--model", run, "--out", tmp_path / "e.npz", "--precision", "fp32"
    )
    assert result.returncode == 0, result.stderr
    with np.load(tmp_path / "e.npz") as saved:
        np.testing.assert_allclose(saved["embeddings"], reidmix.load(run, precision="fp32").embed(paths), atol=1e-5)
