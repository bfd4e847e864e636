"""Measure the effect of camera calibration on mAP in cases where it could lower it.

    python benchmarks/calibration.py FILE.npz DATASET... [--model MODEL]

FILE.npz contains the datasets' embeddings. In each case the images of a few people query the rest; a result is the mean
over the queries of 60 random draws, raw and then calibrated.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import create_parser, load_labelled_embeddings

from reidmix import score
from reidmix.matching.calibration import Calibration
from reidmix.matching.fitting import LabelledEmbeddings, build_image_and_track_embeddings
from reidmix.matching.thresholds import Thresholds
from reidmix.models.header import read_header, resolve_model_path

DRAW_COUNT = 60


def generate_cases(site: LabelledEmbeddings, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each case's name, query mask and mask of indexed images."""
    is_in_camera = site.cameras == rng.choice(site.cameras)
    shared_people = rng.permutation(np.intersect1d(site.people[is_in_camera], site.people[~is_in_camera]))
    is_one_person, is_five_people = (np.isin(site.people, shared_people[:count]) for count in (1, 5))
    if len(shared_people):
        yield "An ordinary camera", is_five_people, np.ones_like(is_in_camera)
        yield "A camera that saw one person", is_one_person, ~is_in_camera | is_one_person
        yield "A camera that saw five", is_five_people, ~is_in_camera | is_five_people
        yield "A site that saw five", is_five_people, is_five_people


def score_raw_and_calibrated(
    site: LabelledEmbeddings, is_query: np.ndarray, is_indexed: np.ndarray, thresholds: Thresholds | None
) -> list[float]:
    """Return the raw and calibrated mAP. As in `search`, a query is calibrated only if its camera is trusted."""
    raw_vectors, people = site.vectors[is_indexed], site.people[is_indexed]
    cameras, is_query = np.unique(site.cameras[is_indexed], return_inverse=True)[1], is_query[is_indexed]
    calibration = Calibration.fit(raw_vectors.__getitem__, cameras, thresholds)

    def compute_weighted_map(rows: np.ndarray, query_mask: np.ndarray) -> float:
        labels = {"query_ids": people[query_mask], "gallery_ids": people}
        labels |= {"query_cameras": cameras[query_mask], "gallery_cameras": cameras}
        return (
            score(rows[query_mask], rows, **labels).map * query_mask.sum() / is_query.sum() if query_mask.any() else 0
        )

    is_calibrated = calibration.is_reliable(cameras)
    return [
        compute_weighted_map(raw_vectors, is_query),
        compute_weighted_map(calibration.apply(raw_vectors, cameras), is_query & is_calibrated)
        + compute_weighted_map(raw_vectors, is_query & ~is_calibrated),
    ]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--model")
    options = parser.parse_args()
    thresholds, rng = read_header(resolve_model_path(options.model)).thresholds, np.random.default_rng(0)
    for dataset in options.datasets:
        site, scores = build_image_and_track_embeddings(*load_labelled_embeddings(dataset, options.embeddings))[0], {}
        for _ in range(DRAW_COUNT):
            for name, is_query, is_indexed in generate_cases(site, rng):
                scores.setdefault(name, []).extend(
                    [score_raw_and_calibrated(site, is_query, is_indexed, thresholds)] * is_query.sum()
                )
        for name, map_pairs in scores.items():
            print("| {} | {} | {:.1f} → {:.1f} |".format(dataset.name, name, *np.mean(map_pairs, 0)))


if __name__ == "__main__":
    main()
