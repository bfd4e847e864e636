"""A student runs from a cached OpenVINO graph, and the commands that use it import no torch."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import reidmix
from reidmix import Encoder
from reidmix.models import compiled, model_file
from reidmix.runtime.device import select_hardware
from reidmix.runtime.device_config import DeviceConfig
from support.three_cameras import draw_photo


@pytest.fixture(scope="module")
def student(sites, fitted, tiny_student_settings, tmp_path_factory):
    return reidmix.train(
        sites[0], tmp_path_factory.mktemp("student"), teacher=fitted, settings=tiny_student_settings, steps=2
    )


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("REIDMIX_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "graphs"


def embed_with_torch(model_path):
    hardware = select_hardware("cpu", "fp32")
    model = model_file.read_model(model_path, hardware, {})
    model.network.build_fastest_inference_fn = lambda *_: model.network.build_inference_fn()
    return Encoder.from_model(model, hardware).embed([draw_photo(0), draw_photo(1)])


def embed_photos(model):
    return reidmix.load(model, device="cpu", precision="fp32").embed([draw_photo(0), draw_photo(1)])


def test_graph_is_converted_once_and_matches_torch(student, cache_directory, monkeypatch):
    first_embeddings = embed_photos(student)
    monkeypatch.delattr(compiled, "_convert_model")
    np.testing.assert_array_equal(embed_photos(student), first_embeddings)
    np.testing.assert_allclose(first_embeddings, embed_with_torch(student), atol=1e-5)


def test_corrupt_mismatched_or_unwritable_cache_preserves_embeddings(student, cache_directory):
    expected = embed_photos(student)
    (path,) = cache_directory.glob("*.npz")
    with np.load(path) as arrays:
        mismatched_arrays = dict(arrays) | {"expected": -arrays["expected"]}
    path.write_bytes(path.read_bytes()[:-99])
    np.testing.assert_array_equal(embed_photos(student), expected)
    np.savez(path, **mismatched_arrays)
    assert compiled.open_compiled_runner(student, DeviceConfig("cpu", "fp32")) is None
    np.testing.assert_allclose(embed_photos(student), expected, atol=1e-5)
    shutil.rmtree(cache_directory)
    cache_directory.write_text("")
    np.testing.assert_array_equal(embed_photos(student), expected)


def test_cache_evicts_least_recently_used_graphs(student, cache_directory):
    cache_directory.mkdir(parents=True)
    for name in ("unrelated.npz", *(f"{number:032x}-0.1-1.npz" for number in range(9))):
        (cache_directory / name).touch()
    embed_photos(student)
    assert len(list(cache_directory.glob("*.npz"))) == compiled.MAX_CACHED_GRAPHS + 1
    assert (cache_directory / "unrelated.npz").exists()


def test_lazy_torch_load_rejects_replaced_model_file(student, fitted, cache_directory, tmp_path):
    encoder = reidmix.load(path := shutil.copy(student, tmp_path / "a.safetensors"), device="cpu")
    shutil.copy(fitted, path)
    with pytest.raises(reidmix.InputError, match="was changed"):
        _ = encoder.model


def test_gallery_commands_do_not_import_torch(student, scenes, cache_directory, tmp_path):
    embed_photos(student)
    draw_photo(0).save(tmp_path / "a.png")
    command_lines = [
        f"index g {scenes}/door.mp4 --boxes {scenes}/door.txt --model {student} --device cpu",
        "search g a.png --device cpu --report a.html",
        f"embed a.png --out a.npz --model {student} --device cpu",
        *("people g", "info g", "forget g --person 1 --yes"),
    ]
    script = f"""
import sys, reidmix.cli, reidmix.server.app, reidmix.jobs.track
for line in {command_lines}:
    assert not reidmix.cli.app(line.split(), standalone_mode=False), line
    assert "torch" not in sys.modules, line
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
