"""Live cameras. One thread reads each stream and keeps only its latest frame; another tracks that and stores it."""

import copy
import logging
import math
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import av
from av.container import InputContainer

from reidmix.errors import InputError
from reidmix.gallery.gallery import Gallery
from reidmix.media.frames import Frame
from reidmix.progress import log
from reidmix.runtime.cpu_workers import run_single_threaded
from reidmix.server.workers.camera_state import CameraMonitor, Condition
from reidmix.storage.health import check_writable
from reidmix.tracking.tracker import Tracker, TrackerStep

MIN_FREE_BYTES = 16_000_000  # with fewer, a disk counts as full
# Seconds without a video frame, after which the stream is opened again. The first must wait for a key frame.
FRAME_TIMEOUT_SECONDS, FIRST_FRAME_TIMEOUT_SECONDS = 10.0, 30.0
ERROR_RETRY_SECONDS = 1.0
_RECORDING_STATES = ("live", "overloaded")
_READ_TIMEOUT_SECONDS = 5  # without any data
_MAX_RETRY_SECONDS = 5
_STREAM_SCHEMES = ("rtsp://", "rtsps://", "rtmp://", "http://", "https://", "srt://", "udp://")
_PROTOCOLS = "rtsp,rtsps,rtp,srtp,rtmp,http,https,srt,tcp,udp,tls,crypto"  # so a playlist cannot name a local file
_DEVICE_FORMATS = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}


def parse_cameras(options: Sequence[str]) -> dict[str, str]:
    """NAME=ADDRESS, or NAME=env:VARIABLE. An address may hold a password, so no message repeats one."""
    cameras: dict[str, str] = {}
    for option in options:
        name, _, address = option.partition("=")
        if not (re.fullmatch(r"\w[\w .-]*", name) and address):
            raise InputError("--camera takes NAME=ADDRESS, such as door=rtsp://host/path")
        if address.startswith("env:"):
            address = os.environ.get(address.removeprefix("env:"), "")
        if not (address.lower().startswith((*_STREAM_SCHEMES, "/dev/", "video=")) or address.isdecimal()):
            raise InputError(
                f"camera {name}: its address must begin with {', '.join(_STREAM_SCHEMES)}, or name a device"
            )
        if name.casefold() in map(str.casefold, cameras):
            raise InputError(f"camera {name}: is given twice")
        cameras[name] = address
    return cameras


def find_disk_problem(directory: Path) -> str:
    """Return a message if the disk that holds `directory` is full or cannot be reached, or else an empty string."""
    try:
        free_bytes = shutil.disk_usage(directory).free
    except OSError as error:
        return f"the gallery's disk cannot be reached: {error.strerror}"
    return f"the gallery's disk is full: {free_bytes / 1e6:.0f} MB are free" if free_bytes < MIN_FREE_BYTES else ""


class _VideoStalled(Exception):
    """A stream delivers packets, such as audio, but no video frame."""


class Camera:
    def __init__(self, name: str, address: str, gallery: Gallery, tracker: Tracker) -> None:
        self.name, self._address, self._gallery, self._tracker = name, address, gallery, tracker
        self._monitor = CameraMonitor(lambda seconds: tracker.scanner.has_interval_elapsed(seconds))
        self._logged_condition = Condition("connecting")
        self.lag: float | None = None  # seconds from a frame's arrival until it was stored
        self.people = 0  # in view
        self.frame: Frame | None = None  # the latest that was tracked
        self._latest_frame: tuple[Frame, float] | None = None  # with the time at which it was due
        self._tracked_time = -math.inf
        self._frame_arrived, self._stopped = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=loop, daemon=True) for loop in (self._run_read_loop, self._run_track_loop)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def request_stop(self) -> None:
        self._stopped.set()

    def wait_until_stopped(self) -> None:
        for thread in self._threads:
            thread.join(_READ_TIMEOUT_SECONDS + 1)

    def get_condition(self) -> Condition:
        condition = self._monitor.get_condition()
        if condition.state in _RECORDING_STATES and (problem := find_disk_problem(self._gallery.path)):
            return Condition("failing", problem)
        return condition

    def get_status(self) -> dict[str, Any]:
        state, problem = self.get_condition()
        is_recording = state in _RECORDING_STATES
        lag = round(self.lag, 2) if is_recording and self.lag is not None else None
        people = self.people if is_recording else 0
        return {"name": self.name, "state": state, "problem": problem, "lag": lag, "people": people}

    def get_preview_frame(self) -> Frame | None:
        """Return the latest tracked frame with the current privacy masks, which may be newer than the frame."""
        if frame := copy.copy(self.frame):
            frame.privacy_masks = self._gallery.get_stream(self.name).read_regions().privacy_masks
        return frame

    def log_state_change(self) -> None:
        condition = self.get_condition()
        # A problem's text may hold measurements, which change all the time.
        if _strip_numbers(condition) != _strip_numbers(self._logged_condition):
            self._logged_condition = condition
            level = logging.WARNING if condition.problem else logging.INFO
            log.log(level, "camera %s: %s", self.name, ": ".join(filter(None, condition)))

    def _run_read_loop(self) -> None:
        delay = 0.5
        while not self._stopped.is_set():
            previous_frame = self._latest_frame
            try:
                self._read_stream()
                condition = Condition("reconnecting", "the stream ended")
            except _VideoStalled:
                condition = Condition("stalled", "the stream is open, but sends no video frame")
            except av.ExitError:  # how PyAV reports its timeout
                condition = Condition("reconnecting", f"no data for {_READ_TIMEOUT_SECONDS} s")
            except Exception as error:  # its text may hold the address, and so a password
                problem = getattr(error, "strerror", None) or "it sends no video that can be read"
                condition = Condition("reconnecting", problem)
            self._monitor.record_stream_failure(condition)
            delay = min(2 * delay, _MAX_RETRY_SECONDS) if self._latest_frame is previous_frame else 1
            self._stopped.wait(delay)

    def _read_stream(self) -> None:
        address, device_format = self._address, None
        options = {"rtsp_transport": "tcp", "protocol_whitelist": _PROTOCOLS, "analyzeduration": "500000"}
        if "://" not in address:
            device_format, options = _DEVICE_FORMATS.get(sys.platform), {}
            address = f"/dev/video{address}" if address.isdecimal() and device_format == "v4l2" else address
        with av.open(address, "r", device_format, options, timeout=_READ_TIMEOUT_SECONDS) as container:
            stream, time_origin, previous_timestamp = container.streams.video[0], math.inf, math.inf
            is_recorded = bool(container.duration)  # a file on a web server, which is played at its own pace
            for av_frame, decoding_seconds in self._decode_frames(container, stream):
                now, timestamp = time.time(), av_frame.time or 0
                if time_origin == math.inf or not is_recorded:
                    time_origin = now - timestamp
                if self._stopped.wait(max(0, time_origin + timestamp - now)):
                    return
                self._monitor.record_frame(decoding_seconds)
                frame = Frame(1, 0, av_frame, float(stream.sample_aspect_ratio or 1))
                # The stream's own interval: that of the tracked frames grows when the scene is idle or the load high.
                frame.interval, previous_timestamp = max(1e-3, timestamp - previous_timestamp), timestamp
                self._latest_frame = frame, time_origin + timestamp
                self._frame_arrived.set()

    def _decode_frames(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yield each frame with the seconds spent decoding it. Raise `_VideoStalled` if only other packets arrive."""
        deadline = time.monotonic() + FIRST_FRAME_TIMEOUT_SECONDS
        for packet in container.demux():  # of all streams: PyAV would skip the others without ever returning
            if self._stopped.is_set():
                return
            start_time, av_frames = time.monotonic(), []
            if packet.stream is stream:
                with suppress(av.InvalidDataError):
                    av_frames = stream.decode(packet)
            decoding_seconds = time.monotonic() - start_time
            for av_frame in av_frames:
                yield av_frame, decoding_seconds / len(av_frames)
                deadline = time.monotonic() + FRAME_TIMEOUT_SECONDS
            if time.monotonic() > deadline:
                raise _VideoStalled

    def _run_track_loop(self) -> None:
        needs_write_check = False
        while not self._stopped.is_set():
            try:
                if needs_write_check:  # most frames commit nothing, so their success says nothing about the disk
                    check_writable(self._gallery.database)
                    needs_write_check = False
                self._track_latest_frame()
            except Exception as error:  # the thread must outlive any failure of the detector, the model or the disk
                needs_write_check = isinstance(error, InputError | OSError)
                self._monitor.record_error(str(error) if needs_write_check else f"{type(error).__name__}: {error}")
                self._stopped.wait(ERROR_RETRY_SECONDS)

    def _track_latest_frame(self) -> None:
        if not self._frame_arrived.wait(1) or not self._latest_frame:
            self._gallery.flush(self.name)  # no frame will say that its tracks have ended
            return
        self._frame_arrived.clear()
        frame, frame_time = self._latest_frame
        if frame_time < self._tracked_time:  # the computer's clock was set back
            self._tracker.reset()
        self._tracked_time = frame_time
        if self._tracker.scanner.is_due(frame_time):
            self._tracker.regions = self._gallery.get_stream(self.name).read_regions()
            tracks = run_single_threaded(partial(self._tracker.update, frame, channels="rgb", time=frame_time))
            self._gallery.get_stream(self.name).add_step(frame, cast(TrackerStep, self._tracker.last_step), tracks)
            self.frame, self.people, self.lag = frame, len(tracks.ids), time.time() - frame_time
            self._monitor.record_analysis()


def _strip_numbers(condition: Condition) -> Condition:
    return condition._replace(problem=re.sub(r"[\d.]+", "", condition.problem))
