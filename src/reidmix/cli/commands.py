"""The commands that train, score and embed. Each imports its job lazily, so that `--help` does not import torch."""

import json
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import reidmix
from reidmix.cli.allocator import disable_malloc_trimming
from reidmix.cli.options import (
    DATA_HELP,
    Data,
    Device,
    FalseMatches,
    Inputs,
    Json,
    Minutes,
    Model,
    Overwrite,
    Precision,
    RecipeName,
    Report,
    Rerank,
    SettingOverrides,
    Steps,
    app,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(reidmix.__version__)
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Re-identify people across cameras that the model was never trained on."""


@app.command()
def demo(
    context: typer.Context,
    out: Annotated[Path, Option(help="The output directory for the sites and the run.")] = Path("reidmix-demo"),
    serve: Annotated[bool, Option("--serve", help="Skip the training, and open the web app on the videos.")] = False,
    port: Annotated[int, Option(help="The port for --serve.")] = 8000,
    overwrite: Overwrite = False,
) -> None:
    """On synthetic people: train, score on a new site, and search three videos for one person."""
    from reidmix.cli import gallery_tables, tables
    from reidmix.jobs.demo import run_demo, run_search_demo

    if serve:
        run_search_demo(out, overwrite=overwrite)
        reidmix.serve(out / "gallery", port=port)
        return
    context.with_resource(disable_malloc_trimming())
    tables.print_demo(result := run_demo(out, overwrite=overwrite))
    print("Synthetic videos: search results for the person in the photo\n")
    gallery_tables.print_results([result.search_result])
    print(f"HTML report: {result.report_path}")


@app.command()
def check(data: Data, as_json: Json = False) -> None:
    """Count a dataset's images, and list errors and warnings for training and scoring."""
    from reidmix.cli import tables

    result = reidmix.check(data)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        tables.print_check_result(result)
    raise typer.Exit(1 if result.errors else 0)


@app.command()
def train(
    context: typer.Context,
    sources: Annotated[list[Path], Argument(help=f"One for each site. {DATA_HELP}", metavar="SOURCE...")],
    out: Annotated[Path, Option(help="The run directory.")],
    method: Annotated[
        str | None, Option(help="moda (the default), ramoe or baseline; with --teacher, student or clip-student.")
    ] = None,
    recipe: RecipeName = "default",
    overrides: SettingOverrides = None,
    minutes: Minutes = None,
    steps: Steps = None,
    start_from: Annotated[
        str | None, Option("--from", metavar="MODEL", help="Fine-tune this model; default is the bundled one.")
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="Distil this model into a small one. Sources then need no labels.")
    ] = None,
    validate: Annotated[list[Path] | None, Option(metavar="DATA", help="Score this while training.")] = None,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    checkpoint_seconds: Annotated[float, Option(help="Seconds between checkpoints.")] = 120,
) -> None:
    """Train on labelled sites. Repeat the command to resume."""
    start_time = time.monotonic()
    from reidmix.settings import parse_changes

    context.with_resource(disable_malloc_trimming())
    model = reidmix.train(
        sources,
        out,
        method=method,
        recipe=recipe,
        settings=parse_changes(overrides or []),
        minutes=minutes,
        steps=steps,
        start_from=start_from,
        teacher=teacher,
        validate=validate or [],
        seed=seed,
        device=device,
        precision=precision,
        checkpoint_seconds=checkpoint_seconds,
        started=start_time,
    )
    print(model)


@app.command()
def evaluate(
    data: Data,
    models: Annotated[
        list[str] | None, Option("--model", help="A run, a model file, default, fast or large. Repeat it to compare.")
    ] = None,
    rerank: Rerank = False,
    calibrate: Annotated[bool, Option("--calibrate", help="Calibrate each camera on its unlabelled images.")] = False,
    as_json: Json = False,
    report: Report = None,
    overwrite: Overwrite = False,
    overrides: SettingOverrides = None,
    allow_seen: Annotated[bool, Option("--allow-seen", help="Score data that the model was trained on.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Score a model: mAP, CMC and mINP."""
    from reidmix.cli import tables
    from reidmix.settings import parse_changes

    model_names = list(dict.fromkeys(models or ["default"]))
    if report and len(model_names) > 1:
        raise reidmix.InputError(f"{report}: a report shows one model; pass --model once")
    settings = parse_changes(overrides or [])
    encoders = {name: reidmix.load(name, device=device, precision=precision, settings=settings) for name in model_names}
    evaluations = {
        name: reidmix.evaluate(
            data, encoder, rerank=rerank, calibrate=calibrate, allow_seen=allow_seen, report=report, overwrite=overwrite
        )
        for name, encoder in encoders.items()
    }
    if not as_json:
        tables.print_evaluations(evaluations)
    elif len(model_names) == 1:
        print(json.dumps(evaluations[model_names[0]].as_dict()))
    else:
        print(
            json.dumps({"models": [{"model": name} | evaluation.as_dict() for name, evaluation in evaluations.items()]})
        )


@app.command()
def protocol(
    context: typer.Context,
    name: Annotated[str, Argument(help="moda-1 to -3, ramoe-1 to -3, three-source, or leave-one-out.")],
    data: Annotated[Path, Option(help="The directory that contains the datasets; for leave-one-out, your sites.")],
    out: Annotated[Path, Option(help="The output directory for the runs, and the table as Markdown and JSON.")],
    method: Annotated[str | None, Option(help="moda, ramoe or baseline. By default, the protocol's own.")] = None,
    ablation: Annotated[
        str | None, Option(help="moda-table-3, -7 or -8, moda-mixture, ramoe-table-4 to -7, ramoe-experts.")
    ] = None,
    recipe: RecipeName = "paper",
    overrides: SettingOverrides = None,
    minutes: Minutes = None,
    steps: Steps = None,
    seeds: Annotated[int, Option(help="Repeat each run with this many seeds.")] = 1,
    validate: Annotated[list[Path] | None, Option(metavar="DATA", help="Score this too, outside the mean.")] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Regenerate a table of either paper. Repeat the command to resume."""
    from reidmix.settings import parse_changes

    context.with_resource(disable_malloc_trimming())
    results = reidmix.protocol(
        name,
        data,
        out,
        method=method,
        ablation=ablation,
        recipe=recipe,
        settings=parse_changes(overrides or []),
        minutes=minutes,
        steps=steps,
        seeds=seeds,
        validate=validate or [],
        overwrite=overwrite,
        device=device,
        precision=precision,
    )
    print(results.to_markdown(), end="")


@app.command()
def adapt(
    context: typer.Context,
    inputs: Annotated[
        list[Path], Argument(help="A gallery; or images, image directories, or CSV files.", metavar="GALLERY|INPUT...")
    ],
    out: Annotated[Path, Option(help="The new model file.")],
    model: Model = None,
    minutes: Annotated[float | None, Option(help="The time limit for adapting to a gallery. By default, 10.")] = None,
    false_matches: FalseMatches = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Adapt a model to a gallery, without labels. From crops, fit thresholds and RaMoE's weights."""
    start_time = time.monotonic()
    from reidmix.cli import tables
    from reidmix.distributed import get_world
    from reidmix.models.header import read_header

    context.with_resource(disable_malloc_trimming())
    result = reidmix.adapt(
        inputs,
        out,
        model,
        false_matches=false_matches,
        minutes=minutes,
        overwrite=overwrite,
        device=device,
        precision=precision,
        started=start_time,
    )
    if not isinstance(result, dict):
        print(result.verdict)
        if result.helped:
            print("To use it:", shlex.join(["reidmix", "index", str(inputs[0]), "--rebuild", "--model", str(out)]))
    elif get_world().is_main:
        tables.print_adaptation(result, read_header(out).thresholds)


@app.command()
def fit_probes(
    labels: Annotated[list[Path], Argument(help="CSV files with the columns path and wearing.", metavar="LABELS...")],
    out: Annotated[Path, Option(help="The new model file.")],
    model: Model = None,
    validate: Annotated[list[Path] | None, Option(metavar="LABELS", help="Score searches among these.")] = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Fit the clothing probes that `search --wearing` uses."""
    from reidmix.cli import tables

    encoder = reidmix.load(model, device=device, precision=precision)
    tables.print_probes(reidmix.fit_probes(labels, out, encoder, validate=validate or [], overwrite=overwrite))


@app.command()
def embed(
    inputs: Inputs,
    out: Annotated[Path, Option(help="The .npz file to write, with the arrays embeddings and paths.")],
    model: Model = None,
    overwrite: Overwrite = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Embed person crops as unit vectors."""
    from reidmix.jobs.embed import embed_files

    embed_files(inputs, out, reidmix.load(model, device=device, precision=precision), overwrite)
    print(out)


@app.command()
def export(
    out: Annotated[Path, Option(metavar="FILE.onnx|FILE.xml", help="ONNX, or OpenVINO's .xml with a .bin beside it.")],
    model: Model = None,
    int8: Annotated[bool, Option("--int8", help="Compute in 8 bits, calibrated on --crops.")] = False,
    crops: Annotated[list[Path] | None, Option(metavar="INPUT", help="Unlabelled crops from your cameras.")] = None,
    validate: Annotated[list[Path] | None, Option(metavar="DATA", help="Score the model and the export.")] = None,
    overrides: SettingOverrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model as ONNX or OpenVINO, and check the file against it."""
    from reidmix.cli import tables
    from reidmix.settings import parse_changes

    settings = parse_changes(overrides or [])
    tables.print_export(
        reidmix.export(
            out, model, int8=int8, crops=crops or [], validate=validate or [], settings=settings, overwrite=overwrite
        )
    )
