"""Measure the calibration of the probabilities and grades of `search`, where half the people searched for are absent.

    python benchmarks/grading.py FILE.npz DATASET... [--model MODEL] [--photos N]
    python benchmarks/grading.py --tracks VIDEO_DIRECTORY GT_DIRECTORY [--seconds 10] [--model MODEL] [--detector PATH]

FILE.npz holds the model's embeddings of the datasets, from `reidmix embed`. Each of ten splits indexes a benchmark's
gallery without half of the queries' people. In any other dataset, each person is queried from one camera, and the
gallery has one or four of their other images, for 5 people or more. A query is a photo from no known camera.

--tracks indexes videos, whole or cut into files of --seconds, and searches by each track: once in that gallery, and
once without the track's person. GT_DIRECTORY has MOT files that are named like the videos and share ids.
"""

import argparse
import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import create_parser, create_temporary_gallery, load_embeddings_by_path, read_sighting_boxes
from PIL import Image

from reidmix import Gallery, Video
from reidmix.data.reading import read_dataset
from reidmix.data.records import Dataset, Sample, group_by_person, list_people
from reidmix.gallery.search.queries import Query, build_sighting_query
from reidmix.gallery.search.ranking import Ranker
from reidmix.gallery.search.results import Match
from reidmix.gallery.search.vector_index import VectorIndex
from reidmix.matching.similarity import l2_normalize
from reidmix.media.boxes import compute_iou, xywh_to_xyxy
from reidmix.media.clips import open_video_writer
from reidmix.storage.repositories import sightings, sources

Split = tuple[list[list[Sample]], list[Sample]]  # queries, and the gallery


def find_best_match(index: VectorIndex, query: Query) -> Match:
    return Ranker(index, None, 1, False, None).rank(query).matches[0]


def generate_splits(dataset: Dataset, rng: np.random.Generator) -> Iterator[Split]:
    for trial in dataset.trials if dataset.benchmark else ():
        query_people = list_people(trial.query)
        absent = set(rng.permutation(query_people)[: len(query_people) // 2])
        yield [[sample] for sample in trial.query], [sample for sample in trial.gallery if sample.person not in absent]
    samples_by_person = list(group_by_person(dataset.samples).values())
    for split_index in range(0 if dataset.benchmark else 20):
        count = (5, 12, 30, len(samples_by_person) // 2, len(samples_by_person) - 8)[split_index % 5]
        queries, gallery = ([], []), []
        for position, person in enumerate(rng.permutation(len(samples_by_person))):
            photos = [
                samples_by_person[person][photo_index]
                for photo_index in rng.permutation(len(samples_by_person[person]))
            ]
            same_camera = [photo for photo in photos if photo.camera == photos[0].camera]
            other_cameras = [photo for photo in photos if photo not in same_camera]
            if position < count:
                gallery += (other_cameras or same_camera)[: 4 if split_index % 4 == 3 else 1]
            if other_cameras or position >= count:
                queries[position >= count].append(same_camera)
        query_count = min(map(len, queries))
        yield queries[0][:query_count] + queries[1][:query_count], gallery


def cut_video(path: Path, seconds: float | None, output_directory: Path) -> Iterator[tuple[Path, int]]:
    """Yield files of `seconds`, or else the video itself, each with the number of frames before it."""
    if seconds is None:
        yield path, 0
        return
    video = Video(path)
    for index, segment in groupby(video, lambda frame: int(frame.second // seconds)):
        frames, segment_path = list(segment), output_directory / f"{path.stem}-{index}.mp4"
        with (
            segment_path.open("wb") as file,
            open_video_writer(file, (video.width, video.height), video.frame_rate) as add_frame,
        ):
            for frame in frames:
                add_frame(Image.fromarray(frame.rgb()), frame.second - frames[0].second)
        yield segment_path, frames[0].number - 1


def index_labelled_tracks(gallery: Gallery, directory: Path, options: argparse.Namespace) -> dict[int, int]:
    """Index the videos. Return, by sighting id, the true person with whom most of its boxes have an IoU of 0.5."""
    video_directory, truth_directory = options.tracks
    labels = {}
    for video_path in sorted(video_directory.iterdir()):
        truth = np.loadtxt(truth_directory / f"{video_path.stem}.txt", delimiter=",")
        for path, frame_offset in cut_video(video_path, options.seconds, directory):
            gallery.index(path, camera=video_path.stem, model=options.model, detector=options.detector)
            with gallery.database.read() as transaction:
                (source,) = sources.list_video_page(transaction, None, 1)
                sighting_ids = sightings.list_ids_by_sources(transaction, [source.id])
            for sighting_id in sighting_ids:
                votes = Counter[float]()
                for row in read_sighting_boxes(gallery, sighting_id):
                    boxes = truth[truth[:, 0] == row["frame"] + frame_offset]
                    ious = compute_iou(xywh_to_xyxy(boxes[:, 2:6]), xywh_to_xyxy(row["box"]))
                    votes.update(boxes[ious >= 0.5, 1].tolist())
                if votes:
                    labels[sighting_id] = int(votes.most_common(1)[0][0])
    return labels


def measure_tracks(directory: Path, options: argparse.Namespace) -> None:
    gallery, present, absent = Gallery(directory / "gallery"), [], []
    labels = index_labelled_tracks(gallery, directory, options)
    for person in set(labels.values()):
        own_ids = [sighting_id for sighting_id, label in labels.items() if label == person]
        for sighting_id in own_ids:
            matches = gallery.search(track=sighting_id, top=10_000)[0].matches
            present += [(match.probability, labels[match.id] == person) for match in matches if match.id in labels]
        with gallery.index_cache.open_index() as index:
            queries = [
                build_sighting_query(index, "", [sighting_id], False)._replace(own_rows=()) for sighting_id in own_ids
            ]
        with Gallery(shutil.copytree(gallery.path, directory / f"without-{person}")) as others:
            others.forget(tracks=own_ids)
            with others.index_cache.open_index() as index:
                absent += [find_best_match(index, query) for query in queries]
    probability, is_own = np.array(present).T
    rates = (
        probability[is_own > 0] >= 0.2,
        probability[is_own > 0] >= 0.5,
        is_own[probability >= 0.5],
        [match.grade == "likely" for match in absent],
        [match.match for match in absent],
    )
    print("| Tracks | Own: possible or better | Own: likely | Likely: right | Absent: likely | Absent: match |")
    print(f"| {len(labels)} | {' | '.join(f'{100 * np.mean(rate):.1f}' for rate in rates)} |")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("embeddings", type=Path, nargs="?")
    parser.add_argument("datasets", type=Path, nargs="*")
    parser.add_argument("--tracks", type=Path, nargs=2)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--detector")
    parser.add_argument("--model")
    parser.add_argument("--photos", type=int, default=1, help="of each person searched for")
    options = parser.parse_args()
    if options.tracks:
        with TemporaryDirectory() as directory:
            measure_tracks(Path(directory), options)
        return
    if not options.datasets:
        parser.error("give FILE.npz and DATASET..., or --tracks")
    embeddings_by_path = load_embeddings_by_path(options.embeddings)
    print("| Site | ECE | Absent: likely | Right: possible or better | Right: likely | Absent: match | Right: match |")
    for dataset in map(read_dataset, options.datasets):
        outcomes = []
        for queries, indexed in generate_splits(dataset, np.random.default_rng(0)):
            vectors, present = (
                np.stack([embeddings_by_path[sample.path] for sample in indexed]),
                set(list_people(indexed)),
            )
            with (
                create_temporary_gallery(vectors, [sample.camera for sample in indexed], 1, options.model) as gallery,
                gallery.index_cache.open_index() as index,
            ):
                for photos in (photos[: options.photos] for photos in queries):
                    query = Query(
                        "",
                        l2_normalize(sum(embeddings_by_path[sample.path] for sample in photos)),
                        False,
                        [],
                        len(photos),
                    )
                    best_match = find_best_match(index, query)
                    is_same_person = indexed[best_match.id - 1].person == photos[0].person
                    outcomes.append(
                        (best_match.probability, is_same_person, photos[0].person in present, best_match.match)
                    )
        probability, is_correct, present, match = np.array(outcomes).T
        is_correct, absent, bins = is_correct > 0, present == 0, (10 * probability).astype(int).clip(max=9)
        error = np.abs(np.bincount(bins, probability - is_correct)).sum() / len(outcomes)
        rates = (
            probability[absent] >= 0.5,
            probability[is_correct] >= 0.2,
            probability[is_correct] >= 0.5,
            match[absent],
            match[is_correct],
        )
        print(
            f"| {dataset.name} | {error:.3f} | {' | '.join(f'{100 * rate.mean():.1f}' for rate in rates)} |", flush=True
        )


if __name__ == "__main__":
    main()
