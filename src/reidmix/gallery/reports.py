"""The reports of a gallery: a search's matches as crops and on a timeline, and its people."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from reidmix.errors import InputError
from reidmix.gallery.analytics.counts import list_hourly_counts
from reidmix.gallery.identities.people import Person
from reidmix.gallery.search.results import Match, Result
from reidmix.media.times import format_time
from reidmix.progress import format_duration
from reidmix.reports.pages import encode_data_url, render_template
from reidmix.storage.blobs import select_thumbnail
from reidmix.storage.database import Transaction
from reidmix.storage.records import Sighting
from reidmix.storage.repositories import sightings

MAX_REPORTED_PEOPLE = 5000


class Mark(NamedTuple):
    rank: int
    match: Match
    left: float  # in percent of the timeline
    width: float


class Timeline(NamedTuple):
    ends: tuple[str, str]
    lanes: list[tuple[str, list[Mark]]]  # a camera has a second lane where its matches would overlap


def get_template_filters() -> dict[str, Callable[..., Any]]:
    return {
        "data_url": encode_data_url,
        "timelines": build_timelines,
        "file_name": os.path.basename,
        "format_duration": format_duration,
        "format_time": format_time,
    }


def render_search_report(results: Sequence[Result]) -> str:
    return render_template("search.html", get_template_filters(), results=results)


def render_people_report(transaction: Transaction, people: Sequence[Person]) -> str:
    if len(people) > MAX_REPORTED_PEOPLE:
        raise InputError(
            f"a report shows at most {MAX_REPORTED_PEOPLE:,} people, not {len(people):,}; use --json or serve"
        )

    def encode_thumbnail(sighting: Sighting) -> str:
        return encode_data_url(select_thumbnail(sightings.read_blob(transaction, sighting).crops).jpeg)

    filters = get_template_filters() | {"thumbnail_url": encode_thumbnail}
    return render_template(
        "people.html",
        filters,
        people=people,
        counts=list_hourly_counts(sighting for person in people for sighting in person.tracks),
    )


def build_timelines(result: Result) -> list[Timeline]:
    """Return one timeline for all dated matches, and one for each undated video, whose times are relative."""
    spans_by_timeline: dict[str | None, list[tuple[float, float, int, Match]]] = defaultdict(list)
    for rank, match in enumerate(result.matches, 1):
        if match.start and match.end:
            spans_by_timeline[None].append((match.start.timestamp(), match.end.timestamp(), rank, match))
        elif match.first_second is not None and match.last_second is not None:
            spans_by_timeline[match.path].append((match.first_second, match.last_second, rank, match))
    return [_build_timeline(sorted(spans)) for spans in spans_by_timeline.values()]


def _build_timeline(spans: Sequence[tuple[float, float, int, Match]]) -> Timeline:
    first, last = spans[0][0], max(end for _, end, _, _ in spans)
    scale = 96 / max(1, last - first)
    lanes: list[tuple[str, list[Mark]]] = []
    for start, end, rank, match in spans:
        mark, name = Mark(rank, match, (start - first) * scale, max(4, (end - start) * scale)), match.camera or ""
        free_lanes = (
            marks for camera, marks in lanes if camera == name and marks[-1].left + marks[-1].width < mark.left
        )
        if (lane := next(free_lanes, None)) is None:
            lanes.append((name, lane := []))
        lane.append(mark)
    first_start = spans[0][3].start
    ends = [
        format_time(datetime.fromtimestamp(time, first_start.tzinfo)) if first_start else format_duration(time)
        for time in (first, last)
    ]
    return Timeline((ends[0], ends[1]), sorted(lanes, key=lambda lane: lane[0]))
