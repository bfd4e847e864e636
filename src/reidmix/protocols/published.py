"""The scores published in the papers, and a check that a dataset matches the one they were measured on."""

from collections.abc import Sequence

from reidmix.data.records import Dataset
from reidmix.protocols.definitions import (
    ABLATIONS,
    CUHK02,
    CUHK03,
    CUHK_SYSU,
    DUKEMTMC,
    MARKET1501,
    MSMT17,
    SMALL_TARGETS,
)

PublishedScores = tuple[float, float | None]  # mAP, Rank-1

# Image counts as returned by the dataset readers. CUHK03's is for the labeled boxes, which both papers use.
_IMAGE_COUNTS = {MARKET1501: 32217, MSMT17: 126441, DUKEMTMC: 36411, CUHK02: 7264, CUHK03: 14096, CUHK_SYSU: 34574}
_IMAGE_COUNTS |= dict(zip(SMALL_TARGETS, (1134, 1275, 1264, 476), strict=True))


def _build_table(targets: Sequence[str], rows: dict[str, Sequence[float]]) -> dict[tuple[str, str], PublishedScores]:
    """Index `rows` by (label, target). A row has mAP and Rank-1 for each of `targets`, or only mAP."""
    table: dict[tuple[str, str], PublishedScores] = {}
    for label, values in rows.items():
        has_rank1 = len(values) == 2 * len(targets)
        for index, target in enumerate(targets):
            table[label, target] = (values[2 * index], values[2 * index + 1]) if has_rank1 else (values[index], None)
    return table


_RAMOE_2 = (66.8, 56.9, 53.9, 43.4, 72.2, 63.4, 92.3, 88.4)
TABLES = {
    "moda-1": _build_table(SMALL_TARGETS, {"MoDA": (71.2, 61.6, 52.3, 49.9, 73.4, 65.4, 87.0, 82.7)}),
    "moda-2": _build_table((CUHK03, MSMT17, MARKET1501), {"MoDA": (35.0, 34.1, 20.5, 50.0, 58.1, 81.0)}),
    "moda-3": _build_table((CUHK03, MSMT17, MARKET1501), {"MoDA": (37.7, 38.1, 23.7, 51.5, 65.0, 84.4)}),
    "moda-table-3": _build_table(
        [CUHK03],
        {
            "Concatenated, no global adapter": (28.6, 28.6),
            "Concatenated, no experts": (29.2, 28.9),
            "Concatenated, no voting": (28.9, 29.0),
            "Concatenated": (29.6, 29.8),
            "No global adapter": (31.8, 31.9),
            "No experts": (31.9, 31.9),
            "No voting": (30.7, 32.1),
            "MoDA": (33.6, 34.1),
        },
    ),
    "moda-table-7": _build_table(
        [CUHK03],
        {
            "Voting from block 1": (31.2, 32.6),
            "Voting from block 4": (33.6, 34.1),
            "Voting from block 6": (32.2, 32.9),
            "Voting from block 10": (30.8, 31.8),
            "Voting from block 12": (30.8, 32.0),
        },
    ),
    "moda-table-8": _build_table(
        [MSMT17],
        {
            "No consistency loss": (19.3, 48.8),
            "Triplet loss on the mixture": (18.8, 45.3),
            "ID loss, tuned head": (20.6, 50.3),
            "ID loss, frozen head": (20.1, 49.2),
            "MoDA": (20.5, 50.0),
        },
    ),
    "ramoe-1": _build_table(
        SMALL_TARGETS,
        {
            "Baseline": (60.4, 47.3, 49.0, 39.4, 58.0, 49.2, 84.0, 77.3),
            "RaMoE": (67.3, 57.7, 54.2, 46.8, 64.6, 56.6, 90.2, 85.0),
        },
    ),
    "ramoe-2": _build_table(
        SMALL_TARGETS, {"Baseline": (58.9, 47.2, 47.7, 38.1, 63.8, 54.7, 89.2, 84.2), "RaMoE": _RAMOE_2}
    ),
    "ramoe-3": _build_table(
        (MARKET1501, DUKEMTMC, CUHK03, MSMT17),
        {
            "Baseline": (49.9, 75.4, 49.4, 65.8, 32.6, 32.9, 9.9, 24.5),
            "RaMoE": (56.5, 82.0, 56.9, 73.6, 35.5, 36.6, 13.5, 34.1),
        },
    ),
    "ramoe-table-4": _build_table(
        SMALL_TARGETS,
        {
            f"Expert {MARKET1501}": (62.2, 53.4, 50.4, 39.8, 66.1, 56.9, 87.9, 82.7),
            f"Expert {DUKEMTMC}": (61.6, 51.6, 48.4, 38.5, 67.0, 57.5, 90.3, 85.5),
            f"Expert {CUHK03}": (62.5, 53.7, 51.0, 41.4, 68.5, 59.7, 88.7, 84.0),
            f"Expert {MSMT17}": (63.6, 54.9, 49.9, 40.0, 66.9, 57.3, 89.0, 84.5),
            "Ensemble": (65.1, 56.1, 52.3, 42.2, 70.6, 61.6, 91.4, 86.7),
            "No decorrelation": (66.0, 55.6, 53.2, 42.9, 71.3, 62.8, 91.2, 87.0),
            "RaMoE": _RAMOE_2,
        },
    ),
    "ramoe-table-5": _build_table(
        ["GRID"],
        {
            "Softmax, concatenated": (53.9, 43.4),
            "Sigmoid, concatenated": (53.7, 43.3),
            "Softmax, summed": (52.3, 41.2),
            "Sigmoid, summed": (51.9, 40.9),
        },
    ),
    "ramoe-table-6": _build_table(
        (MARKET1501, DUKEMTMC, CUHK03, MSMT17),
        {
            "Single-source baseline": (81.8, 71.6, 62.0, 46.6),
            "Baseline": (82.6, 74.4, 64.3, 48.0),
            "RaMoE": (83.8, 74.6, 65.6, 49.1),
        },
    ),
    "ramoe-table-7": _build_table(
        (MARKET1501, DUKEMTMC, CUHK03, MSMT17),
        {"Relevance from all images": (56.5, 56.9, 35.5, 13.5), "Relevance from the gallery": (56.3, 56.8, 35.4, 13.5)},
    ),
}


def get_published_scores(protocol: str, ablation: str | None) -> dict[tuple[str, str], PublishedScores]:
    """Return the published scores by (row label, target). An ablation has scores only on its `paper_protocol`."""
    if ablation:
        return TABLES[ablation] if ABLATIONS[ablation].paper_protocol == protocol else {}
    return TABLES.get(protocol, {})


def matches_published_dataset(dataset: Dataset) -> bool:
    return len(dataset.samples) == _IMAGE_COUNTS.get(dataset.benchmark)
