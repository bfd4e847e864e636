import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reidmix.runtime.batching import RequestBatcher
from support.polling import wait_until


def test_callers_that_wait_share_a_batch_and_get_their_own_results():
    batches, may_finish = [], threading.Event()

    def run_batch(items):
        batches.append(list(items))
        may_finish.wait()
        return [10 * item for item in items]

    batcher = RequestBatcher(run_batch, 4)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(batcher, [0])]
        wait_until(lambda: batches)
        futures += [pool.submit(batcher, [camera, camera + 1]) for camera in (1, 3, 5)]
        wait_until(lambda: len(batcher._pending) == 6)
        may_finish.set()
    assert [future.result() for future in futures] == [[0], [10, 20], [30, 40], [50, 60]]
    assert list(map(len, batches)) == [1, 4, 2]


def test_a_failed_batch_raises_and_later_calls_work():
    batcher = RequestBatcher(lambda items: [1 / item for item in items], 4)
    with pytest.raises(ZeroDivisionError):
        batcher([1, 0])
    assert (batcher([2]), batcher([])) == ([0.5], [])
