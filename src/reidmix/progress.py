"""Progress reporting with an ETA on stderr: a bar on a TTY, and periodic log lines otherwise."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from rich import progress as rich_progress
from rich.console import Console

log = logging.getLogger("reidmix")
LOG_INTERVAL_SECONDS = 30
# Called with the label and the completed fraction of the outermost `Progress` in this context.
listener: ContextVar[Callable[[str, float], None] | None] = ContextVar("listener", default=None)
_is_active: ContextVar[bool] = ContextVar("is_active", default=False)


@contextmanager
def suppress_logger(logger_name: str) -> Iterator[None]:
    """Temporarily set the level of the logger `logger_name` to ERROR."""
    previous_level = (logger := logging.getLogger(logger_name)).level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


class Progress:
    """Tracks `total` units of work. Silent when nested, or if the `reidmix` logger has INFO disabled."""

    def __init__(self, label: str, total: int, completed: int = 0) -> None:
        self.label, self.total, self.completed = label, total, completed
        self.last_log_time = time.monotonic()
        self.samples = deque([(self.last_log_time, completed)], maxlen=50)  # sliding window for the rate estimate
        self.listener = None if _is_active.get() else listener.get()
        self.is_visible = log.isEnabledFor(logging.INFO) and not (_is_active.get() or self.listener)
        self.bar: rich_progress.Progress | None = None

    def __enter__(self) -> Self:
        if self.is_visible or self.listener:
            _is_active.set(True)
        if self.is_visible and sys.stderr.isatty():
            columns = (
                rich_progress.BarColumn(bar_width=20),
                rich_progress.TextColumn("{task.description}", markup=False),
            )
            console = Console(stderr=True)
            self.bar = rich_progress.Progress(
                *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2
            )
            self.bar.add_task(self.label, total=self.total, completed=self.completed)
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_visible or self.listener:
            _is_active.set(False)
        if self.bar:
            self.bar.stop()

    def advance(self, amount: int, detail: str = "") -> None:
        self.completed += amount
        if self.listener:
            self.listener(self.label, self.completed / self.total)
        if not self.is_visible:
            return
        now = time.monotonic()
        window_start, completed_at_start = self.samples[0]
        remaining_seconds = (now - window_start) * (self.total - self.completed) / (self.completed - completed_at_start)
        self.samples.append((now, self.completed))
        text = f"{self.label}: {self.completed / self.total:.0%}, {format_duration(remaining_seconds)} left"
        text += f"; {detail}" if detail else ""
        if self.bar:
            self.bar.update(self.bar.task_ids[0], completed=self.completed, description=text)
        elif now - self.last_log_time >= LOG_INTERVAL_SECONDS:
            self.last_log_time = now
            log.info("%s", text)
