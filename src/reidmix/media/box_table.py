"""Parses box file columns: MOTChallenge order, named by a header row, or YOLO labels with one file per frame."""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reidmix.errors import InputError
from reidmix.media.images import hash_to_int64
from reidmix.media.tables import open_table

MAX_BOX_FILE_BYTES = 2**30  # about 20 million boxes
COLUMNS_HINT = "expected frame, id, left, top, width, height"
UNTRACKED = -1
BOX_ROW_DTYPE = np.dtype(
    [("frame", "<i8"), ("track", "<i8"), ("box", "<f4", 4), ("confidence", "<f4"), ("visible", "<f4")]
)
BoxRows = NDArray[Any]  # of BOX_ROW_DTYPE; a box is left, top, width, height

_CHUNK_ROWS = 20_000  # maximum number of unparsed rows in memory
# The header names of each column, in lower case without punctuation, in order of priority.
_COLUMN_ALIASES = {
    "frame": "frame frameid frameno framenumber framenum frameindex frameidx",
    "track": "trackid trackerid track id objectid personid",
    "left": "bbleft bboxleft left x1 xmin bboxx1 xtl x bboxx",
    "top": "bbtop bboxtop top y1 ymin bboxy1 ytl y bboxy",
    "width": "bbwidth bboxwidth width w bboxw",
    "height": "bbheight bboxheight height h bboxh",
    "right": "bbright bboxright right x2 xmax bboxx2 xbr",
    "bottom": "bbbottom bboxbottom bottom y2 ymax bboxy2 ybr",
    "cx": "cx xc xcenter xcentre centerx centrex",
    "cy": "cy yc ycenter ycentre centery centrey",
    "confidence": "confidence conf score",
    "class": "classname label name class category classid cls categoryid classindex classidx objectclass objecttype",
    "visible": "visibility visible vis",
}
_MOT_ORDER = ("frame", "track", "left", "top", "width", "height", "confidence", "class", "visible")
_CLASS_COLUMN = _MOT_ORDER.index("class")
_BOX_FORMATS = (("left", "top", "right", "bottom"), ("cx", "cy", "width", "height"), ("left", "top", "width", "height"))


class BoxTable(NamedTuple):
    rows: BoxRows
    classes: NDArray[np.int32]  # for each row, an index into `labels`
    labels: list[str]  # the distinct class labels in the file; [""] without a class column
    in_mot_order: bool = False  # if True, the file may be MOTChallenge ground truth


def parse_track_id(text: str) -> int:
    """Parse a track id into an int64. An id that does not fit 63 bits, such as a UUID, is hashed."""
    text = text.strip()
    if text.lower() in ("", "none", "nan", "null"):
        return UNTRACKED
    with suppress(ArithmeticError):
        number = Decimal(text.replace(",", "."))
        if number != number.to_integral_value() or number < UNTRACKED:
            raise ValueError("a track id must be an integer >= 0, or -1 for an untracked box")
        if number < 2**63:
            return int(number)
    return hash_to_int64(text.encode()) % 10**15


def read_box_table(path: Path) -> BoxTable:
    """Read a delimited text file with one row per box."""
    with open_table(path, ";|\t, ", lambda cells: sum(map(_is_number, cells)) >= 5, MAX_BOX_FILE_BYTES) as table:
        header = table.preamble[-1] if table.preamble else []
        rows = (row for row in table.rows if row[1] != header)  # concatenated files repeat the header
        if not (chunk := list(islice(rows, _CHUNK_ROWS))):
            raise InputError(f"{path}: contains no boxes; {COLUMNS_HINT}")
        columns, cell_count_range = _resolve_columns(path, header, [cells for _, cells in chunk])
        labels: dict[str, int] = {}
        parsed_chunks, classes = [], []
        while chunk:
            parsed_chunks.append(_parse_chunk(path, chunk, columns, cell_count_range))
            class_column = columns.get("class", cell_count_range.stop)
            names = (cells[class_column].strip() if class_column < len(cells) else "" for _, cells in chunk)
            classes.append(np.array([labels.setdefault(name, len(labels)) for name in names], np.int32))
            if len(labels) > _CHUNK_ROWS:
                raise InputError(f"{path}: column {class_column + 1} has too many distinct values to be a class")
            chunk = list(islice(rows, _CHUNK_ROWS))
    in_mot_order = [columns.get(name) for name in _MOT_ORDER] == list(range(len(_MOT_ORDER)))
    return BoxTable(np.concatenate(parsed_chunks), np.concatenate(classes), list(labels), in_mot_order)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*([-+]?[\d.,]+(e[-+]?\d+)?|nan|inf)\s*", cell, re.I))


def _resolve_columns(path: Path, header: list[str], sample_rows: list[list[str]]) -> tuple[dict[str, int], range]:
    """Return the index of each column by name, and the valid range of the number of cells per row."""
    names, cell_count = [re.sub(r"[\W_]", "", cell.lower()) for cell in header], len(sample_rows[0])
    if names[7:10] == ["x", "y", "z"]:  # MOTChallenge's world coordinates, not the box origin
        names[7:10] = ["", "", ""]
    named_columns = {}
    for column, aliases in _COLUMN_ALIASES.items():
        if indices := [names.index(name) for name in aliases.split() if name in names]:
            named_columns[column] = indices[0]
    box_format = next(
        (box_format for box_format in _BOX_FORMATS if {"frame", "track", *box_format} <= named_columns.keys()), None
    )
    is_positional = all(
        _MOT_ORDER[index : index + 1] == (column,) for column, index in named_columns.items() if index < 7
    )
    is_ground_truth = cell_count == 9 and all(_is_ground_truth_row(cells) for cells in sample_rows)
    if box_format and not (is_positional and (is_ground_truth or cell_count > len(names))):
        if cell_count > len(names):
            raise InputError(
                f"{path}: its rows have {cell_count} cells, and its header names {len(names)}; name them all"
            )
        used_columns = ("frame", "track", *box_format, "confidence", "class", "visible")
        return {column: named_columns[column] for column in used_columns if column in named_columns}, range(
            5, len(names) + 1
        )
    if len(names) >= 6 and not is_positional:
        raise InputError(f"{path}: has the columns {', '.join(header)}; {COLUMNS_HINT}")
    if cell_count < 6:
        raise InputError(f"{path}: has {cell_count} columns; {COLUMNS_HINT}")
    if box_format and not (is_ground_truth or _has_mot_result_columns(sample_rows)):
        hint = "Is the first cell a row number, or are there decimal commas?"
        raise InputError(f"{path}: its rows have {cell_count} cells, and its header names {len(names)}. {hint}")
    is_class_named = named_columns.get("class") == _CLASS_COLUMN
    has_class = is_class_named or (len(names) <= _CLASS_COLUMN < cell_count and not _has_world_position(sample_rows))
    used_count = 9 if is_ground_truth else min(cell_count, _CLASS_COLUMN + has_class)
    return {name: index for index, name in enumerate(_MOT_ORDER[:used_count])}, range(cell_count, cell_count + 1)


def _has_world_position(sample_rows: list[list[str]]) -> bool:
    """Return True if column 8 starts MOTChallenge's world coordinates x, y, z, and so is not a class column."""
    rows = [cells[_CLASS_COLUMN:] for cells in sample_rows if len(cells) > _CLASS_COLUMN]
    has_fractions = any(re.fullmatch(r"\s*[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?\s*", x) for x, *_ in rows)
    positions = [cells for cells in rows if len(cells) == 3 and _is_number(cells[0])]
    return has_fractions or len({y for _, y, z in positions if z.strip() != "-1"}) > 1


def _is_ground_truth_row(cells: list[str]) -> bool:
    """Return True if `cells` end like MOTChallenge or CVAT ground truth: active flag, 1-based class id, visibility."""
    try:
        is_active, class_id, visibility = (float(cell.replace(",", ".")) for cell in cells[6:])
    except ValueError:
        return False
    return is_active in (0, 1) and class_id >= 1 and 0 <= visibility <= 1


def _has_mot_result_columns(sample_rows: list[list[str]]) -> bool:
    """Return True if the cells after the sixth are as in MOTChallenge results: a confidence, followed only by -1."""
    try:
        return all(
            abs(float(cells[6].replace(",", "."))) <= 1 and all(float(cell) == -1 for cell in cells[7:])
            for cells in sample_rows
        )
    except ValueError, IndexError:
        return False


def _parse_chunk(
    path: Path, chunk: list[tuple[int, list[str]]], columns: Mapping[str, int], cell_count_range: range
) -> BoxRows:
    try:
        return _parse_rows([cells for _, cells in chunk], columns, cell_count_range)
    except ValueError as error:
        if len(chunk) == 1:
            line_number, cells = chunk[0]
            raise InputError(
                f"{path}, line {line_number}: {error}, in {','.join(cells)[:80]!r}; {COLUMNS_HINT}"
            ) from error
    midpoint = len(chunk) // 2  # bisect to find the invalid line
    return np.concatenate(
        [_parse_chunk(path, part, columns, cell_count_range) for part in (chunk[:midpoint], chunk[midpoint:])]
    )


def _parse_rows(table: list[list[str]], columns: Mapping[str, int], cell_count_range: range) -> BoxRows:
    if invalid_counts := [length for length in set(map(len, table)) if length not in cell_count_range]:
        raise ValueError(f"expected {cell_count_range.stop - 1} cells, got {invalid_counts[0]}")
    cells_by_column = dict(enumerate(itertools.zip_longest(*table, fillvalue="")))

    def get_column(column: str) -> Sequence[str]:
        return cells_by_column.get(columns[column], [""] * len(table))

    def parse_column(column: str) -> NDArray[np.float64]:
        try:
            return np.array(get_column(column), np.float64)
        except ValueError:
            return np.array([text.replace(",", ".").strip() or "nan" for text in get_column(column)], np.float64)

    box_format = next(names for names in _BOX_FORMATS if set(names) <= columns.keys())
    frames, box = parse_column("frame"), np.stack([parse_column(column) for column in box_format], 1)
    if not ((np.abs(box) < 2**31).all() and (np.abs(frames) < 2**53).all()):
        raise ValueError("a number is missing or not finite")
    if (frames != frames.round()).any() or (frames < 0).any():
        raise ValueError("a frame number must be an integer >= 0")
    if "right" in box_format:
        box[:, 2:] -= box[:, :2]
    if "cx" in box_format:
        box[:, :2] -= box[:, 2:] / 2
    id_by_text = {text: parse_track_id(text) for text in set(get_column("track"))}
    rows = np.ones(len(table), BOX_ROW_DTYPE)
    rows["frame"], rows["track"], rows["box"] = frames, [id_by_text[text] for text in get_column("track")], box
    for column in {"confidence", "visible"} & columns.keys():
        rows[column] = np.nan_to_num(parse_column(column), nan=1, posinf=1, neginf=1)
    return rows


def read_yolo_labels(frame_by_path: Mapping[Path, int]) -> BoxTable:
    """Read YOLO label files. A row is `class cx cy width height [confidence] [id]`, in normalised coordinates."""
    columns = {
        name: index for index, name in enumerate(("frame", "cx", "cy", "width", "height", "confidence", "track"))
    }
    labels: dict[str, int] = {}
    parsed_chunks, classes = [np.empty(0, BOX_ROW_DTYPE)], []
    for path, frame in frame_by_path.items():
        chunk = []
        with open_table(path, " \t", lambda cells: bool(cells), MAX_BOX_FILE_BYTES) as table:
            for line_number, (label, *cells) in table.rows:
                if not 4 <= len(cells) <= 6:
                    raise InputError(
                        f"{path}, line {line_number}: expected YOLO's class cx cy width height [confidence] [id]"
                    )
                if len(cells) == 5 and cells[4].isdecimal():
                    cells.insert(4, "1")
                chunk.append((line_number, [str(frame), *cells]))
                classes.append(labels.setdefault(label, len(labels)))
        if chunk:
            parsed_chunks.append(_parse_chunk(path, chunk, columns, range(5, 8)))
    return BoxTable(np.concatenate(parsed_chunks), np.array(classes, np.int32), list(labels))
