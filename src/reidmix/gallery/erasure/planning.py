"""Planning an erasure: the matches of a photo, and the sightings of the same person that would remain."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from reidmix.gallery.erasure.request import ErasureRequest
from reidmix.gallery.erasure.selection import Selection, build_selection, resolve_request
from reidmix.gallery.search.index_cache import IndexCache
from reidmix.gallery.search.queries import Query, build_sighting_query
from reidmix.gallery.search.scoring import MatchScorer, score_all_rows
from reidmix.gallery.search.vector_index import EmptyGallery, VectorIndex
from reidmix.matching.grading import LIKELY_THRESHOLD, POSSIBLE_THRESHOLD, grade_probability
from reidmix.matching.similarity import sample_evenly
from reidmix.storage.repositories import jobs, people, sightings

MAX_SINGLE_QUERIES = 16  # sightings of an erased person that are also searched for one at a time
type Probabilities = dict[int, float]  # by sighting id


def plan_erasure(
    index_cache: IndexCache,
    request: ErasureRequest,
    build_photo_query: Callable[[VectorIndex], Query],
    select_remaining: Callable[[Selection], Iterable[int]],
    calibrate: bool,
) -> Selection:
    """Select what `request` erases. No transaction is open while `select_remaining` waits for a user."""

    def run_search(search: Callable[[VectorIndex], Probabilities]) -> Probabilities:
        with suppress(EmptyGallery):
            return index_cache.run_with_index(search)
        return {}

    with index_cache.database.read() as transaction:
        earlier_jobs = jobs.list_jobs_by_key(transaction, request.compute_key())
        targets = resolve_request(transaction, request, is_resumed=bool(earlier_jobs))
    probabilities = {key: value for job in earlier_jobs for key, value in job.parameters["remaining"]}
    unfinished_jobs = [job for job in earlier_jobs if not job.is_finished]
    pending_ids = {sighting_id for job in unfinished_jobs for sighting_id in job.parameters["sighting_ids"]}
    photo_matches = (
        run_search(lambda index: _find_possible_matches(index, [build_photo_query(index)])[0]) if request.photos else {}
    )
    # After an interruption, the photo's matches are selected already. Any that are likely only now are offered.
    likely_ids = (
        []
        if unfinished_jobs
        else [key for key, probability in photo_matches.items() if probability >= LIKELY_THRESHOLD]
    )
    groups = [*targets.sighting_ids_by_person, likely_ids]
    selected_ids = set(chain(targets.sighting_ids, pending_ids, *groups))
    _keep_maximum(probabilities, photo_matches.items())
    if possible_ids := [key for key, probability in photo_matches.items() if probability < LIKELY_THRESHOLD]:
        # Only the best is searched from, because each further one adds mostly strangers.
        best_id = max(possible_ids, key=photo_matches.__getitem__)
        matches = run_search(partial(_search_same_person, [best_id], calibrate))
        # A match of a possible match is no more probable than that match.
        _keep_maximum(probabilities, ((key, min(value, photo_matches[best_id])) for key, value in matches.items()))
    if request.people or request.photos:
        groups.append(targets.sighting_ids)
    while True:
        for group in filter(None, groups):
            _keep_maximum(probabilities, run_search(partial(_search_same_person, group, calibrate)).items())
        with index_cache.database.read() as transaction:
            selection = build_selection(transaction, targets.sources, selected_ids, probabilities)
        grades = {key: grade_probability(photo_matches[key]) for key in selected_ids & photo_matches.keys()}
        selection = replace(selection, grades=grades, is_resumed=bool(unfinished_jobs))
        remaining_ids = {match.sighting.id for match in selection.remaining}
        if not (remaining_ids and (added_ids := remaining_ids.intersection(select_remaining(selection)))):
            return selection
        selected_ids |= added_ids
        groups = [sorted(added_ids)]


def _search_same_person(sighting_ids: Sequence[int], calibrate: bool, index: VectorIndex) -> Probabilities:
    """Return the probability of each sighting that may show the same person as `sighting_ids`.

    Linking splits a person where their views differ, so single views are queried as well as their mean. Among
    that many queries a stranger is often likely in one, so such a match counts only as possible.
    """
    if not (group := sightings.list_sightings(index.transaction, sighting_ids)):
        return {}
    ids = [sighting.id for sighting in group]
    single_ids = [[ids[position]] for position in sample_evenly(len(ids), MAX_SINGLE_QUERIES)] if len(ids) > 1 else []
    queries = [build_sighting_query(index, "", query_ids, calibrate) for query_ids in (ids, *single_ids)]
    probabilities, *single_matches = _find_possible_matches(index, queries)
    for matches in single_matches:
        _keep_maximum(
            probabilities, ((key, POSSIBLE_THRESHOLD) for key, value in matches.items() if value >= LIKELY_THRESHOLD)
        )
    for person_id in {sighting.person for sighting in group if sighting.person}:
        members = people.read_members(index.transaction, [person_id])
        _keep_maximum(probabilities, members[["sighting_id", "confidence"]].tolist())
        for rejected_id in people.list_rejected_ids(index.transaction, person_id):
            probabilities.pop(rejected_id, None)
    return probabilities


def _find_possible_matches(index: VectorIndex, queries: Sequence[Query]) -> list[Probabilities]:
    """Return, for each query, the probability of every match that is possible or likely."""
    return [
        dict(
            zip(
                index.table["id"][row >= POSSIBLE_THRESHOLD].tolist(),
                row[row >= POSSIBLE_THRESHOLD].tolist(),
                strict=True,
            )
        )
        for row in score_all_rows([MatchScorer(index, query) for query in queries])
    ]


def _keep_maximum(probabilities: Probabilities, updates: Iterable[tuple[int, float]]) -> None:
    for sighting_id, probability in updates:
        probabilities[sighting_id] = max(probability, probabilities.get(sighting_id, 0))
