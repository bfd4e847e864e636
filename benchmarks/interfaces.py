"""Time each feature as a command from a cold start, as a call in a running program, and as a request to its server.

    python benchmarks/interfaces.py DATASET... [--video VIDEO BOXES] [--model fast]

With a small model, the timings show reidmix's overhead rather than the network's cost.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from common import create_parser

import reidmix
from reidmix.data.reading import read_dataset

CLOTHING_DESCRIPTION = "red jacket, blue jeans, backpack"
Features = Mapping[str, tuple[list[object], Callable[[], object]]]  # CLI arguments, and the equivalent call


def time_call(function: Callable[[], object]) -> str:
    start_time = time.perf_counter()
    function()
    return f"{time.perf_counter() - start_time:.3f}"


def print_timings(name: str, features: Features) -> None:
    cells = []
    for feature, (arguments, call) in features.items():
        command = partial(
            subprocess.run,
            [sys.executable, "-m", "reidmix", feature.split()[0], *arguments],
            check=True,
            capture_output=True,
        )
        cells.append(f"{feature} {time_call(command)} / {time_call(call)}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def measure_dataset(data: Path, model: str, directory: Path) -> None:
    paths, encoder = [sample.path for sample in read_dataset(data).samples], reidmix.load(model)
    model_arguments, cli_gallery = ["--model", model], directory / "command"
    with reidmix.Gallery(directory / "call") as gallery:
        features = {
            "check": ([data], partial(reidmix.check, data)),
            "embed": ([data, "--out", directory / "rows.npz", *model_arguments], partial(encoder.embed, paths)),
            "evaluate": (
                [data, "--allow-seen", *model_arguments],
                partial(reidmix.evaluate, data, encoder, allow_seen=True),
            ),
            "index": ([cli_gallery, data, *model_arguments], partial(gallery.index, data, model=model)),
            "search": ([cli_gallery, paths[0]], partial(gallery.search, paths[0])),
            "search --wearing": (
                [cli_gallery, "--wearing", CLOTHING_DESCRIPTION],
                partial(gallery.search, wearing=CLOTHING_DESCRIPTION),
            ),
            "link": ([cli_gallery, "--out", directory / "people.csv"], gallery.link),
            "people": ([cli_gallery, "--json"], gallery.people),
            "info": ([cli_gallery], partial(reidmix.info, gallery.path)),
            "forget": ([cli_gallery, paths[0], "--yes"], partial(gallery.forget, paths[0])),
        }
        print_timings(f"{data.name}, {len(paths):,} images", features)
    measure_http(cli_gallery, paths[1])


def measure_http(gallery: Path, photo: Path) -> None:
    """Print the median latency of 20 requests to each endpoint."""
    arguments = [sys.executable, "-m", "reidmix", "serve", gallery, "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            address, token = server.stdout.readline().strip().split("?token=")
            headers, image = {"Authorization": f"Bearer {token}"}, {"image": photo.read_bytes()}
            with httpx.Client(base_url=f"{address}api/", headers=headers, timeout=600, trust_env=False) as client:
                requests = {
                    "embed": partial(client.post, "embed", files=image),
                    "search": partial(client.post, "search", files=image),
                    "search --wearing": partial(client.post, "search", data={"wearing": CLOTHING_DESCRIPTION}),
                    "people": partial(client.get, "people"),
                    "sightings": partial(client.get, "sightings"),
                    "counts": partial(client.get, "counts"),
                }
                latencies = {
                    name: [send_request().raise_for_status().elapsed for _ in range(20)]
                    for name, send_request in requests.items()
                }
        finally:
            server.terminate()
    print(
        "| HTTP |",
        " | ".join(f"{name} {sorted(samples)[10].total_seconds():.3f}" for name, samples in latencies.items()),
        "|",
    )


def measure_video(video: Path, boxes: Path, model: str, directory: Path) -> None:
    cli_gallery = directory / "command"
    with reidmix.Gallery(directory / "call") as gallery:
        index = partial(gallery.index, video, boxes=boxes, model=model)
        features = {
            "index": ([cli_gallery, video, "--boxes", boxes, "--model", model], index),
            "link": ([cli_gallery, "--out", directory / "people.csv"], gallery.link),
        }
        print_timings(video.name, features)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("datasets", type=Path, nargs="*")
    parser.add_argument("--video", type=Path, nargs=2, metavar=("VIDEO", "BOXES"))
    parser.add_argument("--model", default="fast")
    options = parser.parse_args()
    jobs = [partial(measure_dataset, data) for data in options.datasets]
    for job in jobs + ([partial(measure_video, *options.video)] if options.video else []):
        with TemporaryDirectory() as directory:
            job(options.model, Path(directory))


if __name__ == "__main__":
    main()
