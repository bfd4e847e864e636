"""The student of knowledge distillation: a small CNN with stripe pooling and a linear head."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reidmix.models.backbones.cnn import Cnn
from reidmix.models.configs import StudentConfig
from reidmix.models.network import InferenceFn, Network, NetworkOutput
from reidmix.runtime.device import Hardware, average_pool
from reidmix.runtime.openvino_graph import compile_cnn


class Student(Network):
    def __init__(self, config: StudentConfig, pretrained: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.dim = config, config.dim
        self.backbone = Cnn(config.backbone, 2, pretrained, dtype, config.stage)
        pooled_width = self.backbone.width * config.stripes
        self.head = nn.Sequential(nn.BatchNorm1d(pooled_width), nn.Linear(pooled_width, config.dim))

    def extract_features(self, pixels: Tensor) -> Tensor:
        return self.pool_stripes(self.backbone(pixels))

    def pool_stripes(self, feature_maps: Tensor) -> Tensor:
        return average_pool(feature_maps, (self.config.stripes, 1)).flatten(1)

    @torch.no_grad()
    def apply_whitening(self, matrix: Tensor) -> None:
        """Fold `matrix` into the linear head, so that whitening adds no inference time."""
        for parameter in self.head[1].parameters():
            parameter.copy_(matrix.to(parameter.device) @ parameter)

    def build_inference_fn(self) -> InferenceFn:
        return _add_l2_normalization(self.build_feature_fn())

    def build_fastest_inference_fn(self, size: tuple[int, int], hardware: Hardware) -> InferenceFn:
        feature_fn = self.build_feature_fn()
        return _add_l2_normalization(compile_cnn(feature_fn, size, hardware) or feature_fn)

    def build_feature_fn(self) -> Callable[[Tensor], Tensor]:
        """Return a function from pixels to unnormalised embeddings, with a frozen copy of the weights."""
        backbone, head = self.backbone.copy_for_inference(), copy.deepcopy(self.head).eval()
        return lambda pixels: head(self.pool_stripes(backbone(pixels)))


def _add_l2_normalization(feature_fn: Callable[[Tensor], Tensor]) -> InferenceFn:
    def infer(pixels: Tensor) -> NetworkOutput:
        embeddings = F.normalize(feature_fn(pixels))
        return NetworkOutput(embeddings, embeddings[:, :0, None])

    return infer
