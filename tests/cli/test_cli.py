import json
import subprocess
import sys

import numpy as np

import reidmix
from reidmix.cli import tables
from reidmix.jobs.demo import run_demo
from support.layouts import write_images


def test_help_imports_no_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "reidmix", "--help"], capture_output=True, text=True
    )
    assert "evaluate" in process.stdout
    assert "typer" in process.stderr
    assert "torch" not in process.stderr


def test_train_then_evaluate_then_embed(command, sites, tiny_tuned_settings, tmp_path):
    overrides = [argument for key, value in tiny_tuned_settings.items() for argument in ("--set", f"{key}={value}")]
    status, stdout, stderr = command("train", *sites[:3], "--out", tmp_path / "run", "--steps", 3, *overrides)
    assert status == 0
    assert stdout == f"{tmp_path / 'run' / 'model.safetensors'}\n"
    assert "street: 32 images of 8 people" in stderr

    (target,) = json.loads(command("evaluate", sites[3], "--model", tmp_path / "run", "--json")[1])["targets"]
    assert target.keys() >= {"name", "map", "rank1", "rank5", "rank10", "minp", "queries", "skipped", "rule"}
    table = command("evaluate", sites[3], "--model", tmp_path / "run")[1]
    assert f"{target['map']:.1f}" in table
    assert target["rule"] in table

    assert command("embed", sites[3], "--model", tmp_path / "run", "--out", tmp_path / "e.npz")[0] == 0
    with np.load(tmp_path / "e.npz") as archive:
        assert len(archive["paths"]) == 32
        assert np.array_equal(archive["embeddings"], reidmix.load(tmp_path / "run").embed(archive["paths"]))


def test_failed_embed_preserves_existing_output(command, run, tmp_path):
    (write_images(tmp_path / "crops", ["a.png"]) / "b.png").write_bytes(b"")
    (tmp_path / "e.npz").write_bytes(b"old")
    status, stdout, _ = command("embed", tmp_path / "crops", "--model", run, "--out", tmp_path / "e.npz", "--overwrite")
    assert status == f"error: {tmp_path / 'crops' / 'b.png'}: not an image in a known format"
    assert stdout == ""
    assert (tmp_path / "e.npz").read_bytes() == b"old"


def test_check_fails_only_on_errors(command, sites, tmp_path):
    assert command("check", sites[0])[0] == 0
    status, stdout, _ = command("check", write_images(tmp_path, ["1/a.png", "2/a.png"]))
    assert status == 1
    assert "every person has one image" in stdout


def test_dataset_names_are_not_parsed_as_markup(command, run, tmp_path):
    site = write_images(tmp_path / "[red]x", [f"{person}/{image_name}.png" for person in "12" for image_name in "ab"])
    assert command("evaluate", site, "--model", run)[1].count("[red]x") == 2


def test_demo_scores_untrained_trained_and_bundled_models(tiny, run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("reidmix.jobs.demo.PERSON_COUNT", 5)
    monkeypatch.setattr("reidmix.jobs.demo.run_search_demo", lambda *_: None)  # test_detectors.py runs it
    demo = run_demo(
        tmp_path, settings=tiny | {"schedule.epochs": 1, "tokens.epochs": 1, "schedule.rate": 0.03}, bundled_model=run
    )
    tables.print_demo(demo)
    assert "Synthetic data" in capsys.readouterr().out
    assert demo.contact_sheet_path.is_file()
    assert demo.after.map == reidmix.evaluate(tmp_path / "sites" / "station", demo.model_path).targets[0].map
    assert len({demo.before.map, demo.after.map, demo.bundled.map}) == 3
