"""The training loop of all methods: steps, progress, validation, checkpoints and resuming."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from reidmix.errors import InputError
from reidmix.progress import Progress, log
from reidmix.training.budget import Pacer
from reidmix.training.logger import MetricsLogger, NullLogger
from reidmix.training.run_directory import RunDirectory
from reidmix.training.stage import Metrics, Stage, StepOutput, TrainState, to_metrics

VALIDATION_COUNT = 3  # evenly spaced through the last stage
MAX_CONSECUTIVE_SKIPPED_STEPS = 25

ValidationCallback = Callable[[], Metrics]


@dataclass
class Position:
    """The progress of a run. The field names are checkpoint keys."""

    stage: int = 0
    step: int = 0  # index of the next step
    skipped: int = 0
    skipped_in_a_row: int = 0
    dropped: int = 0  # steps dropped to meet the deadline
    log_rows: int = 0
    seconds: float = 0  # elapsed, summed over all resumptions


class Trainer:
    def __init__(
        self,
        state: TrainState,
        run_directory: RunDirectory | None,
        start_time: float,
        minutes: float | None = None,
        checkpoint_seconds: float = math.inf,
    ) -> None:
        """If `run_directory` is None, no log or checkpoint is written.

        `minutes` is measured from `start_time`, and includes the elapsed time stored in the checkpoint.
        """
        self.state, self.run_directory, self.checkpoint_seconds = state, run_directory, checkpoint_seconds
        self.world, self.position = state.stages[0].context.world, Position()
        if run_directory and (checkpoint := run_directory.load_checkpoint()):
            self._restore_checkpoint(checkpoint)
        self.effective_start_time = start_time - self.position.seconds
        self.pacer = None if minutes is None else Pacer(self.effective_start_time + 60 * minutes, self.world)
        self.last_checkpoint_time = time.monotonic()

    @property
    def is_at_start(self) -> bool:
        return self.position == Position()

    def run(self, validate: ValidationCallback | None) -> Position:
        """Run all remaining stages. SIGINT or SIGTERM saves after the current step, then raises KeyboardInterrupt."""
        run_directory = self.run_directory
        logger = (
            MetricsLogger(run_directory.path, self.position.log_rows)
            if run_directory and self.world.is_main
            else NullLogger()
        )
        signal_context = (
            _defer_stop_signals(self.world.world_size == 1) if run_directory else nullcontext(threading.Event())
        )
        with logger, signal_context as stop_event:
            for stage in self.state.stages[self.position.stage :]:
                self._run_stage(stage, logger, stop_event, validate if stage is self.state.stages[-1] else None)
                stage.finish()
                self.position.stage, self.position.step, self.position.skipped_in_a_row = self.position.stage + 1, 0, 0
            logger.write_curves()
        self.position.seconds = time.monotonic() - self.effective_start_time
        return self.position

    def _run_stage(
        self, stage: Stage[Any], logger: NullLogger, stop_event: threading.Event, validate: ValidationCallback | None
    ) -> None:
        position, loss_suffix = self.position, ""
        step_costs = [phase.relative_cost for phase in stage.context.plan.get_step_phases(stage.name)]
        validation_steps = {
            -(-stage.steps * index // VALIDATION_COUNT) for index in range(1, VALIDATION_COUNT + 1) if validate
        }
        label = f"[{position.stage + 1}/{len(self.state.stages)}] {stage.name}"
        pending_outputs: dict[int, StepOutput] = {}
        self.state.modules.train()
        pacer, remaining_cost = self.pacer if stage is self.state.stages[-1] else None, sum(step_costs[position.step :])
        with Progress(label, sum(step_costs), sum(step_costs[: position.step])) as progress:
            interval_start = time.monotonic()
            for batch in stage.iter_batches(position.step):
                if is_taken := not pacer or pacer.should_take_step(remaining_cost):
                    pending_outputs[position.step + 1] = stage.step(position.step, batch)
                remaining_cost -= step_costs[position.step]
                position.dropped += not is_taken
                position.step += 1
                must_log = position.step in {stage.steps, *validation_steps}
                if len(pending_outputs) >= stage.context.hardware.max_queued_steps or must_log:
                    loss_suffix = self._log_outputs(stage, pending_outputs, logger) or loss_suffix
                progress.advance(step_costs[position.step - 1], f"step {position.step:,}/{stage.steps:,}{loss_suffix}")
                if pacer and is_taken:
                    pacer.record_step(time.monotonic() - interval_start, step_costs[position.step - 1])
                if validate and position.step in validation_steps:
                    interval_start = time.monotonic()
                    logger.log_metrics("validation", position.step, validate())
                    logger.write_curves()
                    self.state.modules.train()
                    if pacer:
                        remaining_validations = sum(step > position.step for step in validation_steps)
                        pacer.reserved_seconds = (time.monotonic() - interval_start) * remaining_validations
                should_stop = self.world.all_reduce_max(stop_event.is_set())
                if should_stop or time.monotonic() - self.last_checkpoint_time >= self.checkpoint_seconds:
                    self._log_outputs(stage, pending_outputs, logger)
                    self._save_checkpoint(stage, logger)
                if should_stop:
                    log.warning("Stopped at step %d of %s. The same command resumes the run", position.step, stage.name)
                    raise KeyboardInterrupt
                interval_start = time.monotonic()

    def _log_outputs(self, stage: Stage[Any], pending_outputs: dict[int, StepOutput], logger: NullLogger) -> str:
        """Log and remove each output in `pending_outputs`. Return a progress suffix with the last loss."""
        loss_suffix = ""
        for step in list(pending_outputs):
            metrics = to_metrics(pending_outputs.pop(step))
            self.position.skipped_in_a_row = self.position.skipped_in_a_row + 1 if metrics is None else 0
            if metrics is None:
                self._record_skipped_step(stage, step, logger)
            elif metrics:
                logger.log_metrics(stage.name, step, metrics)
                loss_suffix = f", loss {metrics['loss']:.3f}"
        return loss_suffix

    def _record_skipped_step(self, stage: Stage[Any], step: int, logger: NullLogger) -> None:
        self.position.skipped += 1
        logger.log_metrics(stage.name, step, {"skipped": 1})
        log.warning("Skipped step %d of %s: its loss, gradient or batch statistics are not finite", step, stage.name)
        if self.position.skipped_in_a_row >= min(MAX_CONSECUTIVE_SKIPPED_STEPS, max(1, stage.steps - 1)):
            location = self.run_directory.path if self.run_directory else stage.name
            raise InputError(
                f"{location}: training diverged: {self.position.skipped_in_a_row} consecutive steps were not finite. "
                "Try a lower schedule.rate or --precision fp32, in a new run"
            )

    def _save_checkpoint(self, stage: Stage[Any], logger: NullLogger) -> None:
        assert self.run_directory
        self.position.log_rows, self.position.seconds = len(logger.rows), time.monotonic() - self.effective_start_time
        optimizer_state = stage.optimizer.state_dict() if stage.optimizer else None
        self.run_directory.save_checkpoint(
            {"position": asdict(self.position), "state": self.state.modules.state_dict(), "optimizer": optimizer_state}
        )
        self.last_checkpoint_time = time.monotonic()

    def _restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.position = Position(**checkpoint["position"])
        self.state.modules.load_state_dict(checkpoint["state"])
        stage = self.state.stages[self.position.stage]
        if stage.optimizer:
            stage.optimizer.load_state_dict(checkpoint["optimizer"])
        log.info("Resuming after step %d of %s", self.position.step, stage.name)


@contextmanager
def _defer_stop_signals(is_single_process: bool) -> Iterator[threading.Event]:
    """Convert the first SIGINT or SIGTERM into an event. A second one raises at once if `is_single_process`."""
    stop_event = threading.Event()

    def handle_signal(*_: object) -> None:
        # torchrun repeats the signal, and kills the workers after a timeout
        if stop_event.is_set() and is_single_process:
            raise KeyboardInterrupt
        stop_event.set()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signals}
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
