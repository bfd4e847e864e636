"""Interleaved timing of candidates, each in its own process so that peak memory is measured separately."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context, set_start_method
from statistics import median

import torch
from common import get_peak_gigabytes

from reidmix.training.dataloader import CAN_FORK

Jobs = Mapping[str, Callable[[], object]]
MIN_ROUND_SECONDS = 1.0  # a faster job is repeated
COOLDOWN_SECONDS = 0.3  # between rounds, so that the previous candidate's threads stop spinning

_jobs: dict[str, Callable[[], object]] = {}


def _initialize_worker(prepare: Callable[[], Jobs]) -> list[str]:
    set_start_method("fork" if CAN_FORK else None, force=True)  # fastest for a peer's data loaders
    _jobs.update(prepare())
    return list(_jobs)


def _time_job(job: str) -> float:
    durations: list[float] = []
    while sum(durations) < MIN_ROUND_SECONDS:
        start_time = time.perf_counter()
        _jobs[job]()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        durations.append(time.perf_counter() - start_time)
    return median(durations)


def compare_timings(candidates: Mapping[str, Callable[[], Jobs]], round_count: int) -> None:
    """Print each candidate's median time per job. Preparation and warm-up are not timed."""
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in candidates}
        jobs = {
            name: processes[name].submit(_initialize_worker, prepare).result() for name, prepare in candidates.items()
        }
        columns, seconds = (
            list(dict.fromkeys(job for job_names in jobs.values() for job in job_names)),
            defaultdict(list),
        )
        for job in columns * round_count:
            for name in (name for name in processes if job in jobs[name]):
                time.sleep(COOLDOWN_SECONDS)
                seconds[name, job].append(processes[name].submit(_time_job, job).result())
        print("| |", " | ".join(columns), "| Peak memory |")
        for name, process in processes.items():
            cells = (_format_seconds(median(seconds[name, job])) if job in jobs[name] else "" for job in columns)
            print(f"| {name} | {' | '.join(cells)} | {process.submit(_get_peak_memory).result():.2f} GB |", flush=True)


def _get_peak_memory() -> float:
    """Return the peak memory in GB: of the GPU if CUDA was used, else of the process."""
    return torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_initialized() else get_peak_gigabytes()


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
