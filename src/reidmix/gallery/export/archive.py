"""An export: a page with one person's journey, a table, and for each sighting a frame and a short clip."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from reidmix.errors import InputError
from reidmix.gallery.export.clips import ClipRenderer
from reidmix.gallery.reports import get_template_filters
from reidmix.gallery.search.results import Match, Result
from reidmix.media.tables import format_csv
from reidmix.progress import Progress, format_duration, log
from reidmix.reports.pages import render_template
from reidmix.storage.records import format_timestamp

PAGE_NAME, TABLE_NAME = "index.html", "sightings.csv"
COLUMNS = (
    "number",
    "grade",
    "probability",
    "person",
    "camera",
    "start",
    "end",
    "path",
    "track",
    "first_second",
    "last_second",
    "frame",
    "clip",
    "confirmed",
    "clip_start",
    "clip_end",
)


@dataclass(frozen=True)
class Export:
    result: Result
    matches: list[Match]  # in order of time

    @classmethod
    def from_result(cls, result: Result) -> Self:
        """`result` is of a search with `top=None`: the person's own, confirmed and likely sightings."""
        if not (matches := [*result.origin, *result.matches]):
            raise InputError(f"{result.query}: has no confirmed or likely match, so there are no clips to write")
        matches.sort(key=lambda m: (m.start.timestamp() if m.start else math.inf, m.path, m.first_second or 0))
        return cls(result, matches)

    def list_file_names(self) -> list[str]:
        """Return every name that `build_files` may yield."""
        media_names = [name for index in range(len(self.matches)) for name in self._format_media_names(index)]
        return [*media_names, TABLE_NAME, PAGE_NAME]

    def build_files(self, renderer: ClipRenderer) -> Iterator[tuple[str, str | bytes]]:
        """Yield each file's name and content. Only one clip is in memory at a time."""
        journey: list[tuple[Match, str | None, str | None, list[str]]] = []
        log.info("Exporting the %s own, confirmed and likely sightings", f"{len(self.matches):,}")
        with Progress("Rendering clips", len(self.matches)) as progress:
            for index, match in enumerate(self.matches):
                rendering = renderer.render_sighting(match.sighting, True, self.result.interval)
                files = list(zip(self._format_media_names(index), (rendering.frame, rendering.clip), strict=True))
                yield from ((name, content) for name, content in files if content)
                frame_name, clip_name = (name if content else None for name, content in files)
                crop_jpegs = [crop.jpeg for crop in renderer.read_crops(match.sighting, self.result.interval)]
                times = [
                    format_timestamp(match.sighting.source.get_time(s)) or format_duration(s)
                    for s in rendering.clip_seconds or ()
                ]
                journey.append((replace(match, pictures=crop_jpegs), frame_name, clip_name, times))
                progress.advance(1)
        yield TABLE_NAME, format_csv(COLUMNS, [_build_row(number, *entry) for number, entry in enumerate(journey, 1)])
        page = render_template(
            "journey.html",
            get_template_filters(),
            result=replace(self.result, matches=self.matches),
            journey=journey,
            query_ids={match.id for match in self.result.origin},
            is_blurred=bool(renderer.get_detector),
        )
        yield PAGE_NAME, page

    def _format_media_names(self, index: int) -> tuple[str, str]:
        """Return the names of a sighting's frame and clip. They sort in order of time."""
        camera = re.sub(r"[^A-Za-z0-9]+", "-", self.matches[index].camera or "camera")[:40]
        stem = f"{index + 1:0{max(2, len(str(len(self.matches))))}d}-{camera}"
        return f"{stem}.jpg", f"{stem}.mp4"


def _build_row(
    number: int, match: Match, frame_name: str | None, clip_name: str | None, clip_times: list[str]
) -> list[object]:
    fields = match.as_dict() | {
        "number": number,
        "probability": round(match.probability, 2),
        "frame": frame_name,
        "clip": clip_name,
        "clip_start": clip_times[0] if clip_times else None,
        "clip_end": clip_times[1] if clip_times else None,
        "path": Path(match.path).name,
    }
    return [fields[column] for column in COLUMNS]
