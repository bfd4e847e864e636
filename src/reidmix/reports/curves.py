"""Plots of a run's training curves."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

_MAX_POINTS = 150  # longer curves are downsampled by averaging
_SEPARATE_PANEL_METRICS = ("rate", "gradient", "vote_entropy")


def escape_mathtext(name: str) -> str:
    """Escape `$` in `name`, so that matplotlib does not parse it as mathtext."""
    return name.replace("$", r"\$")


def draw_curves(rows: Iterable[Mapping[str, Any]], file: BinaryIO) -> None:
    from matplotlib.figure import Figure  # slow to import

    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name, value in row.items():
            if name not in ("stage", "step", "loss", "skipped"):
                panel_name = (
                    name if name in _SEPARATE_PANEL_METRICS else "%" if row["stage"] == "validation" else "losses"
                )
                panels[f"{row['stage']}: {panel_name}"][name].append((row["step"], value))
    row_count = max(1, -(-len(panels) // 3))
    figure = Figure(figsize=(13, 3.2 * row_count), layout="constrained")
    for panel_number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, 3, panel_number, title=title, xlabel="step")
        for name, points in curves.items():
            means = np.array(
                [chunk.mean(0) for chunk in np.array_split(np.array(points), min(_MAX_POINTS, len(points)))]
            )
            axes.plot(*means.T, label=escape_mathtext(name), marker="." if len(means) < 20 else "", linewidth=1)
        if len(curves) > 1:
            axes.legend(fontsize=7)
    figure.savefig(file, format="png", dpi=90)
