"""The output of the gallery's commands."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from reidmix.cli.tables import print_table
from reidmix.errors import format_truncated_list
from reidmix.gallery.analytics.counts import HourlyCount
from reidmix.gallery.identities.people import Person
from reidmix.gallery.indexing.job import Indexed
from reidmix.gallery.search.results import Result
from reidmix.matching.grading import grade_probability
from reidmix.media.times import format_time
from reidmix.progress import format_duration


def print_indexed(outcome: Indexed, total: int) -> None:
    others = {
        "there already": outcome.known,
        "left out because they were forgotten or have expired": outcome.forgotten,
        "unreadable and skipped": len(outcome.unreadable),
    }
    if outcome.empty:
        print(f"Nobody was found in {format_truncated_list(outcome.empty, 10)}.")
    if outcome.read_again:
        print(
            f"Read {outcome.read_again:,} videos and photos again: {outcome.replaced:,} sightings keep their ids, "
            f"and {outcome.removed:,} were removed."
        )
    if outcome.motionless:
        print(
            f"Left out or removed {outcome.motionless:,} motionless sightings of fixed objects, such as posters. "
            "`reidmix cameras` lists the objects."
        )
    details = "".join(f"; {count:,} {label}" for label, count in others.items() if count)
    print(f"Added {outcome.added:,}{details}. The gallery holds {total:,} images and tracks.")


def print_results(results: Sequence[Result]) -> None:
    for result in results:
        print(f"{result.query}: {result.verdict}\n")
        columns = {
            "Grade": [
                "confirmed" if match.confirmed else format_probability(match.probability) for match in result.matches
            ],
            "Person": [str(match.person or "") for match in result.matches],
            "Source": [format_relative_path(match.path) for match in result.matches],
            "Track": ["" if match.track is None else str(match.track) for match in result.matches],
            "Camera": [match.camera or "" for match in result.matches],
            "When": [match.when for match in result.matches],
            "Similarity": ["" if match.similarity is None else f"{match.similarity:.3f}" for match in result.matches],
            "Match": [{True: "yes", False: "no", None: ""}[match.match] for match in result.matches],
            "Wearing": [match.wearing for match in result.matches],
        }
        if filled_columns := {title: cells for title, cells in columns.items() if any(cells)}:
            print_table(list(filled_columns), zip(*filled_columns.values(), strict=True))
            print()


def format_probability(probability: float) -> str:
    return f"{grade_probability(probability)} {min(probability, 0.99):.0%}"


def format_relative_path(path: object) -> str:
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def print_people(people: Sequence[Person], counts: Sequence[HourlyCount], with_journeys: bool) -> None:
    print(f"{len(people):,} {'person' if len(people) == 1 else 'people'}\n")
    rows = [
        [
            str(p.id),
            p.name,
            str(len(p.tracks)),
            ", ".join(p.cameras),
            format_time(p.first, p.last) if p.first else "",
            format_duration(p.seconds),
            p.wearing,
        ]
        for p in people
    ]
    print_table(["Person", "Name", "Tracks", "Cameras", "When", "In view", "Wearing"], rows)
    print()
    if not with_journeys:
        rows = [
            [
                row["camera"] or "",
                (row["hour"] or "undated").replace(":00:00", ":00 ").replace("T", " "),
                f"{row['people']:,}",
            ]
            for row in counts
        ]
        print_table(["Camera", "Hour", "People"], rows)
    for person in people if with_journeys else ():
        if person.note:
            print(person.note, end="\n\n")
        rows = [
            [
                format_relative_path(sighting.name),
                sighting.source.camera or "",
                sighting.when,
                "confirmed" if sighting.is_verified else f"{sighting.confidence:.0%}",
            ]
            for sighting in person.tracks
        ]
        print_table(["Track", "Camera", "When", "Confidence"], rows)


def print_info(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if key not in ("cameras", "model"):
            text = (", ".join(value) or "nothing") if isinstance(value, list) else value
            print(f"{key.replace('_', ' ').capitalize()}: {text}")
    if fields.get("cameras"):
        print()
        rows = [[str(value or "") for value in camera.values()] for camera in fields["cameras"]]
        print_table(["Camera", "Sources", "Sightings", "First", "Last"], rows)
    if "model" in fields:
        print()
        print_info(fields["model"])


def prompt_for_person(photo: str, boxes: list[list[float]]) -> int | None:
    print(f"{photo} shows {len(boxes)} people. From left to right:", file=sys.stderr)
    for number, (left, top, width, height) in enumerate(boxes, 1):
        print(f"  {number}: at {left:g},{top:g}, {width:g}×{height:g} pixels", file=sys.stderr)
    number = typer.prompt("Which one?", type=int, err=True)
    return number - 1 if 1 <= number <= len(boxes) else None
