"""The gallery that users call. It converts arguments, and hands each job to its own module."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Self, cast

from numpy.typing import ArrayLike

from reidmix import outputs
from reidmix.errors import InputError
from reidmix.files import Paths, StrPath, as_paths
from reidmix.gallery import rebuilding
from reidmix.gallery.audit import append_audit_entry
from reidmix.gallery.cameras import settings as camera_settings
from reidmix.gallery.cameras.cleanup import resume_cleanup
from reidmix.gallery.cameras.names import warn_of_unused_masks
from reidmix.gallery.cameras.polygons import PolygonLike
from reidmix.gallery.cameras.settings import Camera, CameraUpdate, RegionEffect
from reidmix.gallery.erasure.execution import erase_selection, resume_erasures
from reidmix.gallery.erasure.planning import plan_erasure
from reidmix.gallery.erasure.request import ErasureRequest
from reidmix.gallery.erasure.selection import Selection
from reidmix.gallery.export.archive import Export
from reidmix.gallery.export.clips import ClipRenderer
from reidmix.gallery.filters import Names, parse_camera_names
from reidmix.gallery.identities import corrections, linking
from reidmix.gallery.identities.links import Links
from reidmix.gallery.identities.people import Person, read_people
from reidmix.gallery.indexing.files import index_files
from reidmix.gallery.indexing.job import Indexed, IndexJob, IndexOptions
from reidmix.gallery.indexing.live import LiveStream, parse_tracked_frame
from reidmix.gallery.model_cache import ModelCache
from reidmix.gallery.reports import render_people_report, render_search_report
from reidmix.gallery.retention import Expired, RetentionPolicy, expire_footage
from reidmix.gallery.search import queries
from reidmix.gallery.search.index_cache import IndexCache
from reidmix.gallery.search.photos import ChoosePerson, PhotoReader
from reidmix.gallery.search.request import SearchRequest
from reidmix.gallery.search.results import Result
from reidmix.gallery.search.vector_index import VectorIndex
from reidmix.media.frames import Frame
from reidmix.media.images import Channels, ImageLike
from reidmix.media.times import TimeLike, parse_time
from reidmix.models.encoder import Encoder, as_images
from reidmix.models.header import resolve_model_path
from reidmix.progress import log
from reidmix.reports.pages import validate_report_path
from reidmix.runtime.device_config import DeviceConfig
from reidmix.storage.creation import create_gallery, validate_gallery_directory
from reidmix.storage.database import Database, Transaction
from reidmix.storage.records import Source
from reidmix.storage.repositories import models, state
from reidmix.storage.repositories import people as people_repository
from reidmix.tracking.tracker import Tracker

Tracks = str | int | Iterable[str | int]  # SOURCE:ID, or a sighting's id


class Gallery:
    """A directory of indexed tracks and crops, which `index` creates. Threads and processes may share one."""

    def __init__(self, path: StrPath, *, device: str = "auto", precision: str = "auto") -> None:
        self.path, self.model_cache = Path(path), ModelCache(DeviceConfig(device, precision))
        self.database = Database(self.path)
        self.index_cache = IndexCache(self.database)
        self._streams: dict[str, LiveStream] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Commit what `add` still holds."""
        with ExitStack() as cleanup:  # a camera whose commit fails does not keep the others from theirs
            cleanup.callback(self.database.close)
            cleanup.callback(self.index_cache.clear)
            for stream in list(self._streams.values()):
                cleanup.callback(stream.close)

    def __len__(self) -> int:
        """Return the number of sightings: images, tracks and untracked boxes."""
        self.flush()
        if not self.database.exists():
            return 0
        with self.database.read() as transaction:
            return state.get_counters(transaction).sighting_count

    @property
    def encoder(self) -> Encoder:
        """The gallery's own model."""
        with self.database.read() as transaction:
            model = models.get_active_model(transaction)
        return self.model_cache.get_stored_encoder(model)

    def create(self, model: StrPath | None = None) -> None:
        """Make the gallery, with `model` or else the bundled one. If it exists, a `model` must be its own.

        A bundled model's name also stands for an earlier release's model of that name, which the gallery keeps.
        """
        if not self.database.exists() and self._create_directory(model):
            return
        rebuilding.replace_provisional_model(self.database, self.model_cache, model)
        with self.database.read() as transaction:
            stored = models.get_active_model(transaction)
        if model is None or (file_name := models.format_file_name(resolve_model_path(model))) == stored.file_name:
            return
        if model not in stored.aliases and file_name not in stored.aliases:
            raise InputError(f"{self.path}: was made by another model than {model}; --rebuild changes its model")
        log.info("%s keeps the earlier %s that made it; --rebuild moves it to this one", self.path, model)

    def _create_directory(self, model: StrPath | None, is_model_provisional: bool = False) -> bool:
        validate_gallery_directory(self.path)
        dimension = self.model_cache.get_encoder(model).dim  # a model that cannot be used leaves no directory
        file = resolve_model_path(model)
        return create_gallery(self.database, file, rebuilding.list_model_aliases(file), dimension, is_model_provisional)

    def _resume_interrupted_work(self) -> None:
        resume_erasures(self.database)
        resume_cleanup(self.database, self.model_cache)

    def index(
        self,
        inputs: Paths,
        *,
        model: StrPath | None = None,
        camera: str | None = None,
        boxes: StrPath | None = None,
        start: TimeLike | None = None,
        fps: float | None = None,
        detector: StrPath | None = None,
        restore: bool = False,
        default_camera: str | None = None,
        default_start: TimeLike | None = None,
        detect_again: bool = False,
    ) -> Indexed:
        """Add videos, photos and crops: files, directories or CSV files. Only what is new is added.

        People are found by `detector` and tracked, unless one video comes with its `boxes`. A new gallery takes
        `model`, or else the bundled one. `start` is when one video began, or when one image was taken. For a
        directory or several files it acts as `default_start`, which dates only what has no date. `default_camera`
        replaces the guess for a new video. Unreadable files are skipped, and listed in the result. `restore` lets
        forgotten things in again. `detect_again` replaces the stored tracks of the inputs by newly detected ones.
        """
        start_time, default_start_time = (None if time is None else parse_time(time) for time in (start, default_start))
        options = IndexOptions(
            (camera or "").strip() or None,
            start_time,
            default_camera,
            default_start_time,
            fps,
            detector,
            restore,
            detect_again=detect_again,
        )
        if detect_again and boxes is not None:
            raise InputError("--detect-again runs the detector, so it cannot be combined with --boxes")
        self._resume_interrupted_work()
        box_file = None if boxes is None else Path(boxes)
        return index_files(
            self.database, self.model_cache, as_paths(inputs), box_file, options, partial(self.create, model)
        )

    def add(
        self,
        frame: ImageLike | Frame,
        xyxy: ArrayLike,
        ids: ArrayLike,
        *,
        channels: Channels,
        camera: str,
        time: TimeLike | float | None = None,
    ) -> None:
        """Add one frame of a live camera, with its people's boxes and a tracker's ids. Call it for empty frames too.

        `time` is a date and time, or seconds since 1970; by default, now. A track is committed a second after it
        was last seen, and now and then while it lasts. `flush` and `close` commit the rest.
        """
        (camera,) = parse_camera_names(camera)
        tracked_frame = parse_tracked_frame(frame, xyxy, ids, channels, time)
        self.get_stream(camera).add_boxes(*tracked_frame)

    def get_stream(self, camera: str) -> LiveStream:
        if camera not in self._streams:
            self.create()
            create_job = partial(IndexJob, self.database, self.model_cache, IndexOptions())
            self._streams.setdefault(camera, LiveStream(self.database, create_job, camera))
            with self.database.read() as transaction:
                warn_of_unused_masks(transaction, camera)
        return self._streams[camera]

    def list_open_sighting_ids(self) -> list[int]:
        """Return the stored sightings of live cameras whose tracks have not ended."""
        return [sighting_id for stream in list(self._streams.values()) for sighting_id in stream.open_sighting_ids]

    def flush(self, camera: str | None = None) -> None:
        """Commit the tracks that `add` still holds, of one camera or of all."""
        for name, stream in list(self._streams.items()):
            if camera in (None, name):
                stream.commit()

    def list_cameras(self, name: str | None = None) -> list[Camera]:
        """Return every camera, or the one called `name`, with its regions and fixed objects."""
        with self.database.read() as transaction:
            return camera_settings.list_cameras(transaction, name)

    def update_camera(
        self,
        name: str,
        *,
        ignore_regions: Iterable[PolygonLike] = (),
        privacy_masks: Iterable[PolygonLike] = (),
        remove_regions: Collection[int] = (),
        remove_fixed_objects: Collection[int] = (),
        new: bool = False,
        dry_run: bool = False,
        confirm: Callable[[RegionEffect], bool] | None = None,
        client: str = "python",
    ) -> RegionEffect | None:
        """Add and remove a camera's regions, and apply the new ones to its stored footage. The gallery need not exist.

        Polygons are in fractions of the frame, and removals are by id. `new` accepts a `name` that resembles another
        camera's. Return what changed in the stored footage, or None if `confirm` returns False for that.
        """
        update = CameraUpdate.from_arguments(
            name, ignore_regions, privacy_masks, remove_regions, remove_fixed_objects, new
        )
        create = partial(self._create_directory, "fast", is_model_provisional=True)
        return camera_settings.update_camera(self.database, self.model_cache, update, create, dry_run, confirm, client)

    def tracker(self, detector: StrPath | None = None) -> Tracker:
        """Return a new tracker, which shares its models with this gallery's others."""
        return self.model_cache.create_tracker(detector)

    def rebuild(self, model: StrPath | None = None) -> None:
        """Change to another model. The sources need not be available. People, ids and corrections are kept."""
        if model is None:
            raise InputError("--rebuild changes the gallery's model, so it needs --model, such as --model default")
        rebuilding.rebuild_gallery(self.database, resolve_model_path(model), self.model_cache.get_encoder(model))

    def search(
        self,
        images: ImageLike | Iterable[ImageLike] = (),
        *,
        track: str | int | None = None,
        person: int | None = None,
        at: str | None = None,
        wearing: str | None = None,
        box: Sequence[float] | None = None,
        same_person: bool = False,
        confirmed: Sequence[int] = (),
        channels: Channels = "rgb",
        taken_by: str | None = None,
        top: int | None = 10,
        cameras: Names = (),
        since: TimeLike | None = None,
        until: TimeLike | None = None,
        false_matches: float | None = None,
        calibrate: bool = True,
        rerank: bool = False,
        detector: StrPath | None = None,
        choose: ChoosePerson | None = None,
        report: StrPath | None = None,
        clips: StrPath | None = None,
        blur: bool = True,
        overwrite: bool = False,
        client: str = "python",
    ) -> list[Result]:
        """One result for each image; or one for all, if they show the `same_person`.

        In place of images, give a `track` (SOURCE:ID, or a match's id), a `person`, or the moment `at` VIDEO@TIME.
        `wearing` describes clothes in English, alone or with any of those. `box` is left, top, width and height. In a
        whole scene, `detector` finds the people; if there are several, `choose` must pick one. `confirmed` matches, by
        id, join the query. `taken_by` names the camera of the images. `cameras`, `since` and `until` filter what is
        searched. `top=None` lists every confirmed and likely match. `report` is a page to write. `clips` is a directory
        for an export, which holds what `top=None` lists, and is audited as from `client`.
        """
        image_list = as_images(images)
        request = SearchRequest(
            image_count=len(image_list),
            track=track,
            person=person,
            at=at,
            wearing=wearing,
            same_person=same_person,
            confirmed=confirmed,
            taken_by=taken_by,
            top=top,
            cameras=parse_camera_names(cameras),
            since=since,
            until=until,
            false_matches=false_matches,
            calibrate=calibrate,
            rerank=rerank,
            is_export=clips is not None,
        )
        validate_report_path(report, overwrite)
        if clips is not None:
            outputs.check_replaceable(Path(clips) / "index.html", overwrite)
        self._resume_interrupted_work()
        if person is not None:
            self.link_new()
        if at is not None:
            with self.database.read() as transaction:
                in_view = queries.list_people_in_view(transaction, at)
            request = replace(request, at=None, track=queries.choose_sighting(at, in_view, choose).id)
        photos = PhotoReader(self.model_cache, box, channels, detector, choose).embed_photos(self.database, image_list)
        results, export_result = self.index_cache.run_with_index(partial(request.execute, photos))
        if report is not None:
            outputs.write_files({Path(report): render_search_report(results)}, overwrite)
        if clips is not None and export_result is not None:
            export = Export.from_result(export_result)
            append_audit_entry(self.path, "export", client, sightings=[m.id for m in export.matches], blur=blur)
            files = export.build_files(self.create_renderer(blur, detector))
            outputs.write_directory(Path(clips), export.list_file_names(), files, overwrite)
        return results

    def link(self, *, threshold: float | None = None, calibrate: bool = True, relink: bool = False) -> Links:
        """Give each new track to a person, and store that. `relink` links all again, and keeps ids and corrections."""
        self.flush()
        self._resume_interrupted_work()
        linking.link_sightings(self.index_cache, threshold, calibrate, relink)
        return Links.read(self.database, threshold)

    def link_new(self) -> None:
        """Link the tracks that have no person yet, with the options of the last `link`."""
        linking.link_new_sightings(self.index_cache)

    def people(
        self, ids: Sequence[int] | None = None, *, report: StrPath | None = None, overwrite: bool = False
    ) -> list[Person]:
        """Return everybody, or the people with these ids. New tracks are linked first. `report` is a page."""
        validate_report_path(report, overwrite)
        self.flush()
        self._resume_interrupted_work()
        self.link_new()
        with self.database.read() as transaction:
            current_ids = (
                people_repository.list_person_ids(transaction)
                if ids is None
                else [people_repository.get_current_id(transaction, key) for key in ids]
            )
            people = read_people(transaction, sorted(current_ids))
            page = report and render_people_report(transaction, people)
        if report and page:
            outputs.write_files({Path(report): page}, overwrite)
        return people

    def merge(self, *ids: int) -> int:
        """Say that these people are one. Returns the first's id, which they all have from now on."""
        with self._begin_correction() as transaction:
            return corrections.merge_people(transaction, ids)

    def split(self, tracks: Tracks, *, to: int | None = None) -> int:
        """Give tracks `to` a person, which verifies them, or else to a new one. Returns that id."""
        with self._begin_correction() as transaction:
            return corrections.move_sightings(transaction, _parse_tracks(tracks), to)

    def reject(self, track: str | int, person: int) -> None:
        """Say that a track is not this person."""
        with self._begin_correction() as transaction:
            corrections.reject_sighting(transaction, track, person)

    def annotate(self, person: int, *, name: str | None = None, note: str | None = None) -> None:
        with self._begin_correction() as transaction:
            corrections.annotate_person(transaction, person, name, note)

    def _begin_correction(self) -> AbstractContextManager[Transaction]:
        self.link_new()
        return self.database.write()

    def forget(
        self,
        sources: Paths | Sequence[Source | int] | None = None,
        *,
        tracks: Tracks | None = None,
        cameras: Names | None = None,
        people: int | Iterable[int] | None = None,
        photos: ImageLike | Iterable[ImageLike] | None = None,
        before: TimeLike | None = None,
        dry_run: bool = False,
        select_remaining: Callable[[Selection], Iterable[int]] = lambda _: (),
        confirm: Callable[[Selection], bool] = lambda _: True,
        client: str = "python",
        box: Sequence[float] | None = None,
        channels: Channels = "rgb",
        taken_by: str | None = None,
        calibrate: bool = True,
        detector: StrPath | None = None,
        choose: ChoosePerson | None = None,
    ) -> Selection | None:
        """Erase footage or people permanently. Return the selection, or None if `confirm` returns False for it.

        Give either targets (`sources`, `tracks`, `people`, `photos`) or filters (`cameras`, `before`). Targets add up,
        and filters intersect. `before` is a date, or an age such as "30d". `photos` show one person, and erase their
        likely matches; the keywords from `box` on are as for `search`. `Selection.remaining` lists the other sightings
        that may show an erased person, and `select_remaining` returns the ids of those to erase too. `dry_run` only
        selects. `client` is written to the audit log.
        """
        images = as_images(() if photos is None else photos)
        if not images and (box is not None or taken_by is not None):
            raise InputError("box and taken_by describe photos, and no photos were given")
        embedded_photos = PhotoReader(self.model_cache, box, channels, detector, choose).embed_photos(
            self.database, images
        )
        request = ErasureRequest(
            sources=[sources] if isinstance(sources, str | os.PathLike) else list(sources or ()),
            tracks=_parse_tracks(() if tracks is None else tracks),
            people=_parse_person_ids(() if people is None else people),
            photos=[photo.jpeg for photo in embedded_photos.photos],
            cameras=parse_camera_names(() if cameras is None else cameras),
            before=before,
        )
        if request.cameras or request.cutoff:
            arguments = {"sources": sources, "tracks": tracks, "people": people, "photos": photos, "cameras": cameras}
            for name, value in arguments.items():
                if value is not None and not getattr(request, name):
                    raise InputError(f"{name} is empty, so nothing was erased. Omit it to erase by the filters alone")
        if request.people or request.photos:
            self.flush()
        if request.people:
            self.link_new()

        def build_photo_query(index: VectorIndex) -> queries.Query:
            return queries.build_photo_queries(index, embedded_photos, taken_by, True, calibrate)[0]

        selection = plan_erasure(self.index_cache, request, build_photo_query, select_remaining, calibrate)
        if not dry_run:
            if not (selection.is_empty or confirm(selection)):
                return None
            erase_selection(self.database, request, selection, client)
        return selection

    def expire(
        self, *, keep: str | timedelta | None = None, max_size: str | int | None = None, client: str = "python"
    ) -> Expired:
        """Delete the footage that is older than `keep`, and then the oldest until the gallery fits `max_size`.

        `keep` is an age such as "30d". `max_size` is a size such as "500GB", or bytes. `client` is for the audit log.
        """
        return expire_footage(self.database, RetentionPolicy.parse(keep, max_size), client)

    def create_renderer(self, blur: bool = True, detector: StrPath | None = None) -> ClipRenderer:
        return ClipRenderer(self.database, partial(self.model_cache.get_detector, detector) if blur else None)


def _parse_person_ids(people: int | Iterable[int]) -> list[int]:
    ids = list(people) if isinstance(people, Iterable) and not isinstance(people, str | bytes) else [people]
    if any(isinstance(value, bool) or not isinstance(value, Integral) for value in ids):
        raise InputError(f"people must be an integer id or a list of them, not {people!r}")
    return [int(cast(int, value)) for value in ids]


def _parse_tracks(tracks: Tracks) -> list[str | int]:
    return [tracks] if isinstance(tracks, str | int) else list(tracks)
