"""Time the decoding that feeds a GPU, in threads and in processes. It runs no network, and needs no GPU.

    python benchmarks/decoding.py CROPS [--workers 8] [--files 2000]

The calling process's CPU time is the part that more cores cannot parallelise.
"""

import os
import time
from pathlib import Path
from statistics import median

from common import create_parser

from reidmix.media import prefetching
from reidmix.models.runner import get_default_batch_size

IMAGE_SIZE = (256, 128)


def time_decoding(batches: list[list[Path]], worker_count: int) -> tuple[float, float]:
    """Return the wall-clock seconds and this process's CPU seconds."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    for _ in prefetching.prefetch_pixels(batches, IMAGE_SIZE, "rgb", worker_count):
        pass
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("crops", type=Path)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--files", type=int, default=2000)
    options = parser.parse_args()
    paths, batch_size = (
        sorted(options.crops.rglob("*.jpg"))[: options.files],
        get_default_batch_size(IMAGE_SIZE, on_cpu=False),
    )
    batches = [paths[start : start + batch_size] for start in range(0, len(paths), batch_size)]
    print(f"{len(paths):,} files, {options.workers} workers")
    print("| | First call | Later calls | The caller's processor time |")
    for name, min_file_count in (("Threads", len(paths) + 1), ("Processes", 0)):
        prefetching.MIN_FILES_FOR_PROCESSES = min_file_count
        (first_seconds, _), *later_timings = (time_decoding(batches, options.workers) for _ in range(6))
        wall_seconds, cpu_seconds = map(median, zip(*later_timings, strict=True))
        print(f"| {name} | {first_seconds:.2f} s | {wall_seconds:.2f} s | {cpu_seconds:.2f} s |")


if __name__ == "__main__":
    main()
