"""The output directory of a run: the request, the plan, the checkpoint and the model."""

import io
import json
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError

from reidmix import __version__
from reidmix.distributed import World
from reidmix.errors import InputError, format_truncated_list
from reidmix.files import (
    get_partial_path,
    lock_directory,
    open_atomic,
    validate_output_directory,
    write_text_atomically,
)
from reidmix.models.header import MODEL_FILENAME
from reidmix.models.model_file import Model, save_model
from reidmix.settings import Settings, flatten_settings
from reidmix.training.config import Recipe
from reidmix.training.schedule import Plan


class RunRequest(Settings):
    """All inputs that determine a run's result. A command resumes a run only if its request is equal."""

    recipe: dict[str, Any]
    sources: dict[str, str]  # name -> counts, and a hash of the images and their labels
    seed: int
    start_from: str | None = None  # the SHA-256 of a model file
    teacher: str | None = None  # the SHA-256 of a model file


class RunRecord(Settings):
    format: Literal[1, 2] = 2
    version: str
    request: RunRequest
    minutes: float | None
    plan: Plan
    hardware: str  # on which the run started


class RunDirectory:
    """The files of a run. Only the main process accesses the disk, and it broadcasts what it reads."""

    def __init__(self, path: Path, world: World) -> None:
        self.path, self.world = path, world
        self.record_file, self.checkpoint_file = path / "run.json", path / "checkpoint.pt"
        self.model_file = path / MODEL_FILENAME

    def validate_contents(self) -> None:
        if self.world.is_main:
            validate_output_directory(self.path, self.record_file.name, "a run", "--out takes a directory")

    def acquire_lock(self) -> AbstractContextManager[None]:
        def raise_already_locked() -> None:
            raise InputError(f"{self.path}: another process is training in this directory")

        return lock_directory(self.path, raise_already_locked) if self.world.is_main else nullcontext()

    def read_earlier_release_recipe(self) -> dict[str, Any] | None:
        """Return the recipe of the stored run if a different release started it, otherwise None."""
        record = self._load_record()
        return record.request.recipe if record and record.version != __version__ else None

    def _load_record(self) -> RunRecord | None:
        text = self.world.broadcast(
            self.record_file.read_text("utf-8", "replace") if self._exists_on_main(self.record_file) else None
        )
        try:
            return None if text is None else RunRecord.model_validate_json(text)
        except ValidationError as error:
            first_error = error.errors()[0]
            cause = " ".join(map(str, (*first_error["loc"], first_error["msg"])))
            raise InputError(f"{self.record_file}: not a valid run record for this version: {cause}") from error

    def read_record(
        self,
        request: RunRequest,
        minutes: float | None,
        steps: int | None,
        parse_recipe: Callable[[dict[str, Any]], Recipe],
    ) -> RunRecord | None:
        """Return the stored record, or None. Raise InputError if it differs from `request`, `minutes` or `steps`."""
        if (record := self._load_record()) is None:
            return None
        saved_recipe = parse_recipe(record.request.recipe)
        saved_request = record.request.model_copy(update={"recipe": saved_recipe.model_dump()})
        saved_values, requested_values = (
            dict(flatten_settings(json.loads(entry.model_dump_json()))) for entry in (saved_request, request)
        )
        if (
            saved_values["recipe.method"] == requested_values["recipe.method"]
            and (base := saved_values["recipe.base"]) != requested_values["recipe.base"]
        ):
            raise InputError(
                f"{self.path}: contains a run of the {base} recipe; add --recipe {base}, or choose a new --out"
            )
        if minutes is not None:
            saved_values["minutes"], requested_values["minutes"] = record.minutes, minutes
        elif steps is not None or record.plan.changes:
            saved_values["steps"], requested_values["steps"] = record.plan.steps, steps or "the full schedule"
        changed_keys = [
            key for key in sorted(saved_values | requested_values) if saved_values.get(key) != requested_values.get(key)
        ]
        if changed_keys:
            differences = [
                f"{key.removeprefix('recipe.')} was {saved_values.get(key)}, now {requested_values.get(key)}"
                for key in changed_keys
            ]
            hint = "choose a new --out"
            if record.version != __version__ and {"start_from", "teacher"} & {*changed_keys}:
                hint += f", or, if the run started from a bundled model, pass the file that {record.version} bundled"
            raise InputError(
                f"{self.path}: contains a different run ({format_truncated_list(differences, 4, '; ')}); {hint}"
            )
        return record

    def write_record(self, record: RunRecord) -> None:
        if self.world.is_main:
            write_text_atomically(self.record_file, record.model_dump_json(indent=2) + "\n")
        request = record.request.model_dump_json()
        if self.world.broadcast(request) != request:
            raise InputError(f"process {self.world.rank} has different data or settings from process 0")

    def is_finished(self) -> bool:
        return self.world.broadcast(self._exists_on_main(self.model_file))

    def save_model(self, model: Model) -> None:
        if self.world.is_main:
            save_model(model, self.model_file)
            for file in (self.checkpoint_file, get_partial_path(self.checkpoint_file)):
                file.unlink(missing_ok=True)
        self.world.barrier()  # all processes wait until the model file exists

    def _exists_on_main(self, file: Path) -> bool:
        return self.world.is_main and file.exists()

    def save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.world.is_main:
            torch.save(checkpoint, buffer := io.BytesIO())  # torch.save to a file would mask a write error
            with open_atomic(self.checkpoint_file) as file:
                file.write(buffer.getbuffer())

    def load_checkpoint(self) -> dict[str, Any] | None:
        try:
            checkpoint = (
                torch.load(self.checkpoint_file, "cpu", weights_only=True)
                if self._exists_on_main(self.checkpoint_file)
                else None
            )
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(f"{self.checkpoint_file}: truncated or corrupt; delete it to restart this run") from error
        return self.world.broadcast(checkpoint)
