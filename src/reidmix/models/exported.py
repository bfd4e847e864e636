"""An ONNX or OpenVINO export, loaded as a network. Its metadata contains the model header."""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reidmix.data.seen_hashes import SeenHashes
from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.models.header import HEADER_KEY, SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY, parse_header
from reidmix.models.model_file import Model
from reidmix.models.network import InferenceFn, Network, NetworkOutput
from reidmix.runtime.device import Hardware
from reidmix.runtime.engines import ThreadAwareGraph, cache_per_thread_count, get_openvino_core, import_runtime

INPUT_NAME, OUTPUT_NAME = "images", "embeddings"

RunFn = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class ExportedNetwork(Network):
    def __init__(self, run: RunFn, dim: int, relevance_source: str) -> None:
        super().__init__()
        self.run, self.dim, self.relevance_source = run, dim, relevance_source

    def build_inference_fn(self) -> InferenceFn:
        def infer(pixels: Tensor) -> NetworkOutput:
            embeddings = torch.from_numpy(self.run(pixels.contiguous().numpy()))
            return NetworkOutput(embeddings, embeddings[:, :0, None])

        return infer


def reject_exported_model(model: Model, output_path: StrPath) -> None:
    if isinstance(model.network, ExportedNetwork):
        raise InputError(f"{output_path}: cannot be created from an export; pass the export's source model")


def build_metadata(model: Model) -> dict[str, str]:
    hashes = {SEEN_IMAGES_KEY: model.seen.images, SEEN_PEOPLE_KEY: model.seen.people}
    encoded = {key: base64.b64encode(np.array(sorted(values), "<i8").tobytes()) for key, values in hashes.items()}
    return {HEADER_KEY: model.header.model_dump_json()} | {key: text.decode() for key, text in encoded.items()}


def read_exported_model(path: Path, hardware: Hardware) -> Model:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if hardware.device.type != "cpu":
        raise InputError(f"{path}: reidmix runs an export on the CPU only; on {hardware.device}, use its model file")
    is_onnx = path.suffix.lower() == ".onnx"
    import_runtime("onnxruntime" if is_onnx else "openvino")
    try:
        run, dim, metadata = open_onnx(path) if is_onnx else open_openvino(path, hardware)
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise InputError(f"{path}: damaged, or not a model ({str(error).strip().splitlines()[-1]})") from error
    if not {HEADER_KEY, SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY} <= metadata.keys():
        raise InputError(f"{path}: has no reidmix metadata; it was not written by `reidmix export`")
    header = parse_header(path, metadata[HEADER_KEY])
    hashes = (
        np.frombuffer(base64.b64decode(metadata[key]), "<i8").tolist() for key in (SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY)
    )
    has_stored_relevance = getattr(header.config, "relevance", "") == "stored"
    return Model(
        header, ExportedNetwork(run, dim, "stored" if has_stored_relevance else ""), SeenHashes(*map(frozenset, hashes))
    )


def open_onnx(path: Path) -> tuple[RunFn, int, Mapping[str, str]]:
    runtime = import_runtime("onnxruntime")
    content = path.read_bytes()  # the file may be replaced before a worker thread builds its session

    @cache_per_thread_count
    def get_session(thread_count: int) -> Any:
        (options := runtime.SessionOptions()).intra_op_num_threads = thread_count
        return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    input_name = get_session().get_inputs()[0].name

    def run(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
        return get_session().run(None, {input_name: pixels})[0]

    return run, get_session().get_outputs()[0].shape[-1], get_session().get_modelmeta().custom_metadata_map


def open_openvino(path: Path, hardware: Hardware) -> tuple[RunFn, int, Mapping[str, str]]:
    run = ThreadAwareGraph(graph := get_openvino_core().read_model(path), hardware.precision)
    keys = (key for key in (HEADER_KEY, SEEN_IMAGES_KEY, SEEN_PEOPLE_KEY) if graph.has_rt_info(key))
    dim = run.get_compiled_graph().model.output().partial_shape[-1].get_length()
    return run, dim, {key: graph.get_rt_info(key).astype(str) for key in keys}
