"""A sighting that continues from one video into the next."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from reidmix.media.box_table import BOX_ROW_DTYPE
from reidmix.storage.blobs import Blob
from reidmix.storage.records import Segment
from reidmix.storage.repositories import sighting_writes, sightings, sources, tombstones
from reidmix.storage.repositories.sighting_writes import SightingDraft
from support.galleries import list_sighting_ids
from support.synthetic_gallery import CROP, add_source

START = datetime(2026, 3, 2, 9, tzinfo=UTC)
FIRST_BOXES = np.array([(frame, 3, (10, 0, 8, 16), 1, 1) for frame in (551, 600)], BOX_ROW_DTYPE)
SECOND_BOXES = np.array([(frame, 7, (20, 0, 8, 16), 1, 1) for frame in (1, 41)], BOX_ROW_DTYPE)


@pytest.fixture
def sighting(site_gallery):
    vector = site_gallery.encoder.embed([CROP.jpeg])[0]
    with site_gallery.database.write() as transaction:
        first = add_source(transaction, "first.mp4", "gate", START)
        second = add_source(transaction, "second.mp4", "gate", START + timedelta(minutes=1))
        segments = [Segment(first, 3, (551, 600), (55, 59.9)), Segment(second, 7, (1, 41), (0, 4))]
        draft = SightingDraft(0, segments, Blob([CROP] * 2, [FIRST_BOXES, SECOND_BOXES]), vector)
        return sightings.get_sighting(transaction, *sighting_writes.store_sightings(transaction, [draft]))


def test_sighting_lists_both_segments(sighting):
    fields, paths = sighting.as_dict(), [str(segment.source.path) for segment in sighting.segments]
    assert [segment.source.path.name for segment in sighting.segments] == ["first.mp4", "second.mp4"]
    assert fields["segments"] == [
        {"path": paths[0], "track": 3, "first_second": 55, "last_second": 59.9},
        {"path": paths[1], "track": 7, "first_second": 0, "last_second": 4},
    ]
    assert fields["start"] == "2026-03-02T09:00:55.000+00:00"
    assert fields["end"] == "2026-03-02T09:01:04.000+00:00"


@pytest.mark.parametrize(("erased_index", "kept_boxes"), [(0, SECOND_BOXES), (1, FIRST_BOXES)], ids=["first", "second"])
def test_erasing_either_source_erases_the_sighting(site_gallery, sighting, erased_index, kept_boxes):
    erased_source, kept_source = (sighting.segments[index].source for index in (erased_index, 1 - erased_index))
    assert site_gallery.forget(erased_source.path).pictures == 2
    assert list_sighting_ids(site_gallery) == [1, 2, 3, 4]
    with site_gallery.database.read() as transaction:
        assert not sightings.get_blob_path(transaction, sighting).exists()
        assert sources.list_sources(transaction, [erased_source.id, kept_source.id]) == [kept_source]
        (tombstone,) = tombstones.read_tombstones(transaction, kept_source.id).values()
    np.testing.assert_array_equal(tombstone, kept_boxes)


@pytest.mark.parametrize("track_name", ["first.mp4:3", "second.mp4:7"])
def test_erasing_either_track_leaves_a_tombstone_in_both_sources(site_gallery, sighting, track_name):
    site_gallery.forget(tracks=track_name)
    assert list_sighting_ids(site_gallery) == [1, 2, 3, 4]
    with site_gallery.database.read() as transaction:
        for segment, expected in zip(sighting.segments, (FIRST_BOXES, SECOND_BOXES), strict=True):
            (tombstone,) = tombstones.read_tombstones(transaction, segment.source.id).values()
            np.testing.assert_array_equal(tombstone, expected)
