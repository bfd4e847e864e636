"""Write unlabelled crops for distillation: a few of each track that the tracker finds in a video.

python benchmarks/video_crops.py VIDEO OUTPUT_DIRECTORY [--detector DIRECTORY]
"""

from pathlib import Path

import numpy as np
from common import create_parser
from PIL import Image

import reidmix
from reidmix.jobs.track import compute_track_rows
from reidmix.matching.similarity import sample_evenly
from reidmix.media.box_table import BoxRows
from reidmix.media.boxes import clip_boxes, crop_boxes, xywh_to_xyxy
from reidmix.media.images import shrink_image

MAX_CROPS_PER_TRACK = 16
MIN_HEIGHT = 48  # pixels
MAX_SIZE = (128, 256)  # width, height


def select_rows(rows: BoxRows) -> BoxRows:
    """Return up to MAX_CROPS_PER_TRACK evenly spaced rows of each track, among boxes of at least MIN_HEIGHT."""
    rows = rows[rows["box"][:, 3] >= MIN_HEIGHT]
    tracks = [rows[rows["track"] == track] for track in np.unique(rows["track"])]
    return np.concatenate([rows[:0], *(track[sample_evenly(len(track), MAX_CROPS_PER_TRACK)] for track in tracks)])


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--detector")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True)
    video = reidmix.Video(options.video)
    rows = select_rows(compute_track_rows(video, reidmix.Tracker(options.detector)))
    for frame in video:
        if len(frame_rows := rows[rows["frame"] == frame.number]):
            boxes, is_valid = clip_boxes(xywh_to_xyxy(frame_rows["box"]), frame.width, frame.height)
            for track, crop in zip(
                frame_rows["track"][is_valid], crop_boxes(frame.rgb(), boxes[is_valid]), strict=True
            ):
                path = options.output_directory / f"track{track}-frame{frame.number}.jpg"
                shrink_image(Image.fromarray(crop), MAX_SIZE).save(path, quality=95)
    print(f"{options.output_directory}: {len(rows):,} crops of {len(np.unique(rows['track'])):,} tracks")


if __name__ == "__main__":
    main()
