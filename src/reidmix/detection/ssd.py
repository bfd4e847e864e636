"""Single-shot detectors of the Open Model Zoo, on OpenVINO."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.detections import MIN_DETECTION_SCORE, Detections
from reidmix.detection.detectors import Detector, NetworkDetector
from reidmix.detection.mosaic import Network
from reidmix.errors import InputError
from reidmix.media.frames import Frame
from reidmix.runtime.cpu_workers import get_thread_count, parallel_map
from reidmix.runtime.engines import CompiledGraph, get_openvino_core, import_runtime

INTEL_MODEL_NAME = "person-detection-0202"  # fully convolutional, so its input may have any size
SAMPLING_RATE = 4
_MAX_BOXES_PER_INPUT = 1000  # the file's limit of 200 would truncate a crowd
_INTEL_BOX_MARGINS = np.array([0.035, 0.012])  # of the width and the height: its boxes cut off hands and feet
_MIN_REGION_INPUT_SIDE = 160  # a smaller input cannot hold a person's close-up


class SsdNetwork(Network):
    """The graph's input is BGR in 0..255. Its output rows are image id, label, score and xyxy in 0..1."""

    person_height = 96

    def __init__(self, path: Path, precision: str) -> None:
        core, openvino = get_openvino_core(), import_runtime("openvino")
        try:
            graph = core.read_model(path)
            _, channels, height, width = graph.input().shape
            if channels != 3 or graph.output().partial_shape[-1] != 7:
                raise ValueError("expected an input of (1, 3, height, width) and output rows of 7 values")
            self.widths, self.heights, self._box_margins = [width], [height], np.zeros(2)
            if path.stem == INTEL_MODEL_NAME:
                self.widths, self.heights = (128, 256, 384, 512, 672, 832), (144, 176, 224, 288, 368, 480)
                self._box_margins = _INTEL_BOX_MARGINS
                for node in graph.get_ops():
                    if node.get_type_name() == "DetectionOutput":
                        node.set_attribute("confidence_threshold", MIN_DETECTION_SCORE)
                        node.set_attribute("top_k", _MAX_BOXES_PER_INPUT)
                        node.set_attribute("keep_top_k", [_MAX_BOXES_PER_INPUT])
                graph.reshape([1, 3, -1, -1])
            preprocessor = openvino.preprocess.PrePostProcessor(graph)
            preprocessor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
            preprocessor.input().preprocess().convert_element_type(openvino.Type.f32).reverse_channels()
            preprocessor.input().model().set_layout(openvino.Layout("NCHW"))
            self._model = CompiledGraph(preprocessor.build(), precision, get_thread_count())
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{path}: unsupported detector, or its .bin is truncated ({cause})") from error

    def detect_images(self, images: Iterable[NDArray[np.uint8]]) -> list[Detections]:
        return list(parallel_map(self._detect_image, images, get_thread_count()))

    def _detect_image(self, image: NDArray[np.uint8]) -> Detections:
        rows = self._model(np.ascontiguousarray(image)[None]).reshape(-1, 7)
        rows = rows[np.logical_and.accumulate(rows[:, 0] >= 0) & (rows[:, 1] == 0)]
        height, width = image.shape[:2]
        boxes = rows[:, 3:] * ([width, height] * 2)
        margins = (boxes[:, 2:] - boxes[:, :2]) * self._box_margins
        return Detections.from_raw(boxes + np.hstack([-margins, margins]), rows[:, 2], width, height)


class _WholeFrameDetector(Detector):
    def __init__(self, name: str, network: Network) -> None:
        self.name, self._network = name, network

    def __call__(self, frame: Frame) -> Detections:
        width, height = self._network.max_size
        ((boxes, scores),) = self._network.detect_images([frame.to_scaled_array(width, height, "rgb24")])
        return Detections(boxes * ([frame.width / width, frame.height / height] * 2), scores)


def load_ssd_detector(path: Path, precision: str) -> Detector:
    network = SsdNetwork(path, precision)
    if min(network.max_size) < _MIN_REGION_INPUT_SIDE:
        return _WholeFrameDetector(path.stem, network)
    return NetworkDetector(path.stem, network, SAMPLING_RATE)
