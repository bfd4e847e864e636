"""The `reidmix` command."""

import atexit
import gc
import io
import logging
import os
import sys
from collections import Counter

import typer

from reidmix.cli import commands, gallery_commands, regions_command  # noqa: F401 (importing registers the commands)
from reidmix.cli.options import app
from reidmix.errors import InputError

_SINGLE_VALUE_OPTIONS = (
    "--model",
    "--teacher",
    "--from",
    "--boxes",
    "--camera",
    "--start",
    "--before",
    "--person",
    "--track",
    "--box",
    "--wearing",
    "--detector",
)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up on each call: a progress bar replaces it so that lines appear above the bar.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _reduce_gc_overhead() -> None:
    """Make garbage collections rare, and skip the one at exit.

    torch and timm create many long-lived objects. Scanning them during import and at exit takes a third of the run time
    of a short command.
    """
    gc.set_threshold(100_000, gc.get_threshold()[1], 1000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # triton would report frozen objects as leaks
        gc.freeze()


def _reject_repeated_options(arguments: list[str]) -> None:
    """Raise InputError if one of _SINGLE_VALUE_OPTIONS is repeated. The parser would silently use the last value."""
    option_counts = Counter(argument.partition("=")[0] for argument in arguments)
    if all(option_counts[name] < 2 for name in _SINGLE_VALUE_OPTIONS):  # building the commands takes time
        return
    command = getattr(typer.main.get_command(app), "commands", {}).get(arguments[0])
    for option in command.params if command else ():
        if option.opts[0] in _SINGLE_VALUE_OPTIONS and option_counts[option.opts[0]] > 1 and not option.multiple:
            raise InputError(f"{arguments[0]} takes {option.opts[0]} only once")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for names that the terminal cannot encode
    _reduce_gc_overhead()
    log = logging.getLogger("reidmix")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:  # started by torchrun
        from reidmix.distributed import join

        if not join().is_main:  # its output would duplicate the main process's
            log.setLevel(logging.ERROR)
            sys.stdout = io.StringIO()
    try:
        _reject_repeated_options(sys.argv[1:])
        app()
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
