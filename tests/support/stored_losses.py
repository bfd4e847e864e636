import json
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import reidmix

RELEASED_DIRECTORY, STORED_LOSSES_DIRECTORY = (Path(__file__).parents[1] / name for name in ("released", "losses"))


STEPS = 8


PK_SETTINGS = {
    "data.size": [32, 16],
    "data.people": 4,
    "data.images_per_person": 2,
    "schedule.low_resolution_first": False,
}


CLIP_SETTINGS = PK_SETTINGS | {"model.backbone": "small-clip", "model.bottleneck": 4, "schedule.rate": 0.01}


CNN_SETTINGS = {
    "model.backbone": "test_resnet",
    "model.pretrained": False,
    "data.size": [64, 32],
    "schedule.rate": 1e-5,
}


STUDENT_SETTINGS = CNN_SETTINGS | {"model.stage": 3, "model.stripes": 4, "data.batch": 16}


CLIP_STUDENT_SETTINGS = {"model.backbone": "small-clip", "model.rank": 2, "data.size": [16, 16], "data.batch": 16}


TEACHER_PATH = RELEASED_DIRECTORY / "2/tuned"


RUNS = {
    "default": {"settings": CLIP_SETTINGS | {"model.rank": 2}},
    "moda": {
        "recipe": "paper",
        "settings": CLIP_SETTINGS | {"model.voting_width": 8, "model.voting_start": 1, "tokens.rate": 0.1},
    },
    "ramoe": {"method": "ramoe", "settings": PK_SETTINGS | CNN_SETTINGS | {"model.width": 12}},
    "baseline": {"method": "baseline", "settings": PK_SETTINGS | CNN_SETTINGS | {"model.width": 12}},
    "student": {"teacher": TEACHER_PATH, "settings": STUDENT_SETTINGS},
    "student-by-person": {"teacher": TEACHER_PATH, "settings": STUDENT_SETTINGS | {"data.by_person": True}},
    "clip-student": {"teacher": TEACHER_PATH, "method": "clip-student", "settings": CLIP_STUDENT_SETTINGS},
    "student-live": {"teacher": TEACHER_PATH, "settings": STUDENT_SETTINGS | {"data.live": True}},
}


def write_sources(root):
    """Write three sources of six identities. RandomState and BMP give identical bytes in every library version."""
    rng = np.random.RandomState(0)
    for site in "abc":
        for person in range(6):
            base_pixels = rng.randint(40, 216, (4, 2, 3)).repeat(8, 0).repeat(8, 1)
            for image_index in range(4):
                (directory := root / site / f"{site}{person}" / f"cam{image_index % 2}").mkdir(
                    parents=True, exist_ok=True
                )
                pixels = base_pixels + rng.randint(-40, 40, base_pixels.shape)
                Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{image_index}.bmp")
    return [root / site for site in "abc"]


def write_backbone(directory):
    """Copy the stored CLIP to `directory`, and add a seeded text encoder, which is too large to commit."""
    shutil.copytree(RELEASED_DIRECTORY / "1/backbones/small-clip", directory, dirs_exist_ok=True)
    config = json.loads((directory / "open_clip_config.json").read_text())["model_cfg"]
    rng, shapes = np.random.RandomState(0), sorted(open_clip.CLIP(**config).state_dict().items())
    random_weights = {
        key: rng.normal("ln_" in key and "weight" in key, 0.3, tensor.shape).astype("f") for key, tensor in shapes
    }
    weights_path = directory / "open_clip_model.safetensors"
    save_file(random_weights | {key: array.copy() for key, array in load_file(weights_path).items()}, weights_path)
    return str(directory)


def train_seeded_run(name, root):
    """Train or resume `RUNS[name]` in `root / "run"`, and return the text of its log."""
    options = RUNS[name]
    if name == "moda":
        options = options | {"settings": options["settings"] | {"model.backbone": write_backbone(root / "clip")}}
    reidmix.train(write_sources(root), root / "run", steps=STEPS, device="cpu", precision="fp32", **options)
    return (root / "run/log.jsonl").read_text()


def assert_logs_agree(actual_log, expected_log):
    """Compare two logs with a relative tolerance of 2e-3, because rounding differs between processors."""
    for lines in zip(actual_log.splitlines(), expected_log.splitlines(), strict=True):
        actual, expected = map(json.loads, lines)
        assert actual.pop("stage") == expected.pop("stage")
        assert actual == pytest.approx(expected, rel=2e-3, abs=1e-7)
