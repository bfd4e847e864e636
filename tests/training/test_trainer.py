import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import reidmix
from reidmix import InputError
from reidmix.distributed import World
from reidmix.methods.moda import EncodeStage, PromptStage
from reidmix.runtime.device import Hardware
from reidmix.training import losses
from reidmix.training.run_directory import RunDirectory
from support.training_runs import assert_same_run


@pytest.fixture
def train(sites, tiny, tmp_path):
    """A function that trains with the options of the `run` fixture, into tmp_path/run."""

    def train_run(sources=sites[:3], **overrides):
        options = {"recipe": "paper", "settings": tiny, "steps": 6, "validate": sites[3], "device": "cpu"} | overrides
        return reidmix.train(sources, tmp_path / "run", **options).parent

    return train_run


def test_run_writes_record_log_curves_and_model(run):
    names = {path.name for path in run.iterdir()} - {".lock"}
    assert names == {"run.json", "log.jsonl", "curves.png", "tensorboard", "model.safetensors"}
    rows = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if "station mAP" in row] == [2, 4, 6]
    assert "training takes 6 steps" in json.loads((run / "run.json").read_text())["plan"]["changes"][0]


def test_result_depends_on_seed_but_not_on_source_order(train, run, sites, tmp_path):
    torch.manual_seed(123)
    assert_same_run(train(sites[2::-1]), run)
    shutil.rmtree(tmp_path / "run")
    other_seed_weights = load_file(train(seed=1) / "model.safetensors")
    assert not torch.equal(other_seed_weights["shared.up"], load_file(run / "model.safetensors")["shared.up"])


def test_loader_workers_do_not_change_result(train, run, monkeypatch):
    monkeypatch.setattr(Hardware, "num_workers", 2)
    assert_same_run(train(), run)


def test_deferred_metric_reads_do_not_change_result(train, run, monkeypatch):
    monkeypatch.setattr(Hardware, "max_queued_steps", 5)
    step = PromptStage.step
    monkeypatch.setattr(
        PromptStage, "step", lambda *args: (args[1] == 7 and signal.raise_signal(signal.SIGINT), step(*args))[1]
    )
    with pytest.raises(KeyboardInterrupt):
        train()
    assert_same_run(train(), run)


def test_interrupting_each_stage_does_not_change_result(train, run, monkeypatch, interrupt_at_steps):
    interrupt_steps = {("tokens", 5), ("tokens", 24), ("adapters", 2), ("adapters", 3), ("adapters", 6)}
    original_step = EncodeStage.step

    def signal_then_encode(self, index, batch):
        if index == 1:
            signal.raise_signal(signal.SIGTERM)
        return original_step(self, index, batch)

    interrupt_at_steps(*interrupt_steps)
    monkeypatch.setattr(EncodeStage, "step", signal_then_encode)
    for _ in range(len(interrupt_steps) + 1):
        with pytest.raises(KeyboardInterrupt):
            train()
    assert_same_run(train(), run)


KILL_DURING_SAVE_SCRIPT = """
import json, os, signal, sys, torch, reidmix
save = torch.save
def save_then_kill(checkpoint, file):
    save(checkpoint, file)
    if (checkpoint["position"]["stage"], checkpoint["position"]["step"]) == (2, 4):
        file.truncate(1000)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_then_kill
reidmix.train(**json.loads(sys.argv[1]), recipe="paper", steps=6, device="cpu", checkpoint_seconds=0)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_sigkill_during_checkpoint_save_does_not_change_result(train, run, sites, tiny, tmp_path):
    options = {"sources": sites[:3], "out": tmp_path / "run", "settings": tiny, "validate": sites[3]}
    killed = subprocess.run([sys.executable, "-c", KILL_DURING_SAVE_SCRIPT, json.dumps(options, default=str)])
    assert killed.returncode == -signal.SIGKILL
    assert RunDirectory(tmp_path / "run", World()).load_checkpoint()["position"]["step"] == 3
    assert_same_run(train(), run)


def test_step_count_reproduces_timed_run(train, tiny, tmp_path):
    settings = tiny | {"schedule.epochs": 1, "tokens.epochs": 2}
    timed = train(steps=None, minutes=5, settings=settings).rename(tmp_path / "timed")
    assert_same_run(
        train(steps=json.loads((timed / "run.json").read_text())["plan"]["steps"], settings=settings), timed
    )


def test_non_finite_step_is_skipped_and_counted(train, monkeypatch):
    call_indices, original_loss = iter(range(99)), losses.compute_id_loss  # called once in each of the first steps
    monkeypatch.setattr(
        losses, "compute_id_loss", lambda *args: original_loss(*args) * (torch.nan if next(call_indices) == 1 else 1)
    )
    run_directory = train()
    # Loading also checks that the weights are finite.
    assert reidmix.load(run_directory).model.header.training["skipped_steps"] == 1
    assert '{"stage": "adapters", "step": 2, "skipped": 1.0}' in (run_directory / "log.jsonl").read_text()


def test_diverged_run_raises_and_writes_no_model(train, monkeypatch, tmp_path):
    monkeypatch.setattr(losses, "compute_id_loss", lambda features, *_: features.sum() * torch.inf)
    with pytest.raises(InputError, match="diverged"):
        train()
    assert not (tmp_path / "run" / "model.safetensors").exists()


def test_finished_run_is_kept_and_different_request_is_rejected(train, run, sites, tiny, tmp_path):
    model = shutil.copytree(run, tmp_path / "run") / "model.safetensors"
    original_mtime_ns = model.stat().st_mtime_ns
    train()
    relabelled = shutil.copytree(sites[0], tmp_path / sites[0].name)
    (relabelled / "street-000/cam1/1.jpg").rename(relabelled / "street-001/cam1/3.jpg")
    for overrides, expected_message in [
        ({"settings": tiny | {"loss.mse": 0.5}}, "loss.mse was 0.1, now 0.5"),
        ({"seed": 4}, "seed was 0, now 4"),
        ({"steps": None}, "steps was 6, now the full schedule"),
        ({"steps": 7}, "steps was 6, now 7"),
        ({"sources": [relabelled, *sites[1:3]]}, "sources.street was"),
    ]:
        with pytest.raises(InputError, match=f"contains a different run.*{expected_message}"):
            train(**overrides)
    assert model.stat().st_mtime_ns == original_mtime_ns


def test_locked_or_unrelated_output_directory_is_rejected(train, tmp_path):
    with RunDirectory(tmp_path / "run", World()).acquire_lock(), pytest.raises(InputError, match="another process"):
        train()
    (tmp_path / "run" / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match=r"not a run, and contains thesis\.tex"):
        train()


def test_corrupt_checkpoint_error_names_file(train, run, tmp_path):
    (shutil.copytree(run, tmp_path / "run") / "model.safetensors").rename(tmp_path / "run" / "checkpoint.pt")
    os.truncate(tmp_path / "run" / "checkpoint.pt", 0)
    with pytest.raises(InputError, match=r"checkpoint\.pt: truncated or corrupt"):
        train()


def test_run_behind_schedule_drops_steps_and_warns(train, tiny, monkeypatch, caplog):
    monkeypatch.setattr(
        "reidmix.training.budget.Pacer.should_take_step", lambda _, remaining_cost: remaining_cost % 4096 == 0
    )
    settings = tiny | {"schedule.epochs": 1, "tokens.epochs": 1}
    run_directory = train(steps=None, minutes=5, settings=settings)
    training = reidmix.load(run_directory).header.training
    assert training["dropped_steps"] == training["plan"]["steps"] // 2
    assert "steps were dropped" in caplog.text
    assert (run_directory / "log.jsonl").read_text().count('"adapters"') == training["plan"]["steps"] // 2
