"""Person tracking in a video, with output in MOTChallenge format."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from reidmix import outputs
from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.media.box_files import format_boxes
from reidmix.media.box_table import BOX_ROW_DTYPE, BoxRows
from reidmix.media.boxes import xywh_to_xyxy
from reidmix.media.clips import draw_box, open_video_writer
from reidmix.media.video import Video
from reidmix.models.encoder import Encoder
from reidmix.progress import Progress, log
from reidmix.tracking.tracker import Tracker
from reidmix.tracking.videos import track_video


@dataclass(frozen=True)
class TrackingSummary:
    frames: int
    tracks: int
    boxes: int


def track(
    footage: StrPath,
    out: StrPath,
    *,
    video: StrPath | None = None,
    detector: StrPath | None = None,
    model: StrPath | Encoder | None = None,
    fps: float | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> TrackingSummary:
    """Detect and track people in a video or a directory of frames. `video` is the path of an annotated MP4 copy."""
    if video is not None and Path(video).suffix.lower() != ".mp4":
        raise InputError(f"{video}: --video must name an .mp4 file")
    for path in (Path(name) for name in (out, video) if name is not None):
        if path.resolve() == Path(footage).resolve():
            raise InputError(f"{path}: is the input video; choose another output path")
        outputs.check_replaceable(path, overwrite)
    source = Video(footage, fps)
    tracker = Tracker(detector, model or "fast", device=device, precision=precision)
    rows = compute_track_rows(source, tracker)
    if not len(rows):
        log.warning("%s: no person was detected", footage)
    outputs.write_files({Path(out): format_boxes(rows)}, overwrite)
    if video is not None:
        with outputs.open_output(Path(video), overwrite) as file:
            _write_annotated_video(source, rows, file)
    return TrackingSummary(len(source), len(np.unique(rows["track"])), len(rows))


def compute_track_rows(video: Video, tracker: Tracker) -> BoxRows:
    """Return the box rows of all tracklets, sorted by frame."""
    rows_by_tracklet = {
        tracklet.id: tracklet.rows
        for chunk in track_video(video, tracker, extract_crops=False)
        for tracklet in chunk.tracklets
    }
    rows = np.concatenate([np.empty(0, BOX_ROW_DTYPE), *rows_by_tracklet.values()])
    return rows[np.argsort(rows["frame"], kind="stable")]


def _write_annotated_video(video: Video, rows: BoxRows, file: BinaryIO) -> None:
    size = (video.width * video.pixel_aspect, video.height)
    with open_video_writer(file, size, video.frame_rate) as add_frame, Progress("Drawing", len(video)) as progress:
        for frame in video:
            image = Image.fromarray(frame.rgb())
            frame_rows = rows[slice(*rows["frame"].searchsorted([frame.number, frame.number + 1]))]
            for box, track_id in zip(
                xywh_to_xyxy(frame_rows["box"]).tolist(), frame_rows["track"].tolist(), strict=True
            ):
                draw_box(image, box, track_id, str(track_id))
            add_frame(image, frame.second)
            progress.advance(1)
