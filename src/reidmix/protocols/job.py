"""The protocol job: runs the training and scoring that a table requires."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from reidmix import outputs
from reidmix.distributed import get_world
from reidmix.errors import InputError
from reidmix.files import Paths, StrPath
from reidmix.jobs.train import train
from reidmix.progress import log
from reidmix.protocols import published
from reidmix.protocols.results import Cell, Results
from reidmix.protocols.scoring import RunScorer, TargetScores
from reidmix.protocols.tasks import Task, list_tasks
from reidmix.settings import flatten_settings


def protocol(
    name: str,
    data: StrPath,
    out: StrPath,
    *,
    method: str | None = None,
    ablation: str | None = None,
    recipe: StrPath = "paper",
    settings: Mapping[str, Any] | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    seeds: int = 1,
    validate: Paths = (),
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
) -> Results:
    """Train and score a protocol on the datasets below `data`, and write its table to `out` as Markdown and JSON.

    Repeating the call resumes, and tables written to one `out` share runs. `minutes` and `steps` apply to each run.
    `validate` lists additional datasets to score, excluded from the mean, so that settings are never tuned on a target.
    """
    out, changes = Path(out), dict(flatten_settings(settings or {}))
    if seeds < 1:
        raise InputError(f"seeds must be at least 1, not {seeds}")
    stem = "-".join(filter(None, (name, method, ablation)))
    table_paths = [out / f"{stem}.json", out / f"{stem}.md"]
    for table_path in table_paths if get_world().is_main else ():
        outputs.check_replaceable(table_path, overwrite)
    tasks = list_tasks(name, method, ablation, Path(data), out, recipe, changes, validate)
    train_run = partial(train, recipe=recipe, minutes=minutes, steps=steps, device=device, precision=precision)
    published_scores = published.get_published_scores(name, ablation)
    scores_by_task: dict[tuple[int, int], TargetScores] = {}  # keyed by (task number, seed)
    cells: list[Cell] = []
    for task_number, task in enumerate(tasks, 1):
        log.info("Row %d of %d: %s, for %s", task_number, len(tasks), task.variant.label, ", ".join(task.targets))
        row, sources = _create_cells(task, published_scores), [source.path for source in task.sources.values()]
        for seed in range(seeds):
            run_path = f"runs/{task.run_name}-seed{seed}"
            if (task_number, seed) not in scores_by_task:
                model = train_run(
                    sources, out / run_path, method=task.variant.method, settings=task.training_settings, seed=seed
                )
                scorer = RunScorer(model, device, precision)
                scores_by_task |= {
                    (other_number, seed): scorer(other_task)
                    for other_number, other_task in enumerate(tasks, 1)
                    if other_task.run_name == task.run_name
                }
            for cell, scores in zip(row, scores_by_task[task_number, seed], strict=True):
                cell.seeds.append(scores | {"seed": seed, "run": run_path})
        cells += row

    results = Results(name, ablation, cells, _build_notes(cells, recipe, changes, bool(published_scores)))
    if get_world().is_main:
        texts = [json.dumps(results.as_dict(), indent=1) + "\n", results.to_markdown()]
        outputs.write_files(dict(zip(table_paths, texts, strict=True)), overwrite, private=False)
    return results


def _create_cells(task: Task, published_scores: Mapping[tuple[str, str], published.PublishedScores]) -> list[Cell]:
    label, sources = task.variant.label, task.sources.values()
    return [
        Cell(
            variant=label,
            target=key,
            sources=[source.name for source in sources],
            published=published_scores.get((label, key))
            if all(map(published.matches_published_dataset, (*sources, target)))
            else None,
            is_validation=task.is_validation,
        )
        for key, target in task.targets.items()
    ]


def _build_notes(
    cells: Sequence[Cell], recipe: StrPath, changes: Mapping[str, Any], has_published_scores: bool
) -> list[str]:
    variant_scores = [(cell.variant, scores) for cell in cells for scores in cell.seeds]
    variants_by_rule: dict[str, dict[str, None]] = {}
    for variant, scores in variant_scores:
        rule = f"{scores['name']}: {scores['rule']}; {scores['skipped']} queries skipped"
        variants_by_rule.setdefault(rule, {})[variant] = None
    has_multiple_variants = len({variant for variant, _ in variant_scores}) > 1
    notes = [
        f"{rule} ({', '.join(variants)})." if has_multiple_variants else f"{rule}."
        for rule, variants in variants_by_rule.items()
    ]
    if any(scores["changes"] for _, scores in variant_scores):
        step_counts = ", ".join(f"{steps:,}" for steps in sorted({scores["steps"] for _, scores in variant_scores}))
        notes.append(f"The schedule is not the paper's: runs took {step_counts} steps.")
    if changes or recipe != "paper":
        notes.append(f"Recipe: {', '.join([str(recipe), *(f'{key}={value}' for key, value in changes.items())])}.")
    if has_published_scores and not all(cell.published or cell.is_validation for cell in cells):
        notes.append("Published scores are omitted where the data differ from the paper's.")
    return notes
