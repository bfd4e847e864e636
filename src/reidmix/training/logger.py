"""The metrics log of a run: one JSON line per step or validation, also written as TensorBoard events and a plot."""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from reidmix.files import attach_path_to_errors, open_atomic, write_text_atomically
from reidmix.reports.curves import draw_curves

Row = dict[str, Any]  # "stage", "step", and named metrics


class NullLogger:
    """A logger that discards all metrics, for all processes except the main one."""

    rows: Sequence[Row] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None: ...

    def log_metrics(self, stage: str, step: int, metrics: dict[str, float]) -> None: ...

    def write_curves(self) -> None: ...


class MetricsLogger(NullLogger):
    def __init__(self, run_directory: Path, retained_row_count: int) -> None:
        """Open the log and truncate it to `retained_row_count` rows, its length at the checkpoint being resumed."""
        self.run_directory, path = run_directory, run_directory / "log.jsonl"
        lines = path.read_text().splitlines(keepends=True)[:retained_row_count] if path.exists() else []
        lines = [line for line in lines if line.endswith("\n")]
        write_text_atomically(path, "".join(lines))
        self.file = path.open("a", buffering=1)
        for stale_file in (run_directory / "tensorboard").glob("events.out.tfevents.*"):
            stale_file.unlink()
        (run_directory / "tensorboard").mkdir(exist_ok=True)
        # SummaryWriter writes from a background thread, which would raise an unhandled exception on a full disk.
        self.event_writer = EventsWriter(str(run_directory / "tensorboard" / "events"))
        self.rows: list[Row] = []
        for line in lines:
            self._record_row(json.loads(line))

    def __exit__(self, *_: object) -> None:
        with attach_path_to_errors(self.run_directory), closing(self.event_writer):
            self.file.close()

    def log_metrics(self, stage: str, step: int, metrics: dict[str, float]) -> None:
        row = {"stage": stage, "step": step} | {name: float(f"{value:.6g}") for name, value in metrics.items()}
        with attach_path_to_errors(self.run_directory):
            self.file.write(json.dumps(row) + "\n")
            self._record_row(row)
            self.event_writer.flush()

    def _record_row(self, row: Row) -> None:
        self.rows.append(row)
        for name in row.keys() - {"stage", "step"}:
            summary = scalar(f"{row['stage']}/{name}", row[name])
            self.event_writer.write_event(Event(wall_time=time.time(), step=row["step"], summary=summary))

    def write_curves(self) -> None:
        if self.rows:
            with open_atomic(self.run_directory / "curves.png") as file:
                draw_curves(self.rows, file)
