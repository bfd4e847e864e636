"""Constant-velocity Kalman filters for boxes, with time in seconds. Noise scales with the box height."""

import numpy as np
from numpy.typing import NDArray

from reidmix.detection.camera_motion import CameraMotion
from reidmix.media.boxes import Boxes

# Standard deviations of centre x, centre y, width and height, in units of the box height.
MEASUREMENT_STD = np.array([0.039, 0.03, 0.066, 0.066])  # of a detection
ACCELERATION_STD = np.array([0.28, 0.082, 0.15, 0.06])  # of the velocity's random change in one second
INITIAL_VELOCITY_STD = np.array([0.7, 0.25, 0.5, 0.15])  # of a new track's velocity
IMPOSTOR_STD = np.array([3.0, 1.0, 0.3, 0.6])  # of the box of an unrelated person
PARALLAX_SHARE = 0.14  # of the shift that camera motion gives a box, by which that shift is uncertain
DEGREES_OF_FREEDOM = 4  # of Student's t: occlusion makes large errors common
VELOCITY_DECAY_SECONDS = 1.5  # time constant of the exponential velocity decay without detections

type Floats = NDArray[np.float64]


def xyxy_to_cxcywh(boxes: Boxes) -> Floats:
    return np.concatenate([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def cxcywh_to_xyxy(values: Floats) -> Boxes:
    half_sizes = values[..., 2:].clip(2) / 2
    return np.concatenate([values[..., :2] - half_sizes, values[..., :2] + half_sizes], -1)


class KalmanBoxFilters:
    """One filter for each box. Its four coordinates are independent."""

    def __init__(self) -> None:
        self.update_times = np.empty(0)
        # Position, velocity, position variance, cross-covariance and velocity variance: (5, filters, 4).
        self.states = np.empty((5, 0, 4))

    def add_filters(self, boxes: Boxes, timestamp: float) -> None:
        positions = xyxy_to_cxcywh(boxes)
        heights, zeros = positions[:, 3:], np.zeros_like(positions)
        states = [positions, zeros, (MEASUREMENT_STD * heights) ** 2, zeros, (INITIAL_VELOCITY_STD * heights) ** 2]
        self.states = np.concatenate([self.states, states], 1)
        self.update_times = np.r_[self.update_times, np.full(len(boxes), timestamp)]

    def keep_filters(self, indices: list[int]) -> None:
        self.states, self.update_times = self.states[:, indices], self.update_times[indices]

    def apply_camera_motion(self, motion: CameraMotion) -> None:
        old_centres = self.states[0, :, :2].copy()
        self.states[:2] *= motion.scale
        self.states[2:] *= motion.scale**2
        self.states[0, :, :2] += motion.x, motion.y
        self.states[2, :, :2] += (PARALLAX_SHARE * (self.states[0, :, :2] - old_centres)) ** 2

    def _predict_states(self, timestamp: float) -> Floats:
        position, velocity, position_variance, cross_covariance, velocity_variance = self.states
        elapsed = (timestamp - self.update_times)[:, None]
        effective_seconds = VELOCITY_DECAY_SECONDS * -np.expm1(-elapsed / VELOCITY_DECAY_SECONDS)
        process_noise = (ACCELERATION_STD * position[:, 3:]) ** 2
        return np.array(
            [
                position + effective_seconds * velocity,
                velocity * np.exp(np.minimum(0, (0.5 - elapsed) / VELOCITY_DECAY_SECONDS)),
                position_variance
                + 2 * effective_seconds * cross_covariance
                + effective_seconds**2 * (velocity_variance + process_noise * elapsed / 3),
                cross_covariance + effective_seconds * velocity_variance + process_noise * effective_seconds**2 / 2,
                velocity_variance + process_noise * effective_seconds,
            ]
        )

    def predict_boxes(self, timestamp: float) -> Boxes:
        return cxcywh_to_xyxy(self._predict_states(timestamp)[0])

    def score_boxes(self, boxes: Boxes, timestamp: float) -> Floats:
        """Return the log-likelihood ratio of each box under each filter against an impostor: (filters, boxes)."""
        position, _, variance, _, _ = self._predict_states(timestamp)[:, :, None]
        heights = self.states[0, :, None, 3:]
        deviations = np.sqrt(variance + (MEASUREMENT_STD * heights) ** 2)
        return compute_log_likelihood_ratios(xyxy_to_cxcywh(boxes) - position, deviations, IMPOSTOR_STD * heights)

    def update_filters(self, indices: list[int], boxes: Boxes, scores: Floats, timestamp: float) -> None:
        """Correct the filters at `indices` with `boxes`. The measurement variances are divided by `scores`."""
        position, velocity, variance, cross_covariance, velocity_variance = self._predict_states(timestamp)[:, indices]
        innovation_variance = variance + (MEASUREMENT_STD * self.states[0, indices, 3:]) ** 2 / scores[:, None]
        scaled_innovation = (xyxy_to_cxcywh(boxes) - position) / innovation_variance
        self.states[:, indices] = [
            (position + variance * scaled_innovation).clip([-np.inf, -np.inf, 2, 2]),
            velocity + cross_covariance * scaled_innovation,
            variance * (1 - variance / innovation_variance),
            cross_covariance * (1 - variance / innovation_variance),
            velocity_variance - cross_covariance**2 / innovation_variance,
        ]
        self.update_times[indices] = timestamp


def compute_log_likelihood_ratios(residuals: Floats, deviations: Floats, impostor_deviations: Floats) -> Floats:
    """Return the log density of `residuals` under Student's t over an impostor's, summed over the last axis."""
    log_kernels = (DEGREES_OF_FREEDOM + 1) / 2 * np.log1p((residuals / deviations) ** 2 / DEGREES_OF_FREEDOM)
    return (np.log(impostor_deviations / deviations) - log_kernels).sum(-1)
