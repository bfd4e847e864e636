"""Migrating a gallery to the current format. The id of each Alembic revision is a format's number.

Formats 1 and 2 kept everything in the database. They are copied into a new database, blobs and embedding files. The
old database is only read, and one rename replaces it at the end, so a kill at any moment leaves one complete gallery.
Later formats are changed in place, in one transaction.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection

from reidmix.errors import InputError
from reidmix.files import PRIVATE_FILE_MODE, get_partial_path, make_absolute
from reidmix.progress import log
from reidmix.storage.creation import build_database
from reidmix.storage.database import Database, Transaction, create_sqlite_engine, translate_errors
from reidmix.storage.layout import BLOBS_NAME, DATABASE_NAME, EMBEDDINGS_NAME, FORMAT
from reidmix.storage.private_files import Permissions, sync_paths
from reidmix.storage.repositories import summaries

_LAST_COPIED_FORMAT = 2


def migrate_gallery(directory: Path) -> None:
    """Call this with the write lock held. It does nothing if another process was first."""
    file = directory / DATABASE_NAME
    with closing(sqlite3.connect(file, timeout=60)) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version >= FORMAT:
        return
    log.info("%s: migrating from format %d to %d", directory, version, FORMAT)
    if version > _LAST_COPIED_FORMAT:
        _upgrade_in_place(file)
    else:
        _replace_with_copy(directory)


def _upgrade_in_place(file: Path) -> None:
    engine = create_sqlite_engine(lambda: sqlite3.connect(file, timeout=60, isolation_level=None))
    try:
        with translate_errors(file), engine.connect() as connection:
            for statement in ("PRAGMA secure_delete = ON", "PRAGMA synchronous = FULL", "BEGIN IMMEDIATE"):
                connection.exec_driver_sql(statement).close()
            _run_revisions(connection)
            connection.exec_driver_sql(f"PRAGMA user_version = {FORMAT}").close()
            connection.commit()
    finally:
        engine.dispose()


def _run_revisions(connection: Connection, **attributes: object) -> None:
    config = Config(attributes={"connection": connection, **attributes})
    config.set_main_option("script_location", f"{__name__.rpartition('.')[0]}:migrations")
    command.upgrade(config, str(FORMAT))


def _replace_with_copy(directory: Path) -> None:
    file = directory / DATABASE_NAME
    # While this file exists, `new_directories` are ours. Its name is fixed, so that any version can clean up.
    new_file = get_partial_path(directory / "format-3.sqlite")
    new_directories = [directory / BLOBS_NAME, directory / EMBEDDINGS_NAME]

    def delete_partial_output() -> None:
        if new_file.exists():
            for new_directory in filter(Path.exists, new_directories):
                shutil.rmtree(new_directory)
            new_file.unlink()

    delete_partial_output()
    for path in filter(Path.exists, new_directories):
        raise InputError(f"{path}: format {FORMAT} needs this name; move it out of the gallery, and run this again")
    try:
        new_file.touch(PRIVATE_FILE_MODE)
        sync_paths([directory])
        _copy_gallery(directory, new_file)
        new_file.chmod(Permissions.from_file(file).file_mode)
        sync_paths([new_file])
        new_file.replace(file)
        sync_paths([directory])
    finally:
        delete_partial_output()


def _copy_gallery(directory: Path, new_file: Path) -> None:
    old_uri = f"{make_absolute(directory / DATABASE_NAME).as_uri()}?mode=ro"
    with build_database(new_file) as connection, closing(sqlite3.connect(old_uri, uri=True)) as old_connection:
        old_connection.execute("BEGIN")
        _run_revisions(connection, old_connection=old_connection, directory=directory)
        summaries.refresh_all(Transaction(Database(directory), connection))
