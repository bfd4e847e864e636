"""Extraction needs no database, and committing needs no model, so they can run in different processes."""

import pickle
import sqlite3

import numpy as np
import pytest

import reidmix
from reidmix import Gallery, Tracker, Video
from reidmix.gallery.indexing.extraction import TrackletEmbedder, extract_tracklets
from reidmix.gallery.indexing.job import IndexJob, IndexOptions
from reidmix.gallery.indexing.writer import TrackletWriter
from reidmix.gallery.model_cache import ModelCache
from reidmix.media.box_files import read_boxes
from reidmix.media.tracklets import split_tracks
from reidmix.models.header import resolve_model_path
from reidmix.storage.records import SourceKind
from reidmix.storage.repositories import embeddings, models, sources
from support.detectors import GroundTruthDetector
from support.galleries import read_blobs
from support.synthetic_video import write_video_with_boxes


@pytest.fixture
def video_files(tmp_path):
    return write_video_with_boxes(tmp_path, "door", [(1, 0, 1, 20, 10), (2, 1, 5, 30, 120)])


@pytest.fixture(params=["box file", "tracker"])
def chunks(request, video_files, monkeypatch):
    """The chunks of the video, extracted while no database can be opened."""
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", lambda *_, **__: pytest.fail("extraction opened a database"))
        video, encoder = Video(video_files[0]), reidmix.load("fast")
        rows = read_boxes(video_files[1], video)
        tracks = split_tracks(rows, video.width, video.height)
        if request.param == "tracker":
            tracks = Tracker(GroundTruthDetector(rows), encoder)
        embedder = TrackletEmbedder(models.format_file_name(resolve_model_path("fast")), lambda: encoder)
        return list(extract_tracklets(video, embedder, tracks))


def test_pickled_chunks_are_committed_without_a_model(chunks, video_files, tmp_path, monkeypatch):
    with Gallery(tmp_path / "gallery") as gallery:
        gallery.create("fast")
    monkeypatch.delattr(ModelCache, "_load_encoder")
    monkeypatch.delattr(reidmix.Encoder, "embed")
    with Gallery(tmp_path / "gallery") as gallery:
        job = IndexJob(gallery.database, gallery.model_cache, IndexOptions())
        with gallery.database.write() as transaction:
            status = sources.find_status(transaction, sources.insert_source(transaction, SourceKind.VIDEO, b"hash"))
        source_values = sources.build_active_values(video_files[0], None, None)
        writer = TrackletWriter(status, lambda _: source_values, 10, job.outcome)
        for chunk in pickle.loads(pickle.dumps(chunks)):
            job.commit_chunk(chunk, writer.write_chunk)
        blobs = read_blobs(gallery)
        with gallery.database.read() as transaction:
            vectors = embeddings.read_vectors(transaction, models.get_active_model(transaction), [1, 2])

    tracklets = [tracklet for chunk in chunks for tracklet in chunk.tracklets]
    assert [tracklet.track_id for tracklet in tracklets] == [1, 2]
    for tracklet, blob, vector in zip(tracklets, blobs.values(), vectors, strict=True):
        assert blob.crops == tracklet.crops
        np.testing.assert_array_equal(blob.segment_boxes[0], tracklet.rows)
        np.testing.assert_allclose(vector, tracklet.vectors.mean(0), atol=1e-3)
