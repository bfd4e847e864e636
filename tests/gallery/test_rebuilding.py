"""Changing a gallery's model."""

import shutil
from pathlib import Path

import pytest

import reidmix
from reidmix import Gallery, InputError
from reidmix.media.listing import expand_image_paths


def test_gallery_keeps_its_model_until_rebuilt(fitted, ramoe_run, crop_directory, door_arguments, tmp_path):
    model = Path(shutil.copy(fitted, tmp_path / "model"))
    photo = shutil.copy(expand_image_paths([crop_directory])[5], tmp_path / "photo.jpg")
    Gallery(tmp_path / "g", precision="bf16").index(crop_directory, model=model)
    model.unlink()
    gallery, reader = Gallery(tmp_path / "g", precision="fp32"), Gallery(tmp_path / "g")
    gallery.index(**door_arguments)
    assert gallery.search(photo)[0].matches[0].similarity > 0.98
    with pytest.raises(InputError, match="another model"):
        gallery.index(crop_directory, model=ramoe_run)

    expected_path = reader.search(photo)[0].matches[0].path
    shutil.rmtree(crop_directory)
    gallery.rebuild(ramoe_run)
    best_match = reader.search(photo)[0].matches[0]
    assert best_match.path == expected_path
    assert best_match.match is None
    assert reader.encoder.dim == 36
    assert len(reader) == 36
    assert len(list(gallery.path.glob("model-*"))) == 1
    assert len(list(gallery.path.glob("embeddings/*"))) == 1


def test_rebuild_with_only_new_thresholds_embeds_nothing(crop_gallery, tuned_run, monkeypatch):
    monkeypatch.delattr(reidmix.Encoder, "embed")
    crop_gallery.rebuild(tuned_run)
    assert crop_gallery.encoder.header.thresholds is None


@pytest.mark.parametrize("failing_function", ["embeddings.stage_vectors", "models.activate_model"])
def test_interrupted_rebuild_keeps_the_old_model(
    crop_gallery, crop_directory, ramoe_run, monkeypatch, failing_function
):
    photo = expand_image_paths([crop_directory])[0]
    old_results = crop_gallery.search(photo)
    with monkeypatch.context() as patch:
        patch.setattr(f"reidmix.storage.repositories.{failing_function}", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            crop_gallery.rebuild(ramoe_run)
    assert crop_gallery.search(photo) == old_results
    crop_gallery.rebuild(ramoe_run)
    assert crop_gallery.search(photo) != old_results
