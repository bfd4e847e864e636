"""Measure how each command's CPU time and peak memory scale, on synthetic datasets in Market-1501's layout.

    python benchmarks/scaling.py DIRECTORY [--times 1 10]

Images and model are tiny, so reading, checking, storing and scoring dominate the cost, not the network.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import create_parser, get_peak_gigabytes
from PIL import Image

# For each Market-1501 split directory: its image count, and the first of its 750 person ids.
SPLITS = {"bounding_box_train": (12936, 1), "query": (3368, 751), "bounding_box_test": (15913, 751)}
TINY_MODEL_SETTINGS = ["model.backbone=test_resnet", "model.pretrained=false", "model.width=32", "data.size=[32,16]"]


def write_dataset(root: Path, scale: int) -> None:
    rng = np.random.default_rng(scale)
    for split, (image_count, first_person) in SPLITS.items():
        (root / split).mkdir(parents=True)
        for image_index in range(image_count * scale):
            person = first_person * scale + image_index % (750 * scale)
            person_pixels = np.random.default_rng(person).integers(0, 200, (4, 2, 3)).repeat(8, 0).repeat(8, 1)
            image = Image.fromarray((person_pixels + rng.integers(0, 56, person_pixels.shape)).astype(np.uint8))
            image.save(root / split / f"{person}_c{rng.integers(1, 7)}_{image_index}.bmp")


def measure_command(*arguments: object) -> str:
    process = subprocess.Popen([sys.executable, "-m", "reidmix", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return f"{usage.ru_utime + usage.ru_stime:.0f} s, {get_peak_gigabytes(usage):.2f} GB"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    options = parser.parse_args()
    print("| Times Market | check | train, one step | evaluate | index |")
    for scale in options.times:
        data, run, gallery = (options.directory / str(scale) / name for name in ("data", "run", "gallery"))
        if not data.exists():
            write_dataset(data, scale)
        measurements = [
            measure_command("check", data),
            measure_command(
                "train",
                data,
                "--method",
                "baseline",
                "--steps",
                1,
                "--out",
                run,
                *(f"--set={setting}" for setting in TINY_MODEL_SETTINGS),
            ),
            measure_command("evaluate", data, "--model", run),
            measure_command("index", gallery, data / "bounding_box_test", "--model", run),
        ]
        print(f"| {scale} | {' | '.join(measurements)} |", flush=True)


if __name__ == "__main__":
    main()
