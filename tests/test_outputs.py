"""The overwrite policy, and the permissions of files that contain personal data."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import reidmix
from reidmix import Gallery, InputError
from support.synthetic_video import make_person_crop, write_video_with_boxes


@pytest.fixture(scope="module")
def gallery(fitted, tmp_path_factory):
    video, boxes = write_video_with_boxes(
        root := tmp_path_factory.mktemp("outputs"), "door", [(1, 0, 1, 9, 10), (2, 1, 5, 9, 120)]
    )
    Gallery(root / "gallery").index(video, boxes=boxes, model=fitted)
    return root / "gallery"


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("command_line", "filename"),
    [
        ("link GALLERY --out a.csv", "a.csv"),
        ("link GALLERY --out a.csv", "a-mot/door.txt"),
        ("search GALLERY --track door:1 --report index.html", "index.html"),
        ("evaluate SITE --model MODEL --report index.html", "index.html"),
        ("embed SITE --model MODEL --out labels.npz", "labels.npz"),
        ("adapt CROWD --model MODEL --out mine.safetensors", "mine.safetensors"),
    ],
)
def test_only_unmodified_output_is_replaced(
    command, gallery, fitted, sites, crowd, tmp_path, monkeypatch, command_line, filename
):
    monkeypatch.chdir(tmp_path)
    args = [
        {"GALLERY": gallery, "SITE": sites[3], "MODEL": fitted, "CROWD": crowd}.get(arg, arg)
        for arg in command_line.split()
    ]
    (path := Path(filename)).parent.mkdir(exist_ok=True)
    path.write_text("my work")
    assert "not an output of reidmix" in command(*args)[0]
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ["my work"]

    assert command(*args, "--overwrite")[0] == 0
    assert command(*args)[0] == 0
    path.write_bytes(edited_content := path.read_bytes() + b" ")
    assert "was changed since" in command(*args)[0]
    assert path.read_bytes() == edited_content


def test_personal_data_is_private_and_replaced_file_keeps_permissions(gallery, tmp_path):
    assert get_mode(gallery) == 0o700
    assert get_mode(gallery / "gallery.sqlite") == 0o600
    Gallery(gallery).search(make_person_crop(0), report=(report_path := tmp_path / "a.html"))
    assert get_mode(report_path) == 0o600
    report_path.chmod(0o640)
    Gallery(gallery).search(make_person_crop(1), report=report_path)
    assert get_mode(report_path) == 0o640


def test_rebuild_deletes_only_gallery_managed_models(gallery, fitted, ramoe_run, sites, tmp_path):
    (tmp_path / "work").mkdir()
    shutil.copy(fitted, tmp_path / "work/model-mine.safetensors")
    with pytest.raises(InputError, match="is not a gallery, and contains model-mine"):
        Gallery(tmp_path / "work").index(sites[3], model=fitted)

    gallery_copy = shutil.copytree(gallery, tmp_path / "copy")
    (old_model,) = gallery_copy.glob("model-*")
    user_models = [Path(shutil.copy(fitted, gallery_copy / f"model-{name}.safetensors")) for name in ("mine", "0" * 16)]
    with pytest.raises(InputError, match="needs --model"):
        Gallery(gallery_copy).rebuild()
    Gallery(gallery_copy).rebuild(ramoe_run)
    assert not old_model.exists()
    assert all(path.exists() for path in user_models)


def test_missing_gallery_model_is_reported_once(command, gallery, sites, tmp_path):
    next(shutil.copytree(gallery, tmp_path / "g").glob("model-*")).unlink()
    status, _, stderr = command("index", tmp_path / "g", sites[3])
    assert "the gallery's model is missing" in status
    assert "skipped" not in stderr


def test_train_rejects_run_directory_inside_dataset(sites, tiny_tuned_settings):
    with pytest.raises(InputError, match="lies inside"):
        reidmix.train(sites[:2], sites[0] / "run", settings=tiny_tuned_settings, steps=2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_FSIZE")
def test_file_size_limit_in_training_reports_error_without_traceback(sites, tiny_cnn_settings, tmp_path):
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)); from reidmix.cli import main; main()"
    )
    overrides = [f"--set={key}={value}" for key, value in tiny_cnn_settings.items()]
    args = ["train", sites[0], "--out", tmp_path / "é", "--method", "baseline", "--steps", "50", *overrides]
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONDONTWRITEBYTECODE": "1"}
    process = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True, env=environment)
    assert "Traceback" not in process.stderr
    assert process.stderr.splitlines()[-1] == f"error: {tmp_path}/\\xe9: File too large"


def test_evaluate_accepts_two_models_and_embed_rejects_them(command, fitted, ramoe_run, sites, tmp_path):
    model_args = ("--model", fitted, "--model", ramoe_run)
    scores = json.loads(command("evaluate", sites[3], *model_args, "--json")[1])["models"]
    assert [score["mean"] for score in scores] == [
        reidmix.evaluate(sites[3], model).mean for model in (fitted, ramoe_run)
    ]
    assert f"station, {ramoe_run}" in command("evaluate", sites[3], *model_args)[1]
    assert "takes --model only once" in command("embed", sites[3], *model_args, "--out", tmp_path / "a.npz")[0]
