"""Measure detection in other frame shapes and at low frame rates, and the cost of empty and of live cameras.

    python benchmarks/detection.py DATA [shapes] [sizes] [mall] [empty] [live] [--detector DIRECTORY]

DATA is as for tracking.py, with `mot17-09` at half size, and `mall` with its counts.csv.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import create_parser
from numpy.typing import NDArray
from PIL import Image

import reidmix
from reidmix.jobs.track import compute_track_rows
from reidmix.media.boxes import compute_iou, xywh_to_xyxy
from reidmix.media.clips import open_video_writer
from reidmix.media.frames import Frame

SHAPES = {"own size": None, "4K": (3840, 2160), "portrait": (1080, 1920), "32:9": (3840, 1080)}
type Pixels = NDArray[np.uint8]


def paste_pixels(pixels: Pixels, size: tuple[int, int] | None) -> tuple[Pixels, NDArray[np.intp]]:
    """Return a grey frame of `size` that holds `pixels`, and their left and top."""
    height, width = pixels.shape[:2]
    size = size or (width, height)
    canvas, origin = np.full((size[1], size[0], 3), 128, np.uint8), np.subtract(size, (width, height)) * 3 // 5
    canvas[origin[1] : origin[1] + height, origin[0] : origin[0] + width] = pixels
    return canvas, origin


def write_frames(path: Path, frames: Iterable[Pixels], size: tuple[int, int], frame_rate: float) -> reidmix.Video:
    with path.open("wb") as file, open_video_writer(file, size, frame_rate) as write_frame:
        for index, pixels in enumerate(frames):
            write_frame(Image.fromarray(pixels), index / frame_rate)
    return reidmix.Video(path)


def find_true_boxes(
    data: Path, name: str, tracker: reidmix.Tracker, size: tuple[int, int] | None, scale: float = 1
) -> NDArray[np.float64]:
    """Return the height of each half-visible person in every 25th frame, and whether a photo's detection has it."""
    truth, results = np.loadtxt(data / name / "gt.txt", delimiter=","), []
    truth = truth[(truth[:, 6] == 1) & (truth[:, 7] == 1) & (truth[:, 8] >= 0.5)]
    for frame in islice(reidmix.Video(next((data / name).glob("video.*"))), 0, None, 25):
        pixels = frame.to_scaled_array(round(scale * frame.width), round(scale * frame.height), "rgb24")
        canvas, origin = paste_pixels(pixels, size)
        boxes, scores = tracker.detector(Frame.from_array(canvas))
        true_boxes = xywh_to_xyxy(truth[truth[:, 0] == frame.number, 2:6]) * scale + np.tile(origin, 2)
        is_found = compute_iou(true_boxes[:, None], boxes[scores >= 0.5]).max(1, initial=0) >= 0.5
        results.append(np.stack([true_boxes[:, 3] - true_boxes[:, 1], is_found], 1))
    return np.concatenate(results)


def measure_shapes(data: Path, tracker: reidmix.Tracker) -> None:
    for name in ("tud-stadtmitte", "mot17-09"):
        shares = {label: find_true_boxes(data, name, tracker, size)[:, 1].mean() for label, size in SHAPES.items()}
        print(f"{name}, true boxes found:", ", ".join(f"{label} {share:.0%}" for label, share in shares.items()))


def measure_sizes(data: Path, tracker: reidmix.Tracker) -> None:
    results = [find_true_boxes(data, "mot17-09", tracker, (1920, 1080), scale) for scale in (0.25, 0.4, 0.6)]
    heights, is_found = np.concatenate(results).T
    for low, high in ((20, 30), (30, 40), (40, 50), (50, 65), (65, 90), (90, 200)):
        is_in_range = (heights >= low) & (heights < high)
        print(f"{low} to {high} pixels in 1080p: {is_found[is_in_range].mean():.0%} of {is_in_range.sum()} found")


def measure_mall(data: Path, tracker: reidmix.Tracker) -> None:
    expected = np.loadtxt(data / "mall/counts.csv", delimiter=",", skiprows=1)[:, 1]
    rows = compute_track_rows(reidmix.Video(data / "mall/video.mp4"), tracker)
    errors = np.bincount(rows["frame"], minlength=len(expected) + 1)[1:] - expected
    print(f"mall: {expected.mean():.1f} people; mean error {errors.mean():+.1f}, absolute {abs(errors).mean():.1f}")


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def generate_empty_frames(frame_count: int) -> Iterable[Pixels]:
    """A textured 1080p scene at 25 frames a second, with sensor noise and a clock."""
    rng = np.random.default_rng(0)
    texture = Image.fromarray(rng.integers(60, 190, (54, 96, 3), np.uint8)).resize((1920, 1080))
    noisy = [(texture + rng.normal(0, 2, (1080, 1920, 1))).clip(0, 255).astype(np.uint8) for _ in range(7)]
    for index in range(frame_count):
        (pixels := noisy[index % len(noisy)])[20:50, 400:420] = 255 * (index // 25 % 2)
        yield pixels


def measure_empty(_: Path, tracker: reidmix.Tracker, seconds: int = 180) -> None:
    with TemporaryDirectory() as directory:
        video = write_frames(Path(directory, "empty.mp4"), generate_empty_frames(25 * seconds), (1920, 1080), 25)
        decoding = measure_cpu_seconds(lambda: sum(1 for _ in video))
        tracking = measure_cpu_seconds(partial(compute_track_rows, video, tracker))
    print(f"{seconds} empty seconds: {tracking:.1f} CPU s, {tracking / decoding:.2f} times their decoding")


def measure_live(data: Path, tracker: reidmix.Tracker) -> None:
    """Decode, track and store as a live camera does, but without waiting for the frames."""
    with TemporaryDirectory() as directory, reidmix.Gallery(Path(directory, "gallery")) as gallery:
        gallery.create("fast")
        videos = {name: reidmix.Video(data / name / "video.mp4") for name in ("mot17-09-full", "mot17-02")}
        videos["empty"] = write_frames(Path(directory, "empty.mp4"), generate_empty_frames(1500), (1920, 1080), 25)

        def run_camera(name: str) -> None:
            tracker.reset()
            for frame in videos[name]:
                if tracker.scanner.is_due(frame.second):
                    tracks = tracker.update(frame, channels="rgb", time=frame.second)
                    gallery.get_stream(name).add_step(frame, tracker.last_step, tracks)
            gallery.flush(name)

        for name, video in videos.items():
            cores = measure_cpu_seconds(partial(run_camera, name)) * video.frame_rate / len(video)
            print(f"live {name}: {cores:.2f} cores, so two cores keep up with {2 / cores:.1f}")


MEASUREMENTS = {
    "shapes": measure_shapes,
    "sizes": measure_sizes,
    "mall": measure_mall,
    "empty": measure_empty,
    "live": measure_live,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("measurements", nargs="*", choices=MEASUREMENTS)
    parser.add_argument("--detector")
    options = parser.parse_args()
    tracker = reidmix.Tracker(options.detector)
    for name in options.measurements or MEASUREMENTS:
        MEASUREMENTS[name](options.data, tracker)


if __name__ == "__main__":
    main()
