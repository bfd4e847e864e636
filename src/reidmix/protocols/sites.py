"""Discovery of a protocol's datasets under a root directory."""

from collections.abc import Collection
from pathlib import Path

from reidmix.data.reading import find_benchmarks, read_datasets
from reidmix.data.records import Dataset
from reidmix.errors import InputError, format_truncated_list
from reidmix.media.listing import list_subdirectories
from reidmix.protocols.definitions import DUKEMTMC
from reidmix.protocols.published import matches_published_dataset


def find_benchmark_datasets(root: Path, names: Collection[str]) -> dict[str, Dataset]:
    """Return the benchmarks in `names`, detected by their layouts. The InputError lists all missing benchmarks."""
    copies: dict[str, list[Dataset]] = {}
    read_errors = []
    for directory in list_subdirectories(root):
        for path, read_benchmark in find_benchmarks(directory).items():
            try:
                dataset = read_benchmark(path)
                copies.setdefault(dataset.benchmark, []).append(dataset)
            except InputError as error:  # reported only if a required benchmark is missing
                read_errors.append(str(error))
    if missing := [name for name in names if name not in copies]:
        lines = [f"{root}: this protocol needs {', '.join(missing)}, not found in this directory", *read_errors]
        if DUKEMTMC in missing:
            lines.append(f"{DUKEMTMC} was withdrawn by its authors; three-source and MoDA's protocols do not use it")
        raise InputError("\n".join(lines))
    datasets = {}
    for name in names:
        candidates = [dataset for dataset in copies[name] if matches_published_dataset(dataset)] or copies[name]
        if len(candidates) > 1:
            paths = format_truncated_list([candidate.path for candidate in candidates])
            raise InputError(f"{root}: contains several copies of {name} ({paths}); keep one")
        datasets[name] = candidates[0]
    return datasets


def find_user_sites(root: Path, output_directory: Path) -> dict[str, Dataset]:
    """Return one site per CSV file in `root`, or one per subdirectory if there is no CSV file."""
    manifests = sorted(
        path for path in root.iterdir() if path.suffix.lower() == ".csv" and not path.name.startswith(".")
    )
    paths = manifests or [
        directory
        for directory in list_subdirectories(root)
        if not output_directory.resolve().is_relative_to(directory.resolve())
    ]
    if len(paths) < 2:
        raise InputError(f"{root}: leave-one-out needs two or more sites, each a subdirectory or CSV file")
    return {dataset.name: dataset for dataset in read_datasets(paths)}
