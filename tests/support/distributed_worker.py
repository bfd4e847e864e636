"""The worker of test_distributed, run in a single process and under torchrun. Its argument is a JSON object."""

import json
import os
import signal
import sys

import torch

import reidmix
from reidmix import distributed
from reidmix.jobs.train import create_method
from reidmix.methods.ramoe import ExpertStage
from reidmix.methods.recipes import resolve_recipe
from reidmix.runtime.device import select_hardware
from reidmix.training.inputs import read_inputs


def compute_gradients(sources, methods):
    """Return each method's final gradients. The learning rate of 1e-12 stops rounding errors from compounding."""
    gradients_by_method = {}
    for method, settings in methods.items():
        recipe = (
            resolve_recipe("default", None, settings)
            if method == "tuned"
            else resolve_recipe("paper", method, settings)
        )
        recipe = recipe.copy_with_changes(
            {"schedule.rate": 1e-12} | ({"tokens.rate": 1e-12} if method == "moda" else {})
        )
        training_method = create_method(
            recipe, read_inputs(sources, [], recipe.data).train_set, select_hardware("cpu", "fp32"), 0
        )
        state = training_method.create_state(training_method.build_plan(2))
        with training_method.hardware.fork_seeded_rng(1):
            for parameter in state.network.parameters():
                parameter.data += 0.05 * torch.randn_like(
                    parameter
                )  # otherwise zero-initialised layers make other gradients zero
        for stage in state.stages:
            for index, batch in enumerate(stage.iter_batches(0)):
                stage.step(index, batch)
            stage.finish()
        gradients_by_method[method] = {
            name: parameter.grad for name, parameter in state.modules.named_parameters() if parameter.grad is not None
        }
    return gradients_by_method


def kill_process_at_step(step):
    original_step = ExpertStage.step

    def step_or_kill(self, index, batch):
        if index == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return original_step(self, index, batch)

    ExpertStage.step = step_or_kill


if __name__ == "__main__":
    job, world = json.loads(sys.argv[1]), distributed.join()
    if "gradients" in job:
        torch.save(compute_gradients(**job["gradients"]), f"{job['out']}/{world.rank}.pt")
    for options in job.get("train", []):
        if (step := options.pop("kill_at_step", None)) and not world.is_main:
            kill_process_at_step(step)
        reidmix.train(**options)
