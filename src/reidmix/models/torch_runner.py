"""Running any model through torch, and on a GPU as CUDA graphs."""

import torch
from torch import Tensor

from reidmix.matching.similarity import FloatArray
from reidmix.media.tensors import Pixels, pixels_to_tensor, to_unit_range
from reidmix.models.model_file import Model
from reidmix.models.network import NetworkOutput
from reidmix.models.runner import Runner
from reidmix.runtime.cuda_graph import CudaGraphRunner
from reidmix.runtime.device import Hardware


class TorchRunner(Runner):
    def __init__(self, model: Model, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        self.header, self.dim = model.header, model.network.dim
        self.on_cpu, self.decoder_count = hardware.device.type == "cpu", hardware.num_workers
        self._inference_fn = model.network.build_fastest_inference_fn(model.header.size, hardware)
        self._cuda_graphs = CudaGraphRunner[NetworkOutput](hardware.device) if hardware.uses_cuda_graphs else None

    def __call__(self, pixels: Pixels, mix: bool) -> tuple[FloatArray, FloatArray]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # as in a worker thread, which has no autocast
            features, relevance = self._run_network(to_unit_range(pixels_to_tensor(pixels), self.hardware.device))
            if mix:
                features = self.model.network.mix_features(features)
            return features.cpu().numpy(), relevance.cpu().numpy()

    def _run_network(self, pixels: Tensor) -> NetworkOutput:
        if not self._cuda_graphs:
            with torch.inference_mode():
                return self._inference_fn(pixels)
        batch_size = len(pixels)
        # Pad the batch to 1, 2, 3, 4, 6, 8, 12, … images, which limits the number of graphs.
        padding = -batch_size % (1 << max(0, batch_size.bit_length() - 2))
        padded = torch.cat([pixels, pixels[:padding]]) if padding else pixels
        return NetworkOutput(*(output[:batch_size] for output in self._cuda_graphs(self._inference_fn, padded)))

    def get_torch_model(self) -> tuple[Model, Hardware]:
        return self.model, self.hardware
