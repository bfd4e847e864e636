"""Running one batch on each CPU core. This is faster than all cores on one batch: decoding runs in parallel too, and
the cores do not synchronise after each small operation.
"""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np

MIN_IMAGES_PER_WORKER = 3  # with fewer, load imbalance leaves cores idle for too long
MAX_FULL_BATCH_WORKERS = 16  # above this, batches shrink so that total memory stays constant


_worker_state = threading.local()


def get_thread_count() -> int:
    """Return the number of cores that this thread may use: torch's thread count, if torch is imported."""
    if torch := _get_imported_torch():
        return torch.get_num_threads()
    if getattr(_worker_state, "is_single_threaded", False):
        return 1
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    omp_num_threads = os.environ.get("OMP_NUM_THREADS", "")
    return min(core_count, int(omp_num_threads) or core_count) if omp_num_threads.isdecimal() else core_count


def _get_imported_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "set_num_threads") else None  # another thread may be importing it


def get_worker_count(image_count: int) -> int:
    """Return the thread count, or 1 if `image_count` is below `MIN_IMAGES_PER_WORKER` per thread."""
    thread_count = get_thread_count()
    return thread_count if image_count >= MIN_IMAGES_PER_WORKER * thread_count else 1


def compute_balanced_batch_size(image_count: int, max_batch_size: int, worker_count: int) -> int:
    """Return a batch size up to `max_batch_size` that balances `image_count` images across the workers."""
    max_batch_size = max(1, min(max_batch_size, max_batch_size * MAX_FULL_BATCH_WORKERS // worker_count))
    return math.ceil(image_count / (worker_count * math.ceil(image_count / (worker_count * max_batch_size))))


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> Iterator[R]:
    """`map` on worker threads, each of which uses one core."""
    if worker_count < 2:
        return map(function, items)
    return prefetch_map(_get_pool(os.getpid(), worker_count, _get_imported_torch()), function, items, 2 * worker_count)


def run_single_threaded[R](function: Callable[..., R], *args: Any) -> R:
    """Call `function` on a single-threaded worker. On busy cores, torch's intra-op threads would mostly wait at
    barriers.
    """
    return next(parallel_map(lambda item: function(*item), [args], get_thread_count()))


def prefetch_map[T, R](
    pool: Executor, function: Callable[[T], R], items: Iterable[T], prefetch_count: int
) -> Generator[R]:
    """`map` on `pool`, at most `prefetch_count` items ahead of the consumer."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(_submit_or_run(pool, function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def iterate_in_thread[T](items: Iterator[T], prefetch_count: int) -> Generator[T]:
    """Advance `items`, none of which is None, in a thread of its own, up to `prefetch_count` ahead of the consumer."""
    with ThreadPoolExecutor(1, "reidmix-prefetch") as pool:
        results = prefetch_map(pool, lambda _: next(items, None), repeat(None), prefetch_count)
        with closing(results):
            while (item := next(results)) is not None:
                yield item


def _submit_or_run[T, R](pool: Executor, function: Callable[[T], R], item: T) -> Future[R]:
    """Submit `item`, or run it inline if `pool` rejects it, as executors do after the main thread has exited."""
    with suppress(RuntimeError):
        return pool.submit(function, item)
    (future := Future[R]()).set_result(function(item))
    return future


@cache
def _get_pool(pid: int, worker_count: int, torch: Any) -> Executor:
    """Cached, because kernels initialise per thread. Keyed by `pid`, because a forked process inherits no threads."""
    thread_count = get_thread_count()
    pool, barrier = ThreadPoolExecutor(worker_count, "reidmix"), threading.Barrier(worker_count)

    def limit_to_one_thread(_: int) -> None:
        _worker_state.is_single_threaded = True
        if torch:
            # The first call in a thread copies the process-wide count, which would undo `set_num_threads`.
            torch.get_num_threads()
            torch.set_num_threads(1)
        with suppress(threading.BrokenBarrierError):
            barrier.wait()

    try:
        list(pool.map(limit_to_one_thread, range(worker_count)))
    except RuntimeError:  # see `_submit_or_run`
        barrier.abort()
    if torch:
        torch.set_num_threads(thread_count)  # the count is thread-local, but new threads inherit the last value set
    return pool


def raise_malloc_thresholds() -> None:
    """Raise glibc's dynamic mmap and trim thresholds by allocating and freeing one untouched 31 MB block.

    Otherwise glibc may trim the heap after each batch. Embedding 256 crops with a MobileNet on torch, in batches of 4
    or 8, then took up to 257,000 page faults instead of under 5,000, and up to a third more CPU time.
    """
    np.empty(31 << 20, np.uint8)
