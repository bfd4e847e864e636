"""Searching and erasing the tracks that `Gallery.add` receives."""

import numpy as np
import pytest

from reidmix import Gallery, InputError
from reidmix.data.synthetic import SITES
from reidmix.data.synthetic_video import draw_frames
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.media.images import read_image
from support.galleries import query_column
from support.three_cameras import build_trajectories, draw_photo


@pytest.fixture
def gallery(site_gallery):
    return site_gallery


class TestLiveFrames:
    @staticmethod
    def add_frames(gallery, person_indices, start, seconds, camera="gate"):
        for frame_index, (image, rows) in enumerate(draw_frames(SITES[0], build_trajectories(person_indices), seconds)):
            gallery.add(
                np.asarray(image),
                xywh_to_xyxy(rows["box"]),
                rows["track"],
                channels="rgb",
                camera=camera,
                time=1.8e9 + start + frame_index / 10,
            )

    def test_ended_track_is_searchable_and_has_a_stored_frame(self, gallery):
        reader = Gallery(gallery.path)
        self.add_frames(gallery, [3, 2], 0, 1)
        assert len(reader) == 4
        self.add_frames(gallery, [], 1, 1.2)
        best = reader.search(draw_photo(3))[0].matches[0]
        assert best.camera == "gate"
        assert best.grade == "likely"
        assert best.start.timestamp() == 1.8e9
        assert best.last_second == pytest.approx(0.9)
        assert read_image(reader.create_renderer(blur=False).render_sighting(best.sighting).frame).size == (640, 360)

    def test_track_erased_while_in_view_stays_erased(self, gallery):
        frames = enumerate(draw_frames(SITES[0], build_trajectories([3, 2]), 5))
        for frame_index, (image, rows) in frames:
            gallery.add(
                image, xywh_to_xyxy(rows["box"]), rows["track"], channels="rgb", camera="gate", time=frame_index / 10
            )
            if frame_index == 25:
                Gallery(gallery.path).forget(photos=draw_photo(3))
        gallery.flush()
        assert query_column(gallery, "SELECT last_second FROM segments WHERE sighting_id > 4") == [4.9]

    def test_invalid_ids_raise_input_error(self, gallery):
        for ids, message in (
            ([1], "2 boxes and 1 ids"),
            ([1, 1], "two boxes in one frame"),
            ([1, 2.5], "must be an integer"),
        ):
            with pytest.raises(InputError, match=message):
                gallery.add(draw_photo(0), [[0, 0, 9, 9]] * 2, ids, channels="rgb", camera="gate")
