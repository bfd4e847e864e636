"""Score and time `track` against ByteTrack and BoT-SORT, which get the same detector at 1536×864 on every frame.

    pip install trackeval trackers
    python benchmarks/tracking.py DATA CACHE [NAME...] [--detector DIRECTORY] [--no-peers]

Each peer gets the best of THRESHOLDS for each sequence, in hindsight. The peers' detections are kept in CACHE, and
their pipeline is timed only in the run that computes them. Start-up is not timed; decoding is.
"""

import pickle
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import supervision
import trackers
from common import create_parser
from tracking_data import NAMES, AnnotatedVideo, IdentityScorer, find_sequence, run_trackeval

import reidmix
from reidmix.detection.detections import Detections
from reidmix.detection.detectors import NetworkDetector
from reidmix.detection.mosaic import Network
from reidmix.jobs.track import compute_track_rows
from reidmix.media.box_table import BOX_ROW_DTYPE, BoxRows
from reidmix.media.boxes import xyxy_to_xywh
from reidmix.media.frames import Frame
from reidmix.runtime.cpu_workers import get_thread_count, prefetch_map, run_single_threaded

PEER_INPUT_SIZE = (1536, 864)
THRESHOLDS = ((0.15, 0.25), (0.3, 0.4), (0.5, 0.6))  # of the first association, and to start a track


def detect_whole_frames(video: reidmix.Video, network: Network) -> list[Detections]:
    def detect_frame(frame: Frame) -> Detections:
        ((boxes, scores),) = network.detect_images([frame.to_scaled_array(*PEER_INPUT_SIZE, "rgb24")])
        return Detections(boxes * np.tile(np.divide((frame.width, frame.height), PEER_INPUT_SIZE), 2), scores)

    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(prefetch_map(pool, detect_frame, video, 2 * get_thread_count()))


def run_peer(tracker: Any, detections: list[Detections], images: Iterable[Any] | None) -> BoxRows:
    rows, images = [], images and iter(images)
    for number, (boxes, scores) in enumerate(detections, 1):
        tracked = tracker.update(supervision.Detections(boxes, confidence=scores), *([next(images)] if images else []))
        pairs = zip(tracked.xyxy, tracked.tracker_id, strict=True)
        rows += [(number, track_id + 1, xyxy_to_xywh(box), 1, 1) for box, track_id in pairs if track_id >= 0]
    return np.array(rows, BOX_ROW_DTYPE)


def score_peers(sequence: AnnotatedVideo, video: reidmix.Video, detections: list[Detections]) -> None:
    scorer = IdentityScorer(sequence)
    for tracker_class in (trackers.ByteTrackTracker, trackers.BoTSORTTracker):
        candidates = []
        for high, start in THRESHOLDS:
            options = {"high_conf_det_threshold": high, "track_activation_threshold": start, "lost_track_buffer": 60}
            images = (frame.to_scaled_array(frame.width, frame.height, "bgr24") for frame in video)
            tracker = tracker_class(frame_rate=video.frame_rate, **options)
            candidates.append(
                run_peer(tracker, detections, images if tracker_class is trackers.BoTSORTTracker else None)
            )
        best_rows = max(candidates, key=lambda rows: scorer.score_rows(rows).idf1)
        idf1, hota = run_trackeval(best_rows, sequence, len(video))
        print(f"  {tracker_class.__name__}: IDF1 {idf1:.1f}, HOTA {hota:.1f}", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--detector")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    tracker = reidmix.Tracker(options.detector)
    network = cast(NetworkDetector, tracker.detector).network
    for width in network.widths:  # each core sets up its kernels for each size once
        for height in network.heights:
            network.detect_images([np.zeros((height, width, 3), np.uint8)] * 2 * get_thread_count())
    sequences = [find_sequence(options.data, name, options.cache) for name in options.names]
    for frame, scan in tracker.scanner.scan_frames(islice(reidmix.Video(sequences[0].video_path), 60)):
        run_single_threaded(tracker.process_frame, frame, scan)  # imports SciPy, and sets up the encoder's kernels
    for sequence in sequences:
        video, start_time, start_cpu_time = reidmix.Video(sequence.video_path), time.perf_counter(), time.process_time()
        rows = compute_track_rows(video, tracker)
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        idf1, hota = run_trackeval(rows, sequence, len(video))
        _, purity, mixed_count = IdentityScorer(sequence).score_rows(rows)
        print(f"{sequence.name}: IDF1 {idf1:.1f}, HOTA {hota:.1f}, purity {purity:.1f}", end="; ")
        print(
            f"{mixed_count} of {len(set(rows['track']))} tracks mixed; {seconds:.1f} s, {cpu_seconds:.1f} CPU s",
            flush=True,
        )
        if options.no_peers:
            continue
        if not (path := options.cache / f"{sequence.name}-whole-frames.pickle").exists():
            start_time = time.perf_counter()
            detections = detect_whole_frames(video, network)
            peer_seconds = time.perf_counter() - start_time
            print(
                f"  The peers' decoding and detection: {peer_seconds:.1f} s, {peer_seconds / seconds:.1f} times as long"
            )
            path.write_bytes(pickle.dumps(detections))
        score_peers(sequence, video, pickle.loads(path.read_bytes()))


if __name__ == "__main__":
    main()
