"""What a search looks for: photos, a sighting, a moment or a person."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reidmix.errors import InputError
from reidmix.gallery import lookup
from reidmix.gallery.boxes import read_timed_boxes
from reidmix.gallery.search.photos import ChoosePerson, EmbeddedPhotos, Photo
from reidmix.gallery.search.vector_index import UNKNOWN_CAMERA, VectorIndex
from reidmix.matching.similarity import FloatArray, l2_normalize, sample_evenly
from reidmix.media.boxes import xyxy_to_xywh
from reidmix.media.times import parse_time
from reidmix.storage.blobs import select_thumbnail
from reidmix.storage.database import Transaction
from reidmix.storage.records import Correction, Sighting, Source
from reidmix.storage.repositories import cameras, people, sightings, sources

_MAX_AVERAGED_SIGHTINGS = 64
_MAX_THUMBNAILS = 8


class Query(NamedTuple):
    name: str
    vector: FloatArray  # a unit vector
    is_calibrated: bool  # and so to be compared with calibrated rows
    thumbnails: list[bytes]  # JPEG
    crop_count: int  # of which it is the mean
    own_rows: Sequence[int] = ()  # if it comes from the gallery
    lists_own_rows: bool = False  # whether those are part of the result
    confirmed_rows: Sequence[int] = ()  # that a user confirmed as this person
    person_id: int | None = None


def build_sighting_query(
    index: VectorIndex, name: str, sighting_ids: Sequence[int], calibrate: bool, lists_own_rows: bool = False
) -> Query:
    """`sighting_ids` show one person."""
    transaction, table = index.transaction, index.table
    rows = table.find_rows(sighting_ids)
    averaged_rows = rows[sample_evenly(len(rows), _MAX_AVERAGED_SIGHTINGS)]
    shown = sightings.list_sightings(transaction, table["id"][averaged_rows[:_MAX_THUMBNAILS]].tolist())
    crop_sets = [sightings.read_blob(transaction, sighting).crops for sighting in shown] if name else []
    thumbnails = [crop.jpeg for crop in (crop_sets[0] if len(crop_sets) == 1 else map(select_thumbnail, crop_sets))]
    is_calibrated = calibrate and index.can_calibrate(index.get_cameras(averaged_rows))
    vector = l2_normalize(index.read_vectors(averaged_rows, is_calibrated).mean(0))
    person_id = sightings.get_sighting(transaction, sighting_ids[0]).person
    members = people.read_members(transaction, [person_id] if person_id else [])
    verified_rows = table.find_rows(members["sighting_id"][members["correction"] == Correction.VERIFIED])
    crop_count = int(table["crop_count"][averaged_rows].sum())
    return Query(
        name,
        vector,
        is_calibrated,
        thumbnails,
        crop_count,
        rows.tolist(),
        lists_own_rows,
        verified_rows.tolist(),
        person_id,
    )


def build_photo_queries(
    index: VectorIndex, embedded: EmbeddedPhotos, camera: str | None, same_person: bool, calibrate: bool
) -> list[Query]:
    """A photo that is in the gallery has the camera that it has there, unless `camera` names another."""
    photos, raw_vectors, model_name = embedded
    if model_name != index.model.file_name:
        raise InputError(f"{index.transaction.directory}: its model was changed meanwhile; search again")

    def find_camera(photo: Photo) -> int:
        if camera is not None:
            return index.find_camera(cameras.get_camera_id(index.transaction, camera))
        source = sources.find_by_content(index.transaction, photo.content_hash) if photo.content_hash else None
        return index.find_camera(source.camera_id) if source else UNKNOWN_CAMERA

    def build_query(part: slice) -> Query:
        photo_cameras, vectors = np.array([find_camera(photo) for photo in photos[part]]), raw_vectors[part]
        if is_calibrated := calibrate and index.can_calibrate(photo_cameras):
            vectors = index.get_calibration(True).apply(vectors, photo_cameras)
        name, thumbnails = " + ".join(photo.name for photo in photos[part]), [photo.jpeg for photo in photos[part]]
        return Query(name, l2_normalize(vectors.mean(0)), is_calibrated, thumbnails, len(thumbnails))

    return [build_query(slice(None))] if same_person else [build_query(slice(i, i + 1)) for i in range(len(photos))]


def add_confirmed(index: VectorIndex, query: Query, sighting_ids: Sequence[int]) -> Query:
    """Query expansion: the sightings that a user has confirmed join the query, and count as certain."""
    if not len(rows := index.table.find_rows(sighting_ids)):
        return query
    vector = l2_normalize(query.vector + index.read_vectors(rows, query.is_calibrated).sum(0))
    return query._replace(
        vector=vector, crop_count=query.crop_count + len(rows), confirmed_rows=[*query.confirmed_rows, *rows.tolist()]
    )


def list_people_in_view(transaction: Transaction, moment: str) -> list[tuple[list[float], Sighting]]:
    """Return the box and the sighting of each person in view at VIDEO@TIME, from left to right.

    A camera's name may stand for the video.
    """
    source_name, _, time_text = moment.rpartition("@")
    if not (source_name and time_text):
        raise InputError(f"a moment is named VIDEO@TIME, such as door.mp4@08:30:03, not {moment!r}")
    camera_id = cameras.find_camera_id(transaction, source_name)
    videos = (
        [source for source in sources.list_by_camera(transaction, [camera_id]) if source.is_video] if camera_id else []
    )
    videos = videos or lookup.find_sources(transaction, source_name)
    summaries = sightings.summarize_sources(transaction, (video.id for video in videos))
    in_view: list[tuple[list[float], Sighting]] = []
    for is_clock_time in (True, False):
        for source in videos:
            second = _parse_source_second(source, time_text, is_clock_time)
            if second is None or not -0.5 <= second <= summaries[source.id].last_second + 0.5:
                continue
            for sighting in sightings.list_by_seconds(transaction, source.id, second - 0.5, second + 0.5):
                seconds, boxes = read_timed_boxes(transaction, sighting, source.id)
                if len(boxes):
                    box = xyxy_to_xywh(boxes[np.abs(seconds - second).argmin()])
                    in_view.append((box.round().astype(int).tolist(), sighting))
        if in_view or len(videos) > 1:
            break
    if not in_view:
        raise InputError(f"{source_name}: nobody is in view at {time_text}")
    return sorted(in_view, key=lambda pair: pair[0])


def choose_sighting(
    moment: str, in_view: Sequence[tuple[list[float], Sighting]], choose: ChoosePerson | None
) -> Sighting:
    chosen_index = 0 if len(in_view) == 1 else choose(moment, [box for box, _ in in_view]) if choose else None
    if chosen_index is None:
        options = "".join(
            f"\n  --track {sighting.name}   at {box[0]:.0f},{box[1]:.0f}, {box[2]:.0f}×{box[3]:.0f} pixels"
            for box, sighting in in_view
        )
        raise InputError(f"{moment}: {len(in_view)} people are in view. Which one? From left to right:{options}")
    return in_view[chosen_index][1]


def _parse_source_second(source: Source, text: str, is_clock_time: bool) -> float | None:
    """`text` is a date and time, a time of day, or else the time from the video's start."""
    start = source.get_time(0)
    if not re.fullmatch(r"\d{1,6}(:\d\d?){0,2}(\.\d+)?", text):
        moment = parse_time(text)
        return (moment - start).total_seconds() if start else None
    parts = [float(part) for part in text.split(":")]
    if not is_clock_time:
        return sum(part * 60**power for power, part in enumerate(reversed(parts)))
    if not start or len(parts) < 2:
        return None
    second_of_day = sum(part * 60**power for part, power in zip(parts, (2, 1, 0), strict=False))
    start_second_of_day = (start - start.replace(hour=0, minute=0, second=0, microsecond=0)).total_seconds()
    return (second_of_day + 1 - start_second_of_day) % 86400 - 1
