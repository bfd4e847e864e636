"""Inspecting what a gallery stores."""

import json
import sqlite3
from contextlib import closing

import numpy as np

from reidmix import Gallery
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.storage.repositories import jobs, sightings
from reidmix.storage.repositories.jobs import JobKind


def get_counts(outcome):
    return outcome.added, outcome.known, outcome.forgotten


def query_column(gallery, statement):
    with closing(sqlite3.connect(gallery.path / "gallery.sqlite")) as connection, connection:
        return [value for (value,) in connection.execute(statement)]


def list_sighting_ids(gallery):
    return query_column(gallery, "SELECT id FROM sightings ORDER BY id")


def read_blobs(gallery):
    """Return each sighting's blob, by sighting id."""
    with gallery.database.read() as transaction:
        stored = sightings.list_sightings(transaction, list_sighting_ids(gallery))
        return {sighting.id: sightings.read_blob(transaction, sighting) for sighting in stored}


def list_unfinished_erasures(gallery):
    with gallery.database.read() as transaction:
        return jobs.list_unfinished_jobs(transaction, [JobKind.ERASURE])


def read_audit_entries(gallery):
    return [json.loads(line) for line in (gallery.path / "audit.log").read_text().splitlines()]


def measure_sharpness(pixels, box):
    """Return the mean absolute vertical second derivative inside `box`, which is left, top, width and height."""
    left, top, right, bottom = (xywh_to_xyxy(np.array(box)) + np.array([6, 6, -6, -6])).astype(int)
    return np.abs(np.diff(pixels[top:bottom, left:right].astype(int), 2, axis=0)).mean()


def create_labelled_gallery(directory, site, model):
    """Index `site`, and assign each sighting to its ground-truth person as a verified correction."""
    with Gallery(directory) as gallery:
        gallery.index(site, model=model)
        linked_sightings = gallery.link().sightings
        for person_directory in site.iterdir():
            sighting_ids = [s.id for s in linked_sightings if person_directory in s.source.path.parents]
            gallery.split(sighting_ids, to=gallery.split(sighting_ids))
    return directory
