"""What runs behind the API, and its start and stop."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from reidmix import __version__, locks
from reidmix.files import StrPath
from reidmix.gallery import uploads
from reidmix.gallery.cameras.cleanup import resume_cleanup
from reidmix.gallery.erasure.execution import resume_erasures
from reidmix.gallery.export.clips import ClipRenderer, VideoCache
from reidmix.gallery.gallery import Gallery
from reidmix.gallery.identities.linking import link_new_sightings
from reidmix.gallery.retention import RetentionPolicy
from reidmix.runtime.cpu_workers import get_thread_count
from reidmix.server import schemas
from reidmix.server.workers.cameras import Camera, find_disk_problem
from reidmix.server.workers.job_handlers import JobHandlers
from reidmix.server.workers.job_queue import ERROR_RETRY_SECONDS, JobHandler, JobQueue, log_error
from reidmix.server.workers.scheduler import Scheduler
from reidmix.storage.repositories.jobs import JobKind

STOP_GRACE_SECONDS = 5.0  # for which a stopping server waits for another process's lock
MAX_SIGHTINGS_LINKED_AT_START = 5000  # a gallery this small is linked before the first request
_CLIENT_IDLE_SECONDS = 1.5  # without a frame from a client, after which its tracks are committed
_MAX_CACHED_VIDEOS = 64


class Service:
    def __init__(
        self, gallery: Gallery, addresses: Mapping[str, str], detector: StrPath | None, retention: RetentionPolicy
    ) -> None:
        self.gallery, self.detector, self.stopped = gallery, detector, threading.Event()
        self.cameras = {
            name: Camera(name, address, gallery, gallery.tracker(detector)) for name, address in addresses.items()
        }
        self.last_frame_times: dict[str, float] = {}  # of the cameras that clients feed
        self._handlers = handlers = JobHandlers(gallery, detector, retention)
        lanes: list[dict[JobKind, JobHandler]] = [
            {JobKind.UPLOAD: handlers.index_upload, JobKind.ADAPT: handlers.adapt_model},
            {JobKind.LINK: handlers.link_sightings},
            {JobKind.RETENTION: handlers.expire_footage},
        ]
        self.job_queue = JobQueue(gallery.database, lanes, handlers.finish_job, self.stopped)
        self._cleanup_executor = ThreadPoolExecutor(1)
        scheduler = Scheduler(gallery, self.job_queue, handlers)
        interval_by_task: dict[Callable[[], None], float] = {
            self._log_camera_states: 0.25,
            self._flush_idle_clients: 0.25,
            scheduler.schedule_linking: 0.5,
            scheduler.schedule_expiry: 1.0,
            scheduler.prepare_index: 10.0,
            partial(resume_erasures, gallery.database): 5.0,
            partial(resume_cleanup, gallery.database, gallery.model_cache): 1.0,
        }
        self._threads = [
            threading.Thread(target=self._repeat_task, args=item, daemon=True) for item in interval_by_task.items()
        ]
        self._videos: VideoCache = {}
        # More concurrent searches than cores would spend their time on handing over the GIL.
        self.search_slots = threading.Semaphore(max(2, get_thread_count()))

    def start(self) -> None:
        """Finish what an earlier run left undone, and start the threads."""
        database = self.gallery.database
        with database.read() as transaction:
            abandoned_ids = uploads.list_abandoned_ids(transaction)
        for camera in self.cameras.values():
            camera.start()
        for upload_id in abandoned_ids:
            self.discard_upload(upload_id)
        if len(self.gallery) <= MAX_SIGHTINGS_LINKED_AT_START:
            _run_logging_errors(
                partial(link_new_sightings, self.gallery.index_cache, self.gallery.list_open_sighting_ids)
            )
        self.job_queue.start()
        for thread in self._threads:
            thread.start()

    def request_stop(self) -> None:
        """Tell every thread to end. It does not block, so a signal handler may call it."""
        self.stopped.set()
        for camera in self.cameras.values():
            camera.request_stop()
        locks.schedule_abort(self.gallery.path, STOP_GRACE_SECONDS)

    def stop(self) -> None:
        self.request_stop()
        for camera in self.cameras.values():
            camera.wait_until_stopped()
        self.job_queue.wait_until_stopped()
        self._cleanup_executor.shutdown(cancel_futures=True)
        for thread in self._threads:
            thread.join()
        try:
            self.gallery.close()
        finally:
            locks.cancel_abort(self.gallery.path)

    def get_health(self) -> schemas.Health:
        """Return states without names or paths. It takes no lock of the gallery."""
        camera_states = Counter(camera.get_condition().state for camera in self.cameras.values())
        has_disk_problem, is_retention_failing = (
            find_disk_problem(self.gallery.path),
            self._handlers.is_retention_failing,
        )
        return schemas.Health(
            status="failing" if has_disk_problem or is_retention_failing or camera_states.keys() - {"live"} else "ok",
            cameras=camera_states,
            disk="failing" if has_disk_problem else "ok",
            retention="failing" if is_retention_failing else "ok",
            version=__version__,
        )

    def create_renderer(self, blur: bool) -> ClipRenderer:
        if len(self._videos) > _MAX_CACHED_VIDEOS:
            self._videos = {}
        return replace(self.gallery.create_renderer(blur, self.detector), videos=self._videos)

    def discard_upload(self, upload_id: str) -> None:
        """Delete an upload that has no source, in the background since that takes the lock, or at the next start."""

        def finish_upload() -> None:
            with self.gallery.database.write() as transaction:
                uploads.finish_upload(transaction, upload_id)

        if not self.stopped.is_set():
            self._cleanup_executor.submit(
                _run_logging_errors, partial(self.gallery.database.run_with_reserve, finish_upload)
            )

    def _repeat_task(self, task: Callable[[], None], interval_seconds: float) -> None:
        delay_seconds = 0.0
        while not self.stopped.wait(delay_seconds):
            delay_seconds = (
                interval_seconds if _run_logging_errors(task) else max(interval_seconds, ERROR_RETRY_SECONDS)
            )

    def _log_camera_states(self) -> None:
        for camera in self.cameras.values():
            camera.log_state_change()

    def _flush_idle_clients(self) -> None:
        for camera, frame_time in list(self.last_frame_times.items()):
            if time.monotonic() - frame_time > _CLIENT_IDLE_SECONDS:
                del self.last_frame_times[camera]
                self.gallery.flush(camera)


def _run_logging_errors(operation: Callable[[], object]) -> bool:
    """Return whether `operation` succeeded. A background thread must outlive any failure."""
    try:
        operation()
    except Exception as error:
        log_error(error)
        return False
    return True
