"""Importing ONNX Runtime, OpenVINO and NNCF with telemetry disabled, and running OpenVINO graphs."""

import os
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reidmix.errors import InputError
from reidmix.runtime.cpu_workers import get_thread_count

# All three send telemetry unless these variables are set before they are imported.
TELEMETRY_OPT_OUT_ENV = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}
CPU_INFO_PATH = Path("/proc/cpuinfo")


def import_runtime(name: str) -> Any:
    """Import the module `name`, a runtime or another package of the `export` extra, with telemetry disabled."""
    os.environ.update(TELEMETRY_OPT_OUT_ENV)
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"exports need {error.name}: pip install 'reidmix[export]'") from error


@cache
def get_openvino_core() -> Any:
    """Return the process-wide Core, which is never freed. Its CPU plugin installs an alternate signal stack in the
    thread that loads it, and unmaps that stack when any thread unloads it. SIGINT would then crash the process.
    """
    core = import_runtime("openvino").Core()
    core.set_property({"ENABLE_MMAP": False})  # otherwise overwriting the .bin would change a loaded model
    core.get_property("CPU", "FULL_DEVICE_NAME")  # loads the plugin, before NNCF's own cores do
    return core


@cache
def has_fast_cpu_bf16() -> bool:
    """Return True if the CPU is faster in bf16 than in fp32. Both torch and OpenVINO select their precision by this.

    Intel processors need AMX: with only AVX-512 BF16, their bf16 is slower than their fp32.
    """
    try:
        cpu_info = set(CPU_INFO_PATH.read_text().split())
    except OSError:  # not Linux. OpenVINO does not report AMX, so Intel processors are excluded
        core = get_openvino_core()
        is_intel = "Intel" in core.get_property("CPU", "FULL_DEVICE_NAME")
        return not is_intel and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ("amx_bf16" if "GenuineIntel" in cpu_info else "avx512_bf16") in cpu_info


def is_bf16(precision: str) -> bool:
    """Return True if OpenVINO should compute in bf16 for the requested `precision`."""
    return has_fast_cpu_bf16() if precision == "auto" else precision == "bf16"


def check_outputs_match(outputs: NDArray[Any], expected: NDArray[Any], precision: str) -> bool:
    """Return True if each row of `outputs` has a cosine similarity with `expected` above `precision`'s minimum."""
    norm_products = np.linalg.norm(outputs, axis=1) * np.linalg.norm(expected, axis=1)
    return bool(((outputs * expected).sum(1) > norm_products * (0.995 if is_bf16(precision) else 0.99999)).all())


class CompiledGraph:
    """An OpenVINO graph with one input and one output, on the CPU. It serves `stream_count` concurrent callers."""

    def __init__(self, graph: Any, precision: str, stream_count: int, thread_count: int | None = None) -> None:
        options: dict[str, Any] = {
            "INFERENCE_PRECISION_HINT": "bf16" if is_bf16(precision) else "f32",
            "ENABLE_CPU_PINNING": False,
        }
        options |= {"INFERENCE_NUM_THREADS": thread_count or get_thread_count(), "NUM_STREAMS": str(stream_count)}
        self.model = get_openvino_core().compile_model(graph, "CPU", options)
        self._idle_requests: list[Any] = []

    def __call__(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        try:
            request = self._idle_requests.pop()
        except IndexError:  # all requests are in use by other threads
            request = self.model.create_infer_request()
        outputs = request.infer([inputs], share_inputs=True)[0]
        self._idle_requests.append(request)
        return outputs


def cache_per_thread_count(build: Callable[[int], Any]) -> Callable[[], Any]:
    """Cache `build(thread_count)` by the calling thread's count, which a runtime fixes at build time and which is 1 in
    workers.
    """
    cached_build, lock = cache(build), threading.Lock()

    def get_for_current_thread() -> Any:
        with lock:
            return cached_build(get_thread_count())

    return get_for_current_thread


class ThreadAwareGraph:
    """An OpenVINO graph that uses all cores for one caller, or one core for each of the CPU workers."""

    def __init__(self, graph: Any, precision: str) -> None:
        core_count = get_thread_count()
        self.get_compiled_graph = cache_per_thread_count(
            lambda thread_count: CompiledGraph(
                graph, precision, max(1, core_count // thread_count), max(core_count, thread_count)
            )
        )

    def __call__(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        return self.get_compiled_graph()(inputs)
