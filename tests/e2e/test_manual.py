"""The commands and programs of the README and the docs, run as printed, with tiny models and two training steps."""

import io
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import typer

import reidmix
from reidmix.cli.options import app
from reidmix.data.synthetic import SITES, write_site
from reidmix.matching.clothing import ATTRIBUTES
from reidmix.matching.probes import Probes
from reidmix.media.box_files import read_boxes
from reidmix.media.listing import expand_image_paths
from reidmix.media.tables import format_csv
from reidmix.models import header
from reidmix.models.configs import ModaConfig
from reidmix.models.header import BUNDLED_MODELS
from reidmix.models.model_file import save_model
from support.detectors import GroundTruthDetector
from support.doc_files import DOC_FILES
from support.synthetic_video import write_video_with_boxes

PAGES = {page.stem: page.read_text("utf-8") for page in DOC_FILES}
SKIPPED_COMMANDS = re.compile("--data datasets/|^serve")  # they need benchmarks, or do not end
TRACKS = [(17, 0, 1, 20, 10), (18, 1, 1, 20, 150)]


def list_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].replace("\\\n", ""), re.S | re.M)


def parse_commands(block):
    return re.findall(r"^reidmix (.*?)(?: && .*| \[.*)?$", block, re.M)


def shorten_command(line):
    if not line.startswith(("train", "protocol")):
        return line
    has_cnn = "--teacher" in line or ".toml" in line
    return re.sub(r"--minutes \d+", "", line) + " --steps 2" + " --set model.pretrained=false" * has_cnn


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory, crowd, fitted, tiny_clip):
    """The files that the examples assume."""
    root = tmp_path_factory.mktemp("manual")
    for number, name in enumerate(("shop", "depot", "yard", "office", "VIPeR", "my-site", "monday")):
        write_site(
            SITES[number % 4],
            root / "data" / name,
            person_count=8,
            camera_count=2,
            images_per_camera=2,
            seed=10 + number,
        )
    (root / "crops").mkdir()
    monday = expand_image_paths([(root / "data/monday").rename(root / "crops/monday")])
    for name in ("shop", "depot", "yard"):
        shutil.copytree(root / "data" / name, root / "my-sites" / name)
    shutil.copytree(crowd, root / "labelled")
    for name, image in zip(("photo", "door", "hall", "one", "a", "b"), expand_image_paths([crowd]), strict=False):
        shutil.copy(image, root / f"{name}.jpg")
    shutil.copy(expand_image_paths([crowd])[-1], root / "crops")
    (root / "more.csv").write_text(f"path,person\n{monday[0].relative_to(root)},1\n")
    write_video_with_boxes(root, "door", TRACKS)
    write_video_with_boxes(root / "footage", "door", TRACKS)[1].unlink()
    shutil.copytree(tiny_clip[0], root / "home/backbones" / Path(ModaConfig().backbone).name)
    probes = Probes.from_matrix(ATTRIBUTES, np.random.default_rng(0).normal(size=(len(ATTRIBUTES), 33)), ["nothing"])
    for name, images in (("clothes", expand_image_paths([crowd])), ("other-clothes", monday)):
        rows = [(image, ("red top", "blue top")[number % 2]) for number, image in enumerate(images)]
        (root / f"{name}.csv").write_text(format_csv(["path", "wearing"], rows))
    model = reidmix.load(fitted).model
    for name in BUNDLED_MODELS:
        save_model(
            replace(model, header=model.header.model_copy(update={"probes": probes})),
            root / "home" / f"{name}.safetensors",
        )
    return root


@pytest.mark.parametrize(
    "page",
    [
        "README",
        "adapting",
        "cameras",
        "clothing",
        "gallery",
        "indexing",
        "protocols",
        "python",
        "scoring",
        "trackers",
        "training",
    ],
)
def test_page_examples_run_in_order(page, example_directory, command, tuned_run, ramoe_run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "mine"))
    monkeypatch.setenv("REIDMIX_HOME", str(example_directory / "home"))
    monkeypatch.setattr(header, "BUNDLED_DIRECTORY", example_directory / "home")
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    truth = read_boxes(example_directory / "door.txt", reidmix.Video(example_directory / "door.mp4"))
    for module in ("gallery.model_cache", "tracking.tracker"):
        monkeypatch.setattr(f"reidmix.{module}.load_detector", lambda *_: GroundTruthDetector(truth))
    for name, run in (("runs/first", tuned_run), ("runs/ramoe", ramoe_run)):
        if f"--out {name}" not in PAGES[page]:
            shutil.copytree(run, name)
    frame, example_count = np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8), 0
    namespace = {
        "frame": frame,
        "xyxy": [[5, 5, 40, 80]],
        "crops": [frame, frame[9:]],
        "ids": [1, 2],
        "cameras": [1, 1],
    }
    for language, block in list_code_blocks(page):
        if language == "toml":
            Path("small.toml").write_text(block)
        if language == "python":
            exec(block, namespace)
            example_count += 1
        for line in (line for line in parse_commands(block) if not SKIPPED_COMMANDS.search(line)):
            assert command(*shlex.split(shorten_command(line)))[0] == 0, line
            example_count += 1
    assert example_count


@pytest.mark.parametrize(
    "line", [line for page in PAGES for _, block in list_code_blocks(page) for line in parse_commands(block)]
)
def test_documented_commands_parse(line):
    name, *arguments = shlex.split(line)
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).params
