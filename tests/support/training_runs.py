from pathlib import Path

import torch
from safetensors.torch import load_file

from reidmix.data.records import Sample
from reidmix.jobs.train import create_method
from reidmix.methods.recipes import resolve_recipe
from reidmix.models import model_file
from reidmix.runtime.device import select_hardware
from reidmix.training.inputs import read_inputs

ONLINE_SETTINGS = {"data.live": True, "data.balance": 0.5, "augment.repaint": 0.5}


METHODS = {
    "moda": ("paper", "moda", "tiny", {}),
    "default": ("default", "moda", "tiny_tuned_settings", {}),
    "ramoe": ("paper", "ramoe", "tiny_cnn_settings", {}),
    "baseline": ("paper", "baseline", "tiny_cnn_settings", {}),
    "student": ("default", "student", "tiny_student_settings", {}),
    "student by person": ("default", "student", "tiny_student_settings", {"data.by_person": True}),
    "live student": ("default", "student", "tiny_student_settings", {"data.live": True}),
    "student with Muon": (
        "default",
        "student",
        "tiny_student_settings",
        ONLINE_SETTINGS | {"schedule.optimizer": "muon"},
    ),
    "CLIP student": ("default", "clip-student", "tiny_clip_student_settings", ONLINE_SETTINGS),
}


def create_train_state(request, name, device, precision, steps):
    """Return the initial TrainState of `METHODS[name]` for a plan of `steps` steps."""
    base, method_name, settings_fixture, overrides = METHODS[name]
    hardware = select_hardware(device, precision)
    recipe = resolve_recipe(base, method_name, request.getfixturevalue(settings_fixture) | overrides)
    teacher = (
        model_file.read_model(request.getfixturevalue("tuned_run"), hardware, {}) if "student" in method_name else None
    )
    if teacher:
        recipe = recipe.copy_with_changes({"model.dim": teacher.network.dim})
    training_method = create_method(
        recipe, read_inputs(request.getfixturevalue("sites")[:3], [], recipe.data).train_set, hardware, 0, teacher
    )
    return training_method.create_state(training_method.build_plan(steps))


def assert_same_run(actual_directory, expected_directory):
    torch.testing.assert_close(
        *(load_file(directory / "model.safetensors") for directory in (actual_directory, expected_directory)),
        atol=0,
        rtol=0,
    )
    assert (actual_directory / "log.jsonl").read_text() == (expected_directory / "log.jsonl").read_text()


def create_samples(name, image_counts):
    return [
        Sample(Path(f"{name}/{person}/{index}"), str(person), str(index % 3))
        for person, count in enumerate(image_counts)
        for index in range(count)
    ]
