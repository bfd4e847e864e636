"""Writing a model as an ONNX or OpenVINO graph: RGB in 0..1, (batch, 3, height, width) in, unit vectors out."""

import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reidmix.errors import InputError
from reidmix.models.backbones.vit import ImageTower
from reidmix.models.exported import INPUT_NAME, OUTPUT_NAME, build_metadata
from reidmix.models.model_file import Model
from reidmix.progress import suppress_logger
from reidmix.runtime.engines import get_openvino_core, import_runtime

OPSET = 20
MAX_WEIGHT_BYTES = 2**31 - 2**26  # protobuf's limit is 2 GB


class _Embedder(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.embed = model.network.build_embed_fn()

    def forward(self, images: Tensor) -> Tensor:
        return self.embed(images)


def write_graph(model: Model, path: Path, calibration_batches: Sequence[Tensor] = ()) -> None:
    """Write `model` in the format that the suffix of `path` selects. With `calibration_batches`, quantize to int8."""
    network, is_onnx = model.network, path.suffix.lower() == ".onnx"
    weight_bytes = sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise InputError(
            f"the model has {weight_bytes >> 20:,} MB of weights; the export limit is {MAX_WEIGHT_BYTES >> 20:,}"
        )
    import_runtime("onnxscript")
    # The exporter and the quantizer emit internal diagnostics, partly on stdout.
    with suppress_logger("torch.onnx"), warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
        graph = _trace_to_onnx(model)
        if not is_onnx:
            graph = get_openvino_core().read_model(graph.SerializeToString())
        if calibration_batches:
            is_transformer = any(isinstance(module, ImageTower) for module in network.modules())
            graph = _quantize_graph(graph, calibration_batches, is_transformer)
    if is_onnx:
        import_runtime("onnx").helper.set_model_props(graph, build_metadata(model))
        path.write_bytes(graph.SerializeToString())
        return
    for key, value in build_metadata(model).items():
        graph.set_rt_info(value, key)
    import_runtime("openvino").save_model(graph, path, compress_to_fp16=False)


def _trace_to_onnx(model: Model) -> Any:
    with torch.no_grad():
        program = torch.onnx.export(
            _Embedder(model).eval(),
            (torch.zeros(2, 3, *model.header.size),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for proto in (graph.graph, *graph.graph.node, *graph.graph.value_info, *graph.graph.input, *graph.graph.output):
        del proto.metadata_props[:]  # stack traces, which contain local paths
    return graph


def _quantize_graph(graph: Any, calibration_batches: Sequence[Tensor], is_transformer: bool) -> Any:
    """Quantize `graph` to int8, except for the L2 normalisation and depthwise convolutions, which lose the most
    accuracy in int8 and save no time.
    """
    nncf = import_runtime("nncf")  # resets its log level on import
    if hasattr(graph, "get_ops"):
        excluded_types = ("GroupConvolution", "ReduceL2", "Divide")
        excluded_names = [op.get_friendly_name() for op in graph.get_ops() if op.get_type_name() in excluded_types]
    else:
        excluded_names = [op.name for op in graph.graph.node if op.op_type in ("ReduceL2", "Div")]
        excluded_names += [
            op.name for op in graph.graph.node if any(a.name == "group" and a.i > 1 for a in op.attribute)
        ]
    with suppress_logger("nncf"):
        return nncf.quantize(
            graph,
            nncf.Dataset([{INPUT_NAME: pixels.contiguous().numpy()} for pixels in calibration_batches]),
            subset_size=len(calibration_batches),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            preset=nncf.QuantizationPreset.MIXED,
            ignored_scope=nncf.IgnoredScope(names=excluded_names),
        )
