"""Domain adaptation to a gallery, and a gallery as a dataset."""

import logging
import shutil

import numpy as np
import pytest
import torch

import reidmix
from reidmix import Gallery, InputError
from reidmix.data.reading import read_dataset
from reidmix.data.synthetic import SITES, write_site
from reidmix.gallery import rebuilding
from reidmix.gallery.identities.pseudo_labels import sample_site
from reidmix.jobs import learn_site
from reidmix.jobs.learn_site import AdaptationResult, HeldOutScore
from reidmix.matching.fitting import transfer_thresholds
from reidmix.matching.similarity import l2_normalize
from reidmix.matching.whitening import fit_whitening
from reidmix.media.images import read_image
from reidmix.methods.site import SCHEDULE
from reidmix.models.header import read_header, resolve_model_path
from reidmix.storage.repositories import embeddings, models, sightings
from support.galleries import create_labelled_gallery
from support.three_cameras import draw_photo, index_camera, list_journeys

PINNED_SETTINGS = {
    "data": {"look_alikes": 4},
    "augment": {"flip": 0.5, "shift": 10 / 256, "zoom": 0.15, "shear": 0.15, "auto": 0, "recolour": 0, "repaint": 0}
    | {"jitter": 0.8, "brightness": 0.5, "contrast": 0.4, "saturation": 0.4, "hue": 0, "cast": 0.15, "gamma": 0.4}
    | {"blur": 0.6, "noise": 0.4, "shading": 0.6, "grey": 0.1, "occlusion": 0.2, "truncation": 0.15},
    "schedule": {"epochs": 20, "rate": 2.5e-4, "warmup_epochs": 1.6, "weight_decay": 0.01, "beta2": 0.98}
    | {"full_augmentation_from": 0, "low_resolution_first": True},
    "loss": {"temperature": 0.07, "memory": 1},
}


@pytest.fixture(scope="module")
def site_splits(tmp_path_factory):
    """The directories of two disjoint sets of people at one site."""
    root = tmp_path_factory.mktemp("site_splits")
    for seed, name in enumerate(("seen", "unseen"), 5):
        write_site(SITES[3], root / name, person_count=24, camera_count=2, images_per_camera=2, seed=seed)
    return root / "seen", root / "unseen"


@pytest.fixture(scope="module")
def labelled_gallery(site_splits, fitted, tmp_path_factory):
    return create_labelled_gallery(tmp_path_factory.mktemp("adapting") / "gallery", site_splits[0], fitted)


@pytest.fixture(scope="module")
def pinned_model(sites, crowd, tiny_tuned_settings, tmp_path_factory):
    """Like `fitted`, but independent of changes to the default recipe's augmentation, schedule and losses."""
    root = tmp_path_factory.mktemp("pinned")
    reidmix.train(sites[:3], root / "run", settings=tiny_tuned_settings | PINNED_SETTINGS, steps=90, device="cpu")
    reidmix.adapt(crowd, root / "model.safetensors", root / "run")
    return root / "model.safetensors"


def test_whitening_removes_camera_bias():
    rng = np.random.default_rng(0)
    people, cameras = np.arange(400) // 4, np.arange(400) % 2
    vectors = l2_normalize(rng.normal(size=(100, 32))[people] + 2 * rng.normal(size=(2, 32))[cameras]).astype(
        np.float32
    )
    matrix = fit_whitening(vectors[:200], np.arange(200), cameras[:200])  # every row is its own person
    labels = {"query_ids": people[200:], "gallery_ids": people[200:]}
    labels |= {"query_cameras": cameras[200:], "gallery_cameras": cameras[200:]}
    before, after = (reidmix.score(rows, rows, **labels).map for rows in (vectors[200:], vectors[200:] @ matrix))
    assert before < 20 < 90 < after


def test_transferred_thresholds_keep_the_false_match_rate():
    rng, thresholds = np.random.default_rng(0), read_header(resolve_model_path("fast")).thresholds
    before = l2_normalize(rng.normal(size=(400, 40)).astype(np.float32) + 0.5)
    after = l2_normalize(before + 0.1 + rng.normal(0, 0.03, before.shape).astype(np.float32))
    new = transfer_thresholds(thresholds, before, after, np.zeros(400, int))
    rates = [(rows @ rows.T > own.compute_threshold()).mean() for rows, own in ((before, thresholds), (after, new))]
    assert new.compute_threshold() > thresholds.compute_threshold() + 0.1
    assert rates[1] == pytest.approx(rates[0], rel=0.2)


def test_whitening_raises_map_on_unseen_people_and_rebuild_keeps_people(site_splits, pinned_model, command, tmp_path):
    directory, output_path = (
        create_labelled_gallery(tmp_path / "g", site_splits[0], pinned_model),
        tmp_path / "site.safetensors",
    )
    status, stdout, _ = command("adapt", directory, "--out", output_path)
    assert status == 0
    assert "Adapting helped. On 6 held-out people" in stdout
    before, after = (reidmix.evaluate(site_splits[1], model).mean["map"] for model in (pinned_model, output_path))
    assert after > before + 2
    assert read_header(output_path).thresholds != read_header(pinned_model).thresholds
    with pytest.raises(InputError, match="also in the model's training data"):
        reidmix.evaluate(site_splits[0], output_path)
    with Gallery(directory) as gallery:
        people = [person.as_dict() for person in gallery.people()]
        gallery.rebuild(output_path)
        assert [person.as_dict() for person in gallery.people()] == people
    reidmix.train(site_splits[1], tmp_path / "run", start_from=output_path, steps=1, settings={"data.people": 4})


def test_student_is_distilled_on_the_site_and_inherits_thresholds(
    site_splits, fitted, sites, tiny_student_settings, tmp_path, monkeypatch
):
    student = reidmix.train(sites[:3], tmp_path / "run", teacher=fitted, settings=tiny_student_settings, steps=20)
    assert read_header(student).thresholds.fitted_on == ["crowd"]
    monkeypatch.setattr(learn_site, "_select_teacher", lambda _: reidmix.load(fitted))
    monkeypatch.setattr("reidmix.methods.site.SCHEDULE", SCHEDULE.copy_with_changes({"rate": 4e-3}))
    directory = create_labelled_gallery(tmp_path / "g", site_splits[0], student)
    output_path = tmp_path / "site.safetensors"
    assert reidmix.adapt(directory, output_path).helped
    before, after = (reidmix.evaluate(site_splits[1], model).mean["map"] for model in (student, output_path))
    assert after > before + 5


def test_whitening_folded_into_a_student_equals_whitening_after_it():
    network, pixels = reidmix.load("fast", precision="fp32").model.network, torch.rand(2, 3, 160, 80)
    matrix = torch.randn(768, 768, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = l2_normalize((network.build_embed_fn()(pixels) @ matrix.T).numpy())
        network.apply_whitening(matrix)
        np.testing.assert_allclose(network.build_embed_fn()(pixels).numpy(), expected, atol=1e-4)


def test_model_is_unchanged_if_held_out_scores_do_not_improve(
    labelled_gallery, fitted, site_splits, tmp_path, monkeypatch
):
    monkeypatch.setattr(learn_site, "fit_whitening", lambda *_: np.diag([1e3, 1e3] + [1] * 30).astype(np.float32))
    result = reidmix.adapt(labelled_gallery, output_path := tmp_path / "site.safetensors")
    assert result.verdict.startswith("Adapting did not help")
    np.testing.assert_array_equal(*(reidmix.load(model).embed(draw_photo(0)) for model in (fitted, output_path)))
    assert not AdaptationResult(9, 9, 2, HeldOutScore(90, 3), HeldOutScore(90, 3.01)).helped
    assert not AdaptationResult(9, 9, 2, HeldOutScore(90, 3), HeldOutScore(88, 4)).helped


@pytest.mark.parametrize(
    ("held_out", "is_student", "after", "is_kept"),
    [
        (19, True, (97.6, 4.2), True),
        (19, False, (97.6, 4.2), False),
        (9, True, (97.6, 4.2), False),
        (19, True, (95, 4.2), False),
        (19, True, (99, 3.8), False),
    ],
)
def test_student_with_many_held_out_people_is_kept_unless_scores_drop(held_out, is_student, after, is_kept):
    result = AdaptationResult(600, 80, held_out, HeldOutScore(99, 4.25), HeldOutScore(*after), is_student)
    assert result.helped == is_kept
    assert ("is kept" in result.verdict) == is_kept
    assert ("unchanged" in result.verdict) != is_kept


def test_model_is_unchanged_with_too_few_people(site_gallery, fitted, tmp_path):
    site_gallery.forget(tracks=1)
    result = reidmix.adapt(site_gallery.path, tmp_path / "site.safetensors", fitted)
    assert result.verdict.startswith("Nothing was learnt")


def link_and_sample(gallery):
    gallery.link_new()
    return sample_site(gallery.database, gallery.encoder, deadline=np.inf)


def test_pseudo_labels_follow_links_and_corrections_and_omit_erased_people(site_gallery):
    site = link_and_sample(site_gallery)
    person = dict(zip(site.sighting_ids.tolist(), site.people.tolist(), strict=True))
    assert len(site.paths) > 4
    assert person[1] == person[4]
    assert len(set(person.values())) == 3
    assert {*map(frozenset, site.negative_pairs.tolist())} == {frozenset((person[1], person[n])) for n in (2, 3)}
    site_gallery.merge(2, 3)
    site_gallery.forget(people=1)
    after = link_and_sample(site_gallery)
    assert set(after.sighting_ids) == {2, 3}
    assert set(after.people) == {0}
    with pytest.raises(InputError, match="has been deleted"):
        read_image(site.paths[site.sighting_ids.argmin()])


def test_no_model_is_written_after_a_concurrent_erasure(labelled_gallery, tmp_path, monkeypatch):
    directory, finalize_model = shutil.copytree(labelled_gallery, tmp_path / "g"), learn_site._finalize_model
    monkeypatch.setattr(
        learn_site, "_finalize_model", lambda *a: (finalize_model(*a), Gallery(directory).forget(tracks=1))[0]
    )
    with pytest.raises(InputError, match="deleted during adaptation"):
        reidmix.adapt(directory, tmp_path / "site.safetensors")
    assert not (tmp_path / "site.safetensors").exists()


def test_gallery_is_readable_as_a_dataset(labelled_gallery, site_gallery, site_splits, fitted, tmp_path, caplog):
    assert reidmix.evaluate(site_gallery.path, "fast").targets[0].map > 90  # evaluate links it first
    assert len({sample.person for sample in read_dataset(labelled_gallery).train}) == 24
    with caplog.at_level(logging.INFO, "reidmix"):
        reidmix.train(labelled_gallery, tmp_path / "run", start_from=fitted, validate=site_splits[1], steps=2)
    initial_map = reidmix.evaluate(site_splits[1], fitted).mean["map"]
    assert f"Before training, on unseen: mAP {initial_map:.1f}" in caplog.text


def test_sampling_an_unlinked_gallery_raises_input_error(site_gallery):
    with pytest.raises(InputError, match="no sighting is linked"):
        sample_site(site_gallery.database, site_gallery.encoder, deadline=np.inf)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"minutes": 0}, "above 0"), ({"minutes": float("nan")}, "above 0"), ({"false_matches": 0.1}, "alone")],
)
def test_invalid_options_raise_input_error(labelled_gallery, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        reidmix.adapt(labelled_gallery, tmp_path / "m", **options)


def test_rebuild_allows_concurrent_writes_and_live_tracks_use_the_new_model(site_gallery, scenes, fitted, monkeypatch):
    def add_frame(second):
        site_gallery.add(draw_photo(3), [[0, 0, *draw_photo(3).size]], [1], channels="rgb", camera="gate", time=second)
        site_gallery.flush()

    def stage_then_write(*arguments):
        stage(*arguments)
        monkeypatch.setattr(rebuilding, "_stage_embeddings", stage)
        index_camera(site_gallery, scenes, "yard")

    add_frame(0)
    stage = rebuilding._stage_embeddings
    monkeypatch.setattr(rebuilding, "_stage_embeddings", stage_then_write)
    site_gallery.rebuild(fitted)
    add_frame(1)
    assert len(site_gallery) == 7
    with site_gallery.database.read() as transaction:
        vectors = embeddings.read_vectors(transaction, models.get_active_model(transaction), list(range(1, 8)))
        (live_sighting,) = sightings.list_sightings(transaction, [5])
    assert vectors.shape == (7, 32)
    assert np.linalg.norm(vectors, axis=1).min() > 0.1
    assert live_sighting.seconds[1] == 1
    assert sum(map(len, list_journeys(site_gallery).values())) == 7
