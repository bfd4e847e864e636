"""Time a search in a large gallery against FAISS's exact search, and measure its recall.

    python benchmarks/search.py DIRECTORY FILE.npz DATASET... [--people 50000] [--model MODEL]

People and their crops are sampled from the between-person and within-person covariances of the datasets' embeddings
in FILE.npz. The gallery is kept in DIRECTORY, and reused. Both sides are timed from a vector to the top ten; reidmix
also reads each match's source and blob from disk. Requires faiss-cpu.
"""

import time
import timeit
from pathlib import Path
from statistics import median

import faiss
import numpy as np
from common import create_parser, populate_gallery
from synthetic_site import Population, estimate_population

from reidmix import Gallery
from reidmix.gallery.search.attributes import ClothingQuery
from reidmix.gallery.search.queries import Query
from reidmix.gallery.search.ranking import Ranker

CROPS_PER_PERSON, CAMERA_COUNT, QUERY_COUNT, TOP_K, PEOPLE_PER_BATCH = 20, 8, 100, 10, 1000


def add_missing_people(gallery: Gallery, population: Population, centres: np.ndarray, rng: np.random.Generator) -> None:
    """Add the people that `gallery` lacks, so that an interrupted run resumes."""
    for start in range(0, len(centres), PEOPLE_PER_BATCH):
        vectors = population.draw_embeddings(centres[start : start + PEOPLE_PER_BATCH].repeat(CROPS_PER_PERSON, 0), rng)
        stored_count = len(gallery) - start * CROPS_PER_PERSON
        populate_gallery(gallery, vectors[stored_count:], np.arange(stored_count, len(vectors)) % CAMERA_COUNT, 1)


def compare_with_faiss(ranker: Ranker, raw_queries: np.ndarray, calibrate: bool) -> None:
    index, faiss_index = ranker.index, faiss.IndexFlatIP(raw_queries.shape[1])
    rows = index.table.list_rows_by_id()
    for batch_rows in np.array_split(rows, 1 + len(rows) // 50_000):
        faiss_index.add(index.read_vectors(batch_rows, calibrate))
    durations, faiss_durations, recalls = [], [], []
    for vector in index.get_calibration(calibrate).apply(raw_queries, np.zeros(len(raw_queries), np.intp)):
        start_time = time.perf_counter()
        matches = ranker.rank(Query("", vector, calibrate, [], 1)).matches
        durations.append((faiss_start_time := time.perf_counter()) - start_time)
        nearest = faiss_index.search(vector[None], TOP_K)[1][0]
        faiss_durations.append(time.perf_counter() - faiss_start_time)
        recalls.append(np.isin(index.table["id"][rows[nearest]], [match.id for match in matches]).mean())
    seconds, faiss_seconds = median(durations), median(faiss_durations)
    print(
        f"{'calibrated' if calibrate else 'raw'}: reidmix {1000 * seconds:.1f} ms, FAISS {1000 * faiss_seconds:.1f} ms,"
        f" {faiss_seconds / seconds:.1f}×; recall@{TOP_K} {np.mean(recalls):.3f}"
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--people", type=int, default=50_000)
    parser.add_argument("--model")
    options = parser.parse_args()
    population, rng = estimate_population(options.datasets, options.embeddings), np.random.default_rng(0)
    centres = population.draw_centres(options.people, rng)
    with Gallery(options.directory) as gallery:
        gallery.create(options.model)
        add_missing_people(gallery, population, centres, rng)
        rng = np.random.default_rng(1)
        queries = population.draw_embeddings(centres[rng.integers(options.people, size=QUERY_COUNT)], rng)
        start_time = time.perf_counter()
        with gallery.index_cache.open_index() as index:
            ranker = Ranker(index, None, TOP_K, False, None)
            ranker.rank(Query("", queries[0], True, [], 1))
            seconds = time.perf_counter() - start_time
            print(f"{index.sighting_count:,} sightings; opening and the first search took {seconds:.1f} s")
            clothing = ClothingQuery.parse("red jacket, blue jeans", index.probes)
            durations = timeit.repeat(lambda: ranker.rank_by_clothing(clothing), number=1, repeat=20)
            print(f"by clothing: {1000 * median(durations):.1f} ms")
            for calibrate in (True, False):
                compare_with_faiss(ranker, queries, calibrate)


if __name__ == "__main__":
    main()
