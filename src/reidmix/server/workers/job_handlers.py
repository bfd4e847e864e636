"""What each kind of job does. A handler returns a message about its outcome."""

import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.gallery import uploads
from reidmix.gallery.gallery import Gallery
from reidmix.gallery.identities.linking import link_new_sightings
from reidmix.gallery.indexing.files import index_files
from reidmix.gallery.indexing.job import IndexOptions
from reidmix.gallery.retention import RetentionPolicy, expire_footage
from reidmix.locks import LockWaitAborted
from reidmix.media.times import parse_time
from reidmix.storage.database import Transaction
from reidmix.storage.repositories import jobs
from reidmix.storage.repositories.jobs import Job, JobKind


@dataclass
class JobHandlers:
    gallery: Gallery
    detector: StrPath | None
    retention: RetentionPolicy
    is_retention_failing: bool = False

    def index_upload(self, job: Job) -> str:
        gallery, given_options = self.gallery, job.parameters["options"]
        directory = uploads.get_upload_directory(gallery.path, job.parameters["directory"])
        start, default_start = (
            given_options.get(key) and parse_time(given_options[key]) for key in ("start", "default_start")
        )
        camera = given_options.get("camera", "").strip() or None
        options = IndexOptions(camera, start, default_start=default_start, detector=self.detector, is_upload=True)
        try:
            outcome = index_files(
                gallery.database,
                gallery.model_cache,
                [directory / job.parameters["name"]],
                None,
                options,
                gallery.create,
            )
        except LockWaitAborted:
            raise
        except InputError as error:  # a client knows the file by its name alone
            raise InputError(str(error).replace(f"{directory}{os.sep}", "")) from error
        with gallery.database.read() as transaction:
            is_last = len(jobs.list_unfinished_jobs(transaction, [JobKind.UPLOAD])) <= 1
        if is_last:  # videos that are linked together give better people than one at a time
            link_new_sightings(gallery.index_cache, gallery.list_open_sighting_ids)
        counts = {"added": outcome.added, "there already": outcome.known, "forgotten, and left out": outcome.forgotten}
        counts |= {"detected again": outcome.replaced, "motionless, and left out": outcome.motionless}
        return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count) or "nobody was found"

    def adapt_model(self, job: Job) -> str:
        """Learn the site and, if that helps, give the gallery the new model."""
        from reidmix.jobs.learn_site import learn_site  # it imports torch, which serving may not need

        with TemporaryDirectory() as directory:
            result = learn_site(
                self.gallery, model_file := Path(directory) / "site.safetensors", minutes=job.parameters["minutes"]
            )
            if result.helped:
                self.gallery.rebuild(model_file)
        return result.verdict + " The gallery now uses the new model." * result.helped

    def link_sightings(self, _: Job) -> str:
        link_new_sightings(self.gallery.index_cache, self.gallery.list_open_sighting_ids)
        return "linked"

    def expire_footage(self, _: Job) -> str:
        """Apply this server's policy. That of a job from an earlier start may have been withdrawn."""
        if not self.retention.is_enabled:
            return "no retention is set any more"
        try:
            expired = expire_footage(self.gallery.database, self.retention, "retention")
        except InputError, OSError:
            self.is_retention_failing = True
            raise
        self.is_retention_failing = False
        return f"{expired.sightings:,} sightings and {expired.sources:,} sources expired"

    def finish_job(self, transaction: Transaction, job: Job) -> None:
        if job.kind == JobKind.UPLOAD:
            uploads.finish_upload(transaction, job.parameters["directory"])
