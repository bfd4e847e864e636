import shutil

import numpy as np
import pytest
import torch

import reidmix
from reidmix import InputError
from reidmix.data import records
from reidmix.data.reading import read_dataset
from reidmix.evaluation.targets import Target
from reidmix.models.network import NetworkOutput
from support import layouts


def test_scores_are_averaged_over_splits(run, tmp_path):
    root, encoder = layouts.write_viper(tmp_path), reidmix.load(run, precision="fp32")
    (target,) = reidmix.evaluate(root, encoder).targets
    maps = [
        reidmix.score(
            *(encoder.embed([sample.path for sample in side]) for side in (trial.query, trial.gallery)),
            query_ids=[sample.person for sample in trial.query],
            gallery_ids=[sample.person for sample in trial.gallery],
        ).map
        for trial in read_dataset(root).trials
    ]
    assert target.map == pytest.approx(np.mean(maps))
    assert target.map_deviation == pytest.approx(np.std(maps))
    assert target.queries == 5
    assert target.splits == 10
    assert "10 seeded splits" in target.rule


@pytest.mark.parametrize("camera", ["", "x/"])
def test_single_camera_disables_camera_rule_and_excludes_self_matches(run, tmp_path, camera):
    dataset = read_dataset(
        layouts.write_images(
            tmp_path, [f"{person}/{camera}{image_name}.png" for person, image_name in ("1a", "1b", "2a")]
        )
    )
    output = NetworkOutput(torch.tensor([[1.0, 0], [0, 1], [1, 1]]), torch.empty(3, 0, 3))
    scores = Target(dataset, reidmix.load(run).model, output).compute_scores()
    assert scores.map == 50
    assert scores.rank1 == 0
    assert scores.queries == 2
    assert scores.skipped == 1
    assert not scores.camera_rule
    assert "no camera rule" in scores.rule


def test_rejects_copied_training_images(run, sites, tmp_path):
    copied_site = shutil.copytree(sites[0], tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"32 images .* are also in the model's training data"):
        reidmix.evaluate(copied_site, run)
    seen, unseen = reidmix.evaluate([copied_site, sites[3]], run, allow_seen=True).targets
    assert seen.seen_in_training
    assert not unseen.seen_in_training
    assert "SEEN IN TRAINING" in seen.rule


def test_rejects_benchmark_test_split_only_if_trained_on(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(records._PUBLISHED_PERSON_COUNTS, "Market-1501", range(99))
    market = layouts.write_market(tmp_path / "first")
    model = reidmix.train(market, tmp_path / "train", recipe="paper", settings=tiny, steps=1)
    assert reidmix.evaluate(market, model).targets[0].queries == 4
    model = reidmix.train(market, tmp_path / "all", recipe="paper", settings=tiny | {"data.images": "all"}, steps=1)
    with pytest.raises(InputError, match="4 people"):  # different file contents, as after recompression
        reidmix.evaluate(layouts.write_market(tmp_path / "second"), model)


def test_training_labels_raise_in_sibling_split_and_warn_in_other_dataset(tiny, tmp_path, caplog):
    for directory in ("site/train", "site/test", "elsewhere"):
        layouts.write_images(
            tmp_path / directory, [f"{person}/{image_name}.png" for person in "12" for image_name in "ab"]
        )
    model = reidmix.train(tmp_path / "site/train", tmp_path / "run", recipe="paper", settings=tiny, steps=1)
    with pytest.raises(InputError, match=r"2 people \(1, 2\)"):
        reidmix.evaluate(tmp_path / "site/test", model)
    assert not reidmix.evaluate(tmp_path / "elsewhere", model).targets[0].seen_in_training
    assert "the labels 1, 2 are also in the model's training data" in caplog.text
