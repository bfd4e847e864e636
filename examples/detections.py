"""A detector stub for the tracking examples: it replays the boxes of a MOTChallenge file, without their ids."""

from collections.abc import Iterator

import numpy as np

import reidmix


def read_detections(video: str, detections: str) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the number, BGR pixels, xyxy boxes and confidences of each frame that has a box."""
    rows = np.loadtxt(detections, delimiter=",", usecols=range(7), ndmin=2)
    for frame in reidmix.Video(video):
        if len(frame_rows := rows[rows[:, 0] == frame.number]):
            xyxy = np.concatenate([frame_rows[:, 2:4], frame_rows[:, 2:4] + frame_rows[:, 4:6]], 1)
            yield frame.number, frame.rgb()[..., ::-1].copy(), xyxy, frame_rows[:, 6]


def print_track(frame_number: int, track_id: float | str, xyxy: np.ndarray) -> None:
    print(frame_number, int(track_id), *(f"{value:.1f}" for value in (*xyxy[:2], *(xyxy[2:] - xyxy[:2]))), sep=",")
