"""Adding a video to a gallery, with the boxes of a file or of the built-in tracker."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from reidmix.errors import InputError
from reidmix.files import make_absolute
from reidmix.gallery.cameras.polygons import includes_regions
from reidmix.gallery.indexing.discovery import VideoInput, guess_camera, guess_start
from reidmix.gallery.indexing.extraction import EmbeddedChunk, EmbeddedTracklet, extract_tracklets
from reidmix.gallery.indexing.job import REGION_REMOVED_REASON, IndexJob, IndexOptions, Redetection
from reidmix.gallery.indexing.signatures import compute_signature, find_unchanged_files
from reidmix.gallery.indexing.versions import find_other_version
from reidmix.gallery.indexing.writer import TrackletWriter, count_barred_frames
from reidmix.media.box_table import UNTRACKED, BoxRows
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.media.regions import CameraRegions
from reidmix.media.times import format_time
from reidmix.media.tracklets import TrackBoxes, split_tracks
from reidmix.media.video import UnreadableVideoError, Video
from reidmix.progress import log
from reidmix.storage.database import Database, Transaction
from reidmix.storage.records import FrameSize, Source, SourceKind, SourceState, SourceStatus
from reidmix.storage.repositories import cameras, file_signatures, regions, sightings, sources
from reidmix.storage.repositories.file_signatures import IndexedFile
from reidmix.tracking.tracker import Tracker


def find_unchanged_video(transaction: Transaction, video_input: VideoInput) -> SourceStatus | None:
    """Return the source of a file that has not changed since it was indexed. The file is not read."""
    path = make_absolute(video_input.path)
    file = find_unchanged_files(transaction, [path]).get(path)
    return sources.find_status(transaction, file.source_id) if file else None


class VideoIndexer:
    """`open_video` is called only if the file is new, has changed, or must be decoded. It must cache its result."""

    def __init__(self, job: IndexJob, video_input: VideoInput, open_video: Callable[[], Video]) -> None:
        self._job, self._input, self._open_video = job, video_input, open_video
        self._path = make_absolute(video_input.path)
        with job.database.read() as transaction:
            status = find_unchanged_video(transaction, video_input)
        self._status = status or self._register_video()
        with job.database.read() as transaction:
            source = sources.find_source(transaction, self._status.id)
            update = source and job.plan_update(transaction, source, self._path)
        if source and source.path != self._path and not (update and update.path):
            _warn_of_ignored_options(self._path, source, job.options)
        if update:
            with job.database.write() as transaction:
                job.apply_update(transaction, update)
                self._status = sources.find_status(transaction, self._status.id) or self._status

    def _register_video(self) -> SourceStatus:
        """Find or insert the source. A longer version replaces a stored one, and is tracked again from its start."""
        database, signature, video = self._job.database, compute_signature(self._path), self._open_video()
        content_hash = video.compute_content_hash()
        with database.read() as transaction:
            status = sources.find_status_by_content(transaction, content_hash)
        other_version = None if status else find_other_version(database, video)
        values = {"content_hash": content_hash, "path_hash": sources.hash_path(self._path), "frame_count": len(video)}
        new_values = values | {"kind": SourceKind.VIDEO, "first_packet_hash": video.first_packet_hash, "fps": video.fps}
        with database.write() as transaction:
            if status := sources.find_status_by_content(transaction, content_hash):
                if not status.frame_count:  # format 1 knew only its content
                    erased_count = len(video) if status.state == SourceState.ERASED else 0
                    sources.update_source(transaction, status.id, **new_values, erased_frame_count=erased_count)
            elif status := other_version and sources.find_status(transaction, other_version.id):
                log.info("%s: is another version of a recording that was indexed before", video.path)
                if len(video) > status.frame_count:
                    state = SourceState.PENDING if status.state == SourceState.EXPIRED else status.state
                    sources.update_source(transaction, status.id, **values, resume_frame=1, state=state)
            source_id = status.id if status else sources.insert_source(transaction, **new_values, resume_frame=1)  # type: ignore[arg-type]
            if signature:
                file_signatures.store_indexed_files(
                    transaction, {self._path: IndexedFile(signature, content_hash, source_id)}
                )
            return cast(SourceStatus, sources.find_status(transaction, source_id))

    def add_boxes(self, rows: BoxRows) -> None:
        """`rows` are those of a box file, sorted by frame."""
        job, status, video = self._job, self._status, self._open_video()
        with job.database.read() as transaction:
            camera_regions = self._read_regions(transaction)
        rows = rows[~camera_regions.find_excluded_boxes(xywh_to_xyxy(rows["box"]), video.width, video.height)]
        tracks = split_tracks(rows, video.width, video.height) if len(rows) else []
        writer = self._create_writer(video, {"has_imported_boxes": True})
        if status.needs_detection and not status.detector and self._can_replace_tracks(video):
            writer.keep_track_ids(tracks)
            tracked = [track for track in tracks if track.rows["track"][0] != UNTRACKED]
            self._replace_tracks(writer, video, tracked, camera_regions, Redetection(REGION_REMOVED_REASON, False))
            tracks = [track for track in tracks if track.rows["track"][0] == UNTRACKED]
        self._commit_tracks(writer, writer.select_new_tracks(job.database, tracks), 1, camera_regions)

    def add_tracked(self) -> None:
        """Tracking continues where an interrupted run stopped."""
        job, status = self._job, self._status
        first_frame = 1 if job.options.restore else status.resume_frame
        if not job.options.restore and count_barred_frames(status) >= status.frame_count:
            job.outcome.forgotten += 1
        elif status.state == SourceState.ACTIVE and self._detect_again():
            return
        elif first_frame is None:
            if job.options.fps not in (None, status.fps):
                log.warning(
                    "%s: keeps the times that it was indexed with; add --detect-again to apply --fps", self._path
                )
            with job.database.read() as transaction:
                job.outcome.known += sightings.summarize_sources(transaction, [status.id])[status.id].sighting_count
        else:
            writer = self._create_writer(self._open_video(), job.build_detector_values())
            if first_frame > 1:
                log.info("%s: going on from frame %s", self._input.path, f"{first_frame:,}")
            with job.database.read() as transaction:
                camera_regions = self._read_regions(transaction)
            self._commit_tracks(writer, job.get_tracker(), first_frame, camera_regions)
            if writer.is_empty:
                job.outcome.empty.append(str(self._input.path))

    def _detect_again(self) -> bool:
        """Return False if the stored tracks need no replacement."""
        job = self._job
        if not (redetection := job.plan_redetection(self._status)):
            return False
        video = Video(self._input.path, job.options.fps or self._status.fps)
        if not self._can_replace_tracks(video):
            return False
        with job.database.read() as transaction:
            camera_regions = self._read_regions(transaction)
        writer = self._create_writer(video, job.build_detector_values() | {"fps": video.fps})
        self._replace_tracks(writer, video, job.get_tracker(), camera_regions, redetection)
        return True

    def _can_replace_tracks(self, video: Video) -> bool:
        """A shorter version of the recording lacks its later tracks."""
        return self._status.state == SourceState.ACTIVE and len(video) >= self._status.frame_count

    def _create_writer(self, video: Video, origin_values: dict[str, Any]) -> TrackletWriter:
        job = self._job
        return TrackletWriter(
            self._status, self._build_source_values, video.frame_rate, job.outcome, job.options.restore, origin_values
        )

    def _commit_tracks(
        self,
        writer: TrackletWriter,
        tracks: Tracker | Sequence[TrackBoxes],
        first_frame: int,
        camera_regions: CameraRegions,
    ) -> None:
        def write_chunk(transaction: Transaction, chunk: EmbeddedChunk) -> None:
            writer.write_chunk(transaction, chunk)
            self._record_removed_regions(transaction, camera_regions)

        for chunk in extract_tracklets(self._open_video(), self._job.embedder, tracks, first_frame, camera_regions):
            self._job.commit_chunk(chunk, write_chunk, self._read_regions)
        with self._job.database.write() as transaction:
            writer.finish(transaction)

    def _replace_tracks(
        self,
        writer: TrackletWriter,
        video: Video,
        tracks: Tracker | Sequence[TrackBoxes],
        camera_regions: CameraRegions,
        redetection: Redetection,
    ) -> None:
        """Read the whole video, and then replace its tracks in one transaction, so that an interruption loses none."""
        log.info("%s: reading it again, because %s", self._input.path, redetection.reason)
        tracklets: dict[int, EmbeddedTracklet] = {}
        for chunk in extract_tracklets(video, self._job.embedder, tracks, 1, camera_regions):
            tracklets |= {tracklet.track_id: tracklet for tracklet in chunk.tracklets}

        def write_chunk(transaction: Transaction, whole_chunk: EmbeddedChunk) -> None:
            writer.replace_tracks(transaction, whole_chunk, redetection.deletes_unmatched)
            writer.finish(transaction)
            sources.update_source(transaction, self._status.id, needs_detection=False)
            self._record_removed_regions(transaction, camera_regions)

        size, model_name = FrameSize(video.width, video.height), self._job.embedder.model_name
        whole_chunk = EmbeddedChunk(list(tracklets.values()), model_name, 0, size, camera_regions)
        self._job.commit_chunk(whole_chunk, write_chunk, self._read_regions)
        self._job.outcome.read_again += 1

    def _record_removed_regions(self, transaction: Transaction, used_regions: CameraRegions) -> None:
        """If one of `used_regions` was removed during extraction, the next `index` must read the video again."""
        if any(used_regions) and not includes_regions(self._read_regions(transaction), used_regions):
            sources.update_source(transaction, self._status.id, needs_detection=True)

    def _read_regions(self, transaction: Transaction) -> CameraRegions:
        """Return the regions of the source's camera, or of the camera that its first commit would give it."""
        source = sources.find_source(transaction, self._status.id)
        return regions.read_regions(transaction, source.camera_id if source else self._choose_camera(transaction))

    def _choose_camera(self, transaction: Transaction) -> str:
        """A guess avoids the names of other cameras, unless they have regions, which the video must not escape."""
        options = self._job.options
        return (
            options.camera
            or options.default_camera
            or guess_camera(self._input, cameras.list_names_without_regions(transaction), options.is_upload)
        )

    def _build_source_values(self, transaction: Transaction) -> dict[str, Any]:
        options, camera, assumptions = self._job.options, self._choose_camera(transaction), []
        if not options.camera:
            assumptions.append(f'the camera is "{camera}"')
        if not (start := options.start):
            guessed_start, origin = guess_start(self._open_video()) or (None, "--start")
            start = self._job.choose_start(None, guessed_start)
            assumptions.append(f"it starts at {format_time(start)}, from {origin}" if start else "its start is unknown")
        if assumptions:
            log.info("%s: assuming that %s", self._input.path, ", and ".join(assumptions))
        return sources.build_active_values(self._path, cameras.get_or_create_camera_id(transaction, camera), start)


def _warn_of_ignored_options(path: Path, source: Source, options: IndexOptions) -> None:
    """A copy shares the source of its original, and does not change that source's camera or start."""
    has_other_camera = options.camera and options.camera.casefold() != str(source.camera).casefold()
    if has_other_camera or (options.start and options.start.timestamp() != source.start):
        message = "%s: is the same recording as %s, which keeps its camera and start. To change them, index that file"
        log.warning(message, path, source.path)


def validate_default_start(database: Database, videos: Sequence[VideoInput], options: IndexOptions) -> None:
    """Refuse `options.default_start` if two different videos of one camera would have it. `database` need not exist."""
    if options.start or not (options.default_start and videos):
        return
    camera_names, starting_videos, new_hashes = set[str](), list[Source](), set[bytes]()
    if database.exists():
        with database.read() as transaction:
            camera_names = set(cameras.list_names_without_regions(transaction))
            starting_videos = sources.list_videos_starting_at(transaction, options.default_start.timestamp())
    path_by_camera = {str(source.camera).casefold(): source.path for source in starting_videos}
    for video_input in videos:
        try:
            content_hash, source, needs_start = _identify_video(database, video_input, options)
        except UnreadableVideoError:  # indexing names it
            continue
        if not needs_start or content_hash in new_hashes:
            continue
        camera = options.camera or (source and source.camera) or options.default_camera
        camera = camera or guess_camera(video_input, camera_names, options.is_upload)
        if other_path := path_by_camera.get(camera.casefold()):
            raise InputError(
                f'{other_path} and {video_input.path} would have the same start, and both are of camera "{camera}". '
                "Give each video alone with its own start, or put the date and time in its name"
            )
        path_by_camera[camera.casefold()] = video_input.path
        camera_names.add(camera)
        new_hashes.add(content_hash)


def _identify_video(
    database: Database, video_input: VideoInput, options: IndexOptions
) -> tuple[bytes, Source | None, bool]:
    """Return the content hash, the stored source of that content or path, and whether it takes the default start."""

    def is_barred(status: SourceStatus) -> bool:
        return status.is_deleted and not options.restore and count_barred_frames(status) >= status.frame_count

    source = None
    if database.exists():
        with database.read() as transaction:
            status = find_unchanged_video(transaction, video_input)
            source = sources.find_source(transaction, status.id) if status else None
        if source:
            return source.content_hash, source, source.start is None
        if status and is_barred(status):
            return status.content_hash, None, False
    video = Video(video_input.path, options.fps)
    content_hash, path = video.compute_content_hash(), make_absolute(video_input.path)
    if database.exists():
        with database.read() as transaction:
            if (status := sources.find_status_by_content(transaction, content_hash)) and is_barred(status):
                return content_hash, None, False
            at_path = (source for source in sources.list_by_path(transaction, path) if source.path == path)
            source = sources.find_by_content(transaction, content_hash) or next(at_path, None)
    return content_hash, source, source.start is None if source else not guess_start(video)
