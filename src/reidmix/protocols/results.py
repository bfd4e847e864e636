"""The results of a protocol, as JSON and as a Markdown table."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import mean, stdev
from typing import Any

from reidmix.protocols.published import PublishedScores


@dataclass
class Cell:
    """One variant on one target."""

    variant: str
    target: str
    sources: list[str]
    published: PublishedScores | None  # mAP and Rank-1, if the paper measured this on the same data
    seeds: list[dict[str, Any]] = field(default_factory=list)  # as `evaluate --json`, with seed, run and steps
    is_validation: bool = False  # if true, excluded from the mean


@dataclass(frozen=True)
class Results:
    protocol: str
    ablation: str | None
    cells: list[Cell]
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_markdown(self) -> str:
        cells_by_column: dict[str, list[Cell]] = {}
        for cell in sorted(self.cells, key=lambda cell: cell.is_validation):
            cells_by_column.setdefault(_escape_markdown(cell.target) + " (validation)" * cell.is_validation, []).append(
                cell
            )
        columns, target_cells = list(cells_by_column.items()), [cell for cell in self.cells if not cell.is_validation]
        if (target_count := len({cell.target for cell in target_cells})) > 1:
            columns.insert(target_count, ("Mean", target_cells))
        rows = [["Model", *(title for title, _ in columns)], ["---", *["--:"] * len(columns)]]
        for variant in dict.fromkeys(cell.variant for cell in self.cells):
            row = [_select_variant_cells(cells, variant) for _, cells in columns]
            rows.append([_escape_markdown(variant), *(_format_scores(cells) if cells else "" for cells in row)])
            if any(published_scores := [cells[0].published if len(cells) == 1 else None for cells in row]):
                published_texts = [
                    " / ".join(f"{value:.1f}" for value in metrics or () if value is not None)
                    for metrics in published_scores
                ]
                rows.append([f"{_escape_markdown(variant)}, as published", *published_texts])
        seed_count = len(self.cells[0].seeds)
        legend = "mAP / Rank-1, in percent" + (
            f"; mean ± standard deviation of {seed_count} seeds." if seed_count > 1 else "."
        )
        title = ", ".join(filter(None, (self.protocol, self.ablation)))
        table = ["| " + " | ".join(row) + " |" for row in rows]
        return "\n".join(
            [f"# {title}", "", legend, "", *table, "", *(f"- {_escape_markdown(note)}" for note in self.notes), ""]
        )


def _select_variant_cells(column: Sequence[Cell], variant: str) -> list[Cell]:
    """Return the cells of `variant` in `column`, or an empty list if it lacks any target of the column."""
    variant_cells = [cell for cell in column if cell.variant == variant]
    return variant_cells if {cell.target for cell in variant_cells} == {cell.target for cell in column} else []


def _format_scores(cells: Sequence[Cell]) -> str:
    """Format the mean over `cells`, with its standard deviation over seeds."""
    parts = []
    for key in ("map", "rank1"):
        seed_means = [
            mean(scores[key] for scores in seed_scores)
            for seed_scores in zip(*(cell.seeds for cell in cells), strict=True)
        ]
        parts.append(f"{mean(seed_means):.1f}" + (f" ± {stdev(seed_means):.1f}" if len(seed_means) > 1 else ""))
    return " / ".join(parts)


def _escape_markdown(text: str) -> str:
    """Escape Markdown syntax in `text`, and collapse whitespace."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))
