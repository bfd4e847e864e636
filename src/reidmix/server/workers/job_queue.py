"""Running the gallery's stored jobs. A job that a stop or a kill interrupts runs again at the next start."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from filelock import FileLock, Timeout

from reidmix import locks, progress
from reidmix.errors import Conflict, InputError
from reidmix.progress import log
from reidmix.server import schemas
from reidmix.storage.database import Database, Transaction
from reidmix.storage.repositories import jobs
from reidmix.storage.repositories.jobs import Job, JobKind, JobState
from reidmix.text import to_valid_text

ERROR_RETRY_SECONDS = 5.0
_LOCK_RETRY_SECONDS = 1.0
type JobHandler = Callable[[Job], str]  # returns a message about the outcome


class _Interrupted(Exception):
    """Ends a job between two frames or steps."""


class JobQueue:
    """Each of `lanes` is a thread, which runs the jobs of its kinds one at a time, the oldest first.

    `on_finish` is called in the transaction that ends a job, whatever its outcome. It must be idempotent.
    """

    def __init__(
        self,
        database: Database,
        lanes: Sequence[Mapping[JobKind, JobHandler]],
        on_finish: Callable[[Transaction, Job], None],
        stopped: threading.Event,
    ) -> None:
        self._database, self._on_finish, self._stopped = database, on_finish, stopped
        self._progress: dict[int, tuple[str, float]] = {}  # the stage and fraction of each job that runs here
        self._cancelled_ids: set[int] = set()
        self._wakeups = [threading.Event() for _ in lanes]
        self._threads = [
            threading.Thread(target=self._run_lane, args=arguments, daemon=True)
            for arguments in zip(lanes, self._wakeups, strict=True)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wait_until_stopped(self) -> None:
        self._wake_lanes()
        for thread in self._threads:
            thread.join()

    def submit_job(self, kind: JobKind, parameters: dict[str, Any]) -> Job:
        return self._run_transaction(lambda transaction: jobs.insert_job(transaction, kind, parameters))

    def submit_unique_job(self, kind: JobKind, parameters: dict[str, Any]) -> Job | None:
        """Return None, and submit nothing, if a job of this kind is unfinished."""

        def insert_job(transaction: Transaction) -> Job | None:
            return (
                None
                if jobs.list_unfinished_jobs(transaction, [kind])
                else jobs.insert_job(transaction, kind, parameters)
            )

        return self._run_transaction(insert_job)

    def cancel_job(self, job_id: int) -> None:
        def mark_cancelled(transaction: Transaction) -> None:
            if (job := jobs.get_job(transaction, job_id)).is_finished or job.kind == JobKind.ERASURE:
                raise Conflict(
                    f"job {job_id} cannot be cancelled: it {'has finished' if job.is_finished else 'is an erasure'}"
                )
            jobs.update_job(transaction, job_id, JobState.CANCELLED, message="cancelled")
            self._cancelled_ids.add(job_id)
            if job.state == JobState.WAITING or job_id not in self._progress:  # otherwise its lane does this
                self._on_finish(transaction, job)

        self._run_transaction(mark_cancelled)

    def describe_job(self, job: Job) -> schemas.Job:
        stage, fraction = self._progress.get(job.id, ("", 0))
        return schemas.Job(
            id=job.id,
            kind=job.kind,
            name=job.parameters.get("name", ""),
            state=job.state,
            stage=stage,
            progress=1 if job.state == JobState.DONE else fraction,
            message=job.message,
        )

    def _run_transaction[Result](self, operation: Callable[[Transaction], Result]) -> Result:
        """Run `operation` in a transaction. It may use the reserve, since retention must run on a full disk."""

        def run_transaction() -> Result:
            with self._database.write() as transaction:
                return operation(transaction)

        result = self._database.run_with_reserve(run_transaction)
        self._wake_lanes()
        return result

    def _wake_lanes(self) -> None:
        for wakeup in self._wakeups:
            wakeup.set()

    def _run_lane(self, handlers: Mapping[JobKind, JobHandler], wakeup: threading.Event) -> None:
        lock = FileLock(self._database.directory / f".{next(iter(handlers))}-jobs.lock", timeout=0)  # for other servers
        while True:
            wakeup.clear()
            if self._stopped.is_set():
                return
            try:
                with lock:
                    with self._database.read() as transaction:
                        job = next(iter(jobs.list_unfinished_jobs(transaction, handlers.keys())), None)
                    if job:
                        self._run_job(job, handlers[job.kind])
                if not job:
                    wakeup.wait()
            except Timeout:
                self._stopped.wait(_LOCK_RETRY_SECONDS)
            except Exception as error:  # the thread must outlive a failure of the disk
                log_error(error)
                self._stopped.wait(ERROR_RETRY_SECONDS)

    def _run_job(self, job: Job, handler: JobHandler) -> None:
        def record_progress(label: str, fraction: float) -> None:
            self._progress[job.id] = label, round(fraction, 3)
            if self._stopped.is_set() or job.id in self._cancelled_ids:
                raise _Interrupted

        def finish_job(transaction: Transaction) -> None:
            jobs.update_job(transaction, job.id, state, message=message)
            self._on_finish(transaction, job)

        self._progress[job.id] = "", 0
        progress.listener.set(record_progress)
        try:
            if not self._run_transaction(lambda transaction: jobs.update_job(transaction, job.id, JobState.RUNNING)):
                self._run_transaction(
                    lambda transaction: self._on_finish(transaction, job)
                )  # it was cancelled just now
                return
            try:
                state, message = JobState.DONE, handler(job)
            except _Interrupted, locks.LockWaitAborted:
                if job.id not in self._cancelled_ids:
                    return
                state, message = JobState.CANCELLED, "cancelled"
            except Exception as error:
                log_error(error)
                state, message = JobState.FAILED, to_valid_text(str(error)) or type(error).__name__
            self._run_transaction(finish_job)
        finally:
            del self._progress[job.id]


def log_error(error: Exception) -> None:
    log.warning("%s", error, exc_info=not isinstance(error, InputError | OSError))
