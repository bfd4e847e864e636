"""Time `reidmix serve` with the model `fast`.

    python benchmarks/serving.py --search CROPS [--sightings 100000]
    python benchmarks/serving.py --camera ADDRESS... [--minutes 10] [--detector DIRECTORY]

--search fills a gallery with synthetic vectors. It then searches by photo, from one client and from eight,
while another process indexes CROPS. --camera measures live streams: their lag, the server's memory, and the time from
a sighting's end until the API lists that end.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from common import create_parser, populate_gallery

import reidmix
from reidmix.matching.similarity import l2_normalize
from reidmix.media.listing import expand_image_paths

COMMAND = (sys.executable, "-m", "reidmix")


@contextmanager
def run_server(directory: str, *options: str) -> Iterator[tuple[httpx.Client, int]]:
    command = [*COMMAND, "serve", directory, "--port", "0", "--model", "fast", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        base_url, _, token = process.stdout.readline().strip().partition("?token=")
        try:
            yield (
                httpx.Client(
                    base_url=f"{base_url}api", headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False
                ),
                process.pid,
            )
        finally:
            process.terminate()


def format_quantiles(values: Sequence[float]) -> str:
    return "median {:.3f} s, 95th percentile {:.3f} s, maximum {:.3f} s".format(*np.quantile(values, (0.5, 0.95, 1)))


def measure_search(directory: str, crops: Path, sighting_count: int) -> None:
    photos, rng = expand_image_paths([crops])[::100], np.random.default_rng(0)
    with reidmix.Gallery(directory) as gallery:
        gallery.create("fast")
        photo_vectors = gallery.encoder.embed(photos)
        offsets = (
            rng.standard_normal((sighting_count, len(photo_vectors)), np.float32)
            @ (photo_vectors - photo_vectors.mean(0))
            / len(photo_vectors) ** 0.5
        )
        populate_gallery(gallery, l2_normalize(offsets + photo_vectors.mean(0)), rng.integers(0, 8, len(offsets)), 1)
    with (
        run_server(directory) as (client, _),
        subprocess.Popen([*COMMAND, "index", directory, crops, "--camera", "0"]) as indexer,
    ):

        def time_search(index: int) -> float:
            start_time = time.perf_counter()
            client.post("search", files={"image": photos[index % len(photos)].read_bytes()}).raise_for_status()
            return time.perf_counter() - start_time

        while client.get("status").json()["sightings"] == len(offsets):
            if indexer.poll() is not None:
                sys.exit(f"`reidmix index` exited with status {indexer.returncode} before it added a sighting")
            time_search(0)
        print(f"One client: {format_quantiles([time_search(index) for index in range(300)])}")
        with ThreadPoolExecutor(8) as executor:
            print(f"Eight clients, no error: {format_quantiles(list(executor.map(time_search, range(200))))}")
        print("Still indexing:", indexer.poll() is None, "with", client.get("status").json()["sightings"], "sightings")
        indexer.terminate()


def measure_cameras(directory: str, addresses: Sequence[str], minutes: float, detector: str | None) -> None:
    options = [f"--camera=camera{index}={address}" for index, address in enumerate(addresses)]
    lags, memory_gigabytes, delays = [], [], {}  # sighting id -> (end, seconds until it was listed)
    with run_server(directory, *options, *([f"--detector={detector}"] if detector else [])) as (client, pid):
        deadline = time.time() + 60 * minutes
        while time.time() < deadline:
            lags += [camera["lag"] for camera in client.get("status").json()["live"] if camera["lag"] is not None]
            memory_gigabytes.append(
                int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e9
            )
            for sighting in client.get("sightings", params={"limit": 100}).json()["sightings"]:
                if delays.get(sighting["id"], [None])[0] != sighting["end"]:
                    delays[sighting["id"]] = (
                        sighting["end"],
                        time.time() - datetime.fromisoformat(sighting["end"]).timestamp(),
                    )
            time.sleep(0.25)
    print(f"Lag: {format_quantiles(lags)}")
    print(f"{len(delays)} sightings, after their end: {format_quantiles([delay for _, delay in delays.values()])}")
    print(
        "GB in each fifth of the time:",
        [round(float(part.max()), 2) for part in np.array_split(np.array(memory_gigabytes), 5)],
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--search", type=Path)
    parser.add_argument("--sightings", type=int, default=100_000)
    parser.add_argument("--camera", action="append")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--detector")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        if options.search:
            measure_search(directory, options.search, options.sightings)
        else:
            measure_cameras(directory, options.camera, options.minutes, options.detector)


if __name__ == "__main__":
    main()
