import logging
import os
import shutil
import signal
import sys

import pytest
import torch
from hypothesis import settings

import reidmix
from reidmix.cli import main
from reidmix.data.synthetic import SITES, write_site
from reidmix.training.logger import MetricsLogger
from support.cameras import start  # noqa: F401 (a fixture)
from support.environment import skip_missing_dependency
from support.three_cameras import scenes, site_gallery  # noqa: F401 (fixtures)
from support.tiny_clip import TINY_CLIP, write_clip

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


def pytest_configure(config):
    """Divide the CPU cores among the pytest-xdist workers."""
    if worker_count := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        torch.set_num_threads(thread_count := max(1, os.cpu_count() // worker_count))
        os.environ["OMP_NUM_THREADS"] = str(thread_count)


@pytest.fixture(scope="session", autouse=True)
def _isolated_state_directory(tmp_path_factory):
    """Redirect the output records from the user's home directory to a temporary one."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The directory of a tiny random backbone, and an open_clip model with the same weights."""
    directory = tmp_path_factory.mktemp("backbones") / "tiny-clip"
    return directory, write_clip(directory, TINY_CLIP)


@pytest.fixture(scope="session")
def tiny(tiny_clip):
    """Settings for fast training of MoDA's paper recipe."""
    return {
        "model.backbone": str(tiny_clip[0]),
        "model.bottleneck": 8,
        "model.voting_width": 16,
        "data.size": [64, 32],
        "data.people": 4,
        "data.images_per_person": 2,
    }


@pytest.fixture(scope="session")
def tiny_tuned_settings(tiny):
    """Settings for fast training of the default recipe."""
    return {key: value for key, value in tiny.items() if key != "model.voting_width"} | {"model.rank": 4}


@pytest.fixture(scope="session")
def tiny_cnn_settings():
    """Settings for fast training of RaMoE and its baseline."""
    model = {"model.backbone": "test_resnet", "model.pretrained": False, "model.width": 12}
    return model | {"data.size": [64, 32], "data.people": 4, "data.images_per_person": 2}


@pytest.fixture(scope="session")
def tiny_student_settings():
    model = {"model.backbone": "test_resnet", "model.pretrained": False, "model.stage": 3, "model.stripes": 4}
    return model | {"data.size": [64, 32], "data.batch": 16}


@pytest.fixture(scope="session")
def tiny_clip_student_settings(tiny_clip):
    return {"model.backbone": str(tiny_clip[0]), "model.rank": 4, "data.size": [48, 32], "data.batch": 16}


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    """Three sources and a target: 8 people, 2 cameras, 2 images per camera. Copy a site before modifying it."""
    root = tmp_path_factory.mktemp("sites")
    for site in SITES:
        write_site(site, root / site.name, person_count=8, camera_count=2, images_per_camera=2)
    return [root / site.name for site in SITES]


@pytest.fixture(scope="session")
def run(sites, tiny, tmp_path_factory):
    """The directory of a finished run on the three sources."""
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    reidmix.train(sites[:3], run_directory, recipe="paper", settings=tiny, steps=6, validate=sites[3], device="cpu")
    return run_directory


@pytest.fixture(scope="session")
def tuned_run(sites, tiny_tuned_settings, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "tuned"
    reidmix.train(sites[:3], run_directory, settings=tiny_tuned_settings, steps=90, device="cpu")
    return run_directory


@pytest.fixture(scope="session")
def ramoe_run(sites, tiny_cnn_settings, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "ramoe"
    reidmix.train(sites[:3], run_directory, method="ramoe", settings=tiny_cnn_settings, steps=6, device="cpu")
    return run_directory


@pytest.fixture
def command(monkeypatch, capsys):
    """A function that runs the CLI in this process, and returns (exit status or error message, stdout, stderr)."""
    log = logging.getLogger("reidmix")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["reidmix", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    yield run_command
    log.setLevel(logging.NOTSET)


@pytest.fixture
def interrupt_at_steps(monkeypatch):
    """A function that schedules SIGINT for when each given step, or (stage, step) pair, is logged."""

    def schedule_interrupts(*interrupt_steps):
        original_add = MetricsLogger.log_metrics

        def add_and_interrupt(self, stage, step, metrics):
            original_add(self, stage, step, metrics)
            if step in interrupt_steps or (stage, step) in interrupt_steps:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(MetricsLogger, "log_metrics", add_and_interrupt)

    return schedule_interrupts


@pytest.fixture(scope="session")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not executable:
        skip_missing_dependency("no Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_OFFLINE_FLAGS)


@pytest.fixture
def open_page(browser):
    """A function that opens a report, and asserts no external request, page error, script or event handler."""

    def open_report(path):
        page, requested_urls, page_errors = browser.new_page(), [], []
        page.on("request", lambda request: requested_urls.append(request.url))
        for event in ("console", "pageerror"):
            page.on(event, lambda error: page_errors.append(error))
        page.goto(path.as_uri())
        assert [url for url in requested_urls if not url.startswith("data:")] == [page.url]
        assert page_errors == []
        assert page.locator("[onload], [onerror], script").count() == 0
        return page

    return open_report


@pytest.fixture(scope="session")
def crowd(tmp_path_factory):
    """A labelled site with enough people to fit thresholds."""
    write_site(
        SITES[0],
        directory := tmp_path_factory.mktemp("crowd") / "crowd",
        person_count=24,
        camera_count=2,
        images_per_camera=2,
        seed=1,
    )
    return directory


@pytest.fixture(scope="session")
def fitted(tuned_run, crowd, tmp_path_factory):
    """A model file with thresholds."""
    reidmix.adapt(crowd, path := tmp_path_factory.mktemp("models") / "fitted.safetensors", tuned_run)
    return path
