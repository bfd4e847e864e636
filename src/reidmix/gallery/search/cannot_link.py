"""The cannot-link constraint of a query: people that one camera saw at once, in separate boxes, are different."""

from collections.abc import Sequence

import numpy as np

from reidmix.gallery.boxes import create_box_reader
from reidmix.gallery.search.vector_index import VectorIndex
from reidmix.matching.similarity import IndexArray
from reidmix.media.box_table import BoxRows
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.storage.records import SightingKind
from reidmix.storage.repositories import people

MIN_DUPLICATE_OVERLAP = 0.5  # intersection over the smaller box, from which two boxes may show one person


def find_cannot_link_rows(index: VectorIndex, own_rows: Sequence[int]) -> IndexArray:
    """Return the rows seen at the same time as, and apart from, one of `own_rows`, and the rest of their people."""
    if not own_rows:
        return np.empty(0, np.intp)
    transaction, table = index.transaction, index.table
    own = table.get_records(np.array(own_rows))
    others = table.get_records(np.setdiff1d(np.flatnonzero(np.isin(table["source_id"], own["source_id"])), own_rows))
    pairs = []
    for row in own:
        overlaps = (others["first"] <= row["last"]) & (others["last"] >= row["first"])
        pairs += [
            (row, other_id) for other_id in others["id"][overlaps & (others["source_id"] == row["source_id"])].tolist()
        ]
    read_boxes = create_box_reader(transaction, {*own["id"].tolist(), *(other_id for _, other_id in pairs)})
    apart_ids = {
        other_id
        for row, other_id in pairs
        if row["kind"] == SightingKind.IMAGE or _are_apart(read_boxes(int(row["id"])), read_boxes(other_id))
    }
    own_people, other_people = (
        set(people.read_memberships(transaction, ids)["person_id"].tolist()) for ids in (own["id"].tolist(), apart_ids)
    )
    apart_ids.update(people.read_members(transaction, other_people - own_people)["sighting_id"].tolist())
    return table.find_rows(list(apart_ids))


def _are_apart(first: BoxRows | None, second: BoxRows | None) -> bool:
    """Return whether the tracks have separate boxes in most of their common frames. Duplicate tracks do not."""
    if first is None or second is None:
        return False
    _, first_indices, second_indices = np.intersect1d(first["frame"], second["frame"], return_indices=True)
    if not len(first_indices):
        return False
    boxes = np.stack([xywh_to_xyxy(first["box"][first_indices]), xywh_to_xyxy(second["box"][second_indices])])
    intersections = (boxes[..., 2:].min(0) - boxes[..., :2].max(0)).clip(0).prod(-1)
    smaller_areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1).min(0)
    return bool((intersections < MIN_DUPLICATE_OVERLAP * smaller_areas).mean() > 0.5)
