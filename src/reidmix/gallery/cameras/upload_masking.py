"""Replacing an uploaded video, which the gallery owns, by a copy that is black under its camera's privacy masks."""

import os
from contextlib import suppress
from pathlib import Path

from PIL import Image

from reidmix.files import PRIVATE_FILE_MODE
from reidmix.gallery import uploads
from reidmix.gallery.indexing.signatures import compute_signature
from reidmix.locks import LockWaitAborted, is_aborted
from reidmix.media.clips import open_video_writer
from reidmix.media.regions import Polygon
from reidmix.media.video import UnreadableVideoError, Video
from reidmix.progress import Progress, log
from reidmix.storage.database import Database
from reidmix.storage.private_files import sync_paths
from reidmix.storage.repositories import file_signatures, owned_files, regions, sources
from reidmix.storage.repositories.file_signatures import IndexedFile

_PARTIAL_NAME = ".masked"  # in the upload's directory, so that an erasure deletes it too


def mask_uploads(database: Database) -> None:
    """Call this from one process at a time."""
    while _mask_next_upload(database):
        database.yield_lock()


def _mask_next_upload(database: Database) -> bool:
    """Return False if no upload needs it. One that cannot be decoded is deleted."""
    with database.read() as transaction:
        if not (upload := owned_files.find_unmasked_upload(transaction)):
            return False
        name, source = upload[0], sources.get_video(transaction, upload[1])
        camera_regions = regions.list_regions(transaction, source.camera_id)
        path = next(iter(uploads.list_videos(transaction, upload_id := Path(name).name)), None)
    is_copied = False
    if path:
        with suppress(UnreadableVideoError, FileNotFoundError):  # an erasure may delete the upload at any time
            _write_masked_copy(database, path, regions.group_regions(camera_regions).privacy_masks)
            is_copied = True
    with database.write() as transaction:
        if not (path and is_copied and path.exists()):
            log.warning("%s: cannot be read to apply a privacy mask, so the upload is deleted", path or name)
            uploads.delete_uploads(transaction, [upload_id])
            return True
        path.with_name(_PARTIAL_NAME).replace(path)
        sync_paths([path.parent])
        if signature := compute_signature(path):  # by which it still counts as the file of its source
            file = IndexedFile(signature, source.content_hash, source.id)
            file_signatures.store_indexed_files(transaction, {path: file})
        if (current := sources.find_source(transaction, source.id)) and current.camera_id == source.camera_id:
            owned_files.mark_masked(transaction, name, camera_regions[-1].id, path.stat().st_size)
    return True


def _write_masked_copy(database: Database, path: Path, masks: tuple[Polygon, ...]) -> None:
    """The copy has the same frames and timestamps, as H.264 without audio."""
    video, partial_path = Video(path), path.with_name(_PARTIAL_NAME)
    video.privacy_masks = masks
    with (
        open(partial_path, "wb", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE_MODE)) as file,
        open_video_writer(file, (video.width, video.height), video.frame_rate, video.pixel_aspect) as write_frame,
        Progress(f"Masking {path.name}", len(video)) as progress,
    ):
        for frame in video:
            if is_aborted(database.directory):
                raise LockWaitAborted(database.directory)
            write_frame(Image.fromarray(frame.rgb()), frame.second)
            progress.advance(1)
    sync_paths([partial_path])
