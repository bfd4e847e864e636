"""Reading the boxes of stored sightings."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from reidmix.media.box_table import BoxRows
from reidmix.media.boxes import Boxes, xywh_to_xyxy
from reidmix.storage import blobs
from reidmix.storage.database import Transaction
from reidmix.storage.records import Sighting
from reidmix.storage.repositories import sightings

type BoxReader = Callable[[int], BoxRows | None]


def create_box_reader(transaction: Transaction, sighting_ids: Iterable[int]) -> BoxReader:
    """Return a function from one of `sighting_ids` to the boxes of its first segment. It outlives the transaction."""
    blob_directories = sightings.list_blob_directories(transaction, sighting_ids)

    @lru_cache(4096)
    def read_boxes(sighting_id: int) -> BoxRows | None:
        blob_directory = blob_directories.get(sighting_id, "")
        return blobs.read_first_boxes(blobs.get_blob_path(transaction.directory, blob_directory, sighting_id))

    return read_boxes


def read_source_boxes(transaction: Transaction, sighting: Sighting, source_id: int) -> BoxRows:
    """Return the sighting's boxes in one of its videos."""
    position = [segment.source.id for segment in sighting.segments].index(source_id)
    return sightings.read_blob(transaction, sighting).segment_boxes[position]


def read_timed_boxes(transaction: Transaction, sighting: Sighting, source_id: int) -> tuple[NDArray[np.float64], Boxes]:
    """Return the second and the corners of each box in one source. Seconds are interpolated between known frames."""
    blob, position = (
        sightings.read_blob(transaction, sighting),
        [s.source.id for s in sighting.segments].index(source_id),
    )
    if not blob.segment_boxes:
        return np.empty(0), np.empty((0, 4))
    segment, rows = sighting.segments[position], blob.segment_boxes[position]
    crops = [crop for crop in blob.crops if crop.second <= segment.seconds[1]] if position == 0 else []
    second_by_frame = {crop.frame or 0: crop.second for crop in crops} | dict(
        zip(segment.frames, segment.seconds, strict=True)
    )
    frames, seconds = zip(*sorted(second_by_frame.items()), strict=True)
    return np.interp(rows["frame"], frames, seconds), xywh_to_xyxy(rows["box"])
