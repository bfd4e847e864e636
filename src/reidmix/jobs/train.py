"""The training job: reads the sources, and writes a run directory with a model."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from reidmix import __version__
from reidmix.data.records import list_people
from reidmix.data.seen_hashes import SeenHashes
from reidmix.errors import InputError
from reidmix.evaluation.targets import Target
from reidmix.files import Paths, StrPath, compute_sha256
from reidmix.jobs.galleries import link_galleries
from reidmix.jobs.inheritance import MAX_COMPARED_IMAGES, prepare_inheritance
from reidmix.matching.fitting import MIN_DATA_MESSAGE, MIN_PERSON_COUNT, LabelledSite, fit_thresholds
from reidmix.methods.recipes import get_method_entry, parse_saved_recipe, resolve_recipe
from reidmix.models import model_file
from reidmix.models.encoder import Encoder
from reidmix.models.header import Header, resolve_model_path
from reidmix.models.model_file import Model
from reidmix.progress import format_duration, log
from reidmix.runtime.device import Hardware, select_hardware
from reidmix.training import budget
from reidmix.training.config import Recipe
from reidmix.training.initial_weights import InitialWeights
from reidmix.training.inputs import TrainingInputs, read_inputs
from reidmix.training.run_directory import RunDirectory, RunRecord, RunRequest
from reidmix.training.samplers import TrainSet
from reidmix.training.schedule import Plan
from reidmix.training.stage import Method, Metrics
from reidmix.training.trainer import VALIDATION_COUNT, Trainer

MAX_STEPS = 10_000_000


def train(
    sources: Paths,
    out: StrPath,
    *,
    method: str | None = None,
    recipe: StrPath = "default",
    settings: Mapping[str, Any] | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    start_from: StrPath | None = None,
    teacher: StrPath | None = None,
    validate: Paths = (),
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    checkpoint_seconds: float = 120,
    started: float | None = None,
) -> Path:
    """Train on `sources`, one per site, and return the path of the model file. Repeating the call resumes the run.

    `settings` overrides the recipe by dotted key: `{"schedule.rate": 1e-4}`. `minutes` or `steps` shortens the
    schedule; `minutes` is measured from `started` (in `time.monotonic` seconds), or else from this call. `start_from`
    is a trained model to fine-tune: "default" for the bundled one, a run directory or a model file. With a `teacher`,
    specified in the same way, a student is distilled from that model, and the sources need no labels.
    """
    started = time.monotonic() if started is None else started
    _validate_budget_and_seed(minutes, steps, seed)
    hardware = select_hardware(device, precision)
    initial_weights = None if start_from is None else InitialWeights(start_from)
    teacher_path = None if teacher is None else resolve_model_path(teacher)
    run_directory = RunDirectory(Path(out), hardware.world)
    earlier_release_recipe = run_directory.read_earlier_release_recipe()
    initial_header = initial_weights.header if initial_weights else None
    if teacher_path and not method:
        method = "clip-student" if initial_header and initial_header.method == "tuned" else "student"
    resolved_recipe = resolve_recipe(
        recipe,
        method,
        settings or {},
        initial_header,
        parse_saved_recipe(earlier_release_recipe) if earlier_release_recipe else None,
    )
    if get_method_entry(resolved_recipe.method, resolved_recipe.base).method_class.needs_teacher != bool(teacher_path):
        raise InputError(
            f"{resolved_recipe.method} takes no --teacher"
            if teacher_path
            else _format_missing_teacher_error(start_from)
        )
    teacher_model = model_file.read_model(teacher_path, hardware, {}) if teacher_path else None
    if teacher_model:
        resolved_recipe = resolved_recipe.copy_with_changes({"model.dim": teacher_model.network.dim})
    sources, validate = link_galleries(sources), link_galleries(validate)
    run_directory.validate_contents()
    _validate_output_location(run_directory.path, [*sources, *validate])

    inherited_hashes = reduce(or_, (model.seen for model in (initial_weights, teacher_model) if model), SeenHashes())
    inputs = read_inputs(sources, validate, resolved_recipe.data, inherited_hashes)
    if inputs.validation and not _has_enough_people(inputs):
        log.warning("The validation data will be scored, but the model will have no thresholds. %s", MIN_DATA_MESSAGE)
    model_checksums = {
        "start_from": initial_weights and initial_weights.checksum,
        "teacher": teacher_path and compute_sha256(teacher_path),
    }
    request = RunRequest(recipe=resolved_recipe.model_dump(), sources=inputs.summaries, seed=seed, **model_checksums)
    for name, summary in inputs.summaries.items():
        log.info("%s: %s", name, summary)

    with run_directory.acquire_lock():
        record = run_directory.read_record(request, minutes, steps, parse_saved_recipe)
        if record and run_directory.is_finished():
            log.info("%s is already trained", run_directory.path)
            return run_directory.model_file
        training_method = create_method(resolved_recipe, inputs.train_set, hardware, seed, teacher_model)
        training_method.initial_weights = initial_weights
        deadline = None if minutes is None else started + 60 * minutes
        plan = record.plan if record else _choose_plan(training_method, inputs, deadline, steps)
        state = training_method.create_state(plan)  # before the record, so that an error leaves the directory reusable
        if record is None:
            record = RunRecord(version=__version__, request=request, minutes=minutes, plan=plan, hardware=str(hardware))
            run_directory.write_record(record)
        time_limit_minutes = minutes if record.version == __version__ else None  # earlier releases never dropped steps
        trainer = Trainer(state, run_directory, started, time_limit_minutes, checkpoint_seconds)
        _train_and_save(training_method, inputs, record, trainer, run_directory)
    return run_directory.model_file


def create_method(
    recipe: Recipe, train_set: TrainSet, hardware: Hardware, seed: int, teacher: Model | None = None
) -> Method[Any]:
    return get_method_entry(recipe.method, recipe.base).method_class(recipe, train_set, hardware, seed, teacher)


def _has_enough_people(inputs: TrainingInputs) -> bool:
    """Return True if the validation data has enough identities to fit thresholds."""
    return sum(len(list_people(dataset.test_samples)) for dataset in inputs.validation) >= MIN_PERSON_COUNT


def _format_missing_teacher_error(start_from: StrPath | None) -> str:
    subject = f"{start_from} is a student, and a student" if start_from else "a student"
    return f"{subject} needs --teacher. Add --teacher default, or fine-tune with --from default"


def _validate_output_location(run_directory: Path, datasets: list[Path]) -> None:
    for dataset in datasets:
        if run_directory.resolve().is_relative_to(dataset.resolve()):
            raise InputError(
                f"{run_directory}: lies inside the dataset {dataset}, so its plots would be read as images; "
                "choose another --out"
            )


def _validate_budget_and_seed(minutes: float | None, steps: int | None, seed: int) -> None:
    if minutes is not None and steps is not None:
        raise InputError("specify minutes or steps, not both")
    if minutes is not None:
        budget.validate_minutes(minutes)
    if steps is not None and not 1 <= steps <= MAX_STEPS:
        raise InputError(f"steps must be between 1 and {MAX_STEPS:,}, not {steps}")
    if not 0 <= seed < 2**63:
        raise InputError(f"seed must be between 0 and 2**63, not {seed}")


def _choose_plan(method: Method[Any], inputs: TrainingInputs, deadline: float | None, steps: int | None) -> Plan:
    if deadline is None:
        if steps is None:
            log.info("Running the full schedule of %s steps; --minutes shortens it", f"{method.full_steps:,}")
        return method.build_plan(steps or method.full_steps)
    log.info("Timing a few steps to plan the run")
    validation_image_count = (VALIDATION_COUNT + bool(method.initial_weights)) * sum(
        len(dataset.test_samples) for dataset in inputs.validation
    )
    compared_image_count = (
        2 * min(MAX_COMPARED_IMAGES, len(inputs.train_set)) if method.teacher or method.initial_weights else 0
    )
    plan, seconds = budget.fit_plan(method, deadline, validation_image_count + compared_image_count)
    log.info("Estimated duration: %s; --steps %d reproduces this plan", format_duration(seconds), plan.steps)
    return plan


def _train_and_save(
    method: Method[Any], inputs: TrainingInputs, record: RunRecord, trainer: Trainer, run_directory: RunDirectory
) -> None:
    state, recipe, initial_weights = trainer.state, method.recipe, method.initial_weights
    parameter_count = sum(parameter.numel() for parameter in state.network.parameters())
    log.info("Training %s (%.1f M parameters) on %s", recipe.method, parameter_count / 1e6, method.hardware)
    for change in record.plan.changes:
        log.info("Deviation from the recipe: %s", change)
    header = Header(
        method=get_method_entry(recipe.method, recipe.base).network,
        config=recipe.model,
        backbone_sha256=method.backbone_sha256,
        size=record.plan.size,
        sources=inputs.train_set.source_names,
        training=record.model_dump() | ({"origin": initial_weights.header.training} if initial_weights else {}),
    )
    model = Model(header, state.network, inputs.seen)

    latest_validation: dict[str, LabelledSite] = {}  # the last step is always validated

    def run_validation() -> Metrics:
        encoder = Encoder.from_model(model, method.hardware)
        metrics: Metrics = {}
        for dataset in inputs.validation:
            target = Target.from_encoder(dataset, encoder)
            scores, latest_validation[dataset.name] = target.compute_scores(), target.get_labelled_embeddings()
            log.info("Validation on %s: %s", dataset.name, scores.summary())
            metrics |= {f"{dataset.name} mAP": scores.map, f"{dataset.name} Rank-1": scores.rank1}
        return metrics

    scores_initial_model = inputs.validation and trainer.is_at_start
    initial_model = (
        model_file.read_model(initial_weights.path, method.hardware, {})
        if initial_weights and (scores_initial_model or not method.teacher)
        else None
    )
    if initial_model and scores_initial_model:
        initial_encoder = Encoder.from_model(initial_model, method.hardware)
        for dataset in inputs.validation:
            log.info(
                "Before training, on %s: %s",
                dataset.name,
                Target.from_encoder(dataset, initial_encoder).compute_scores().summary(),
            )
        del initial_encoder
    inheritance_start_time = time.monotonic()
    apply_inheritance = prepare_inheritance(method, method.teacher or initial_model)
    if trainer.pacer:  # reserve the same time again, to embed with the trained model
        trainer.pacer.deadline -= time.monotonic() - inheritance_start_time
    final_position = trainer.run(run_validation if inputs.validation else None)
    if inputs.validation and not latest_validation:  # resumed after the last step
        run_validation()
    training_metadata = header.training | {
        "seconds": round(final_position.seconds),
        "skipped_steps": final_position.skipped,
        "dropped_steps": final_position.dropped,
    }
    thresholds = fit_thresholds(latest_validation)
    if _has_enough_people(inputs) and not thresholds:  # otherwise the warning was logged before training
        log.warning("The model has no thresholds: the validation data is too small to fit them. %s", MIN_DATA_MESSAGE)
    header = header.model_copy(update={"training": training_metadata, "thresholds": thresholds})
    run_directory.save_model(apply_inheritance(method.finalize_model(replace(model, header=header))))
    if final_position.dropped:
        log.warning(
            "%d steps were dropped to meet the deadline, so --steps does not reproduce this run", final_position.dropped
        )
    log.info(
        "Trained in %s; %d steps were skipped as not finite",
        format_duration(final_position.seconds),
        final_position.skipped,
    )
