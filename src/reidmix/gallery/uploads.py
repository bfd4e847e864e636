"""Videos that were uploaded to the server. Each has its own directory, which the gallery registers and may delete."""

import re
import secrets
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from reidmix.errors import InputError
from reidmix.files import make_absolute
from reidmix.gallery.indexing.discovery import VideoInput, guess_camera
from reidmix.gallery.indexing.versions import find_other_version
from reidmix.media.listing import VIDEO_SUFFIXES, is_video
from reidmix.media.video import Video
from reidmix.storage.database import Database, Transaction
from reidmix.storage.layout import UPLOADS_NAME
from reidmix.storage.records import Source
from reidmix.storage.repositories import jobs, owned_files, sources
from reidmix.storage.repositories.jobs import JobKind

_MAX_NAME_BYTES = 150
_PREFIX = f"{UPLOADS_NAME}/"


def get_upload_directory(gallery_directory: Path, upload_id: str) -> Path:
    return make_absolute(gallery_directory / UPLOADS_NAME / Path(upload_id).name)


def create_upload(database: Database, name: str) -> Path:
    """Create a directory for the video that a client calls `name`. Return the path at which to write it."""
    base_name = re.sub(r"[^\w .+-]", "_", name.replace("\\", "/").rpartition("/")[2]).lstrip(". ")
    base_name = base_name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(". ")
    if not is_video(Path(base_name)):
        raise InputError(f"{base_name}: not a video; the name must end in one of {' '.join(VIDEO_SUFFIXES)}")
    upload_id = secrets.token_hex(6)
    with database.write() as transaction:
        owned_files.register_file(transaction, _PREFIX + upload_id)
        permissions = transaction.permissions
    permissions.create_directory(directory := get_upload_directory(database.directory, upload_id))
    return directory / base_name


def finish_upload(transaction: Transaction, upload_id: str) -> None:
    """Call this when an upload's indexing has ended. It is kept if it is the file of a source, and else deleted."""
    for path in list_videos(transaction, upload_id):
        for source in sources.list_by_path(transaction, path):
            if source.path == path:
                owned_files.register_file(transaction, _PREFIX + upload_id, path.stat().st_size, source.id)
                return
    _delete_upload(transaction, upload_id)


def list_abandoned_ids(transaction: Transaction) -> set[str]:
    """Return the uploads that have neither a source nor an unfinished job. Call this when none is being received."""
    queued_ids = {job.parameters["directory"] for job in jobs.list_unfinished_jobs(transaction, [JobKind.UPLOAD])}
    return set(_list_unattached_ids(transaction)) - queued_ids


def delete_uploads(transaction: Transaction, upload_ids: Collection[str]) -> None:
    """Delete the uploads, and their jobs, which hold their names."""
    if upload_ids:
        upload_jobs = jobs.list_jobs(transaction, [JobKind.UPLOAD])
        jobs.delete_jobs(transaction, [job.id for job in upload_jobs if job.parameters["directory"] in upload_ids])
    for upload_id in upload_ids:
        _delete_upload(transaction, upload_id)


def list_attached_ids(transaction: Transaction, videos: Sequence[Source]) -> list[str]:
    """Return the indexed uploads of `videos`, in all their versions."""
    return [
        name.removeprefix(_PREFIX)
        for name in owned_files.list_names_of_sources(transaction, (video.id for video in videos))
    ]


def find_unattached_ids(transaction: Transaction, videos: Sequence[Source]) -> list[str]:
    """Return the uploads that are queued or being indexed, and are a version of one of `videos`."""
    source_ids, upload_ids = {video.id for video in videos}, []
    for upload_id in _list_unattached_ids(transaction) if videos else ():
        for path in list_videos(transaction, upload_id):
            with suppress(InputError):  # an unreadable file is no version of an indexed video
                video = Video(path)
                status = sources.find_status_by_content(transaction, video.compute_content_hash())
                if (status := status or find_other_version(transaction.database, video)) and status.id in source_ids:
                    upload_ids.append(upload_id)
    return upload_ids


def list_queued_ids(transaction: Transaction, camera_names: Collection[str]) -> list[str]:
    """Return the uploads that wait to be indexed under one of `camera_names`."""
    keys, upload_ids = {name.casefold() for name in camera_names}, []
    for job in jobs.list_unfinished_jobs(transaction, [JobKind.UPLOAD]):
        path = get_upload_directory(transaction.directory, job.parameters["directory"]) / job.parameters["name"]
        camera = job.parameters["options"].get("camera") or guess_camera(VideoInput(path, path), camera_names, True)
        if camera.strip().casefold() in keys:
            upload_ids.append(job.parameters["directory"])
    return upload_ids


def _list_unattached_ids(transaction: Transaction) -> list[str]:
    return [name.removeprefix(_PREFIX) for name in owned_files.list_names(transaction, _PREFIX)]


def list_videos(transaction: Transaction, upload_id: str) -> list[Path]:
    """Return the completely received files of an upload: one, or none."""
    return [path for path in get_upload_directory(transaction.directory, upload_id).glob("[!.]*") if path.is_file()]


def _delete_upload(transaction: Transaction, upload_id: str) -> None:
    if owned_files.unregister_file(transaction, _PREFIX + upload_id):
        with suppress(FileNotFoundError):
            shutil.rmtree(get_upload_directory(transaction.directory, upload_id))
