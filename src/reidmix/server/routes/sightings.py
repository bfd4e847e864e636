"""Routes that list and show sightings, and stream the new ones."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from reidmix.errors import InputError
from reidmix.gallery.export.clips import Rendering
from reidmix.gallery.filters import resolve_filter
from reidmix.server import schemas
from reidmix.server.dependencies import (
    CURSOR_DESCRIPTION,
    CurrentService,
    Limit,
    Offset,
    PathId,
    build_media_response,
    describe_binary_response,
)
from reidmix.server.service import Service
from reidmix.storage.blobs import select_thumbnail
from reidmix.storage.records import Sighting
from reidmix.storage.repositories import sightings, state
from reidmix.storage.repositories.sightings import PageKey

router = APIRouter(prefix="/api")
_CURSOR_PATTERN = (
    r"^(-?[0-9]{1,15}(\.[0-9]{1,30})?(e-[0-9]{1,3})?)?_[0-9]{1,15}$"  # START_ID; START is empty if undated
)
_NO_SOURCE = "its source file is missing or has changed, or it has none"


def _describe_sighting(sighting: Sighting) -> schemas.ListedSighting:
    source = sighting.source
    return schemas.ListedSighting(
        **sighting.as_dict(), video=source.id if source.is_video and not source.is_live else None
    )


@router.get("/sightings")
def list_sightings(
    service: CurrentService,
    camera: str | None = None,
    since: str | None = None,
    until: str | None = None,
    limit: Limit = 60,
    cursor: Annotated[str | None, Query(description=CURSOR_DESCRIPTION)] = None,
    offset: Offset = 0,
) -> schemas.SightingPage:
    """Tracks and images, the latest first."""
    if cursor is not None and not re.fullmatch(_CURSOR_PATTERN, cursor):
        raise InputError("cursor: must be the `next_cursor` of a page of sightings")
    start_text, _, id_text = (cursor or "").partition("_")
    after = PageKey(float(start_text) if start_text else None, int(id_text)) if cursor else None
    with service.gallery.database.read() as transaction:
        sighting_filter = resolve_filter(transaction, camera or (), since or None, until or None)
        page, key = sightings.list_page(transaction, sighting_filter, after, limit, offset)
        total = sightings.count_sightings(transaction, sighting_filter)
    next_cursor = f"{'' if key.start_time is None else key.start_time}_{key.id}" if key else None
    return schemas.SightingPage(total=total, sightings=list(map(_describe_sighting, page)), next_cursor=next_cursor)


@router.get("/sightings/{id}")
def get_sighting(service: CurrentService, id: PathId) -> schemas.ListedSighting:
    """One sighting."""
    with service.gallery.database.read() as transaction:
        return _describe_sighting(sightings.get_sighting(transaction, id))


@router.get("/sightings/{id}/picture", **describe_binary_response("image/jpeg"))
def get_thumbnail(service: CurrentService, id: PathId) -> Response:
    """A crop of the person."""
    with service.gallery.database.read() as transaction:
        blob = sightings.read_blob(transaction, sightings.get_sighting(transaction, id))
    return Response(select_thumbnail(blob.crops).jpeg, media_type="image/jpeg")


def _render_sighting(service: Service, sighting_id: int, with_clip: bool) -> Rendering:
    with service.gallery.database.read() as transaction:
        sighting = sightings.get_sighting(transaction, sighting_id)
    return service.create_renderer(blur=False).render_sighting(sighting, with_clip)


@router.get("/sightings/{id}/frame", **describe_binary_response("image/jpeg"))
def get_frame(service: CurrentService, id: PathId) -> Response:
    """A whole frame, with the person in a box."""
    problem = f"no frame for sighting {id}: {_NO_SOURCE}"
    return build_media_response(_render_sighting(service, id, with_clip=False).frame, "image/jpeg", problem)


@router.get("/sightings/{id}/clip", **describe_binary_response("video/mp4"))
def get_clip(service: CurrentService, id: PathId) -> Response:
    """A short clip, with the person in a box."""
    problem = f"no clip for sighting {id}: {_NO_SOURCE}"
    return build_media_response(_render_sighting(service, id, with_clip=True).clip, "video/mp4", problem)


@router.get("/events", **describe_binary_response("text/event-stream"))
def stream_events(
    service: CurrentService, last_event_id: Annotated[int | None, Header(ge=0, le=schemas.MAX_ID)] = None
) -> Response:
    """Each new sighting, as a server-sent event. With Last-Event-ID, those that were missed come first."""

    def list_new_sightings(last_id: int) -> list[Sighting]:
        with service.gallery.database.read() as transaction:
            return sightings.list_after_id(transaction, last_id, 500)

    async def generate_events(last_id: int) -> AsyncIterator[str]:
        while not service.stopped.is_set():
            for sighting in (new_sightings := await run_in_threadpool(list_new_sightings, last_id)):
                yield f"id: {sighting.id}\nevent: sighting\ndata: {_describe_sighting(sighting).model_dump_json()}\n\n"
                last_id = sighting.id
            if not new_sightings:
                yield ":\n\n"  # a comment, by which a closed connection is noticed
                await asyncio.sleep(0.5)

    if last_event_id is None:
        with service.gallery.database.read() as transaction:
            last_event_id = state.get_counters(transaction).last_sighting_id
    return StreamingResponse(generate_events(last_event_id), 200, {"X-Accel-Buffering": "no"}, "text/event-stream")
