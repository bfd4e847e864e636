"""The options, models and outcome that one call of `index`, or one live segment, works with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from reidmix.detection.detectors import Detector
from reidmix.detection.loading import FALLBACK_MODEL_NAME
from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.gallery.cameras.fixed_objects import remove_fixed_objects
from reidmix.gallery.cameras.polygons import includes_regions
from reidmix.gallery.indexing.extraction import EmbeddedChunk, TrackletEmbedder
from reidmix.gallery.indexing.signatures import find_content_hash
from reidmix.gallery.model_cache import ModelCache
from reidmix.media.regions import CameraRegions
from reidmix.progress import log
from reidmix.storage.database import Database, Transaction
from reidmix.storage.records import DetectorChoice, Source, SourceStatus
from reidmix.storage.repositories import models, sighting_writes, sightings, sources
from reidmix.storage.repositories.models import StoredModel
from reidmix.text import to_valid_text
from reidmix.tracking.tracker import Tracker

REGION_REMOVED_REASON = "a region or fixed object no longer applies to it"


@dataclass
class Indexed:
    """Counts of images, tracks and untracked boxes."""

    added: int = 0
    known: int = 0  # were stored already
    forgotten: int = 0  # were left out, because they were erased or have expired
    empty: list[str] = field(default_factory=list)  # the videos and scenes in which nobody was found
    unreadable: list[str] = field(default_factory=list)  # a message for each file that was skipped
    motionless: int = 0  # were left out or deleted, because they show a fixed object
    read_again: int = 0  # videos and photos
    replaced: int = 0  # stored sightings of those that were detected again, and keep their ids
    removed: int = 0  # stored sightings of those that were not detected again, or were duplicates

    def record_skipped(self, error: InputError) -> None:
        log.warning("skipped %s", error)
        self.unreadable.append(str(error))


@dataclass(frozen=True)
class IndexOptions:
    """`camera` and `start` replace what a source has. The defaults apply only to a source that has none."""

    camera: str | None = None
    start: datetime | None = None
    default_camera: str | None = None  # of a new video, in place of a guess
    default_start: datetime | None = None
    fps: float | None = None
    detector: StrPath | None = None
    restore: bool = False  # admits what was erased or has expired
    is_upload: bool = False  # so its directory's name says nothing about its camera
    detect_again: bool = False  # in the videos and photos that a detector has read before


class Redetection(NamedTuple):
    """Why a stored source is read again."""

    reason: str
    deletes_unmatched: bool  # its stored sightings that are not found again


class MetadataUpdate(NamedTuple):
    """What changes for a source that is indexed again. None keeps a value."""

    source: Source
    path: Path | None  # that it has moved to
    copy_path: Path | None  # another path to remember
    camera: str | None
    start: datetime | None

    @property
    def changes_camera(self) -> bool:
        return self.camera not in (None, self.source.camera)


class IndexJob:
    """Models are loaded when they are first needed. Other writers may commit between this job's transactions."""

    def __init__(self, database: Database, model_cache: ModelCache, options: IndexOptions) -> None:
        self.database, self.model_cache, self.options = database, model_cache, options
        self.outcome = Indexed()
        self.kept_date_count = 0  # of sources whose date differs from `options.default_start`
        self.has_moved_sources = False  # to another camera
        self._trackers: dict[int, Tracker] = {}  # by the `id` of the detector
        with database.read() as transaction:
            self._set_model(models.get_active_model(transaction))

    def _set_model(self, model: StoredModel) -> None:
        model.require_file()
        self.embedder = TrackletEmbedder(model.file_name, partial(self.model_cache.get_stored_encoder, model))

    def get_detector(self) -> Detector:
        return self.model_cache.get_detector(self.options.detector)

    def get_tracker(self) -> Tracker:
        if (key := id(self.get_detector())) not in self._trackers:
            self._trackers[key] = self.model_cache.create_tracker(self.options.detector)
        return self._trackers[key]

    def build_detector_values(self) -> dict[str, Any]:
        """Return the columns of a source that record this job's detector. This loads the detector."""
        name, choice = self.get_detector().name, DetectorChoice.NAMED
        if self.options.detector is None:
            choice = DetectorChoice.FALLBACK if name == FALLBACK_MODEL_NAME else DetectorChoice.DEFAULT
        return {"detector": to_valid_text(name), "detector_choice": choice}

    @cached_property
    def _has_better_detector(self) -> bool:
        """Whether this job can use another detector than the fallback."""
        if self.options.detector is None:
            return self.model_cache.upgrade_default_detector()
        return self.get_detector().name != FALLBACK_MODEL_NAME

    def plan_redetection(self, status: SourceStatus) -> Redetection | None:
        """Return None unless the stored source must be read again. An up-to-date source loads no detector."""
        was_fallback = status.detector_choice == DetectorChoice.FALLBACK
        if was_fallback and self._has_better_detector:
            reason = f"{self.get_detector().name} replaces the fallback detector"
            return Redetection(reason, not status.has_imported_boxes)
        if status.has_imported_boxes and not status.detector:
            return None
        if self.options.detect_again:
            # Without a recorded detector, the stored tracks may be those of a box file.
            is_replaceable = bool(status.detector) and not status.has_imported_boxes
            is_fallback = self.build_detector_values()["detector_choice"] == DetectorChoice.FALLBACK
            return Redetection("--detect-again was given", is_replaceable and (was_fallback or not is_fallback))
        if status.needs_detection:
            return Redetection(REGION_REMOVED_REASON, False)
        return None

    def commit_chunk(
        self,
        chunk: EmbeddedChunk,
        write_chunk: Callable[[Transaction, EmbeddedChunk], None],
        read_regions: Callable[[Transaction], CameraRegions] | None = None,
    ) -> None:
        """Call `write_chunk` in a write transaction.

        If the gallery has another model by then, or `read_regions` returns new regions, update `chunk` first.
        """
        while True:
            with self.database.write() as transaction:
                model = models.get_active_model(transaction)
                regions = read_regions(transaction) if read_regions else chunk.regions
                has_new_regions = not includes_regions(chunk.regions, regions)
                if model.file_name == chunk.model_name and not has_new_regions:
                    write_chunk(transaction, chunk)
                    return
            if model.file_name != self.embedder.model_name:
                self._set_model(model)
            chunk = self.embedder.apply_regions(chunk, regions) if has_new_regions else self.embedder.embed_again(chunk)

    def apply_update(self, transaction: Transaction, update: MetadataUpdate) -> None:
        if not (source := sources.find_source(transaction, update.source.id)):
            return
        if update.copy_path:
            sources.add_copy(transaction, source.id, update.copy_path)
        if update.path:
            sources.update_source(transaction, source.id, **sources.build_path_values(update.path))
        sighting_writes.update_source_metadata(transaction, source, update.camera, update.start)
        self.has_moved_sources |= update.changes_camera
        if source.is_video:  # with another camera or start, a motionless sighting may match others
            sighting_ids = sightings.list_ids_by_sources(transaction, [source.id])
            self.outcome.motionless += len(remove_fixed_objects(transaction, sighting_ids))

    def choose_start(self, listed_start: datetime | None, own_start: datetime | None) -> datetime | None:
        """Return a source's start. `listed_start` is from a CSV file; `own_start` is stored, or read from the file."""
        start = listed_start or self.options.start or own_start or self.options.default_start
        self.kept_date_count += self.options.default_start not in (None, start)
        return start

    def plan_update(
        self,
        transaction: Transaction,
        source: Source,
        path: Path,
        listed_camera: str = "",
        listed_start: datetime | None = None,
    ) -> MetadataUpdate | None:
        """Follow a file that has moved, and take the camera and start now given. A copy is only recorded."""
        camera, start = (
            self.options.camera or listed_camera or None,
            self.choose_start(listed_start, old_start := source.get_time(0)),
        )
        if path != source.path:
            if find_content_hash(transaction, source.path) != source.content_hash:
                return MetadataUpdate(source, path, source.path, camera, start)
            return (
                None
                if path in sources.list_copies(transaction, source.id)
                else MetadataUpdate(source, None, path, None, None)
            )
        is_same_start = (start and start.isoformat()) == (old_start and old_start.isoformat())
        return (
            None
            if is_same_start and camera in (None, source.camera)
            else MetadataUpdate(source, None, None, camera, start)
        )
