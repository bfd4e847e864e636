"""Time `index` on a raw video, against decoding alone.

    python benchmarks/indexing_video.py VIDEO [--model MODEL]... [--detector DIRECTORY] [--stages]

--stages also times decoding, detection, association and embedding separately, in sequence.
Start-up is not timed: the gallery has indexed a synthetic video before. Memory is the peak of the whole process.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from common import create_parser, get_peak_gigabytes

import reidmix
from reidmix.data.synthetic import SITES, generate_person
from reidmix.data.synthetic_video import Trajectory, write_video


def time_stages(video: Path, detector: str | None) -> None:
    """Print CPU time of all threads. Embedding is the tracker's own; storing a track embeds eight crops more."""
    tracker, cpu_seconds = reidmix.Tracker(detector), defaultdict[str, float](float)

    def wrap_with_timer(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **options: Any) -> Any:
            start_time = time.process_time()
            result = function(*arguments, **options)
            cpu_seconds[name] += time.process_time() - start_time
            return result

        return call_timed

    tracker.encoder.embed_boxes = wrap_with_timer("embedding", tracker.encoder.embed_boxes)
    start_time = time.process_time()
    for frame in reidmix.Video(video):
        if tracker.scanner.is_due(frame.second):
            scan = wrap_with_timer("detection", tracker.scanner.scan_frame)(frame)
            wrap_with_timer("tracking", tracker.process_frame)(frame, scan)
    cpu_seconds["decoding"] = time.process_time() - start_time - cpu_seconds["detection"] - cpu_seconds["tracking"]
    cpu_seconds["tracking"] -= cpu_seconds["embedding"]
    print(
        "For a second of video:",
        ", ".join(f"{name} {1000 * seconds / frame.second:.0f} ms" for name, seconds in cpu_seconds.items()),
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--model", action="append")
    parser.add_argument("--detector")
    parser.add_argument("--stages", action="store_true")
    options = parser.parse_args()
    if options.stages:
        time_stages(options.video, options.detector)
    start_time = time.perf_counter()
    duration = max(frame.second for frame in reidmix.Video(options.video))
    print(f"{duration:.1f} s of video; decoding alone takes {time.perf_counter() - start_time:.1f} s")
    for model in options.model or ["fast"]:
        with TemporaryDirectory() as directory, reidmix.Gallery(Path(directory) / "gallery") as gallery:
            with (warm_up_path := Path(directory) / "first.mp4").open("wb") as file:
                write_video(
                    file, SITES[0], [Trajectory(generate_person(np.random.default_rng(0)), 0, (99, 300), (90, 0))], 2
                )
            gallery.index(warm_up_path, model=model, detector=options.detector)
            start_time = time.perf_counter()
            track_count = gallery.index(options.video, detector=options.detector).added
            seconds = time.perf_counter() - start_time
        memory = get_peak_gigabytes()
        print(f"{model}: {track_count} tracks in {seconds:.1f} s, {duration / seconds:.1f}× real time; {memory:.2f} GB")


if __name__ == "__main__":
    main()
