"""Reads and writes delimited text tables. Reading accepts several separators, a preamble and empty rows."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from reidmix.errors import InputError

Row = tuple[int, list[str]]  # line number, and cells without trailing empty ones
_MAX_PREAMBLE_ROWS = 20


class Table(NamedTuple):
    preamble: list[list[str]]  # the rows before the first one that satisfies `is_first_row`
    rows: Iterator[Row]  # that row and all later rows; empty if no row satisfies it
    separator: str


@contextmanager
def open_table(
    path: Path, separators: str, is_first_row: Callable[[list[str]], bool], max_bytes: int
) -> Iterator[Table]:
    """Open `path` for streaming, with the one of `separators` for which a row satisfies `is_first_row` earliest."""
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes >> 20:,} MB for such a table")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            first_line_by_separator = {}
            for separator in separators:
                with suppress(csv.Error):
                    head = islice(_read_rows(file, separator), _MAX_PREAMBLE_ROWS + 1)
                    if line_number := next((line_number for line_number, cells in head if is_first_row(cells)), None):
                        first_line_by_separator[separator] = line_number
            if not first_line_by_separator:
                yield Table([], iter(()), separators[0])
                return
            separator = min(first_line_by_separator, key=first_line_by_separator.__getitem__)
            rows, preamble = _read_rows(file, separator), []
            while (row := next(rows))[0] < first_line_by_separator[separator]:
                preamble.append(row[1])
            yield Table(preamble, chain([row], rows), separator)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save a table as 'CSV UTF-8'") from error
    except csv.Error as error:
        raise InputError(f"{path}: not readable as CSV: {error}") from error


def _read_rows(file: TextIO, separator: str) -> Iterator[Row]:
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield reader.line_num, cells


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format `header` and `rows` as CSV. Cells that start like a spreadsheet formula get a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str | Path) and str(cell).lstrip(" ").startswith(
            ("=", "+", "-", "@", "\t", "\r", "\n")
        )
        return f"'{cell}" if is_formula else cell

    csv.writer(buffer := io.StringIO()).writerows([header, *(map(escape_formula, row) for row in rows)])
    return buffer.getvalue()
