"""The parameters of a search, their validation, and their execution on an index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from reidmix.errors import InputError
from reidmix.gallery import lookup
from reidmix.gallery.filters import Names, resolve_filter
from reidmix.gallery.search import queries
from reidmix.gallery.search.attributes import ClothingQuery
from reidmix.gallery.search.photos import EmbeddedPhotos
from reidmix.gallery.search.queries import Query
from reidmix.gallery.search.ranking import Ranker
from reidmix.gallery.search.results import Result
from reidmix.gallery.search.vector_index import VectorIndex
from reidmix.matching.thresholds import validate_false_match_rate
from reidmix.media.times import TimeLike
from reidmix.storage.repositories import people

MAX_TOP = 10_000


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    """The fields are the keywords of `Gallery.search`."""

    image_count: int
    track: str | int | None
    person: int | None
    at: str | None
    wearing: str | None
    same_person: bool
    confirmed: Sequence[int]
    taken_by: str | None
    top: int | None
    cameras: Names
    since: TimeLike | None
    until: TimeLike | None
    false_matches: float | None
    calibrate: bool
    rerank: bool
    is_export: bool

    def __post_init__(self) -> None:
        subject_count = bool(self.image_count) + sum(value is not None for value in (self.track, self.person, self.at))
        if subject_count > 1 or not (subject_count or self.wearing is not None):
            raise InputError("search for images, a track, a person or a moment: give one of them, or a description")
        if not subject_count and (self.is_export or self.confirmed):
            raise InputError("a description fits many people; for clips or to confirm, search for a hit with --track")
        if self.wearing is not None and self.rerank:
            raise InputError("a description and re-ranking each set the order; give one of them")
        if self.is_export and self.image_count > 1 and not self.same_person:
            raise InputError("clips are of one person; give one image, or add --same-person")
        if self.top is not None and not 1 <= self.top <= MAX_TOP:
            raise InputError(f"top must lie between 1 and {MAX_TOP:,}, not {self.top}")
        if self.false_matches is not None:
            validate_false_match_rate(self.false_matches)

    def execute(self, photos: EmbeddedPhotos, index: VectorIndex) -> tuple[list[Result], Result | None]:
        """Return the results, and for an export the result that holds every likely match. `at` must be resolved."""
        clothing = None if self.wearing is None else ClothingQuery.parse(self.wearing, index.probes)
        query_list = [
            queries.add_confirmed(index, query, self.confirmed) for query in self._build_queries(index, photos)
        ]
        sighting_filter = resolve_filter(index.transaction, self.cameras, self.since, self.until)
        allowed = index.compute_mask(sighting_filter)
        person_id = query_list[0].person_id if query_list else None
        if person_id and (rejected_ids := people.list_rejected_ids(index.transaction, person_id)):
            allowed = index.table.compute_mask(sighting_filter)
            allowed[index.table.find_rows(rejected_ids)] = False
        interval = sighting_filter.since, sighting_filter.until
        ranker = Ranker(index, allowed, self.top, self.rerank, self.false_matches, clothing, interval)
        if clothing and not query_list:
            return [ranker.rank_by_clothing(clothing)], None
        export_result = replace(ranker, top=None).rank(query_list[0]) if self.is_export else None
        return [ranker.rank(query) for query in query_list], export_result

    def _build_queries(self, index: VectorIndex, photos: EmbeddedPhotos) -> list[Query]:
        if self.person is not None:
            person_id = people.get_current_id(index.transaction, self.person)
            sighting_ids = people.list_sighting_ids(index.transaction, person_id)
            return [queries.build_sighting_query(index, f"person {person_id}", sighting_ids, self.calibrate, True)]
        if self.track is not None:
            sighting = lookup.find_sighting(index.transaction, self.track)
            return [queries.build_sighting_query(index, sighting.name, [sighting.id], self.calibrate)]
        if self.image_count:
            return queries.build_photo_queries(index, photos, self.taken_by, self.same_person, self.calibrate)
        return []
