import os

import pytest


def skip_missing_dependency(reason):
    (pytest.fail if os.environ.get("REIDMIX_SKIP_NOTHING") else pytest.skip)(reason)
