"""Prefetches decoded image batches for a GPU, which embeds faster than one CPU core decodes."""

import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from reidmix.media.images import Channels, ImageLike
from reidmix.media.tensors import Pixels, Size, load_pixels
from reidmix.runtime.cpu_workers import prefetch_map

MIN_FILES_FOR_PROCESSES = 1000  # below this, process start-up takes as long as decoding in threads
_WORKER_IDLE_TIMEOUT_SECONDS = 60


def prefetch_pixels(
    batches: Sequence[Sequence[ImageLike]], size: Size, channels: Channels, worker_count: int
) -> Iterator[Pixels]:
    """Yield the decoded `batches`.

    Large sets of files use processes, because Pillow holds the GIL while parsing. Other inputs use threads.
    """
    if not _should_use_processes(batches):
        with ThreadPoolExecutor(worker_count) as thread_pool:
            yield from prefetch_map(
                thread_pool, partial(load_pixels, size=size, channels=channels), batches, worker_count
            )
        return
    import loky  # its workers do not fork, so they inherit no acquired lock, and they need no __main__ guard

    process_pool = loky.get_reusable_executor(
        worker_count,
        timeout=_WORKER_IDLE_TIMEOUT_SECONDS,
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),  # only the parent handles SIGINT
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    yield from prefetch_map(
        process_pool, partial(_load_pixels_in_directory, Path.cwd(), size), batches, 2 * worker_count
    )


def _should_use_processes(batches: Sequence[Sequence[ImageLike]]) -> bool:
    return (
        sum(map(len, batches)) >= MIN_FILES_FOR_PROCESSES
        and all(isinstance(image, str | Path) for batch in batches for image in batch)
        and not multiprocessing.current_process().daemon  # a daemon cannot start child processes
    )


def _load_pixels_in_directory(working_directory: Path, size: Size, paths: Sequence[ImageLike]) -> Pixels:
    os.chdir(working_directory)  # the parent may have changed directory since this worker started
    return load_pixels(paths, size)
