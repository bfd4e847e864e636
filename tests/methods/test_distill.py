import shutil

import numpy as np
import pytest
import torch

import reidmix
from reidmix import InputError
from reidmix.matching.similarity import l2_normalize
from reidmix.media.listing import expand_image_paths
from reidmix.models.model_file import serialize_model
from reidmix.training.augment import Augment
from support.training_runs import assert_same_run


@pytest.fixture(scope="module")
def crops(sites, tmp_path_factory):
    """A directory of unlabelled images."""
    directory = tmp_path_factory.mktemp("crops")
    for index, path in enumerate(expand_image_paths(sites[2:3])):
        shutil.copy(path, directory / f"{index}{path.suffix}")
    return directory


@pytest.fixture(scope="module")
def distil(sites, crops, tuned_run, tiny_student_settings):
    def train_student(output_directory, steps=80, **options):
        options = {"teacher": tuned_run, "settings": tiny_student_settings, "device": "cpu"} | options
        return reidmix.train([sites[0], crops], output_directory, steps=steps, **options)

    return train_student


@pytest.fixture(scope="module")
def student(distil, tmp_path_factory):
    return distil(tmp_path_factory.mktemp("runs") / "student")


def compute_mean_cosine(first, second, directory):
    return (
        (
            reidmix.load(first).embed(expand_image_paths([directory]))
            * reidmix.load(second).embed(expand_image_paths([directory]))
        )
        .sum(1)
        .mean()
    )


def test_student_learns_teacher_embeddings_of_unlabelled_crops(distil, student, tuned_run, crops, tmp_path):
    assert compute_mean_cosine(student, tuned_run, crops) > max(
        0.6, compute_mean_cosine(distil(tmp_path, steps=2), tuned_run, crops) + 0.3
    )


def test_online_distillation_learns_from_augmented_views(distil, tiny_student_settings, tuned_run, crops, tmp_path):
    settings = tiny_student_settings | {"data.live": True, "data.size": [48, 32], "schedule.rate": 3e-3}
    before, after = (distil(tmp_path / str(steps), steps=steps, settings=settings) for steps in (2, 80))
    assert reidmix.load(after).size == (48, 32)
    assert compute_mean_cosine(after, tuned_run, crops) > compute_mean_cosine(before, tuned_run, crops) + 0.25


def test_by_person_distillation_learns_identity_mean_embeddings(sites, tuned_run, tiny_student_settings, tmp_path):
    settings = tiny_student_settings | {"data.by_person": True, "schedule.rate": 3e-3}
    model = reidmix.train(sites[:2], tmp_path, teacher=tuned_run, settings=settings, steps=80, device="cpu")
    student_embeddings, teacher_embeddings = (
        reidmix.load(path).embed(expand_image_paths(sites[:2])).reshape(16, 4, -1) for path in (model, tuned_run)
    )
    predicted_labels = (student_embeddings @ l2_normalize(teacher_embeddings.mean(1)).T).argmax(2)
    assert (predicted_labels == np.arange(16)[:, None]).mean() > 0.5  # chance level is 1/16


def test_student_inherits_training_data_hashes_of_teacher(student, sites):
    with pytest.raises(InputError, match="training data"):
        reidmix.evaluate(sites[1], student)
    assert reidmix.evaluate(sites[3], student).targets[0].queries == 32


def test_interrupted_run_resumes_exactly(distil, student, tmp_path, interrupt_at_steps):
    interrupt_at_steps(30)
    with pytest.raises(KeyboardInterrupt):
        distil(tmp_path)
    distil(tmp_path)
    assert_same_run(tmp_path, student.parent)


def test_fine_tuned_student_exports_to_onnx(distil, student, crops, tmp_path):
    fine_tuned = distil(tmp_path / "run", steps=2, start_from=student, settings={"data.batch": 16})
    reidmix.export(tmp_path / "student.onnx", fine_tuned)
    assert compute_mean_cosine(tmp_path / "student.onnx", student, crops) > 0.9


def test_invalid_distillation_options_are_rejected(distil, student, run, tiny_student_settings, tmp_path):
    for output_directory, options, expected_message in [
        (tmp_path, {"method": "ramoe", "settings": {}}, "takes no --teacher"),
        (tmp_path, {"teacher": None, "start_from": student}, "needs --teacher"),
        (tmp_path, {"recipe": "paper"}, "neither paper"),
        (tmp_path, {"settings": tiny_student_settings | {"model.stage": 8}}, "stage=8"),
        (tmp_path, {"settings": tiny_student_settings | {"data.by_person": True}}, "expected person/image"),
        (tmp_path, {"settings": {"data.by_person": True, "data.live": True}}, "cannot both be true"),
        (student.parent, {"teacher": run}, "teacher was"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            distil(output_directory, **options)


@pytest.fixture(scope="module")
def distil_clip(sites, ramoe_run, tiny_clip_student_settings):
    def train_student(output_directory, steps, **options):
        settings = tiny_clip_student_settings | {
            "schedule.rate": 0.003,
            "augment": Augment(jitter=0, auto=0).model_dump(),
        }
        options = {"teacher": ramoe_run, "method": "clip-student", "settings": settings} | options
        return reidmix.train(sites[:3], output_directory, steps=steps, **options)

    return train_student


@pytest.fixture(scope="module")
def clip_student(distil_clip, tmp_path_factory):
    return distil_clip(tmp_path_factory.mktemp("runs") / "clip-student", 120)


def test_clip_student_learns_teacher_space_at_smaller_size_and_converts_to_fp16(
    distil_clip, clip_student, sites, ramoe_run, tmp_path
):
    untrained, student = distil_clip(tmp_path / "run", 1), reidmix.load(clip_student)
    assert student.size == (48, 32)
    assert (
        compute_mean_cosine(clip_student, ramoe_run, sites[3])
        > compute_mean_cosine(untrained, ramoe_run, sites[3]) + 0.05
    )

    (fp16_path := tmp_path / "half.safetensors").write_bytes(serialize_model(student.model, half=True))
    assert fp16_path.stat().st_size < 0.65 * clip_student.stat().st_size
    images = expand_image_paths([sites[3]])
    assert (reidmix.load(fp16_path).embed(images) * student.embed(images)).sum(1).min() > 0.995


def test_supervised_fine_tuning_keeps_clip_student_head(clip_student, sites, tmp_path):
    settings = {"data.people": 8, "schedule.rate": 0.003, "augment": Augment(jitter=0, auto=0).model_dump()}
    after_one_step, fine_tuned = (
        reidmix.train(sites[3], tmp_path / str(steps), start_from=clip_student, steps=steps, settings=settings)
        for steps in (1, 60)
    )
    assert compute_mean_cosine(after_one_step, clip_student, sites[0]) > 0.9
    before, after = (
        reidmix.evaluate(sites[3], model, allow_seen=True).targets[0].map for model in (after_one_step, fine_tuned)
    )
    assert after > before + 3


@pytest.mark.parametrize("initial_fixture", ["student", "clip_student", "tuned_run"])
def test_new_teacher_dimension_reinitialises_only_head(request, initial_fixture, run, crops, tmp_path):
    initial_model, frozen_settings = request.getfixturevalue(initial_fixture), {"schedule.rate": 1e-12, "data.batch": 4}
    fine_tuned = reidmix.train(
        crops, tmp_path, teacher=run, start_from=initial_model, steps=1, settings=frozen_settings
    )
    assert reidmix.load(fine_tuned).dim == reidmix.load(run).dim != reidmix.load(initial_model).dim
    before, after = (
        dict(reidmix.load(model).model.network.named_parameters()) for model in (initial_model, fine_tuned)
    )
    head_names = {name for name in after if name.startswith(("projection.", "head.1."))}
    assert head_names
    torch.testing.assert_close(
        *({name: parameters[name] for name in after.keys() - head_names} for parameters in (before, after))
    )
