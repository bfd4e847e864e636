"""Object detectors of the transformers library, from the Hugging Face Hub or a directory."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from reidmix.detection.detections import MIN_DETECTION_SCORE, Detections
from reidmix.detection.detectors import Detector
from reidmix.detection.mosaic import Network
from reidmix.detection.overview import OverviewDetector
from reidmix.errors import InputError, format_truncated_list
from reidmix.media.box_files import PERSON_CLASS_PATTERN
from reidmix.models.backbones import hub
from reidmix.progress import suppress_logger
from reidmix.runtime.batching import RequestBatcher
from reidmix.runtime.cpu_workers import get_thread_count, parallel_map
from reidmix.runtime.device_config import DeviceConfig
from reidmix.runtime.engines import ThreadAwareGraph
from reidmix.runtime.openvino_graph import convert_to_int8

CPU_SAMPLING_RATE, GPU_SAMPLING_RATE = 2, 10
MAX_GPU_BATCH_SIZE = 16
_GPU_INPUT_SIZE = (832, 640)  # one size, so that any inputs can share a batch
_CPU_WIDTHS, _CPU_HEIGHTS = (256, 384, 512, 640, 864), (192, 256, 352, 480)
_DETR_SCORE_EXPONENT = 3  # its softmax saturates: most boxes below 0.8 are wrong
_REQUIRED_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


class TransformerNetwork(Network):
    """Remote code is never executed."""

    person_height = 64

    def __init__(self, name: str, device_config: DeviceConfig) -> None:
        hardware = device_config.resolve_hardware()
        self.device, self._use_bf16 = hardware.device, hardware.precision == "bf16" and hardware.device.type == "cuda"
        self._processor, model = _load_model(name)
        self._model = model.to(self.device).eval()
        labels = model.config.id2label
        self._person_class_ids = [index for index, label in labels.items() if PERSON_CLASS_PATTERN.fullmatch(label)]
        if not self._person_class_ids:
            raise InputError(f"detector {name}: has no person class, only {format_truncated_list([*labels.values()])}")
        is_detr, size = model.config.model_type == "detr", self._processor.size
        self._score_exponent = _DETR_SCORE_EXPONENT if is_detr else 1
        if size.get("height"):
            self.widths, self.heights = [size["width"]], [size["height"]]
        elif self.device.type == "cpu":
            self.widths, self.heights = _CPU_WIDTHS, _CPU_HEIGHTS
        else:
            self.widths, self.heights = _GPU_INPUT_SIZE[:1], _GPU_INPUT_SIZE[1:]
        if is_detr and self.device.type == "cpu" and device_config.precision in ("auto", "int8"):
            _quantize_backbone(model.model.backbone, self._preprocess([_draw_calibration_image()])["pixel_values"])
        self._batcher = RequestBatcher(self._detect_batch, MAX_GPU_BATCH_SIZE)

    def detect_images(self, images: Iterable[NDArray[np.uint8]]) -> list[Detections]:
        if self.device.type != "cpu":
            return self._batcher(list(images))
        images = list(images)
        worker_count = get_thread_count() if len(images) > 1 else 1
        return list(parallel_map(lambda image: self._detect_batch([image])[0], images, worker_count))

    def _preprocess(self, images: Sequence[NDArray[np.uint8]]) -> Any:
        options = {"do_resize": False, "input_data_format": "channels_last", "return_tensors": "pt"}
        return self._processor(list(images), **options).to(self.device)

    def _detect_batch(self, images: Sequence[NDArray[np.uint8]]) -> list[Detections]:
        """`images` have one size."""
        height, width = images[0].shape[:2]
        with torch.inference_mode():
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self._use_bf16):
                output = self._model(**self._preprocess(images))
            output.logits, output.pred_boxes = output.logits.float().cpu(), output.pred_boxes.float().cpu()
            predictions = self._processor.post_process_object_detection(
                output, MIN_DETECTION_SCORE, [(height, width)] * len(images)
            )
        results = []
        for prediction in predictions:
            boxes, scores, labels = (prediction[key].numpy() for key in ("boxes", "scores", "labels"))
            scores = scores**self._score_exponent * np.isin(labels, self._person_class_ids)
            results.append(Detections.from_raw(boxes, scores, width, height))
        return results


def _load_model(name: str) -> tuple[Any, Any]:
    hub.disable_telemetry()
    import transformers  # slow to import

    auto_classes: Any = (transformers.AutoImageProcessor, transformers.AutoModelForObjectDetection)
    is_cached = all(hub.is_cached(name, filename) for filename in _REQUIRED_FILES)
    options = {"trust_remote_code": False, "local_files_only": is_cached, "revision": hub.REVISIONS.get(name, "main")}
    try:
        with suppress_logger("transformers"):
            processor = auto_classes[0].from_pretrained(name, **options)
            return processor, auto_classes[1].from_pretrained(name, dtype=torch.float32, use_kernels=False, **options)
    except Exception as error:  # Hub errors and HTTP client errors have no common base class
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"detector {name}: not a file, a directory, or an object detector on the Hub ({cause})"
        ) from error


def _quantize_backbone(backbone: Any, calibration: torch.Tensor) -> None:
    """Run DETR's convolutional backbone in int8 on OpenVINO, if it can be converted. Inputs must have no padding."""

    def create_mask(tensor: torch.Tensor) -> torch.Tensor:
        return torch.ones(1, *tensor.shape[2:], dtype=torch.bool)

    def run_graph(pixel_values: torch.Tensor, _: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(features := torch.from_numpy(compiled(pixel_values.contiguous().numpy())), create_mask(features))]

    if graph := convert_to_int8(lambda pixels: backbone(pixels, create_mask(calibration))[-1][0], calibration):
        compiled, backbone.forward = ThreadAwareGraph(graph, "fp32"), run_graph


def _draw_calibration_image(side: int = 256) -> NDArray[np.uint8]:
    """Return noise with edges at every scale, which excites a network about as much as a photo does."""
    rng, pixels = np.random.default_rng(0), np.full((side, side, 3), 115.0)
    for count in (4, 8, 16, 32, 64, 128):
        blocks = rng.laplace(0, 18, (count, count, 1)) + rng.normal(0, 9, (count, count, 3))
        pixels += blocks.repeat(side // count, 0).repeat(side // count, 1)
    return pixels.clip(0, 255).astype(np.uint8)


def load_transformer_detector(name: str, device_config: DeviceConfig) -> Detector:
    network = TransformerNetwork(name, device_config)
    sampling_rate = CPU_SAMPLING_RATE if network.device.type == "cpu" else GPU_SAMPLING_RATE
    return OverviewDetector(Path(name).name if Path(name).is_dir() else name, network, sampling_rate)
