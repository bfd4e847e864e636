"""Models and runs of earlier releases still open. They are on a tiny random backbone."""

import json
from pathlib import Path

import numpy as np
import pytest

import reidmix
from reidmix.distributed import World
from reidmix.jobs import train as train_job
from reidmix.methods.recipes import DEFAULT_RECIPES, parse_saved_recipe, resolve_recipe
from reidmix.models.header import read_header
from reidmix.training.run_directory import RunDirectory, RunRequest

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(autouse=True)
def _backbone(monkeypatch):
    monkeypatch.setenv("REIDMIX_HOME", str(RELEASED / "1"))


@pytest.mark.parametrize("run", ["1/moda", "2/tuned"])
def test_released_model_gives_its_stored_embedding(run):
    image = (np.arange(32 * 16 * 3) * 37 % 256).astype(np.uint8).reshape(32, 16, 3)
    expected = json.loads((RELEASED / run / "embedding.json").read_text())
    np.testing.assert_allclose(reidmix.load(RELEASED / run, precision="fp32").embed(image)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("run", "base"), [("1/moda", "paper"), ("2/tuned", "default")])
def test_released_run_matches_its_original_request(run, base):
    saved = json.loads((RELEASED / run / "run.json").read_text())
    recipe = resolve_recipe(base, None, {}, saved=parse_saved_recipe(saved["request"]["recipe"]))
    request = RunRequest(recipe=recipe.model_dump(), sources=saved["request"]["sources"], seed=0)
    schedule = RunDirectory(RELEASED / run, World()).read_record(request, None, 9, parse_saved_recipe).plan.schedule
    assert schedule.model_dump(mode="json") == saved["plan"]["schedule"]


def test_run_resumes_with_its_earlier_default_recipe(sites, tmp_path, monkeypatch):
    saved = json.loads((RELEASED / "2/tuned/run.json").read_text())["request"]["recipe"]
    settings = {"model.backbone": saved["model"]["backbone"], "data.size": [32, 16], "data.people": 4}
    with monkeypatch.context() as patch:
        patch.setattr(train_job, "__version__", "0.2.0")
        patch.setattr(RunDirectory, "save_model", lambda *_: None)
        patch.setitem(DEFAULT_RECIPES, "moda", parse_saved_recipe(saved).copy_with_changes({"model.bottleneck": 192}))
        reidmix.train(sites[:3], tmp_path, settings=settings, steps=2)
    recipe = read_header(reidmix.train(sites[:3], tmp_path, settings=settings, steps=2)).training["request"]["recipe"]
    assert recipe["loss"]["memory"] == 0
    assert recipe["model"]["experts"] is False
    assert recipe["model"]["bottleneck"] == 192
    added_settings = (
        "zoom",
        "gamma",
        "blur",
        "recolour",
        "noise",
        "shading",
        "shear",
        "grey",
        "occlusion",
        "truncation",
    )
    assert recipe["augment"] == saved["augment"] | dict.fromkeys((*added_settings, "repaint"), 0)
    assert recipe["schedule"]["rate"] == saved["schedule"]["rate"]
