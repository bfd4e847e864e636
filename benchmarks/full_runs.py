"""Run both papers at length on the three-source protocol, then distil `default` and `fast` further. It needs a GPU.

    python benchmarks/full_runs.py DATASETS OUT [--only NAME]... [--steps N] [--set KEY=VALUE]...
        [--unlabelled DIRECTORY...] [--clothing FILE.csv...] [--models DIRECTORY]

DATASETS contains the benchmarks as downloaded, and `3dpes` and `caviar`. Each run writes its scores to OUT/NAME.json as
it ends, and repeating the command resumes. A student continues from the model of its name in --models, by default
the bundled one. It needs --clothing, and is written to OUT/NAME.safetensors. --steps shortens each run, for testing.
"""

import argparse
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from common import create_parser
from train_family import ONLINE, align_projection, package_model

import reidmix
from reidmix.data.reading import read_dataset
from reidmix.data.records import Dataset
from reidmix.files import write_text_atomically
from reidmix.models import model_file
from reidmix.models.header import BUNDLED_DIRECTORY, read_header
from reidmix.protocols.definitions import ABLATIONS, BASELINE, CUHK01, CUHK03, MARKET1501, SMALL_TARGETS, Variant
from reidmix.protocols.scoring import RunScorer
from reidmix.protocols.sites import find_benchmark_datasets
from reidmix.protocols.tasks import Task, expand_variant
from reidmix.settings import parse_changes

SOURCES, VALIDATION = (MARKET1501, CUHK03, CUHK01), ("3dpes", "caviar")


class Run(NamedTuple):
    method: str
    settings: Mapping[str, Any]
    variants: list[Variant]  # the variants to score
    teacher: str | None = None
    steps: int | None = None  # None for the full schedule of `settings`


def list_variants(ablation: str, method: str) -> list[Variant]:
    return [variant for variant in ABLATIONS[ablation].variants if variant.method == method]


RAMOE_SCHEDULE = {"schedule.epochs": 75}  # five epochs past the second milestone
MODA_SCHEDULE = {"schedule.epochs": 26, "schedule.drop_epochs": [13, 21.67], "schedule.warmup_epochs": 2.17}  # of 60
STUDENT = ONLINE | {"data.balance": 0.7, "augment": ONLINE["augment"] | {"repaint": 0.4}}
RUNS = {
    "ramoe": Run("ramoe", RAMOE_SCHEDULE, list_variants("ramoe-experts", "ramoe")),
    "baseline": Run("baseline", RAMOE_SCHEDULE | {"data.sample_by": "image"}, [BASELINE]),
    "moda": Run("moda", MODA_SCHEDULE | {"data.images": "all"}, list_variants("moda-mixture", "moda")),
    "default": Run("clip-student", STUDENT | {"schedule.rate": 3e-4}, [Variant("default", "")], "large", 3000),
    "fast": Run(
        "student",
        STUDENT | {"data.batch": 768, "schedule.rate": 2e-3, "schedule.optimizer": "muon"},
        [Variant("fast", "")],
        "default",
        8000,
    ),
}


def read_benchmarks(root: Path) -> dict[str, Dataset]:
    validation = {name: read_dataset(root / name).to_validation_dataset() for name in VALIDATION}
    return find_benchmark_datasets(root, (*SOURCES, *SMALL_TARGETS)) | validation


def train_run(name: str, datasets: Mapping[str, Dataset], options: argparse.Namespace) -> Path:
    """Train or resume the run `name`, and return its model file."""
    run, sources = RUNS[name], [datasets[key].path for key in SOURCES]
    arguments: dict[str, Any] = {"recipe": "paper"}
    if run.teacher:
        new_teacher_path = options.out / f"{run.teacher}.safetensors"
        teacher = new_teacher_path if new_teacher_path.exists() else options.models / new_teacher_path.name
        initial_model = options.models / f"{name}.safetensors"
        if run.method == "clip-student":  # its projection head must map into the teacher's embedding space
            aligned_path = options.out / f"{name}-start.safetensors"
            if not aligned_path.exists():
                model_file.save_model(
                    align_projection(reidmix.load(initial_model), reidmix.load(teacher), sources), aligned_path
                )
            initial_model = aligned_path
        sources, arguments = sources + options.unlabelled, {"teacher": teacher, "start_from": initial_model}
    return reidmix.train(
        sources,
        options.out / f"run-{name}",
        method=run.method,
        settings={**run.settings, **parse_changes(options.overrides)},
        steps=options.steps or run.steps,
        validate=[datasets[key].path for key in VALIDATION],
        **arguments,
    )


def score_run(name: str, model: Path, datasets: Mapping[str, Dataset]) -> dict[str, Any]:
    """Return each variant's scores by dataset. A run on training splits is also scored on the sources' test splits."""
    training = read_header(model).training
    source_test_sets = (MARKET1501, CUHK03) if training["request"]["recipe"]["data"]["images"] == "train" else ()
    sources, targets = (
        {key: datasets[key] for key in keys} for keys in (SOURCES, (*SMALL_TARGETS, *VALIDATION, *source_test_sets))
    )
    scorer, scores = RunScorer(model, "auto", "auto"), {}
    for variant in (
        expanded for listed_variant in RUNS[name].variants for expanded in expand_variant(listed_variant, sources)
    ):
        results = dict(zip(targets, scorer(Task(variant, sources, targets, {}, name)), strict=True))
        map_and_rank1 = {key: (result["map"], result["rank1"]) for key, result in results.items()}
        map_and_rank1["Mean"] = tuple(
            sum(map_and_rank1[key][index] for key in SMALL_TARGETS) / len(SMALL_TARGETS) for index in range(2)
        )
        print(
            f"{variant.label}:",
            ", ".join("{} {:.1f} / {:.1f}".format(key, *metrics) for key, metrics in map_and_rank1.items()),
        )
        scores[variant.label] = map_and_rank1
    return {"training": training, "scores": scores}


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", action="append", choices=RUNS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--unlabelled", type=Path, nargs="+", default=[], help="more crops, for the students")
    parser.add_argument("--clothing", type=Path, nargs="+", help="from clothing_labels.py, for the students' probes")
    parser.add_argument("--models", type=Path, default=BUNDLED_DIRECTORY, help="as train_family.py writes them")
    options = parser.parse_args(arguments)
    if not options.clothing and any(RUNS[name].teacher for name in options.only or RUNS):
        parser.error("the students need --clothing; pass it, or select the papers' runs with --only")
    return options


def main() -> None:
    options = parse_options()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("reidmix").setLevel(logging.INFO)
    datasets = read_benchmarks(options.datasets)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.only or RUNS:
        if (result_file := options.out / f"{name}.json").exists():
            continue
        model = train_run(name, datasets, options)
        if RUNS[name].teacher:
            sources = [datasets[key].path for key in SOURCES]
            previous_model = options.models / f"{name}.safetensors"
            package_model(
                name, model, model := options.out / previous_model.name, previous_model, sources, options.clothing
            )
        write_text_atomically(result_file, json.dumps(score_run(name, model, datasets), indent=1) + "\n")


if __name__ == "__main__":
    main()
