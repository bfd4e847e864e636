import numpy as np
import pytest
from PIL import Image

from reidmix import Tracker, Video
from reidmix.detection.detectors import NetworkDetector
from reidmix.media.clips import open_video_writer
from reidmix.tracking.videos import track_video
from support.detectors import BlobNetwork, draw_blobs

SIZE = (640, 360)


def track_blobs(path, boxes_by_frame, frame_rate):
    with path.open("wb") as file, open_video_writer(file, SIZE, frame_rate) as write_frame:
        for index, boxes in enumerate(boxes_by_frame):
            write_frame(Image.fromarray(draw_blobs(boxes, SIZE)), index / frame_rate)
    batches = track_video(Video(path), Tracker(NetworkDetector("blobs", BlobNetwork(), 5)))
    return list({tracklet.id: tracklet for batch in batches for tracklet in batch.tracklets}.values())


@pytest.mark.parametrize("frame_rate", [0.2, 2, 25])
def test_people_who_are_in_one_frame_each_are_found_at_any_stored_rate(tmp_path, caplog, frame_rate):
    origins = np.random.default_rng(0).uniform((10, 10), (200, 260), (30 if frame_rate > 2 else 12, 2, 2))
    origins[:, 1, 0] += 300
    boxes_by_frame = np.concatenate([origins, origins + np.array([30, 80])], 2)
    tracklets = track_blobs(tmp_path / "a.mp4", boxes_by_frame, frame_rate)
    rows = np.concatenate([tracklet.rows for tracklet in tracklets])
    for number, boxes in enumerate(boxes_by_frame, 1):
        offsets = rows[rows["frame"] == number]["box"][:, None, :2] - boxes[:, :2]
        assert np.abs(offsets).max(2).min(0).max() < 6
    assert all(crop.second == pytest.approx((crop.frame - 1) / frame_rate) for t in tracklets for crop in t.crops)
    assert max(tracklet.time_span[1] for tracklet in tracklets) == pytest.approx((len(origins) - 1) / frame_rate)
    assert ("is a time-lapse" in caplog.text) == (frame_rate > 2)


def test_runners_are_not_a_time_lapse(tmp_path, caplog):
    lefts = [8 * index % 600 for index in range(150)]
    tracklets = track_blobs(
        tmp_path / "a.mp4", [[(x, 50, x + 40, 170), (600 - x, 200, 640 - x, 320)] for x in lefts], 25
    )
    assert "time-lapse" not in caplog.text
    assert sum(len(tracklet.rows) for tracklet in tracklets) > 200
