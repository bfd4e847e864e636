"""Routes for people: listing, counting, correcting and erasing."""

from typing import cast

from fastapi import APIRouter

from reidmix.gallery.analytics.counts import compute_counts
from reidmix.gallery.erasure.selection import Selection
from reidmix.gallery.filters import resolve_filter
from reidmix.gallery.identities.linking import link_new_sightings
from reidmix.gallery.identities.people import read_people
from reidmix.server import schemas
from reidmix.server.dependencies import (
    AuditWriter,
    ClientAddress,
    CurrentService,
    IdCursor,
    Limit,
    Offset,
    PathId,
    format_id_cursor,
)
from reidmix.storage.repositories import people

router = APIRouter(prefix="/api")


@router.get("/people")
def list_people(
    service: CurrentService, limit: Limit = 60, cursor: IdCursor = None, offset: Offset = 0
) -> schemas.PersonPage:
    """People with their journeys, the latest first."""
    with service.gallery.database.read() as transaction:
        person_ids = people.list_person_ids(transaction, cursor, limit + 1, offset)
        return schemas.PersonPage(
            total=people.count_people(transaction),
            unlinked=people.count_unlinked(transaction),
            people=[schemas.Person(**person.as_dict()) for person in read_people(transaction, person_ids[:limit])],
            next_cursor=format_id_cursor(person_ids, limit),
        )


@router.get("/counts")
def get_counts(
    service: CurrentService, camera: str | None = None, since: str | None = None, until: str | None = None
) -> schemas.Counts:
    """How many people each camera saw in each hour, and the seconds that each person was in view."""
    with service.gallery.database.read() as transaction:
        counts = compute_counts(transaction, resolve_filter(transaction, camera or (), since or None, until or None))
        return schemas.Counts.model_construct(**counts, unlinked=people.count_unlinked(transaction))


@router.post("/people/merge")
def merge_people(service: CurrentService, write_audit: AuditWriter, body: schemas.MergeRequest) -> schemas.PersonId:
    """These people are one, and take the first's id."""
    person_id = service.gallery.merge(*body.people)
    write_audit("merge", people=body.people)
    return schemas.PersonId(id=person_id)


@router.post("/people/split")
def move_sightings(service: CurrentService, write_audit: AuditWriter, body: schemas.SplitRequest) -> schemas.PersonId:
    """Give tracks to a person, which confirms them; or, without `to`, to a new one."""
    person_id = service.gallery.split(body.tracks, to=body.to)
    write_audit("split", tracks=body.tracks, to=person_id)
    return schemas.PersonId(id=person_id)


@router.post("/people/link")
def link_people(service: CurrentService) -> schemas.LinkResponse:
    """Give the new tracks to people now. It answers when they all have one."""
    link_new_sightings(service.gallery.index_cache, may_skip=False)
    return schemas.LinkResponse()


@router.get("/people/{id}")
def get_person(service: CurrentService, id: PathId) -> schemas.Person:
    """One person, with their journey."""
    with service.gallery.database.read() as transaction:
        (person,) = read_people(transaction, [people.get_current_id(transaction, id)])
    return schemas.Person(**person.as_dict())


@router.patch("/people/{id}")
def annotate_person(service: CurrentService, id: PathId, body: schemas.NotesRequest) -> schemas.Person:
    """Set a person's name or note."""
    service.gallery.annotate(id, name=body.name, note=body.note)
    return get_person(service, id)


@router.post("/people/{id}/reject")
def reject_sighting(
    service: CurrentService, write_audit: AuditWriter, id: PathId, body: schemas.RejectRequest
) -> schemas.PersonId:
    """This track is not this person."""
    service.gallery.reject(body.track, id)
    write_audit("reject", person=id, track=body.track)
    return schemas.PersonId(id=id)


@router.post("/forget")
def erase_footage(
    service: CurrentService, client: ClientAddress, body: schemas.ForgetRequest
) -> schemas.ForgetResponse:
    """Erase people, tracks and videos; or else the footage of `cameras` that ended `before` a date or an age (30d).

    `remaining` lists the sightings that stay, although they may show an erased person.
    """
    videos, options = (
        body.videos if "videos" in body.model_fields_set else None,
        body.model_dump(exclude={"videos"}, exclude_unset=True),
    )
    selection = cast(Selection, service.gallery.forget(videos, client=client, **options))
    return schemas.ForgetResponse(
        pictures=selection.pictures,
        sources=[source.id for source in selection.sources],
        sightings=[sighting.id for sighting in selection.sightings],
        remaining=[
            schemas.RemainingSighting(**match.sighting.as_dict(), probability=match.probability, grade=match.grade)
            for match in selection.remaining
        ],
    )
