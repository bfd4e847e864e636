"""The records that repositories return."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from reidmix.errors import NotFound
from reidmix.media.times import format_time
from reidmix.progress import format_duration


class ConcurrentDeletion(NotFound):
    """A writer deleted a file of a row that an open read transaction still sees. A new transaction succeeds."""


class SourceKind(StrEnum):
    VIDEO = "video"
    IMAGE = "image"
    LIVE = "live"


class SourceState(StrEnum):
    PENDING = "pending"  # nothing has been committed yet
    ACTIVE = "active"
    EMPTY = "empty"  # an image in which nobody was found
    ERASED = "erased"
    EXPIRED = "expired"


class DetectorChoice(StrEnum):
    NAMED = "named"  # by the user
    DEFAULT = "default"
    FALLBACK = "fallback"  # loaded automatically, because the default was unavailable


class RegionKind(StrEnum):
    IGNORE = "ignore"
    PRIVACY_MASK = "privacy_mask"


class FrameSize(NamedTuple):
    width: int
    height: int

    @property
    def box_scale(self) -> list[int]:
        """The divisor that converts a box's corners from pixels to fractions of the frame."""
        return [self.width, self.height] * 2


class SightingKind(IntEnum):
    IMAGE = 0  # a crop, or a person in a photo
    BOX = 1  # an untracked box in a video
    TRACK = 2


class Correction(IntEnum):
    NONE = 0
    PINNED = 1  # linking leaves the sighting with its person
    VERIFIED = 2  # pinned, and a user confirmed that this very sighting is that person


class Source(NamedTuple):
    """An active source."""

    id: int
    kind: SourceKind
    content_hash: bytes
    path: Path
    camera_id: int | None
    camera: str | None
    start: float | None  # seconds since 1970
    utc_offset: int | None

    @property
    def is_video(self) -> bool:
        return self.kind != SourceKind.IMAGE

    @property
    def is_live(self) -> bool:
        return self.kind == SourceKind.LIVE

    def get_time(self, second: float) -> datetime | None:
        """Return the time `second` after the start, in the zone in which the start was given. None if undated."""
        if self.start is None:
            return None
        return datetime.fromtimestamp(self.start + second, UTC).astimezone(timezone(timedelta(0, self.utc_offset or 0)))


class SourceStatus(NamedTuple):
    """What indexing knows of a source in any state."""

    id: int
    kind: SourceKind
    state: SourceState
    content_hash: bytes
    detector: str | None
    fps: float | None
    frame_count: int
    resume_frame: int | None
    frame_fingerprints: bytes | None
    erased_frame_count: int
    is_sealed: bool
    frame_width: int | None
    frame_height: int | None
    detector_choice: DetectorChoice | None
    has_imported_boxes: bool
    needs_detection: bool

    @property
    def frame_size(self) -> FrameSize | None:
        return FrameSize(self.frame_width, self.frame_height) if self.frame_width and self.frame_height else None

    @property
    def is_deleted(self) -> bool:
        return self.state in (SourceState.ERASED, SourceState.EXPIRED)


class Segment(NamedTuple):
    """The part of a sighting that lies in one source."""

    source: Source
    track: int | None
    frames: tuple[int, int]  # first and last
    seconds: tuple[float, float]  # first and last, from the source's start

    def as_dict(self) -> dict[str, Any]:
        first, last = self.seconds if self.source.is_video else (None, None)
        return {"path": str(self.source.path), "track": self.track, "first_second": first, "last_second": last}


@dataclass(frozen=True, slots=True)
class Sighting:
    """A track, an untracked box or an image. `source`, `track` and `seconds` are those of its first segment."""

    id: int
    segments: tuple[Segment, ...]
    person: int | None  # None until it is linked
    confidence: float | None  # that it belongs to that person
    correction: int
    blob_directory: str
    revision: int
    is_motionless: bool = False

    @property
    def source(self) -> Source:
        return self.segments[0].source

    @property
    def track(self) -> int | None:
        return self.segments[0].track

    @property
    def seconds(self) -> tuple[float, float]:
        return self.segments[0].seconds

    @property
    def is_pinned(self) -> bool:
        return self.correction != Correction.NONE

    @property
    def is_verified(self) -> bool:
        return self.correction == Correction.VERIFIED

    @property
    def start(self) -> datetime | None:
        return self.source.get_time(self.seconds[0])

    @property
    def end(self) -> datetime | None:
        return self.segments[-1].source.get_time(self.segments[-1].seconds[1])

    @property
    def name(self) -> str:
        """The form that `--track` accepts."""
        return str(self.id) if self.track is None else f"{self.source.path}:{self.track}"

    @property
    def when(self) -> str:
        """Its time span as text: clock times if the source is dated, or else offsets from the video's start."""
        if start := self.start:
            return format_time(start, self.end)
        return " to ".join(dict.fromkeys(map(format_duration, self.seconds))) if self.source.is_video else ""

    def as_dict(self) -> dict[str, Any]:
        segments = [segment.as_dict() for segment in self.segments]
        return {
            "id": self.id,
            "camera": self.source.camera,
            **segments[0],
            "start": format_timestamp(self.start),
            "end": format_timestamp(self.end),
            "person": self.person,
            "confidence": self.confidence,
            "corrected": self.is_pinned,
            "verified": self.is_verified,
            "segments": segments,
        }


class SightingFilter(NamedTuple):
    """Selects the sightings of `camera_ids` that overlap the time from `since` to `until`. None disables a field."""

    camera_ids: Sequence[int] | None = None
    since: float | None = None
    until: float | None = None

    @property
    def has_time(self) -> bool:
        return self.since is not None or self.until is not None

    @property
    def is_unrestricted(self) -> bool:
        return self.camera_ids is None and not self.has_time


def format_timestamp(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="milliseconds") if moment else None
