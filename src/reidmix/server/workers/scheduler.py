"""Deciding when the background work is due: linking, retention, and refreshing the search index."""

import math
import time
from dataclasses import asdict

from reidmix.gallery.gallery import Gallery
from reidmix.gallery.retention import is_expiry_due
from reidmix.server.workers.job_handlers import JobHandlers
from reidmix.server.workers.job_queue import JobQueue
from reidmix.storage.repositories import jobs, people, state
from reidmix.storage.repositories.jobs import JobKind

MAX_LINK_DELAY_SECONDS = 60.0  # for which linking waits while more sightings keep arriving
EXPIRY_INTERVAL_SECONDS = 3600.0
MIN_EXPIRY_INTERVAL_SECONDS = 60.0  # after a failure, or while the gallery is over its size limit
_MIN_PREPARED_SIGHTINGS = 1000  # a smaller index loads quickly enough when it is needed


class Scheduler:
    """Its methods are called periodically, each from one thread."""

    def __init__(self, gallery: Gallery, job_queue: JobQueue, handlers: JobHandlers) -> None:
        self._gallery, self._job_queue, self._handlers = gallery, job_queue, handlers
        self._previous_work: object = None
        self._submitted_work: object = None
        self._pending_time = math.inf  # since when sightings have waited to be linked
        self._submit_time = self._expiry_time = -math.inf

    def schedule_linking(self) -> None:
        """Submit a job once new sightings stop arriving. Retry a failed or cancelled one after a delay."""
        open_ids, now = self._gallery.list_open_sighting_ids(), time.monotonic()
        with self._gallery.database.read() as transaction:
            unlinked_ids = set(people.list_unlinked_ids(transaction, len(open_ids) + 1)).difference(open_ids)
            unfinished_jobs = jobs.list_unfinished_jobs(transaction, [JobKind.UPLOAD, JobKind.LINK])
            work = state.get_position(transaction), open_ids
        is_idle, self._previous_work = work == self._previous_work and not unfinished_jobs, work
        self._pending_time = min(self._pending_time, now) if unlinked_ids else math.inf
        is_overdue = now - max(self._pending_time, self._submit_time) > MAX_LINK_DELAY_SECONDS
        if unlinked_ids and (is_overdue or (is_idle and work != self._submitted_work)):
            self._submitted_work, self._submit_time = work, now
            self._job_queue.submit_unique_job(JobKind.LINK, {})

    def schedule_expiry(self) -> None:
        policy, elapsed_seconds = self._handlers.retention, time.monotonic() - self._expiry_time
        if not policy.is_enabled or elapsed_seconds < MIN_EXPIRY_INTERVAL_SECONDS:
            return
        with self._gallery.database.read() as transaction:
            is_due = elapsed_seconds >= EXPIRY_INTERVAL_SECONDS or is_expiry_due(transaction, policy)
        if is_due or self._handlers.is_retention_failing:
            self._expiry_time = time.monotonic()
            try:
                self._job_queue.submit_unique_job(JobKind.RETENTION, asdict(policy))
            except Exception:
                self._handlers.is_retention_failing = True
                raise

    def prepare_index(self) -> None:
        with self._gallery.database.read() as transaction:
            sighting_count = state.get_counters(transaction).sighting_count
        if sighting_count >= _MIN_PREPARED_SIGHTINGS:
            self._gallery.index_cache.prepare()
