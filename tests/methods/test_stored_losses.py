"""Short seeded runs of every method, compared with their stored logs. A refactoring must not change these values.

After a deliberate change to a method, regenerate its log with
`PYTHONPATH=tests python tests/methods/test_stored_losses.py NAME...`.
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support.stored_losses import RELEASED_DIRECTORY, RUNS, STORED_LOSSES_DIRECTORY, assert_logs_agree, train_seeded_run


@pytest.mark.parametrize("name", RUNS)
def test_seeded_run_matches_stored_losses(name, tmp_path, monkeypatch):
    monkeypatch.setenv("REIDMIX_HOME", str(RELEASED_DIRECTORY / "1"))
    assert_logs_agree(train_seeded_run(name, tmp_path), (STORED_LOSSES_DIRECTORY / f"{name}.jsonl").read_text())


def test_checkpoint_from_0_4_0_resumes_to_stored_losses(tmp_path, monkeypatch):
    monkeypatch.setenv("REIDMIX_HOME", str(RELEASED_DIRECTORY / "1"))
    shutil.copytree(RELEASED_DIRECTORY / "2/stopped", tmp_path / "run")
    assert_logs_agree(train_seeded_run("default", tmp_path), (RELEASED_DIRECTORY / "2/stopped.jsonl").read_text())


if __name__ == "__main__":
    os.environ["REIDMIX_HOME"] = str(RELEASED_DIRECTORY / "1")
    for name in sys.argv[1:] or RUNS:
        with TemporaryDirectory() as directory:
            (STORED_LOSSES_DIRECTORY / f"{name}.jsonl").write_text(train_seeded_run(name, Path(directory)))
