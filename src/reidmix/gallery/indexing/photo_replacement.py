"""Replacing the stored people of a photo that a detector has read again."""

from collections.abc import Sequence

import numpy as np

from reidmix.gallery.indexing.deduplication import KnownTrack, TrackDeduplicator
from reidmix.gallery.indexing.drafts import build_draft, build_replacement
from reidmix.gallery.indexing.extraction import EmbeddedTracklet
from reidmix.gallery.indexing.job import Indexed
from reidmix.gallery.indexing.replacement import plan_replacement
from reidmix.media.box_table import BOX_ROW_DTYPE, UNTRACKED, BoxRows
from reidmix.storage.database import Transaction
from reidmix.storage.records import FrameSize, Source
from reidmix.storage.repositories import sighting_writes, sightings, sources, tombstones


def replace_people(
    transaction: Transaction,
    source: Source,
    size: FrameSize,
    tracklets: Sequence[EmbeddedTracklet],
    deletes_unmatched: bool,
    outcome: Indexed,
) -> None:
    """A photo counts as frame 1 of a video, as it does in tombstones."""
    whole_box = [0.0, 0, *size]
    boxes = [tracklet.crops[0].box or whole_box for tracklet in tracklets]
    largest_box = max(boxes, key=lambda box: box[2] * box[3], default=whole_box)
    stored = [  # a photo that was stored whole stands for its largest person
        (sighting, _build_rows(sightings.read_blob(transaction, sighting).crops[0].box or largest_box))
        for sighting in sightings.list_sightings(transaction, sightings.list_ids_by_sources(transaction, [source.id]))
    ]
    erased = [KnownTrack(key, rows, True) for key, rows in tombstones.read_tombstones(transaction, source.id).items()]
    deduplicator = TrackDeduplicator([*erased, *(KnownTrack(s.id, rows, False) for s, rows in stored)], 1)
    status, tracks, rejected_indices = sources.find_status(transaction, source.id), list(map(_build_rows, boxes)), []
    for index, rows in enumerate(tracks):
        match = deduplicator.match_track(rows)
        shows_erased = match.erased or (erased and boxes[index] is whole_box)
        if shows_erased or (status and status.is_sealed and not match.stored):
            rejected_indices.append(index)
    plan = plan_replacement(transaction, stored, tracks, rejected_indices, deletes_unmatched)
    drafts = [build_replacement(old, tracklets[index]) for index, old in plan.replaced.items()]
    sighting_writes.replace_sightings(transaction, [*drafts, *(build_draft(source, tracklets[i]) for i in plan.added)])
    outcome.removed += sighting_writes.delete_all_sightings(transaction, plan.deleted_ids)
    outcome.read_again += 1
    outcome.replaced += len(drafts)
    outcome.added += len(plan.added)
    outcome.forgotten += len(rejected_indices)


def _build_rows(box: Sequence[float]) -> BoxRows:
    return np.array([(1, UNTRACKED, box, 1, 1)], BOX_ROW_DTYPE)
