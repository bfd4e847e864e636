import math

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import reidmix
from reidmix.jobs.train import create_method
from reidmix.methods.ramoe import ClassState, Episode, compute_meta_losses
from reidmix.methods.recipes import resolve_recipe
from reidmix.models.backbones.cnn import Cnn
from reidmix.models.configs import RamoeConfig
from reidmix.models.ramoe import Ramoe
from reidmix.runtime.device import select_hardware
from reidmix.training.inputs import read_inputs
from reidmix.training.stage import to_metrics
from support.training_runs import assert_same_run


def create_state_and_stage(sources, settings, method="ramoe"):
    recipe = resolve_recipe("paper", method, settings)
    training_method = create_method(
        recipe, read_inputs(sources, [], recipe.data).train_set, select_hardware("cpu", "fp32"), 0
    )
    state = training_method.create_state(training_method.build_plan(6))
    return state, state.stages[0]


def test_meta_gradient_is_second_order(monkeypatch):
    """Compare with finite differences in fp64, at an inner learning rate where first-order gradients differ by 10%."""
    torch.manual_seed(0)
    model = Ramoe(RamoeConfig(width=5), Cnn("test_resnet", 1, False, torch.float32), "abc").double()
    model.voter.prototypes.normal_()
    pooled = torch.randn(18, model.backbone.width).double()
    features = F.normalize(torch.randn(18, 3, 5).double(), dim=2)
    episode = Episode(pooled, features, torch.arange(18) // 2, [slice(0, 6), slice(6, 12), slice(12, 18)], 1)
    theta = list(model.voter.parameters())
    direction = [torch.randn_like(parameter) for parameter in theta]

    def compute_objective():
        return sum(compute_meta_losses(model, model.voter, episode, inner_lr=20.0)) / 2

    def compute_directional_derivative():
        return sum((g * d).sum() for g, d in zip(grad(compute_objective(), theta), direction, strict=True)).item()

    def move_and_evaluate(distance):
        for parameter, step in zip(theta, direction, strict=True):
            parameter.data += distance * step
        return compute_objective().item()

    grad = torch.autograd.grad
    exact = compute_directional_derivative()
    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd, "grad", lambda *a, create_graph: grad(*a, retain_graph=True))
        first_order = compute_directional_derivative()
    numeric = (move_and_evaluate(1e-7) - move_and_evaluate(-2e-7)) / 2e-7
    assert exact == pytest.approx(numeric, rel=1e-5)
    assert first_order != pytest.approx(numeric, rel=0.1)


def test_each_loss_has_gradients_for_expected_modules(sites, tiny_cnn_settings):
    state, stage = create_state_and_stage(sites[:3], tiny_cnn_settings)
    batches = stage.iter_batches(0)
    stage.step(0, next(batches))  # initialises the centres and prototypes
    names, parameters = zip(*state.modules.named_parameters(), strict=True)
    modules_by_loss = {}
    for branch in stage.compute_losses(next(batches)):
        for term, loss in branch.items():
            gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
            modules_by_loss[term] = {
                n.split(".")[1] for n, g in zip(names, gradients, strict=True) if g is not None and g.any()
            }
    shared_modules = {"backbone", "experts"}
    assert modules_by_loss == {
        "identity": shared_modules | {"classifier"},
        "triplet": shared_modules,
        "centre": shared_modules,
        "decorrelation": shared_modules,
        "meta_train": {"voter"},
        "meta_test": {"voter"},
    }


def test_domain_losses_update_only_that_domains_expert(sites, tiny_cnn_settings):
    state, stage = create_state_and_stage(sites[:3], tiny_cnn_settings)
    experts = state.network.experts
    raw = experts(torch.randn(4, state.network.backbone.width))
    normalised = experts.normalize_features(raw)
    terms = stage._compute_domain_losses(1, None, raw, normalised, torch.randn(24, 12), torch.tensor([8, 8, 9, 9]))
    sum(terms.values()).backward()
    assert [bool(part.any()) for part in experts.embed.weight.grad.chunk(3)] == [False, True, False]


def test_voter_statistics_cover_all_domains_and_update_once_per_step(sites, tiny_cnn_settings):
    state, stage = create_state_and_stage(sites[:3], tiny_cnn_settings)
    batch, model = next(stage.iter_batches(0)), state.network.train()
    expected = 0.1 * model.voter.project(model.backbone(batch.pixels)).relu().mean(0)
    stage.step(0, batch)
    torch.testing.assert_close(model.voter.running_mean, expected)


def test_centres_and_classifier_rows_are_initialised_from_first_batch():
    """Identity 0 is new. Identity 1 was sampled before: its row is kept, and its centre is updated as in Wen et al."""
    classes, features = ClassState(3, 2), torch.tensor([[[1.0, 0], [3, 0]], [[6, 3], [12, 3]]])
    classes.centres[1] = torch.tensor([0.0, 3])
    batch_centres, update = classes.prepare_update(torch.tensor([0, 1]), features, features)
    assert batch_centres.tolist() == [[2, 0], [0, 3]]
    classes.apply_update(update, torch.tensor(True))
    torch.testing.assert_close(classes.centres, torch.tensor([[2, 0], [0.5 * (6 + 12) / (1 + 2), 3], [0, 0]]))
    torch.testing.assert_close(classes.classifier.data, torch.tensor([[16 / 2**0.5, 0], [0, 0], [0, 0]]))
    # The mean of the L2-normalised centres, excluding identity 2, without renormalisation.
    assert classes.compute_prototype(range(3)).tolist() == pytest.approx([(1 + 0.5**0.5) / 2, 0.5**0.5 / 2])


def test_batches_are_domain_balanced_and_meta_test_domain_varies(sites, tiny_cnn_settings):
    _, stage = create_state_and_stage(sites[:3], tiny_cnn_settings | {"data.people": 16, "data.images_per_person": 4})
    sources = [stage.context.train_set.image_sources[batch.image_indices] for batch in stage.iter_batches(0)]
    assert all(sorted(batch) == [0] * 20 + [1] * 20 + [2] * 20 for batch in sources)
    assert len({batch[0] for batch in sources}) > 1


@pytest.mark.parametrize(
    ("method", "source_count", "overrides", "expert_count", "extra_terms"),
    [
        ("baseline", 3, {}, 1, set()),
        ("ramoe", 1, {}, 1, set()),
        ("ramoe", 2, {}, 2, {"decorrelation"}),
        ("ramoe", 3, {"loss.decorrelation": 0, "model.backbone": "test_efficientnet"}, 3, {"meta_train", "meta_test"}),
    ],
)
def test_variant_logs_expected_loss_terms(
    sites, tiny_cnn_settings, method, source_count, overrides, expert_count, extra_terms
):
    state, stage = create_state_and_stage(sites[:source_count], tiny_cnn_settings | overrides, method)
    assert (
        to_metrics(stage.step(0, next(stage.iter_batches(0)))).keys() - {"loss", "gradient", "rate"}
        == {"identity", "triplet", "centre"} | extra_terms
    )
    assert state.network.dim == 12 * expert_count


@pytest.mark.parametrize("factor", [torch.nan, 1e25])
def test_skipped_step_leaves_state_unchanged(sites, tiny_cnn_settings, factor):
    state, stage = create_state_and_stage(sites[:3], tiny_cnn_settings)
    before = {name: tensor.clone() for name, tensor in state.modules.state_dict().items()}
    batch = next(stage.iter_batches(0))
    assert to_metrics(stage.step(0, batch._replace(pixels=batch.pixels * factor))) is None
    torch.testing.assert_close(state.modules.state_dict(), before, atol=0, rtol=0)


def test_interrupted_run_resumes_exactly(ramoe_run, sites, tiny_cnn_settings, tmp_path, interrupt_at_steps):
    interrupt_at_steps(3)
    options = {"method": "ramoe", "settings": tiny_cnn_settings, "steps": 6, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        reidmix.train(sites[:3], tmp_path, **options)
    assert_same_run(reidmix.train(sites[:3], tmp_path, **options).parent, ramoe_run)
    assert not any(name.startswith("classes") for name in load_file(tmp_path / "model.safetensors"))


def test_short_run_lowers_identity_loss_below_chance(sites, tiny_cnn_settings):
    recipe = resolve_recipe("paper", "baseline", tiny_cnn_settings | {"schedule.rate": 3e-3, "data.people": 8})
    training_method = create_method(
        recipe, read_inputs(sites[:3], [], recipe.data).train_set, select_hardware("cpu", "fp32"), 0
    )
    (stage,) = training_method.create_state(training_method.build_plan(150)).stages
    last_metrics = [stage.step(index, batch) for index, batch in enumerate(stage.iter_batches(0))][-10:]
    assert (
        sum(metrics["identity"] for metrics in last_metrics) / 10 < math.log(24) - 1
    )  # log(24) is the loss at chance level
