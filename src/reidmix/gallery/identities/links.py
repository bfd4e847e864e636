"""The result of `link`, and writing it as a table and as box files."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from reidmix import outputs
from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.media.box_files import format_boxes
from reidmix.media.tables import format_csv
from reidmix.storage.database import Database
from reidmix.storage.embedding_files import Ids
from reidmix.storage.records import Sighting, format_timestamp
from reidmix.storage.repositories import people as people_repository
from reidmix.storage.repositories import sightings

COLUMNS = ("person", "path", "camera", "track", "first_frame", "last_frame", "start", "end", "confidence")


@dataclass(frozen=True)
class Links:
    """`sightings` is read when it is first used, since a gallery may have millions."""

    database: Database
    threshold: float | None  # if one was given
    people: int  # the number of people
    sighting_ids: Ids = field(repr=False)  # of the linked sightings

    @classmethod
    def read(cls, database: Database, threshold: float | None) -> Self:
        with database.read() as transaction:
            members = people_repository.read_all_memberships(transaction)
        return cls(database, threshold, len(np.unique(members["person_id"])), members["sighting_id"])

    @cached_property
    def sightings(self) -> list[Sighting]:
        """The linked sightings, in order of time."""
        with self.database.read() as transaction:
            return sightings.list_sightings(transaction, self.sighting_ids.tolist())

    def write(self, out: StrPath, overwrite: bool = False) -> list[Path]:
        """Write the CSV and, in a directory beside it, each video's boxes with people as ids. Return the files."""
        path = _validate_output_path(out, overwrite)
        table, tracks_by_video = [], defaultdict(list)
        with self.database.read() as transaction:
            for sighting in sorted(self.sightings, key=lambda sighting: sighting.person or 0):
                source, track, frames, _ = sighting.segments[0]
                times = format_timestamp(sighting.start), format_timestamp(sighting.end)
                frame_cells = frames if source.is_video else ("", "")
                confidence = round(sighting.confidence or 0, 3)
                table.append([sighting.person, source.path, source.camera, track, *frame_cells, *times, confidence])
                segment_boxes = sightings.read_blob(transaction, sighting).segment_boxes if source.is_video else ()
                for segment, boxes in zip(sighting.segments, segment_boxes, strict=False):
                    tracks_by_video[segment.source].append(rows := boxes.copy())
                    rows["track"] = sighting.person
        files = {path: format_csv(COLUMNS, table)}
        stem_counts = Counter(video.path.stem.casefold() for video in tracks_by_video)
        for video, tracks in tracks_by_video.items():
            name = video.path.stem + (
                f"-{video.content_hash.hex()[:8]}" if stem_counts[video.path.stem.casefold()] > 1 else ""
            )
            rows = np.concatenate(tracks)
            rows = rows[np.unique(rows[["frame", "track"]], return_index=True)[1]]  # where a person was tracked twice
            files[path.with_name(f"{path.stem}-mot") / f"{name}.txt"] = format_boxes(rows)
        outputs.write_files(files, overwrite)
        return list(files)


def _validate_output_path(out: StrPath, overwrite: bool) -> Path:
    path = Path(out)
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path}: --out must name a .csv file")
    outputs.check_replaceable(path, overwrite)
    return path
