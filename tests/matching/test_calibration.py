"""Calibration and thresholds, on synthetic embeddings: person centre plus camera bias plus noise."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import reidmix
from reidmix import InputError
from reidmix.data.records import Sample
from reidmix.matching.calibration import Calibration
from reidmix.matching.fitting import fit_thresholds
from reidmix.matching.similarity import l2_normalize
from reidmix.models.header import read_header
from support.synthetic_embeddings import make_embeddings


def fit_calibration(vectors, cameras):
    return Calibration.fit(vectors.__getitem__, cameras, None)


def test_calibration_removes_camera_bias():
    people, cameras = np.tile(np.arange(200), 2), np.arange(2).repeat(200)
    raw = make_embeddings(people, cameras, camera_bias=0.8, noise=0.9)
    before, after = (
        reidmix.score(rows[:200], rows[200:], query_ids=people[:200], gallery_ids=people[200:]).map
        for rows in (raw, fit_calibration(raw, cameras).apply(raw, cameras))
    )
    assert after > before + 5


@pytest.mark.parametrize("frequent_count", [1, 5])
@pytest.mark.parametrize("other_count", [0, 300])
def test_calibration_preserves_matches_for_camera_with_few_people(frequent_count, other_count):
    people = np.concatenate([np.arange(500) % frequent_count, 10 + np.arange(other_count)])
    cameras = (people >= 10).astype(np.intp)
    raw, query = make_embeddings(people, cameras), make_embeddings([0], [0], seed=1)
    calibration = fit_calibration(raw, cameras)
    assert not calibration.is_reliable(np.array([0])).any()
    before, after = raw @ query[0], calibration.apply(raw, cameras) @ calibration.apply(query, np.array([0]))[0]
    assert after[people == 0].mean() > before[people == 0].mean() - 0.08
    assert (people[np.argsort(-after)[:50]] == 0).all()


def test_whitening_attenuates_camera_specific_direction():
    people, cameras = np.tile(np.arange(300), 2), np.arange(2).repeat(300)
    raw, rng = make_embeddings(people, cameras, camera_bias=0), np.random.default_rng(5)
    # Lighting variance along a different axis per camera.
    raw[np.arange(600), cameras] += rng.normal(0, 0.7, 600)
    calibration = fit_calibration(raw := l2_normalize(raw), cameras)
    before, after = (
        reidmix.score(rows[:300], rows[300:], query_ids=people[:300], gallery_ids=people[300:]).map
        for rows in (replace(calibration, whitening={}).apply(raw, cameras), calibration.apply(raw, cameras))
    )
    assert after > before + 1
    assert [np.abs(calibration.whitening[camera][-1]).argmax() for camera in (0, 1)] == [0, 1]


def test_frequent_person_is_weighted_once():
    people = np.concatenate([np.zeros(600, int), 1 + np.arange(100)])
    raw, cameras = make_embeddings(people, 0 * people), 0 * people
    assert np.linalg.norm(fit_calibration(raw, cameras).offsets[0] - raw[600:].mean(0)) < 0.1
    assert np.linalg.norm(raw.mean(0) - raw[600:].mean(0)) > 0.5


def test_thresholds_give_false_match_rate_at_any_gallery_size():
    people = np.arange(400).repeat(4)
    samples = [Sample(Path(str(index)), str(person), "") for index, person in enumerate(people)]
    thresholds = fit_thresholds({"site": (samples, make_embeddings(people, 0 * people, camera_bias=0))})
    impostors = make_embeddings(np.arange(1000, 5000), np.zeros(4000, int), camera_bias=0, seed=1)
    for gallery_size in (10, 2000):
        top_similarities = (impostors[2000:] @ impostors[:gallery_size].T).max(1)
        assert (
            0.05
            < (top_similarities >= thresholds.compute_threshold("images", gallery_size, false_matches=0.1)).mean()
            < 0.15
        )
    assert thresholds.compute_threshold(candidate_count=2000) < thresholds.compute_threshold(candidate_count=10**9) < 1
    assert thresholds.raw.keys() == thresholds.calibrated.keys() == {"images", "image and track", "tracks"}


def test_single_person_cameras_do_not_raise_calibrated_threshold():
    def make_site(cameras):
        people = np.arange(len(cameras)) // 2
        samples = [Sample(Path(str(index)), str(index // 2), str(camera)) for index, camera in enumerate(cameras)]
        return samples, make_embeddings(people, cameras % 4)

    crowded_site, sparse_site = make_site(np.arange(600) % 2), make_site(np.arange(600))
    alone, pooled = (
        fit_thresholds(sites).compute_threshold(calibration_strength=1)
        for sites in ({"a": crowded_site}, {"a": crowded_site, "b": sparse_site})
    )
    assert pooled == pytest.approx(alone, abs=0.02)


def test_adapt_refits_only_thresholds(command, tuned_run, crowd, tmp_path):
    status, stdout, _ = command("adapt", crowd, "--model", tuned_run, "--out", tmp_path / "m", "--false-matches", 0.05)
    assert status == 0
    assert read_header(tmp_path / "m").thresholds.false_matches == 0.05
    assert "tracks, calibrated" in stdout
    image = next(crowd.rglob("*.jpg"))
    assert np.array_equal(*(reidmix.load(model).embed(image) for model in (tuned_run, tmp_path / "m")))


def test_adapt_rejects_too_few_people_and_invalid_rate(tuned_run, sites, crowd, tmp_path):
    with pytest.raises(InputError, match="has 32 images of 8 people"):
        reidmix.adapt(sites[3], tmp_path / "m", tuned_run)
    with pytest.raises(InputError, match="between 0 and 1"):
        reidmix.adapt(crowd, tmp_path / "m", tuned_run, false_matches=5)


def test_train_fits_thresholds_on_validation_sets(sites, crowd, tiny_tuned_settings, tmp_path):
    model = reidmix.train(sites[1:3], tmp_path, settings=tiny_tuned_settings, steps=2, validate=crowd)
    assert read_header(model).thresholds.fitted_on == ["crowd"]
