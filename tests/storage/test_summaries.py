"""Stored totals, filters and pages, against plain computations on all sightings."""

import math
from collections import defaultdict
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reidmix import Gallery
from reidmix.gallery.analytics.counts import compute_counts
from reidmix.gallery.search.row_table import RowTable
from reidmix.storage.intervals import INTERVAL, compute_dwell_seconds
from reidmix.storage.records import SightingFilter
from reidmix.storage.repositories import models, people, sighting_writes, sightings, state
from reidmix.storage.repositories.people import Membership
from reidmix.storage.repositories.sighting_writes import SightingDraft
from support.synthetic_gallery import add_video_tracks

ORIGIN = 1_772_323_200  # 2026-03-01 00:00 UTC


def measure_union(spans):
    total, covered_until = 0, -math.inf
    for first, last in sorted(spans):
        total += max(0, last - max(first, covered_until))
        covered_until = max(last, covered_until)
    return total


def count_plainly(records):
    people_by_cell, spans = defaultdict(set), defaultdict(lambda: defaultdict(list))
    for sighting in records:
        source = sighting.source
        spans[sighting.person][source.id if source.start is None else 0].append(
            [(source.start or 0) + s for s in sighting.seconds]
        )
        if not sighting.start:
            people_by_cell[source.camera, ""].add(sighting.person)
            continue
        hour = sighting.start.replace(minute=0, second=0, microsecond=0)
        while hour <= sighting.end:
            people_by_cell[source.camera, hour.isoformat()].add(sighting.person)
            hour += timedelta(hours=1)
    return {
        "people": len(spans),
        "counts": [
            {"camera": camera, "hour": hour or None, "people": len(ids)}
            for (camera, hour), ids in sorted(people_by_cell.items())
        ],
        "stays": sorted(sum(map(measure_union, timelines.values())) for timelines in spans.values()),
    }


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2), st.integers(0, 400), st.integers(0, 200))))
def test_dwell_seconds_equal_the_union_of_intervals(rows):
    spans = [
        (person, timeline, ORIGIN * (timeline == 0) + first / 4, length / 4) for person, timeline, first, length in rows
    ]
    intervals = np.array(
        [(person, 1, timeline, 0, first, first + length) for person, timeline, first, length in spans], INTERVAL
    )
    expected = {
        person: sum(
            measure_union([(a, a + n) for p, t, a, n in spans if (p, t) == (person, timeline)]) for timeline in range(3)
        )
        for person, *_ in spans
    }
    assert dict(zip(*(array.tolist() for array in compute_dwell_seconds(intervals)), strict=True)) == expected


def draw_start(rng):
    zone = timezone(timedelta(minutes=int(rng.choice([0, 60, 330]))))
    return datetime.fromtimestamp(ORIGIN + 900 * int(rng.integers(40)), zone)


def add_random_video(gallery, rng):
    spans = [
        (first, first + float(rng.choice([0, 10, 900, 8000]))) for first in (450.0 * rng.integers(8, size=4)).tolist()
    ]
    vectors = rng.normal(size=(4, gallery.encoder.dim)).astype(np.float32)
    start = None if rng.random() < 0.2 else draw_start(rng)
    add_video_tracks(gallery, vectors, camera=str(rng.choice(["door", "hall"])), start=start, spans=spans)


def apply_random_change(transaction, rng, records):
    sighting, person_ids = records[rng.integers(len(records))], people.list_person_ids(transaction)
    match rng.choice(["link", "link", "link", "merge", "delete", "extend", "redate"]):
        case "link":
            person_id = (
                int(rng.choice(person_ids)) if person_ids and rng.random() < 0.6 else people.insert_person(transaction)
            )
            people.set_memberships(transaction, [Membership(int(s.id), person_id, 1) for s in rng.choice(records, 3)])
        case "merge" if len(person_ids) > 1:
            people.merge_person(transaction, *rng.choice(person_ids, 2, replace=False).tolist())
        case "delete":
            sighting_writes.delete_sightings(transaction, [sighting.id])
        case "extend":
            segment = sighting.segments[0]._replace(seconds=(sighting.seconds[0], sighting.seconds[1] + 5000))
            vector = np.ones(models.get_active_model(transaction).dimension, np.float32)
            draft = SightingDraft(0, [segment], sightings.read_blob(transaction, sighting), vector, sighting)
            sighting_writes.store_sightings(transaction, [draft])
        case "redate":
            sighting_writes.update_source_metadata(
                transaction, sighting.source, str(rng.choice(["door", "yard"])), draw_start(rng)
            )


def list_all(transaction):
    return sightings.list_sightings(transaction, range(1, state.get_counters(transaction).last_sighting_id + 1))


@pytest.fixture
def gallery(fitted, tmp_path):
    with Gallery(tmp_path / "gallery") as gallery:
        gallery.create(fitted)
        yield gallery


@pytest.mark.parametrize("seed", range(3))
def test_stored_totals_follow_every_change(gallery, seed):
    rng = np.random.default_rng(seed)
    for step in range(60):
        if step % 8 == 0:
            add_random_video(gallery, rng)
        with gallery.database.write() as transaction:
            apply_random_change(transaction, rng, list_all(transaction))
            records = list_all(transaction)
            expected = count_plainly([sighting for sighting in records if sighting.person])
            assert compute_counts(transaction, SightingFilter()) == expected
            assert people.count_people(transaction) == expected["people"]
            assert state.get_counters(transaction).sighting_count == len(records)
    assert len(list(gallery.path.glob("blobs/*/*/*"))) == len(records)
    assert len(expected["counts"]) > 5


def test_filters_select_the_same_sightings_in_sql_and_in_memory(gallery):
    rng = np.random.default_rng(0)
    for _ in range(12):
        add_random_video(gallery, rng)
    gallery.link()
    with gallery.database.read() as transaction:
        records, table, sizes = list_all(transaction), RowTable(sightings.read_index_rows(transaction)), set()
        for _ in range(60):
            since, until = (
                None if rng.random() < 0.3 else ORIGIN + 450 * int(n) for n in np.sort(rng.integers(90, size=2))
            )
            sighting_filter = SightingFilter([None, [1], [1, 2]][rng.integers(3)], since, until)
            expected = [
                sighting
                for sighting in records
                if sighting.source.camera_id in (sighting_filter.camera_ids or [1, 2])
                and (since is None or (sighting.end and sighting.end.timestamp() >= since))
                and (until is None or (sighting.start and sighting.start.timestamp() <= until))
            ]
            expected_ids, listed_ids, key = sorted(sighting.id for sighting in expected), [], None
            while key or not listed_ids:
                page, key = sightings.list_page(transaction, sighting_filter, key, 5)
                listed_ids += [sighting.id for sighting in page]
                if not page:
                    break
            assert sorted(listed_ids) == expected_ids
            assert sorted(table["id"][table.compute_mask(sighting_filter)].tolist()) == expected_ids
            assert sightings.count_sightings(transaction, sighting_filter) == len(expected)
            assert compute_counts(transaction, sighting_filter) == count_plainly(expected)
            sizes.add(len(expected))
    assert len(sizes) > 10
