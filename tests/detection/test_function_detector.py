import numpy as np
import pytest
import supervision
import torch

from reidmix import InputError, Tracker

BOXES = np.array([[10.0, 20, 50, 120], [100, 20, 140, 120]])
FRAME = np.full((150, 200, 3), (9, 0, 200), np.uint8)


def track_frames(detect_boxes):
    tracker = Tracker(detector=detect_boxes)
    return [tracker.update(FRAME, channels="bgr", time=index / 10) for index in range(3)][-1]


@pytest.mark.parametrize(
    ("result", "count"),
    [
        ((BOXES, np.array([0.9, 0.8])), 2),
        ([BOXES.tolist(), [0.9, 0.8]], 2),
        ((torch.tensor(BOXES), torch.tensor([0.9, 0.8])), 2),
        (([], []), 0),
        (supervision.Detections(BOXES), 2),
        (supervision.Detections.empty(), 0),
        (supervision.Detections(BOXES, class_id=np.array([0, 2]), data={"class_name": np.array(["person", "car"])}), 1),
    ],
)
def test_tracker_calls_a_function_with_a_private_rgb_frame(result, count):
    def detect_boxes(pixels):
        assert pixels[0, 0].tolist() == [200, 0, 9]
        pixels[:] = 0
        return result

    np.testing.assert_allclose(track_frames(detect_boxes).boxes, BOXES[:count], atol=0.01)
    assert FRAME.any()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, r"must return \(xyxy, scores\).*NoneType"),
        ((BOXES, [0.9]), "2 boxes and 1 scores"),
        ((BOXES, [90, 80]), r"must be in 0\.\.1"),
        (([[100, 20, 40, 100]], [0.9]), "not as a corner and size"),
        ((BOXES * np.nan, [0.9, 0.8]), "without NaN"),
        ((BOXES / 200, [0.9, 0.8]), "must be in pixels"),
        (supervision.Detections(BOXES, class_id=np.array([0, 2])), r"classes \[0, 2\] without names"),
    ],
)
def test_unusable_results_are_refused(result, message):
    with pytest.raises(InputError, match=message):
        track_frames(lambda _: result)
