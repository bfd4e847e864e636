"""Time `reidmix.score` against torchreid's compiled evaluator, and check that they agree.

    python benchmarks/scoring.py [--torchreid DIRECTORY] [--size market|msmt17 | --real DATASET FILE.npz]

DIRECTORY is a checkout of torchreid with its `rank_cy` extension built. Both sides go from embeddings to scores.
FILE.npz contains embeddings of DATASET's query and gallery, as `reidmix embed` writes them.
"""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from common import create_parser, get_peak_gigabytes, load_embeddings_by_path

import reidmix
from reidmix.data.reading import read_dataset

SIZES = {"market": (3368, 15913, 750, 6), "msmt17": (11659, 82161, 3060, 15)}  # queries, gallery, people, cameras


def generate_embeddings(
    query_count: int, gallery_count: int, person_count: int, camera_count: int, dimension: int, noise: float
) -> dict[str, np.ndarray]:
    """Return the arguments of `score`: unit vectors scattered around one centre per person, and their labels."""
    rng = np.random.default_rng(0)
    centres, arrays = rng.standard_normal((person_count, dimension), np.float32), {}
    for side, count in (("query", query_count), ("gallery", gallery_count)):
        ids, rows = rng.integers(person_count, size=count), rng.standard_normal((count, dimension), np.float32)
        for row, person in zip(rows, ids, strict=True):
            row += centres[person] / noise
            row /= np.linalg.norm(row)
        arrays |= {side: rows, f"{side}_ids": ids, f"{side}_cameras": rng.integers(camera_count, size=count)}
    return arrays


def load_embeddings(dataset: Path, file: Path) -> dict[str, np.ndarray]:
    trial, embeddings_by_path, arrays = read_dataset(dataset).trials[0], load_embeddings_by_path(file), {}
    all_samples = [*trial.query, *trial.gallery]
    person_ids = {person: index for index, person in enumerate({sample.person for sample in all_samples})}
    camera_ids = {camera: index for index, camera in enumerate({sample.camera for sample in all_samples})}
    for side, samples in (("query", trial.query), ("gallery", trial.gallery)):
        arrays[side] = np.stack([embeddings_by_path[sample.path] for sample in samples])
        arrays[f"{side}_ids"] = np.array([person_ids[sample.person] for sample in samples])
        arrays[f"{side}_cameras"] = np.array([camera_ids[sample.camera] for sample in samples])
    return arrays


def score_with_reidmix(arrays: dict[str, np.ndarray]) -> tuple[float, np.ndarray]:
    scores = reidmix.score(**arrays)
    return scores.map, scores.cmc


def score_with_torchreid(arrays: dict[str, np.ndarray]) -> tuple[float, np.ndarray]:
    from rank_cy import evaluate_cy

    distances = (1 - torch.from_numpy(arrays["query"]) @ torch.from_numpy(arrays["gallery"]).T).numpy()
    labels = (arrays[name] for name in ("query_ids", "gallery_ids", "query_cameras", "gallery_cameras"))
    cmc, mean_ap = evaluate_cy(distances, *labels, 50, False)
    return 100 * mean_ap, 100 * cmc


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--torchreid", type=Path)
    parser.add_argument("--size", choices=SIZES, default="market")
    parser.add_argument("--real", type=Path, nargs=2)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--noise", type=float, default=3.0, help="higher makes a worse model")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    arrays = (
        load_embeddings(*options.real)
        if options.real
        else generate_embeddings(*SIZES[options.size], options.width, options.noise)
    )
    candidates = {"reidmix": score_with_reidmix}
    if options.torchreid:
        sys.path.insert(0, str(options.torchreid / "torchreid" / "metrics" / "rank_cylib"))
        candidates["torchreid"] = score_with_torchreid

    durations, results = {name: [] for name in candidates}, {}
    for _ in range(options.repeats):
        for name, candidate in candidates.items():
            start_time = time.perf_counter()
            results[name] = candidate(arrays)
            durations[name].append(time.perf_counter() - start_time)
    for name, (mean_ap, cmc) in results.items():
        print(f"{name:10} {median(durations[name]):6.2f} s   mAP {mean_ap:.4f}   Rank-1 {cmc[0]:.4f}")
    if options.torchreid:
        max_cmc_difference = np.abs(results["reidmix"][1] - results["torchreid"][1]).max()
        speedup = median(durations["torchreid"]) / median(durations["reidmix"])
        print(f"{speedup:.1f}× faster; largest CMC difference {max_cmc_difference:.4f}")
    else:
        print(f"peak memory of the process, embeddings included: {get_peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
