import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import reidmix
from reidmix import InputError
from reidmix.media import prefetching
from reidmix.media.listing import expand_image_paths
from reidmix.runtime.device import Hardware


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_embedding_is_independent_of_batch(run, sites, precision, tolerance):
    encoder, paths = reidmix.load(run, precision=precision), expand_image_paths(sites[3:])[:13]
    batched = encoder.embed(paths)
    assert batched.shape == (13, encoder.dim)
    assert batched.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(batched, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(encoder.embed(paths, batch_size=1), batched, atol=tolerance)
    np.testing.assert_allclose(encoder.embed(paths[::-1], batch_size=5)[::-1], batched, atol=tolerance)
    np.testing.assert_allclose(encoder.embed([np.zeros((9, 4, 3), np.uint8), paths[3]])[1], batched[3], atol=tolerance)
    assert np.abs(batched[0] - batched[-1]).max() > 2 * tolerance


def test_prefetching_preserves_order(run, sites, monkeypatch):
    monkeypatch.setattr("reidmix.models.encoder.get_worker_count", lambda _: 1)
    reference_encoder, paths = reidmix.load(run), expand_image_paths(sites[3:])
    monkeypatch.setattr(Hardware, "num_workers", 2)
    monkeypatch.setattr(prefetching, "MIN_FILES_FOR_PROCESSES", len(paths))
    for images in (paths, paths[1:]):
        assert np.array_equal(
            reidmix.load(run).embed(images, batch_size=3), reference_encoder.embed(images, batch_size=3)
        )


def test_all_image_input_types_give_same_embedding(run, sites):
    encoder, path = reidmix.load(run), expand_image_paths(sites[3:])[0]
    rgb, expected = np.asarray(Image.open(path)), encoder.embed([path])
    for image in (str(path), Image.open(path), rgb, [rgb], rgb[None]):
        assert np.array_equal(encoder.embed(image), expected)
    assert np.array_equal(encoder.embed([rgb[..., ::-1]], channels="bgr"), expected)
    assert encoder.embed([]).shape == (0, encoder.dim)
    with pytest.raises(InputError, match=r"missing\.jpg"):
        encoder.embed([path, "missing.jpg"])


def test_model_file_contains_only_trained_tensors(run):
    tensors = load_file(run / "model.safetensors")
    assert {name.split(".")[0] for name in tensors} == {"experts", "shared", "voter", "seen"}
    assert tensors["voter.prototypes"].shape == (3, 24)


def write_modified_model(run, path, mutate):
    with safe_open(run / "model.safetensors", "pt") as file:
        header = json.loads(file.metadata()["reidmix"])
    tensors = load_file(run / "model.safetensors")
    mutate(header, tensors)
    save_file(tensors, path, {"reidmix": json.dumps(header)})
    return path


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda header, _: header.update(format=99), "upgrade reidmix"),
        (lambda header, _: header.pop("size"), "damaged header"),
        (lambda header, _: header.update(backbone_sha256="0"), "not the backbone that"),
        (lambda _, tensors: tensors.pop("shared.up"), "do not match"),
        (lambda _, tensors: tensors["shared.up"].fill_(torch.nan), "not finite"),
    ],
)
def test_load_rejects_corrupt_or_incompatible_model(run, tmp_path, mutate, message):
    with pytest.raises(InputError, match=message):
        reidmix.load(write_modified_model(run, tmp_path / "m.safetensors", mutate))


def test_load_error_names_missing_truncated_or_non_reidmix_file(run, tiny_clip, tmp_path):
    (tmp_path / "partial.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-10])
    for path, message in [
        (tmp_path / "partial.safetensors", "truncated"),
        (tmp_path / "none.safetensors", "no such model"),
        (tmp_path, "contains no model"),
        (tiny_clip[0] / "open_clip_model.safetensors", "not a reidmix model"),
    ]:
        with pytest.raises(InputError, match=f"{path.name}: .*{message}"):
            reidmix.load(path)


def test_backbone_loads_from_directory_named_in_error(run, tiny_clip, tmp_path, monkeypatch):
    monkeypatch.setenv("REIDMIX_HOME", str(tmp_path))
    model_path = write_modified_model(
        run, tmp_path / "m.safetensors", lambda header, _: header["config"].update(backbone=str(tmp_path / "missing"))
    )
    with pytest.raises(InputError, match=str(tmp_path / "backbones" / "missing")):
        reidmix.load(model_path)
    shutil.copytree(tiny_clip[0], tmp_path / "backbones" / "missing")
    assert reidmix.load(model_path).dim == 56
