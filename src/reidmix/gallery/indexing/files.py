"""Indexing the files and directories that a user names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from reidmix.errors import InputError
from reidmix.files import make_absolute
from reidmix.gallery.cameras.cleanup import finish_cleanup
from reidmix.gallery.cameras.names import warn_of_unused_masks
from reidmix.gallery.indexing.discovery import Inputs, VideoInput, classify_inputs
from reidmix.gallery.indexing.images import add_images
from reidmix.gallery.indexing.job import Indexed, IndexJob, IndexOptions
from reidmix.gallery.indexing.signatures import find_unchanged_files
from reidmix.gallery.indexing.videos import VideoIndexer, find_unchanged_video, validate_default_start
from reidmix.gallery.indexing.writer import SourceDeleted
from reidmix.gallery.model_cache import ModelCache
from reidmix.media.box_files import read_boxes
from reidmix.media.listing import is_image
from reidmix.media.video import UnreadableVideoError, Video
from reidmix.progress import log
from reidmix.storage.creation import validate_gallery_directory
from reidmix.storage.database import Database
from reidmix.storage.records import SourceKind
from reidmix.storage.repositories import sources


def index_files(
    database: Database,
    model_cache: ModelCache,
    paths: Sequence[Path],
    box_file: Path | None,
    options: IndexOptions,
    create_gallery: Callable[[], None],
) -> Indexed:
    """Everything that can be refused is refused before `create_gallery` is called."""
    validate_gallery_directory(database.directory)
    if box_file is None:
        images, videos = classify_inputs(paths, partial(_find_indexed_kind, database))
    elif len(paths) == 1 and not is_image(paths[0]):
        images, videos = Inputs([], [VideoInput(paths[0], paths[0])])
    else:
        raise InputError(f"{box_file}: boxes belong to one video or directory of frames; give that alone")
    open_video = lru_cache(1)(partial(Video, fps=options.fps))
    is_single_video, box_rows = len(videos) == 1 and not images, None
    if is_single_video and (box_file or not _is_unchanged(database, videos[0])):
        video = open_video(videos[0].path)
        box_rows = read_boxes(box_file, video) if box_file else None
    if options.start and not (
        len(paths) == 1 and [image.path for image in images] + [video.path for video in videos] == list(paths)
    ):
        options = replace(options, start=None, default_start=options.start)
    validate_default_start(database, videos, options)
    if options.detector is not None:
        model_cache.get_detector(options.detector)
    create_gallery()

    job = IndexJob(database, model_cache, options)
    add_images(job, images)
    for video_input in videos:
        try:
            indexer = VideoIndexer(job, video_input, partial(open_video, video_input.path))
            if box_rows is not None:
                indexer.add_boxes(box_rows)
            else:
                indexer.add_tracked()
        except (UnreadableVideoError, SourceDeleted) as error:
            if is_single_video:
                raise
            job.outcome.record_skipped(error)
    if job.has_moved_sources and any(counts := finish_cleanup(database, model_cache)):
        message = "The regions of the new camera deleted %s stored sightings, and blacked out parts of %s"
        log.info(message, f"{counts.deleted:,}", f"{counts.redacted:,}")
    with database.read() as transaction:
        warn_of_unused_masks(transaction)
    if job.kept_date_count:
        message = "%s of the inputs keep their own date. To replace a file's date, give that file alone with --start"
        log.warning(message, f"{job.kept_date_count:,}")
    return job.outcome


def _is_unchanged(database: Database, video_input: VideoInput) -> bool:
    if not database.exists():
        return False
    with database.read() as transaction:
        return find_unchanged_video(transaction, video_input) is not None


def _find_indexed_kind(database: Database, path: Path) -> SourceKind | None:
    if not database.exists():
        return None
    with database.read() as transaction:
        file = find_unchanged_files(transaction, [make_absolute(path)]).get(make_absolute(path))
        status = sources.find_status(transaction, file.source_id) if file else None
    return status.kind if status else None
