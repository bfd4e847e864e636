"""What a user asks to erase: either targets, or the footage that passes the filters."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.media.times import TimeLike, parse_age, parse_time
from reidmix.storage.records import Source


@dataclass(frozen=True)
class ErasureRequest:
    """`sources`, `tracks`, `people` and `photos` are targets, which add up. `cameras` and `before` intersect."""

    sources: Sequence[StrPath | Source | int]  # an int is the id of a video
    tracks: Sequence[str | int]
    people: Sequence[int]
    photos: Sequence[bytes]  # the JPEG crop of each
    cameras: Sequence[str]
    before: TimeLike | None  # a date, or an age such as "30d"

    def __post_init__(self) -> None:
        targets = {"SOURCE": self.sources, "--track": self.tracks, "--person": self.people, "--photo": self.photos}
        filters = {"--camera": self.cameras, "--before": self.cutoff}
        target_names, filter_names = ([name for name in values if values[name]] for values in (targets, filters))
        if not (target_names or filter_names):
            raise InputError("name the sources, tracks, cameras, people or time to forget")
        if target_names and filter_names:
            raise InputError(
                f"{' and '.join(filter_names)} cannot be combined with {' or '.join(target_names)}. To erase both, "
                "run forget once for each. To erase a part of a person's sightings, give each as --track"
            )

    @cached_property
    def cutoff(self) -> datetime | None:
        """`before` as a point in time."""
        if self.before is None:
            return None
        age = parse_age(self.before) if isinstance(self.before, str) else None
        return parse_time(self.before) if age is None else datetime.now(UTC) - age

    def compute_key(self) -> str:
        """Return a hash that is equal for a repeated request, and from which no name can be read."""
        names = [os.fspath(source) if isinstance(source, os.PathLike) else source for source in self.sources]
        parts = (names, self.tracks, self.people, self.photos, self.cameras, [self.before])
        return hashlib.sha256(ascii([sorted(map(str, part)) for part in parts]).encode()).hexdigest()
