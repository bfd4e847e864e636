"""Measure the false-match rates that a model's thresholds produce on labelled sites.

    python benchmarks/thresholds.py FILE.npz DATASET... [--model MODEL] [--rate 0.01]

FILE.npz contains the datasets' embeddings by that model. Each image is compared with every image of other people,
pairwise, as in the tracker adapters. "Found" counts true matches from another camera, if the site has cameras.
"""

from pathlib import Path

import numpy as np
from common import create_parser, load_labelled_embeddings

from reidmix.matching.calibration import Calibration
from reidmix.matching.fitting import build_image_and_track_embeddings
from reidmix.models.header import read_header, resolve_model_path


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--model")
    parser.add_argument("--rate", type=float, default=0.01)
    options = parser.parse_args()
    thresholds = read_header(resolve_model_path(options.model)).thresholds
    print("| Site | Vectors | Pairs: false | found |")
    for dataset in options.datasets:
        raw_vectors, people, cameras = build_image_and_track_embeddings(
            *load_labelled_embeddings(dataset, options.embeddings)
        )[0]
        fitted_calibration = Calibration.fit(raw_vectors.__getitem__, cameras, thresholds)
        is_negative_pair = people[:, None] != people
        is_positive_pair = ~is_negative_pair & (
            cameras[:, None] != cameras if cameras.any() else ~np.eye(len(raw_vectors), dtype=bool)
        )
        for name, calibration in (
            ("raw", Calibration.create_identity(*fitted_calibration.offsets.shape)),
            ("calibrated", fitted_calibration),
        ):
            rows = calibration.apply(raw_vectors, cameras)
            min_similarities = [
                thresholds.compute_threshold("images", 1, strength, options.rate)
                for strength in calibration.strengths[cameras]
            ]
            is_accepted = rows @ rows.T >= min_similarities
            decisions = (is_accepted[is_negative_pair], is_accepted[is_positive_pair])
            print(f"| {dataset.name} | {name} |", *(f"{accepted.mean():.1%} |" for accepted in decisions))


if __name__ == "__main__":
    main()
