"""Synthetic videos of walking people, for the demo, the tests and the benchmarks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, cast

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from reidmix.data.synthetic import CANVAS_SIZE, Site, SyntheticPerson, draw_person, generate_person
from reidmix.media.box_table import BOX_ROW_DTYPE, BoxRows
from reidmix.media.boxes import xyxy_to_xywh
from reidmix.media.clips import open_video_writer

FRAME_SIZE, FRAME_RATE = (640, 360), 10


@dataclass(frozen=True)
class Trajectory:
    person: SyntheticPerson
    start_seconds: float
    origin: tuple[float, float]  # the foot position at `start_seconds`, in pixels
    velocity: tuple[float, float]  # in pixels per second
    height: int = 170


def draw_frames(
    site: Site, trajectories: Sequence[Trajectory], duration_seconds: float, seed: int = 0
) -> Iterator[tuple[Image.Image, BoxRows]]:
    """Yield each frame and its ground-truth boxes. A track id is the 1-based index in `trajectories`."""
    rng = np.random.default_rng(seed)
    background = _draw_background(site, rng)
    noise = rng.normal(0, site.noise_deviation, (FRAME_SIZE[1], FRAME_SIZE[0], 3)).astype(np.float32)
    for frame_index in range(round(duration_seconds * FRAME_RATE)):
        frame, rows = background.copy(), []
        foot_positions = [
            np.add(
                trajectory.origin, np.multiply(trajectory.velocity, frame_index / FRAME_RATE - trajectory.start_seconds)
            )
            for trajectory in trajectories
        ]
        # Draw from back to front.
        for person_index in sorted(range(len(trajectories)), key=lambda person_index: foot_positions[person_index][1]):
            trajectory, (x, y) = trajectories[person_index], foot_positions[person_index]
            if (
                frame_index / FRAME_RATE >= trajectory.start_seconds
                and -trajectory.height / 4 < x < FRAME_SIZE[0] + trajectory.height / 4
            ):
                sprite = _draw_sprite(trajectory, person_index, frame_index / FRAME_RATE)
                left, top = round(x - sprite.width / 2), round(y - sprite.height)
                frame.paste(sprite, (left, top), sprite)
                if 0 < x < FRAME_SIZE[0]:
                    box = np.add(cast(tuple[int, ...], sprite.getbbox()), (left, top) * 2).clip(0, FRAME_SIZE * 2)
                    rows.append((frame_index + 1, person_index + 1, xyxy_to_xywh(box), 1, 1))
        pixels = np.asarray(frame.filter(ImageFilter.GaussianBlur(1.2))) * np.array(site.light_gain, np.float32) + noise
        yield Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), np.array(rows, BOX_ROW_DTYPE)


def write_video(
    file: BinaryIO, site: Site, trajectories: Sequence[Trajectory], duration_seconds: float, seed: int = 0
) -> BoxRows:
    """Write an MP4 video to `file`, and return the ground-truth boxes."""
    ground_truth = []
    with open_video_writer(file, FRAME_SIZE, FRAME_RATE) as add_frame:
        for frame_index, (frame, rows) in enumerate(draw_frames(site, trajectories, duration_seconds, seed)):
            add_frame(frame, frame_index / FRAME_RATE)
            ground_truth.append(rows)
    return np.concatenate(ground_truth)


def generate_uniform_crowd(person_count: int, duration_seconds: float, seed: int) -> list[Trajectory]:
    """Return crossing trajectories of `person_count` small people with identical appearance."""
    rng = np.random.default_rng(seed)
    person = generate_person(rng)
    return [
        Trajectory(
            person,
            rng.uniform(0, duration_seconds / 2),
            (320 - 320 * direction, rng.uniform(200, 330)),
            (direction * rng.uniform(35, 70), rng.uniform(-3, 3)),
            60,
        )
        for direction in np.resize([1, -1], person_count).tolist()
    ]


def _draw_sprite(trajectory: Trajectory, person_index: int, time_seconds: float) -> Image.Image:
    sprite = Image.new("RGBA", CANVAS_SIZE)
    draw_person(
        ImageDraw.Draw(sprite),
        trajectory.person,
        np.random.default_rng(person_index),
        7 * abs(math.sin(5 * time_seconds + person_index)),
    )
    return sprite.resize((trajectory.height // 2, trajectory.height), Image.Resampling.BILINEAR)


def _draw_background(site: Site, rng: np.random.Generator) -> Image.Image:
    frame, horizon = Image.new("RGB", FRAME_SIZE, site.wall_colour), 170
    draw = ImageDraw.Draw(frame)
    for left in range(20, FRAME_SIZE[0], 130):  # doors and windows
        shade = tuple(np.clip(site.wall_colour + rng.normal(-25, 14, 3), 0, 255).astype(int).tolist())
        box = left, rng.uniform(20, 60), left + rng.uniform(50, 100), int(rng.choice([110, horizon]))
        draw.rectangle(box, shade)
    draw.rectangle((0, horizon, *FRAME_SIZE), site.floor_colour)
    for y in range(horizon, FRAME_SIZE[1], 32):
        draw.line((0, y, FRAME_SIZE[0], y), tuple(value - 14 for value in site.floor_colour))
    return frame
