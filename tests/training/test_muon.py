"""Muon, compared with `torch.optim.Muon` on 2-D weights and with AdamW on the other parameters."""

import copy

import torch
from torch import nn

from reidmix.training.muon import Muon


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(8, 24, 1), nn.Conv2d(24, 24, 3, groups=24), nn.Flatten(), nn.Linear(24, 6))


def step_with_random_gradients(optimizer, model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.numel(), generator=generator).view(parameter.shape)
    optimizer.step()


def test_step_matches_torch_muon_and_adamw():
    model, initial_model = create_network(), create_network()
    reference_parameters = nn.ParameterList(parameter.detach().clone() for parameter in model.parameters())
    reference_parameters[0].data = reference_parameters[0].flatten(1)
    matrices = [reference_parameters[0], reference_parameters[4]]
    other_parameters = [reference_parameters[index] for index in (1, 2, 3, 5)]
    reference_muon = torch.optim.Muon(matrices, 0.01, 0.5, adjust_lr_fn="match_rms_adamw")
    adam, muon = torch.optim.AdamW(other_parameters, 0.01, (0.9, 0.99), weight_decay=0.5), Muon(model, 0.01, 0.99, 0.5)
    for seed in range(5):
        step_with_random_gradients(muon, model, seed)
        step_with_random_gradients(reference_muon, reference_parameters, seed)
        adam.step()
    for actual, expected, initial in zip(
        model.parameters(), reference_parameters, initial_model.parameters(), strict=True
    ):
        update_norm = (expected.flatten() - initial.flatten()).norm()
        assert (actual.flatten() - expected.flatten()).norm() < 0.05 * update_norm  # torch.optim.Muon computes in bf16


def test_skipped_step_and_state_dict_round_trip_preserve_state():
    first, second = create_network(), create_network()
    optimizers = [Muon(model, 0.01, 0.99, 0.1) for model in (first, second)]
    step_with_random_gradients(optimizers[0], first, 0)
    second.load_state_dict(first.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    for parameter in first.parameters():
        parameter.grad = torch.full_like(parameter, torch.nan)
    optimizers[0].found_inf = torch.ones(())
    optimizers[0].step()
    optimizers[0].found_inf = torch.zeros(())
    for optimizer, model in zip(optimizers, (first, second), strict=True):
        step_with_random_gradients(optimizer, model, 1)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
