"""Any timm CNN as a pooled backbone."""

import copy
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from reidmix.errors import InputError, format_truncated_list
from reidmix.models.backbones import hub
from reidmix.progress import suppress_logger
from reidmix.runtime.device import should_use_matmul

BatchNormBase = nn.modules.batchnorm._BatchNorm


class Cnn(nn.Module):
    """RGB in 0..1 -> pooled features (B, width) in fp32. Weights stay in fp32; `dtype` is what convolutions use."""

    def __init__(self, name: str, last_stride: int, pretrained: bool, dtype: torch.dtype, stage: int = 0) -> None:
        """If `stage` is not 0, truncate the network after that stage and output its feature map (B, width, H, W)."""
        hub.disable_telemetry()  # timm imports the Hub client, which reads the variable once
        import timm  # slow to import

        super().__init__()
        self.dtype, self.stage = dtype, stage
        self.pooling: nn.Module = nn.Identity()  # before timm's head, which averages
        name = name.removeprefix("timm/")
        try:
            config = timm.get_pretrained_cfg(name, allow_unregistered=False)
        except RuntimeError as error:
            similar_names = timm.list_models(f"{name.partition('.')[0]}*", pretrained=True)
            hint = f"; try {format_truncated_list(similar_names)}" if similar_names else ""
            raise InputError(f"backbone {name}: not a timm model{hint}") from error
        if pretrained and not config.hf_hub_id:
            raise InputError(f"backbone {name}: timm has no weights for it; set model.pretrained=false")
        overlay = (
            {"file": str(hub.resolve_backbone_file(config.hf_hub_id, "model.safetensors"))} if pretrained else None
        )
        if overlay:
            with hub.open_tensors(Path(overlay["file"])):  # reports a truncated file by path, unlike timm
                pass
        output_options = {"features_only": True, "out_indices": (stage,)} if stage else {"num_classes": 0}
        self.mean = nn.Buffer(torch.tensor(config.mean).view(1, 3, 1, 1))
        self.deviation = nn.Buffer(torch.tensor(config.std).view(1, 3, 1, 1))
        try:
            with suppress_logger("timm"):  # it warns about the unused classifier weights
                self.net = timm.create_model(name, pretrained, pretrained_cfg_overlay=overlay, **output_options).eval()
            with torch.no_grad():
                self.width: int = self._apply_last_stride(last_stride)
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            options_text = f"last_stride={last_stride}" + (f", stage={stage}" if stage else "")
            raise InputError(f"backbone {name}: not a CNN that supports {options_text} ({error})") from error
        self.net.to(memory_format=torch.channels_last)
        for layer in self.net.modules():
            if _Pointwise.can_replace(layer):
                layer.__class__ = _Pointwise
            elif _Depthwise.can_replace(layer):
                layer.__class__ = _Depthwise

    def _apply_last_stride(self, last_stride: int) -> int:
        """Return the output width for a dummy image. If `last_stride` is 1, first remove the last downsampling."""
        pixels, input_heights = torch.zeros(1, 3, 128, 64), {}
        strided_names = {
            module: name for name, module in self.net.named_modules() if getattr(module, "stride", 1) in (2, (2, 2))
        }
        strided_layers = [
            module for module in strided_names if isinstance(module, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d)
        ]
        hooks = [
            module.register_forward_pre_hook(lambda module, inputs: input_heights.update({module: inputs[0].shape[2]}))
            for module in strided_layers
        ]
        self.net(pixels)
        for hook in hooks:
            hook.remove()
        min_height = min(input_heights.values(), default=0)
        for module in [module for module, height in input_heights.items() if last_stride == 1 and height == min_height]:
            if isinstance(module, nn.AvgPool2d) and module.kernel_size in (2, (2, 2)):  # a ResNet-D shortcut
                self.net.set_submodule(strided_names[module], nn.Identity())
            else:
                module.stride = (1, 1)
        return self._run_network(pixels).shape[1]

    def insert_instance_norms(self, stage_count: int) -> None:
        """Add instance normalisation after each of the first `stage_count` stages that follow the stem."""
        if not stage_count:
            return
        stages = [stage for stage in self.net.feature_info if stage["reduction"] > 2][:-1]
        if stage_count > len(stages):  # after the last stage it would make every pooled feature the same
            raise InputError(f"model.instance_norm = {stage_count}: this backbone allows at most {len(stages)}")
        for stage in stages[:stage_count]:
            norm = nn.InstanceNorm2d(stage["num_chs"], affine=True)
            self.net.set_submodule(stage["module"], nn.Sequential(self.net.get_submodule(stage["module"]), norm))

    def _run_network(self, x: Tensor) -> Tensor:
        feature_maps = self.net(x)[0] if self.stage else self.net.forward_features(x)
        if feature_maps.requires_grad and feature_maps.ndim == 4 and not torch.compiler.is_compiling():
            # The pooling gradient is not channels-last, which would slow the backward pass of all earlier layers.
            feature_maps.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        return feature_maps if self.stage else self.net.forward_head(self.pooling(feature_maps))

    def forward(self, pixels: Tensor) -> Tensor:
        x = ((pixels - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self._run_network(x).to(self.mean.dtype)

    @torch.inference_mode(False)
    @torch.no_grad()
    def copy_for_inference(self) -> Self:
        """Return a copy with each batch norm folded into the preceding convolution, and weights cast to `dtype`."""
        fused = copy.deepcopy(self).eval()
        for convolution_name, norm_name in fused._find_conv_norm_pairs():
            layers: list[Any] = [fused.get_submodule(name) for name in (convolution_name, norm_name)]
            fused.set_submodule(convolution_name, fuse_conv_bn_eval(*layers))
            # timm fuses a norm and its activation
            fused.set_submodule(norm_name, getattr(layers[1], "act", nn.Identity()))
        for layer in fused.modules():
            if isinstance(layer, nn.Conv2d) and self.dtype == torch.bfloat16:
                layer.to(self.dtype)
        return fused.to(memory_format=torch.channels_last)

    def _find_conv_norm_pairs(self) -> list[tuple[str, str]]:
        """Return the (convolution, batch norm) name pairs in which the norm is the convolution's only consumer.

        They are read from the autograd graph of a dummy image. `torch.fx` would patch every module of the process.
        """
        conv_outputs: dict[str, list[Any]] = defaultdict(list)  # convolution -> output node of each call
        norm_inputs: dict[str, list[Any]] = defaultdict(list)  # batch norm -> input node of each call
        with ExitStack() as hooks, torch.enable_grad():
            for name, layer in self.named_modules():
                if type(layer) in (nn.Conv2d, _Pointwise, _Depthwise):
                    hook = layer.register_forward_hook(
                        lambda _, x, y, nodes=conv_outputs[name]: nodes.append(y.grad_fn)
                    )
                elif _is_batch_norm(type(layer)):
                    hook = layer.register_forward_pre_hook(
                        lambda _, x, nodes=norm_inputs[name]: nodes.append(x[0].grad_fn)
                    )
                else:
                    continue
                hooks.callback(hook.remove)
            output = self._run_network(self.mean.new_zeros(1, 3, 128, 64, requires_grad=True))
        consumer_counts = _count_consumers(output.grad_fn)
        norm_by_node = {nodes[0]: name for name, nodes in norm_inputs.items() if len(nodes) == 1}
        return [
            (name, norm_by_node[nodes[0]])
            for name, nodes in conv_outputs.items()
            if len(nodes) == 1 and nodes[0] in norm_by_node and consumer_counts[nodes[0]] == 1
        ]


class GemPooling(nn.Module):
    """Generalised-mean pooling (Radenović et al., 2018), in fp32 or better: (B, C, H, W) -> (B, C, 1, 1)."""

    def __init__(self) -> None:
        super().__init__()
        self.exponent = nn.Parameter(torch.tensor([3.0]))

    def forward(self, feature_maps: Tensor) -> Tensor:
        powers = feature_maps.to(self.exponent.dtype).clamp(min=1e-6).pow(self.exponent)
        return powers.mean((2, 3), keepdim=True).pow(1 / self.exponent)


def _count_consumers(output: Any) -> Counter[Any]:
    """Count the operations that consume each node of the autograd graph that ends at `output`."""
    consumer_counts, unvisited = Counter([output]), [output]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            consumer_counts[node] += 1
            if node is not None and consumer_counts[node] == 1:
                unvisited.append(node)
    return consumer_counts


class _Pointwise(nn.Conv2d):
    """A 1×1 convolution that runs as a matrix product where that is faster."""

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        is_dense_unpadded = type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding == (0, 0)
        return is_dense_unpadded and layer.kernel_size == layer.stride == (1, 1)

    def forward(self, input: Tensor) -> Tensor:
        if not should_use_matmul(input):
            return super().forward(input)
        return F.linear(input.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class _Depthwise(nn.Conv2d):
    """A strided or large-kernel depthwise convolution. On a CPU it trains in fp32, because oneDNN has no fast bf16
    backward kernel: the fallback takes three quarters of a MobileNet's training step.
    """

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        is_depthwise = type(layer) is nn.Conv2d and layer.groups == layer.in_channels > 1
        return is_depthwise and (layer.stride, layer.kernel_size) != ((1, 1), (3, 3))

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and input.dtype == torch.bfloat16):
            return super().forward(input)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float()).to(input.dtype)


def _is_batch_norm(layer_type: type | None) -> bool:
    from timm.layers import BatchNormAct2d

    return layer_type in (nn.BatchNorm2d, BatchNormAct2d)
