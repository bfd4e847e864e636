"""Finding sources and sightings by the names that users give them."""

import re
from pathlib import Path

from reidmix.errors import InputError, NotFound, format_truncated_list
from reidmix.files import StrPath, make_absolute
from reidmix.gallery.indexing.signatures import find_content_hash
from reidmix.media.box_table import UNTRACKED, parse_track_id
from reidmix.media.listing import is_image, is_video, walk_files
from reidmix.storage.database import Transaction
from reidmix.storage.records import Sighting, Source
from reidmix.storage.repositories import sightings, sources


def find_sources(transaction: Transaction, name: StrPath) -> list[Source]:
    """Return that file or the files below that directory, wherever they were indexed; or else the one so named."""
    if not str(name).strip():
        raise InputError("a source's name is empty")
    path = make_absolute(name)
    if path == path.parent:  # as "$DIRECTORY/" gives if the variable is not set
        raise InputError(f"{name}: is the whole disk; name a directory on it")
    matches = sources.list_by_path(transaction, path)
    indexed_paths = {source.path for source in matches}
    files = [file for file in walk_files(path) if is_image(file) or is_video(file)] if path.is_dir() else [path]
    for file in files:  # one may be a copy of what was indexed elsewhere
        if (file not in indexed_paths or file == path) and (content_hash := find_content_hash(transaction, file)):
            matches += filter(None, [sources.find_by_content(transaction, content_hash)])
    if matches:
        return list(dict.fromkeys(matches))
    if not path.exists():  # the name of a file that exists does not refer to another file of that name
        parts = Path(name).parts
        candidates = sources.list_by_stem(transaction, {path.name, path.stem})
        matches = [source for source in candidates if parts in (source.path.parts[-len(parts) :], (source.path.stem,))]
    if not matches:
        raise NotFound(f"{transaction.directory}: has no source {name}")
    if len(matches) > 1:
        paths = format_truncated_list([source.path for source in matches], 3, " or ")
        raise InputError(f"{name} may be {paths}; give more of its path")
    return matches


def find_track_sighting_ids(transaction: Transaction, name: str) -> list[int]:
    """Return the sighting that `SOURCE:ID` names, or for the id -1 all untracked boxes of that source."""
    source_name, _, id_text = name.rpartition(":")
    if not (source_name and re.fullmatch(r"-1|\d+|[\da-fA-F-]{32,}", id_text)):
        raise InputError(f"a track is named SOURCE:ID, such as door.mp4:17, not {name!r}")
    track_id = parse_track_id(id_text)
    videos = [source for source in find_sources(transaction, source_name) if source.is_video]
    if len(videos) > 1:  # videos that were written to one path in turn
        content_hash = find_content_hash(transaction, make_absolute(source_name))
        videos = [video for video in videos if video.content_hash == content_hash] or videos
    if len(videos) != 1:
        raise InputError(
            f"{source_name}: names {len(videos)} videos in {transaction.directory}; a track belongs to one"
        )
    (video,) = videos
    if not (
        sighting_ids := sightings.list_ids_by_track(transaction, video.id, None if track_id == UNTRACKED else track_id)
    ):
        track_ids = format_truncated_list(sightings.list_track_ids(transaction, video.id), 10) or "none"
        raise NotFound(f"{video.path}: has no track {track_id} in {transaction.directory}, only {track_ids}")
    return sighting_ids


def find_sighting(transaction: Transaction, name: str | int) -> Sighting:
    """`name` is SOURCE:ID, or a sighting's id."""
    if isinstance(name, int) or name.isdecimal():
        return sightings.get_sighting(transaction, int(name))
    sighting = sightings.get_sighting(transaction, find_track_sighting_ids(transaction, name)[0])
    if sighting.track is None:
        raise InputError(f"{name}: id -1 marks boxes that belong to no track")
    return sighting
