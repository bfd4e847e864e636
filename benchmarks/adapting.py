"""Adapt to half of a site's people with their labels hidden, and score the other half.

    python benchmarks/adapting.py DATASET --model fast [--splits 0 1 2] [--people 5] [--labelled STEPS]
        [--elsewhere DATASET]... [--clothing LABELS.csv]
    python benchmarks/adapting.py VIDEOS --truth GT_DIRECTORY --model fast

A dataset's images are indexed as crops with their cameras. Videos are indexed with their true tracks, cut where a
person leaves the view and renumbered; each MOT file in GT_DIRECTORY is named like its video, and they share ids.
--labelled also fine-tunes on the true labels of the same half, for comparison. "False" is the percentage of impostor
pairs in the scored half that pass the model's threshold for 1%.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import create_parser
from PIL import Image

import reidmix
from reidmix.cli.allocator import disable_malloc_trimming
from reidmix.data.reading import read_dataset
from reidmix.data.records import Sample, list_people
from reidmix.jobs.clothing_labels import read_clothing_labels
from reidmix.jobs.fit_probes import score_probes
from reidmix.media.box_files import format_boxes, read_boxes
from reidmix.media.boxes import clip_boxes, crop_boxes, xywh_to_xyxy
from reidmix.media.listing import is_video
from reidmix.media.tables import format_csv

STUDENT_ARGUMENTS = {"teacher": "default", "settings": {"data.by_person": True, "data.batch": 32}}  # for --labelled
SAMPLE_INTERVAL = 100  # frames between the crops that are scored
IndexPeople = Callable[[reidmix.Gallery, set[str]], None]


def write_sample_csv(samples: list[Sample], file: Path, *columns: str) -> Path:
    file.write_text(format_csv(columns, ([getattr(sample, name) for name in columns] for sample in samples)), "utf-8")
    return file


def prepare_crops(dataset: Path, temporary_directory: Path) -> tuple[list[Sample], IndexPeople]:
    samples = read_dataset(dataset).test_samples

    def index_people(gallery: reidmix.Gallery, people: set[str]) -> None:
        gallery.index(
            write_sample_csv(
                [sample for sample in samples if sample.person in people],
                temporary_directory / "site.csv",
                "path",
                "camera",
            )
        )

    return samples, index_people


def prepare_videos(
    video_directory: Path, truth_directory: Path, temporary_directory: Path
) -> tuple[list[Sample], IndexPeople]:
    videos = [reidmix.Video(path) for path in sorted(video_directory.iterdir()) if is_video(path)]
    boxes, samples = [read_boxes(truth_directory / f"{video.path.stem}.txt", video) for video in videos], []
    for video, rows in zip(videos, boxes, strict=True):
        for frame in (frame for frame in video if frame.number % SAMPLE_INTERVAL == 0):
            frame_rows = rows[rows["frame"] == frame.number]
            pixels, valid = clip_boxes(xywh_to_xyxy(frame_rows["box"]), video.width, video.height)
            for person, crop in zip(frame_rows["track"][valid], crop_boxes(frame.rgb(), pixels[valid]), strict=True):
                Image.fromarray(crop).save(path := temporary_directory / f"{len(samples)}.png")
                samples.append(Sample(path, str(person), video.path.stem))

    def index_people(gallery: reidmix.Gallery, people: set[str]) -> None:
        for video, rows in zip(videos, boxes, strict=True):
            rows = np.sort(rows[np.isin(rows["track"], list(map(int, people)))], order=["track", "frame"])
            rows["track"] = np.cumsum(np.abs(np.diff(rows["frame"].astype(int), prepend=-999)) > 2 * video.frame_rate)
            (file := temporary_directory / "boxes.txt").write_text(format_boxes(np.sort(rows, order="frame")))
            gallery.index(video.path, boxes=file)

    return samples, index_people


def evaluate_model(model: str | Path, samples: list[Sample], options: argparse.Namespace) -> str:
    encoder = reidmix.load(model)
    vectors, people = encoder.embed(sample.path for sample in samples), np.array([sample.person for sample in samples])
    labels = {"ids": people, "cameras": [sample.camera for sample in samples]}
    label_arguments = {f"{side}_{kind}": values for side in ("query", "gallery") for kind, values in labels.items()}
    results = [f"mAP {reidmix.score(vectors, vectors, **label_arguments).map:.1f}"]
    if thresholds := encoder.header.thresholds:
        impostor_similarities = (vectors @ vectors.T)[people[:, None] != people]
        results.append(f"false {100 * (impostor_similarities > thresholds.compute_threshold()).mean():.1f}")
    results += [f"{data.name} {reidmix.evaluate(data, encoder).mean['map']:.1f}" for data in options.elsewhere]
    if options.clothing:
        truth = dict(zip(*read_clothing_labels([options.clothing]), strict=True))
        scores = score_probes(
            encoder.model.header.probes, vectors, np.stack([truth[sample.path] for sample in samples])
        )
        results.append(f"one term {scores.single_term_map:.1f}")
    return ", ".join(results)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--splits", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--elsewhere", type=Path, action="append", default=[])
    for name, kind in (("--truth", Path), ("--clothing", Path), ("--people", int), ("--labelled", int)):
        parser.add_argument(name, type=kind)
    options = parser.parse_args()
    with TemporaryDirectory() as name, disable_malloc_trimming():
        temporary_directory = Path(name)
        samples, index_people = (
            prepare_videos(options.site, options.truth, temporary_directory)
            if options.truth
            else prepare_crops(options.site, temporary_directory)
        )
        for split in options.splits:
            order = np.random.default_rng(split).permutation(list_people(samples)).tolist()
            training_people, test_people = (
                set(order[: options.people or len(order) // 2]),
                set(order[len(order) // 2 :]),
            )
            test_samples, adapted_path = (
                [sample for sample in samples if sample.person in test_people],
                temporary_directory / f"{split}.safetensors",
            )
            with reidmix.Gallery(temporary_directory / f"gallery-{split}") as gallery:
                gallery.create(options.model)
                index_people(gallery, training_people)
            start_time = time.process_time()
            result = reidmix.adapt(gallery.path, adapted_path)
            print(f"Split {split}, {time.process_time() - start_time:.0f} s of processor time. {result.verdict}")
            models = {"before": options.model, "adapted": adapted_path}
            if options.labelled:
                models["with labels"] = reidmix.train(
                    write_sample_csv(
                        [sample for sample in samples if sample.person in training_people],
                        temporary_directory / "labels.csv",
                        "path",
                        "person",
                        "camera",
                    ),
                    temporary_directory / f"run-{split}",
                    start_from=options.model,
                    steps=options.labelled,
                    **STUDENT_ARGUMENTS if reidmix.info(options.model)["method"] == "student" else {},
                )
            for label, model in models.items():
                print(f"  {label}: {evaluate_model(model, test_samples, options)}", flush=True)


if __name__ == "__main__":
    main()
