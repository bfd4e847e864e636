"""The default recipe: its network, optimiser, batches and runs."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional as F

import reidmix
from reidmix import InputError
from reidmix.media.listing import expand_image_paths
from reidmix.methods.recipes import resolve_recipe
from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.backbones.vit import Linear
from reidmix.models.configs import LoraConfig
from reidmix.models.lora import BNNeck, LoraAdapterNet, LoRALinear
from reidmix.training import losses
from reidmix.training.augment import Augment
from reidmix.training.samplers import TrainSet, group_similar_identities, sample_domains, sample_hard_negative_batches
from support.training_runs import assert_same_run, create_samples, create_train_state


def test_initial_network_matches_clip_and_merging_preserves_output(tiny_clip):
    tower = ClipCheckpoint(str(tiny_clip[0])).build_image_tower()
    model, pixels = LoraAdapterNet(LoraConfig(bottleneck=8, rank=4), tower, 1), torch.rand(3, 3, 64, 32)
    expected = tower(tower.run_stem(pixels, *model.pixel_stats)).token
    torch.testing.assert_close(model.extract_features(pixels), expected)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    trained = model.extract_features(pixels).detach()
    assert (trained - expected).abs().max() > 0.1
    torch.testing.assert_close(model.build_embed_fn()(pixels), F.normalize(trained), atol=1e-5, rtol=0)
    # The shared frozen weights are unchanged.
    torch.testing.assert_close(tower(tower.run_stem(pixels, *model.pixel_stats)).token, expected)


def test_lora_linear_gradients_match_reference():
    torch.manual_seed(0)
    layer, x = LoRALinear(Linear(torch.randn(5, 7), torch.randn(5)), 3), torch.randn(2, 4, 7, requires_grad=True)
    layer.up.data.normal_()
    actual, expected = (
        (y, *torch.autograd.grad(y.sin().sum(), (x, layer.up, layer.down)))
        for y in (layer(x), layer.frozen(x) + x @ layer.down.T @ layer.up.T)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
def test_merge_experts_preserves_embeddings(tiny_clip, rank):
    config, pixels = LoraConfig(experts=True, bottleneck=8, rank=rank), torch.rand(3, 3, 64, 32)
    model = LoraAdapterNet(config, ClipCheckpoint(str(tiny_clip[0])).build_image_tower(), 3)
    for tensor in (*model.parameters(), model.neck.running_mean):
        tensor.data += 0.1 * torch.randn_like(tensor)
    merged = model.merge_experts()
    assert not merged.config.experts
    assert merged.config.bottleneck == 32
    torch.testing.assert_close(merged.build_embed_fn()(pixels), model.build_embed_fn()(pixels), atol=1e-5, rtol=0)


def test_memory_loss_classifies_within_batch_source(request):
    (stage,) = create_train_state(request, "default", "cpu", "fp32", 3).stages
    batch, neck_outputs = next(stage.iter_batches(0)), []
    stage.model.neck.register_forward_hook(lambda _, __, rows: neck_outputs.append(F.normalize(rows)))
    memory, first_label = stage.memory.latest.normal_().clone(), 8 * stage.graph_key(batch)
    actual = next(stage.compute_losses(batch))["memory"]
    log_probs = (neck_outputs[0] @ memory[first_label : first_label + 8].T / 0.07).log_softmax(1)
    torch.testing.assert_close(actual, -log_probs[range(8), batch.labels - first_label].mean())


def test_bnneck_initial_statistics_are_cumulative_means():
    neck = BNNeck(1)
    for batch in ([0.0, 2], [4.0, 10]):
        assert neck(torch.tensor(batch)[:, None], momentum=0.05).flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)
    assert neck.running_mean.item() == 4
    assert neck.running_var.item() == 10


def test_supcon_loss_matches_manual_calculation():
    features, labels = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]]), torch.tensor([7, 7, 9, 9])
    assert losses.compute_supcon_loss(features, labels, 0.5).item() == pytest.approx(np.log(1 + 2 * np.exp(-2)))


@given(identity_count=st.integers(1, 60), group_size=st.integers(1, 9), seed=st.integers(0, 99))
def test_similar_groups_contain_each_identity_once(identity_count, group_size, seed):
    rng = np.random.default_rng(seed)
    memory = torch.from_numpy(rng.normal(size=(identity_count, 4)) * rng.integers(0, 2, (identity_count, 1)))
    assert sorted(group_similar_identities(memory, group_size, rng)) == list(range(identity_count))


def test_hard_negative_batch_has_similar_identities_from_different_cameras():
    train_set, clusters = TrainSet({"a": create_samples("a", [6] * 400)}), np.arange(400) % 5
    batch = next(
        sample_hard_negative_batches(train_set, range(400), torch.eye(5)[clusters], 40, 2, 4, np.random.default_rng(0))
    )
    labels = train_set.image_labels[batch].reshape(40, 2)
    assert (labels[:, 0] == labels[:, 1]).all()
    assert len({*labels[:, 0]}) == 40
    assert sum(len({*group}) == 1 for group in clusters[labels[:, 0]].reshape(10, 4)) >= 8
    assert all(train_set.samples[a].camera != train_set.samples[b].camera for a, b in batch.reshape(40, 2))


def test_domains_are_sampled_in_proportion_to_identity_count():
    train_set = TrainSet({"a": create_samples("a", [4] * 30), "b": create_samples("b", [4] * 10)})
    assert np.bincount(sample_domains(train_set, 100, np.random.default_rng(0))).tolist() == [75, 25]


def test_training_improves_map_on_source(sites, tiny_tuned_settings, tmp_path):
    def train_and_score(learning_rate):  # a tiny random backbone needs a much higher learning rate than CLIP
        settings = tiny_tuned_settings | {"schedule.rate": learning_rate, "schedule.low_resolution_first": False}
        model = reidmix.train(sites[0], tmp_path / str(learning_rate), settings=settings, steps=60)
        return reidmix.evaluate(sites[0], model, allow_seen=True).mean["map"]

    before, after = train_and_score(1e-9), train_and_score(5e-3)
    assert after > before + 10


def test_interrupting_within_and_between_sampler_epochs_does_not_change_result(
    sites, tuned_run, tiny_tuned_settings, tmp_path, interrupt_at_steps
):
    interrupt_steps = (7, 40, 55)
    interrupt_at_steps(*interrupt_steps)
    for _ in interrupt_steps:
        with pytest.raises(KeyboardInterrupt):
            reidmix.train(sites[:3], tmp_path, settings=tiny_tuned_settings, steps=90, device="cpu")
    reidmix.train(sites[:3], tmp_path, settings=tiny_tuned_settings, steps=90, device="cpu")
    assert_same_run(tmp_path, tuned_run)


def test_paper_setting_or_run_error_suggests_recipe_flag(sites, run, tiny, tiny_tuned_settings, tmp_path):
    with pytest.raises(InputError, match=r"model\.voting_width is a setting of the paper's.*--recipe paper"):
        reidmix.train(sites[:3], tmp_path / "new", settings=tiny, steps=6)
    with pytest.raises(InputError, match="add --recipe paper"):
        reidmix.train(sites[:3], shutil.copytree(run, tmp_path / "old"), settings=tiny_tuned_settings, steps=6)


class TestFineTuning:
    SMALL_BATCH_SETTINGS = (("data.people", 4), ("data.images_per_person", 2))

    def test_keeps_weights_input_size_and_training_data_hashes(self, sites, tuned_run, tmp_path):
        settings = dict(self.SMALL_BATCH_SETTINGS) | {"schedule.rate": 1e-9}
        model = reidmix.train(sites[3], tmp_path, start_from=tuned_run, settings=settings, steps=1)
        first, second = (load_file(path) for path in (tuned_run / "model.safetensors", model))
        torch.testing.assert_close(second["moda.shared.up"], first["moda.shared.up"])
        assert reidmix.load(model).size == reidmix.load(tuned_run).size
        for training_source in (sites[0], sites[3]):
            with pytest.raises(InputError, match="training data"):
                reidmix.evaluate(training_source, model)

    def test_few_steps_preserve_embeddings(self, sites, tuned_run, tmp_path):
        model = reidmix.train(
            sites[3], tmp_path, start_from=tuned_run, settings=dict(self.SMALL_BATCH_SETTINGS), steps=3
        )
        first, second = (reidmix.load(run).embed(expand_image_paths(sites[:1])) for run in (tuned_run, model))
        assert (first * second).sum(1).mean() > 0.8

    @pytest.mark.parametrize(
        ("fixture", "weight_key"), [("run", "shared.up"), ("ramoe_run", "backbone.net.conv1.0.weight")]
    )
    def test_paper_models_fine_tune_on_other_sources(self, request, sites, tmp_path, fixture, weight_key):
        initial_run = request.getfixturevalue(fixture)
        settings = dict(self.SMALL_BATCH_SETTINGS) | {"schedule.rate": 1e-9}
        model = reidmix.train(sites[2:], tmp_path, start_from=initial_run, settings=settings, steps=2)
        torch.testing.assert_close(
            load_file(model)[weight_key], load_file(initial_run / "model.safetensors")[weight_key]
        )

    def test_incompatible_options_are_rejected(self, sites, tuned_run, tmp_path):
        for options, expected_message in [
            ({"method": "ramoe"}, "the initial model's method is moda"),
            ({"recipe": "paper"}, "cannot fine-tune it"),
            ({"settings": {"model.rank": 2}}, "do not match"),
            ({"validate": sites[0]}, "initial model's training data"),
        ]:
            with pytest.raises(InputError, match=expected_message):
                reidmix.train(sites[3], tmp_path / "run", start_from=tuned_run, steps=1, **options)
        reidmix.train(
            sites[3], tmp_path / "run", start_from=tuned_run, steps=1
        )  # the errors left the directory reusable


def test_short_run_scales_down_degradations(request, monkeypatch):
    recipe = resolve_recipe("default", "moda", {"data.people": 25})
    assert recipe.get_augmentation(2000) == recipe.augment
    quarter_strength = recipe.get_augmentation(500)
    assert quarter_strength.noise == 0.1
    assert quarter_strength.occlusion == 0.05
    assert quarter_strength.jitter == recipe.augment.jitter

    (stage,), noise_probabilities = create_train_state(request, "default", "cpu", "fp32", 5).stages, []
    monkeypatch.setattr(
        Augment, "apply", lambda augment, pixels, _: noise_probabilities.append(augment.noise) or pixels
    )
    next(stage.iter_batches(0))
    assert noise_probabilities == [pytest.approx(0.4 * 5 * 8 / 100_000)]
    assert "the augmentation strength is reduced" in stage.context.plan.changes
