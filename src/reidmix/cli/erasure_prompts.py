"""What `forget` prints and asks."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from reidmix.cli.gallery_tables import format_probability, format_relative_path
from reidmix.errors import format_truncated_list
from reidmix.gallery.erasure.selection import RemainingMatch, Selection
from reidmix.storage.records import Sighting

MAX_PROMPT_LINES = 50


@contextmanager
def report_interrupt() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. The erasure may be unfinished; repeat the command to finish it.", file=sys.stderr)
        raise


def format_selection(selection: Selection, max_lines: int = sys.maxsize) -> str:
    lines = [str(source.path) for source in selection.sources]
    for sighting in selection.sightings:
        grade = f", {selection.grades[sighting.id]}" if sighting.id in selection.grades else ""
        lines.append(_format_sighting(sighting) + grade)
    if not lines:
        return "This removes nothing."
    listing = format_truncated_list(lines, max_lines, "\n  ") + (
        "; --dry-run lists them all" if len(lines) > max_lines else ""
    )
    return f"This removes {selection.pictures:,} pictures and their vectors for good:\n  {listing}"


def format_remaining(matches: Sequence[RemainingMatch]) -> str:
    lines = [
        f"\n  --track {match.sighting.id}   {format_probability(match.probability)}: {_format_sighting(match.sighting)}"
        for match in matches
    ]
    subject = "1 sighting stays" if len(matches) == 1 else f"{len(matches):,} sightings stay"
    return (
        f"{subject} that may show the same person. Each percentage compares the sighting with the person's "
        f"other sightings or with the photo, whichever is higher:{''.join(lines)}"
    )


def format_erasure_commands(matches: Sequence[RemainingMatch], gallery: Path) -> str:
    """Return the commands that erase the likely `matches`, and all of them."""
    likely_matches = [match for match in matches if match.grade == "likely"]
    return "\n".join(
        f"To erase {label}: reidmix forget {shlex.quote(str(gallery))} "
        + " ".join(f"--track {match.sighting.id}" for match in group)
        for label, group in (("the likely ones", likely_matches), ("all of them", matches))
        if group
    )


def _format_sighting(sighting: Sighting) -> str:
    subject = "a person in" if sighting.track is None else f"track {sighting.track} of"
    person = f", person {sighting.person}" if sighting.person else ""
    return f"{subject} {format_relative_path(sighting.source.path)} {sighting.when}".rstrip() + person


def prompt_for_remaining(selection: Selection) -> list[int]:
    """Ask which of the remaining matches to erase as well. Return their sighting ids."""
    print(format_remaining(selection.remaining), file=sys.stderr)
    all_ids = [match.sighting.id for match in selection.remaining]
    ids_by_word = {str(sighting_id): [sighting_id] for sighting_id in all_ids} | {"all": all_ids}
    ids_by_word["likely"] = [match.sighting.id for match in selection.remaining if match.grade == "likely"]
    while True:
        answer = typer.prompt("Erase which of these too? Give ids, likely, all, or none", default="none", err=True)
        words = [word for word in re.findall(r"[^\s,]+", answer.lower()) if word not in ("none", "--track")]
        if not (unknown_words := [word for word in words if word not in ids_by_word]):
            return [sighting_id for word in words for sighting_id in ids_by_word[word]]
        print(f"Not in the list: {format_truncated_list(unknown_words)}", file=sys.stderr)


def confirm_erasure(selection: Selection, is_confirmed: bool) -> bool:
    print(format_selection(selection, MAX_PROMPT_LINES), file=sys.stderr)
    try:
        return is_confirmed or typer.confirm("Go on?", err=True)
    except typer.Abort:  # standard input is closed
        return False


def print_erasure_result(selection: Selection, gallery: Path, is_dry_run: bool) -> None:
    if is_dry_run:
        print(format_selection(selection))
    elif not selection.is_empty:
        print(f"Removed {selection.pictures:,} pictures and their vectors.")
    elif not selection.is_resumed:
        print("Nothing was erased: no sighting was selected.")
    if selection.is_resumed:
        print("An interrupted run of this erasure " + ("is unfinished." if is_dry_run else "is now finished."))
    if selection.remaining:
        print(format_remaining(selection.remaining))
        print(format_erasure_commands(selection.remaining, gallery))
    if is_dry_run:
        print("Nothing was removed, because of --dry-run.")
