"""Routes that list, play and upload videos."""

import asyncio
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from starlette.requests import ClientDisconnect

from reidmix.errors import InputError
from reidmix.files import open_atomic
from reidmix.gallery import uploads
from reidmix.gallery.boxes import read_timed_boxes
from reidmix.media.times import parse_time
from reidmix.server import schemas
from reidmix.server.dependencies import (
    AuditWriter,
    CurrentService,
    IdCursor,
    Limit,
    Offset,
    PathId,
    build_media_response,
    describe_binary_response,
    format_id_cursor,
)
from reidmix.storage.records import Source, SourceKind, format_timestamp
from reidmix.storage.repositories import sightings, sources
from reidmix.storage.repositories.jobs import JobKind
from reidmix.storage.repositories.sightings import SourceSummary

router = APIRouter(prefix="/api")
EXCERPT_SECONDS = 10
Second = Annotated[float, Query(ge=0, le=1e8, description="From the video's start.")]
_RAW_BODY = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}


def _describe_video(source: Source, summary: SourceSummary) -> dict[str, Any]:
    return {
        "id": source.id,
        "name": source.path.name,
        "camera": source.camera,
        "start": format_timestamp(source.get_time(0)),
        "tracks": summary.sighting_count,
        "cover": summary.first_sighting_id,
        "last_second": summary.last_second,
    }


@router.get("/videos")
def list_videos(
    service: CurrentService, limit: Limit = 60, cursor: IdCursor = None, offset: Offset = 0
) -> schemas.VideoPage:
    """The indexed video files, the latest first."""
    with service.gallery.database.read() as transaction:
        videos = sources.list_video_page(transaction, cursor, limit + 1, offset)
        summaries = sightings.summarize_sources(transaction, ids := [video.id for video in videos])
        return schemas.VideoPage(
            total=sources.count_sources(transaction, SourceKind.VIDEO),
            videos=[schemas.Video(**_describe_video(video, summaries[video.id])) for video in videos[:limit]],
            next_cursor=format_id_cursor(ids, limit),
        )


def _get_source(service: CurrentService, source_id: int) -> Source:
    with service.gallery.database.read() as transaction:
        return sources.get_video(transaction, source_id)


@router.get("/videos/{id}")
def get_video(service: CurrentService, id: PathId, start: Second = 0) -> schemas.VideoDetail:
    """A video, with the boxes of ten seconds of it."""
    video, tracks = service.create_renderer(blur=False).open_video(source := _get_source(service, id)), []
    with service.gallery.database.read() as transaction:
        summary = sightings.summarize_sources(transaction, [id])[id]
        if video:
            for sighting in sightings.list_by_seconds(transaction, id, start, start + EXCERPT_SECONDS):
                seconds, boxes = read_timed_boxes(transaction, sighting, id)
                rows = np.c_[seconds, boxes / ([video.width, video.height] * 2)].round(4)
                rows = rows[(seconds >= start - 0.5) & (seconds <= start + EXCERPT_SECONDS + 0.5)]
                tracks.append(schemas.SightingBoxes(id=sighting.id, person=sighting.person, boxes=rows.tolist()))
    duration = max(summary.last_second, len(video) / video.frame_rate if video else 0)
    return schemas.VideoDetail(
        **_describe_video(source, summary), is_available=video is not None, seconds=duration, sightings=tracks
    )


@router.get("/videos/{id}/excerpt", **describe_binary_response("video/mp4"))
def get_excerpt(service: CurrentService, id: PathId, start: Second = 0) -> Response:
    """Ten seconds of a video, as MP4. People who were erased are blurred."""
    clip = service.create_renderer(blur=False).render_excerpt(_get_source(service, id), start, start + EXCERPT_SECONDS)
    problem = f"no excerpt of video {id} at {start:g} s: its file is missing or has changed, or ends before that"
    return build_media_response(clip, "video/mp4", problem)


@router.post("/videos", status_code=202, openapi_extra=_RAW_BODY)
async def upload_video(
    request: Request,
    service: CurrentService,
    write_audit: AuditWriter,
    name: str,
    camera: Annotated[str | None, Query(max_length=100)] = None,
    start: Annotated[str | None, Query(description="When it began. This replaces any date that it has.")] = None,
    default_start: Annotated[str | None, Query(description="When it began, if it has no date.")] = None,
) -> schemas.Job:
    """Send a video as the request's body. A job indexes it."""
    times = {"start": start, "default_start": default_start}
    options = {key: parse_time(time).isoformat() for key, time in times.items() if time}
    options |= {"camera": camera} if camera else {}
    # These calls may wait for the gallery's lock, so they stay out of the thread pool that answers other requests.
    path = await asyncio.to_thread(uploads.create_upload, service.gallery.database, name)
    try:
        async with contextmanager_in_threadpool(open_atomic(path, private=True)) as file:
            async for part in request.stream():
                await run_in_threadpool(file.write, part)
        await run_in_threadpool(write_audit, "upload", upload=path.parent.name)
        parameters = {"directory": path.parent.name, "name": path.name, "options": options}
        job = await asyncio.to_thread(service.job_queue.submit_job, JobKind.UPLOAD, parameters)
    except BaseException as error:
        service.discard_upload(path.parent.name)
        if isinstance(error, ClientDisconnect):
            raise InputError(f"{path.name}: the upload was cut off") from error
        raise
    return service.job_queue.describe_job(job)
