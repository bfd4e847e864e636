import json

import pytest
import torch
from safetensors.torch import load_file

import reidmix
from reidmix import InputError
from reidmix.methods.moda import ModaMethod
from reidmix.methods.recipes import resolve_recipe
from reidmix.runtime.device import select_hardware
from reidmix.training import losses
from reidmix.training.inputs import read_inputs
from reidmix.training.stage import to_metrics

BRANCH_TERMS = {"global_i2tce", "global_triplet", "expert_i2tce", "expert_triplet"}
MIXED_TERMS = {"mixed_i2tce", "mixed_consistency", "mixed_mse"}


def train_through_stage_1(sources, settings):
    recipe = resolve_recipe("paper", None, {"schedule.upcycle": 0} | settings)
    method = ModaMethod(recipe, read_inputs(sources, [], recipe.data).train_set, select_hardware("cpu", "fp32"), 0)
    state = method.create_state(method.build_plan(6))
    for stage in state.stages[:2]:
        for index, batch in enumerate(stage.iter_batches(0)):
            stage.step(index, batch)
        stage.finish()
    return state


@pytest.mark.parametrize(
    ("overrides", "expected_terms"),
    [
        ({}, BRANCH_TERMS | MIXED_TERMS),
        ({"model.global_adapter": False}, {"expert_i2tce", "expert_triplet"} | MIXED_TERMS),
        ({"model.experts": False}, {"global_i2tce", "global_triplet"}),
        ({"model.voting": False}, BRANCH_TERMS),
        ({"model.voting": False, "loss.mixed_trains_adapters": True}, BRANCH_TERMS | MIXED_TERMS),
        ({"model.mixing": "concat", "model.voting_start": 1}, BRANCH_TERMS | MIXED_TERMS),
        (
            {"loss.consistency": 0, "loss.mixed_triplet": 1},
            BRANCH_TERMS | {"mixed_i2tce", "mixed_mse", "mixed_triplet"},
        ),
        ({"loss.identity": 0.25}, BRANCH_TERMS | MIXED_TERMS | {"global_identity", "expert_identity"}),
    ],
)
def test_ablation_logs_expected_loss_terms(sites, tiny, overrides, expected_terms):
    stage = train_through_stage_1(sites[:3], tiny | overrides).stages[2]
    metrics = to_metrics(stage.step(0, next(stage.iter_batches(0))))
    assert metrics.keys() - {"loss", "gradient", "rate", "vote_entropy"} == expected_terms
    assert metrics["loss"] == pytest.approx(sum(metrics[term] for term in expected_terms))


@pytest.mark.parametrize("head", ["tuned", "frozen"])
def test_identity_head_is_updated_only_when_tuned(sites, tiny, head):
    stage = train_through_stage_1(sites[:3], tiny | {"loss.identity": 1, "loss.identity_head": head}).stages[2]
    before = stage.head.classes[0].clone()
    stage.step(0, next(stage.iter_batches(0)))
    assert torch.equal(before, stage.head.classes[0]) == (head == "frozen")


def test_episode_updates_only_expert_of_its_source(sites, tiny):
    """Neither the mixed branch nor Adam's momentum may update the other experts."""
    state = train_through_stage_1(sites[:3], tiny)
    stage, experts = state.stages[2], state.network.experts
    for index, batch in enumerate(stage.iter_batches(0)):
        before = [expert.up.clone() for expert in experts]
        stage.step(index, batch)
        updated_experts = [k for k, previous in enumerate(before) if not torch.equal(previous, experts[k].up)]
        assert updated_experts == list(set(stage.context.train_set.image_sources[batch.image_indices]))


def test_experts_classify_within_source_and_global_adapter_across_sources(sites, tiny):
    state = train_through_stage_1(sites[:3], tiny)
    stage, tower = state.stages[2], state.network.tower
    batch = next(b for b in stage.iter_batches(0) if stage.context.train_set.image_sources[b.image_indices[0]] == 1)
    features = tower(tower.run_stem(batch.pixels)).projected
    labels = torch.tensor(stage.context.train_set.image_labels[batch.image_indices])
    metrics = to_metrics(stage.step(0, batch))
    assert metrics["global_i2tce"] == pytest.approx(
        losses.compute_id_loss(features, stage.text_features, labels, 0.1).item(), rel=1e-4
    )
    expected_source_loss = losses.compute_id_loss(features, stage.text_features[8:16], labels - 8, 0.1).item()
    assert metrics["expert_i2tce"] == pytest.approx(expected_source_loss, rel=1e-4)
    assert metrics["mixed_i2tce"] == pytest.approx(expected_source_loss, rel=1e-4)
    torch.testing.assert_close(state.network.voter.prototypes, stage.text_features.view(3, 8, -1).mean(1))


def test_stage_1_caching_preserves_losses(sites, tiny):
    """Compare cached image features and one text per identity with encoding every image and text."""
    state = train_through_stage_1(sites[:3], tiny)
    encode_stage, stage, tower = *state.stages[:2], state.network.tower
    batch = next(stage.iter_batches(0))
    pixels = torch.cat([loaded.pixels for loaded in encode_stage.iter_batches(0)])[batch.image_indices]
    labels = torch.tensor(stage.context.train_set.image_labels[stage.prompts.image_indices[batch.image_indices]])
    texts = stage.tower(stage.prompts.tokens[labels])
    expected = losses.compute_image_text_losses(tower(tower.run_stem(pixels)).projected, texts, labels)
    torch.testing.assert_close(tuple(next(stage.compute_losses(batch)).values()), expected)


@pytest.mark.parametrize(
    ("source_count", "expected_modules", "expected_warning"),
    [(1, {"shared"}, "only the global adapter"), (2, {"shared", "experts"}, "voting cannot")],
)
def test_one_or_two_sources_train_with_warning(
    sites, tiny, tmp_path, caplog, source_count, expected_modules, expected_warning
):
    model = reidmix.train(sites[:source_count], tmp_path, recipe="paper", settings=tiny | {"data.people": 16}, steps=2)
    assert {name.split(".")[0] for name in load_file(model)} == expected_modules | {"seen"}
    assert expected_warning in caplog.text
    assert "fewer than the 16 requested per batch" in caplog.text


def test_training_lowers_losses_and_improves_map_on_source(sites, tiny, tmp_path, run):
    model = reidmix.train(
        sites[:3], tmp_path, recipe="paper", settings=tiny | {"schedule.rate": 3e-3}, steps=120, precision="fp32"
    )
    rows = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    for curve in (
        [row["loss"] for row in rows if row["stage"] == "tokens"],
        [row["global_i2tce"] + row["global_triplet"] for row in rows if row["stage"] == "adapters"],
        [row["loss"] for row in rows if "expert_i2tce" in row],  # the total has more terms once the experts train
    ):
        assert sum(curve[-9:]) < sum(curve[:9])
    trained_map, short_run_map = (
        reidmix.evaluate(sites[0], model_path, allow_seen=True).targets[0].map for model_path in (model, run)
    )
    assert trained_map > short_run_map + 5


def test_experts_equal_global_adapter_during_global_steps(sites, tiny):
    state = train_through_stage_1(sites[:3], tiny | {"schedule.upcycle": 0.6})
    stage, model = state.stages[2], state.network
    assert stage.context.plan.global_steps == 3
    for index, batch in enumerate(stage.iter_batches(0)):
        metrics = to_metrics(stage.step(index, batch))
        assert ("expert_i2tce" in metrics) == (index >= 3)
        assert [torch.equal(expert.up, model.shared.up) for expert in model.experts] == [index < 3] * 3
        assert model.shared.up.any()


def test_fine_tuning_disables_upcycling(run):
    assert resolve_recipe("paper", None, {}, reidmix.load(run).header).schedule.upcycle == 0
    with pytest.raises(InputError, match="would overwrite the trained experts"):
        resolve_recipe("paper", None, {"schedule.upcycle": 0.5}, reidmix.load(run).header)


def test_expert_setting_takes_source_name_and_is_rejected_in_training(run, sites, tiny, tmp_path):
    assert reidmix.load(run, settings={"model.expert": "mall"}).model.network.expert_index == 1
    with pytest.raises(InputError, match="did you mean mall"):
        reidmix.load(run, settings={"model.expert": "mal"})
    with pytest.raises(InputError, match=r"model\.expert applies after training"):
        reidmix.train(sites[:3], tmp_path, recipe="paper", settings=tiny | {"model.expert": "mall"})
