"""Choose the association's constants on all sequences, and score each sequence with constants chosen on the others.

    python benchmarks/tracking_constants.py DATA CACHE [--detector DIRECTORY] [--trials 160]

Detections and embeddings are recorded in CACHE once, and replayed. Each trial perturbs every constant of CONSTANTS at
random around its starting value. Ridge regression on the trials gives a gradient, and the choice is one step along it.
The trials do not depend on any score, so the step of a fold uses nothing of its left-out sequences.
"""

import os
import pickle
from functools import cache, partial
from multiprocessing import Pool
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from common import create_parser
from numpy.typing import NDArray
from tracking_data import NAMES, AnnotatedVideo, IdentityScorer, find_sequence

import reidmix
from reidmix.tracking import association, evidence, joining, kalman, pieces
from reidmix.tracking.stitching import Stitcher

# Each constant's module, name, indices if it is an array, starting value, and the standard deviation of its logarithm.
CONSTANTS: list[tuple[Any, str, list[int] | None, float, float]] = [
    (kalman, "ACCELERATION_STD", [0], 0.28, 0.3),
    (kalman, "ACCELERATION_STD", [1], 0.08, 0.3),
    (kalman, "MEASUREMENT_STD", [0], 0.04, 0.25),
    (kalman, "MEASUREMENT_STD", [1], 0.03, 0.25),
    (kalman, "MEASUREMENT_STD", [2, 3], 0.055, 0.25),
    (kalman, "PARALLAX_SHARE", None, 0.15, 0.4),
    (association, "MIN_START_SCORE", None, 0.28, 0.15),
    (association, "MIN_ASSIGNMENT_SCORE", None, 4, 0.25),
    (association, "MIN_LOW_CONFIDENCE_ASSIGNMENT_SCORE", None, 7, 0.1),
    (association, "MIN_MERGE_SCORE", None, 3, 0.5),
    (association, "APPEARANCE_WEIGHT", None, 1.3, 0.3),
    (association, "NEUTRAL_SHARE", None, 0.65, 0.15),
    (pieces, "MAX_MISSED_SECONDS", None, 0.5, 0.4),
    (pieces, "SPLIT_NEUTRAL_SHARE", None, 0.6, 0.2),
    (pieces, "HALF_RELIABLE_WEIGHT", None, 0.15, 0.5),
    (pieces, "VELOCITY_SECONDS", None, 0.8, 0.4),
    (pieces, "SMOOTHING_SECONDS", [0, 1], 0.18, 0.3),
    (pieces, "SMOOTHING_SECONDS", [2, 3], 0.4, 0.3),
    (joining, "END_STD", [0, 1], 0.075, 0.3),
    (joining, "END_STD", [2, 3], 0.09, 0.3),
    (joining, "DRIFT_STD", [0], 0.2, 0.35),
    (joining, "DRIFT_STD", [1], 0.06, 0.35),
    (joining, "APPEARANCE_WEIGHT", None, 1.6, 0.3),
    (joining, "NEUTRAL_SHARE", None, 0.72, 0.12),
    (joining, "GAP_PENALTY", None, 0.6, 0.5),
    (joining, "MIN_JOIN_SCORE", None, 4.2, 0.2),
    (evidence, "MIN_PEAK_SCORE", None, 0.48, 0.12),
]
PURITY_WEIGHT, TRACK_COUNT_WEIGHT = 0.6, 4  # against IDF1: a mixed track defeats erasure, and fragments inflate counts
STEP_LENGTH = 3.5  # in standard deviations, over all constants


def record_scans(sequence: AnnotatedVideo, cache_directory: Path, detector: str | None) -> None:
    if (path := cache_directory / f"{sequence.name}-scans.pickle").exists():
        return
    tracker, steps = reidmix.Tracker(detector), []
    for frame, scan in tracker.scanner.scan_frames(reidmix.Video(sequence.video_path)):
        fields = {key: getattr(frame, key) for key in ("number", "second", "interval", "is_sparse", "width", "height")}
        steps.append((fields, scan, tracker.encoder.embed_boxes(frame.rgb(), scan.detections.boxes, channels="rgb")))
    path.write_bytes(pickle.dumps(steps))


@cache
def read_recording(sequence: AnnotatedVideo, cache_directory: Path) -> tuple[list[Any], IdentityScorer]:
    return pickle.loads((cache_directory / f"{sequence.name}-scans.pickle").read_bytes()), IdentityScorer(sequence)


@cache
def get_tracker(detector: str | None) -> reidmix.Tracker:
    return reidmix.Tracker(detector)


def set_constants(offsets: NDArray[np.float64]) -> None:
    for (module, name, indices, start, deviation), offset in zip(CONSTANTS, offsets, strict=True):
        value = float(f"{start * np.exp(deviation * offset):.2g}")
        if indices:
            getattr(module, name)[indices] = value
        else:
            setattr(module, name, value)


def run_trial(
    sequences: list[AnnotatedVideo], cache_directory: Path, detector: str | None, offsets: NDArray[np.float64]
) -> list[tuple[float, ...]]:
    """Return IDF1, purity, the mixed tracks and all tracks of each sequence."""
    set_constants(offsets)
    tracker, results = get_tracker(detector), []
    for sequence in sequences:
        tracker.reset()
        stitcher, tracklets = Stitcher(tracker.associator.impostor_similarity, extract_crops=False), []
        steps, scorer = read_recording(sequence, cache_directory)
        for fields, scan, embeddings in steps:
            frame: Any = SimpleNamespace(**fields)
            tracklets += stitcher.add_step(frame, tracker.associate_scan(frame, scan, embeddings.__getitem__))
        tracklets += stitcher.flush_tracklets()
        results.append((*scorer.score_rows(np.concatenate([t.rows for t in tracklets])), len(tracklets)))
    return results


def choose_offsets(trials: NDArray[np.float64], results: NDArray[np.float64], weights: NDArray[Any]) -> NDArray[Any]:
    objectives = (
        results[..., 0] + PURITY_WEIGHT * results[..., 1] - TRACK_COUNT_WEIGHT * np.log(results[..., 3])
    ) @ weights
    gradient = np.linalg.solve(trials.T @ trials + 10 * np.eye(trials.shape[1]), trials.T @ objectives)
    return (STEP_LENGTH * gradient / np.linalg.norm(gradient)).clip(-1.5, 1.5)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--detector")
    parser.add_argument("--trials", type=int, default=160)
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    sequences = [find_sequence(options.data, name, options.cache) for name in NAMES]
    folds = np.array([name.partition("-c")[0] for name in NAMES])  # Terrace's cameras show the same people
    weights = np.where(folds == "terrace", 0.5, 1)
    trials = np.random.default_rng(0).normal(size=(options.trials // 2, len(CONSTANTS)))
    trials, run = np.concatenate([trials, -trials]), partial(run_trial, sequences, options.cache, options.detector)
    os.environ["OMP_NUM_THREADS"] = "1"
    with Pool() as pool:
        pool.map(partial(record_scans, cache_directory=options.cache, detector=options.detector), sequences, 1)
        results, fold_names = np.array(pool.map(run, trials, 1)), list(dict.fromkeys(folds))
        chosen = choose_offsets(trials, results, weights)
        fold_offsets = [choose_offsets(trials, results, weights * (folds != fold)) for fold in fold_names]
        start_results, chosen_results, *fold_results = pool.map(run, [0 * chosen, chosen, *fold_offsets], 1)
    print("IDF1 / purity / mixed tracks / tracks: at the start; chosen on all; chosen on the others")
    for index, name in enumerate(NAMES):
        rows = start_results[index], chosen_results[index], fold_results[fold_names.index(folds[index])][index]
        print(f"{name}:", "; ".join("{:.1f} / {:.1f} / {} / {}".format(*row) for row in rows))
    set_constants(chosen)
    for module, name in dict.fromkeys(constant[:2] for constant in CONSTANTS):
        print(f"{module.__name__}.{name} = {getattr(module, name)}")


if __name__ == "__main__":
    main()
