"""Reading a gallery's people with their journeys."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import batched, chain
from typing import Any

import numpy as np

from reidmix.gallery.analytics.counts import build_intervals
from reidmix.gallery.search.attributes import describe_clothing
from reidmix.matching.similarity import sample_evenly
from reidmix.models.header import read_header
from reidmix.storage.database import Transaction
from reidmix.storage.intervals import compute_dwell_seconds
from reidmix.storage.records import Sighting, format_timestamp
from reidmix.storage.repositories import embeddings, models, people, sightings
from reidmix.storage.repositories.people import Notes

_MAX_DESCRIBED_SIGHTINGS = 16  # of a person, whose embeddings are averaged


@dataclass(frozen=True)
class Person:
    id: int
    name: str
    note: str
    tracks: list[Sighting]  # the journey, in order of time
    wearing: str = ""  # what the model sees, in a few words

    @property
    def cameras(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (sighting.source.camera for sighting in self.tracks))))

    @property
    def first(self) -> datetime | None:
        return min(filter(None, (sighting.start for sighting in self.tracks)), default=None)

    @property
    def last(self) -> datetime | None:
        return max(filter(None, (sighting.end for sighting in self.tracks)), default=None)

    @property
    def seconds(self) -> float:
        """The time in view. Where dated cameras saw the person at once, that time counts once."""
        return float(compute_dwell_seconds(build_intervals(self.tracks))[1].sum())

    def as_dict(self) -> dict[str, Any]:
        times = {"first": format_timestamp(self.first), "last": format_timestamp(self.last), "seconds": self.seconds}
        tracks = [sighting.as_dict() for sighting in self.tracks]
        texts = {"name": self.name, "note": self.note, "wearing": self.wearing}
        return {"id": self.id, **texts, "cameras": self.cameras, **times, "tracks": tracks}


def read_people(transaction: Transaction, person_ids: Sequence[int]) -> list[Person]:
    """Return the people who have the current ids `person_ids`, in that order."""
    journeys = defaultdict(list)
    for sighting in sightings.list_sightings(
        transaction, people.read_members(transaction, set(person_ids))["sighting_id"].tolist()
    ):
        journeys[sighting.person].append(sighting)
    ids = [person_id for person_id in dict.fromkeys(person_ids) if person_id in journeys]
    notes, descriptions = (
        people.read_notes(transaction, ids),
        _describe_people(transaction, [journeys[key] for key in ids]),
    )
    return [
        Person(person_id, *notes.get(person_id, Notes()), journeys[person_id], wearing)
        for person_id, wearing in zip(ids, descriptions, strict=True)
    ]


def _describe_people(transaction: Transaction, journeys: Sequence[Sequence[Sighting]]) -> list[str]:
    model, descriptions = models.get_active_model(transaction), []
    if not (model.file.is_file() and (probes := read_header(model.file).probes)):
        return [""] * len(journeys)
    for batch in batched(journeys, 1024, strict=False):
        groups = [
            [journey[index].id for index in sample_evenly(len(journey), _MAX_DESCRIBED_SIGHTINGS)] for journey in batch
        ]
        vectors = embeddings.read_vectors(transaction, model, list(chain(*groups)))
        descriptions += describe_clothing(probes, np.add.reduceat(vectors, np.cumsum([0, *map(len, groups[:-1])])))
    return descriptions
