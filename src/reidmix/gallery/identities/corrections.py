"""A user's corrections to people. Each pins the sightings that a later link must not move."""

from collections.abc import Sequence

import numpy as np

from reidmix.errors import InputError
from reidmix.gallery import lookup
from reidmix.storage.database import Transaction
from reidmix.storage.records import Correction
from reidmix.storage.repositories import people
from reidmix.storage.repositories.people import Membership, Notes
from reidmix.text import to_valid_text

MAX_TEXT_LENGTH = 2000  # characters of a name or a note


def merge_people(transaction: Transaction, person_ids: Sequence[int]) -> int:
    """Merge `person_ids` into the first, and return its id. The other ids keep resolving to that person.

    Their sightings are pinned. Only a person's sole sighting is verified, since the user compared just that one.
    """
    current_ids = list(dict.fromkeys(people.get_current_id(transaction, person_id) for person_id in person_ids))
    if len(current_ids) < 2:
        raise InputError("merging needs two different people")
    notes_by_id = people.read_notes(transaction, current_ids)
    names, notes = zip(*(notes_by_id.get(person_id, Notes()) for person_id in current_ids), strict=True)
    for person_id in current_ids:
        if len(sighting_ids := people.list_sighting_ids(transaction, person_id)) == 1:
            people.set_memberships(transaction, [Membership(sighting_ids[0], person_id, 1, Correction.VERIFIED)])
        people.pin_sightings(transaction, sighting_ids)
    for person_id in current_ids[1:]:
        people.merge_person(transaction, person_id, current_ids[0])
    merged_notes = Notes(", ".join(dict.fromkeys(filter(None, names))), "\n".join(dict.fromkeys(filter(None, notes))))
    people.set_notes(transaction, current_ids[0], merged_notes)
    return current_ids[0]


def move_sightings(transaction: Transaction, tracks: Sequence[str | int], person_id: int | None) -> int:
    """Assign `tracks` to `person_id` as verified, or to a new person if it is None. Return that person's id."""
    if not (moved := [lookup.find_sighting(transaction, track) for track in tracks]):
        raise InputError("name the tracks to move")
    owner_id = people.insert_person(transaction) if person_id is None else people.get_current_id(transaction, person_id)
    _pin_best_sighting(transaction, owner_id)
    correction = Correction.PINNED if person_id is None else Correction.VERIFIED
    people.set_memberships(transaction, [Membership(sighting.id, owner_id, 1, correction) for sighting in moved])
    # Otherwise a relink could give the rest of a previous person to the new owner.
    previous_ids = {sighting.person for sighting in moved if sighting.person} - {owner_id}
    people.pin_sightings(transaction, people.read_members(transaction, previous_ids)["sighting_id"].tolist())
    return owner_id


def reject_sighting(transaction: Transaction, track: str | int, person_id: int) -> None:
    """Remove `track` from `person_id`, and exclude it from that person's later links and search results."""
    sighting, person_id = lookup.find_sighting(transaction, track), people.get_current_id(transaction, person_id)
    if people.list_sighting_ids(transaction, person_id) == [sighting.id]:
        raise InputError(f"this is the only track of person {person_id}")
    if sighting.person in (person_id, None):
        move_sightings(transaction, [sighting.id], None)
    else:
        people.pin_sightings(transaction, [sighting.id])
    _pin_best_sighting(transaction, person_id)
    people.add_rejection(transaction, sighting.id, person_id)


def annotate_person(transaction: Transaction, person_id: int, name: str | None, note: str | None) -> None:
    """Set the person's `name` and `note`. None keeps the stored value."""
    if max(len(name or ""), len(note or "")) > MAX_TEXT_LENGTH:
        raise InputError(f"a name or a note may have {MAX_TEXT_LENGTH:,} characters")
    person_id = people.get_current_id(transaction, person_id)
    old_notes = people.read_notes(transaction, [person_id]).get(person_id, Notes())
    texts = (old if new is None else to_valid_text(new) for old, new in zip(old_notes, (name, note), strict=True))
    people.set_notes(transaction, person_id, Notes(*texts))
    _pin_best_sighting(transaction, person_id)


def _pin_best_sighting(transaction: Transaction, person_id: int) -> None:
    """Pin the person's most confident sighting, so that their id and notes survive a relink."""
    members = people.read_members(transaction, [person_id])
    order = np.lexsort((members["sighting_id"], -members["confidence"], -members["correction"]))
    people.pin_sightings(transaction, members["sighting_id"][order[:1]].tolist())
