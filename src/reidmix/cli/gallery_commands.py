"""The commands that track people, and keep and search a gallery."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import reidmix
from reidmix.cli.options import (
    DetectorName,
    Device,
    FalseMatches,
    Fps,
    Json,
    Model,
    Overwrite,
    Precision,
    Report,
    Rerank,
    app,
)
from reidmix.errors import InputError

GalleryPath = Annotated[Path, Argument(help="The gallery's directory.", metavar="GALLERY")]
Calibrate = Annotated[bool, Option("--calibrate/--raw", help="Allow for each camera's own look.")]
Keep = Annotated[str | None, Option(metavar="30d", help="Delete the footage that is older than this.")]
MaxSize = Annotated[str | None, Option(metavar="500GB", help="Delete the oldest footage beyond this size.")]
_TRACK, _TIME = "SOURCE:ID", "DATETIME"


@app.command()
def track(
    footage: Annotated[Path, Argument(help="A video, or a directory of its frames.", metavar="VIDEO|FRAMES")],
    out: Annotated[Path, Option(metavar="FILE.txt", help="The boxes, in MOTChallenge's format.")],
    video: Annotated[Path | None, Option(metavar="FILE.mp4", help="Also write a copy with the boxes drawn.")] = None,
    detector: DetectorName = None,
    model: Annotated[str, Option(help="The model that tells people apart.")] = "fast",
    fps: Fps = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Find and follow the people in a video."""
    result = reidmix.track(
        footage,
        out,
        video=video,
        detector=detector,
        model=model,
        fps=fps,
        overwrite=overwrite,
        device=device,
        precision=precision,
    )
    print(*filter(None, (out, video)), sep="\n")
    print(f"{result.tracks:,} tracks with {result.boxes:,} boxes, in {result.frames:,} frames", file=sys.stderr)


@app.command()
def index(
    gallery: GalleryPath,
    inputs: Annotated[
        list[Path] | None,
        Argument(help="Videos, photos, crops, directories of them, or CSV files.", metavar="INPUT..."),
    ] = None,
    model: Model = None,
    camera: Annotated[str | None, Option(metavar="NAME", help="The camera that took the inputs.")] = None,
    boxes: Annotated[Path | None, Option(metavar="FILE", help="One video's boxes, if you have them already.")] = None,
    start: Annotated[
        str | None,
        Option(metavar=_TIME, help="When the video began, as 2026-03-01T08:30. Of several, only the undated."),
    ] = None,
    fps: Fps = None,
    detector: DetectorName = None,
    restore: Annotated[bool, Option("--restore", help="Also add what was once forgotten.")] = False,
    detect_again: Annotated[
        bool, Option("--detect-again", help="Replace the inputs' stored tracks by newly detected ones.")
    ] = False,
    rebuild: Annotated[bool, Option("--rebuild", help="Change the gallery's model to --model.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Add videos, photos or crops to a gallery. Only what is new is added."""
    from reidmix.cli import gallery_tables

    with reidmix.Gallery(gallery, device=device, precision=precision) as open_gallery:
        if rebuild:
            open_gallery.rebuild(model)
            print(f"Rebuilt {len(open_gallery):,} images and tracks.")
        if inputs or not rebuild:
            outcome = open_gallery.index(
                inputs or [],
                model=model,
                camera=camera,
                boxes=boxes,
                start=start,
                fps=fps,
                detector=detector,
                restore=restore,
                detect_again=detect_again,
            )
            gallery_tables.print_indexed(outcome, len(open_gallery))
            raise typer.Exit(1 if outcome.unreadable else 0)


@app.command()
def search(
    gallery: GalleryPath,
    images: Annotated[
        list[Path] | None, Argument(help="Crops or photos; each is a query.", metavar="[IMAGE]...")
    ] = None,
    track: Annotated[str | None, Option(metavar=_TRACK, help="Search for a track of the gallery instead.")] = None,
    person: Annotated[int | None, Option(metavar="ID", help="Search for a person, as `people` lists them.")] = None,
    at: Annotated[str | None, Option(metavar="VIDEO@TIME", help="Search for whoever is in view then.")] = None,
    wearing: Annotated[
        str | None, Option(metavar="TEXT", help="Clothes, alone or with a photo: 'red jacket, blue jeans, no hat'.")
    ] = None,
    box: Annotated[str | None, Option(metavar="LEFT,TOP,WIDTH,HEIGHT", help="The person, in a larger image.")] = None,
    same_person: Annotated[bool, Option("--same-person", help="The images show one person.")] = False,
    taken_by: Annotated[str | None, Option(metavar="NAME", help="The gallery's camera that took the images.")] = None,
    top: Annotated[int, Option(help="How many matches to show.")] = 10,
    cameras: Annotated[list[str] | None, Option("--camera", metavar="NAME", help="Search only this camera.")] = None,
    since: Annotated[str | None, Option(metavar=_TIME, help="Search only from this time on.")] = None,
    until: Annotated[str | None, Option(metavar=_TIME, help="Search only up to this time.")] = None,
    false_matches: FalseMatches = None,
    calibrate: Calibrate = True,
    rerank: Rerank = False,
    as_json: Json = False,
    detector: DetectorName = None,
    report: Report = None,
    clips: Annotated[Path | None, Option(metavar="DIR", help="Export frames and clips to this directory.")] = None,
    blur: Annotated[bool, Option("--blur/--no-blur", help="Blur the other people in the clips.")] = True,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Find where else a person was."""
    from reidmix.cli.preloading import open_gallery_with_model
    from reidmix.media.boxes import parse_box

    open_gallery = (
        open_gallery_with_model(gallery, device, precision)
        if images
        else reidmix.Gallery(gallery, device=device, precision=precision)
    )
    from reidmix.cli import gallery_tables  # it imports SQLAlchemy, so it must follow

    with open_gallery:
        results = open_gallery.search(
            images or [],
            track=track,
            person=person,
            at=at,
            wearing=wearing,
            box=None if box is None else parse_box(box),
            same_person=same_person,
            taken_by=taken_by,
            top=top,
            cameras=cameras or [],
            since=since,
            until=until,
            false_matches=false_matches,
            calibrate=calibrate,
            rerank=rerank,
            detector=detector,
            choose=gallery_tables.prompt_for_person if sys.stdin.isatty() else None,
            report=report,
            clips=clips,
            client="command line",
            blur=blur,
            overwrite=overwrite,
        )
    if as_json:
        print(json.dumps({"results": [result.as_dict() for result in results]}))
    else:
        gallery_tables.print_results(results)
    if clips:
        print(f"To hand over: {clips / 'index.html'} and the files beside it", file=sys.stderr)


@app.command()
def link(
    gallery: GalleryPath,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Also write a table. Boxes with the new ids go in a directory beside it."),
    ] = None,
    relink: Annotated[bool, Option("--relink", help="Link all tracks again. Ids and corrections are kept.")] = False,
    threshold: Annotated[float | None, Option(help="Link by this cosine similarity alone.")] = None,
    calibrate: Calibrate = True,
    overwrite: Overwrite = False,
) -> None:
    """Give a gallery's new tracks to people."""
    with reidmix.Gallery(gallery) as open_gallery:
        links = open_gallery.link(threshold=threshold, calibrate=calibrate, relink=relink)
    if out:
        print(*links.write(out, overwrite), sep="\n")
    print(f"{len(links.sighting_ids):,} sightings of {links.people:,} people", file=sys.stderr)


@app.command()
def people(
    gallery: GalleryPath,
    person: Annotated[int | None, Option(metavar="ID", help="Show this person's journey, or correct them.")] = None,
    merge: Annotated[str | None, Option(metavar="ID,ID...", help="These people are one.")] = None,
    split: Annotated[
        list[str] | None, Option(metavar=_TRACK, help="Give this track to a new person, or to --person.")
    ] = None,
    name: Annotated[str | None, Option(help="A name or label for --person.")] = None,
    note: Annotated[str | None, Option(help="A note on --person.")] = None,
    as_json: Json = False,
    report: Report = None,
    overwrite: Overwrite = False,
) -> None:
    """List, report and correct a gallery's people."""
    from reidmix.cli import gallery_tables
    from reidmix.gallery.analytics.counts import list_hourly_counts

    with reidmix.Gallery(gallery) as open_gallery:
        if merge is not None:
            if not re.fullmatch(r"\d+([, ]+\d+)*", merge.strip()):
                raise InputError(f"--merge takes ids such as 3,7, not {merge!r}")
            person = open_gallery.merge(*([person] if person else []), *map(int, re.findall(r"\d+", merge)))
        if split:
            person = open_gallery.split(split, to=person)
        if name is not None or note is not None:
            if person is None:
                raise InputError("--name and --note need --person")
            open_gallery.annotate(person, name=name, note=note)
        records = open_gallery.people(None if person is None else [person], report=report, overwrite=overwrite)
    hourly_counts = list_hourly_counts(sighting for record in records for sighting in record.tracks)
    if as_json:
        print(json.dumps({"people": [record.as_dict() for record in records], "counts": hourly_counts}))
    else:
        gallery_tables.print_people(records, hourly_counts, with_journeys=person is not None)


@app.command()
def forget(
    gallery: GalleryPath,
    sources: Annotated[list[str] | None, Argument(help="Indexed files or directories.", metavar="[SOURCE]...")] = None,
    tracks: Annotated[list[str] | None, Option("--track", metavar=_TRACK, help="A track.")] = None,
    cameras: Annotated[list[str] | None, Option("--camera", metavar="NAME", help="A camera's footage.")] = None,
    person_ids: Annotated[list[int] | None, Option("--person", metavar="ID", help="All tracks of a person.")] = None,
    photos: Annotated[
        list[Path] | None, Option("--photo", metavar="IMAGE", help="The likely matches of this person.")
    ] = None,
    before: Annotated[str | None, Option(metavar="DATE|30d", help="Footage that ended before then.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be removed, and remove nothing.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove footage or people from a gallery for good. Your own files stay.

    --camera with --before removes only that camera's old footage. Neither can be combined with anything else.
    """
    from reidmix.cli import erasure_prompts

    is_interactive = sys.stdin.isatty() and not (yes or dry_run)
    with erasure_prompts.report_interrupt(), reidmix.Gallery(gallery) as open_gallery:
        selection = open_gallery.forget(
            sources or None,
            tracks=tracks or None,
            cameras=cameras or None,
            people=person_ids or None,
            photos=photos or None,
            before=before,
            dry_run=dry_run,
            select_remaining=erasure_prompts.prompt_for_remaining if is_interactive else lambda _: (),
            confirm=lambda selected: erasure_prompts.confirm_erasure(selected, yes),
            client="command line",
        )
    if selection is None:
        sys.exit("Nothing was removed. --yes removes without asking.")
    erasure_prompts.print_erasure_result(selection, gallery, dry_run)


@app.command()
def expire(gallery: GalleryPath, keep: Keep = None, max_size: MaxSize = None) -> None:
    """Delete a gallery's oldest footage, by age or by size, without asking. Your own files stay."""
    with reidmix.Gallery(gallery) as open_gallery:
        expired = open_gallery.expire(keep=keep, max_size=max_size, client="command line")
    print(f"Deleted {expired.sightings:,} sightings and {expired.sources:,} sources.")


@app.command()
def info(
    location: Annotated[
        str, Argument(help="A gallery, a run, a model file, default, fast or large.", metavar="GALLERY|MODEL")
    ],
    as_json: Json = False,
) -> None:
    """Say what a gallery or a model holds."""
    from reidmix.cli import gallery_tables

    if as_json:
        print(json.dumps(reidmix.info(location)))
    else:
        gallery_tables.print_info(reidmix.info(location))


@app.command()
def serve(
    gallery: GalleryPath,
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    cameras: Annotated[
        list[str] | None, Option("--camera", metavar="NAME=URL", help="A live stream or a device.")
    ] = None,
    keep: Keep = None,
    max_size: MaxSize = None,
    hosts: Annotated[list[str] | None, Option("--allow-host", metavar="NAME", help="The name of a proxy.")] = None,
    model: Model = None,
    detector: DetectorName = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Open a gallery as a web app and an HTTP API, and keep it current from live cameras."""
    reidmix.serve(
        gallery,
        port=port,
        host=host,
        cameras=cameras or [],
        keep=keep,
        max_size=max_size,
        allowed_hosts=hosts or [],
        model=model,
        detector=detector,
        device=device,
        precision=precision,
    )
