"""Text output of results on stdout."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from reidmix.evaluation.targets import TargetScores
    from reidmix.jobs.check import CheckResult
    from reidmix.jobs.demo import DemoResult
    from reidmix.jobs.evaluate import Evaluation
    from reidmix.jobs.export import ModelExportResult
    from reidmix.jobs.fit_probes import FittedProbes
    from reidmix.matching.thresholds import Thresholds


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column_index, title in enumerate(header):
        table.add_column(title, justify="right" if column_index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 10_000  # do not wrap rows in a file or pipe
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def _print_scores(
    title: str, scores: dict[str, TargetScores], means: dict[str, dict[str, float]] | None = None
) -> None:
    from reidmix.evaluation.targets import METRICS  # imports torch, which `check` does not need

    rows = [
        [name, *(f"{getattr(target, key):.1f}" for key in METRICS), f"{target.queries:,}", f"{target.skipped:,}"]
        for name, target in scores.items()
    ]
    rows += [[name, *(f"{mean[key]:.1f}" for key in METRICS)] for name, mean in (means or {}).items()]
    print_table([title, *METRICS.values(), "Queries", "Skipped"], rows)


def print_adaptation(weights: dict[str, float], thresholds: Thresholds | None) -> None:
    if weights:
        print_table(["Source", "Weight"], [[name, f"{weight:.3f}"] for name, weight in weights.items()])
    if thresholds:
        gallery_sizes = (1, 100, 10_000, 1_000_000)
        print(f"Thresholds for {100 * thresholds.false_matches:g}% false matches, by the size of the gallery\n")
        rows = [
            [
                f"{pairing}, {vector_type}",
                *(f"{thresholds.compute_threshold(pairing, size, strength):.3f}" for size in gallery_sizes),
            ]
            for pairing in thresholds.raw
            for strength, vector_type in enumerate(("raw", "calibrated"))
        ]
        print_table(["Between", *(f"{size:,}" for size in gallery_sizes)], rows)


def print_probes(result: FittedProbes) -> None:
    print_table(["Probe", "Images"], [[name, f"{count:,}"] for name, count in result.positive_counts.items()])
    if result.scores:
        print()
        rows = [
            [name, *(f"{mean:.1f} over {count}" if count else "" for mean, count in (scores[:2], scores[2:]))]
            for name, scores in result.scores.items()
        ]
        print_table(["Validation", "Mean AP, one term", "Two colours"], rows)


def print_evaluations(evaluations_by_model: dict[str, Evaluation]) -> None:
    """Print one row per target and model, then the means and the scoring rules."""
    has_multiple_models = len(evaluations_by_model) > 1
    rows = {
        f"{target.name}, {model}" if has_multiple_models else target.name: target
        for targets in zip(*(evaluation.targets for evaluation in evaluations_by_model.values()), strict=True)
        for model, target in zip(evaluations_by_model, targets, strict=True)
    }
    means = {
        f"Mean, {model}" if has_multiple_models else "Mean": evaluation.mean
        for model, evaluation in evaluations_by_model.items()
    }
    _print_scores("Target", rows, means if len(rows) > len(means) else {})
    print()
    for line in dict.fromkeys(f"{target.name}: {target.rule}" for target in rows.values()):
        print(line)


def print_demo(demo: DemoResult) -> None:
    print(f"Synthetic data: the site {demo.after.name}, which training never saw ({demo.after.rule})\n")
    _print_scores(
        "Model",
        {"CLIP, untrained": demo.before, "MoDA, trained now": demo.after, "Bundled, trained on photos": demo.bundled},
    )
    print(f"\nThe sites: {demo.contact_sheet_path}\nThe model: {demo.model_path}\n")


def print_export(export: ModelExportResult) -> None:
    print(f"{export.path}\n\nAgainst the model, on {export.image_count} images")
    print(f"  cosine: {export.mean_cosine:.5f} on average, {export.min_cosine:.5f} at the least")
    print(f"  nearest other image: the same for {export.nearest_neighbor_agreement:.0f}%")
    if export.map_scores:
        print()
        rows = [
            [name, f"{model_map:.1f}", f"{export_map:.1f}", f"{export_map - model_map:+.1f}"]
            for name, (model_map, export_map) in export.map_scores.items()
        ]
        print_table(["mAP", "Model", "Export", "Change"], rows)


def print_check_result(result: CheckResult) -> None:
    for dataset in result.datasets:
        print(f"{dataset['name']} ({dataset['path']})\nScored as: {dataset['rule']}\n")
        rows = [[split, *(f"{count:,}" for count in counts.values())] for split, counts in dataset["counts"].items()]
        print_table(["Split", "Images", "People", "Cameras", "Distractors"], rows)
        print()
    for severity, messages in (("warning", result.warnings), ("error", result.errors)):
        for message in messages:
            print(f"{severity}: {message}")
    if not result.errors:
        print("No errors.")
