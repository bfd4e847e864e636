"""The source and target datasets of each protocol, and the variants of each table in the papers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MARKET1501, MSMT17, DUKEMTMC = "Market-1501", "MSMT17", "DukeMTMC-reID"
CUHK01, CUHK02, CUHK03, CUHK_SYSU = "CUHK01", "CUHK02", "CUHK03", "CUHK-SYSU"
SMALL_TARGETS = ("PRID", "GRID", "VIPeR", "i-LIDS")
LEAVE_ONE_OUT = "leave-one-out"


@dataclass(frozen=True)
class Experiment:
    sources: Sequence[str]
    targets: Sequence[str]


@dataclass(frozen=True)
class Protocol:
    method: str  # the method of the protocol's paper; empty if it is not from a paper
    images: str  # the recipe's data.images
    experiments: Sequence[Experiment]


def build_leave_one_out_experiments(sites: Sequence[str], targets: Sequence[str]) -> list[Experiment]:
    return [Experiment([site for site in sites if site != target], [target]) for target in targets]


PROTOCOLS = {
    "moda-1": Protocol("moda", "all", [Experiment([MARKET1501, CUHK02, CUHK03, CUHK_SYSU], SMALL_TARGETS)]),
    "moda-2": Protocol(
        "moda",
        "train",
        build_leave_one_out_experiments([MARKET1501, MSMT17, CUHK_SYSU, CUHK03], [CUHK03, MSMT17, MARKET1501]),
    ),
    "moda-3": Protocol(
        "moda",
        "all",
        build_leave_one_out_experiments([MARKET1501, MSMT17, CUHK_SYSU, CUHK03], [CUHK03, MSMT17, MARKET1501]),
    ),
    "ramoe-1": Protocol("ramoe", "all", [Experiment([MARKET1501, DUKEMTMC, CUHK02, CUHK03, CUHK_SYSU], SMALL_TARGETS)]),
    "ramoe-2": Protocol("ramoe", "all", [Experiment([MARKET1501, DUKEMTMC, CUHK03, MSMT17], SMALL_TARGETS)]),
    "ramoe-3": Protocol(
        "ramoe",
        "all",
        build_leave_one_out_experiments([MARKET1501, DUKEMTMC, CUHK03, MSMT17], [MARKET1501, DUKEMTMC, CUHK03, MSMT17]),
    ),
    "three-source": Protocol("", "all", [Experiment([MARKET1501, CUHK03, CUHK01], SMALL_TARGETS)]),
}


@dataclass(frozen=True)
class Variant:
    """One row of a table. Rows with the same training settings share a run."""

    label: str
    method: str
    training_settings: Mapping[str, Any] = field(default_factory=dict)
    scoring_settings: Mapping[str, Any] = field(default_factory=dict)  # settings that need no new training
    each_expert: bool = False  # expands to one row per source
    single_source: bool = False  # trained, for each target, on that target's training split alone


@dataclass(frozen=True)
class Ablation:
    variants: Sequence[Variant]
    paper_protocol: str = ""  # the protocol on which the paper ran it
    targets: Sequence[str] = ()  # the targets used on that protocol; empty for all
    on_sources: bool = False  # train on the sources' training splits, and score their test splits


MODA, RAMOE, BASELINE = Variant("MoDA", "moda"), Variant("RaMoE", "ramoe"), Variant("Baseline", "baseline")
MAIN_TABLES = {"moda": Ablation([MODA]), "ramoe": Ablation([BASELINE, RAMOE]), "baseline": Ablation([BASELINE])}

_CONCAT, _IDENTITY_LOSS = {"model.mixing": "concat"}, {"loss.identity": 0.25}
_SIGMOID, _SUM = {"model.weighting": "sigmoid"}, {"model.mixing": "sum"}
ABLATIONS = {
    "moda-table-3": Ablation(
        [
            Variant("Concatenated, no global adapter", "moda", {"model.global_adapter": False}),
            Variant("Concatenated, no experts", "moda", {"model.experts": False}),
            Variant("Concatenated, no voting", "moda", _CONCAT | {"model.voting": False}),
            Variant("Concatenated", "moda", _CONCAT),
            Variant("No global adapter", "moda", {"model.global_adapter": False}),
            Variant("No experts", "moda", {"model.experts": False}),
            Variant("No voting", "moda", {"model.voting": False}),
            MODA,
        ],
        "moda-2",
        [CUHK03],
    ),
    "moda-table-7": Ablation(
        [Variant(f"Voting from block {block}", "moda", {"model.voting_start": block}) for block in (1, 4, 6, 10, 12)],
        "moda-2",
        [CUHK03],
    ),
    "moda-table-8": Ablation(
        [
            Variant("No consistency loss", "moda", {"loss.consistency": 0}),
            Variant("Triplet loss on the mixture", "moda", {"loss.mixed_triplet": 1}),
            Variant("ID loss, tuned head", "moda", _IDENTITY_LOSS),
            Variant("ID loss, frozen head", "moda", {**_IDENTITY_LOSS, "loss.identity_head": "frozen"}),
            MODA,
        ],
        "moda-2",
        [MSMT17],
    ),
    "moda-mixture": Ablation(
        [
            Variant("Expert", "moda", each_expert=True),
            Variant("Global adapter", "moda", scoring_settings={"model.inference": "global"}),
            Variant("Even votes", "moda", scoring_settings={"model.inference": "even"}),
            MODA,
        ]
    ),
    "ramoe-experts": Ablation(
        [
            Variant("Baseline, sampled by image", "baseline", {"data.sample_by": "image"}),
            BASELINE,
            Variant("Expert", "ramoe", each_expert=True),
            Variant("Ensemble", "ramoe", scoring_settings={"model.voting": False}),
            RAMOE,
        ]
    ),
    "ramoe-table-4": Ablation(
        [
            Variant("Expert", "ramoe", each_expert=True),
            Variant("Ensemble", "ramoe", scoring_settings={"model.voting": False}),
            Variant("No decorrelation", "ramoe", {"loss.decorrelation": 0}),
            RAMOE,
        ],
        "ramoe-2",
    ),
    "ramoe-table-5": Ablation(
        [
            Variant("Softmax, concatenated", "ramoe"),
            Variant("Sigmoid, concatenated", "ramoe", _SIGMOID),
            Variant("Softmax, summed", "ramoe", _SUM),
            Variant("Sigmoid, summed", "ramoe", _SIGMOID | _SUM),
        ],
        "ramoe-2",
        ["GRID"],
    ),
    "ramoe-table-6": Ablation(
        [Variant("Single-source baseline", "baseline", single_source=True), BASELINE, RAMOE], "ramoe-2", on_sources=True
    ),
    "ramoe-table-7": Ablation(
        [
            Variant("Relevance from all images", "ramoe", scoring_settings={"model.relevance": "all"}),
            Variant("Relevance from the gallery", "ramoe"),
        ],
        "ramoe-3",
    ),
}
