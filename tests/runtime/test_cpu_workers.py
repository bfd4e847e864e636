import math
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reidmix
from reidmix import InputError
from reidmix.media.listing import expand_image_paths
from reidmix.runtime.cpu_workers import MAX_FULL_BATCH_WORKERS, compute_balanced_batch_size, parallel_map, prefetch_map


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@given(st.integers(0, 30), st.integers(1, 6))
def test_prefetch_map_preserves_order_and_bounds_prefetching(item_count, prefetch_count):
    consumed, results = [], []
    with ThreadPoolExecutor(3) as pool:
        for result in prefetch_map(pool, str, (consumed.append(n) or n for n in range(item_count)), prefetch_count):
            results.append(result)
            assert len(consumed) <= len(results) + prefetch_count
    assert results == list(map(str, range(item_count)))


@given(st.integers(1, 5000), st.integers(1, 40), st.integers(2, 128))
def test_balanced_batch_size_is_bounded_and_balances_workers(image_count, max_batch_size, worker_count):
    batch_size = compute_balanced_batch_size(image_count, max_batch_size, worker_count)
    round_count = math.ceil(math.ceil(image_count / batch_size) / worker_count)
    assert 1 <= batch_size <= max_batch_size
    assert batch_size * worker_count <= max(worker_count, max_batch_size * MAX_FULL_BATCH_WORKERS)
    assert round_count * (batch_size - 1) < image_count / worker_count


def test_workers_are_single_threaded_and_other_threads_keep_their_count(set_thread_count):
    set_thread_count(5)
    barrier = threading.Barrier(5, timeout=30)
    assert [n for _, n in parallel_map(lambda _: (barrier.wait(), torch.get_num_threads()), range(5), 5)] == [1] * 5
    with ThreadPoolExecutor(1) as new_pool:
        assert torch.get_num_threads() == new_pool.submit(torch.get_num_threads).result() == 5


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_process_creates_new_worker_pool():
    assert list(parallel_map(abs, [-1, -2], 2)) == [1, 2]
    child = multiprocessing.get_context("fork").Process(target=lambda: list(parallel_map(abs, [-1], 2)), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_parallel_map_works_after_main_thread_exits():
    script = """
import threading
from reidmix.runtime.cpu_workers import parallel_map
def map_after_main_exits():
    threading.main_thread().join()
    print([list(parallel_map(abs, [-1, -2], worker_count)) for worker_count in (2, 3)])
list(parallel_map(abs, [-1], 2))
threading.Thread(target=map_after_main_exits).start()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert process.stdout == "[[1, 2], [1, 2]]\n"
    assert process.stderr == ""


def test_workers_can_share_lazily_decoded_image(run, set_thread_count, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 600, 3), np.uint8)).save(tmp_path / "a.png")
    encoder = reidmix.load(run, device="cpu", precision="fp32")
    set_thread_count(3)
    embeddings = encoder.embed([Image.open(tmp_path / "a.png")] * 9)
    np.testing.assert_allclose(embeddings, encoder.embed(tmp_path / "a.png").repeat(9, 0), atol=1e-5)


@pytest.mark.parametrize("model", ["run", "ramoe_run"])
@pytest.mark.parametrize("item_count", [9, 10, 32])
def test_parallel_embeddings_match_single_threaded(model, item_count, sites, set_thread_count, request):
    encoder = reidmix.load(request.getfixturevalue(model), device="cpu", precision="fp32")
    paths = expand_image_paths(sites[3:])[:item_count]
    set_thread_count(1)
    expected = encoder.embed(paths)
    set_thread_count(3)
    for batch_size in (None, 2):
        np.testing.assert_allclose(encoder.embed(paths, batch_size=batch_size), expected, atol=1e-5)
    with pytest.raises(InputError, match=r"first\.jpg"):
        encoder.embed([*paths[:4], "first.jpg", *paths, "second.jpg"])
