"""The synthetic demo: train MoDA on three sites, evaluate it on a fourth, then search videos for one person."""

import io
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reidmix import outputs
from reidmix.data.synthetic import SITES, Site, generate_person, write_site
from reidmix.data.synthetic_video import Trajectory, draw_frames, write_video
from reidmix.evaluation.targets import TargetScores
from reidmix.files import get_partial_path, open_atomic
from reidmix.gallery.gallery import Gallery
from reidmix.gallery.search.results import Result
from reidmix.jobs.evaluate import evaluate
from reidmix.jobs.train import train
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.media.images import read_image
from reidmix.media.listing import walk_images
from reidmix.methods.recipes import resolve_recipe
from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.encoder import Encoder, load
from reidmix.models.moda import Moda
from reidmix.progress import log

PERSON_COUNT, CAMERA_COUNT, IMAGES_PER_CAMERA = 60, 3, 2
TRAINING_MINUTES = 3
VIDEO_SECONDS = 8
REPORT_NAME = "search.html"
SETTINGS = {"data.people": 8}  # small batches allow more steps within TRAINING_MINUTES


@dataclass(frozen=True)
class DemoResult:
    before: TargetScores
    after: TargetScores
    bundled: TargetScores
    contact_sheet_path: Path
    model_path: Path
    search_result: Result
    report_path: Path


def run_demo(
    output_directory: Path,
    settings: Mapping[str, Any] = SETTINGS,
    bundled_model: Path | None = None,
    overwrite: bool = False,
) -> DemoResult:
    ClipCheckpoint(resolve_recipe("paper", "moda", settings).model.backbone)  # download before `start_time` is taken
    start_time = time.monotonic()
    log.info("Generating %d synthetic sites in %s", len(SITES), output_directory / "sites")
    *sources, target = site_directories = [_ensure_site(site, output_directory / "sites" / site.name) for site in SITES]
    outputs.write_files(
        {output_directory / "sites.png": _render_contact_sheet(site_directories)}, overwrite, private=False
    )

    model_path = train(
        sources,
        output_directory / "run",
        recipe="paper",
        settings=settings,
        minutes=TRAINING_MINUTES,
        started=start_time,
    )

    log.info("Scoring on %s, before and after", target.name)
    trained = load(model_path)
    network = trained.model.network
    assert isinstance(network, Moda)
    untrained_network = Moda(network.config, network.tower, len(sources)).to(
        trained.hardware.device
    )  # equal to plain CLIP
    untrained = Encoder.from_model(replace(trained.model, network=untrained_network), trained.hardware)
    before, after, bundled_scores = (
        evaluate(target, encoder).targets[0] for encoder in (untrained, trained, bundled_model)
    )
    return DemoResult(
        before,
        after,
        bundled_scores,
        output_directory / "sites.png",
        model_path,
        run_search_demo(output_directory, bundled_model, overwrite),
        output_directory / REPORT_NAME,
    )


def run_search_demo(output_directory: Path, model: Path | None = None, overwrite: bool = False) -> Result:
    """Generate three cameras' videos and a query photo, index the videos, and search for the person in the photo."""
    log.info("Generating three cameras' videos in %s", output_directory / "footage")
    rng = np.random.default_rng(3)
    query_person = generate_person(rng)
    for camera_index, (camera, site) in enumerate(
        zip(("gate", "hall", "platform"), (SITES[0], SITES[1], SITES[3]), strict=True)
    ):
        people = [generate_person(rng), generate_person(rng)]
        people.insert(camera_index, query_person)
        trajectories = [
            Trajectory(
                person,
                1.2 * person_index,
                (640 * (person_index % 2), 280 + 30 * person_index),
                (-110 if person_index % 2 else 110, 0),
            )
            for person_index, person in enumerate(people)
        ]
        if not (
            path := output_directory / "footage" / f"{camera}_2026-03-01_08-30-{20 * camera_index:02d}.mp4"
        ).exists():
            with open_atomic(path) as file:
                write_video(file, site, trajectories, VIDEO_SECONDS, seed=camera_index)
    ((frame, rows),) = draw_frames(SITES[0], [Trajectory(query_person, 0, (320, 300), (0, 0))], 0.1, seed=9)
    frame.crop(tuple(xywh_to_xyxy(rows["box"][0]).tolist())).save(photo := io.BytesIO(), "JPEG", quality=92)
    outputs.write_files({output_directory / "photo.jpg": photo.getvalue()}, overwrite, private=False)
    with Gallery(output_directory / "gallery") as gallery:
        gallery.index(output_directory / "footage", model=None if len(gallery) else model)
        return gallery.search(
            output_directory / "photo.jpg", top=5, report=output_directory / REPORT_NAME, overwrite=overwrite
        )[0]


def _ensure_site(site: Site, directory: Path) -> Path:
    if not directory.exists():
        partial_directory = get_partial_path(directory)
        shutil.rmtree(partial_directory, ignore_errors=True)
        write_site(site, partial_directory, PERSON_COUNT, CAMERA_COUNT, IMAGES_PER_CAMERA)
        partial_directory.rename(directory)
    return directory


def _render_contact_sheet(site_directories: list[Path], person_count: int = 5) -> bytes:
    """Return a PNG with one row per site, showing `person_count` people in every camera."""
    width, height, gap = 48, 96, 8
    group_width = CAMERA_COUNT * width + gap
    sheet = Image.new("RGB", (person_count * group_width - gap, len(site_directories) * (height + gap) - gap), "white")
    for row, directory in enumerate(site_directories):
        for image_index, image in enumerate(
            list(walk_images(directory))[::IMAGES_PER_CAMERA][: person_count * CAMERA_COUNT]
        ):
            person, camera = divmod(image_index, CAMERA_COUNT)
            position = (person * group_width + camera * width, row * (height + gap))
            sheet.paste(read_image(image).resize((width, height)), position)
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
