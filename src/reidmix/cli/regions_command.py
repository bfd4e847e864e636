"""The `cameras` command, with what it prints and asks."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import reidmix
from reidmix.cli.gallery_commands import GalleryPath
from reidmix.cli.options import Json, app
from reidmix.errors import InputError

if TYPE_CHECKING:
    from reidmix.gallery.cameras.settings import Camera, RegionEffect

_POLYGON = "X,Y,X,Y,..."


@app.command()
def cameras(
    gallery: GalleryPath,
    name: Annotated[str | None, Argument(help="The camera to show or change.", metavar="[NAME]")] = None,
    ignore_regions: Annotated[
        list[str] | None, Option("--ignore-region", metavar=_POLYGON, help="Store nobody who stands in this polygon.")
    ] = None,
    privacy_masks: Annotated[
        list[str] | None,
        Option("--privacy-mask", metavar=_POLYGON, help="Store, show and export nothing under this polygon."),
    ] = None,
    region_ids: Annotated[
        list[int] | None, Option("--remove-region", metavar="ID", help="Remove an ignored region or a privacy mask.")
    ] = None,
    object_ids: Annotated[
        list[int] | None,
        Option("--remove-fixed-object", metavar="ID", help="Keep the motionless sightings at this object's box."),
    ] = None,
    new: Annotated[bool, Option("--new", help="NAME is a new camera, although it resembles another.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Count what would be deleted, and change nothing.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """List cameras, and set their ignored regions and privacy masks.

    Coordinates are fractions of the frame's width and height. Two points are the corners of a rectangle. A new region
    also applies to what is stored.
    """
    effect = None
    with reidmix.Gallery(gallery) as open_gallery:
        if not (ignore_regions or privacy_masks or region_ids or object_ids):
            records = open_gallery.list_cameras(name)
        elif name is None:
            raise InputError("give the camera's NAME after the gallery")
        else:
            effect = open_gallery.update_camera(
                name,
                ignore_regions=ignore_regions or (),
                privacy_masks=privacy_masks or (),
                remove_regions=region_ids or (),
                remove_fixed_objects=object_ids or (),
                new=new,
                dry_run=dry_run,
                confirm=_confirm_effect if sys.stdin.isatty() and not yes else None,
                client="command line",
            )
            if effect is None:
                sys.exit("Nothing was changed. --yes changes without asking.")
            records = [] if dry_run else open_gallery.list_cameras()
    if as_json:
        fields = {"effect": effect._asdict()} if effect else {}
        print(json.dumps({"cameras": [camera.as_dict() for camera in records], **fields}))
        return
    if effect and (ignore_regions or privacy_masks):
        print(_format_effect(effect, is_done=not dry_run))
    if effect and dry_run:
        print("Nothing was changed, because of --dry-run.")
        return
    if region_ids or object_ids:
        print("Index this camera's footage again to add the people who were left out.")
    _print_cameras(records)


def _confirm_effect(effect: RegionEffect) -> bool:
    print(_format_effect(effect, is_done=False), file=sys.stderr)
    try:
        return typer.confirm("Go on?", err=True)
    except typer.Abort:  # standard input is closed
        return False


def _format_effect(effect: RegionEffect, is_done: bool) -> str:
    verb = "were" if is_done else "would be"
    lines = [f"{effect.deleted:,} stored sightings {verb} deleted, and {effect.redacted:,} {verb} partly blacked out."]
    if effect.unverifiable:
        lines.append(
            f"{effect.unverifiable:,} of the deleted cannot be compared with the mask: "
            "their frame size is not stored and their file is unavailable, or their crops are damaged."
        )
    if effect.uploads:
        lines.append(f"{effect.uploads:,} uploaded videos {verb} replaced by masked copies.")
    return "\n".join(lines)


def _print_cameras(records: Sequence[Camera]) -> None:
    from reidmix.cli.tables import print_table

    print_table(["Camera", "Sources", "Sightings"], ([c.name, f"{c.sources:,}", f"{c.sightings:,}"] for c in records))
    rows = []
    for camera in records:
        for region in camera.regions:
            kind = "ignored region" if region.kind == "ignore" else "privacy mask"
            rows.append([camera.name, kind, str(region.id), " ".join(map(_format_numbers, region.points))])
        for object_id, box in camera.fixed_objects.items():
            rows.append([camera.name, "fixed object", str(object_id), _format_numbers(box)])
    if rows:
        print()
        print_table(["Camera", "Kind", "Id", "Points"], rows)


def _format_numbers(numbers: Iterable[float]) -> str:
    return ",".join(f"{number:g}" for number in numbers)
