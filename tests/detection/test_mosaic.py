import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reidmix.detection.mosaic import Region, detect_regions, merge_regions, pack_rectangles, split_region
from reidmix.media.boxes import compute_areas, compute_intersection_areas
from reidmix.media.frames import Frame
from support.detectors import BlobNetwork, draw_blobs


@given(st.lists(st.tuples(st.integers(1, 832), st.integers(1, 480)), max_size=30))
def test_packed_rectangles_are_disjoint_and_inside_their_canvases(sizes):
    sizes = np.array(sizes, np.intp).reshape(-1, 2)
    canvas_sizes, positions = pack_rectangles(sizes, BlobNetwork.widths, BlobNetwork.heights)
    boxes = np.hstack([positions[:, 1:], positions[:, 1:] + sizes])
    for index, (width, height) in enumerate(canvas_sizes):
        own = boxes[positions[:, 0] == index]
        assert width in BlobNetwork.widths
        assert height in BlobNetwork.heights
        assert (own[:, 2:] <= (width, height)).all()
        assert compute_intersection_areas(own[:, None], own).sum() == compute_areas(own).sum()


def test_close_ups_fill_most_of_their_canvases():
    sizes = np.random.default_rng(0).integers((80, 130), (130, 160), (40, 2))
    canvas_sizes, _ = pack_rectangles(sizes, BlobNetwork.widths, BlobNetwork.heights)
    assert sizes.prod(1).sum() > 0.75 * np.prod(canvas_sizes, 1).sum()


@given(st.integers(0, 999))
def test_merged_regions_contain_each_part_at_a_bounded_scale_and_cost_no_more(seed):
    rng = np.random.default_rng(seed)
    origins, scales = rng.uniform(0, 400, (20, 2)), rng.uniform(0.3, 2, 20)
    boxes = np.hstack([origins, origins + rng.uniform(30, 200, (20, 2))])
    regions = merge_regions(boxes, scales, 1.5)
    assert sum(compute_areas(box) * scale**2 for box, scale in regions) <= compute_areas(boxes) @ scales**2 + 1e-6
    for box, scale in zip(boxes, scales, strict=True):
        assert any(
            compute_intersection_areas(box, region.box) == compute_areas(box) and scale <= region.scale <= 1.5 * scale
            for region in regions
        )


def test_only_regions_that_overlap_enough_are_merged():
    regions = merge_regions(np.array([[0.0, 0, 90, 90], [20, 0, 110, 90], [100, 80, 190, 170]]), np.ones(3), 1)
    assert [region.box.tolist() for region in regions] == [[0, 0, 110, 90], [100, 80, 190, 170]]


@given(st.integers(100, 4000), st.integers(100, 2200), st.floats(0, 1), st.floats(0, 1))
def test_some_tile_contains_any_small_person(width, height, x, y):
    tiles = split_region(Region(np.array([0.0, 0, width, height]), 1), (832, 480), 1)
    person = np.tile([x * (width - 40), y * (height - 90)], 2) + np.array([0, 0, 40, 90])
    assert all((tile.compute_size(1) <= (832, 480)).all() for tile in tiles)
    assert max(compute_intersection_areas(person, tile.box) for tile in tiles) > 40 * 90 - 1e-6


def test_boxes_map_back_to_the_frame_and_only_inner_edges_truncate():
    boxes = np.array([[0.0, 100, 30, 180], [500, 300, 620, 620], [900, 50, 940, 150]])
    regions = [
        Region(np.array([0.0, 80, 90, 200]), 1.5),
        Region(np.array([400.0, 250, 700, 700]), 0.3),
        Region(np.array([850.0, 20, 920, 200]), 1),
    ]
    found, is_truncated = detect_regions(BlobNetwork(), Frame.from_array(draw_blobs(boxes, (1280, 720))), regions)
    np.testing.assert_allclose(found.boxes, [boxes[0], boxes[1], [900, 50, 920, 150]], atol=4)
    assert is_truncated.tolist() == [False, False, True]
