"""Routes that take images: search, export, embed, and adding frames."""

import json
import secrets
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from tempfile import TemporaryFile
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, File, Form, Response, UploadFile
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from reidmix.errors import InputError
from reidmix.gallery.export.archive import Export
from reidmix.gallery.indexing.discovery import is_scene
from reidmix.gallery.search.results import Result
from reidmix.media.boxes import parse_box
from reidmix.media.images import read_image
from reidmix.server import schemas
from reidmix.server.dependencies import AuditWriter, CurrentService, describe_binary_response
from reidmix.server.schemas import BodyId
from reidmix.text import to_valid_text

router = APIRouter(prefix="/api")
MAX_IMAGES, MAX_MATCHES = 64, 500
_CHUNK_BYTES = 2**20


class AmbiguousPhoto(InputError):
    def __init__(self, boxes: list[list[float]]) -> None:
        super().__init__(f"the photo shows {len(boxes)} people; give one of their boxes as `box`")
        self.boxes = boxes


def _read_uploads(files: Sequence[UploadFile]) -> list[bytes]:
    if len(files) > MAX_IMAGES:
        raise InputError(f"a request takes at most {MAX_IMAGES} images")
    return [file.file.read() for file in files]


def _refuse_ambiguous_photo(_: str, boxes: list[list[float]]) -> int:
    raise AmbiguousPhoto(boxes)


def _parse_search(
    service: CurrentService,
    image: Annotated[Sequence[UploadFile], File(description="Crops or photos.")] = (),
    track: Annotated[BodyId | None, Form(description="A sighting's id, in place of images.")] = None,
    person: Annotated[BodyId | None, Form(description="A person's id, in place of images.")] = None,
    wearing: Annotated[str | None, Form(description="Clothes in English, alone or with any of those.")] = None,
    box: Annotated[str | None, Form(description="left,top,width,height of the person in the photo.")] = None,
    same_person: Annotated[bool, Form(description="The images show one person.")] = False,
    confirmed: Annotated[
        list[BodyId] | None, Form(max_length=MAX_MATCHES, description="Matches that join the query.")
    ] = None,
    camera: Annotated[list[str] | None, Form(description="Search only these cameras.")] = None,
    since: Annotated[str | None, Form()] = None,
    until: Annotated[str | None, Form()] = None,
    top: Annotated[int, Form(ge=1, le=MAX_MATCHES, description="It does not limit an export.")] = 10,
) -> Callable[..., list[Result]]:
    return partial(
        service.gallery.search,
        _read_uploads(image),
        track=track,
        person=person,
        wearing=wearing,
        box=parse_box(box) if box else None,
        same_person=same_person,
        confirmed=confirmed or [],
        cameras=camera or [],
        since=since,
        until=until,
        top=top,
        detector=service.detector,
        choose=_refuse_ambiguous_photo,
    )


RunSearch = Annotated[Callable[..., list[Result]], Depends(_parse_search)]


@router.post("/search", response_model_exclude_unset=True)
def search_gallery(run_search: RunSearch, service: CurrentService, write_audit: AuditWriter) -> schemas.SearchResponse:
    """Find where else a person was. The answer is that of `reidmix search --json`."""
    with service.search_slots:
        results = run_search()
    write_audit(
        "search",
        queries=[[match.id for match in result.origin] or result.query for result in results],
        hits=[m.id for r in results for m in r.matches if m.grade != "unlikely"],
    )
    return schemas.SearchResponse(results=[schemas.SearchResult(**result.as_dict()) for result in results])


@router.post("/handover", **describe_binary_response("application/zip"))
def export_journey(
    run_search: RunSearch,
    service: CurrentService,
    write_audit: AuditWriter,
    blur: Annotated[bool, Form(description="Blur the other people.")] = True,
    rejected: Annotated[list[BodyId] | None, Form(description="Matches to leave out.")] = None,
) -> Response:
    """Export the person's own, confirmed and likely sightings. The answer is what `--clips` writes, as a ZIP file."""
    result, *other_results = run_search(top=None)
    if not result.pictures:
        raise InputError("a description fits many people; give one of its matches as `track`")
    if other_results:
        raise InputError("an export is of one person; give one image, or set `same_person`")
    export = Export.from_result(replace(result, matches=[m for m in result.matches if m.id not in (rejected or ())]))
    write_audit("export", sightings=[match.id for match in export.matches], blur=blur)
    with ExitStack() as cleanup:
        file = cleanup.enter_context(TemporaryFile(dir=service.gallery.path))  # on the gallery's disk, with no name
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in export.build_files(service.create_renderer(blur)):
                archive.writestr(f"journey/{name}", to_valid_text(content) if isinstance(content, str) else content)
        headers = {"Content-Disposition": 'attachment; filename="journey.zip"', "Content-Length": str(file.tell())}
        file.seek(0)
        chunks, close_file = iter(partial(file.read, _CHUNK_BYTES), b""), BackgroundTask(cleanup.pop_all().close)
    return StreamingResponse(chunks, 200, headers, "application/zip", close_file)


@router.post("/embed")
def embed_crops(
    service: CurrentService, image: Annotated[list[UploadFile], File(description="Crops.")]
) -> schemas.EmbedResponse:
    """Turn crops of people into unit vectors, with the gallery's model."""
    return schemas.EmbedResponse(embeddings=service.gallery.encoder.embed(_read_uploads(image)).tolist())


@router.post("/add")
def add_frame(
    service: CurrentService,
    image: UploadFile,
    camera: Annotated[str, Form(min_length=1, max_length=100)],
    boxes: Annotated[str | None, Form(description="JSON: left, top, right, bottom of each person.")] = None,
    ids: Annotated[str | None, Form(description="JSON: a tracker's id for each box.")] = None,
    timestamp: Annotated[str | None, Form(alias="time", description="ISO 8601. By default, now.")] = None,
) -> schemas.AddResponse:
    """Add one frame of a camera with its tracked boxes or, without boxes, one crop of a person."""
    if camera.casefold() in map(str.casefold, service.cameras):
        raise InputError(f"{camera}: is a live camera of this server; use another name")
    frame_image = read_image(_read_uploads([image])[0])
    try:
        xyxy = json.loads(boxes) if boxes else [[0, 0, *frame_image.size]]
        track_ids = np.array(json.loads(ids or "[]") if boxes else [secrets.randbelow(2**31)], object)
    except (ValueError, RecursionError) as error:
        raise InputError(f"boxes and ids must be JSON lists: {error}") from error
    if not boxes and is_scene(frame_image):
        raise InputError("the image is too wide to be one person; give its boxes and ids")
    service.gallery.add(frame_image, xyxy, track_ids, channels="rgb", camera=camera, time=timestamp)
    service.last_frame_times[camera] = time.monotonic()
    if not boxes:
        service.gallery.flush(camera)
    return schemas.AddResponse(boxes=track_ids.size)
