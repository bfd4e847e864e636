"""Stub detectors that need no download."""

import numpy as np
from scipy import ndimage

from reidmix.detection.detections import Detections
from reidmix.detection.detectors import Detector
from reidmix.detection.mosaic import Network
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.media.tracklets import compute_visibility
from reidmix.runtime.engines import import_runtime


class GroundTruthDetector(Detector):
    """Returns noisy `ground_truth` boxes (at 10 fps), except those with a visibility of 0.3 or less."""

    sampling_rate = 10

    def __init__(self, ground_truth, noise=0.02):
        self.ground_truth, self.noise, self.call_count = ground_truth, noise, 0

    def detect_frame(self, frame_number):
        boxes = xywh_to_xyxy(self.ground_truth[self.ground_truth["frame"] == frame_number]["box"])
        visibilities = compute_visibility(boxes)
        boxes += np.random.default_rng(frame_number).normal(0, self.noise, boxes.shape) * (boxes[:, 3:] - boxes[:, 1:2])
        return Detections(boxes[visibilities > 0.3], 0.95 * visibilities[visibilities > 0.3])

    def __call__(self, frame):
        self.call_count += 1
        return self.detect_frame(round(10 * frame.second) + 1)


def write_openvino_detector(path):
    """Write an OpenVINO detector that outputs a car, and one person whose score is the frame's mean red value."""
    openvino, ops = import_runtime("openvino"), import_runtime("openvino.opset13")
    image = ops.parameter([1, 3, 8, 8], np.float32)
    mean_red = ops.reduce_mean(ops.gather(image, 2, 1), [0, 1, 2])
    rows = np.float32(
        [[[[0, 0, 0, 0.25, 0.125, 0.5, 0.875], [0, 1, 1, 0, 0, 1, 1], [-1] + [0] * 6, [0, 0, 1, 0, 0, 1, 1]]]]
    )
    score_weights = np.zeros_like(rows)
    score_weights[0, 0, 0, 2] = 1 / 255
    openvino.save_model(openvino.Model([ops.add(ops.multiply(mean_red, score_weights), rows)], [image]), path, False)
    return path


class BlobNetwork(Network):
    """Finds red rectangles that are 24 to 420 input pixels tall. Like a real network, it is unsure of small ones."""

    widths, heights, person_height = (128, 256, 512, 832), (160, 256, 480), 100

    def __init__(self):
        self.pixel_count = 0

    def detect_images(self, images):
        images = list(images)
        self.pixel_count += sum(image.size // 3 for image in images)
        return [self._detect_image(image) for image in images]

    @staticmethod
    def _detect_image(image):
        areas = ndimage.find_objects(ndimage.label(image[..., 0] > image[..., 1].astype(int) + 100)[0])
        boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in areas], float).reshape(-1, 4)
        heights = boxes[:, 3] - boxes[:, 1]
        is_visible = (heights >= 24) & (heights <= 420)
        return Detections(boxes[is_visible], np.where(heights >= 70, 0.9, 0.2)[is_visible])


def draw_blobs(boxes, size, background=None):
    """Return an RGB frame of `size` (width, height) with a red rectangle for each of `boxes`."""
    pixels = np.full((size[1], size[0], 3), 200, np.uint8) if background is None else background.copy()
    for left, top, right, bottom in np.round(boxes).astype(int).clip(0):
        pixels[top:bottom, left:right] = 230, 20, 20
    return pixels
