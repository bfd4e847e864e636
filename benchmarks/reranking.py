"""Time re-ranked scoring against torchreid's, each in its own process so that peak memory is measured separately.

    python benchmarks/reranking.py [--torchreid DIRECTORY] [--size market|msmt17 | --real DATASET FILE.npz]

Both go from embeddings to re-ranked distances. reidmix's time includes scoring, and torchreid's does not.
"""

import runpy
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from common import create_parser, get_peak_gigabytes
from scoring import SIZES, generate_embeddings, load_embeddings

from reidmix import score


def measure_reranking(candidate: str, options: Namespace) -> tuple[float, float, float]:
    """Return the seconds, peak gigabytes and mAP of `candidate`."""
    arrays = load_embeddings(*options.real) if options.real else generate_embeddings(*SIZES[options.size], 768, 3.0)
    if candidate == "reidmix":
        start_time = time.perf_counter()
        scores = score(**arrays, rerank=True)
        return time.perf_counter() - start_time, get_peak_gigabytes(), scores.map
    re_ranking = runpy.run_path(options.torchreid / "torchreid" / "utils" / "rerank.py")["re_ranking"]
    query, gallery = (torch.from_numpy(arrays[side]) for side in ("query", "gallery"))
    start_time = time.perf_counter()
    distances = re_ranking(*(torch.cdist(*pair).numpy() for pair in ((query, gallery), (query, query), (gallery,) * 2)))
    seconds, peak_memory = time.perf_counter() - start_time, get_peak_gigabytes()
    return seconds, peak_memory, compute_map(distances, arrays)


def compute_map(distances: np.ndarray, arrays: dict[str, np.ndarray]) -> float:
    precisions = []
    for row, person, camera in zip(distances, arrays["query_ids"], arrays["query_cameras"], strict=True):
        order = np.argsort(row, kind="stable")
        is_same_person = arrays["gallery_ids"][order] == person
        if len(
            ranks := np.flatnonzero(is_same_person[~(is_same_person & (arrays["gallery_cameras"][order] == camera))])
        ):
            precisions.append(np.mean(np.arange(1, len(ranks) + 1) / (ranks + 1)))
    return 100 * float(np.mean(precisions))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--torchreid", type=Path)
    parser.add_argument("--size", choices=SIZES, default="market")
    parser.add_argument("--real", type=Path, nargs=2)
    options = parser.parse_args()
    for candidate in ("reidmix", "torchreid")[: 2 if options.torchreid else 1]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            seconds, peak_memory, mean_ap = process.submit(measure_reranking, candidate, options).result()
        print(f"{candidate:10} {seconds:7.1f} s {peak_memory:6.2f} GB   mAP {mean_ap:.3f}", flush=True)


if __name__ == "__main__":
    main()
