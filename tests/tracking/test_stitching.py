"""Association and offline revision, on scripted boxes and embeddings."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reidmix.detection.camera_motion import NO_MOTION, CameraMotion
from reidmix.detection.detections import Detections
from reidmix.detection.scanners import Scan
from reidmix.matching.similarity import l2_normalize
from reidmix.media.regions import NO_REGIONS, CameraRegions
from reidmix.tracking import association, stitching
from reidmix.tracking.association import Associator
from reidmix.tracking.stitching import Stitcher
from reidmix.tracking.tracker import TrackerStep

LOOKS = l2_normalize(np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32))
STEP_SECONDS = 0.2


def run_script(
    get_people, seconds, get_motion=lambda _: NO_MOTION, score=0.9, on_step=lambda _: None, regions=NO_REGIONS
):
    """`get_people(time)` returns {person: x}. Return the tracklets, and the online ids at each step."""
    associator, stitcher, rng = Associator(0.6), Stitcher(0.6, False, regions), np.random.default_rng(1)
    tracklets, online_ids, previous = [], [], {}
    for index in range(round(seconds / STEP_SECONDS)):
        people = get_people(time := round(index * STEP_SECONDS, 3))
        boxes = np.array([(x, 100, x + 40, 200) for x in people.values()], float).reshape(-1, 4)
        embeddings = l2_normalize(LOOKS[list(people)] + rng.normal(0, 0.06, (len(people), 64)).astype(np.float32))
        is_unchanged = np.array([previous.get(person) == x for person, x in people.items()], bool)
        scan = Scan(Detections(boxes, np.full(len(boxes), score)), is_unchanged, get_motion(index))
        result = associator.associate_detections(time, scan, embeddings.__getitem__, STEP_SECONDS)
        frame = SimpleNamespace(number=index + 1, width=4000, height=400)
        tracklets += stitcher.add_step(frame, TrackerStep(time, STEP_SECONDS, scan, boxes[:0], result))
        online_ids.append({list(people)[index]: track.id for track, index in result.assignments.items()})
        previous = people
        on_step(stitcher)
    return tracklets + stitcher.flush_tracklets(), online_ids


def list_spans(tracklets):
    return sorted(tuple(round(second, 1) for second in tracklet.time_span) for tracklet in tracklets)


@pytest.mark.parametrize("change_time", [6, 33, 41])
def test_track_that_changes_person_is_split(change_time, monkeypatch):
    """One person takes another's place between two frames, so motion alone sees one track."""
    monkeypatch.setattr(association, "APPEARANCE_WEIGHT", 0)

    def get_people(time):
        return (
            {0: 100 + 20 * time, 3: 2000 - 9 * time} if time < change_time else {1: 100 + 20 * time, 3: 2000 - 9 * time}
        )

    tracklets, online_ids = run_script(get_people, 60)
    assert online_ids[-1][1] == online_ids[5][0]
    np.testing.assert_allclose(list_spans(tracklets), [(0, change_time), (0, 59.8), (change_time, 59.8)], atol=1)


def test_pieces_are_joined_across_a_gap_that_online_tracking_cannot_bridge():
    def get_people(time):
        walkers = {0: 100 + 5 * time, 1: 900 - 5 * time} if not 25 < time < 39 else {}
        return walkers | {2: 3000 + 5 * time}

    tracklets, online_ids = run_script(get_people, 70)
    assert online_ids[-1][0] != online_ids[5][0]
    assert list_spans(tracklets) == [(0, 69.8)] * 3
    assert all(np.abs(np.diff(tracklet.rows["box"][:, 0])).max() < 100 for tracklet in tracklets)
    assert sorted(len(tracklet.rows) for tracklet in tracklets) == [281, 281, 350]  # no boxes inside the gap


def test_no_box_is_interpolated_inside_a_privacy_mask():
    regions = CameraRegions(privacy_masks=(((0.1, 0), (0.115, 0), (0.115, 1), (0.1, 1)),))  # from x = 400 to 460
    (tracklet,), _ = run_script(lambda t: {} if 3.9 < t < 5.6 else {0: 220 + 40 * t}, 10, regions=regions)
    assert not any(382 < left < 438 for left in tracklet.rows["box"][:, 0])


@pytest.mark.parametrize(("offset", "track_count"), [(20, 1), (200, 2)])
def test_brief_track_is_dropped_only_if_it_overlaps_another(offset, track_count):
    tracklets, _ = run_script(lambda t: {0: 100 + 9 * t} | ({1: 100 + offset + 9 * t} if 2 < t < 3 else {}), 6)
    assert len(tracklets) == track_count


def test_another_person_is_not_joined_where_one_left():
    tracklets, _ = run_script(lambda t: {0: 100 + 9 * t} if t < 5 else {1: 100 + 9 * t} if t > 7 else {}, 12)
    assert list_spans(tracklets) == [(0, 4.8), (7.2, 11.8)]


def test_camera_motion_keeps_people_of_one_look_apart(monkeypatch):
    """The camera shakes by the distance between them, so without compensation each lands on the other's box."""
    monkeypatch.setattr(association, "APPEARANCE_WEIGHT", 0)

    def get_people(time):
        return {person: 300 + 10 * time + 80 * person + 80 * (round(time / STEP_SECONDS) % 2) for person in range(3)}

    tracklets, online_ids = run_script(get_people, 4, lambda index: CameraMotion(1, 80 if index % 2 else -80, 0))
    assert online_ids[2:] == [online_ids[-1]] * 18
    expected = [list(get_people(index * STEP_SECONDS).values()) for index in range(20)]
    np.testing.assert_allclose(np.array([t.rows["box"][:, 0] for t in tracklets]).T, expected, atol=2)


@pytest.mark.parametrize(
    ("get_x", "score", "expected"),
    [
        pytest.param(lambda _: 100, 0.49, [], id="cone"),
        pytest.param(lambda _: 100, 0.9, [True], id="poster or still person"),
        pytest.param(lambda time: 100 + 40 * min(time, 3), 0.49, [False], id="weak person who walks in and sits"),
    ],
)
def test_weak_stationary_tracks_are_dropped_and_confident_ones_flagged(get_x, score, expected, monkeypatch):
    monkeypatch.setattr("reidmix.tracking.evidence.MIN_PEAK_SCORE", 0.4)
    tracklets, _ = run_script(lambda time: {0: get_x(time)}, 90, score=score)
    assert [tracklet.is_motionless for tracklet in tracklets] == expected


def test_buffers_are_bounded_and_long_tracks_are_cut_without_losing_boxes(monkeypatch):
    monkeypatch.setattr(stitching, "MAX_TRACK_SECONDS", 100)
    sizes = []
    tracklets, _ = run_script(
        lambda time: {0: 100 + 5 * time}, 300, on_step=lambda s: sizes.append(len(s._observations) + len(s._steps))
    )
    assert max(sizes) < 500
    assert len(tracklets) == 3
    assert np.concatenate([tracklet.rows["frame"] for tracklet in tracklets]).tolist() == list(range(1, 1501))


@settings(max_examples=4, deadline=None)
@given(st.integers(0, 999))
def test_windowed_revision_equals_revision_of_the_whole_video(seed):
    visits = np.sort(np.random.default_rng(seed).uniform(0, 90, (4, 2)), 1) + np.array([0, 3])

    def get_people(time):
        is_hidden = 5 < time % 13 < 7
        return {p: 800 * p + 7 * time for p, (start, end) in enumerate(visits) if start < time < end and not is_hidden}

    windowed, _ = run_script(get_people, 95)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stitching, "LOOKAHEAD_SECONDS", 1000)
        whole, _ = run_script(get_people, 95)
    assert list_spans(windowed) == list_spans(whole)
    assert sorted(tracklet.id for tracklet in windowed) == list(range(1, len(whole) + 1))
