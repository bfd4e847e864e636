"""The Typer application, and the options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

DATA_HELP = "Benchmark directories as downloaded, directories of person/[camera/]image, or CSV files."
Data = Annotated[list[Path], Argument(help=DATA_HELP, metavar="DATA...")]
Model = Annotated[str | None, Option(help="A run directory, a model file, or a bundled model: default, fast or large.")]
Inputs = Annotated[list[Path], Argument(help="Images, image directories, or CSV files.", metavar="INPUT...")]
RecipeName = Annotated[str, Option(help="default, paper or a TOML file.")]
SettingOverrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
Minutes = Annotated[float | None, Option(help="Shorten a run's schedule to this time, set-up included.")]
Steps = Annotated[int | None, Option(help="Shorten a run's schedule to this many steps.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1 or mps.")]
Precision = Annotated[str, Option(help="auto, bf16, int8 or fp32. auto suits the hardware; fp32 is exact.")]
Rerank = Annotated[bool, Option("--rerank", help="Order by k-reciprocal re-ranking.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write an HTML report with images.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a file that is not an unchanged output of reidmix.")]
DetectorName = Annotated[
    str | None,
    Option(metavar="NAME|PATH", help="The directory of person-detection-0202, or an object detector on Hugging Face."),
]
Fps = Annotated[float | None, Option(help="Frames per second; overrides the video's timestamps.")]
FalseMatches = Annotated[
    float | None, Option(metavar="RATE", help="The fraction of searches for an absent person that may return a match.")
]
