"""Waiting for SQLite's own locks in short steps, so that SIGINT or a server's shutdown can abort the wait."""

import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from reidmix import locks

POLL_SECONDS = 0.25  # SQLite's own busy timeout. Python handles no signal while SQLite waits
BUSY_TIMEOUT_SECONDS = 600  # for a writer that does not take the gallery's lock, such as the sqlite3 shell


def retry_while_busy[Result](directory: Path, operation: Callable[[], Result]) -> Result:
    """Call `operation` until the SQLite database in `directory` is not locked, or `BUSY_TIMEOUT_SECONDS` pass.

    Its connection must have `POLL_SECONDS` as its timeout.
    """
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while True:
        try:
            return operation()
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
        if locks.is_aborted(directory):
            raise locks.LockWaitAborted(directory)
