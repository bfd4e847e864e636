"""The region scanner, with a network that finds red rectangles within a range of sizes."""

import numpy as np
import pytest
from PIL import Image

from reidmix.detection.camera_motion import NO_MOTION
from reidmix.detection.changes import ChangeDetector
from reidmix.detection.detectors import NetworkDetector
from reidmix.detection.overview import OverviewDetector
from reidmix.media.boxes import compute_iou
from reidmix.media.frames import Frame
from support.detectors import BlobNetwork, draw_blobs

FULL_HD = (1920, 1080)
FULL_SCAN_PIXELS = 1536 * 864


@pytest.fixture
def detector():
    return NetworkDetector("blobs", BlobNetwork(), 5)


def generate_frames(get_boxes, frame_count, size=FULL_HD, interval=0.2):
    for index in range(frame_count):
        frame = Frame.from_array(draw_blobs(get_boxes(index), size), second=interval * index, number=index + 1)
        frame.interval = interval
        yield frame


def count_found(detections, expected):
    confident = detections.boxes[detections.scores >= 0.5]
    return int((compute_iou(np.array(expected, float)[:, None], confident).max(1, initial=0) > 0.8).sum())


@pytest.mark.parametrize("size", [(640, 480), (3840, 2160), (1080, 1920), (3840, 1080), (304, 540)])
@pytest.mark.parametrize("detector_class", [NetworkDetector, OverviewDetector])
def test_smallest_and_largest_people_are_found_once_in_any_frame_shape(detector_class, size):
    (width, height), detector = size, detector_class("blobs", BlobNetwork(), 5)
    expected = [(10, 20, 28, 68), (width - 60, height - 130, width - 20, height - 20)]
    expected.append((0.3 * width, 0.05 * height, 0.3 * width + 0.2 * height, 0.9 * height))
    detections = detector(Frame.from_array(draw_blobs(expected, size)))
    assert len(detections.boxes) == 3
    assert compute_iou(np.array(expected)[:, None], detections.boxes).max(1).min() > 0.8


def test_network_sees_square_pixels(detector, monkeypatch):
    aspects, detect_image = [], BlobNetwork._detect_image

    def record_aspects(image):
        detections = detect_image(image)
        aspects.extend((right - left) / (bottom - top) for left, top, right, bottom in detections.boxes)
        return detections

    monkeypatch.setattr(BlobNetwork, "_detect_image", staticmethod(record_aspects))
    frame = Frame.from_array(draw_blobs(expected := [(100, 100, 120, 200)], (480, 540)))
    frame.pixel_aspect = 2
    assert count_found(detector(frame), expected) == 1
    assert aspects == pytest.approx([0.4] * len(aspects), abs=0.03)


def test_unchanged_scene_costs_nothing_and_keeps_its_people(detector):
    scanner, expected = detector.create_scanner(), [(300, 300, 330, 380)]
    frames = generate_frames(lambda _: expected, 30)
    scanner.scan_frame(next(frames))
    detector.network.pixel_count = 0
    scans = [scan for _, scan in scanner.scan_frames(frames)]
    assert detector.network.pixel_count == 0
    assert len(scans) < 15
    assert all(count_found(scan.detections, expected) == 1 and scan.is_unchanged.all() for scan in scans)


def test_small_walker_costs_a_fraction_of_full_scans_and_is_followed_back_to_its_entry(detector, monkeypatch):
    def get_boxes(index):
        first = [(200 + 8 * index, 100, 240 + 8 * index, 200)]
        return first + [(900 + 5 * index, 800, 918 + 5 * index, 848)] * (index >= 11)

    monkeypatch.setattr("reidmix.detection.discovery.MIN_INTERVAL", 8)
    scans = list(detector.create_scanner().scan_frames(generate_frames(get_boxes, 30)))
    counts = {frame.number - 1: count_found(scan.detections, get_boxes(frame.number - 1)) for frame, scan in scans}
    assert [count for index, count in counts.items() if index >= 11] == [2] * 19
    assert detector.network.pixel_count < 3 * FULL_SCAN_PIXELS


def test_a_runner_is_found_in_every_scan_at_a_higher_rate(detector):
    def get_boxes(index):
        return [(20 + 10 * index, 200, 55 + 10 * index, 300)]  # 2.5 heights a second

    scans = list(detector.create_scanner().scan_frames(generate_frames(get_boxes, 75, (960, 540), 0.04)))
    assert all(count_found(scan.detections, get_boxes(frame.number - 1)) == 1 for frame, scan in scans)
    assert len(scans) > 30


def test_every_sparse_frame_is_examined_in_full(detector):
    def get_boxes(index):
        return [(100 + 400 * index, 900 - 200 * index, 118 + 400 * index, 948 - 200 * index)]

    scans = detector.create_scanner().scan_frames(generate_frames(get_boxes, 4, interval=0.5))
    assert [count_found(scan.detections, get_boxes(frame.number - 1)) for frame, scan in scans] == [1] * 4


def test_a_clock_stops_costing_and_a_person_beside_it_is_still_found(detector):
    scanner, costs, person = detector.create_scanner(), [], (30, 10, 60, 90)
    for index in range(80):
        pixels = draw_blobs([person] * (index >= 76), (960, 540))
        pixels[10:24, 10:20] = 255 * (index % 2)
        scan = scanner.scan_frame(Frame.from_array(pixels, second=index / 2))
        costs.append(detector.network.pixel_count)
    assert costs[1] < costs[20] < costs[50] == costs[75]
    assert count_found(scan.detections, [person]) == 1


def test_changes_are_examined_again_after_a_failure_and_a_new_size(detector, monkeypatch):
    scanner, expected = detector.create_scanner(), [(50, 50, 90, 150)]
    scanner.scan_frame(Frame.from_array(draw_blobs([], (640, 480))))
    with monkeypatch.context() as patch:
        patch.setattr(detector.network, "detect_images", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            scanner.scan_frame(Frame.from_array(draw_blobs(expected, (640, 480)), second=1))
    for second, size in ((2, (640, 480)), (2.2, (1280, 720))):
        scan = scanner.scan_frame(Frame.from_array(draw_blobs(expected, size), second=second))
        assert count_found(scan.detections, expected) == len(scan.detections.boxes) == 1


@pytest.fixture(scope="module")
def texture():
    noise = np.random.default_rng(0).integers(0, 256, (110, 170), np.uint8)
    return Image.fromarray(noise).resize((1700, 1100), Image.Resampling.BICUBIC).convert("RGB")


@pytest.mark.parametrize(("scale", "x", "y"), [(1, 0, 0), (1, 90, -25), (1.03, -30, 5), (0.98, 3, 2)])
def test_camera_motion_is_measured_despite_a_large_moving_person(texture, scale, x, y):
    change_detector, view = ChangeDetector(), np.array([200.0, 200, 1480, 920])
    later_view = (np.array([0, 0, 1280, 720]) - [x, y, x, y]) / scale + 200
    for box, person in ((view, (200, 50, 480, 700)), (later_view, (480, 50, 760, 700))):
        background = np.asarray(texture.resize((1280, 720), box=tuple(box)))
        motion = change_detector.detect_changes(Frame.from_array(draw_blobs([person], None, background))).camera_motion
    corners = np.array([[100.0, 100, 1200, 650]])
    np.testing.assert_allclose(motion.transform_boxes(corners), corners * scale + [x, y, x, y], atol=3)
    np.testing.assert_allclose(motion.compose_with(motion.to_inverse()), NO_MOTION, atol=1e-9)
    assert (motion == NO_MOTION) == (not x)
