"""Recognising a video after it has grown, been truncated, or been saved in another container."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from reidmix.files import make_absolute
from reidmix.media.video import Video
from reidmix.storage.database import Database
from reidmix.storage.records import SourceStatus
from reidmix.storage.repositories import sources

_FINGERPRINT = np.dtype([("frame", "<i8"), ("grey", "u1", 32 * 18)])
_MAX_FINGERPRINTS = 8  # the earliest half of them and the latest half are kept
_CHUNK_BYTES = 2**20
_MAX_GREY_DIFFERENCE = 6  # by which encoding a frame again may change a fingerprint's values


def find_other_version(database: Database, video: Video) -> SourceStatus | None:
    """Return a source with the same path or first packet, whose fingerprints or bytes `video` has too."""
    with database.read() as transaction:
        candidates = sources.list_version_candidates(transaction, make_absolute(video.path), video.first_packet_hash)
        paths = {source.id: source.path for source in sources.list_sources(transaction, (c.id for c in candidates))}
    for candidate in candidates:  # a truncated file may end in a damaged fingerprint, or have none
        if candidate.id in paths and _is_byte_prefix(paths[candidate.id], video.path):
            return candidate
    expected = {}
    for candidate in candidates:
        fingerprints = np.frombuffer(candidate.frame_fingerprints or b"", _FINGERPRINT)
        if len(fingerprints := fingerprints[fingerprints["frame"] <= len(video)]):
            expected[candidate] = {int(row["frame"]): row["grey"].astype(int) for row in fingerprints}
    for frame in video if expected else ():
        for candidate, grey_by_frame in list(expected.items()):
            if (grey := grey_by_frame.pop(frame.number, None)) is not None:
                if np.abs(grey - np.frombuffer(frame.fingerprint, np.uint8)).max() > _MAX_GREY_DIFFERENCE:
                    del expected[candidate]
                elif not grey_by_frame:
                    return candidate
        if not expected:
            break
    return None


def _is_byte_prefix(first: Path, second: Path) -> bool:
    """Return True if two files differ in size, and the longer begins with all the bytes of the shorter."""
    if not (first.is_file() and second.is_file()) or first.stat().st_size == second.stat().st_size:
        return False
    shorter, longer = sorted((first, second), key=lambda path: path.stat().st_size)
    with shorter.open("rb") as shorter_file, longer.open("rb") as longer_file:
        chunks = iter(partial(shorter_file.read, _CHUNK_BYTES), b"")
        return shorter.stat().st_size > 0 and all(chunk == longer_file.read(len(chunk)) for chunk in chunks)


def merge_fingerprints(stored: bytes | None, added: Iterable[tuple[int, bytes]]) -> bytes:
    """`added` holds frame numbers with their fingerprints. Those must show somebody: empty rooms all look alike."""
    new_rows = np.array([(frame, np.frombuffer(grey, np.uint8)) for frame, grey in added], _FINGERPRINT)
    rows = np.concatenate([np.frombuffer(stored or b"", _FINGERPRINT), new_rows])
    rows = rows[np.unique(rows["frame"], return_index=True)[1]]
    if len(rows) > _MAX_FINGERPRINTS:
        rows = np.concatenate([rows[: _MAX_FINGERPRINTS // 2], rows[-_MAX_FINGERPRINTS // 2 :]])
    return rows.tobytes()
