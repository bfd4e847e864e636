"""Measure how well `link` clusters one person's sightings, and separates different people.

    python benchmarks/linking.py [--model MODEL] [--pieces VIDEO GT.txt] [--site DATASET FILE.npz]
        [--cameras GALLERY GT_DIRECTORY] [--incremental DATASET FILE.npz [--sightings 100000]]

--pieces cuts each true track in three, with a second between the pieces. --site takes a person's images under one
camera for a track; FILE.npz holds the model's embeddings of it. --cameras scores a gallery of raw videos against
MOT files that are named like them and share ids. --incremental times 1,000 new tracks in a synthetic gallery of
--sightings, sampled from the dataset's covariances.
"""

import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import (
    create_parser,
    create_temporary_gallery,
    load_labelled_embeddings,
    populate_gallery,
    read_sighting_boxes,
)
from scipy.optimize import linear_sum_assignment

from reidmix import Gallery, Video
from reidmix.matching.fitting import LabelledEmbeddings, build_image_and_track_embeddings
from reidmix.matching.similarity import l2_normalize
from reidmix.media.box_files import format_boxes, read_boxes
from reidmix.media.boxes import compute_iou, xywh_to_xyxy
from reidmix.storage.repositories import people, state

PIECES_PER_TRACK = 3
TRACKS_PER_PERSON, NEW_TRACK_COUNT = 5, 1000


def compute_pairwise_scores(truth: np.ndarray, predicted: np.ndarray) -> tuple[float, float, float]:
    """Return F1, precision and recall over pairs of tracks."""
    true_pairs, predicted_pairs = (np.triu(labels[:, None] == labels, 1) for labels in (truth, predicted))
    correct_count = (true_pairs & predicted_pairs).sum()
    return (
        2 * correct_count / (true_pairs.sum() + predicted_pairs.sum()),
        correct_count / max(1, predicted_pairs.sum()),
        correct_count / true_pairs.sum(),
    )


def cut_tracks(truth: Path, video: Path) -> str:
    """Piece p of person n is track 3n + p. Tracks too short to cut stay whole."""
    source = Video(video)
    rows, pieces, gap = read_boxes(truth, source), [], round(source.frame_rate)
    for track_rows in (rows[rows["track"] == person] for person in np.unique(rows["track"])):
        track_rows["track"] *= PIECES_PER_TRACK
        if (length := (len(track_rows) - (PIECES_PER_TRACK - 1) * gap) // PIECES_PER_TRACK) < 1:
            pieces.append(track_rows)
            continue
        for index in range(PIECES_PER_TRACK):
            pieces.append(piece := track_rows[index * (length + gap) :][:length])
            piece["track"] += index
    return format_boxes(np.concatenate(pieces))


def print_pairwise_scores(name: str, truth: np.ndarray, predicted: np.ndarray) -> None:
    print(
        "{}: F1 {:.3f} (precision {:.3f}, recall {:.3f})".format(name, *compute_pairwise_scores(truth, predicted)),
        flush=True,
    )


def measure_pieces(video: Path, truth: Path, model: str | None) -> None:
    with TemporaryDirectory() as directory, Gallery(Path(directory) / "gallery") as gallery:
        (boxes := Path(directory) / "pieces.txt").write_text(cut_tracks(truth, video))
        gallery.index(video, boxes=boxes, model=model)
        sightings = gallery.link().sightings
    print_pairwise_scores(
        f"{len(sightings)} pieces",
        np.array([sighting.track // PIECES_PER_TRACK for sighting in sightings]),
        np.array([sighting.person for sighting in sightings]),
    )


def link_embeddings(site: LabelledEmbeddings, crop_count: int, model: str | None) -> np.ndarray:
    with create_temporary_gallery(site.vectors, site.cameras, crop_count, model) as gallery:
        return np.array(
            [sightings.person for sightings in sorted(gallery.link().sightings, key=lambda sightings: sightings.id)]
        )


def measure_site(dataset: Path, file: Path, model: str | None) -> None:
    images, tracks = build_image_and_track_embeddings(*load_labelled_embeddings(dataset, file))
    print_pairwise_scores(f"{len(tracks.people)} tracks", tracks.people, link_embeddings(tracks, 2, model))
    for name, site, crop_count in (("image", images, 1), ("track", tracks, 2)):
        predicted = link_embeddings(site.select_rows(np.unique(site.people, return_index=True)[1]), crop_count, model)
        singleton_share = (np.bincount(predicted)[predicted] == 1).mean()
        print(f"One {name} each of {len(predicted)}: {100 * singleton_share:.1f}% singletons")


def measure_cameras(gallery_directory: Path, truth_directory: Path) -> None:
    """Print the IDF1 over all cameras at once, at an IoU of 0.5."""
    truth_by_video = {path.stem: np.loadtxt(path, delimiter=",") for path in truth_directory.glob("*.txt")}
    overlap_counts, box_count = Counter[tuple[int, int | None]](), sum(map(len, truth_by_video.values()))
    with Gallery(gallery_directory) as gallery:
        links = gallery.link(relink=True)
        for sighting in links.sightings:
            truth = truth_by_video[sighting.source.path.stem]
            for row in read_sighting_boxes(gallery, sighting.id):
                boxes = truth[truth[:, 0] == row["frame"]]
                ious = compute_iou(xywh_to_xyxy(boxes[:, 2:6]), xywh_to_xyxy(row["box"]))
                overlap_counts.update((int(true_id), sighting.person) for true_id in boxes[ious >= 0.5, 1])
                box_count += 1
    counts = np.zeros(np.max(list(overlap_counts), 0) + 1)
    counts[tuple(np.array(list(overlap_counts)).T)] = list(overlap_counts.values())
    idf1 = 200 * counts[linear_sum_assignment(counts, maximize=True)].sum() / box_count
    print(f"{len(links.sightings)} tracks: IDF1 {idf1:.1f} across cameras, {links.people} people")


def measure_incremental(dataset: Path, file: Path, model: str | None, stored_count: int) -> None:
    """About half of the new tracks show one of the last stored people."""
    rng = np.random.default_rng(0)
    site, _ = build_image_and_track_embeddings(*load_labelled_embeddings(dataset, file))
    means = np.stack([site.vectors[site.people == person].mean(0) for person in np.unique(site.people)])

    def sample_offsets(residuals: np.ndarray, count: int) -> np.ndarray:
        return rng.standard_normal((count, len(residuals)), np.float32) @ residuals / len(residuals) ** 0.5

    stored_labels = np.arange(stored_count) // TRACKS_PER_PERSON
    person_count = stored_labels[-1] + 1
    margin = min(NEW_TRACK_COUNT, person_count)
    centres = sample_offsets(means - means.mean(0), person_count + margin) + means.mean(0)
    new_labels = rng.integers(person_count - margin, person_count + margin, NEW_TRACK_COUNT)
    labels = np.concatenate([stored_labels, new_labels])
    vectors = l2_normalize(centres[labels] + sample_offsets(site.vectors - means[site.people], len(labels)) / 2)
    cameras = rng.integers(0, 8, len(labels))
    with create_temporary_gallery(vectors[:stored_count], cameras[:stored_count], 2, model) as gallery:
        with gallery.database.write() as transaction:  # store the true labels as the result of an earlier link
            person_ids = np.array([people.insert_person(transaction) for _ in range(person_count)])
            assignments = enumerate(person_ids[stored_labels].tolist(), 1)
            people.set_memberships(transaction, [people.Membership(*pair, 1.0) for pair in assignments])
            state.set_link_options(transaction, None, True)
        populate_gallery(gallery, vectors[stored_count:], cameras[stored_count:], 2)
        start_time = time.perf_counter()
        links = gallery.link()
        print(f"{NEW_TRACK_COUNT:,} new tracks into {stored_count:,}: {time.perf_counter() - start_time:.1f} s")
        person_by_sighting = {sighting.id: sighting.person for sighting in links.sightings}
    is_correct = [
        person_by_sighting[sighting_id] == person_ids[label]
        for sighting_id, label in enumerate(new_labels, stored_count + 1)
        if label < person_count
    ]
    print(f"{100 * np.mean(is_correct):.0f}% of the new tracks of stored people joined the correct person")


def main() -> None:
    parser = create_parser(__doc__)
    for name in ("--pieces", "--site", "--cameras", "--incremental"):
        parser.add_argument(name, type=Path, nargs=2)
    parser.add_argument("--sightings", type=int, default=100_000)
    parser.add_argument("--model")
    options = parser.parse_args()
    if options.pieces:
        measure_pieces(*options.pieces, options.model)
    if options.site:
        measure_site(*options.site, options.model)
    if options.incremental:
        measure_incremental(*options.incremental, options.model, options.sightings)
    if options.cameras:
        measure_cameras(*options.cameras)


if __name__ == "__main__":
    main()
