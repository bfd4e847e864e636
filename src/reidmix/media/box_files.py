"""Reads bounding boxes from tracker or annotation files and validates them against the video. Logs dropped rows."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from reidmix.errors import InputError, format_truncated_list
from reidmix.media.box_table import COLUMNS_HINT, UNTRACKED, BoxRows, BoxTable, read_box_table, read_yolo_labels
from reidmix.media.boxes import clip_boxes, xywh_to_xyxy
from reidmix.media.video import Video
from reidmix.progress import log

PERSON_CLASS_PATTERN = re.compile(
    r"(person|people|pedestrian|human|man|men|woman|women|child|worker|customer|staff)s?", re.I
)
_NO_CLASS = "-1"
_CLASS_NAME_FILES = ("labels.txt", "classes.txt", "obj.names")


def read_boxes(path: Path, video: Video) -> BoxRows:
    """Return the person boxes in a box file or YOLO label directory, sorted by 1-based frame and then by track id."""
    is_yolo = path.is_dir()
    table = read_yolo_labels(_find_yolo_label_files(path, video)) if is_yolo else read_box_table(path)
    rows = table.rows
    if not len(rows):
        raise InputError(f"{path}: contains no boxes")
    if rows["frame"].min() == 0:
        log.info("%s: frame numbers start at 0", path)
        rows["frame"] += 1
    if is_yolo:
        rows["box"] *= [video.width, video.height] * 2
    return _validate_against_video(path, _drop_duplicate_ids(path, _select_person_rows(path, table)), video)


def _drop_rows(path: Path, rows: BoxRows, drop_mask: NDArray[np.bool_], reason: str) -> BoxRows:
    if not drop_mask.any():
        return rows
    log.warning("%s: dropped %s of %s rows: %s", path, f"{drop_mask.sum():,}", f"{len(rows):,}", reason)
    return rows[~drop_mask]


def _find_yolo_label_files(directory: Path, video: Video) -> dict[Path, int]:
    """Map each label file to its frame number. Its stem equals a frame image's stem, or ends in the frame number."""
    files = [path for path in sorted(directory.glob("*.[tT][xX][tT]")) if path.name.lower() not in _CLASS_NAME_FILES]
    frame_by_stem = {image.stem: frame_number for frame_number, image in enumerate(video.image_paths, 1)}
    if frame_by_path := {path: frame_by_stem[path.stem] for path in files if path.stem in frame_by_stem}:
        return frame_by_path
    files_by_video: dict[str, dict[Path, int]] = defaultdict(dict)
    for path in files:
        if name_match := re.fullmatch(r"([^.].*?)??[_-]?(\d+)", path.stem):
            files_by_video[name_match[1] or ""][path] = int(name_match[2])
    if len(files_by_video) != 1 and video.path.stem not in files_by_video:
        contents = (
            f"the labels of {format_truncated_list(list(files_by_video))}" if files_by_video else "no YOLO label files"
        )
        raise InputError(f"{directory}: contains {contents}; expected files such as {video.path.stem}_1.txt")
    return files_by_video.get(video.path.stem) or next(iter(files_by_video.values()))


def _select_person_rows(path: Path, table: BoxTable) -> BoxRows:
    rows, labels = table.rows, table.labels
    is_ground_truth = table.in_mot_order and bool(np.isin(rows["confidence"], (0, 1)).all())
    names = _resolve_class_names(path, labels, first_class_id=int(is_ground_truth))
    if not all(name.isdecimal() or name in ("", _NO_CLASS) for name in names):
        is_person_class = [name == _NO_CLASS or bool(PERSON_CLASS_PATTERN.fullmatch(name)) for name in names]
    elif is_ground_truth:
        is_person_class = [name == "1" for name in names]  # MOTChallenge's pedestrian
    elif len(names) > 1:
        is_person_class = [name in ("0", _NO_CLASS) for name in names]  # COCO's person
    else:
        # Single-class detectors use class id 0 or 1.
        is_person_class = [names[0] in ("", _NO_CLASS, "0", "1")]
    if not any(is_person_class):
        hint = 'name the class "person", in the class column or in a labels.txt in the same directory'
        raise InputError(f"{path}: none of its classes ({format_truncated_list(names, 10)}) is a person class; {hint}")
    other_classes = [name for name, is_person in zip(names, is_person_class, strict=True) if not is_person]
    rows = _drop_rows(
        path,
        rows,
        ~np.array(is_person_class)[table.classes],
        f"non-person classes ({format_truncated_list(other_classes, 10)})",
    )
    if is_ground_truth:
        rows = _drop_rows(path, rows, rows["confidence"] == 0, "ignored in the ground truth (0 in column 7)")
    if not len(rows):
        raise InputError(f"{path}: the ground truth has no active pedestrian row (1 in column 7)")
    return rows


def _resolve_class_names(path: Path, labels: list[str], first_class_id: int) -> list[str]:
    """Map numeric `labels` to names with a class name file in or next to `path`. Its line 1 is `first_class_id`."""
    candidate_files = (directory / name for directory in (path, path.parent) for name in _CLASS_NAME_FILES)
    content = next(
        (file.read_text("utf-8-sig", "replace") for file in candidate_files if file.is_file() and file != path), ""
    )
    names = {str(class_id): name.strip() for class_id, name in enumerate(content.strip().splitlines(), first_class_id)}
    return [names.get(normalized_label := re.sub(r"[.,]0+$", "", label), normalized_label) for label in labels]


def _drop_duplicate_ids(path: Path, rows: BoxRows) -> BoxRows:
    rows = rows[np.lexsort((*rows["box"].T, -rows["confidence"], rows["track"], rows["frame"]))]
    is_repeated_id = np.append(False, (np.diff(rows["frame"]) == 0) & (np.diff(rows["track"]) == 0))
    is_exact_duplicate = is_repeated_id & np.append(False, (rows["box"][1:] == rows["box"][:-1]).all(1))
    is_id_conflict = is_repeated_id & ~is_exact_duplicate & (rows["track"] != UNTRACKED)
    if is_id_conflict.sum() > max(5, len(rows) / 4):
        first_conflict = rows[is_id_conflict][0]
        example = f"{first_conflict['track']} in frame {first_conflict['frame']}"
        raise InputError(f"{path}: too many duplicate ids, such as {example}; {COLUMNS_HINT}")
    return _drop_rows(
        path, rows, is_exact_duplicate | is_id_conflict, "duplicate id in a frame; kept the most confident box"
    )


def _validate_against_video(path: Path, rows: BoxRows, video: Video) -> BoxRows:
    """Return the rows whose box overlaps the frame. Raise InputError if the boxes were made for another video."""
    width, height = video.width, video.height
    error_prefix = f"{path}: does not fit {video.path} ({len(video):,} frames of {width}×{height})"
    if (last_frame := rows["frame"][-1]) > len(video):
        raise InputError(f"{error_prefix}: it has boxes in frame {last_frame:,}")
    origins, sizes = rows["box"][:, :2], rows["box"][:, 2:]
    if sizes.max() <= 1:
        raise InputError(f"{error_prefix}: no box exceeds 1 pixel; boxes must be in pixels, not fractions of the frame")
    if video.pixel_aspect > 1 and (origins[:, 0] + sizes[:, 0] / 2 > width).any():
        log.info("%s: rescaled the boxes from display coordinates with square pixels", path)
        rows["box"][:, ::2] /= video.pixel_aspect
    if len(rows) >= 10 and (sizes > origins).all():
        overflow_fraction = (origins + sizes > [width, height]).any(1).mean()
        if overflow_fraction > 0.25 or np.median(sizes[:, 0] / sizes[:, 1]) > 1:
            raise InputError(
                f"{error_prefix}: its columns seem to be left, top, right, bottom; {COLUMNS_HINT}, or a header row"
            )
    has_area = (sizes > 0).all(1)
    chunks = np.array_split(rows["box"], 1 + len(rows) // 100_000)
    is_valid = np.concatenate([clip_boxes(xywh_to_xyxy(chunk), width, height)[1] for chunk in chunks])
    if (outside_count := int((has_area & ~is_valid).sum())) > max(1, has_area.sum() / 10) or not is_valid.any():
        raise InputError(
            f"{error_prefix}: {outside_count:,} of {len(rows):,} boxes lie outside it. Was it resized or rotated?"
        )
    return _drop_rows(path, rows, ~is_valid, "the boxes are empty or outside the frame")


def format_boxes(rows: BoxRows) -> str:
    """Format `rows` as a MOTChallenge result file."""
    rows = rows[np.lexsort((rows["track"], rows["frame"]))]
    return "".join(
        f"{frame},{track_id},{','.join(f'{round(value, 2):g}' for value in box)},{round(confidence, 3):g},-1,-1,-1\n"
        for frame, track_id, box, confidence, _ in rows.tolist()
    )
