"""Filling a gallery with synthetic embeddings, so that a test controls every similarity and every time."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from reidmix.gallery.indexing.extraction import encode_crop
from reidmix.matching.similarity import l2_normalize
from reidmix.media.box_table import BOX_ROW_DTYPE
from reidmix.storage.blobs import Blob, Crop
from reidmix.storage.records import Segment, SourceKind
from reidmix.storage.repositories import cameras, sighting_writes, sources, state
from reidmix.storage.repositories.sighting_writes import SightingDraft

CROP = Crop(encode_crop(Image.new("RGB", (8, 16), "grey")))


def draw_embeddings(centre, count, noise, seed=0):
    """Return `count` unit vectors around the unit vector `centre`. `noise` is the length of each offset."""
    offsets = l2_normalize(np.random.default_rng(seed).normal(size=(count, len(centre))))
    return l2_normalize(centre + noise * offsets).astype(np.float32)


def add_embeddings(gallery, vectors, camera="synthetic", start=None):
    """Add each row of `vectors` as an image of `camera`. Return the new sighting ids."""
    with gallery.database.write() as transaction:
        drafts = []
        for sighting_id, vector in enumerate(vectors, state.get_counters(transaction).last_sighting_id + 1):
            source = add_source(transaction, f"{sighting_id}.jpg", camera, start)
            drafts.append(SightingDraft(sighting_id, [Segment(source, None, (0, 0), (0, 0))], Blob([CROP]), vector))
        return sighting_writes.store_sightings(transaction, drafts)


def add_possible_match(gallery, photo, stranger_photo):
    """Add a likely and a possible match of `photo`, and return their sighting ids."""
    query, stranger = gallery.encoder.embed([photo, stranger_photo])
    (likely_id,) = add_embeddings(gallery, query[None])
    for weight in np.linspace(0.2, 0.6, 41):
        (sighting_id,) = add_embeddings(gallery, l2_normalize(np.float32([weight * query + (1 - weight) * stranger])))
        if {match.id: match.grade for match in gallery.search(photo)[0].matches}[sighting_id] == "possible":
            return likely_id, sighting_id
        gallery.forget(tracks=sighting_id)
    raise AssertionError("no blend of the two photos is a possible match")


def add_video_tracks(gallery, vectors, spacing=10, camera="synthetic", start=None, spans=None):
    """Add a video in which row i of `vectors` is track i + 1, and return the new sighting ids.

    `spans` holds each track's first and last second. By default all are in view at once, `spacing` pixels apart.
    """
    with gallery.database.write() as transaction:
        last_id, drafts = state.get_counters(transaction).last_sighting_id, []
        source = add_source(transaction, f"{last_id}.mp4", camera, start)
        for track_id, (vector, span) in enumerate(zip(vectors, spans or [(0, 10)] * len(vectors), strict=True), 1):
            frame = 1 + round(10 * span[0])
            rows = np.array([(frame, track_id, (spacing * track_id, 0, 8, 16), 1, 1)], BOX_ROW_DTYPE)
            segment = Segment(source, track_id, (frame, frame), span)
            drafts.append(SightingDraft(last_id + track_id, [segment], Blob([CROP] * 2, [rows]), vector))
        return sighting_writes.store_sightings(transaction, drafts)


def add_source(transaction, name, camera, start):
    """Add an active source whose file does not exist. It is a video if `name` ends in .mp4."""
    path, kind = (
        Path(os.sep, "synthetic", name).absolute(),
        SourceKind.VIDEO if name.endswith(".mp4") else SourceKind.IMAGE,
    )
    values = sources.build_active_values(path, cameras.get_or_create_camera_id(transaction, camera), start)
    return sources.find_source(transaction, sources.insert_source(transaction, kind, name.encode(), **values))
