"""Creating a gallery's directory and database."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection

from reidmix.files import PRIVATE_DIRECTORY_MODE, open_atomic, validate_output_directory
from reidmix.storage import schema
from reidmix.storage.database import Database, Transaction, create_sqlite_engine, translate_errors
from reidmix.storage.layout import APPLICATION_ID, DATABASE_NAME, FORMAT
from reidmix.storage.repositories import models, state


def validate_gallery_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is a gallery, is empty, or does not exist."""

    def is_model_copy(path: Path) -> bool:  # left by a process that was killed while it created the gallery
        return path.match("model-*.safetensors") and path.is_file() and path.name == models.format_file_name(path)

    validate_output_directory(
        directory, DATABASE_NAME, "a gallery", "a gallery is a directory, and comes first", is_model_copy
    )


def create_gallery(
    database: Database, model_file: Path, aliases: list[str], dimension: int, is_model_provisional: bool = False
) -> bool:
    """Create the gallery atomically. Return False if it exists."""
    validate_gallery_directory(database.directory)
    database.directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    with database.lock():
        if database.exists():
            return False
        with open_atomic(database.file, private=True) as file, build_database(Path(file.name)) as connection:
            schema.metadata.create_all(connection, checkfirst=False)
            transaction = Transaction(database, connection)
            transaction.execute(schema.alembic_version.insert().values(version_num=str(FORMAT)))
            transaction.execute(schema.state.insert().values(epoch=0))
            model = models.stage_model(transaction, model_file, dimension)
            models.copy_model_file(transaction, model_file)
            models.activate_model(transaction, model.id, model.file_name, aliases)
            state.set_model_provisional(transaction, is_model_provisional)
    return True


@contextmanager
def build_database(file: Path) -> Iterator[Connection]:
    """Open the empty `file` without a journal. The caller flushes it, and renames it once it is complete."""
    engine = create_sqlite_engine(lambda: sqlite3.connect(file, isolation_level=None))
    try:
        with translate_errors(file), engine.connect() as connection:
            for pragma in (
                f"page_size = {schema.PAGE_BYTES}",
                "journal_mode = OFF",
                "synchronous = OFF",
                "secure_delete = ON",  # or updating a row would leave a copy that a later erasure cannot reach
                "temp_store = MEMORY",
                "cache_size = -262144",
                f"application_id = {APPLICATION_ID}",
                f"user_version = {FORMAT}",
            ):
                connection.exec_driver_sql(f"PRAGMA {pragma}").close()
            yield connection
            connection.commit()
            connection.exec_driver_sql("PRAGMA main.journal_mode = WAL").close()
    finally:
        engine.dispose()
