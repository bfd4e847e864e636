"""Expansion of a protocol name and a table name into training and scoring tasks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reidmix.data import audit
from reidmix.data.reading import read_datasets
from reidmix.data.records import Dataset
from reidmix.errors import InputError, format_suggestion
from reidmix.files import Paths, StrPath
from reidmix.media.images import hash_to_int64
from reidmix.methods.recipes import PAPER_RECIPES, resolve_recipe
from reidmix.protocols import definitions, sites
from reidmix.protocols.definitions import Ablation, Experiment, Protocol, Variant
from reidmix.settings import flatten_settings


@dataclass(frozen=True)
class Task:
    """One row of the table, on one experiment."""

    variant: Variant
    sources: Mapping[str, Dataset]
    targets: Mapping[str, Dataset]
    training_settings: Mapping[str, Any]
    run_name: str  # directory name prefix of its runs, derived from the distinguishing settings
    is_validation: bool = False  # its targets are validation datasets


def list_tasks(
    name: str,
    method: str | None,
    ablation: str | None,
    root: Path,
    output_directory: Path,
    recipe: StrPath,
    changes: Mapping[str, Any],
    validate: Paths,
) -> list[Task]:
    """Return all tasks. Their settings and data are validated here, so that errors are raised before any training."""
    _validate_names(name, method, ablation)
    if not root.is_dir():
        raise InputError(f"{root}: no such directory")
    user_sites = sites.find_user_sites(root, output_directory) if name == definitions.LEAVE_ONE_OUT else {}
    protocol = definitions.PROTOCOLS.get(name) or Protocol(
        "", "all", definitions.build_leave_one_out_experiments([*user_sites], [*user_sites])
    )
    table = (
        definitions.ABLATIONS[ablation] if ablation else definitions.MAIN_TABLES[method or protocol.method or "moda"]
    )
    protocol = _restrict_protocol(protocol, table, is_paper_protocol=table.paper_protocol == name)
    dataset_names = dict.fromkeys(
        key for experiment in protocol.experiments for key in (*experiment.sources, *experiment.targets)
    )
    datasets = user_sites or sites.find_benchmark_datasets(root, dataset_names)
    if table.on_sources:
        if not (test_names := [key for key in dataset_names if datasets[key].has_splits and datasets[key].trials]):
            raise InputError(f"{root}: {ablation} scores the sources' test splits, and none has one")
        protocol = replace(protocol, experiments=[Experiment([*dataset_names], test_names)])
    tasks = [
        task
        for variant in table.variants
        for task in _create_variant_tasks(variant, protocol, datasets, recipe, changes)
    ]
    if validation := _read_validation(validate, datasets):
        tasks += [replace(task, targets=validation, is_validation=True) for task in tasks]
    _audit_datasets(tasks, {**datasets, **validation})
    return tasks


def _read_validation(paths: Paths, protocol_datasets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    validation = {dataset.name: dataset.to_validation_dataset() for dataset in read_datasets(paths)}
    for name, dataset in validation.items():
        if name in protocol_datasets or dataset.benchmark in protocol_datasets:
            raise InputError(f"{dataset.path}: the protocol has {name} as a source or target; validate on other data")
    return validation


def _validate_names(name: str, method: str | None, ablation: str | None) -> None:
    for kind, value, choices in (
        ("protocol", name, [*definitions.PROTOCOLS, definitions.LEAVE_ONE_OUT]),
        ("ablation", ablation, definitions.ABLATIONS),
        ("method", method, PAPER_RECIPES),
    ):
        if value is not None and value not in choices:
            raise InputError(f"unknown {kind} {value!r}; {format_suggestion(value, choices)}")
    if method and ablation:
        raise InputError("an ablation table defines its own methods; specify either method or ablation")


def _restrict_protocol(protocol: Protocol, table: Ablation, is_paper_protocol: bool) -> Protocol:
    """Restrict `protocol` to the experiments and targets that `table` uses."""
    if table.on_sources:
        return replace(
            protocol,
            images="train",
            experiments=[Experiment(experiment.sources, ()) for experiment in protocol.experiments],
        )
    if is_paper_protocol and table.targets:
        experiments = [
            Experiment(experiment.sources, table.targets)
            for experiment in protocol.experiments
            if table.targets[0] in experiment.targets
        ]
        return replace(protocol, experiments=experiments)
    return protocol


def _create_variant_tasks(
    variant: Variant, protocol: Protocol, datasets: Mapping[str, Dataset], recipe: StrPath, changes: Mapping[str, Any]
) -> Iterator[Task]:
    fixed_settings = {"data.images": protocol.images, **variant.training_settings}
    if conflicting_keys := [key for key in changes if key in fixed_settings]:
        raise InputError(f"{conflicting_keys[0]} cannot be set: this table fixes its value")
    settings = {**changes, **fixed_settings}
    base_settings, resolved = (
        dict(flatten_settings(resolve_recipe(recipe, variant.method, overrides).model_dump()))
        for overrides in (changes, settings)
    )
    name_parts = [f"{key}={resolved[key]}" for key in variant.training_settings if resolved[key] != base_settings[key]]
    experiments = protocol.experiments
    if variant.single_source:
        experiments = [Experiment([target], [target]) for experiment in experiments for target in experiment.targets]
    for experiment in experiments:
        sources, targets = ({key: datasets[key] for key in keys} for keys in (experiment.sources, experiment.targets))
        title = "-".join([variant.method, *name_parts, protocol.images, "+".join(sorted(sources))])
        run_name = re.sub(r"[^\w.=+-]+", "_", title)[:100] + f"-{hash_to_int64(ascii(title).encode()) % 2**16:04x}"
        yield from (Task(row, sources, targets, settings, run_name) for row in expand_variant(variant, sources))


def expand_variant(variant: Variant, sources: Mapping[str, Dataset]) -> list[Variant]:
    """Return the table rows of `variant`: one for each of `sources` if `each_expert` is set."""
    if not variant.each_expert:
        return [variant]
    return [
        Variant(f"Expert {key}", variant.method, scoring_settings={"model.expert": dataset.name})
        for key, dataset in sources.items()
    ]


def _audit_datasets(tasks: Sequence[Task], datasets: Mapping[str, Dataset]) -> None:
    fingerprints, findings = audit.scan_images(
        sample.path for dataset in datasets.values() for sample in dataset.samples
    )
    for target_name in dict.fromkeys(key for task in tasks for key in task.targets):
        findings += audit.check_test_samples(datasets[target_name], fingerprints)
    for keys in dict.fromkeys(
        (source_name, target_name)
        for task in tasks
        for source_name in task.sources
        for target_name in task.targets
        if source_name != target_name
    ):
        source, target_dataset = (datasets[key] for key in keys)
        findings += audit.check_dataset_overlap(
            source, source.samples, target_dataset, target_dataset.test_samples, fingerprints
        )
    findings.raise_on_errors()
