"""Selecting the sources and sightings that an erasure removes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from reidmix.errors import Conflict, NotFound
from reidmix.files import StrPath
from reidmix.gallery import lookup
from reidmix.gallery.erasure.request import ErasureRequest
from reidmix.gallery.filters import DATING_ADVICE
from reidmix.matching.grading import Grade, grade_probability
from reidmix.media.box_table import UNTRACKED
from reidmix.progress import log
from reidmix.storage.database import Transaction
from reidmix.storage.records import Sighting, Source
from reidmix.storage.repositories import cameras, people, sightings, sources


class RemainingMatch(NamedTuple):
    """A sighting that an erasure keeps, although it may show the erased person."""

    sighting: Sighting
    probability: float

    @property
    def grade(self) -> Grade:
        return grade_probability(self.probability)


@dataclass(frozen=True)
class Selection:
    """What `forget` removes, and what it keeps that may show the same person."""

    sources: list[Source]  # whole
    sightings: list[Sighting]  # of other sources
    pictures: int
    grades: Mapping[int, str] = field(default_factory=dict)  # by sighting id, of those that a photo found
    remaining: list[RemainingMatch] = field(default_factory=list)  # the most probable first
    is_resumed: bool = False  # whether the same request was interrupted earlier

    @property
    def tracks(self) -> list[tuple[Source, int]]:
        return [(sighting.source, sighting.track) for sighting in self.sightings if sighting.track is not None]

    @property
    def is_empty(self) -> bool:
        return not (self.sources or self.sightings)


class Targets(NamedTuple):
    """The rows that a request names."""

    sources: list[Source]
    sighting_ids: list[int]  # named as tracks, or selected by the filters
    sighting_ids_by_person: list[list[int]]


def resolve_request(transaction: Transaction, request: ErasureRequest, is_resumed: bool) -> Targets:
    """Look up the names in `request`. If `is_resumed`, a name that is not found has been deleted already."""

    def resolve_each[Name, Row](
        names: Iterable[Name], resolve: Callable[[Transaction, Name], list[Row]]
    ) -> list[list[Row]]:
        groups = []
        for name in names:
            try:
                groups.append(resolve(transaction, name))
            except NotFound:
                if not is_resumed:
                    raise
        return groups

    if request.cameras or request.cutoff:
        groups = resolve_each(request.cameras, lambda _, name: [cameras.get_camera_id(transaction, name)])
        return _apply_filters(
            transaction, [camera for (camera,) in groups] if request.cameras else None, request.cutoff
        )
    return Targets(
        [source for group in resolve_each(request.sources, _resolve_source) for source in group],
        [sighting_id for group in resolve_each(request.tracks, _resolve_track) for sighting_id in group],
        resolve_each(request.people, _resolve_person),
    )


def _resolve_source(transaction: Transaction, name: StrPath | Source | int) -> list[Source]:
    if isinstance(name, int):
        return [sources.get_video(transaction, name)]
    return [name] if isinstance(name, Source) else lookup.find_sources(transaction, name)


def _resolve_track(transaction: Transaction, name: str | int) -> list[int]:
    if str(name).endswith(f":{UNTRACKED}"):
        return lookup.find_track_sighting_ids(transaction, str(name))
    return [lookup.find_sighting(transaction, name).id]


def _resolve_person(transaction: Transaction, person_id: int) -> list[int]:
    if (current_id := people.get_current_id(transaction, person_id)) != person_id:
        raise Conflict(
            f"person {person_id} has been merged into person {current_id}, so nothing was erased. "
            f"Review person {current_id}, and erase by that id"
        )
    return people.list_sighting_ids(transaction, person_id)


def _apply_filters(transaction: Transaction, camera_ids: Sequence[int] | None, cutoff: datetime | None) -> Targets:
    """Select the footage of `camera_ids` that ended before `cutoff`. None disables that filter."""
    if cutoff is None:
        return Targets(sources.list_by_camera(transaction, camera_ids), [], [])
    if undated_count := sources.count_undated(transaction, camera_ids):
        log.warning("%s: %d sources have no date, and stay; %s", transaction.directory, undated_count, DATING_ADVICE)
    ended_sources = sources.list_by_camera(transaction, camera_ids, cutoff.timestamp())
    return Targets(ended_sources, sightings.list_ids_ended_before(transaction, camera_ids, cutoff.timestamp()), [])


def build_selection(
    transaction: Transaction,
    whole_sources: Sequence[Source],
    sighting_ids: Iterable[int],
    probabilities: Mapping[int, float],
) -> Selection:
    """`probabilities` holds, by sighting id, the matches that are reported as remaining unless they are selected."""
    covered_ids = set(sightings.list_ids_by_sources(transaction, (source.id for source in whole_sources)))
    selected = sightings.list_sightings(transaction, set(sighting_ids) - covered_ids)
    # An image goes with its last sighting, so that its name goes too.
    image_counts = Counter(sighting.source for sighting in selected if not sighting.source.is_video)
    summaries = sightings.summarize_sources(transaction, (image.id for image in image_counts))
    emptied_images = [image for image, count in image_counts.items() if count == summaries[image.id].sighting_count]
    source_by_id = {source.id: source for source in (*whole_sources, *emptied_images)}
    erased_ids = covered_ids | {sighting.id for sighting in selected}
    remaining = [
        RemainingMatch(sighting, probabilities[sighting.id])
        for sighting in sightings.list_sightings(transaction, probabilities.keys() - erased_ids)
    ]
    return Selection(
        list(source_by_id.values()),
        [sighting for sighting in selected if sighting.source.id not in source_by_id],
        sightings.count_crops(transaction, erased_ids),
        remaining=sorted(remaining, key=lambda match: -match.probability),
    )
