"""`benchmarks/full_runs.py`, on miniature datasets and tiny networks."""

import importlib
import json
import sys
from pathlib import Path

import pytest

import reidmix
from reidmix.data.synthetic import SITES, write_site
from reidmix.media.listing import expand_image_paths
from reidmix.training.logger import MetricsLogger
from support import layouts

TARGETS = ["PRID", "GRID", "VIPeR", "i-LIDS"]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    for write_dataset in (
        layouts.write_market,
        layouts.write_cuhk01,
        layouts.write_viper,
        layouts.write_prid,
        layouts.write_grid,
        layouts.write_ilids,
    ):
        write_dataset(root)
    layouts.write_cuhk03_np(root, ["detected"])
    for seed, name in enumerate(("3dpes", "caviar"), 7):
        write_site(SITES[0], root / name, person_count=4, camera_count=2, images_per_camera=2, seed=seed)
    return root


@pytest.fixture
def run_script(datasets, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(MetricsLogger, "write_curves", lambda _: None)

    def run_and_read_scores(name, settings, *arguments):
        set_options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        argv = ["full_runs.py", datasets, tmp_path / "out", "--only", name, "--steps", 3, *set_options, *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, argv)))
        importlib.import_module("full_runs").main()
        return json.loads((tmp_path / "out" / f"{name}.json").read_text())["scores"]

    return run_and_read_scores


def test_ramoe_is_scored_on_targets_validation_and_source_test_splits(run_script, tiny_cnn_settings, monkeypatch):
    scores = run_script("ramoe", tiny_cnn_settings)
    assert list(scores) == ["Expert Market-1501", "Expert CUHK03", "Expert CUHK01", "Ensemble", "RaMoE"]
    assert list(scores["RaMoE"]) == [*TARGETS, "3dpes", "caviar", "Market-1501", "CUHK03", "Mean"]
    assert scores["RaMoE"]["Mean"][0] == pytest.approx(sum(scores["RaMoE"][key][0] for key in TARGETS) / 4)
    monkeypatch.setattr(reidmix, "train", None)  # a finished run must not call train again
    assert run_script("ramoe", tiny_cnn_settings) == scores


def test_moda_is_not_scored_on_test_splits_used_in_training(run_script, tiny):
    scores = run_script("moda", tiny)
    assert list(scores)[3:] == ["Global adapter", "Even votes", "MoDA"]
    assert list(scores["MoDA"]) == [*TARGETS, "3dpes", "caviar", "Mean"]


def test_continued_clip_student_keeps_embedding_space_of_previous_model(
    run_script, sites, run, tuned_run, tiny_clip_student_settings, tmp_path
):
    previous_model = reidmix.train(
        sites[0],
        tmp_path / "earlier",
        teacher=tuned_run,
        method="clip-student",
        settings=tiny_clip_student_settings,
        steps=3,
    )
    (models_directory := tmp_path / "models").mkdir()
    (models_directory / "default.safetensors").symlink_to(previous_model)
    (models_directory / "large.safetensors").symlink_to(run / "model.safetensors")  # it has more dimensions
    images = expand_image_paths(sites[:3])
    rows = [f"{path},{'red' if index % 2 else 'blue'} top\n" for index, path in enumerate(images)]
    (labels_path := tmp_path / "labels.csv").write_text("path,wearing\n" + "".join(rows))
    run_script(
        "default", {"data.batch": 8, "schedule.rate": 1e-6}, "--models", models_directory, "--clothing", labels_path
    )
    continued = reidmix.load(tmp_path / "out/default.safetensors")
    assert continued.header.probes
    assert (continued.embed(images) * reidmix.load(previous_model).embed(images)).sum(1).mean() > 0.8
