"""A live camera's state, derived from what its two threads last did. A thread that hangs cannot keep it "live"."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

CameraState = Literal["connecting", "live", "overloaded", "stalled", "reconnecting", "failing"]

STALL_SECONDS = 5.0  # without a video frame
RECOVERY_SECONDS = 5.0  # without an error. It exceeds the time to a track's first commit, so the state does not flap
WINDOW_SECONDS = 10.0  # over which the load is measured
MIN_ANALYSED_SHARE = 0.5  # of the frames that the detector's rate asks for
MAX_DECODING_SHARE = 0.9  # of the time. Above it, the stream's backlog grows
_MIN_DUE_FRAMES = 4  # in the window, for a share to be meaningful


class Condition(NamedTuple):
    state: CameraState
    problem: str = ""


class CameraMonitor:
    def __init__(self, is_due: Callable[[float], bool], clock: Callable[[], float] = time.monotonic) -> None:
        """`is_due(seconds)` returns whether the tracker samples a frame that long after its last one."""
        self._is_due, self._clock, self._lock = is_due, clock, threading.Lock()
        self._stream_condition: Condition | None = Condition("connecting")
        self._frame_time = self._due_time = -math.inf
        self._error, self._first_success_time = "", math.inf  # the first success since that error
        self._restart_window()

    def _restart_window(self) -> None:
        self._window_start = self._clock()
        self._due_frames, self._analysed_frames, self._decoding_seconds = (_WindowedSum() for _ in range(3))

    def record_frame(self, decoding_seconds: float) -> None:
        with self._lock:
            if self._stream_condition:
                self._restart_window()
            self._stream_condition, self._frame_time = None, (now := self._clock())
            self._decoding_seconds.add_value(now, decoding_seconds)
            if self._is_due(now - self._due_time):
                self._due_time = now
                self._due_frames.add_value(now, 1)

    def record_stream_failure(self, condition: Condition) -> None:
        with self._lock:
            self._stream_condition = condition

    def record_analysis(self) -> None:
        """A frame was tracked and passed to the gallery."""
        with self._lock:
            if self._error and self._first_success_time == math.inf:
                self._restart_window()
            self._first_success_time = min(self._first_success_time, now := self._clock())
            self._analysed_frames.add_value(now, 1)

    def record_error(self, message: str) -> None:
        """Tracking or storing a frame failed."""
        with self._lock:
            self._error, self._first_success_time = message, math.inf

    def get_condition(self) -> Condition:
        with self._lock:
            now = self._clock()
            if self._stream_condition:
                return self._stream_condition
            if now - self._frame_time > STALL_SECONDS:
                return Condition("stalled", f"no video frame for over {STALL_SECONDS:g} s")
            if self._error and now - self._first_success_time < RECOVERY_SECONDS:
                return Condition("failing", self._error)
            if problem := self._find_overload(now):
                return Condition("overloaded", problem)
            return Condition("connecting" if self._first_success_time == math.inf else "live")

    def _find_overload(self, now: float) -> str:
        seconds = min(now - self._window_start, WINDOW_SECONDS)
        if seconds < WINDOW_SECONDS / 2:
            return ""
        if self._decoding_seconds.get_total(now) > MAX_DECODING_SHARE * seconds:
            return "this computer cannot decode the stream as fast as it arrives"
        due_count, analysed_count = self._due_frames.get_total(now), self._analysed_frames.get_total(now)
        if due_count >= _MIN_DUE_FRAMES and analysed_count < MIN_ANALYSED_SHARE * due_count:
            rates = f"{analysed_count / seconds:.1f} of {due_count / seconds:.1f} frames a second are analysed"
            return f"{rates}; this computer is too busy, or another program holds the gallery's lock"
        return ""


class _WindowedSum:
    """The sum of the values of the last `WINDOW_SECONDS`."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, float]] = deque()

    def add_value(self, now: float, value: float) -> None:
        self._entries.append((now, value))
        while self._entries[0][0] <= now - WINDOW_SECONDS:
            self._entries.popleft()

    def get_total(self, now: float) -> float:
        return sum(value for timestamp, value in self._entries if timestamp > now - WINDOW_SECONDS)
