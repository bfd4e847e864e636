"""Reader for CSV manifests with a `path` column, and optionally `person`, `camera`, `split` and `time`."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from reidmix.data.records import SPLIT_NAMES, Dataset, Sample, build_dataset
from reidmix.errors import InputError, format_suggestion
from reidmix.media.tables import open_table
from reidmix.media.times import parse_time

COLUMNS = ("path", "person", "camera", "split", "time")
MAX_BYTES = 2**29  # about five million rows


def read_manifest(path: Path) -> Dataset:
    """Read a labelled dataset. The `person` column is required."""
    return build_dataset(path.stem, path, _read_splits(path, ("path", "person"), ("camera", "split")))


def read_image_list(path: Path) -> list[Sample]:
    """Read the samples without splits. Every cell except `path` may be empty."""
    splits = _read_splits(path, ("path",), ())
    return list(dict.fromkeys(sample for split in sorted(splits) for sample in splits[split]))


def _read_splits(
    path: Path, required_columns: Sequence[str], all_or_none_columns: Sequence[str]
) -> dict[str, list[Sample]]:
    if not (rows := list(read_rows(path, required_columns))):
        raise InputError(f"{path}: has a header but no rows")
    mandatory_columns = [
        *required_columns,
        *(column for column in all_or_none_columns if any(row.get(column) for _, row in rows)),
    ]
    is_labelled = "person" in required_columns
    splits: dict[str, set[Sample]] = defaultdict(set)
    spellings: dict[tuple[str, str], str] = {}
    sample_by_path: dict[Path, Sample] = {}
    for line, row in rows:
        location = f"{path}, line {line}"
        if empty_columns := [column for column in mandatory_columns if not row.get(column)]:
            raise InputError(f"{location}: {empty_columns[0]} is empty")
        person, camera, split = row.get("person", ""), row.get("camera", "").casefold(), row.get("split", "").lower()
        if is_labelled and person == "-1":
            raise InputError(f"{location}: person -1 usually marks an unlabelled image; remove such rows")
        for column, label in (("person", person), ("camera", camera)):
            if (other_spelling := spellings.setdefault((column, _normalize_label(label)), label)) != label:
                raise InputError(
                    f"{location}: {label!r} and {other_spelling!r} may be one {column}; unify or rename them"
                )
        if split and split not in SPLIT_NAMES:
            raise InputError(f"{location}: unknown split {split!r}; {format_suggestion(split, SPLIT_NAMES.values())}")
        try:
            if row.get("time") and not is_labelled:
                parse_time(row["time"])
        except InputError as error:
            raise InputError(f"{location}: {error}") from error
        image = resolve_image_path(path, row["path"])
        sample = Sample(image, person, camera, row.get("time", ""))
        if sample_by_path.setdefault(image, sample) != sample:
            raise InputError(f"{location}: {row['path']} is listed earlier with another person or camera")
        splits[SPLIT_NAMES.get(split, "")].add(sample)
    return {split: sorted(samples, key=lambda sample: sample.path.parts) for split, samples in splits.items()}


def resolve_image_path(manifest_path: Path, cell: str) -> Path:
    return Path(os.path.normpath(manifest_path.parent / cell.replace("\\", "/")))


def _normalize_label(label: str) -> str:
    """Return `label` without case, non-printable characters, leading zeros and a trailing `.0`."""
    printable = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label).casefold()))
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", printable)


def read_rows(path: Path, required_columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the cells by column name of each row after the header."""

    def normalize_cells(cells: list[str]) -> list[str]:
        return [cell.strip().lower() for cell in cells]

    with open_table(
        path, ",;\t|", lambda cells: set(required_columns) <= set(normalize_cells(cells)), MAX_BYTES
    ) as table:
        if not (header_row := next(table.rows, None)):
            optional = ", ".join(column for column in COLUMNS if column not in required_columns)
            raise InputError(
                f"{path}: no header row with the columns {' and '.join(required_columns)} (optional: {optional})"
            )
        _check_header(path, header := normalize_cells(header_row[1]), required_columns)
        for line, cells in table.rows:
            if len(cells) > len(header):
                raise InputError(f"{path}, line {line}: more cells than columns; quote any {table.separator!r}")
            if normalize_cells(cells) != header:
                yield line, dict(zip(header, map(str.strip, cells), strict=False))


def _check_header(path: Path, header: list[str], required_columns: Sequence[str]) -> None:
    for column in {*COLUMNS, *required_columns}:
        if header.count(column) > 1:
            raise InputError(f"{path}: two columns are named {column}")
    # Ignoring `cam_id` would silently disable the camera rule, and ignoring `splits` would train on the test rows.
    prefixes_by_column: dict[str, tuple[str, ...]] = {"camera": ("cam",), "split": ("split",)}
    if len(required_columns) == 1:  # times are read only from unlabelled lists
        prefixes_by_column["time"] = ("time", "date")
    for column, prefixes in prefixes_by_column.items():
        if column not in header and (similar_names := [name for name in header if name.startswith(prefixes)]):
            raise InputError(f"{path}: column {similar_names[0]!r} would be ignored; name it {column}, or remove it")
