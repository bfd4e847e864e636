"""Routes for the state of the server, of its live cameras and of its jobs."""

from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Response

from reidmix.files import make_absolute
from reidmix.media.clips import encode_jpeg, render_redacted_frame
from reidmix.server import schemas
from reidmix.server.dependencies import (
    AuditWriter,
    CurrentService,
    IdCursor,
    Limit,
    PathId,
    build_media_response,
    describe_binary_response,
    format_id_cursor,
)
from reidmix.storage.repositories import cameras, jobs, state
from reidmix.storage.repositories.jobs import JobKind

router = APIRouter(prefix="/api")


@router.get("/health", responses={503: {"model": schemas.Health}})
def get_health(service: CurrentService, response: Response) -> schemas.Health:
    """503 unless the disk, retention and every live camera are healthy. It needs no token, and contains no names."""
    health = service.get_health()
    response.status_code = 200 if health.status == "ok" else 503
    return health


@router.get("/status")
def get_status(service: CurrentService) -> schemas.Status:
    """The gallery's size and cameras, the state and lag of each live camera, and the uploads' progress."""
    with service.gallery.database.read() as transaction:
        upload_jobs = jobs.list_jobs(transaction, [JobKind.UPLOAD], jobs.MAX_FINISHED_JOBS)
        return schemas.Status(
            gallery=make_absolute(service.gallery.path).name,
            sightings=state.get_counters(transaction).sighting_count,
            cameras=sorted(cameras.list_camera_names(transaction).values()),
            live=[schemas.CameraStatus(**camera.get_status()) for camera in service.cameras.values()],
            uploads=list(map(service.job_queue.describe_job, reversed(upload_jobs))),
        )


@router.get("/cameras/{name}/frame", **describe_binary_response("image/jpeg"))
def get_live_frame(
    service: CurrentService,
    name: str,
    timestamp: Annotated[
        str | None, Query(description="Any value. A new one makes a browser reload the image.")
    ] = None,
) -> Response:
    """A live camera's latest frame."""
    frame = service.cameras[name].get_preview_frame() if name in service.cameras else None
    jpeg = encode_jpeg(render_redacted_frame(frame, None, np.empty((0, 4)))) if frame else None
    return build_media_response(jpeg, "image/jpeg", f"no frame from a live camera named {name!r}")


@router.get("/jobs")
def list_jobs(
    service: CurrentService, kind: JobKind | None = None, limit: Limit = 60, cursor: IdCursor = None
) -> schemas.JobPage:
    """Uploads, adaptation, linking, retention and erasures, the latest first."""
    with service.gallery.database.read() as transaction:
        page = jobs.list_jobs(transaction, [kind] if kind else list(JobKind), limit + 1, cursor)
    next_cursor = format_id_cursor([job.id for job in page], limit)
    return schemas.JobPage(jobs=list(map(service.job_queue.describe_job, page[:limit])), next_cursor=next_cursor)


@router.get("/jobs/{id}")
def get_job(service: CurrentService, id: PathId) -> schemas.Job:
    """One job."""
    with service.gallery.database.read() as transaction:
        return service.job_queue.describe_job(jobs.get_job(transaction, id))


@router.post("/jobs/{id}/cancel")
def cancel_job(service: CurrentService, write_audit: AuditWriter, id: PathId) -> schemas.Job:
    """Stop a job. What it has committed stays. An erasure cannot be cancelled."""
    service.job_queue.cancel_job(id)
    write_audit("cancel", job=id)
    return get_job(service, id)
