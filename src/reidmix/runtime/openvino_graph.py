"""Running a small CNN on OpenVINO, which takes a third of torch's time on a CPU, without an export.

One forward pass is traced, and each torch function in it is converted to OpenVINO operations. For the bundled `fast`
model this takes 0.6 s of CPU time. The alternatives, measured with OpenVINO 2026.5 and torch 2.16 on one core:

- `openvino.convert_model` on the module fails, because it needs `torch.jit.trace`, which torch has removed.
- On a `torch.export` program it fails to convert the convolutions. After `run_decompositions` the outputs match, but
  conversion takes 10 s and inference is 10% slower.
- An ONNX export matches in outputs and inference speed, but takes 12 s.

torch's exporters also patch global state, which affects every thread of the process while they run.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from reidmix.progress import log
from reidmix.runtime.device import Hardware
from reidmix.runtime.engines import ThreadAwareGraph, check_outputs_match, import_runtime

OpConverter = Callable[..., Any]
_ACTIVATION_HEADROOM = 1.5


class _GraphTracer(TorchFunctionMode):
    def __init__(self, converters: Mapping[str, OpConverter]) -> None:
        super().__init__()
        self.converters = converters
        # id(tensor) -> (tensor, node). The reference to the tensor prevents reuse of its id.
        self.nodes: dict[int, tuple[Tensor, Any]] = {}
        self.last_result = torch.empty(0)  # of the function that is being converted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        result = func(*args, **arguments[1])
        if isinstance(result, Tensor) and any(id(leaf) in self.nodes for leaf in tree_leaves(arguments)):
            if (name := func.__name__.strip("_")) not in self.converters:
                raise NotImplementedError(name)
            self.last_result = result
            positional, keywords = tree_map(self._to_graph_input, arguments)
            self.nodes[id(result)] = result, self.converters[name](*positional, **keywords)
        return result

    def trace_function(
        self, function: Callable[[Tensor], Tensor], example: Tensor, parameter: Any, input_node: Any
    ) -> tuple[Any, Tensor] | None:
        """Return the graph and `function(example)`, or None if an operation is unsupported."""
        self.nodes[id(example)] = example, input_node
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), self:
                expected = function(example)
            return import_runtime("openvino").Model([self.nodes[id(expected)][1]], [parameter]), expected
        except (NotImplementedError, TypeError, RuntimeError) as error:
            log.debug("OpenVINO conversion failed, falling back to torch: %r", error)
            return None

    def _to_graph_input(self, value: Any) -> Any:
        if id(value) in self.nodes:
            return self.nodes[id(value)][1]
        return value.detach().float().numpy().copy() if isinstance(value, Tensor) else value


def _build_converters(ops: Any) -> dict[str, OpConverter]:
    def conv2d(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
        if groups == 1:
            x = ops.convolution(x, weight, stride, padding, padding, dilation)
        else:
            x = ops.group_convolution(
                x, weight.reshape(groups, -1, *weight.shape[1:]), stride, padding, padding, dilation
            )
        return x if bias is None else ops.add(x, bias.reshape(1, -1, 1, 1))

    def batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float, **_: Any) -> Any:
        return ops.batch_norm_inference(x, weight, bias, mean, variance, eps)

    def max_pool2d(x: Any, kernel_size: int, stride: int, padding: int, **_: Any) -> Any:
        return ops.max_pool(x, [stride] * 2, [1, 1], [padding] * 2, [padding] * 2, [kernel_size] * 2).output(0)

    def avg_pool2d(
        x: Any, kernel: int, stride: int, padding: int, ceil_mode: bool, count_include_pad: bool, _: Any
    ) -> Any:
        return ops.avg_pool(x, [stride] * 2, [padding] * 2, [padding] * 2, [kernel] * 2, not count_include_pad)

    def adaptive_avg_pool2d(x: Any, size: tuple[int, int]) -> Any:
        """Use AvgPool where `size` divides the input size, because AdaptiveAvgPool has no fast kernel."""
        sides = [x.get_output_partial_shape(0)[axis].get_length() for axis in (2, 3)]
        if any(side % output_side for side, output_side in zip(sides, size, strict=True)):
            return ops.adaptive_avg_pool(x, np.array(size))
        kernel = [side // output_side for side, output_side in zip(sides, size, strict=True)]
        return ops.avg_pool(x, kernel, [0, 0], [0, 0], kernel, True)

    def identity(x: Any, *_: Any, **__: Any) -> Any:
        return x

    activations = {"relu": ops.relu, "hardswish": ops.hswish, "hardsigmoid": ops.hsigmoid}
    activations |= {"sigmoid": ops.sigmoid, "silu": ops.swish}
    return {name: lambda x, *_, op=op, **__: op(x) for name, op in activations.items()} | {
        "conv2d": conv2d,
        "batch_norm": batch_norm,
        "max_pool2d": max_pool2d,
        "avg_pool2d": avg_pool2d,
        "linear": lambda x, weight, bias: ops.add(ops.matmul(x, weight, False, True), bias),
        "adaptive_avg_pool2d": adaptive_avg_pool2d,
        "mean": lambda x, axes, keepdim=False: ops.reduce_mean(x, np.array(axes), keepdim),
        "flatten": lambda x, _: ops.reshape(x, [0, -1], True),
        "add": ops.add,
        "sub": ops.subtract,
        "mul": ops.multiply,
        "div": ops.divide,
        "contiguous": identity,
        "to": identity,
    }


def convert_to_openvino(function: Callable[[Tensor], Tensor], example: Tensor) -> tuple[Any, Tensor] | None:
    """Convert `function` of RGB (B, 3, H, W) to a graph with input (B, H, W, 3). Return it and `function(example)`.

    Return None if `function` uses an unsupported operation.
    """
    ops = import_runtime("openvino.opset13")
    images, tracer = ops.parameter([-1, *example.shape[2:], 3], np.float32), _GraphTracer(_build_converters(ops))
    return tracer.trace_function(function, example, images, ops.transpose(images, [0, 3, 1, 2]))


def convert_to_int8(function: Callable[[Tensor], Tensor], calibration: Tensor) -> Any | None:
    """Convert a ReLU network to an int8 graph with input (1, 3, H, W) of any size. Return None if that fails.

    Each activation's range is a multiple of its maximum on `calibration`. Weights span half their range, because AVX2's
    multiply-add would saturate.
    """
    ops = import_runtime("openvino.opset13")
    images, converters = ops.parameter([1, 3, -1, -1], np.float32), _build_converters(ops)
    convolve = converters["conv2d"]

    def quantize_node(x: Any, low: Any, high: Any, level_count: int) -> Any:
        bounds = np.float32(low), np.float32(high)
        return ops.fake_quantize(x, *bounds, *bounds, level_count)

    def convolve_int8(x: Any, weight: Any, *arguments: Any) -> Any:
        bounds = 2 * np.abs(weight).max((1, 2, 3), keepdims=True).clip(1e-8)
        return convolve(x, weight if weight.shape[1] <= 3 else quantize_node(weight, -bounds, bounds, 255), *arguments)

    def quantize_relu(x: Any, *_: Any, **__: Any) -> Any:
        return quantize_node(ops.relu(x), 0, max(1e-3, _ACTIVATION_HEADROOM * float(tracer.last_result.max())), 256)

    tracer = _GraphTracer(converters | {"conv2d": convolve_int8, "relu": quantize_relu})
    traced = tracer.trace_function(function, calibration, images, images)
    return traced and traced[0]


def compile_cnn(
    function: Callable[[Tensor], Tensor], size: tuple[int, int], hardware: Hardware
) -> Callable[[Tensor], Tensor] | None:
    """Compile `function` with OpenVINO. Return None on a GPU, if conversion fails, or if the outputs differ."""
    example = torch.rand(2, 3, *size, generator=torch.Generator())
    if hardware.device.type != "cpu" or not (converted := convert_to_openvino(function, example)):
        return None
    compiled = ThreadAwareGraph(converted[0], hardware.precision)

    def run(pixels: Tensor) -> Tensor:
        return torch.from_numpy(compiled(pixels.permute(0, 2, 3, 1).contiguous().numpy()))

    return run if check_outputs_match(run(example).numpy(), converted[1].numpy(), hardware.precision) else None
