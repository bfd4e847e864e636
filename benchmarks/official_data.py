"""Check the readers against the benchmarks' published counts, and Market-1501 against its own `gt_query`.

python benchmarks/official_data.py DATASET...
"""

import argparse
import sys

import numpy as np
from scipy.io import loadmat

from reidmix.data.reading import read_datasets
from reidmix.data.records import Dataset, list_people
from reidmix.evaluation.metrics import compute_match_ranks
from reidmix.media.listing import list_image_files

# Training images and people, then the queries and gallery images of each split.
PUBLISHED_COUNTS = {
    "Market-1501": (12936, 751, 3368, 15913),
    "CUHK03-NP detected": (7365, 767, 1400, 5332),
    "CUHK03-NP labeled": (7368, 767, 1400, 5328),
    "CUHK01": (3884, 971, 972, 972),
    "VIPeR": (1264, 632, 316, 316),
    "PRID": (1134, 934, 100, 649),
    "GRID": (1275, 250, 125, 900),
    "i-LIDS": (476, 119, 60, 60),
}


def count_gt_query_mismatches(market: Dataset) -> int:
    """Count the queries whose true matches or excluded images differ from those listed in `gt_query`."""
    (trial,) = market.trials
    files = list_image_files(market.path / "bounding_box_test")
    number_by_path = {path: number for number, path in enumerate(files, 1)}  # gt_query's 1-based numbering
    gallery_numbers = np.array([number_by_path[sample.path] for sample in trial.gallery])
    dropped_numbers = set(number_by_path.values()) - set(gallery_numbers) | {0}  # junk; 0 encodes an empty list
    people = np.array([int(sample.person or 0) for sample in trial.gallery])
    cameras = np.array([int(sample.camera) for sample in trial.gallery])
    mismatch_count = 0
    for query in trial.query:
        # Ranks follow the gallery order, and excluded images are set to -inf.
        row = -np.arange(len(gallery_numbers), dtype=np.float32)
        (ranks,) = compute_match_ranks(
            [row], (np.array([int(query.person)]), people), (np.array([int(query.camera)]), cameras)
        )
        stem = market.path / "gt_query" / query.path.name.partition(".")[0]
        good, junk = (set(loadmat(f"{stem}_{kind}.mat")[f"{kind}_index"].ravel()) for kind in ("good", "junk"))
        mismatch_count += good != set(gallery_numbers[np.isfinite(row)][ranks - 1]) or junk - dropped_numbers != set(
            gallery_numbers[np.isinf(row)]
        )
    return mismatch_count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+")
    has_failed = False
    for dataset in read_datasets(parser.parse_args().datasets):
        train_counts = (len(dataset.train), len(list_people(dataset.train)))
        counts = {(*train_counts, len(trial.query), len(trial.gallery)) for trial in dataset.trials}
        has_failed |= (is_different := counts != {PUBLISHED_COUNTS[dataset.name]})
        print(f"{dataset.name}: {sorted(counts)}", "DIFFERS" if is_different else "as published")
        if dataset.name == "Market-1501":
            has_failed |= bool(mismatch_count := count_gt_query_mismatches(dataset))
            print(f"Market-1501: {mismatch_count} queries disagree with gt_query")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
