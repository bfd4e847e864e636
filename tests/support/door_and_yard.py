"""A gallery of two videos with three tracks each. The yard's file and camera names need escaping."""

from datetime import UTC, datetime

from reidmix import Gallery
from support.injection_payload import INJECTION_PAYLOAD
from support.synthetic_video import write_video_with_boxes

FORMULA = "=1+1"  # the yard's camera name, which a spreadsheet would evaluate


def create_door_and_yard_gallery(root, model):
    """Person 0 is tracks 1 and 3 at the door. An hour later, the yard's simultaneous tracks 7 and 8 look the same."""
    door = write_video_with_boxes(root, "door", [(1, 0, 1, 10, 10), (2, 1, 5, 30, 120), (3, 0, 21, 30, 200)])
    yard = write_video_with_boxes(
        root, INJECTION_PAYLOAD, [(1, 2, 1, 30, 10), (7, 0, 11, 20, 100), (8, 0, 15, 30, 200)]
    )
    gallery = Gallery(root / "gallery")
    gallery.index(door[0], boxes=door[1], model=model, start="2026-03-01T08:00Z")
    gallery.index(yard[0], boxes=yard[1], camera=FORMULA, start=datetime(2026, 3, 1, 9, tzinfo=UTC))
    return gallery
