"""The built-in tracker, on synthetic video with a detector stub that returns the ground truth."""

import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import reidmix
from reidmix import Gallery, InputError, Tracker, Video
from reidmix.data.synthetic import SITES, generate_person
from reidmix.data.synthetic_video import Trajectory, draw_frames, generate_uniform_crowd, write_video
from reidmix.jobs.track import compute_track_rows
from reidmix.media.box_table import BOX_ROW_DTYPE
from reidmix.media.boxes import compute_iou, xywh_to_xyxy, xyxy_to_xywh
from reidmix.storage.repositories import sighting_writes
from reidmix.tracking import kalman, stitching, videos
from reidmix.tracking.kalman import KalmanBoxFilters
from support.detectors import GroundTruthDetector
from support.galleries import get_counts, read_blobs

FIGURES = [generate_person(np.random.default_rng(seed)) for seed in (1, 2, 5)]
CROSSING_WALKS = [
    Trajectory(FIGURES[0], 0, (20, 300), (45, 0)),
    Trajectory(FIGURES[1], 1, (620, 310), (-45, 0)),
    Trajectory(FIGURES[2], 8, (20, 345), (120, 0)),
]


@pytest.fixture(scope="module")
def fast_encoder():
    return reidmix.load("fast")


def write_walk_video(path, walks, duration_seconds):
    with path.open("wb") as file:
        return write_video(file, SITES[0], walks, duration_seconds)


@pytest.fixture(scope="module")
def crossing_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "door_20260301_083000.mp4"
    return path, write_walk_video(path, CROSSING_WALKS, 12)


def compute_idf1(rows, ground_truth):
    overlap_counts = np.zeros((ground_truth["track"].max() + 1, rows["track"].max() + 1))
    for row in ground_truth:
        frame_rows = rows[rows["frame"] == row["frame"]]
        overlap_counts[
            row["track"],
            frame_rows["track"][compute_iou(xywh_to_xyxy(frame_rows["box"]), xywh_to_xyxy(row["box"])) >= 0.5],
        ] += 1
    return (
        200
        * overlap_counts[linear_sum_assignment(overlap_counts, maximize=True)].sum()
        / (len(rows) + len(ground_truth))
    )


def test_ids_persist_through_crossing_with_few_embeddings(crossing_video, fast_encoder, monkeypatch):
    embedded_crops, embed = [], fast_encoder.embed
    monkeypatch.setattr(
        fast_encoder, "embed", lambda crops, **options: embedded_crops.extend(crops) or embed(crops, **options)
    )
    rows = compute_track_rows(Video(crossing_video[0]), Tracker(GroundTruthDetector(crossing_video[1]), fast_encoder))
    assert len(set(rows["track"])) == 3
    assert compute_idf1(rows, crossing_video[1]) > 97
    assert len(embedded_crops) < len(crossing_video[1]) / 4


def test_lost_tracks_are_reassociated_by_appearance(fast_encoder):
    """Two people disappear for 3.5 seconds, and reappear with swapped positions."""
    tracker, ids = Tracker(detector := GroundTruthDetector(None), fast_encoder), []
    for start, x_positions in ((0, (280, 360)), (5, (360, 280))):
        walks = [Trajectory(figure, 0, (x, 300), (1, 0)) for figure, x in zip(FIGURES, x_positions, strict=False)]
        for index, (image, rows) in enumerate(draw_frames(SITES[0], walks, 1.5)):
            rows["frame"] += 10 * start
            detector.ground_truth = rows
            tracks = tracker.update(np.asarray(image)[..., ::-1], channels="bgr", time=start + index / 10)
        ids.append(tracks.ids[np.argsort(tracks.boxes[:, 0])].tolist())
    assert ids == [[1, 2], [2, 1]]
    with pytest.raises(InputError, match="must not decrease"):
        tracker.update(image, channels="rgb", time=0)


def test_tracker_handles_low_and_uneven_frame_rate(crossing_video, fast_encoder):
    tracker, rows, rng = Tracker(GroundTruthDetector(crossing_video[1]), fast_encoder), [], np.random.default_rng(0)
    frames = [frame for frame in Video(crossing_video[0]) if rng.random() < 0.35]
    for frame in frames:
        tracks = tracker.update(frame.rgb(), channels="rgb", time=frame.second)
        rows += [(frame.number, track_id, xyxy_to_xywh(box), 1, 1) for box, track_id, _ in zip(*tracks, strict=True)]
    assert (
        compute_idf1(
            np.array(rows, BOX_ROW_DTYPE),
            crossing_video[1][np.isin(crossing_video[1]["frame"], [frame.number for frame in frames])],
        )
        > 88
    )


def test_static_scene_reuses_detections_and_keeps_tracks(tmp_path, fast_encoder):
    tracker, frame = (
        Tracker(detector := GroundTruthDetector(None), fast_encoder),
        next(draw_frames(SITES[0], CROSSING_WALKS[:1], 1)),
    )
    detector.ground_truth = frame[1]
    tracks = [tracker.update(frame[0], channels="rgb", time=index / 25) for index in range(100)]
    assert detector.call_count == 1
    assert tracks[-1].ids.tolist() == [1]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_idf1_is_at_least_bytetrack_for_small_people_in_uniform(tmp_path, fast_encoder, seed):
    import supervision
    from trackers import ByteTrackTracker

    ground_truth = write_walk_video(tmp_path / "a.mp4", generate_uniform_crowd(12, 12, seed), 12)
    detector, bytetrack, bytetrack_rows = (
        GroundTruthDetector(ground_truth, noise=0.04),
        ByteTrackTracker(frame_rate=10),
        [],
    )
    for frame_number in range(1, 121):
        boxes, scores = detector.detect_frame(frame_number)
        tracked = bytetrack.update(supervision.Detections(boxes, confidence=scores))
        bytetrack_rows += [
            (frame_number, track_id, xyxy_to_xywh(box), 1, 1)
            for box, track_id in zip(tracked.xyxy, tracked.tracker_id, strict=True)
            if track_id >= 0
        ]
    assert compute_idf1(
        compute_track_rows(Video(tmp_path / "a.mp4"), Tracker(detector, fast_encoder)), ground_truth
    ) >= compute_idf1(np.array(bytetrack_rows, BOX_ROW_DTYPE), ground_truth)


@given(seed=st.integers(0, 999))
def test_filter_matches_reference_kalman_filter(seed):
    """Compare one coordinate, at a constant box height and with velocity decay disabled."""
    rng, height = np.random.default_rng(seed), 100
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kalman, "VELOCITY_DECAY_SECONDS", 1e12)
        filters, timestamp = KalmanBoxFilters(), 0
        filters.add_filters(np.array([[500.0, 0, 540, 50], [-20, 0, 20, height]]), 0)
        noise, acceleration = (kalman.MEASUREMENT_STD[0] * height) ** 2, (kalman.ACCELERATION_STD[0] * height) ** 2
        state, covariance = np.zeros(2), np.diag([noise, (kalman.INITIAL_VELOCITY_STD[0] * height) ** 2])
        for time_step, x in zip(rng.uniform(0.01, 2, 5), rng.normal(0, 30, 5), strict=True):
            filters.update_filters(
                [1], np.array([[x - 20, 0, x + 20, height]]), np.ones(1), timestamp := timestamp + time_step
            )
            transition = np.array([[1, time_step], [0, 1]])
            state = transition @ state
            covariance = transition @ covariance @ transition.T + acceleration * np.array(
                [[time_step**3 / 3, time_step**2 / 2], [time_step**2 / 2, time_step]]
            )
            gain = covariance[0] / (covariance[0, 0] + noise)
            state, covariance = state + gain * (x - state[0]), covariance - np.outer(gain, covariance[0])
    np.testing.assert_allclose(filters.states[:2, 1, 0], state, rtol=1e-5, atol=1e-5)


class TestIndexing:
    @pytest.fixture
    def gallery(self, crossing_video, tmp_path, monkeypatch):
        monkeypatch.setattr(videos, "CHECKPOINT_INTERVAL_SECONDS", 3)
        monkeypatch.setattr(videos, "_RESUME_OVERLAP_SECONDS", 3)
        monkeypatch.setattr(stitching, "LOOKAHEAD_SECONDS", 2)
        monkeypatch.setattr(stitching, "REVISION_INTERVAL_SECONDS", 1)
        with Gallery(tmp_path / "g") as gallery:
            gallery.model_cache.detectors[None] = GroundTruthDetector(crossing_video[1])
            yield gallery

    @staticmethod
    def read_box_rows(gallery):
        return np.concatenate([blob.segment_boxes[0] for blob in read_blobs(gallery).values()])

    def test_index_tracks_video_without_boxes_once(self, gallery, crossing_video, fitted, caplog):
        caplog.set_level(logging.INFO)
        assert get_counts(gallery.index(crossing_video[0].parent, model=fitted)) == (3, 0, 0)
        assert 'the camera is "door", and it starts at 2026-03-01 08:30:00' in caplog.text
        assert compute_idf1(self.read_box_rows(gallery), crossing_video[1]) > 97
        call_count = gallery.model_cache.get_detector(None).call_count
        assert get_counts(gallery.index(crossing_video[0])) == (0, 3, 0)
        assert gallery.model_cache.get_detector(None).call_count == call_count

    def test_interrupted_index_resumes_mid_video(self, gallery, crossing_video, fitted, monkeypatch):
        store_sightings = sighting_writes.store_sightings

        def interrupt_near_end(transaction, drafts):
            if any(draft.segments[-1].seconds[1] > 11 for draft in drafts):
                raise KeyboardInterrupt
            return store_sightings(transaction, drafts)

        with monkeypatch.context() as patch:
            patch.setattr(sighting_writes, "store_sightings", interrupt_near_end)
            with pytest.raises(KeyboardInterrupt):
                gallery.index(crossing_video[0], model=fitted)
        assert len(gallery) >= 2
        gallery.forget(tracks=f"{crossing_video[0]}:2")
        gallery.model_cache.get_detector(None).call_count = 0
        assert gallery.index(crossing_video[0]).forgotten == 1
        assert gallery.model_cache.get_detector(None).call_count < 100
        assert len(gallery) == 2
        assert compute_idf1(self.read_box_rows(gallery), crossing_video[1][crossing_video[1]["track"] != 2]) > 97
