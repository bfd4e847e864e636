"""Running a student on OpenVINO without importing torch, from a graph that is converted once and cached."""

import zipfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from reidmix import __version__
from reidmix.errors import InputError
from reidmix.files import compute_sha256, lock_directory, make_absolute, open_atomic
from reidmix.matching.similarity import FloatArray, l2_normalize
from reidmix.media.tensors import Pixels, pixels_to_tensor, to_unit_range
from reidmix.models.backbones import hub
from reidmix.models.header import Header, read_header
from reidmix.models.runner import Runner
from reidmix.runtime.device_config import DeviceConfig
from reidmix.runtime.engines import ThreadAwareGraph, check_outputs_match, get_openvino_core, import_runtime

if TYPE_CHECKING:
    from reidmix.models.model_file import Model
    from reidmix.runtime.device import Hardware

MAX_CACHED_GRAPHS = 6  # least recently used graphs are evicted


class _CachedGraph(NamedTuple):
    xml: NDArray[np.uint8]
    weights: NDArray[np.uint8]
    example: Pixels
    expected: FloatArray  # the torch network's fp32 output for `example`


class CompiledRunner(Runner):
    def __init__(
        self, path: Path, sha256: str, header: Header, graph: _CachedGraph, device_config: DeviceConfig
    ) -> None:
        self.path, self.sha256, self.header, self.device_config = path, sha256, header, device_config
        self.dim = graph.expected.shape[1]
        weights = import_runtime("openvino").Tensor(graph.weights)
        self.run = ThreadAwareGraph(
            get_openvino_core().read_model(graph.xml.tobytes(), weights), device_config.precision
        )

    def __call__(self, pixels: Pixels, mix: bool) -> tuple[FloatArray, FloatArray]:
        embeddings = l2_normalize(self.run(pixels))
        return embeddings, embeddings[:, :0, None]

    def get_torch_model(self) -> tuple[Model, Hardware]:
        return self._torch_model

    @cached_property
    def _torch_model(self) -> tuple[Model, Hardware]:
        from reidmix.models import model_file

        if not self.path.is_file() or compute_sha256(self.path) != self.sha256:
            raise InputError(f"{self.path}: was changed or deleted after it was loaded; reload the model")
        return model_file.read_model(self.path, hardware := self.device_config.resolve_hardware(), {}), hardware


def open_compiled_runner(path: Path, device_config: DeviceConfig) -> CompiledRunner | None:
    """Return None unless the model is a student, the device is a CPU, and the graph's outputs match the network's."""
    if (header := read_header(path)).method != "student" or not device_config.is_cpu():
        return None
    sha256, openvino_version = compute_sha256(path), import_runtime("openvino").__version__.partition("-")[0]
    cache_path = hub.get_cache_directory() / "graphs" / f"{sha256[:32]}-{__version__}-{openvino_version}.npz"
    if not (graph := _read_cached_graph(cache_path)):
        if not (graph := _convert_model(path, header)):
            return None
        with suppress(OSError):  # on failure, the next load converts it again
            _write_cached_graph(cache_path, graph)
    runner = CompiledRunner(make_absolute(path), sha256, header, graph, device_config)
    return runner if check_outputs_match(runner.run(graph.example), graph.expected, device_config.precision) else None


def _read_cached_graph(cache_path: Path) -> _CachedGraph | None:
    """Return None if `cache_path` is missing, or fails its ZIP checksums."""
    try:
        with np.load(cache_path) as arrays:
            graph = _CachedGraph(*(arrays[name] for name in _CachedGraph._fields))
    except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile:
        return None
    with suppress(OSError):
        cache_path.touch()
    return graph


def _write_cached_graph(cache_path: Path, graph: _CachedGraph) -> None:
    with lock_directory(cache_path.parent, lambda: None):
        with open_atomic(cache_path, private=True) as file:
            np.savez(file, **graph._asdict())
        cached_paths = cache_path.parent.glob(f"{'[0-9a-f]' * 32}-*.npz")
        for stale_path in sorted(cached_paths, key=lambda path: path.stat().st_mtime)[:-MAX_CACHED_GRAPHS]:
            stale_path.unlink()


def _convert_model(path: Path, header: Header) -> _CachedGraph | None:
    from reidmix.models import model_file
    from reidmix.models.student import Student
    from reidmix.runtime.openvino_graph import convert_to_openvino

    openvino, hardware = import_runtime("openvino"), DeviceConfig("cpu", "fp32").resolve_hardware()
    example = np.random.default_rng(0).integers(0, 256, (1, *header.size, 3), np.uint8)
    network = cast(Student, model_file.read_model(path, hardware, {}).network)
    example_input = to_unit_range(pixels_to_tensor(example), hardware.device)
    if not (converted := convert_to_openvino(network.build_feature_fn(), example_input)):
        return None
    preprocessor = openvino.preprocess.PrePostProcessor(converted[0])
    preprocessor.input().tensor().set_element_type(openvino.Type.u8)
    preprocessor.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    with TemporaryDirectory() as directory:
        openvino.save_model(preprocessor.build(), xml := Path(directory) / "graph.xml", compress_to_fp16=False)
        contents = [np.fromfile(file_path, np.uint8) for file_path in (xml, xml.with_suffix(".bin"))]
    return _CachedGraph(contents[0], contents[1], example, converted[1].numpy())
