"""Routes for the gallery's model: what it is, and adapting it to the site."""

from fastapi import APIRouter

from reidmix.errors import InputError
from reidmix.server import schemas
from reidmix.server.dependencies import AuditWriter, CurrentService
from reidmix.storage.repositories import jobs
from reidmix.storage.repositories.jobs import JobKind

router = APIRouter(prefix="/api")


@router.get("/model")
def get_model(service: CurrentService) -> schemas.ModelStatus:
    """The gallery's model, and the latest job that adapts it."""
    with service.gallery.database.read() as transaction:
        latest_jobs = jobs.list_jobs(transaction, [JobKind.ADAPT], 1)
    header, job = service.gallery.encoder.header, next(map(service.job_queue.describe_job, latest_jobs), None)
    return schemas.ModelStatus(backbone=header.config.backbone, adapted=header.training.get("adapted"), adapting=job)


@router.post("/model/adapt", status_code=202)
def adapt_model(service: CurrentService, write_audit: AuditWriter, body: schemas.AdaptRequest) -> schemas.Job:
    """Learn the site without labels and, if that helps, change to the new model. `GET /model` shows the progress."""
    if not (job := service.job_queue.submit_unique_job(JobKind.ADAPT, body.model_dump())):
        raise InputError("the site is being learnt already")
    write_audit("adapt", minutes=body.minutes)
    return service.job_queue.describe_job(job)
