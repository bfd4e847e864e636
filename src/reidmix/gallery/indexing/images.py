"""Adding images to a gallery, one committed batch at a time."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache, partial
from itertools import batched, islice
from pathlib import Path
from typing import NamedTuple

from reidmix.data.records import Sample
from reidmix.errors import InputError
from reidmix.files import make_absolute
from reidmix.gallery.indexing.discovery import may_be_scene
from reidmix.gallery.indexing.drafts import build_draft
from reidmix.gallery.indexing.extraction import EmbeddedChunk, PersonImage
from reidmix.gallery.indexing.job import IndexJob, MetadataUpdate, Redetection
from reidmix.gallery.indexing.photo_replacement import replace_people
from reidmix.gallery.indexing.signatures import compute_signature
from reidmix.media.images import compute_content_hash, read_image
from reidmix.media.regions import CameraRegions
from reidmix.media.times import parse_time
from reidmix.media.tracklets import CROP_BATCH_SIZE
from reidmix.progress import Progress, log
from reidmix.storage.database import Transaction
from reidmix.storage.records import DetectorChoice, FrameSize, SourceKind, SourceState, SourceStatus
from reidmix.storage.repositories import cameras, file_signatures, regions, sighting_writes, sources
from reidmix.storage.repositories.file_signatures import IndexedFile


class _ImageFile(NamedTuple):
    sample: Sample
    path: Path  # absolute
    content_hash: bytes
    new_signature: bytes | None  # to store; None if the stored one is current

    @property
    def listed_start(self) -> datetime | None:
        return parse_time(self.sample.time) if self.sample.time else None


def add_images(job: IndexJob, samples: Sequence[Sample]) -> None:
    with Progress("Indexing", len(samples)) as progress:
        for batch in batched(samples, CROP_BATCH_SIZE, strict=False):
            if moved_samples := _ImageBatch(job, batch).commit_samples():  # their old camera may have excluded people
                job.outcome.known -= len(moved_samples)
                _ImageBatch(job, moved_samples).commit_samples()
            progress.advance(len(batch))


class _ReadImage(NamedTuple):
    file: _ImageFile
    size: FrameSize
    regions: CameraRegions  # that were applied
    people: list[PersonImage]
    redetection: Redetection | None  # None unless its stored sightings are replaced


class _RegionsChanged(Exception):
    """A camera's regions changed after one of its images was read."""


class _ImageBatch:
    def __init__(self, job: IndexJob, samples: Sequence[Sample]) -> None:
        self._job, self._files = job, _identify_files(job, samples)
        self._new_images: dict[bytes, _ReadImage] = {}  # by content hash
        self._known_files: list[_ImageFile] = []
        with job.database.read() as transaction:
            statuses = sources.find_statuses_by_content(transaction, [file.content_hash for file in self._files])
            self._regions = self._read_regions(transaction)
        for file in self._files:
            self._classify_file(file, statuses.get(file.content_hash))

    def _read_regions(self, transaction: Transaction) -> dict[Path, CameraRegions]:
        """Return the regions of the camera that each file has after this batch. A copy moves no stored image."""
        statuses = sources.find_statuses_by_content(transaction, [file.content_hash for file in self._files])
        stored = {s.content_hash: s for s in sources.list_sources(transaction, (s.id for s in statuses.values()))}
        read_regions, regions_by_path = cache(partial(regions.read_regions, transaction)), {}
        for file in self._files:
            camera = self._job.options.camera or file.sample.camera
            if (source := stored.get(file.content_hash)) and not (camera and source.path == file.path):
                camera = source.camera or ""
            regions_by_path[file.path] = read_regions(camera)
        return regions_by_path

    def _is_new(self, status: SourceStatus | None) -> bool:
        """An image without people is read again for another detector."""
        job, options = self._job, self._job.options
        if not status or status.state != SourceState.EMPTY:
            return status is None or (status.is_deleted and options.restore)
        if options.restore or job.plan_redetection(status):
            return True
        if options.detector is None:
            return status.detector_choice == DetectorChoice.NAMED
        return status.detector != job.build_detector_values()["detector"]

    def _plan_redetection(self, status: SourceStatus | None) -> Redetection | None:
        if (
            not status
            or status.state != SourceState.ACTIVE
            or (status.frame_size and not may_be_scene(status.frame_size))
        ):
            return None
        return self._job.plan_redetection(status)

    def _classify_file(self, file: _ImageFile, status: SourceStatus | None) -> None:
        outcome, redetection = self._job.outcome, self._plan_redetection(status)
        if file.content_hash not in self._new_images and (redetection or self._is_new(status)):
            if redetection:
                log.info("%s: reading it again, because %s", file.sample.path, redetection.reason)
                self._known_files.append(file)
            self._read_image(file, redetection)
        elif status and status.is_deleted and not self._job.options.restore:
            outcome.forgotten += 1
        elif status and status.state == SourceState.EMPTY:
            outcome.empty.append(str(file.sample.path))
        else:
            outcome.known += 1
            self._known_files.append(file)

    def _read_image(self, file: _ImageFile, redetection: Redetection | None) -> None:
        self._new_images.pop(file.content_hash, None)
        try:
            image = read_image(file.sample.path)
        except InputError as error:
            self._job.outcome.record_skipped(error)
            return
        own_regions = self._regions[file.path]
        people = self._job.embedder.find_people(image, self._job.get_detector, own_regions)
        self._new_images[file.content_hash] = _ReadImage(file, FrameSize(*image.size), own_regions, people, redetection)

    def commit_samples(self) -> list[Sample]:
        """Return the stored images that were not read, and moved to another camera."""
        while True:
            try:
                return self._try_commit()
            except _RegionsChanged:
                for image in list(self._new_images.values()):
                    if image.regions != self._regions[image.file.path]:
                        self._read_image(image.file, image.redetection)

    def _try_commit(self) -> list[Sample]:
        job = self._job
        with job.database.read() as transaction:
            updates = self._plan_updates(
                transaction, [f for f in self._known_files if f.content_hash not in self._new_images]
            )

        def write_chunk(transaction: Transaction, chunk: EmbeddedChunk) -> None:
            self._regions = self._read_regions(transaction)
            if any(image.regions != self._regions[image.file.path] for image in self._new_images.values()):
                raise _RegionsChanged
            self._insert_images(transaction, chunk)
            copies = [file for file in self._known_files if file.content_hash in self._new_images]
            for update in updates + self._plan_updates(transaction, copies):
                job.apply_update(transaction, update)

        if self._new_images or updates or any(file.new_signature for file in self._files):
            people = [person for image in self._new_images.values() for person in image.people]
            job.commit_chunk(job.embedder.embed_people(people), write_chunk)
        moved_paths = {update.path or update.source.path for update in updates if update.changes_camera}
        return [file.sample for file in self._known_files if file.path in moved_paths]

    def _plan_updates(self, transaction: Transaction, files: Sequence[_ImageFile]) -> list[MetadataUpdate]:
        statuses = sources.find_statuses_by_content(transaction, [file.content_hash for file in files])
        stored = {s.content_hash: s for s in sources.list_sources(transaction, (s.id for s in statuses.values()))}
        updates = (
            self._job.plan_update(
                transaction, stored[file.content_hash], file.path, file.sample.camera, file.listed_start
            )
            for file in files
            if file.content_hash in stored
        )
        return list(filter(None, updates))

    def _insert_images(self, transaction: Transaction, chunk: EmbeddedChunk) -> None:
        job, tracklets = self._job, iter(chunk.tracklets)
        statuses = sources.find_statuses_by_content(transaction, [file.content_hash for file in self._files])
        source_ids = {content_hash: status.id for content_hash, status in statuses.items()}
        camera_ids, tracklets_by_source = dict[str, int](), {}
        for key, (file, size, own_regions, people, redetection) in self._new_images.items():
            own_tracklets = list(islice(tracklets, len(people)))
            values = sources.build_size_values(size) | {"needs_detection": False}
            values |= job.build_detector_values() if may_be_scene(size) else {}
            if redetection and (source := sources.find_by_content(transaction, key)):
                sources.update_source(transaction, source.id, **values)
                replace_people(transaction, source, size, own_tracklets, redetection.deletes_unmatched, job.outcome)
                continue
            if redetection or not self._is_new(statuses.get(key)):  # another writer was first
                job.outcome.known += 1
                continue
            if not people:
                job.outcome.empty.append(str(file.sample.path))
            if people or any(own_regions):  # it keeps its camera, so that it is read again if a region is removed
                if (camera := job.options.camera or file.sample.camera) and camera not in camera_ids:
                    camera_ids[camera] = cameras.get_or_create_camera_id(transaction, camera)
                values |= sources.build_active_values(
                    file.path, camera_ids.get(camera), job.choose_start(file.listed_start, None)
                )
            else:
                values["state"] = SourceState.EMPTY
            if key in source_ids:
                sources.update_source(transaction, source_ids[key], kind=SourceKind.IMAGE, **values)
            else:
                source_ids[key] = sources.insert_source(transaction, SourceKind.IMAGE, key, **values)
            tracklets_by_source[source_ids[key]] = own_tracklets
        drafts = [
            build_draft(source, tracklet)
            for source in sorted(sources.list_sources(transaction, tracklets_by_source))
            for tracklet in tracklets_by_source[source.id]
        ]
        sighting_writes.store_sightings(transaction, drafts)
        file_signatures.store_indexed_files(
            transaction,
            {
                file.path: IndexedFile(file.new_signature, file.content_hash, source_ids[file.content_hash])
                for file in self._files
                if file.new_signature and file.content_hash in source_ids
            },
        )
        job.outcome.added += len(drafts)


def _identify_files(job: IndexJob, samples: Sequence[Sample]) -> list[_ImageFile]:
    """Hash the files that have changed since they were indexed. Unreadable ones are skipped."""
    paths, files = [make_absolute(sample.path) for sample in samples], []
    with job.database.read() as transaction:
        indexed_files = file_signatures.find_indexed_files(transaction, paths)
    for sample, path in zip(samples, paths, strict=True):
        signature = compute_signature(path)
        if (indexed := indexed_files.get(path)) and indexed.signature == signature:
            files.append(_ImageFile(sample, path, indexed.content_hash, None))
            continue
        try:
            files.append(_ImageFile(sample, path, compute_content_hash(sample.path), signature))
        except InputError as error:
            job.outcome.record_skipped(error)
    return files
