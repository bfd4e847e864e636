"""The result of a search, and its matches."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from reidmix.matching.clothing import Description
from reidmix.matching.grading import Grade
from reidmix.storage.records import Sighting, format_timestamp

type Interval = tuple[float | None, float | None]  # since and until, in seconds since 1970; None is unbounded


@dataclass(frozen=True)
class Match:
    """An image, or a track with one of its frames. What does not apply, or is not known, is None."""

    id: int  # of the sighting
    person: int | None  # None until the gallery is linked
    probability: float  # that this is the person searched for or, without one, that it fits the description
    grade: Grade
    path: str
    similarity: float | None
    match: bool | None  # whether it reaches the threshold; None if the model has no thresholds
    threshold: float | None
    camera: str | None
    track: int | None
    frame: int | None
    box: list[float] | None  # left, top, width, height
    time: datetime | None  # of that frame
    first_second: float | None  # of the track, from the video's start
    last_second: float | None
    start: datetime | None  # of the track
    end: datetime | None
    wearing: str  # what the model sees, in a few words
    pictures: list[bytes] = field(repr=False)  # JPEG
    sighting: Sighting = field(repr=False)
    confirmed: bool = False  # by a user, as the person searched for

    @property
    def when(self) -> str:
        return self.sighting.when

    def as_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key not in ("pictures", "sighting")}
        fields["segments"] = [segment.as_dict() for segment in self.sighting.segments]
        return {key: format_timestamp(value) if isinstance(value, datetime) else value for key, value in fields.items()}


@dataclass(frozen=True)
class Result:
    query: str
    matches: list[Match]  # best first, whether or not they reach the threshold
    candidates: int  # the sightings that passed the filters
    calibrated: bool
    pictures: list[bytes] = field(repr=False)  # of the query
    origin: list[Match] = field(default_factory=list, repr=False)  # the track that was searched for
    description: Description | None = None  # of the clothes that were searched for
    has_all_likely: bool = False  # whether `matches` is every likely match, instead of the `top` best
    interval: Interval = (None, None)  # the time filter

    @property
    def found(self) -> bool | None:
        """Whether any of the matches reaches its threshold; None if the model has no thresholds."""
        verdicts = [match.match for match in self.matches]
        return None if None in verdicts else any(verdicts)

    @property
    def verdict(self) -> str:
        counts = Counter("confirmed" if match.confirmed else match.grade for match in self.matches)
        summary = " and ".join(f"{counts[name]} {name}" for name in ("confirmed", "likely", "possible") if counts[name])
        is_truncated = not (self.has_all_likely or counts["unlikely"]) and len(self.matches) < self.candidates
        at_least = "at least " if summary and is_truncated else ""
        return f"{at_least}{summary or 'nothing likely or possible'} among {self.candidates:,}"

    def as_dict(self) -> dict[str, Any]:
        fields = {key: getattr(self, key) for key in ("query", "found", "candidates", "calibrated")}
        if self.description:
            fields["understood"] = list(map(str, self.description.terms))
            fields["not_understood"] = self.description.unrecognized_words
        return fields | {"matches": [match.as_dict() for match in self.matches]}
