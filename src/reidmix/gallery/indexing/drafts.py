"""Building the sighting that a tracklet becomes, or the longer version of a stored sighting."""

from collections.abc import Callable
from typing import cast

import numpy as np

from reidmix.gallery.indexing.extraction import EmbeddedTracklet
from reidmix.matching.similarity import FloatArray
from reidmix.media.box_table import UNTRACKED, BoxRows
from reidmix.media.images import hash_to_int64
from reidmix.media.interpolation import join_rows
from reidmix.media.tracklets import CROPS_PER_TRACKLET
from reidmix.storage.blobs import Blob
from reidmix.storage.records import Segment, Sighting, Source
from reidmix.storage.repositories.sighting_writes import SightingDraft


def build_draft(source: Source, tracklet: EmbeddedTracklet, track_id: int = UNTRACKED) -> SightingDraft:
    """`track_id` is the track's id in the gallery."""
    frames, segment_boxes = (0, 0), []
    identity: object = (0, box) if (box := tracklet.crops[0].box) else None
    if tracklet.rows is not None:
        segment_boxes.append(rows := tracklet.rows.copy())
        rows["track"], frames = track_id, _get_frame_range(rows)
        identity = (frames[0], rows[0]["box"].tolist()) if track_id == UNTRACKED else track_id
    sort_key = hash_to_int64(source.content_hash + (b"" if identity is None else repr(identity).encode()))
    segment = Segment(source, None if track_id == UNTRACKED else track_id, frames, tracklet.time_span)
    return SightingDraft(
        sort_key, [segment], Blob(tracklet.crops, segment_boxes, tracklet.frame_jpeg), tracklet.vectors.mean(0)
    )


def build_replacement(old: Sighting, tracklet: EmbeddedTracklet) -> SightingDraft:
    """`old` keeps its id, track id, person and corrections, and gets the boxes and crops of `tracklet`."""
    return build_draft(old.source, tracklet, UNTRACKED if old.track is None else old.track)._replace(replaces=old)


def build_extension(
    old: Sighting, old_blob: Blob, tracklet: EmbeddedTracklet, get_earlier_vector: Callable[[], FloatArray]
) -> SightingDraft:
    """Extend the last segment of `old`, which keeps its part before `tracklet`.

    Only the mean of the stored crops' embeddings is known. So `get_earlier_vector` stands for each crop that is kept.
    """
    segment, rows = old.segments[-1], cast(BoxRows, tracklet.rows).copy()
    rows["track"] = segment.track
    segment_offset = (segment.source.start or 0) - (old.source.start or 0)
    earlier_crops = [crop for crop in old_blob.crops if crop.second < segment_offset + tracklet.time_span[0] - 1e-6]
    crops = [*earlier_crops, *(crop._replace(second=segment_offset + crop.second) for crop in tracklet.crops)]
    vectors = np.stack([*(get_earlier_vector() for _ in earlier_crops), *tracklet.vectors])
    kept = np.unique(np.linspace(0, len(crops) - 1, CROPS_PER_TRACKLET).round().astype(int))
    rows = join_rows(old_blob.segment_boxes[-1], rows)
    seconds = min(segment.seconds[0], tracklet.time_span[0]), tracklet.time_span[1]
    blob = Blob(
        [crops[index] for index in kept],
        [*old_blob.segment_boxes[:-1], rows],
        tracklet.frame_jpeg or old_blob.frame_jpeg,
    )
    segments = [*old.segments[:-1], segment._replace(frames=_get_frame_range(rows), seconds=seconds)]
    return SightingDraft(0, segments, blob, vectors[kept].mean(0), old)


def _get_frame_range(rows: BoxRows) -> tuple[int, int]:
    return int(rows["frame"][0]), int(rows["frame"][-1])
