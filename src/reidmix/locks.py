"""Polling for locks, so that SIGINT or a server shutdown can abort the wait."""

import math
import time
from pathlib import Path

from reidmix.errors import InputError

_abort_deadlines: dict[Path, float] = {}  # by resolved directory, on `time.monotonic`


class LockWaitAborted(InputError):
    """The process is stopping, and another one still holds the lock."""

    def __init__(self, directory: Path) -> None:
        super().__init__(f"{directory}: stopped while another process held its lock; what was committed is kept")


def schedule_abort(directory: Path, delay_seconds: float) -> None:
    """After `delay_seconds`, make every thread of this process stop waiting for a lock in `directory`."""
    _abort_deadlines.setdefault(directory.resolve(), time.monotonic() + delay_seconds)


def cancel_abort(directory: Path) -> None:
    _abort_deadlines.pop(directory.resolve(), None)


def is_aborted(directory: Path) -> bool:
    return time.monotonic() > _abort_deadlines.get(directory.resolve(), math.inf)
