"""The bundled models, and the README's examples that use them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import reidmix
from reidmix.media.listing import expand_image_paths
from reidmix.models.header import BUNDLED_MODELS, resolve_model_path
from reidmix.models.model_file import read_model_contents

README = (Path(__file__).parents[2] / "README.md").read_text("utf-8")


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_model_is_small_with_thresholds_probes_and_no_local_paths(name):
    header = read_model_contents(resolve_model_path(name)).header
    assert resolve_model_path(name).stat().st_size <= (42_000_000 if name == "large" else 35_000_000)
    assert sum(resolve_model_path(other_name).stat().st_size for other_name in BUNDLED_MODELS) < 85_000_000
    assert header.thresholds.raw.keys() == {"images", "image and track", "tracks"}
    assert header.probes
    assert not re.search(r'"/|:\\\\', header.model_dump_json())


def test_fast_model_discriminates_identities_without_download(sites, monkeypatch):
    monkeypatch.delattr("reidmix.models.backbones.hub.resolve_backbone_file")
    assert reidmix.evaluate(sites[3], "fast").targets[0].map > 70  # a random ranking scores about 15


def test_offline_error_names_missing_backbone_files_and_directory(tmp_path):
    offline_environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "REIDMIX_HOME": str(tmp_path)}
    args = [sys.executable, "-m", "reidmix", "embed", "a.jpg", "--out", "a.npz"]
    process = subprocess.run(args, env=os.environ | offline_environment, capture_output=True, text=True)
    assert process.returncode == 1
    for name in ("open_clip_config.json", "open_clip_model.safetensors", str(tmp_path / "backbones")):
        assert name in process.stderr


@pytest.mark.pretrained
def test_readme_search_example_matches_query_identity(command, sites, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo = Path(shutil.move(expand_image_paths([shutil.copytree(sites[3], tmp_path / "footage")])[0], "photo.jpg"))
    commands = [shlex.split(line)[1:] for line in re.findall(r"^reidmix (?:index|search).*", README, re.M)]
    assert [command(*args)[0] for args in commands] == [0, 0, 0]
    (result,) = json.loads(command("search", "gallery", photo, "--json")[1])["results"]
    assert Path(result["matches"][0]["path"]).parts[-3] == expand_image_paths([sites[3]])[0].parts[-3]
    assert reidmix.load().embed(photo).shape == (1, 768)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["default", "large"])
def test_clip_model_resolves_backbone_and_discriminates_identities(sites, name):
    assert reidmix.evaluate(sites[3], name).targets[0].map > 80
