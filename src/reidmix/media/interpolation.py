"""Interpolating a track's boxes across the frames in which it has none."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.media.box_table import BoxRows
from reidmix.media.boxes import Boxes, xywh_to_xyxy

MAX_GAP_SECONDS = 3.0  # across a longer gap, a person's position is unknown


def interpolate_rows(
    frames: Sequence[int] | NDArray[Any],
    known_frames: NDArray[Any],
    known_seconds: NDArray[Any],
    values: NDArray[Any],
    max_gap_seconds: float = MAX_GAP_SECONDS,
) -> NDArray[np.float64]:
    """Return a row of `values` for each of `frames`. It is NaN outside the track, and inside a longer gap."""
    rows = np.stack([np.interp(frames, known_frames, column, np.nan, np.nan) for column in values.T], 1)
    following = known_frames.searchsorted(frames).clip(0, len(known_frames) - 1)
    gap_seconds = known_seconds[following] - known_seconds[following - 1]
    rows[(known_frames[following] != frames) & (gap_seconds > max_gap_seconds)] = np.nan
    return rows


def interpolate_boxes(rows: BoxRows, frames: Sequence[int] | NDArray[Any], frame_rate: float = math.inf) -> Boxes:
    """Return the track's corners in each of `frames`, or NaN. With the default `frame_rate`, every gap is bridged."""
    first, last = rows["frame"].searchsorted([np.min(frames), np.max(frames)])
    rows = rows[max(0, first - 1) : last + 1]
    return xywh_to_xyxy(interpolate_rows(frames, rows["frame"], rows["frame"] / frame_rate, rows["box"]))


def join_rows(earlier: BoxRows, later: BoxRows) -> BoxRows:
    """Return `later`, preceded by the rows of `earlier` that come before it."""
    return np.concatenate([earlier[earlier["frame"] < later["frame"][0]], later])
