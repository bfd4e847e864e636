import subprocess
from contextlib import ExitStack

import pytest


@pytest.fixture
def start():
    """A function that starts a process, and returns it with its first line of output. Teardown kills it."""
    with ExitStack() as cleanup:

        def start_process(*arguments, **options):
            process = cleanup.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options))
            cleanup.callback(process.kill)
            return process, process.stdout.readline().strip()

        yield start_process
