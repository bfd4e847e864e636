"""A live stream from the built-in tracker stores the same tracks as a file of the same frames."""

import numpy as np
import pytest

from reidmix import Encoder, Gallery, Video
from reidmix.matching.similarity import l2_normalize
from reidmix.media.box_files import read_boxes
from support.detectors import GroundTruthDetector
from support.galleries import read_blobs
from support.synthetic_video import write_video_with_boxes


def embed_by_position(_encoder, _image, boxes, **_):
    """After an occlusion at x = 41 to 60, the embedding is unreliable at first, so the tracker starts a new track."""
    original, unreliable = np.float32([1, 0]), np.float32([0.3, 0.95])
    vectors = [original if x < 45 else unreliable if x < 66 else original + unreliable for x in boxes[:, 0]]
    return l2_normalize(np.array(vectors))


def list_frame_ranges(gallery):
    return sorted(tuple(blob.segment_boxes[0]["frame"][[0, -1]].tolist()) for blob in read_blobs(gallery).values())


@pytest.fixture
def index_both_ways(tmp_path):
    """A function that indexes a video as a file and as a stream. It returns both galleries, and the tracker's steps."""

    def index_both_ways(tracks):
        path, boxes = write_video_with_boxes(tmp_path, "door", tracks, 80)
        detector, steps = GroundTruthDetector(read_boxes(boxes, Video(path)), noise=0), []
        with Gallery(tmp_path / "file") as file_gallery, Gallery(tmp_path / "live") as live_gallery:
            for gallery in (file_gallery, live_gallery):
                gallery.create("fast")
                gallery.model_cache.detectors[None] = detector
            file_gallery.index(path)
            tracker, stream = live_gallery.tracker(), live_gallery.get_stream("door")
            for frame in Video(path):
                frame_tracks = tracker.update(frame, channels="rgb", time=frame.second)
                steps.append(tracker.last_step)
                stream.add_step(frame, tracker.last_step, frame_tracks)
        return file_gallery, live_gallery, steps

    return index_both_ways


def test_stream_applies_track_merges(index_both_ways, monkeypatch):
    monkeypatch.setattr(Encoder, "embed_boxes", embed_by_position)
    file_gallery, live_gallery, steps = index_both_ways([(1, 0, 1, 30, 10), (1, 0, 41, 80, 20)])
    assert [(lost.id, new.id) for step in steps for lost, new in step.result.merged] == [(1, 2)]
    assert list_frame_ranges(live_gallery) == [(1, 80)]
    (file_blob,), (live_blob,) = read_blobs(file_gallery).values(), read_blobs(live_gallery).values()
    (first_merged_box,) = live_blob.segment_boxes[0]["box"][live_blob.segment_boxes[0]["frame"] == 41]
    assert first_merged_box[0] == pytest.approx(61, abs=0.5)  # interpolating across the merged track gives less
    np.testing.assert_array_equal(live_blob.segment_boxes[0]["frame"], file_blob.segment_boxes[0]["frame"])


@pytest.mark.parametrize(("last_frame", "expected_ranges"), [(13, [(1, 80)]), (14, [(1, 80), (10, 14)])])
def test_stream_discards_tracks_below_the_minimum_length(index_both_ways, last_frame, expected_ranges):
    file_gallery, live_gallery, steps = index_both_ways([(1, 0, 1, 80, 10), (2, 1, 10, last_frame, 200)])
    assert {track.id for step in steps for track in step.result.assignments} == {1, 2}  # both are confirmed
    assert list_frame_ranges(live_gallery) == expected_ranges
    assert list_frame_ranges(file_gallery) == expected_ranges
