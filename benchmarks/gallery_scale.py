"""Measure a gallery's operations at several sizes: time, bytes written and peak memory. It needs Linux.

    python benchmarks/gallery_scale.py DIRECTORY FILE.npz DATASET... [--sizes 10000 100000 1000000]

`synthetic_site.py` fills a gallery of each size in DIRECTORY, from the `fast` embeddings of the datasets in FILE.npz. A
gallery that is there already is reused, with the figures of its first link. Commands and the server run as processes of
their own, and the files are in the page cache. The results are printed as a Markdown table.
"""

import json
import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import synthetic_site as site
from common import create_parser

from reidmix import Gallery
from reidmix.data.synthetic import SITES, generate_person
from reidmix.data.synthetic_video import Trajectory, draw_frames, write_video
from reidmix.media.box_files import format_boxes
from reidmix.storage.repositories import people, sightings, state

CLIENT_COUNT, SEARCH_COUNT, FILE_COUNT = 8, 160, 12
# The command reports its own peak memory, because `wait4` would include this process's.
COMMAND_PROGRAM = """
import atexit, sys
from reidmix.cli import main
atexit.register(lambda: print(open("/proc/self/status").read(), open("/proc/self/io").read(), sep="", file=sys.stderr))
main()
"""
type Figures = dict[str, str]


def measure_seconds(operation: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def measure_median_milliseconds(operation: Callable[[], object], repeat_count: int = 7) -> str:
    return f"{1000 * median(measure_seconds(operation) for _ in range(repeat_count)):.0f} ms"


def read_process_counter(process_id: int | str, file: str, name: str) -> int:
    lines = Path(f"/proc/{process_id}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def read_cpu_seconds(process_id: int) -> float:
    return sum(map(int, Path(f"/proc/{process_id}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def run_command(*arguments: object) -> tuple[float, float, float]:
    """Return the seconds, the megabytes written and the peak gigabytes of a reidmix command."""
    start_time, command = time.perf_counter(), [sys.executable, "-c", COMMAND_PROGRAM, *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    counters = {
        line.partition(":")[0]: line.split()[1] for line in lines if line.startswith(("VmHWM:", "write_bytes:"))
    }
    return time.perf_counter() - start_time, int(counters["write_bytes"]) / 1e6, int(counters["VmHWM"]) * 1024 / 1e9


def create_linked_gallery(directory: Path, population: site.Population, size: int) -> Figures:
    with Gallery(directory) as gallery:
        gallery.create("fast")
        if not len(gallery):
            site.fill_gallery(gallery, population, size)
        truth = site.plan_sightings(size, site.START_TIME, np.random.default_rng(0))["person"]
        seconds, megabytes, gigabytes = run_command("link", directory)
        with gallery.database.read() as transaction:
            linked = np.sort(people.read_all_memberships(transaction), order="sighting_id")["person_id"]

    def count_pairs(labels: np.ndarray) -> int:
        counts = np.unique(labels[truth >= site.REGULAR_COUNT], return_counts=True)[1]
        return int((counts * (counts - 1) // 2).sum())

    precision, recall = (count_pairs(truth * 2**32 + linked) / count_pairs(labels) for labels in (linked, truth))
    return {
        "Link them all: time, written, peak memory": f"{seconds:.0f} s, {megabytes:,.0f} MB, {gigabytes:.2f} GB",
        "Its precision and recall, on pairs of visitors' sightings": f"{precision:.3f}, {recall:.3f}",
    }


@contextmanager
def start_server(directory: Path) -> Iterator[tuple[httpx.Client, int]]:
    """Yield a client and the server's process id."""
    command = [sys.executable, "-m", "reidmix", "serve", directory, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, _, token = process.stdout.readline().strip().partition("?token=")  # type: ignore[union-attr]
            options = {"headers": {"Authorization": f"Bearer {token}"}, "timeout": 600, "trust_env": False}
            hooks = {"response": [httpx.Response.raise_for_status]}
            with httpx.Client(base_url=f"{address}api/", event_hooks=hooks, **options) as client:  # type: ignore[arg-type]
                yield client, process.pid
        finally:
            process.terminate()


def measure_lists(client: httpx.Client, day: str) -> Figures:
    paths = {
        "People": "people",
        "Videos": "videos",
        "Sightings": "sightings",
        "Counts": "counts",
        "Counts of one day": f"counts?since={day}&until={day}",
    }
    return {name: measure_median_milliseconds(partial(client.get, path)) for name, path in paths.items()}


def measure_searches(client: httpx.Client, process_id: int, day: str, photo: bytes, last_id: int) -> Figures:
    filters, track_ids = (
        {"camera": "camera3", "since": day, "until": day},
        iter(np.random.default_rng(0).integers(last_id // 2, last_id, 2 * SEARCH_COUNT).tolist()),
    )

    def search_photo(_: object = None) -> None:
        client.post("search", data=filters, files={"image": photo})

    figures = {
        "Search in one camera and day, by photo": measure_median_milliseconds(search_photo, 21),
        "The same, by track": measure_median_milliseconds(
            lambda: client.post("search", data=filters | {"track": str(next(track_ids))}), 21
        ),
    }
    for client_count in (1, CLIENT_COUNT):
        cpu_seconds = read_cpu_seconds(process_id)
        with ThreadPoolExecutor(client_count) as executor:
            seconds = measure_seconds(lambda: list(executor.map(search_photo, range(SEARCH_COUNT))))
        core_count = (read_cpu_seconds(process_id) - cpu_seconds) / seconds
        figures[f"Photo searches a second, and the server's cores: {client_count} at once"] = (
            f"{SEARCH_COUNT / seconds:.0f}, {core_count:.1f}"
        )
    return figures


def add_new_sightings(gallery: Gallery, population: site.Population, count: int) -> None:
    """Add visits that follow the latest sighting."""
    rng = np.random.default_rng()
    with gallery.database.read() as transaction:
        end = sightings.get_sighting(transaction, state.get_counters(transaction).last_sighting_id).end
    plan = site.plan_sightings(count, end.timestamp() + site.FILE_SECONDS, rng)  # type: ignore[union-attr]
    centres = population.draw_centres(plan["person"].max() + 1, rng)[plan["person"]]
    site.add_sightings(gallery, plan, population.draw_embeddings(centres, rng, site.VIEWS_PER_TRACK), site.build_blob())


def measure_incremental_link(client: httpx.Client, gallery: Gallery, population: site.Population) -> Figures:
    seconds = []
    for _ in range(5):
        add_new_sightings(gallery, population, 10)
        seconds.append(measure_seconds(partial(client.post, "people/link")))
    return {"Link 10 new sightings": f"{1000 * median(seconds):.0f} ms"}


def measure_erasure(
    client: httpx.Client, process_id: int, gallery: Gallery, population: site.Population, sighting_id: int
) -> str:
    """Meanwhile another process commits five sightings a second, as cameras would, and times each commit."""
    person_id, waits, is_done = client.get(f"sightings/{sighting_id}").json()["person"], [0.0], threading.Event()
    sighting_count = len(client.get(f"people/{person_id}").json()["tracks"])

    def commit_repeatedly() -> None:
        while not is_done.wait(0.2):
            waits.append(measure_seconds(partial(add_new_sightings, gallery, population, 1)))

    written_bytes = read_process_counter(process_id, "io", "write_bytes")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(commit_repeatedly)
        seconds = measure_seconds(partial(client.post, "forget", json={"people": [person_id]}))
        is_done.set()
        future.result()
    megabytes = (read_process_counter(process_id, "io", "write_bytes") - written_bytes) / 1e6
    return f"{sighting_count:,}: {seconds:.1f} s, {megabytes:.1f} MB, {max(waits):.2f} s"


def measure_expiry(gallery: Gallery) -> Figures:
    with gallery.database.read() as transaction:
        oldest_time = float(sightings.list_oldest(transaction, 100)["retention_time"][-1])
    gallery.expire(keep=timedelta(seconds=time.time() - oldest_time))  # the first minutes are sparse
    written_bytes, start_time = read_process_counter("self", "io", "write_bytes"), time.perf_counter()
    expired = gallery.expire(keep=timedelta(seconds=time.time() - oldest_time - 3600))
    seconds, megabytes = (
        time.perf_counter() - start_time,
        (read_process_counter("self", "io", "write_bytes") - written_bytes) / 1e6,
    )
    return {"Expire one hour: sightings, time, written": f"{expired.sightings}: {seconds:.2f} s, {megabytes:.1f} MB"}


def write_small_videos(directory: Path) -> list[Path]:
    """Write one-second videos of two people, each with its box file."""
    rng, paths = np.random.default_rng(), []
    for number in range(FILE_COUNT):
        trajectories = [Trajectory(generate_person(rng), 0, (100 + 300 * index, 300), (30, 0)) for index in range(2)]
        paths.append(path := directory / f"lobby_20270101_08{number:02d}00.mp4")
        with path.open("wb") as file:
            rows = write_video(file, SITES[0], trajectories, 1, seed=secrets.randbelow(2**31))
        path.with_suffix(".txt").write_text(format_boxes(rows))
    return paths


def measure_indexing(gallery: Gallery) -> Figures:
    with TemporaryDirectory() as directory:
        paths = write_small_videos(Path(directory))
        remaining_paths = iter(paths)
        one_file = measure_median_milliseconds(
            lambda: gallery.index(path := next(remaining_paths), boxes=path.with_suffix(".txt")), FILE_COUNT
        )
        opened_paths = []
        sys.addaudithook(
            lambda event, values: event == "open" and directory in str(values[0]) and opened_paths.append(values[0])
        )
        seconds = measure_seconds(partial(gallery.index, paths))
        figures = {
            "Index one more small file": one_file,
            f"Index its {FILE_COUNT} files again: time, files opened": f"{1000 * seconds:.0f} ms, {len(opened_paths)}",
        }
        gallery.forget(cameras="lobby")
    return figures


def measure_gallery(directory: Path, population: site.Population, size: int, photo: Path) -> Figures:
    link_file = directory.with_suffix(".json")
    if not link_file.exists():
        link_file.write_text(json.dumps(create_linked_gallery(directory, population, size)))
    figures, day = (
        json.loads(link_file.read_text()),
        f"{datetime.fromtimestamp(site.START_TIME + size / site.SIGHTINGS_PER_SECOND / 2, UTC):%F}",
    )
    seconds, _, gigabytes = sorted(run_command("search", directory, photo) for _ in range(3))[1]
    figures["A cold `search` command: time, peak memory"] = f"{seconds:.1f} s, {gigabytes:.2f} GB"
    with Gallery(directory) as gallery:
        with start_server(directory) as (client, process_id):
            client.post("search", files={"image": photo.read_bytes()})
            figures |= measure_lists(client, day) | measure_searches(client, process_id, day, photo.read_bytes(), size)
            figures |= measure_incremental_link(client, gallery, population)
            with gallery.database.read() as transaction:
                members = people.read_all_memberships(transaction)
            _, indices, counts = np.unique(members["person_id"], return_index=True, return_counts=True)
            for label, rank in (("a typical person", len(counts) // 2), ("the most frequent one", -1)):
                sighting_id = int(members["sighting_id"][indices[np.argsort(counts)[rank]]])
                name = f"Erase {label}: sightings, time, written, a camera's longest commit"
                figures[name] = measure_erasure(client, process_id, gallery, population, sighting_id)
            figures["The server's peak memory in all of these"] = (
                f"{read_process_counter(process_id, 'status', 'VmHWM') * 1024 / 1e9:.2f} GB"
            )
        return figures | measure_expiry(gallery) | measure_indexing(gallery)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    options = parser.parse_args()
    population = site.estimate_population(options.datasets, options.embeddings)
    options.directory.mkdir(parents=True, exist_ok=True)
    trajectory = Trajectory(generate_person(np.random.default_rng(0)), 0, (100, 300), (30, 0))
    frame, rows = next(draw_frames(SITES[0], [trajectory], 1))
    left, top, width, height = rows["box"][0].tolist()
    frame.crop((left, top, left + width, top + height)).save(photo := options.directory / "photo.jpg")

    with TemporaryDirectory(dir=options.directory) as directory, Gallery(directory) as gallery:
        gallery.create("fast")
        columns = {0: measure_indexing(gallery)}
    for size in options.sizes:
        columns[size] = measure_gallery(options.directory / str(size), population, size, photo)
        print(size, json.dumps(columns[size], indent=1), file=sys.stderr)
    print("| Sightings |", " | ".join(f"{size:,}" for size in columns), "|\n|---|" + "--:|" * len(columns))
    for name in columns[options.sizes[0]]:
        print(f"| {name} |", " | ".join(figures.get(name, "") for figures in columns.values()), "|")


if __name__ == "__main__":
    main()
