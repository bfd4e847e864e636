"""Combining the calls of concurrent threads into batches, for a GPU."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future


class RequestBatcher[T, R]:
    """While one caller runs a batch, the others' items accumulate for the next. Nobody waits for a batch to fill."""

    def __init__(self, run_batch: Callable[[Sequence[T]], Sequence[R]], max_batch_size: int) -> None:
        self._run_batch, self._max_batch_size = run_batch, max_batch_size
        self._pending: deque[tuple[T, Future[R]]] = deque()
        self._lock = threading.Lock()

    def __call__(self, items: Sequence[T]) -> list[R]:
        futures = [Future[R]() for _ in items]
        self._pending.extend(list(zip(items, futures, strict=True)))
        while not all(future.done() for future in futures):
            with self._lock:
                if not futures[-1].done():
                    self._run_pending()
        return [future.result() for future in futures]

    def _run_pending(self) -> None:
        batch = [self._pending.popleft() for _ in range(min(len(self._pending), self._max_batch_size))]
        try:
            for (_, future), result in zip(batch, self._run_batch([item for item, _ in batch]), strict=True):
                future.set_result(result)
        except BaseException as error:  # each caller raises it
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
