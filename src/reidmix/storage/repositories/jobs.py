"""Jobs, which are stored with their parameters so that they survive a restart."""

import time
from collections.abc import Collection
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, select

from reidmix.errors import NotFound
from reidmix.storage.database import Transaction
from reidmix.storage.schema import jobs

MAX_FINISHED_JOBS = 100  # of each kind, apart from those that have a request key


class JobKind(StrEnum):
    UPLOAD = "upload"
    ADAPT = "adapt"
    LINK = "link"
    RETENTION = "retention"
    ERASURE = "erasure"


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED_STATES = (JobState.WAITING, JobState.RUNNING)


class Job(NamedTuple):
    id: int
    kind: JobKind
    state: JobState
    parameters: dict[str, Any]
    message: str
    request_key: str | None
    created_time: float

    @property
    def is_finished(self) -> bool:
        return self.state not in UNFINISHED_STATES


def insert_job(
    transaction: Transaction, kind: JobKind, parameters: dict[str, Any], request_key: str | None = None
) -> Job:
    values = {"kind": kind, "state": JobState.WAITING, "parameters": parameters, "request_key": request_key}
    return get_job(transaction, transaction.execute(jobs.insert(), values | {"created_time": time.time()}).lastrowid)


def _fetch_jobs(transaction: Transaction, *conditions: ColumnElement[bool], limit: int | None = None) -> list[Job]:
    rows = transaction.execute(select(jobs).where(*conditions).order_by(jobs.c.id.desc()).limit(limit))
    return [Job(job_id, JobKind(kind), JobState(state), *values) for job_id, kind, state, *values in rows]


def get_job(transaction: Transaction, job_id: int) -> Job:
    if not (records := _fetch_jobs(transaction, jobs.c.id == job_id)):
        raise NotFound(f"there is no job {job_id}")
    return records[0]


def list_jobs(
    transaction: Transaction, kinds: Collection[JobKind], limit: int | None = None, before_id: int | None = None
) -> list[Job]:
    """Return the latest first."""
    conditions = [] if before_id is None else [jobs.c.id < before_id]
    return _fetch_jobs(transaction, jobs.c.kind.in_(kinds), *conditions, limit=limit)


def list_unfinished_jobs(transaction: Transaction, kinds: Collection[JobKind]) -> list[Job]:
    """Return the oldest first."""
    return _fetch_jobs(transaction, jobs.c.kind.in_(kinds), jobs.c.state.in_(UNFINISHED_STATES))[::-1]


def list_jobs_by_key(transaction: Transaction, request_key: str) -> list[Job]:
    """Return the oldest first."""
    return _fetch_jobs(transaction, jobs.c.request_key == request_key)[::-1]


def update_job(transaction: Transaction, job_id: int, state: JobState, **values: Any) -> bool:
    """Set `state` and other columns. Return False, and change nothing, if the job has finished."""
    statement = jobs.update().where(jobs.c.id == job_id, jobs.c.state.in_(UNFINISHED_STATES))
    if not transaction.execute(statement.values(state=state, **values)).rowcount:
        return False
    if state not in UNFINISHED_STATES:
        kind = get_job(transaction, job_id).kind
        is_prunable = (jobs.c.kind == kind) & jobs.c.state.not_in(UNFINISHED_STATES) & jobs.c.request_key.is_(None)
        old_ids = select(jobs.c.id).where(is_prunable, jobs.c.id != job_id).order_by(jobs.c.id.desc())
        transaction.execute(jobs.delete().where(jobs.c.id.in_(old_ids.offset(MAX_FINISHED_JOBS - 1))))
    return True


def delete_jobs(transaction: Transaction, job_ids: Collection[int]) -> None:
    transaction.execute(jobs.delete().where(jobs.c.id.in_(job_ids)))
