"""The vector index: approximate search, incremental updates, and concurrent use."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reidmix import Gallery
from reidmix.gallery.search import vector_index
from reidmix.matching import lsh
from reidmix.matching.similarity import l2_normalize
from reidmix.storage.repositories import sighting_writes, sightings
from reidmix.storage.repositories.sighting_writes import SightingDraft
from support.synthetic_embeddings import make_embeddings
from support.synthetic_gallery import add_video_tracks, draw_embeddings

PERSON_COUNT, CAMERAS = 60, ("door", "hall", "door", "hall", "door")  # one video of all people for each entry


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "gallery") as gallery:
        gallery.create("fast")
        yield gallery


@pytest.fixture
def people(gallery):
    """Each person's unit vector. Person n has the sightings n + 1, n + 61, n + 121, n + 181 and n + 241."""
    centres = l2_normalize(np.random.default_rng(0).normal(size=(PERSON_COUNT, gallery.encoder.dim)))
    for video, camera in enumerate(CAMERAS):
        tracks = [
            draw_embeddings(centre, 1, 0.3 + 0.1 * video, 100 * video + n + 1)[0] for n, centre in enumerate(centres)
        ]
        add_video_tracks(gallery, tracks, camera=camera)
    return centres.astype(np.float32)


def enable_sketch_mode(monkeypatch):
    monkeypatch.setattr(vector_index, "MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(vector_index, "SHORTLIST_SIZE", 32)


@pytest.fixture(params=["exact", "sketch"])
def index_mode(request, monkeypatch):
    """Also let a small index advance incrementally."""
    monkeypatch.setattr(vector_index, "_MIN_INCREMENTAL_ROWS", 0)
    if request.param == "sketch":
        enable_sketch_mode(monkeypatch)
    return request.param


def extend_sighting(gallery, sighting_id, vector):
    with gallery.database.write() as transaction:
        (sighting,) = sightings.list_sightings(transaction, [sighting_id])
        segment, blob = sighting.segments[0]._replace(seconds=(0, 20)), sightings.read_blob(transaction, sighting)
        sighting_writes.store_sightings(transaction, [SightingDraft(0, [segment], blob, vector, sighting)])


def delete_sightings(gallery, sighting_ids):
    with gallery.database.write() as transaction:
        sighting_writes.delete_sightings(transaction, sighting_ids)


def search_similarities(gallery, **options):
    """Return the similarity of each match by its id. Calibration is off, since an advanced index does not refit it."""
    (result,) = gallery.search(track=1, calibrate=False, **options)
    assert len({match.id for match in result.matches}) == len(result.matches)
    return {match.id: match.similarity for match in result.matches}


@pytest.mark.parametrize(("cameras", "top"), [((), 4), ("hall", 2)])
def test_sketch_search_returns_the_exact_matches(gallery, people, monkeypatch, cameras, top):
    def list_match_ids():
        results = (gallery.search(track=track, top=top, cameras=cameras)[0] for track in range(1, PERSON_COUNT, 6))
        return [[match.id for match in result.matches] for result in results]

    def record_shortlist(*arguments):
        shortlists.append(rows := find_candidates(*arguments))
        return rows

    expected, shortlists, find_candidates = list_match_ids(), [], lsh.SimHashIndex.find_candidates
    enable_sketch_mode(monkeypatch)
    monkeypatch.setattr(lsh.SimHashIndex, "find_candidates", record_shortlist)
    assert list_match_ids() == expected
    assert min(map(len, shortlists)) < (120 if cameras else 300) / 2


@pytest.mark.parametrize("is_filtered", [False, True])
def test_shortlist_contains_the_nearest_rows(is_filtered):
    people, cameras = np.arange(40_000) // 10, np.arange(40_000) % 7
    order = np.random.default_rng(0).permutation(len(people))
    raw_vectors, cameras = make_embeddings(people, cameras)[order], cameras[order]
    offsets = np.stack([raw_vectors[cameras == camera].mean(0) for camera in range(7)])
    hyperplanes = lsh.read_hyperplanes(lsh.generate_hyperplanes(raw_vectors.shape[1]))
    index = lsh.SimHashIndex(lsh.compute_simhashes(raw_vectors, hyperplanes), cameras, 7, hyperplanes)
    allowed = (cameras < 5) if is_filtered else None
    vectors, is_recalled = l2_normalize(raw_vectors - offsets[cameras]), []
    for query in l2_normalize(make_embeddings(np.arange(20), np.zeros(20, int), seed=1) - offsets[0]):
        shortlist = index.find_candidates(query, offsets, allowed, 100)
        assert not is_filtered or allowed[shortlist].all()
        nearest_rows = np.argsort(-(vectors @ query) * (allowed if is_filtered else 1))[:10]
        is_recalled += np.isin(nearest_rows, shortlist).tolist()
    assert np.mean(is_recalled) >= 0.98


def test_advanced_index_returns_what_a_newly_loaded_one_does(gallery, people, index_mode):
    def draw_vectors(count, seed):
        return draw_embeddings(people[0], count, 0.2, seed)

    def assert_equal_to_loaded_index(expected_ids):
        with Gallery(gallery.path) as reopened:
            for options in ({"top": len(expected_ids)}, {"top": None}, {"top": 400}, {"top": 1, "cameras": "hall"}):
                expected = search_similarities(reopened, **options)
                assert search_similarities(gallery, **options) == pytest.approx(expected, abs=1e-5), options
        assert search_similarities(gallery, top=len(expected_ids)).keys() == expected_ids
        assert gallery.search(track=1)[0].candidates == len(gallery) - 1

    def get_loaded_count():
        with gallery.index_cache.open_index() as index:
            return index.table.loaded_count

    gallery.index_cache.prepare()
    assert_equal_to_loaded_index({61, 121, 181, 241})
    assert add_video_tracks(gallery, draw_vectors(3, seed=1000), camera="hall") == [301, 302, 303]
    assert_equal_to_loaded_index({61, 121, 181, 241, 301, 302, 303})
    extend_sighting(gallery, 62, draw_vectors(1, seed=1001)[0])  # a loaded row moves towards the query
    extend_sighting(gallery, 61, people[5])  # a loaded row moves away
    extend_sighting(gallery, 301, people[6])  # an appended row moves away
    assert_equal_to_loaded_index({62, 121, 181, 241, 302, 303})
    assert get_loaded_count() == 300

    delete_sightings(gallery, deleted_ids := [62, 121, 302])  # an extended, a loaded and an appended row
    delete_sightings(gallery, add_video_tracks(gallery, draw_vectors(1, seed=1002), camera="hall"))
    assert add_video_tracks(gallery, draw_vectors(2, seed=1003), camera="door") == [305, 306]
    assert_equal_to_loaded_index({181, 241, 303, 305, 306})
    assert get_loaded_count() == (300 if index_mode == "sketch" else 302)  # an exact index reloads after a deletion
    for query in ({"track": 1}, {"track": 1, "rerank": True}, {"wearing": "red top"}):
        match_ids = {match.id for match in gallery.search(**query, top=400)[0].matches}
        assert len(match_ids) >= 300
        assert match_ids.isdisjoint([*deleted_ids, 304])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_concurrent_searches_succeed_while_sightings_are_added_and_erased(gallery, people, index_mode):
    queries = ({"track": 1}, {"track": 1, "top": None}, {"track": 1, "cameras": "hall"}, {"wearing": "red top"})
    is_finished, erased_ids, barrier = threading.Event(), set(), threading.Barrier(len(queries) + 1)

    def search_until_finished(query):
        barrier.wait(60)
        while not is_finished.is_set():
            previously_erased_ids = erased_ids.copy()
            (result,) = gallery.search(**query)
            assert previously_erased_ids.isdisjoint(match.id for match in result.matches)
            assert all(0 <= match.probability <= 1 for match in result.matches)

    gallery.index_cache.prepare()
    with ThreadPoolExecutor(len(queries)) as executor, Gallery(gallery.path) as writer:
        futures = [executor.submit(search_until_finished, query) for query in queries]
        try:
            barrier.wait(60)
            for step, loaded_id in enumerate([61, 121, 181, 241, 62, 122]):
                vectors = draw_embeddings(people[0], 2, 0.2, 1000 + step)
                sighting_ids = [loaded_id, add_video_tracks(writer, vectors, camera="hall")[0]]
                writer.forget(tracks=sighting_ids)
                erased_ids.update(sighting_ids)
        finally:
            is_finished.set()
        for future in futures:
            future.result(60)
    assert search_similarities(gallery, top=6).keys() == set(range(302, 313, 2))


def test_search_is_retried_if_a_match_is_deleted_during_its_transaction(gallery, people, index_mode, monkeypatch):
    read_blob = sightings.read_blob

    def delete_then_read(transaction, sighting):
        if sighting.id == 61:
            with ThreadPoolExecutor(1) as executor:
                executor.submit(delete_sightings, gallery, [61]).result(60)
        return read_blob(transaction, sighting)

    gallery.index_cache.prepare()
    monkeypatch.setattr(sightings, "read_blob", delete_then_read)
    assert search_similarities(gallery, top=3).keys() == {121, 181, 241}
