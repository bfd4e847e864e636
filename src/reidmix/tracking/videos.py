"""Offline tracking of a whole video into tracklets."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing

from reidmix.media.frames import Frame
from reidmix.media.tracklets import CROP_BATCH_SIZE, Tracklet, TrackletBatch
from reidmix.media.video import Video
from reidmix.progress import Progress, log
from reidmix.runtime.cpu_workers import iterate_in_thread, run_single_threaded
from reidmix.tracking.stitching import Stitcher
from reidmix.tracking.time_lapse import TimeLapseDetected, TimeLapseMonitor, TimeStretcher
from reidmix.tracking.tracker import Tracker

CHECKPOINT_INTERVAL_SECONDS = 60.0  # of video between batches
_RESUME_OVERLAP_SECONDS = 5.0  # tracked again on resume, so that stored tracks are recognised and extended
_MIN_VIDEO_SECONDS = 1.0  # in a shorter video, one confident detection is a person
_DECODED_FRAME_COUNT, _SCANNED_FRAME_COUNT = 14, 3  # that wait for the next stage


def track_video(
    video: Video, tracker: Tracker, first_frame: int = 1, extract_crops: bool = True
) -> Iterator[TrackletBatch]:
    """Each batch contains the ended tracklets, and the final part of each active one."""
    monitor = TimeLapseMonitor(video, tracker.detector)
    try:
        for batch in _track_frames(_read_frames(video, first_frame), tracker, extract_crops, monitor):
            monitor.is_enabled &= not batch.tracklets  # starting again would add those twice
            yield batch
    except TimeLapseDetected:
        log.warning("%s: is a time-lapse, so every frame is analysed. For true times, give its --fps", video.path)
        stretcher, monitor.is_enabled = TimeStretcher(), False
        frames = stretcher.stretch_frames(_read_frames(video, first_frame))
        for batch in _track_frames(frames, tracker, extract_crops, monitor):
            yield batch._replace(tracklets=list(map(stretcher.restore_tracklet, batch.tracklets)))


def _read_frames(video: Video, first_frame: int) -> Iterator[Frame]:
    is_short = len(video) < _MIN_VIDEO_SECONDS * video.frame_rate
    with Progress(f"Tracking {video.path.name}", len(video)) as progress:
        for frame in video:
            progress.advance(1)
            if frame.number >= first_frame:
                frame.interval = math.inf if is_short else frame.interval
                yield frame


def _track_frames(
    frames: Iterable[Frame], tracker: Tracker, extract_crops: bool, monitor: TimeLapseMonitor
) -> Iterator[TrackletBatch]:
    """Decoding, scanning and association each have a thread."""
    tracker.reset()
    stitcher, ended = Stitcher(tracker.associator.impostor_similarity, extract_crops, tracker.regions), list[Tracklet]()
    checkpoint_time, final_time = None, stitcher.final_time
    with (
        closing(iterate_in_thread(iter(frames), _DECODED_FRAME_COUNT)) as decoded_frames,
        closing(iterate_in_thread(tracker.scanner.scan_frames(decoded_frames), _SCANNED_FRAME_COUNT)) as scans,
    ):
        for frame, scan in scans:
            monitor.check_scan(frame, scan)
            ended += stitcher.add_step(frame, run_single_threaded(tracker.process_frame, frame, scan))
            checkpoint_time = checkpoint_time or frame.second + CHECKPOINT_INTERVAL_SECONDS
            is_due = frame.second >= checkpoint_time or sum(len(t.crops) for t in ended) >= CROP_BATCH_SIZE
            if final_time < (final_time := stitcher.final_time) and is_due:
                resume_frame = stitcher.find_frame_number(final_time - _RESUME_OVERLAP_SECONDS)
                yield TrackletBatch([*ended, *stitcher.list_open_tracklets()], resume_frame)
                ended, checkpoint_time = [], None
    yield TrackletBatch(ended + stitcher.flush_tracklets())
