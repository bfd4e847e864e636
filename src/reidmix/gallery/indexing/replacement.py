"""Matching the tracks of a repeated detection with a source's stored sightings, which they replace."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from reidmix.media.box_table import BoxRows
from reidmix.media.boxes import compute_iou, xywh_to_xyxy
from reidmix.media.interpolation import interpolate_boxes
from reidmix.storage.database import Transaction
from reidmix.storage.records import Sighting
from reidmix.storage.repositories import people

MIN_IOU = 0.4  # between the boxes of two detectors
_MIN_COMMON_FRACTION, _MIN_LENGTH_FRACTION = 0.5, 0.25  # of the common frames, and of the shorter track


class ReplacementPlan(NamedTuple):
    replaced: dict[int, Sighting]  # by the index of the new track
    added: list[int]  # indices of the new tracks that match no stored sighting
    deleted_ids: list[int]


def plan_replacement(
    transaction: Transaction,
    stored: Sequence[tuple[Sighting, BoxRows]],
    tracks: Sequence[BoxRows],
    rejected_indices: Collection[int],
    deletes_unmatched: bool,
    frame_rate: float = 1,
) -> ReplacementPlan:
    """Pair each stored sighting with at most one of `tracks`. Corrected sightings choose first, then long overlaps.

    A track is dropped, and the sightings that it overlaps stay as they are, if it is in `rejected_indices`, or if it
    joins sightings that a user assigned to different people.
    """
    overlaps = _find_overlaps(stored, tracks, frame_rate)
    corrected_ids = people.find_corrected_ids(transaction, (sighting.person for sighting, _ in stored))
    dropped_indices = set(rejected_indices) | {
        index
        for index, pairs in overlaps.items()
        if len({sighting.person for sighting, _ in pairs if sighting.is_pinned}) > 1
        or any(len(sighting.segments) > 1 for sighting, _ in pairs)
    }
    candidates = sorted(
        ((index, *pair) for index, pairs in overlaps.items() if index not in dropped_indices for pair in pairs),
        key=lambda item: (-item[1].correction, item[1].person not in corrected_ids, -item[2], item[1].id),
    )
    replaced, kept_ids = dict[int, Sighting](), set[int]()
    for index, sighting, _ in candidates:
        if index not in replaced and sighting.id not in kept_ids:
            replaced[index] = sighting
            kept_ids.add(sighting.id)
    kept_ids |= {sighting.id for index in dropped_indices for sighting, _ in overlaps.get(index, ())}
    duplicate_ids = {sighting.id for _, sighting, _ in candidates}
    deleted_ids = [
        sighting.id
        for sighting, _ in stored
        if sighting.id not in kept_ids
        and (sighting.id in duplicate_ids or (deletes_unmatched and sighting.person not in corrected_ids))
    ]
    added = [index for index in range(len(tracks)) if index not in replaced and index not in dropped_indices]
    return ReplacementPlan(replaced, added, deleted_ids)


def _find_overlaps(
    stored: Sequence[tuple[Sighting, BoxRows]], tracks: Sequence[BoxRows], frame_rate: float
) -> dict[int, list[tuple[Sighting, float]]]:
    """Return, by the index of a track, the sightings that follow the same person, each with its summed IoU."""
    frame_ranges = np.array([rows["frame"][[0, -1]] for _, rows in stored]).reshape(-1, 2)
    overlaps = defaultdict(list)
    for index, rows in enumerate(tracks):
        is_simultaneous = (frame_ranges[:, 0] <= rows["frame"][-1]) & (frame_ranges[:, 1] >= rows["frame"][0])
        for sighting, old_rows in (stored[position] for position in np.flatnonzero(is_simultaneous).tolist()):
            ious = compute_iou(xywh_to_xyxy(rows["box"]), interpolate_boxes(old_rows, rows["frame"], frame_rate))
            matched_ious = ious[ious >= MIN_IOU]
            if len(matched_ious) >= max(
                _MIN_COMMON_FRACTION * np.isfinite(ious).sum(), _MIN_LENGTH_FRACTION * min(len(rows), len(old_rows))
            ):
                overlaps[index].append((sighting, float(matched_ious.sum())))
    return overlaps
