import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from reidmix import InputError
from reidmix.media import prefetching
from reidmix.media.tensors import load_pixels

SIZE = (8, 4)


@pytest.fixture(autouse=True)
def _low_process_threshold(monkeypatch):
    monkeypatch.setattr(prefetching, "MIN_FILES_FOR_PROCESSES", 4)


def write_batches(directory, seed=0):
    directory.mkdir(exist_ok=True)
    for index, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (6, 16, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(directory / f"{index}.jpg")
    return [[f"{index}.jpg", f"{index + 1}.jpg"] for index in (0, 2, 4)]


def assert_matches_load_pixels(batches, channels="rgb"):
    loaded = list(prefetching.prefetch_pixels(batches, SIZE, channels, 2))
    np.testing.assert_array_equal(loaded, [load_pixels(batch, SIZE, channels) for batch in batches])


def test_processes_use_callers_working_directory_and_name_missing_file(tmp_path, monkeypatch):
    monkeypatch.setattr(prefetching, "ThreadPoolExecutor", None)
    for seed in (0, 1):
        batches = write_batches(tmp_path / str(seed), seed)
        monkeypatch.chdir(tmp_path / str(seed))
        assert_matches_load_pixels(batches)
    with pytest.raises(InputError, match=r"^missing\.jpg: unreadable"):
        list(prefetching.prefetch_pixels([*batches, ["missing.jpg"]], SIZE, "rgb", 2))
    assert_matches_load_pixels(batches)


def test_arrays_and_daemon_processes_use_threads(tmp_path, monkeypatch):
    batches = write_batches(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "loky", None)
    assert_matches_load_pixels([*batches, [np.asarray(Image.open("0.jpg")), "1.jpg"]], "bgr")
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert_matches_load_pixels(batches)


def test_script_without_main_guard_runs_once(tmp_path):
    write_batches(tmp_path)
    (tmp_path / "script.py").write_text(
        "from reidmix.media.prefetching import prefetch_pixels\n"
        "print('started', flush=True)\n"
        "print(sum(map(len, prefetch_pixels([['0.jpg'] * 100] * 10, (8, 4), 'rgb', 2))))\n"
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["started", "1000"]
    assert result.stderr == ""
