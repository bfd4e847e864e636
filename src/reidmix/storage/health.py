"""Testing whether a gallery can be written."""

import os
from tempfile import TemporaryFile

from reidmix.storage.database import Database
from reidmix.storage.reserve import restore_reserve

_PROBE_BYTES = 2**18  # about as much as the commit of a few live tracks


def check_writable(database: Database) -> None:
    """Raise `InputError` or `OSError` if a commit of new sightings would fail, as on a full disk."""
    with database.write() as transaction, TemporaryFile(dir=database.directory) as file:
        restore_reserve(database.directory, transaction.permissions)
        file.write(os.urandom(_PROBE_BYTES))
        file.flush()
