"""The evaluation report: a self-contained HTML page with embedded images."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reidmix.evaluation.details import BIN_EDGES, EvaluationDetails
from reidmix.evaluation.targets import METRICS, TargetScores
from reidmix.media.images import read_image
from reidmix.models.header import Header
from reidmix.reports.curves import escape_mathtext
from reidmix.reports.pages import encode_data_url, render_template

_THUMBNAIL_SIZE = (64, 128)  # width, height
_CMC_RANKS = 20


def render_report(
    header: Header, scores: Sequence[TargetScores], mean: Mapping[str, float], details: Sequence[EvaluationDetails]
) -> str:
    targets = list(zip(scores, details, strict=True))
    weights = [weight for detail in details for row in detail.weights.values() for weight in row]
    context = {"header": header, "metrics": METRICS, "targets": targets, "mean": mean, "weights": weights}
    return render_template(
        "evaluation.html",
        {"thumbnail": _render_thumbnail, "histogram": _plot_histogram},
        cmc=_plot_cmc(scores),
        **context,
    )


def _render_thumbnail(path: Path) -> str:
    read_image(path).resize(_THUMBNAIL_SIZE).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return encode_data_url(buffer.getvalue())


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(6.4, 3), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _encode_plot(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    return encode_data_url(buffer.getvalue(), "png")


def _plot_cmc(scores: Sequence[TargetScores]) -> str:
    axes = _create_axes("rank", "queries with a match (%)")
    lines = [axes.plot(range(1, _CMC_RANKS + 1), target.cmc[:_CMC_RANKS], marker=".")[0] for target in scores]
    axes.set(xticks=[1, *range(5, _CMC_RANKS + 1, 5)], ylim=(0, 102))
    axes.legend(lines, [escape_mathtext(target.name) for target in scores], loc="lower right", frameon=False)
    return _encode_plot(axes)


def _plot_histogram(details: EvaluationDetails) -> str:
    axes, nonempty_bins = (
        _create_axes("cosine similarity", "share of pairs (%)"),
        np.flatnonzero(details.positive_counts + details.negative_counts),
    )
    bin_stride = -(-(nonempty_bins[-1] + 1 - nonempty_bins[0]) // 40)  # merge into about 40 bins
    starts = np.arange(nonempty_bins[0], nonempty_bins[-1] + 1, bin_stride)
    edges = BIN_EDGES[[*starts, nonempty_bins[-1] + 1]]
    for counts, label, colour in (
        (details.negative_counts, "other people", "C1"),
        (details.positive_counts, "the same person", "C0"),
    ):
        percentages = 100 * np.add.reduceat(counts, starts) / max(1, counts.sum())
        axes.stairs(percentages, edges, fill=True, alpha=0.6, color=colour, label=label)
    axes.legend(frameon=False)
    return _encode_plot(axes)
