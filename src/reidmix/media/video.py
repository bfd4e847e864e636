"""Decodes a video file or an image directory into frames with display rotation, 1-based numbers and timestamps."""

import hashlib
import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from numpy.typing import NDArray

from reidmix.errors import InputError
from reidmix.files import StrPath
from reidmix.media.frames import Frame
from reidmix.media.images import MAX_PIXELS, compute_content_hash, read_image
from reidmix.media.listing import read_frame_sequence
from reidmix.media.regions import Polygon
from reidmix.media.times import parse_time
from reidmix.progress import log

DEFAULT_FRAME_RATE = 25.0
_SKIPPED_PACKETS_WARNING = "skipped packets that are damaged, or that come before the first key frame"
_MAX_PENDING_PACKETS = 128


class UnreadableVideoError(InputError):
    """An error confined to one video, so that a job can continue with the others."""


class Video:
    """A video file or a directory of frame images. Iteration decodes it. `fps` overrides the stream's timestamps."""

    def __init__(self, path: StrPath, fps: float | None = None) -> None:
        if fps is not None and not 0 < fps < math.inf:
            raise InputError(f"--fps must be above 0, not {fps}")
        self.path, self.fps = Path(path), fps
        self.image_paths: list[Path] = []  # empty unless `path` is a directory
        self.creation_time: datetime | None = None
        self.privacy_masks: tuple[Polygon, ...] = ()  # applied to every frame
        self._logged_warnings: set[str] = set()
        with _wrap_video_errors():
            self._packet_count, self.first_packet_hash = (
                self._scan_directory() if self.path.is_dir() else self._scan_file()
            )
        with closing(iter(self)) as frames:
            if not (first_frame := next(frames, None)):
                raise UnreadableVideoError(f"{path}: contains no decodable frame")
        self.width, self.height, self.pixel_aspect = first_frame.width, first_frame.height, first_frame.pixel_aspect

    def __len__(self) -> int:
        """Return the packet count, which needs no decoding. It includes damaged packets, which yield no frame."""
        return self._packet_count

    def __iter__(self) -> Generator[Frame]:
        size, previous_second = None, -1 / self.frame_rate
        with _wrap_video_errors():
            for frame in self._read_images() if self.image_paths else self._decode_frames():
                if (size := size or (frame.width, frame.height)) != (frame.width, frame.height):
                    raise InputError(f"{self.path}: its size changes at frame {frame.number:,}; split it there")
                # The mean ignores uneven timestamps, and the latest gap ignores the pauses of a recording.
                mean_interval = (frame.second + 1 / self.frame_rate) / frame.number
                frame.interval, previous_second = min(mean_interval, frame.second - previous_second), frame.second
                frame.privacy_masks = self.privacy_masks
                yield frame

    def read_frames_between(self, start_time: float, end_time: float, anchor: tuple[int, float]) -> Iterator[Frame]:
        """Yield the frames from `start_time` to `end_time`, in seconds. `anchor` is (number, second) of any frame.

        If the packet timestamps agree with `anchor`, frame numbers are derived from them, and decoding seeks to
        `start_time`.
        """
        anchor_number, anchor_time = anchor
        if self.image_paths:
            frames = self._read_images(max(0, math.floor(start_time * self.frame_rate)))
        elif (
            self._uses_timestamps
            and anchor_number <= len(timestamps := self._packet_timestamps)
            and abs(timestamps[anchor_number - 1] - timestamps[0] - anchor_time) < 2e-3
        ):
            frames = self._decode_frames_from(start_time)
        else:
            frames = iter(self)
        with closing(frames):
            for frame in takewhile(lambda frame: frame.second <= end_time, frames):
                if frame.second >= start_time:
                    frame.privacy_masks = self.privacy_masks
                    yield frame

    @cached_property
    def _packet_timestamps(self) -> NDArray[np.float64]:
        with self._open_stream() as stream:
            packets = (
                packet
                for packet in self._demux_packets(stream)
                if packet and packet.size and not packet.is_discard and packet.pts is not None
            )
            pts_values = np.sort(np.fromiter((packet.pts for packet in packets), np.int64))
            timestamps = pts_values * float(stream.time_base or 0)
        return timestamps.astype(float) if (np.diff(timestamps) > 0).all() else np.empty(0)

    def _decode_frames_from(self, start_time: float) -> Generator[Frame]:
        timestamps = self._packet_timestamps
        with self._open_stream() as stream:
            for lead_seconds in (0, 12, start_time):  # some containers seek to a packet after the key frame
                stream.container.seek(
                    int((timestamps[0] + max(0, start_time - lead_seconds)) / stream.time_base), stream=stream
                )
                av_frames = (av_frame for av_frame in self._decode_packets(stream, False) if av_frame.pts is not None)
                first_frame = next(av_frames, None)
                if first_frame and cast(float, first_frame.time) - timestamps[0] <= max(0, start_time) + 1e-3:
                    break
            for av_frame in chain([first_frame] if first_frame else [], av_frames):
                timestamp = cast(float, av_frame.time)
                yield Frame(
                    1 + int(timestamps.searchsorted(timestamp - 1e-4)),
                    timestamp - timestamps[0],
                    av_frame,
                    float(stream.sample_aspect_ratio or 1),
                )

    def compute_content_hash(self) -> bytes:
        if self.image_paths:
            return hashlib.sha256(b"".join(map(compute_content_hash, self.image_paths))).digest()
        return compute_content_hash(self.path)

    def _scan_directory(self) -> tuple[int, bytes]:
        self.image_paths, frame_rate = read_frame_sequence(self.path)
        if not (self.fps or frame_rate):
            self._warn_default_frame_rate()
        self.frame_rate = self.fps or frame_rate or DEFAULT_FRAME_RATE
        return len(self.image_paths), compute_content_hash(self.image_paths[0])

    def _scan_file(self) -> tuple[int, bytes]:
        """Return the packet count and the first packet's hash, which does not change when frames are appended."""
        with self._open_stream() as stream:
            width, height = stream.codec_context.width, stream.codec_context.height
            if width * height > MAX_PIXELS:
                raise InputError(f"{self.path}: {width}×{height} is over the limit of {MAX_PIXELS:,} pixels")
            is_raw_stream = bool(stream.container.format.flags & av.format.Flags.no_timestamps.value)
            frame_rate = stream.codec_context.framerate if is_raw_stream else stream.guessed_rate or stream.average_rate
            # FFmpeg reports a default, not a stored value.
            if is_raw_stream and stream.codec_context.name == "mjpeg":
                frame_rate = None
            if is_raw_stream and not (self.fps or frame_rate):
                self._warn_default_frame_rate()
            self.frame_rate = float(self.fps or frame_rate or DEFAULT_FRAME_RATE)
            self._uses_timestamps = not (is_raw_stream or self.fps)
            with suppress(KeyError, InputError):
                creation_time = parse_time((stream.metadata | stream.container.metadata)["creation_time"])
                # An unset clock starts at 1970 or 2000.
                self.creation_time = creation_time if creation_time.year > 2000 else None
            packets = (
                packet for packet in self._demux_packets(stream) if packet and packet.size and not packet.is_discard
            )
            if (first_packet := next(packets, None)) is None:
                raise InputError(f"{self.path}: contains no frames")
            return 1 + sum(1 for _ in packets), hashlib.sha256(first_packet).digest()

    def _read_images(self, start_index: int = 0) -> Generator[Frame]:
        for index, image_path in enumerate(self.image_paths[start_index:], start_index):
            yield Frame.from_array(np.asarray(read_image(image_path)), "rgb", index / self.frame_rate, index + 1)

    def _decode_frames(self) -> Iterator[Frame]:
        with self._open_stream() as stream:
            stream.codec_context.thread_type = "AUTO"
            pixel_aspect = float(stream.sample_aspect_ratio or 1)
            # AVI stores only decoding timestamps.
            timestamp_field = "dts" if stream.container.format.name == "avi" else "pts"
            frame_time, offset = -1 / self.frame_rate, None
            for number, av_frame in enumerate(self._decode_packets(stream, timestamp_field == "pts"), 1):
                timestamp = getattr(av_frame, timestamp_field) if self._uses_timestamps and stream.time_base else None
                stream_time = None if timestamp is None else float(timestamp * stream.time_base)
                if stream_time is not None and offset is not None and stream_time + offset > frame_time:
                    frame_time = stream_time + offset
                else:
                    if stream_time is not None and offset is not None and stream_time + offset < frame_time - 0.5:
                        self._warn_once(f"timestamps decrease at frame {number:,}; continuing from the previous one")
                        offset = None
                    frame_time += 1 / self.frame_rate if offset is None or stream_time is None else 1e-3
                    if stream_time is not None and offset is None:
                        offset = frame_time - stream_time
                yield Frame(number, round(frame_time, 6), av_frame, pixel_aspect)

    def _decode_packets(self, stream: Any, in_pts_order: bool) -> Iterator[av.VideoFrame]:
        """Yield decoded frames. Threaded decoding hides errors, so a packet is lost if a later one decodes first."""
        pending_pts: list[int] = []  # of the packets buffered in the decoder
        for packet in self._demux_packets(stream):
            if in_pts_order and packet and packet.pts is not None and not packet.is_discard:
                pending_pts.append(packet.pts)
            try:
                av_frames = stream.decode(packet)
            except av.FFmpegError:
                av_frames = []
                self._warn_once(_SKIPPED_PACKETS_WARNING)
            for av_frame in av_frames:
                if av_frame.pts in pending_pts:
                    earlier_pts = pending_pts[: pending_pts.index(av_frame.pts)]
                    if lost_pts := [pts for pts in earlier_pts if pts < av_frame.pts]:
                        self._warn_once(_SKIPPED_PACKETS_WARNING)
                    pending_pts = [
                        pts for pts in pending_pts[-_MAX_PENDING_PACKETS:] if pts not in (av_frame.pts, *lost_pts)
                    ]
                yield av_frame

    def _demux_packets(self, stream: Any) -> Iterator[Any]:
        try:
            yield from stream.container.demux(stream)
        except av.InvalidDataError:
            self._warn_once("skipped damaged data at the end of the file")
            yield None  # flushes the decoder

    def _warn_default_frame_rate(self) -> None:
        self._warn_once(f"no frame rate is stored; assuming {DEFAULT_FRAME_RATE:g} fps, which --fps overrides")

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s: %s", self.path, message)

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        if not self.path.stat().st_size:
            raise InputError(f"{self.path}: the file is empty")
        try:
            # Pass a file object, because FFmpeg parses a name such as `a:b.mp4` as a URL. The protocol whitelist stops
            # playlists from opening other inputs.
            # Without correct_ts_overflow=0, FFmpeg treats a timestamp reset as a wraparound and adds a day.
            options = {"protocol_whitelist": "none", "correct_ts_overflow": "0"}
            with self.path.open("rb") as file, av.open(file, "r", options=options) as container:
                if not container.streams.video or not container.streams.video[0].codec_context:
                    raise InputError(f"{self.path}: contains no video")
                yield container.streams.video[0]
        except av.FFmpegError as error:
            raise InputError(f"{self.path}: unreadable video: {error.strerror}") from error


@contextmanager
def _wrap_video_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise UnreadableVideoError(str(error)) from error
    except OSError as error:
        raise UnreadableVideoError(f"{error.filename}: {error.strerror}") from error
